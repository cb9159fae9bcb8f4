"""The sandbox's side of an HTTP/2 connection."""

import time
from collections import deque
from typing import TYPE_CHECKING

import h2.events
from h2.errors import ErrorCodes
from mitmproxy import http

from broker.chain.messages import Fields, has_body, make_request
from broker.codes import Code, Denial
from broker.proxy.http2 import Http2Connection, Http2Stream, split_pseudo
from broker.proxy.link import Link

if TYPE_CHECKING:
    from broker.proxy.session import Session

# Opening and resetting streams costs a client nothing, and slips under the limit on open ones.
MAX_RESETS = 500
RESET_SECONDS = 10

_REQUIRED = {b":method", b":scheme", b":path"}
_CONNECTION_FIELDS = {b"connection", b"keep-alive", b"transfer-encoding", b"upgrade"}


class _Stream(Http2Stream):
    method = b""

    def inform(self, response: http.Response) -> None:
        self.send_head(_headers(response), b"", False, None)

    def respond(
        self, response: http.Response, data: bytes, end: bool, trailers: Fields | None = None
    ) -> None:
        if end:
            self._stop_listening()
        self.send_head(
            _headers(response), data if has_body(self.method, response.status_code) else b"", end, trailers
        )

    def send(self, data: bytes, end: bool = False, trailers: Fields | None = None) -> None:
        if end:
            self._stop_listening()
        super().send(data, end, trailers)

    def _stop_listening(self) -> None:
        # The rest of the request is read and dropped: some clients take a reset for a failure.
        self.receiver = None
        self.pause(False)

    def cut(self) -> None:
        self.reset(ErrorCodes.INTERNAL_ERROR)


def _headers(response: http.Response) -> Fields:
    return [(b":status", b"%d" % response.data.status_code), *response.data.headers.fields]


def _is_malformed(pseudo: dict[bytes, bytes], fields: Fields) -> bool:
    """RFC 9113 8.2 and 8.3, beyond what the chain checks for every version."""
    return pseudo.keys() - {b":authority"} != _REQUIRED or any(
        name != name.lower() or name in _CONNECTION_FIELDS or value != value.strip(b" \t")
        for name, value in fields
    )


class Http2Server(Http2Connection):
    def __init__(self, session: "Session", link: Link) -> None:
        super().__init__(link, client_side=False)
        self._session = session
        self._resets: deque[float] = deque(maxlen=MAX_RESETS)

    @property
    def busy(self) -> bool:
        return any(stream.receiver or stream.has_backlog for stream in self.streams.values())

    def received(self, data: bytes) -> None:
        super().received(data)
        # Every PING or SETTINGS earns an answer, which a client that never reads would pile up.
        self.link.pause(self.link.congested)

    def drained(self) -> None:
        self.link.pause(False)
        if self.busy:
            self._session.touch()
        super().drained()

    def on_head(self, event: h2.events.Event) -> None:
        if not isinstance(event, h2.events.RequestReceived):
            return
        pseudo, fields = split_pseudo(event.headers)
        stream = self.streams[event.stream_id] = _Stream(self, event.stream_id)
        method, scheme, authority, path = (
            pseudo.get(name, b"") for name in (b":method", b":scheme", b":authority", b":path")
        )
        stream.method = method
        request = make_request(method, scheme, authority, path, b"HTTP/2.0", fields)
        if _is_malformed(pseudo, fields):
            self._session.refuse(
                stream, request, Denial(Code.EGRESS_PROTOCOL_INVALID, "malformed HTTP/2 headers")
            )
        else:
            exchange = stream.receiver = self._session.exchange(stream, request)
            self._session.start(exchange)

    def on_reset(self, stream: Http2Stream, code: int) -> None:
        if stream.receiver:
            self._resets.append(time.monotonic())
        self.fail(stream, Denial(Code.EGRESS_CANCELLED, "the client reset the stream"))
        if len(self._resets) == MAX_RESETS and self._resets[-1] - self._resets[0] < RESET_SECONDS:
            self.on_broken(
                f"{MAX_RESETS} streams were reset in {RESET_SECONDS}s", ErrorCodes.ENHANCE_YOUR_CALM
            )

    def on_broken(self, description: str, code: ErrorCodes = ErrorCodes.PROTOCOL_ERROR) -> None:
        denial = Denial(Code.EGRESS_PROTOCOL_INVALID, description)
        self.say_goodbye(code)
        if not any(stream.receiver for stream in self.streams.values()):
            self._session.record(denial)
        self.fail_all(denial)

    def ended(self, clean: bool) -> None:
        self.link.close()
        self.fail_all(Denial(Code.EGRESS_CANCELLED, "the client closed the connection"))

    def close(self) -> None:
        self.say_goodbye()

    expire = close
