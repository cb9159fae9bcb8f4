"""Finds placeholders, names the place that each is in, and writes secrets in their stead."""

import base64
import binascii
import html
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from typing import NamedTuple
from urllib.parse import quote_from_bytes, unquote_to_bytes

from broker.policy.model import PLACEHOLDER_PREFIX
from broker.scan import engine
from broker.scan.escapes import LONGEST_OPEN, OPEN_EITHER
from broker.scan.findings import Edit

PREFIX = PLACEHOLDER_PREFIX.encode()
_LONGEST_NAME = 101  # one more than a credential's name, so that a longer one is still unknown
_BEFORE_BEARER = re.compile(rb"(?i:bearer|token) +")
_BEFORE_KEY_ID = re.compile(rb"AWS4-HMAC-SHA256 +Credential=")
_AUTHORIZATION = len(b"authorization")  # Basic hides a placeholder in base64
_IN_HALF_OF_BASIC = ("part of a Basic user or password", "header:authorization")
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
    split = OPEN_EITHER.search(match.string, max(0, match.start() - LONGEST_OPEN), match.start())
    return ("the middle of an escape sequence",) if split else placements


def basic_credentials(authorization: bytes) -> bytes | None:
    """The `user:password` inside an Authorization value, if it is Basic."""
    if authorization[:6].lower() != b"basic ":
        return None
    try:
        return base64.b64decode(authorization[6:].strip() + b"==")
    except binascii.Error:
        return None


class Finder:
    """Knows a policy's placeholders: `scrydon_secret_NAME`, and each of `aliases`, which lead to names."""

    def __init__(self, aliases: Mapping[str, str]) -> None:
        self._aliases = {alias.encode(): name for alias, name in aliases.items()}
        forms = [PREFIX + rb"([A-Za-z0-9_]{1,%d})" % _LONGEST_NAME, *map(re.escape, self._aliases)]
        self.expression = re.compile(b"|".join(forms))
        self.longest = max([len(PREFIX) + _LONGEST_NAME, *map(len, aliases)])

    @cached_property
    def _gate(self) -> engine.Triggers:
        endings = (re.escape(text[-32:]).decode() for text in (PREFIX, *self._aliases))
        return engine.Triggers([(tuple(endings), engine.ONCE)], 1)

    def may_be_in(self, data: bytes) -> bool:
        if self._aliases or len(data) > _WORTH_A_GATE:
            return bool(self._gate.hits(data))
        return data.find(PREFIX) >= 0

    def name_of(self, match: re.Match[bytes]) -> str:
        return match[1].decode() if match[1] else self._aliases[match[0]]

    def without(self, data: bytes) -> bytes:
        return self.expression.sub(b"", data) if self.may_be_in(data) else data

    def names_in(self, target: bytes, fields: Iterable[tuple[bytes, bytes]]) -> dict[str, tuple[str, ...]]:
        """The credentials that a head uses, each with a place where it does."""
        used: dict[str, tuple[str, ...]] = {}

        def note(name: str, placements: tuple[str, ...]) -> bytes:
            used[name] = placements
            return b""

        self.fill_target(target, note)
        self.fill_headers(fields, note)
        return used

    def fill(
        self, data: bytes, placements: tuple[str, ...], lookup: Lookup, escape: Escape = verbatim
    ) -> bytes:
        if not self.may_be_in(data):
            return data
        return self.expression.sub(
            lambda m: escape(lookup(self.name_of(m), _placements(m, placements))), data
        )

    def fill_target(self, target: bytes, lookup: Lookup) -> bytes:
        """Fills a path and its query."""
        if not self.may_be_in(target):
            return target
        path, mark, query = target.partition(b"?")
        parameters = []
        for parameter in query.split(b"&"):
            name, equals, value = parameter.partition(b"=")
            self.fill(name, ("the name of a query parameter",), lookup)
            placement = "query:" + unquote_to_bytes(name).decode(errors="replace")
            placements = (placement, "sigv4") if placement == "query:X-Amz-Credential" else (placement,)
            parameters.append(name + equals + self.fill(value, placements, lookup, for_query))
        return self.fill(path, ("path",), lookup, for_path) + mark + b"&".join(parameters)

    def fill_headers(
        self, fields: Iterable[tuple[bytes, bytes]], lookup: Lookup
    ) -> list[tuple[bytes, bytes]]:
        aliased = bool(self._aliases)
        return [
            (field[0], self._fill_value(*field, lookup))
            if aliased or len(field[0]) == _AUTHORIZATION or b" ".join(field).find(PREFIX) >= 0
            else field
            for field in fields
        ]

    def _fill_value(self, name: bytes, value: bytes, lookup: Lookup) -> bytes:
        lower, start = name.lower(), b""
        if lower != b"authorization":
            self.fill(name, ("the name of a header",), lookup)
        elif (bearer := _BEFORE_BEARER.match(value)) and (
            match := self.expression.fullmatch(value, bearer.end())
        ):
            return bearer[0] + lookup(self.name_of(match), ("bearer", "header:authorization"))
        elif (signed := _BEFORE_KEY_ID.match(value)) and (
            match := self.expression.match(value, signed.end())
        ):
            start = signed[0] + lookup(self.name_of(match), ("sigv4", "header:authorization"))
            value = value[match.end() :]
        elif not self.may_be_in(value) and self.expression.search(pair := basic_credentials(value) or b""):
            return value[:6] + base64.b64encode(self._fill_pair(pair, lookup))
        return start + self.fill(value, ("header:" + lower.decode(),), lookup)

    def _fill_pair(self, pair: bytes, lookup: Lookup) -> bytes:
        """With padding before it, a secret could be cut short by a server that quotes only so much."""

        def secret_for(match: re.Match[bytes]) -> bytes:
            start, end = match.span()  # the pair is not split first, since an alias may hold a colon
            is_user = start == 0 and pair[end : end + 1] in (b"", b":")
            whole = is_user or (end == len(pair) and start == pair.find(b":") + 1)
            return lookup(self.name_of(match), _placements(match, ("basic",) if whole else _IN_HALF_OF_BASIC))

        return self.expression.sub(secret_for, pair)


class Spot(NamedTuple):
    """A placeholder in a body."""

    start: int
    end: int
    name: str
    placements: tuple[str, ...]


class BodySearch:
    """Finds placeholders in a stream. After `finish` it starts on a new one."""

    def __init__(self, finder: Finder) -> None:
        self._finder = finder
        self._tail = b""
        self._offset = 0  # of the tail, in the stream
        self._searched = 0

    def feed(self, data: bytes, *, last: bool = False) -> Iterator[Spot]:
        finder, window, offset = self._finder, self._tail + data, self._offset
        position = max(0, self._searched - offset)
        for match in finder.expression.finditer(window, position) if finder.may_be_in(window) else ():
            if match.end() == len(window) and not last:
                break  # the name may go on
            self._searched = offset + match.end()
            yield Spot(
                offset + match.start(), self._searched, finder.name_of(match), _placements(match, ("body",))
            )
        self._tail = window[-LONGEST_OPEN - finder.longest :]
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
