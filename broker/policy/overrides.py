"""Finds the `_method` field, which Rails, Laravel, Symfony and Spring take for a POST's real method."""

import re
from collections.abc import Callable
from functools import cache
from typing import NamedTuple, Protocol

import msgspec

from broker.policy.rules import METHODS
from broker.scan import engine
from broker.scan.findings import ScanError

_MOST = 1000  # fields in one piece of a body
_AROUND = 512  # more than a field's name, and more than is read of its value
_UNREADABLE = frozenset({"GET", "PUT", "PATCH", "DELETE"})  # what a value may mean, if it is not plain
_WORD = "([A-Za-z]{1,16})"


def _spelled(escape: str, *characters: str) -> str:
    return "".join(f"(?:[{each}]|{escape}(?:{each.encode().hex('|')}))" for each in characters)


class Syntax(NamedTuple):
    name: str  # for Hyperscan
    value: str  # what follows the name; without a word in it, this was no field


# PHP reads "." in a name as "_", skips spaces before it and cuts it at a NUL. Rack 2 drops its brackets.
# Long padding counts as a start or an end, since what lies beyond it may be in another piece.
_PAD, _CLOSE, _QUOTE = r"(?:[ +\[\]]|%20|%5[bd])", r"(?:\]|%5d)", r"""[\s"'\[\]]"""
FORM = Syntax(
    rf"(?:[&;]{_PAD}{{0,63}}|{_PAD}{{64}}){_spelled('%', '_.', *'method')}"
    rf"(?:{_CLOSE}{{0,7}}(?:=|%00|\x00)|{_CLOSE}{{8}})",
    rf"{_WORD}(?:&|\Z)",
)
MULTIPART = Syntax(
    rf"(?:(?:[;:]\s{{0,63}}|\s{{64}})name={_QUOTE}{{0,63}}|{_QUOTE}{{64}})[_.]method",
    rf'\w|"\r\n\r\n{_WORD}\r\n--',
)
_JSON_KEY = '"' + _spelled(r"\\u00", *"_method") + '"'


class Search(Protocol):
    """Follows one query or body."""

    def feed(self, data: bytes, *, last: bool = False) -> frozenset[str]:
        """The methods that the request may be taken for."""


def syntaxes_of(content_type: bytes) -> list[Syntax]:
    """Servers go by parts of the type, and Rack takes a body of no type, or no boundary, for a form."""
    kind = content_type.lower()
    multipart = b"multipart/" in kind
    form = not kind or b"x-www-form-urlencoded" in kind or (multipart and b"boundary=" not in kind)
    return [FORM] * form + [MULTIPART] * multipart


def is_json(content_type: bytes) -> bool:
    """As Laravel decides it."""
    return re.search(rb"(?i)[/+]json", content_type) is not None


@cache
def _triggers(expression: str, flags: int) -> engine.Triggers:
    return engine.Triggers([(expression, engine.ANY_CASE | flags)], _MOST)


def _method(word: str) -> frozenset[str]:
    return frozenset({word.upper()}.intersection(METHODS))


class FieldSearch:
    def __init__(self, syntax: Syntax) -> None:
        self._syntax = syntax
        self._window = b"&"
        self._searched = 0  # names that end up to here in the window have been read

    def feed(self, data: bytes, *, last: bool = False) -> frozenset[str]:
        window, methods = self._window + data, frozenset[str]()
        after, until = self._searched, len(window) if last else max(self._searched, len(window) - _AROUND)
        self._window, self._searched = window[max(0, until - _AROUND) :], min(until, _AROUND)
        try:
            hits = _triggers(self._syntax.name, 0).hits(window)
        except ScanError:
            return _UNREADABLE
        for _, end in hits:
            if after < end <= until:
                match = re.compile(self._syntax.value.encode()).match(window, end, end + _AROUND)
                methods |= _method((match[1] or b"").decode()) if match else _UNREADABLE
        return methods


class _TopLevel(msgspec.Struct):
    method: str | None = msgspec.field(name="_method", default=None)


class JsonSearch:
    """Only a key at the top counts, so a body in which the name occurs at all is parsed.

    `whole` gives the body once it has ended, or None if it is too large.
    """

    def __init__(self, whole: Callable[[], bytes | None]) -> None:
        self._whole = whole
        self._tail = b""
        self._occurs = False

    def feed(self, data: bytes, *, last: bool = False) -> frozenset[str]:
        window = self._tail + data
        self._tail = window[-_AROUND:]
        self._occurs = self._occurs or bool(_triggers(_JSON_KEY, engine.ONCE).hits(window))
        if not (last and self._occurs):
            return frozenset()
        body = self._whole() or b""
        if re.match(rb"\s*\[", body):
            return frozenset()
        try:
            value = msgspec.json.decode(body, type=_TopLevel).method
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):  # a server may be less strict
            return _UNREADABLE
        return _method(value or "")
