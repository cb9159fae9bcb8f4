"""Finds placeholders, names the place that each is in, and writes secrets in their stead."""

import base64
import binascii
import html
import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache, lru_cache
from typing import NamedTuple
from urllib.parse import quote_from_bytes, unquote_to_bytes

from broker.policy.model import PLACEHOLDER_PREFIX
from broker.scan import engine
from broker.scan.findings import Edit

PREFIX = PLACEHOLDER_PREFIX.encode()
_LONGEST_NAME = 101  # one more than a credential's name, so that a longer one is still unknown
_PLACEHOLDER = re.compile(PREFIX + rb"([A-Za-z0-9_]{1,%d})" % _LONGEST_NAME)
_OPEN_ESCAPE = re.compile(rb"(?:%[0-9A-Fa-f]?|\\|\\u[0-9A-Fa-f]{0,3})\Z")
_BEARER = re.compile(rb"(?i:bearer|token) +" + _PLACEHOLDER.pattern)
_AUTHORIZATION = len(b"authorization")  # Basic hides a placeholder in base64
_WORTH_A_GATE = 16 * 1024

type Escape = Callable[[bytes], bytes]
# Given a credential's name and the placements that describe where it stands, gives what to write there.
type Lookup = Callable[[str, tuple[str, ...]], bytes]


def verbatim(secret: bytes) -> bytes:
    return secret


def for_query(secret: bytes) -> bytes:
    return quote_from_bytes(secret, safe="").encode()


def for_path(secret: bytes) -> bytes:
    return quote_from_bytes(secret, safe=":@").encode()


def for_json(secret: bytes) -> bytes:
    return json.dumps(secret.decode())[1:-1].encode()


def for_xml(secret: bytes) -> bytes:
    return html.escape(secret.decode()).encode()


@lru_cache(maxsize=16)
def escape_for(content_type: bytes) -> Escape:
    media_type = content_type.partition(b";")[0].strip().lower()
    if b"json" in media_type:
        return for_json
    if media_type.endswith((b"/xml", b"+xml")):
        return for_xml
    return for_query if media_type == b"application/x-www-form-urlencoded" else verbatim


def escape_for_text(message: bytes) -> Escape:
    """A WebSocket message has no content type."""
    return for_json if message[:64].lstrip(b"0123456789 \r\n\t")[:1] in (b"{", b"[") else verbatim


def _placements(match: re.Match[bytes], placements: tuple[str, ...]) -> tuple[str, ...]:
    # After half an escape, a server would decode the secret's first bytes, and an echo of the rest
    # would not be recognised.
    split = _OPEN_ESCAPE.search(match.string, max(0, match.start() - 5), match.start())
    return ("the middle of an escape sequence",) if split else placements


def fill(data: bytes, placements: tuple[str, ...], lookup: Lookup, escape: Escape = verbatim) -> bytes:
    if data.find(PREFIX) < 0:
        return data
    return _PLACEHOLDER.sub(lambda m: escape(lookup(m[1].decode(), _placements(m, placements))), data)


def fill_target(target: bytes, lookup: Lookup) -> bytes:
    """Fills a path and its query."""
    if target.find(PREFIX) < 0:
        return target
    path, mark, query = target.partition(b"?")
    parameters = []
    for parameter in query.split(b"&"):
        name, equals, value = parameter.partition(b"=")
        fill(name, ("the name of a query parameter",), lookup)
        placement = "query:" + unquote_to_bytes(name).decode(errors="replace")
        parameters.append(name + equals + fill(value, (placement,), lookup, for_query))
    return fill(path, ("path",), lookup, for_path) + mark + b"&".join(parameters)


def basic_credentials(authorization: bytes) -> bytes | None:
    """The `user:password` inside an Authorization value, if it is Basic."""
    if authorization[:6].lower() != b"basic ":
        return None
    try:
        return base64.b64decode(authorization[6:].strip() + b"==")
    except binascii.Error:
        return None


def fill_headers(fields: Iterable[tuple[bytes, bytes]], lookup: Lookup) -> list[tuple[bytes, bytes]]:
    return [
        _fill_header(*field, lookup)
        if len(field[0]) == _AUTHORIZATION or b" ".join(field).find(PREFIX) >= 0
        else field
        for field in fields
    ]


def _fill_header(name: bytes, value: bytes, lookup: Lookup) -> tuple[bytes, bytes]:
    fill(name, ("the name of a header",), lookup)
    return name, _fill_value(name, value, lookup)


def _fill_value(name: bytes, value: bytes, lookup: Lookup) -> bytes:
    lower = name.lower()
    if lower == b"authorization":
        if match := _BEARER.fullmatch(value):
            secret = lookup(match[1].decode(), ("bearer", "header:authorization"))
            return value[: match.start(1) - len(PREFIX)] + secret
        if PREFIX not in value and PREFIX in (pair := basic_credentials(value) or b""):
            return value[:6] + base64.b64encode(fill(pair, ("basic",), lookup))
    return fill(value, ("header:" + lower.decode(),), lookup) if PREFIX in value else value


class Spot(NamedTuple):
    """A placeholder in a body."""

    start: int
    end: int
    name: str
    placements: tuple[str, ...]


@cache
def _gate() -> engine.Triggers:
    return engine.Triggers([(PLACEHOLDER_PREFIX, engine.ONCE)], 1)


class BodySearch:
    """Finds placeholders in a stream. After `finish` it starts on a new one."""

    _KEEP = 5 + len(PREFIX) + _LONGEST_NAME

    def __init__(self) -> None:
        self._tail = b""
        self._offset = 0  # of the tail, in the stream
        self._searched = 0

    def feed(self, data: bytes, *, last: bool = False) -> Iterator[Spot]:
        window, offset = self._tail + data, self._offset
        absent = len(window) > _WORTH_A_GATE and not _gate().hits(window)
        position = -1 if absent else window.find(PREFIX, max(0, self._searched - offset))
        for match in _PLACEHOLDER.finditer(window, position) if position >= 0 else ():
            if match.end() == len(window) and not last:
                break  # the name may go on
            self._searched = offset + match.end()
            yield Spot(
                offset + match.start(), self._searched, match[1].decode(), _placements(match, ("body",))
            )
        self._tail = window[-self._KEEP :]
        self._offset = offset + len(window) - len(self._tail)

    def finish(self) -> list[Spot]:
        spots = list(self.feed(b"", last=True))
        self._tail, self._offset, self._searched = b"", 0, 0
        return spots


def splice(pieces: Iterable[bytes], edits: Iterable[Edit]) -> Iterator[bytes]:
    """The stream `pieces`, edited. Edits are in order and do not overlap."""
    remaining = iter(edits)
    edit = next(remaining, None)
    offset = resume = 0
    for piece in pieces:
        parts = []
        while edit and edit.start < offset + len(piece):
            parts += [piece[max(0, resume - offset) : edit.start - offset], edit.text]
            resume = edit.end
            edit = next(remaining, None)
        yield b"".join([*parts, piece[max(0, resume - offset) :]])
        offset += len(piece)
