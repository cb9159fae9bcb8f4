"""Keeps the broker's own files, and the secrets that lie about, out of a sandbox's reach."""

import contextlib
import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

from msgspec import Struct

from broker.policy.model import Policy, Source
from broker.sandbox import own_code, survey
from broker.sandbox.git_tokens import GitTokens
from broker.sandbox.refreshing import named_files
from broker.sandbox.scrub import scrub
from broker.sandbox.system import Tools
from broker.sandbox.view import CannotIsolate, View, follow

_STREAMS = ("standard input", "standard output", "standard error")


class Private(Struct, frozen=True):
    """What the broker reads, runs and writes."""

    policy: Policy
    secrets: Mapping[str, bytes]  # by credential
    values: dict[bytes, str]  # those, and any others
    inputs: Sequence[Path]
    outputs: Sequence[Path]
    other_sources: Sequence[Source] = ()
    shares_streams: bool = True


class Guard:
    def __init__(self, view: View, private: Private) -> None:
        self._view, self._private = view, private
        self.git = GitTokens(private.policy, private.secrets)
        self.surprises: dict[str, list[Path]] = {}  # what it did that the user did not ask for, by reason
        self.covered: list[Path] = []  # files with a secret that would show if the host replaced them

    def apply(self, roots: Sequence[Path], tools: Tools) -> None:
        """Of two covers for one file the first stays, so the stricter ones come first."""
        view, private, writable = self._view, self._private, self._view.writable_roots()
        by_commands = list(self._files_of_commands())
        hidden = dict.fromkeys([*by_commands, *private.outputs], b"")
        hidden |= {source.file: name.encode() for name, source in self._sources() if source.file}
        if private.shares_streams:
            _check_streams(private.inputs, list(hidden))
        inodes = {os.stat(path).st_ino for path in (*private.inputs, *hidden) if os.path.isfile(path)}
        found = survey.Survey(cache(lambda: inodes.union(own_code.package_inodes(writable))))
        for root in roots:
            found.search(root)
        for environment in found.environments:
            tools.add_program(environment / "bin/python")
        for path in (*found.closed, *tools.special, *survey.bound_sockets()):
            view.cover(path)

        code = own_code.to_lock(writable)
        locked = [path for path in code if view.can_write(path.resolve())]
        exposed = [path for path in by_commands if view.can_write(path.resolve())]
        self.surprises["read-only, since the broker runs it"] = locked
        for path in sorted([*private.inputs, *hidden, *code], key=lambda each: len(each.resolve().parts)):
            self._lock(path)
        for path, content in hidden.items():
            self._hide(path, content)
        emptied = [path for path in by_commands if view.covers(path.resolve())]
        self.surprises["empty, since a secret's command reads it"] = emptied
        self._follow_hard_links(found.hard_links, hidden, inodes, roots)
        others = [*found.settings, *tools.settings, *private.inputs]
        scrubbed = scrub(
            view, self.git, [*found.git_settings, Path("/etc/gitconfig")], others, private.values
        )
        self.surprises["read-only, with a placeholder for its secret"] = scrubbed
        self.covered = [path for path in (*exposed, *scrubbed) if any(view.places(path.resolve().parent))]

    def _sources(self) -> Iterator[tuple[str, Source]]:
        policy = self._private.policy
        yield from ((credential.placeholder, credential.source) for credential in policy.credentials.values())
        yield from (("", source) for source in self._private.other_sources)
        if policy.network.parent_proxy and isinstance(policy.network.parent_proxy.password, Source):
            yield "", policy.network.parent_proxy.password

    def _files_of_commands(self) -> Iterator[Path]:
        """A command's secret may be in any file that it names."""
        for _, source in self._sources():
            for file in named_files(source):
                if self._view.can_write(file.resolve()) or not os.access(file, os.X_OK):
                    yield file

    def _lock(self, path: Path) -> None:
        view, (real, links) = self._view, follow(path)
        if link := next(filter(view.can_write, links), None):
            fix = f"name {real} itself"
            raise CannotIsolate(
                f"the broker uses {path}, and the command could point the link {link} elsewhere; {fix}"
            )
        if os.path.exists(real):
            view.lock(real)
        elif view.can_write(real):
            raise CannotIsolate(
                f"the broker reads {path}, and the command could create it; keep it elsewhere"
            )
        for root in view.writable_roots():
            if root.is_relative_to(real):
                raise CannotIsolate(
                    f"the command could write to {root}, and the broker runs what is in {real}"
                )

    def _hide(self, path: Path, content: bytes) -> None:
        """A cover comes off if the host replaces the file, so a read-only folder is shown without it."""
        view, (real, links) = self._view, follow(path)
        if os.path.exists(real) and not os.path.isfile(real):
            return  # a device or a pipe
        for each in (*links, real):
            if each.resolve() == real:
                # Kubernetes keeps each version of a secret in a folder whose name starts with two dots.
                with contextlib.suppress(OSError):
                    versions = [name for name in os.listdir(each.parent) if name.startswith("..")]
                    view.freeze(each.parent, [each.name, *versions])
        if os.path.exists(real):
            view.cover(real, content)

    def _follow_hard_links(
        self, links: list[Path], hidden: dict[Path, bytes], named: set[int], roots: Sequence[Path]
    ) -> None:
        folders: dict[Path, None] = {}
        for link in (link for link in links if link.stat().st_nlink > 1):
            if same := [content for path, content in hidden.items() if path.exists() and path.samefile(link)]:
                self._view.cover(link, same[0])
            elif link.stat().st_ino in named or link.parent in roots:
                self._view.lock(link)
            else:  # a package has too many files for a mount each
                folders[link.parent] = None
        packages = []
        for folder in filter(self._view.can_write, folders):  # lazily, since each lock covers those below it
            self._view.lock(folder)
            packages.append(folder)
        self.surprises["read-only, since it shares files with the broker (try UV_LINK_MODE=copy)"] = packages


def _check_streams(inputs: Sequence[Path], hidden: Sequence[Path]) -> None:
    """A stream is open already, so no mount stands between it and the command."""
    for number, name in enumerate(_STREAMS):
        status = os.fstat(number)
        if stat.S_ISDIR(status.st_mode):
            raise CannotIsolate(f"{name} is a folder, which would lead out of the sandbox")
        if stat.S_ISCHR(status.st_mode):  # a terminal, or /dev/null
            continue
        for path in [*hidden, *(inputs if number else ())]:
            if os.path.exists(path) and os.path.samestat(status, os.stat(path)):
                raise CannotIsolate(
                    f"the command's {name} is {path}, which the broker uses; name another file"
                )
