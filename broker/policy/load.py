"""Reads a policy file and its includes into one `Policy`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from broker.codes import Code, Denial
from broker.policy import document, readers, schema
from broker.policy.document import Invalid, Node, Problem
from broker.policy.model import MIB, HeaderRules, Limits, NetworkSettings, Policy, Redirects, Rule
from broker.policy.rules import RuleBuilder
from broker.scan.detectors import GROUPS
from broker.scan.patterns import Pattern
from broker.scan.personal import opt_in

MAX_FILE_BYTES = 8 * MIB
MAX_INCLUDE_DEPTH = 16


class PolicyError(Denial):
    def __init__(self, code: Code, problems: tuple[Problem, ...]) -> None:
        super().__init__(code, "\n".join(map(str, problems)))
        self.problems = problems


def load_policy(file: Path, watch: Callable[[Path], None] = lambda _: None) -> Policy:
    """`watch` hears of each file that the result depends on, before it is read."""
    loader = _Loader(watch)
    try:
        return loader.load(file)
    except Invalid as invalid:
        only_dlp = all((problem.file, problem.line) in loader.dlp_lines for problem in invalid.problems)
        code = Code.DLP_POLICY_UNAVAILABLE if only_dlp else Code.EGRESS_POLICY_UNAVAILABLE
        raise PolicyError(code, invalid.problems) from None


def _child(node: Node | None, key: str) -> Node | None:
    return node.value[key][1] if node and isinstance(node.value, dict) and key in node.value else None


class _Loader:
    def __init__(self, watch: Callable[[Path], None]) -> None:
        self._watch = watch
        self._files: list[dict[str, Any]] = []  # each file before those it includes
        self._seen: set[Path] = set()
        self._patterns: dict[str, Pattern] = {}
        self.dlp_lines: set[tuple[Path, int]] = set()

    def load(self, file: Path) -> Policy:
        self._read(file, ())
        main = self._files[0]
        own = {side: self._collect_patterns(side) for side in ("dlp", "responses")}
        builder = RuleBuilder(self._detectors)
        steps: list[Callable[[], Any]] = [
            partial(self._rules, builder, "allow"),
            partial(self._rules, builder, "deny"),
            partial(self._detect, main.get("dlp", {})),
            partial(self._detect, main.get("responses", {})),
        ]
        allow, deny, dlp_detect, responses_detect = readers.gather(steps)
        return Policy(
            allow=allow,
            deny=deny,
            credentials=main.get("credentials", {}),
            redirects=Redirects(**main.get("redirects", {})),
            headers=HeaderRules(**main.get("headers", {})),
            dlp_detect=dlp_detect | own["dlp"],
            dlp_ignore=frozenset(main.get("dlp", {}).get("ignore", ())),
            responses_detect=responses_detect | own["responses"],
            patterns={
                name: found for name in sorted(dlp_detect | responses_detect) if (found := opt_in(name))
            }
            | self._patterns,
            limits=Limits(**main.get("limits", {})),
            network=NetworkSettings(**main.get("network", {})),
        )

    def _read(self, file: Path, includers: tuple[Path, ...], named_at: Node | None = None) -> None:
        place = named_at or Node(None, file, 0, 0)
        self._watch(file)
        real = file.resolve()
        if real in includers:
            raise place.invalid(f"{file} ends up including itself")
        if len(includers) > MAX_INCLUDE_DEPTH:
            raise place.invalid(f"includes are nested more than {MAX_INCLUDE_DEPTH} deep")
        if real in self._seen:
            return
        self._seen.add(real)
        root = document.parse(_text(file, place), file)
        if root.value is None and not includers:
            raise root.invalid("the policy is empty; it starts with `version: 1`")
        self._note_dlp(_child(root, "dlp"))
        if (ca_file := _child(_child(root, "network"), "ca_file")) and isinstance(ca_file.value, str):
            self._watch(schema.path(ca_file))
        values = (schema.INCLUDED_FILE if includers else schema.MAIN_FILE)(root)
        self._files.append(values)
        readers.gather(
            partial(self._read, included, (*includers, real), node)
            for node, included in values.get("include", ())
        )

    def _note_dlp(self, top: Node | None) -> None:
        nodes = [top] if top else []
        while nodes:
            node = nodes.pop()
            self.dlp_lines.add((node.file, node.line))
            if isinstance(node.value, dict):
                nodes += [child for entry in node.value.values() for child in entry]
            elif isinstance(node.value, list):
                nodes += node.value

    def _collect_patterns(self, side: str) -> frozenset[str]:
        names = set()
        for values in self._files:
            for name, (node, pattern) in values.get(side, {}).get("patterns", {}).items():
                if name in self._patterns or name in GROUPS:
                    raise node.invalid(f"a detector or pattern is already called {name!r}; rename this one")
                self._patterns[name] = pattern
                names.add(name)
        return frozenset(names)

    def _detectors(self, node: Node) -> frozenset[str]:
        name = readers.text(str)(node)
        if name not in GROUPS and name not in self._patterns:
            raise node.invalid(
                f"unknown detector {name!r}; {readers.suggest(name, [*GROUPS, *self._patterns])}"
            )
        return GROUPS.get(name) or frozenset({name})

    def _detect(self, section: dict[str, Any]) -> frozenset[str]:
        if "detect" not in section:
            return GROUPS["secrets"]
        return frozenset().union(
            *readers.gather(partial(self._detectors, node) for node in section["detect"])
        )

    def _rules(self, builder: RuleBuilder, kind: str) -> tuple[Rule, ...]:
        drafts = [draft for values in self._files for draft in values.get(kind, ())]
        return tuple(readers.gather(partial(builder.build, *draft, deny=kind == "deny") for draft in drafts))


def _text(file: Path, place: Node) -> str:
    try:
        with file.open(encoding="utf-8-sig") as stream:
            text = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise place.invalid(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise place.invalid(f"{file} is not UTF-8 text; save it as UTF-8") from None
    if len(text) > MAX_FILE_BYTES:
        raise place.invalid(f"{file} is larger than {MAX_FILE_BYTES // MIB} MiB")
    return text
