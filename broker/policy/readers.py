"""Readers turn a node into a value or raise `Invalid`. Containers report all their children's problems.

Each reader also carries the JSON Schema of what it accepts, so the two cannot drift apart.
"""

import difflib
import re
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from typing import Any

from broker.policy.document import Invalid, Node, Problem
from broker.policy.model import Rate

type Schema = dict[str, Any]

_QUANTITY = re.compile(r"(\d[\d_]{0,20}(?:\.\d{1,9})?)\s*([a-z]*)")
_SIZES = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
_SIZES |= {"kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40}
_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60}
_SECONDS |= {"h": 3600, "hour": 3600, "d": 86400, "day": 86400}
_SCALAR = ["string", "number", "boolean"]  # an editor types what the loader keeps as text


class Reader[T]:
    def __init__(self, read: Callable[[Node], T], schema: Schema) -> None:
        self.read = read
        self.schema = schema

    def about(self, description: str) -> "Reader[T]":
        """With the text that an editor shows for its key."""
        return Reader(self.read, {"description": description, **self.schema})

    def then[U](self, convert: Callable[[Node, T], U]) -> "Reader[U]":
        return Reader(lambda node: convert(node, self.read(node)), self.schema)


def suggest(word: str, known: Iterable[str]) -> str:
    names = sorted(known)
    close = difflib.get_close_matches(word[:100].lower(), names, n=1)
    return f"did you mean {close[0]!r}?" if close else f"choose from: {', '.join(names[:80])}"


def gather[A, T](read: Callable[[A], T], items: Iterable[A]) -> list[T]:
    """Reads every item, even after one fails, so that the author sees all problems at once."""
    results = []
    problems: list[Problem] = []
    for item in items:
        try:
            results.append(read(item))
        except Invalid as invalid:
            problems += invalid.problems
    if problems:
        raise Invalid(*dict.fromkeys(problems))
    return results


def text[T](convert: Callable[[str], T], fix: str = "", **schema: Any) -> Reader[T]:
    """Reads one scalar. `convert` explains a bad one with a ValueError; `fix` completes one that has none."""

    def read(node: Node) -> T:
        if node.value is None:
            raise node.invalid("a value is missing here; give one, or remove the entry")
        if not isinstance(node.value, str):
            kind = "a list" if isinstance(node.value, list) else "a mapping"
            raise node.invalid(f"expected a single value, not {kind}; if it is text, quote it")
        try:
            return convert(node.value)
        except ValueError as error:
            raise node.invalid(str(error) if "; " in str(error) else f"{error}; {fix}") from None

    return Reader(read, {"type": _SCALAR, **schema})


def list_of[T](item: Reader[T], *, empty: str = "") -> Reader[tuple[T, ...]]:
    """Reads a list; a lone value counts as a list of one. With `empty`, that is the fix for none."""

    def read(node: Node) -> tuple[T, ...]:
        nodes = node.items()
        if empty and not nodes:
            raise node.invalid(f"this list is empty; {empty}")
        return tuple(gather(item.read, nodes))

    array = {"type": "array", "minItems": 1} if empty else {"type": ["array", "null"]}
    return Reader(read, {"anyOf": [{**array, "items": item.schema}, item.schema]})


def either[A, B](short: Reader[A], mapping: Reader[B]) -> Reader[A | B]:
    """For a value that has a short form."""
    return Reader(
        lambda node: mapping.read(node) if isinstance(node.value, dict) else short.read(node),
        {"anyOf": [short.schema, {**mapping.schema, "type": "object"}]},
    )


def _entries(node: Node) -> Iterable[tuple[Node, Node]]:
    if node.value is None:
        return ()
    if not isinstance(node.value, dict):
        hint = "remove the dashes" if isinstance(node.value, list) else "put a space after each colon"
        raise node.invalid(f"expected `key: value` pairs here; {hint}")
    return node.value.values()


def map_of[K, V](key: Reader[K], value: Reader[V]) -> Reader[dict[K, V]]:
    def entry(pair: tuple[Node, Node]) -> list[Any]:
        return gather(lambda side: (key, value)[side].read(pair[side]), (0, 1))

    return Reader(
        lambda node: dict(gather(entry, _entries(node))),
        {"type": ["object", "null"], "propertyNames": key.schema, "additionalProperties": value.schema},
    )


def section(keys: Mapping[str, Reader[Any]], *, required: tuple[str, ...] = ()) -> Reader[dict[str, Any]]:
    """Reads a mapping with fixed keys."""

    def read(node: Node) -> dict[str, Any]:
        values: dict[str, Any] = {}
        problems: list[Problem] = []
        hints = ""
        for key, value in _entries(node):
            name = str(key.value)
            if name not in keys:
                hint = "put a space after the colon" if ":" in name else suggest(name, keys)
                hints += f"{hint} {name.partition(':')[0]!r}"
                problems += key.invalid(f"unknown key {name!r}; {hint}").problems
                continue
            try:
                values[name] = keys[name].read(value)
            except Invalid as invalid:
                values[name] = None
                problems += invalid.problems
        for name in required:
            if name not in values and repr(name) not in hints:  # a misspelt key is reported once
                example = f"{name}: {keys[name].schema.get('examples', ['...'])[0]}"
                problems += node.invalid(f"{name!r} must be given here; add `{example}`").problems
        if problems:
            raise Invalid(*problems)
        return values

    properties = {name: reader.schema for name, reader in keys.items()}
    schema: Schema = {"type": ["object", "null"], "properties": properties, "additionalProperties": False}
    return Reader(read, schema | ({"type": "object", "required": list(required)} if required else {}))


def as_written(reader: Reader[Any]) -> Reader[Any]:
    """Checks a part of one file, which is to become a part of another."""
    return reader.then(lambda node, _: node.plain())


def refused(why: str) -> Reader[None]:
    def read(node: Node) -> None:
        raise node.invalid(why)

    return Reader(read, {"not": {}})


def any_case(words: Iterable[str]) -> list[Schema]:
    """For `anyOf`. An editor offers the words, and accepts them in any case."""
    listed = sorted(words)
    spelled = (re.sub("[A-Za-z]", lambda m: f"[{m[0].upper()}{m[0].lower()}]", word) for word in listed)
    return [{"enum": listed}, {"type": "string", "pattern": f"^({'|'.join(spelled)})$"}]


def choice(*options: str) -> Reader[str]:
    def convert(value: str) -> str:
        if value.lower() not in options:
            raise ValueError(f"unknown value {value!r}; {suggest(value, options)}")
        return value.lower()

    return text(convert, anyOf=any_case(options))


def matching(pattern: str, expected: str, fix: str, **schema: Any) -> Reader[str]:
    def convert(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"{value!r} is not {expected}; {fix}")
        return value

    return text(convert, pattern=f"^({pattern})$", **schema)


def _boolean(value: str) -> bool:
    if value.lower() not in ("true", "yes", "on", "false", "no", "off"):
        raise ValueError(f"unknown value {value!r}; write true or false")
    return value.lower() in ("true", "yes", "on")


def parse_count(value: str) -> int:
    if not re.fullmatch(r"[0-9][0-9_]{0,20}", value):
        raise ValueError(f"{value!r} is not a whole number; write digits only, as in 1000")
    return int(value.replace("_", ""))


def parse_seconds(value: str) -> float:
    match = _QUANTITY.fullmatch(value.lower())
    unit = match and (_SECONDS.get(match[2]) or _SECONDS.get(match[2].removesuffix("s")))
    if not match or not unit:
        raise ValueError(f"{value!r} is not a time; write it with its unit, as in 30s, 10m or 1h")
    return float(Decimal(match[1].replace("_", ""))) * unit


def parse_duration(value: str) -> float:
    if not (seconds := parse_seconds(value)):
        raise ValueError("this time is zero; give a longer one, or leave it out")
    return seconds


def parse_size(value: str) -> int:
    match = _QUANTITY.fullmatch(value.lower())
    if not match or match[2] not in _SIZES:
        raise ValueError(f"{value!r} is not a size; write one such as 512KiB, 10MB or 1GiB")
    return int(Decimal(match[1].replace("_", "")) * _SIZES[match[2]])


def _rate(value: str) -> Rate:
    requests, _, period = (part.strip() for part in value.partition("/"))
    try:
        if parse_count(requests):
            return Rate(
                parse_count(requests), parse_duration(period if period[:1].isdigit() else "1" + period)
            )
    except ValueError:
        pass
    raise ValueError(f"{value!r} is not a rate; write one above zero, such as 50/s or 600/min")


string = text(str)
boolean = text(_boolean, anyOf=[{"type": "boolean"}, *any_case(["true", "yes", "on", "false", "no", "off"])])
count = text(parse_count, type=["integer", "string"], minimum=0, pattern="^[0-9][0-9_]*$")
duration = text(
    parse_duration, type="string", pattern=r"^[0-9][0-9_.]*\s*[A-Za-z]+$", examples=["30s", "10m"]
)
size = text(parse_size, pattern=r"^[0-9][0-9_.]*\s*([KkMmGgTt][Ii]?)?[Bb]?$", examples=["10MiB"])
rate = text(_rate, type="string", pattern=r"^[0-9][0-9_]*\s*/", examples=["50/s", "600/min"])
