"""YAML text as a tree of nodes that know their place.

Scalars stay text, and the schema gives them a type, so `no` and `1.10` mean what their key says.
The tree is built from parser events to bound its depth and what its aliases expand to.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import yaml
from msgspec import Struct

MAX_DEPTH = 32
MAX_NODES = 1_000_000
_MAX_REPAIRS = 20
_NEEDS_QUOTES = (
    'YAML reads a leading * as an alias; a value that starts with * needs quotes, as in "*.example.com"'
)


class Place(NamedTuple):
    file: Path
    line: int = 0  # 0 for the file as a whole
    column: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}" if self.line else str(self.file)

    @property
    def where(self) -> str:
        return f"{self.file.name}:{self.line}"


class Problem(Struct, frozen=True):
    """`text` is the cause, a semicolon, and the fix."""

    place: Place
    text: str
    secret: bool = False  # the source must not be shown from here on

    def __str__(self) -> str:
        return f"{self.place}: {self.text}"


class Invalid(Exception):
    """One or more problems in a policy file."""

    def __init__(self, *problems: Problem) -> None:
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


class Node(Struct, eq=False):
    value: "str | list[Node] | dict[str, tuple[Node, Node]] | None"  # a mapping keeps each key's node
    file: Path
    line: int
    column: int
    size: int = 1  # nodes at and below this one, with aliases expanded
    height: int = 0  # levels below this one, likewise
    is_block: bool = False  # written after | or >, which add a final newline

    @property
    def place(self) -> Place:
        return Place(self.file, self.line, self.column)

    def invalid(self, text: str, *, secret: bool = False) -> Invalid:
        return Invalid(Problem(self.place, text, secret))

    def at(self, *keys: str) -> "Node":
        """The value under these keys, or an empty one."""
        node = self
        for key in keys:
            if not isinstance(node.value, dict) or key not in node.value:
                return Node(None, node.file, node.line, node.column)
            node = node.value[key][1]
        return node

    def items(self) -> "list[Node]":
        """A lone value counts as a list of one."""
        return self.value if isinstance(self.value, list) else [] if self.value is None else [self]

    def walk(self) -> "Iterator[Node]":
        """Itself and all below it, keys included."""
        yield self
        pairs = (child for pair in self.entries().values() for child in pair)
        for child in self.value if isinstance(self.value, list) else pairs:
            yield from child.walk()

    def plain(self) -> object:
        """As text, lists and dicts."""
        if isinstance(self.value, dict):
            return {name: value.plain() for name, (_, value) in self.value.items()}
        return [item.plain() for item in self.value] if isinstance(self.value, list) else self.value

    def entries(self) -> "dict[str, tuple[Node, Node]]":
        return self.value if isinstance(self.value, dict) else {}


def parse(text: str, file: Path, problems: list[Problem]) -> Node:
    """Adds to `problems` what it can read past, and raises `Invalid` for what it cannot."""
    # YAML would take it for part of a word, and complain about some other line.
    if "\xa0" in text and (match := re.search(r"^[ -]*(?:[\w.-]+:)?\xa0", text, re.MULTILINE)):
        place = Place(file, text.count("\n", 0, match.start()) + 1, len(match[0]))
        raise Invalid(Problem(place, "this is a non-breaking space; type an ordinary one"))
    for attempt in range(_MAX_REPAIRS + 1):
        try:
            return _Composer(yaml.parse(text, Loader=yaml.CSafeLoader), file, problems).document()
        except yaml.MarkedYAMLError as error:
            mark, lines = error.problem_mark, text.split("\n")
            line, column = (mark.line, mark.column) if mark else (0, 0)
            source = "".join(lines[line : line + 1])
            problem = Problem(Place(file, line + 1, column + 1), _explain(error, source))
            if problem.text != _NEEDS_QUOTES or attempt == _MAX_REPAIRS or source[column - 1 : column] != "*":
                break
            problems.append(Problem(Place(file, line + 1, column), _NEEDS_QUOTES))
            lines[line] = f"{source[: column - 1]}x{source[column:]}"
            text = "\n".join(lines)
        except yaml.reader.ReaderError as error:
            line = text.encode()[: error.position].count(b"\n")
            problem = Problem(Place(file, line + 1, 1), "this line holds a control character; remove it")
            break
    raise Invalid(problem)


def _explain(error: yaml.MarkedYAMLError, source: str) -> str:
    if "\t" in source[: len(source) - len(source.lstrip(" \t-"))]:
        return "YAML is indented with spaces, and this line has a tab; replace every such tab with spaces"
    if "alias" in (error.context or ""):
        return _NEEDS_QUOTES
    if "escape" in (error.problem or ""):
        return "a backslash inside double quotes is an escape; use single quotes"
    if source.startswith("```"):
        return "this is a Markdown code fence; remove it"
    began = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
    return (
        f"this is not valid YAML: {error.problem}{began}; "
        "check the indentation, and quote any value that holds one of : # ? { } [ ] ,"
    )


class _Composer:
    def __init__(self, events: Iterator[yaml.Event], file: Path, problems: list[Problem]) -> None:
        self._events = events
        self._problems = problems
        self._file = file
        self._anchors: dict[str, Node] = {}

    def document(self) -> Node:
        root = Node(None, self._file, 1, 1)
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                node = self._node(event, 0)
                if root.value is None:
                    root = node
                elif node.value is not None:
                    raise node.invalid("a policy is one YAML document; remove the --- above")
        return root

    def _node(self, event: yaml.Event, depth: int) -> Node:
        assert isinstance(event, yaml.NodeEvent) and event.start_mark
        node = Node(None, self._file, event.start_mark.line + 1, event.start_mark.column + 1)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise node.invalid(f"no anchor &{event.anchor} comes before this; if it is text, quote it")
            if depth + self._anchors[event.anchor].height > MAX_DEPTH:
                raise node.invalid(f"this alias nests values more than {MAX_DEPTH} deep; write them out flat")
            return self._anchors[event.anchor]
        if tag := getattr(event, "tag", None):
            raise node.invalid(f"YAML tags such as {tag} are not supported; if it is text, quote it")
        if depth > MAX_DEPTH:
            raise node.invalid(f"this is nested more than {MAX_DEPTH} deep; check for a missing bracket")
        if isinstance(event, yaml.ScalarEvent):
            empty = not event.style and event.value in ("", "~", "null", "Null", "NULL")
            node.value = None if empty else event.value
            node.is_block = event.style in ("|", ">")
        else:
            children = []
            while not isinstance(child := next(self._events), yaml.CollectionEndEvent):
                children.append(self._node(child, depth + 1))
                node.size += children[-1].size
                node.height = max(node.height, children[-1].height + 1)
                if node.size > MAX_NODES:
                    raise node.invalid(f"this expands to more than {MAX_NODES:,} values; split the file")
            node.value = children if isinstance(event, yaml.SequenceStartEvent) else self._mapping(children)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _mapping(self, children: list[Node]) -> dict[str, tuple[Node, Node]]:
        entries: dict[str, tuple[Node, Node]] = {}
        for key, value in zip(children[::2], children[1::2], strict=True):
            if not isinstance(key.value, str):
                raise key.invalid("a key must be text; if this is a value, quote it")
            if key.value in entries:
                first = entries[key.value][0].line
                text = f"duplicate key {key.value!r}; it is also on line {first}, so merge the two"
                self._problems.append(Problem(key.place, text))
            else:
                entries[key.value] = (key, value)
        if "<<" in entries:
            key, merged = entries.pop("<<")
            for source in merged.value if isinstance(merged.value, list) else [merged]:
                if not isinstance(source.value, dict):
                    raise key.invalid("<< merges mappings only; give it the alias of one")
                entries |= {name: entry for name, entry in source.value.items() if name not in entries}
        return entries
