"""The upstream's side of an HTTP/1 connection."""

from typing import TYPE_CHECKING

from broker.chain.messages import Fields, by_name, make_response, without
from broker.chain.review import Outbound
from broker.codes import Code, Denial
from broker.proxy import http1
from broker.proxy.link import Link
from broker.proxy.streams import Interrupted, ResponseReceiver

if TYPE_CHECKING:
    from broker.proxy.pool import Berth


def _framing_is_doubtful(status: int, version: bytes, fields: Fields) -> bool:
    """Whether more may follow what looks like the end, and pass for the next response (RFC 9112 6.1, 6.3)."""
    values = by_name(fields)
    if b"transfer-encoding" in values:
        return status == 204 or version == b"HTTP/1.0"
    return status == 204 and values.get(b"content-length", b"0") != b"0"


class Http1Client:
    """It is its own `UpstreamStream`. It goes back to the pool only with nothing left unread or unsent."""

    def __init__(self, link: Link, berth: "Berth") -> None:
        self.link = link
        self.available = True
        self._berth = berth
        self._receiver: ResponseReceiver | None = None
        self._used = False
        self._reader = http1.Reader(requests=False)

    def open(self, receiver: ResponseReceiver) -> "Http1Client":
        self.available = False
        self._receiver = receiver
        self._status = self._heads = self._reader.begun = 0
        self._heard = self._sent = False
        self._keep_alive = True
        self._fields: Fields = ()
        return self

    def request(self, outbound: Outbound, data: bytes, end: bool) -> None:
        self._is_head, trailers = outbound.method == b"HEAD", outbound.trailers
        fields = [(b"Host", outbound.authority), *outbound.fields]
        self._chunked = bool(trailers or ((data or not end) and not http1.declares_length(fields)))
        if self._chunked:
            fields = [*without(fields, (b"content-length",)), (b"Transfer-Encoding", b"chunked")]
        if (b"TE", b"trailers") in fields:
            fields.append((b"Connection", b"TE"))  # RFC 9110 10.1.4
        head = http1.head(b"%b %b HTTP/1.1" % (outbound.method, outbound.path), fields)
        self._sent = end
        if not end or len(data) > 16384:
            self.link.expect_early_answer()
        self.link.write(head + (http1.chunk(data, end, trailers) if self._chunked else data))

    def send(self, data: bytes, end: bool = False, trailers: Fields | None = None) -> None:
        self._sent = end
        self.link.write(http1.chunk(data, end, trailers) if self._chunked else data)

    @property
    def congested(self) -> bool:
        return self.link.congested

    def pause(self, paused: bool) -> None:
        self.link.pause(paused)

    def cut(self) -> None:
        self._reader.close()
        self._receiver, self.available = None, False
        self._berth.leave()
        self.link.abort()

    close = cut

    def take_over(self) -> Link:
        self.link.attach(None, self._reader.rest or b"")
        self._receiver = None
        self._reader.close()
        self._berth.leave()
        return self.link

    def drained(self) -> None:
        if self._receiver:
            self._receiver.on_drained()

    def received(self, data: bytes) -> None:
        if not self._heard_http1(data):
            return
        reader = self._reader
        reader.feed(data)
        while reader.events and (receiver := self._receiver) and self._reader is reader:
            kind, value = reader.events.popleft()
            if kind == http1.HEAD:
                self._head(receiver, *value)
            elif kind == http1.DATA:
                receiver.on_data(b"".join(value))
            elif kind != http1.END:
                self._fail(Denial(Code.EGRESS_FAILED, f"the upstream's HTTP/1 is unreadable: {value}"))
            elif self._status >= 200:
                self._finish(receiver, value, reusable=not reader.events and reader.begun == self._heads)

    def _heard_http1(self, data: bytes) -> bool:
        if self._receiver is None:
            self.cut()  # nobody asked, and these bytes must not become the next request's answer
        elif not self._heard and not self._used and data[:2] == b"\0\0" and data[3:4] in (b"\4", b"\7"):
            # SETTINGS or GOAWAY. To such a server the request was a bad preface (RFC 9113 3.4).
            self._fail(Interrupted("the upstream speaks only HTTP/2", wants_http2=True))
        else:
            self._heard = True
        return self._receiver is not None

    def _head(
        self,
        receiver: ResponseReceiver,
        status: int,
        reason: bytes,
        version: bytes,
        fields: Fields,
        keep: bool,
    ) -> None:
        self._status, self._fields = status, fields
        unusual = status == 204 or version != b"HTTP/1.1"
        if not keep or (unusual and _framing_is_doubtful(status, version, fields)):
            self._keep_alive = False
        self._heads += 1
        reader = self._reader
        receiver.on_head(make_response(status, reason, version, fields))
        if self._is_head and status >= 200 and self._receiver:  # llhttp does not know what was asked
            alone = all(kind == http1.END for kind, _ in reader.events) and reader.begun == self._heads
            self._finish(receiver, None, reusable=alone)

    def _finish(self, receiver: ResponseReceiver, trailers: Fields | None, *, reusable: bool) -> None:
        if reusable and self._keep_alive and self._sent and not self.link.transport.is_closing():
            if self._is_head or trailers:  # llhttp may be waiting for a body, or obey a trailer
                self._reader.close()
                self._reader = http1.Reader(requests=False)
            self._receiver, self.available, self._used = None, True, True
            self.link.pause(False)
            self._berth.rest()
        else:
            self.cut()
        receiver.on_end(trailers)

    def ended(self, clean: bool) -> None:
        receiver = self._receiver
        if receiver is None:
            self.cut()
        elif not self._heard and self._used:
            self._fail(Interrupted("the upstream closed a kept-alive connection without answering"))
        elif self._status < 200:
            self._fail(Denial(Code.EGRESS_FAILED, "the upstream closed the connection without answering"))
        elif clean and by_name(self._fields).keys().isdisjoint((b"content-length", b"transfer-encoding")):
            self._finish(receiver, None, reusable=False)
        else:
            self._fail(Denial(Code.EGRESS_FAILED, "the upstream closed the connection in mid-response"))

    def _fail(self, denial: Denial) -> None:
        receiver = self._receiver
        self.cut()
        if receiver:
            receiver.on_failure(denial)
