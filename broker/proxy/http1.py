"""HTTP/1 on llhttp: bytes to events, and messages to bytes. No message is ever relayed as it came."""

from collections import deque
from typing import Any

import httptools

from broker.chain.messages import MAX_HEAD_BYTES, Fields

HEAD, DATA, END, ERROR, TOO_LARGE = range(5)


class Reader:
    """Collects llhttp's callbacks as (kind, value) events.

    HEAD carries (method or status, target or reason, version, fields, keep-alive), DATA a list of
    pieces, END the trailers, ERROR and TOO_LARGE a description.
    """

    def __init__(self, *, requests: bool) -> None:
        self.events: deque[tuple[int, Any]] = deque()
        self.rest: bytes | None = None  # what follows a CONNECT or an upgrade; it is not HTTP/1
        self.begun = 0  # messages
        self.in_message = False
        self._requests = requests
        self._parser: Any = (httptools.HttpRequestParser if requests else httptools.HttpResponseParser)(self)
        self._line = b""
        self._fields: list[tuple[bytes, bytes]] = []
        self._stalled = (
            0  # bytes of an unfinished head, chunk header or trailers, which llhttp would not limit
        )
        self._failed = False

    def feed(self, data: bytes) -> None:
        if self.rest is not None:
            self.rest += data
            return
        while data and not self._failed:
            self._stalled += len(data)
            try:
                self._parser.feed_data(data)
                data = b""
            except httptools.HttpParserUpgrade as upgrade:
                data = self._after_upgrade(data[upgrade.args[0] :])
            except httptools.HttpParserError as error:
                self._fail(ERROR, str(error))
            if self._stalled > MAX_HEAD_BYTES and not self._failed:
                self._fail(TOO_LARGE, f"a head, chunk header or trailer is over {MAX_HEAD_BYTES} bytes")

    def close(self) -> None:
        self._failed = True
        self._parser = None  # it refers back to this reader

    def _fail(self, kind: int, description: str) -> None:
        self.events.append((kind, description))
        self._failed = True

    def _after_upgrade(self, rest: bytes) -> bytes:
        first, _, version, fields, _ = self.events[-2][1]
        upgrades = [value.lower() for name, value in fields if name.lower() == b"upgrade"]
        # An offer in HTTP/1.0 is ignored (RFC 9110 7.8): such a client can be sent no 101.
        if first in (b"CONNECT", 101) or (first, version, upgrades) == (b"GET", b"HTTP/1.1", [b"websocket"]):
            self.rest = rest
            return b""
        # The offer (usually h2c) is ignored, but llhttp has skipped the body. A head with the same
        # framing and no offer makes it read one.
        framing = [field for field in fields if field[0].lower() in (b"content-length", b"transfer-encoding")]
        self.events.pop()
        kept = len(self.events)
        self._parser = type(self._parser)(self)
        try:
            self._parser.feed_data(head(b"PUT / HTTP/1.1" if self._requests else b"HTTP/1.1 200 OK", framing))
            del self.events[kept]
        except httptools.HttpParserError as error:
            self._fail(ERROR, str(error))
        return rest

    def on_message_begin(self) -> None:
        self.begun += 1
        self.in_message = True
        self._line, self._fields = b"", []

    def on_url(self, part: bytes) -> None:
        self._line += part

    on_status = on_url

    def on_header(self, name: bytes, value: bytes) -> None:
        trimmed = value.rstrip(b" \t")
        if trimmed is not value and b"\t" in value and name.lower() == b"transfer-encoding":
            # To llhttp, "chunked" and a tab is another coding, whose chunk sizes are content.
            # Left as it came, it is another coding to the checks too, and they refuse it.
            trimmed = value
        self._fields.append((name, trimmed))

    def on_headers_complete(self) -> None:
        parser = self._parser
        first = parser.get_method() if self._requests else parser.get_status_code()
        version = _VERSIONS.get(parser.get_http_version(), b"")
        keep_alive = parser.should_keep_alive()
        if not keep_alive and not self._requests and first < 200:
            # llhttp would read nothing more, but the close comes after the final response (RFC 9112 9.6).
            parser.set_dangerous_leniencies(lenient_keep_alive=True)
        self.events.append((HEAD, (first, self._line, version, self._fields, keep_alive)))
        self._fields, self._stalled = [], 0

    def on_body(self, data: bytes) -> None:
        self._stalled = 0
        if self.events and self.events[-1][0] == DATA:
            self.events[-1][1].append(data)
        else:
            self.events.append((DATA, [data]))

    def on_message_complete(self) -> None:
        self.events.append((END, self._fields or None))
        self.in_message, self._stalled = False, 0


_VERSIONS = {"1.1": b"HTTP/1.1", "1.0": b"HTTP/1.0"}


def head(first_line: bytes, fields: Fields) -> bytes:
    return b"\r\n".join([first_line, *map(b": ".join, fields), b"\r\n"])


def chunk(data: bytes, end: bool, trailers: Fields | None) -> bytes:
    framed = b"%x\r\n%b\r\n" % (len(data), data) if data else b""
    return framed + head(b"0", trailers or ()) if end else framed


def declares_length(fields: Fields) -> bool:
    for name, _ in fields:  # noqa: SIM110
        if len(name) == 14 and name.lower() == b"content-length":
            return True
    return False
