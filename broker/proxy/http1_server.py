"""The sandbox's side of an HTTP/1 connection. Pipelined requests wait their turn, unread."""

import re
from typing import TYPE_CHECKING, Any

from mitmproxy import http
from mitmproxy.net.http.status_codes import RESPONSES

from broker.chain.messages import MAX_HEAD_BYTES, Fields, by_name, has_body, make_request, size_of
from broker.codes import Code, Denial
from broker.proxy import http1
from broker.proxy.link import Link
from broker.proxy.streams import Receiver

if TYPE_CHECKING:
    from broker.proxy.session import Session

_ABSOLUTE = re.compile(rb"([A-Za-z][A-Za-z0-9+.-]*)://([^/?#]*)(.*)", re.DOTALL)
_WORTH_SKIPPING = 2**20  # an unwanted body up to this size is read and dropped, to keep the connection


def _request(method: bytes, target: bytes, version: bytes, fields: Fields) -> http.Request:
    if method == b"CONNECT":
        return make_request(method, b"", target, b"", version, fields)
    if target[:1] != b"/" and (match := _ABSOLUTE.fullmatch(target)):
        path = match[3] if match[3][:1] == b"/" else b"/" + match[3]
        if method == b"OPTIONS" and not match[3]:
            path = b"*"  # it asks about the whole server (RFC 9112 3.2.4)
        return make_request(method, match[1], match[2], path, version, fields)
    return make_request(method, b"", b"", target, version, fields)


class Http1Server:
    """It is its own `ClientStream`, since there is one request at a time."""

    def __init__(self, session: "Session", link: Link) -> None:
        self._session = session
        self._link = link
        self._reader = http1.Reader(requests=True)
        self._receiver: Receiver | None = None
        self._method = self._version = b""
        self._fields: Fields = ()
        self._keep_alive = self._reading = self._chunked = self._framed = False
        self._paused = self._dispatching = False
        self.busy = False  # a response is owed

    def received(self, data: bytes) -> None:
        if not self._reader.begun and re.match(rb"[^\n]* (?!HTTP)[A-Z]+/\d\.\d\r", data[:4096]):
            self._reader.events.append((http1.ERROR, "the protocol is not HTTP"))  # llhttp knows RTSP too
        self._reader.feed(data)
        self._dispatch()

    def ended(self, clean: bool) -> None:
        self._keep_alive = False
        if self._receiver:
            self._receiver.on_failure(Denial(Code.EGRESS_CANCELLED, "the client closed the connection"))
        self.close()

    def drained(self) -> None:
        if self._receiver:
            self._receiver.on_drained()
        self._dispatch()

    def expire(self) -> None:
        if self._reader.in_message and not self._reading:
            self._refuse(Denial(Code.EGRESS_TIMEOUT, "the request's head did not arrive within idle_timeout"))
        self.close()

    def close(self) -> None:
        self._reader.close()
        self._reader.events.clear()
        self._link.close()

    def _dispatch(self) -> None:
        if self._dispatching:
            return
        self._dispatching = True
        events, reader = self._reader.events, self._reader
        while events and (self._reading or not (self.busy or self._link.congested)):
            kind, value = events.popleft()
            if kind == http1.HEAD:
                if self._begin(*value):
                    return
            elif kind == http1.DATA:
                if self._receiver:
                    self._receiver.on_data(b"".join(value))
            elif kind == http1.END:
                self._reading = False
                if self._receiver:
                    self._receiver.on_end(value)
            else:
                code = Code.REQUEST_TOO_LARGE if kind == http1.TOO_LARGE else Code.EGRESS_PROTOCOL_INVALID
                self._refuse(Denial(code, f"unreadable HTTP/1: {value}"))
        self._dispatching = False
        if self._reader is reader and not self._link.closing:
            self._link.pause(self._paused or bool(events) or bool(reader.rest))

    def _begin(self, method: bytes, target: bytes, version: bytes, fields: Fields, keep_alive: Any) -> bool:
        """True if the connection has become a tunnel."""
        # After an upgrade that does not happen, what follows cannot be trusted to be HTTP.
        upgrade = self._reader.rest is not None and len(self._reader.events) == 1
        self._method, self._version, self._fields = method, version, fields
        self._keep_alive = keep_alive and version == b"HTTP/1.1" and not upgrade
        self._reading = self.busy = True
        request = _request(method, target, version, fields)
        if method == b"CONNECT" and self._session.tunnel is None and size_of(fields) <= MAX_HEAD_BYTES:
            return self._session.connect(self, request)
        exchange = self._receiver = self._session.exchange(self, request)
        self._session.start(exchange, websocket=upgrade and method == b"GET")
        return False

    def _refuse(self, denial: Denial) -> None:
        self._keep_alive = False
        if self._receiver:
            self._receiver.on_failure(denial)
        elif not self._reading:
            self._method, self._version, self.busy = b"", b"HTTP/1.1", True
            self._session.refuse(self, make_request(b"", b"", b"", b"", b"HTTP/1.1", ()), denial)
        self.close()

    @property
    def congested(self) -> bool:
        return self._link.congested

    def pause(self, paused: bool) -> None:
        self._paused = paused
        self._dispatch()

    def inform(self, response: http.Response) -> None:
        if self._version == b"HTTP/1.1":
            self._link.write(self._head(response, response.data.headers.fields))

    def respond(
        self, response: http.Response, data: bytes, end: bool, trailers: Fields | None = None
    ) -> None:
        fields = response.data.headers.fields
        self._chunked, self._framed = False, True
        if not has_body(self._method, response.data.status_code):
            data = b""
        elif not http1.declares_length(fields):
            self._chunked = self._framed = self._version == b"HTTP/1.1"
            if self._chunked:
                fields += ((b"Transfer-Encoding", b"chunked"),)
        if self._reading and self._keep_alive:
            self._keep_alive = self._can_skip_body()
        if not self._keep_alive or self._session.closing:
            self._keep_alive = False
            fields += ((b"Connection", b"close"),)
        self._write(self._head(response, fields), data, end, trailers)

    def _can_skip_body(self) -> bool:
        if any(kind == http1.END for kind, _ in self._reader.events):
            return True
        values = by_name(self._fields)
        length = values.get(b"content-length", b"")
        return b"expect" not in values and length.isdigit() and int(length[:19]) <= _WORTH_SKIPPING

    @staticmethod
    def _head(response: http.Response, fields: Fields) -> bytes:
        data = response.data
        reason = data.reason or RESPONSES.get(data.status_code, "").encode()
        return http1.head(b"HTTP/1.1 %d %b" % (data.status_code, reason), fields)

    def send(self, data: bytes, end: bool = False, trailers: Fields | None = None) -> None:
        self._write(b"", data, end, trailers)

    def _write(self, head: bytes, data: bytes, end: bool, trailers: Fields | None) -> None:
        if framed := head + (http1.chunk(data, end, trailers) if self._chunked else data):
            self._link.write(framed)
        if end:
            self._receiver, self.busy, self._paused = None, False, False
            if self._keep_alive:
                self._dispatch()
            else:
                self.close()

    def cut(self) -> None:
        self._receiver, self.busy = None, False
        if not self._framed:  # an orderly close is how such a body ends
            self._link.abort(reset=True)
        self.close()

    def take_over(self) -> Link:
        self._link.attach(None, self._reader.rest or b"")
        self._reader.close()
        self._reader = http1.Reader(requests=True)
        self._link.pause(False)
        return self._link
