"""Readers turn a node into a value or raise `Invalid`. Containers report all their children's problems."""

import difflib
import re
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from functools import partial
from typing import Any

from broker.policy.document import Invalid, Node, Problem
from broker.policy.model import Rate

type Reader[T] = Callable[[Node], T]

_QUANTITY = re.compile(r"(\d[\d_]{0,20}(?:\.\d{1,9})?)\s*([a-z]*)")
_SIZES = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
_SIZES |= {"kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40}
_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60}
_SECONDS |= {"h": 3600, "hour": 3600, "d": 86400, "day": 86400}


def suggest(word: str, known: Iterable[str]) -> str:
    names = sorted(known)
    close = difflib.get_close_matches(word.lower(), names, n=1)
    return f"did you mean {close[0]!r}?" if close else f"choose from: {', '.join(names)}"


def gather[T](steps: Iterable[Callable[[], T]]) -> list[T]:
    """Runs every step, even after one fails, so that the author sees all problems at once."""
    results = []
    problems: list[Problem] = []
    for step in steps:
        try:
            results.append(step())
        except Invalid as invalid:
            problems += invalid.problems
    if problems:
        raise Invalid(*dict.fromkeys(problems))
    return results


def text[T](convert: Callable[[str], T]) -> Reader[T]:
    """Reads one scalar. `convert` explains a bad one with a ValueError."""

    def read(node: Node) -> T:
        if node.value is None:
            raise node.invalid("a value is missing here")
        if not isinstance(node.value, str):
            kind = "a list" if isinstance(node.value, list) else "a mapping"
            raise node.invalid(f"expected a single value, not {kind}")
        try:
            return convert(node.value)
        except ValueError as error:
            raise node.invalid(str(error)) from None

    return read


def list_of[T](item: Reader[T], *, empty: str = "") -> Reader[tuple[T, ...]]:
    """Reads a list; a lone value counts as a list of one. With `empty`, that is the problem with none."""

    def read(node: Node) -> tuple[T, ...]:
        nodes = node.value if isinstance(node.value, list) else [] if node.value is None else [node]
        if empty and not nodes:
            raise node.invalid(empty)
        return tuple(gather(partial(item, child) for child in nodes))

    return read


def _entries(node: Node) -> Mapping[str, tuple[Node, Node]]:
    if node.value is None:
        return {}
    if not isinstance(node.value, dict):
        hint = "with no dashes" if isinstance(node.value, list) else "with a space after the colon"
        raise node.invalid(f"expected `key: value` pairs here, {hint}")
    return node.value


def pairs[K, V](node: Node, entry: Callable[[Node, Node], tuple[K, V]]) -> dict[K, V]:
    """Reads a mapping, one key node and value node at a time."""
    return dict(gather(partial(entry, *pair) for pair in _entries(node).values()))


def map_of[K, V](key: Reader[K], value: Reader[V]) -> Reader[dict[K, V]]:
    return lambda node: pairs(node, lambda left, right: (key(left), value(right)))


def section(keys: Mapping[str, Reader[Any]], *, required: Iterable[str] = ()) -> Reader[dict[str, Any]]:
    """Reads a mapping with fixed keys."""

    def entry(key: Node, value: Node) -> tuple[str, Any]:
        name = str(key.value)
        if name not in keys:
            hint = "put a space after the colon" if ":" in name else suggest(name, keys)
            raise key.invalid(f"unknown key {name!r}; {hint}")
        return name, keys[name](value)

    def read(node: Node) -> dict[str, Any]:
        values = pairs(node, entry)
        if missing := [name for name in required if name not in values]:
            raise node.invalid(f"{' and '.join(map(repr, missing))} must be given here")
        return values

    return read


def refused(why: str) -> Reader[None]:
    def read(node: Node) -> None:
        raise node.invalid(why)

    return read


def choice(*options: str) -> Reader[str]:
    def convert(value: str) -> str:
        if value.lower() not in options:
            raise ValueError(f"unknown value {value!r}; {suggest(value, options)}")
        return value.lower()

    return text(convert)


def matching(pattern: str, expected: str) -> Reader[str]:
    def convert(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"{value!r} is not {expected}")
        return value

    return text(convert)


@text
def boolean(value: str) -> bool:
    if value.lower() not in ("true", "yes", "on", "false", "no", "off"):
        raise ValueError(f"expected true or false, not {value!r}")
    return value.lower() in ("true", "yes", "on")


def _count(value: str) -> int:
    if not re.fullmatch(r"[0-9][0-9_]{0,20}", value):
        raise ValueError(f"expected a whole number such as 1000, not {value!r}")
    return int(value.replace("_", ""))


def _seconds(value: str) -> float:
    match = _QUANTITY.fullmatch(value.lower())
    unit = match and (_SECONDS.get(match[2]) or _SECONDS.get(match[2].removesuffix("s")))
    if not match or not unit or not Decimal(match[1]):
        raise ValueError(f"expected a time above zero with its unit, such as 30s, 10m or 1h, not {value!r}")
    return float(Decimal(match[1])) * unit


count = text(_count)
duration = text(_seconds)


@text
def size(value: str) -> int:
    match = _QUANTITY.fullmatch(value.lower())
    if not match or match[2] not in _SIZES:
        raise ValueError(f"expected a size such as 512KiB, 10MB or 1GiB, not {value!r}")
    return int(Decimal(match[1]) * _SIZES[match[2]])


@text
def rate(value: str) -> Rate:
    requests, _, period = (part.strip() for part in value.partition("/"))
    try:
        if _count(requests):
            return Rate(_count(requests), _seconds(period if period[:1].isdigit() else "1" + period))
    except ValueError:
        pass
    raise ValueError(f"expected a rate above zero, such as 50/s or 600/min, not {value!r}")
