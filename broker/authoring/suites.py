"""Turns the files and folders on a command line into policies, each with the tests that are meant for it."""

import difflib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from broker.authoring.references import broken_references
from broker.policy import schema
from broker.policy.cases import Case
from broker.policy.document import Invalid, Node, Problem
from broker.policy.files import POLICY_PATH, Library
from broker.policy.load import Loaded, PolicyError, load

_OWN_KEYS = ("allow", "deny", "credentials", "tests", "policy")
_KEYS_FOR_CALLS = ("tools", "clis", "extensions")  # a manifest's or a catalog's, whose others are near ours
_SUFFIXES = (".yaml", ".yml", ".json")
# Hidden folders are caches and environments, but for those in which CI is set up.
_SKIPPED = re.compile(r"node_modules|\.(?!(?:github|gitlab|circleci|buildkite|ci|config|egress.*)\Z).*")
_LOOKS_OURS = re.compile(rf"(?im)^ {{0,2}}(?:{'|'.join(_OWN_KEYS)})\s*:")
_MAY_BE_OURS = re.compile(rf"(?i)(?:{'|'.join(_OWN_KEYS)}|version|expect)[\"']?\s*:")


class Unreadable(Exception):
    """Something that the command line names is not there to read."""


@dataclass
class Suite:
    file: Path
    loaded: Loaded
    cases: list[Case] = field(default_factory=list)


class Collection:
    """`problems` holds every error in every file. A policy that has any is not among `suites`."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.library = Library()
        self.problems: list[Problem] = []
        self._suites: dict[Path, Suite | None] = {}
        self._read: list[Path] = []
        folders = [path for path in paths if path.is_dir()]
        named = [named_policy(path) for path in paths if path not in folders]
        roots = self._parse([*named, *(file for folder in folders for file in self._search(folder))])
        # A file that another includes is judged as part of that one, which may hold its credentials.
        included = {
            part.path.resolve()
            for file in roots
            for part in self.library.policy_files(file, [])[1:]
            if not part.shipped
        }
        included -= {file.resolve() for file in named if file in roots and "version" in roots[file].entries()}
        for file in [file for file in roots if file.resolve() not in included] or roots:
            if "policy" in roots[file].entries():
                self._add_test_file(roots[file])
            else:
                self._add_policy(file)
        # All that were read, but for the presets that a policy includes.
        self.files = list(
            {file.resolve(): file for file in self._read if file in self.library.texts}.values()
        )
        self.suites = [suite for suite in self._suites.values() if suite]
        self.problems = sorted(dict.fromkeys(self.problems), key=lambda problem: problem.place)

    def _search(self, top: Path) -> Iterator[Path]:
        seen = set()
        for directory, folders, names in top.walk(follow_symlinks=True):
            again = directory.resolve() in seen
            seen.add(directory.resolve())
            folders[:] = sorted(name for name in folders if not (again or _SKIPPED.fullmatch(name)))
            hidden = any(part[0] == "." for part in directory.relative_to(top).parts)
            for file in (directory / name for name in sorted(names) if not again):
                if file.suffix.lower() in _SUFFIXES and self._is_ours(file, hidden or file.name[0] == "."):
                    yield file

    def _is_ours(self, file: Path, hidden: bool) -> bool:
        """Other tools' files are passed over. One that cannot be read may be ours, so it counts."""
        try:
            text = self.library.text(file) if file.is_file() else ""
        except Invalid:
            return file.suffix != ".json"
        try:
            root = self.library.parse(file, []) if _MAY_BE_OURS.search(text) else Node(None, file, 0, 0)
        except Invalid:
            return bool(_LOOKS_OURS.search(text)) and not hidden
        keys = {key.lower() for key in root.entries()}
        if keys.isdisjoint(_OWN_KEYS) and not keys.isdisjoint(_KEYS_FOR_CALLS):
            return False
        others = (key for key in keys if key != "version" and root.at("version").value == "1")
        if any(
            difflib.get_close_matches(key, schema.MAIN_FILE.schema["properties"], 1, 0.8) for key in others
        ):
            return True
        if hidden:  # such as .gitlab-ci.yml, where a job may be called tests
            return {"policy", "tests"} <= keys
        return not keys.isdisjoint(_OWN_KEYS) or any("expect" in item.entries() for item in root.items())

    def _parse(self, files: Iterable[Path]) -> dict[Path, Node]:
        roots = {}
        for file in {file.resolve(): file for file in files}.values():
            self._read.append(file)
            try:
                roots[file] = self.library.parse(file, self.problems)
            except Invalid as invalid:
                self.problems += invalid.problems
        return roots

    def _suite(self, file: Path, tests: list[Node] | None, named_at: Node | None = None) -> Suite | None:
        """Also checks `tests` against the policy; by default, its own."""
        if (real := file.resolve()) not in self._suites:
            self._suites[real] = None
            try:
                self._suites[real] = Suite(file, load(self.library, file, named_at))
            except PolicyError as error:
                self.problems += error.problems
        suite, parts = self._suites[real], self.library.policy_files(file, [])
        own = [part for part in parts if not part.shipped]
        self._read += [file, *(part.path for part in own)]
        if tests is None:
            tests = [case for part in own for case in part.root.at("tests").items()]
        if parts and tests:
            self.problems += broken_references(tests, parts, suite.loaded.policy if suite else None)
        return suite

    def _add_policy(self, file: Path) -> None:
        if suite := self._suite(file, None):
            suite.cases += suite.loaded.tests

    def _add_test_file(self, root: Node) -> None:
        suite, named = None, root.at("policy")
        try:
            if isinstance(named.value, str):
                suite = self._suite(_tidy(POLICY_PATH.read(named)), root.at("tests").items(), named)
            cases = schema.TEST_FILE.read(root)["tests"]
        except Invalid as invalid:
            self.problems += invalid.problems
        else:
            if suite:
                suite.cases += cases


def _tidy(file: Path) -> Path:
    short = Path(os.path.normpath(file))
    return short if short.resolve() == file.resolve() else file


def named_policy(path: Path) -> Path:
    """A file, or `preset:NAME`, as given on a command line."""
    try:
        file = POLICY_PATH.read(Node(str(path), Path(), 0, 0))
    except Invalid as invalid:
        raise Unreadable(invalid.problems[0].text) from None
    if file.is_dir() or not os.access(file, os.R_OK):
        why = "it is a folder" if file.is_dir() else "permission denied" if file.exists() else "no such file"
        raise Unreadable(f"cannot read {file}: {why}")
    return file
