"""Finds the `_method` field, which Rails, Laravel, Symfony and Spring take for a POST's real method."""

import re
from functools import cache
from typing import NamedTuple

from broker.scan import engine

_MOST = 1000  # fields in one piece of a body
_AROUND = 256  # more than a field's name, and more than is read of its value
_UNREADABLE = frozenset({"GET", "PUT", "PATCH", "DELETE"})  # what a value may mean, if it is not plain

# Any letter may be escaped, and PHP reads "." in a name as "_".
_NAME = "".join(rf"(?:[{chars}]|(?:%|\\u00)(?:{chars.encode().hex('|')}))" for chars in ("_.", *"method"))
_METHOD = "([A-Za-z]{3,16})"


class Syntax(NamedTuple):
    name: str  # for Hyperscan
    value: str  # what follows the name; without a method in it, this was no field


FORM = Syntax(rf"(?:[&; +]|%20){_NAME}=", rf"{_METHOD}(?:&|\Z)")
_JSON = Syntax(rf'"{_NAME}"', rf'\s*(?:[,}}\]]|:\s*"{_METHOD}")')
# Long white space also counts as a start, since what came before it may be in an earlier piece.
_MULTIPART = Syntax(
    rf"""(?:[;:]\s*name=|\s{{64}}(?:name=)?)[\s"']*{_NAME}""", rf'\w|"\r\n\r\n{_METHOD}\r\n--'
)
SYNTAXES = (FORM, _JSON, _MULTIPART)


def syntax_of(content_type: bytes) -> Syntax | None:
    """Rack takes a body of no type for a form."""
    content_type = content_type.lower()
    if content_type.startswith(b"multipart/"):
        return _MULTIPART
    if not content_type or content_type.startswith(b"application/x-www-form-urlencoded"):
        return FORM
    return _JSON if b"json" in content_type else None


@cache
def _names(syntax: Syntax) -> engine.Triggers:
    return engine.Triggers([(syntax.name, engine.ANY_CASE)], _MOST)


class OverrideSearch:
    """Follows one query or body."""

    def __init__(self, syntax: Syntax) -> None:
        self._syntax = syntax
        self._window = b"&"
        self._searched = 0  # names that end up to here in the window have been read

    def feed(self, data: bytes, *, last: bool = False) -> set[str]:
        """The methods that the request may be taken for."""
        window, methods = self._window + data, set[str]()
        until = len(window) if last else max(self._searched, len(window) - _AROUND)
        for _, end in _names(self._syntax).hits(window):
            if self._searched < end <= until:
                match = re.compile(self._syntax.value.encode()).match(window, end, end + _AROUND)
                if not match:
                    methods |= _UNREADABLE
                elif match[1]:
                    methods.add(match[1].decode().upper())
        self._window = window[max(0, until - _AROUND) :]
        self._searched = min(until, _AROUND)
        return methods
