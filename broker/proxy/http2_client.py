"""The upstream's side of an HTTP/2 connection."""

from typing import TYPE_CHECKING, cast

import h2.events
from h2.errors import ErrorCodes

from broker.chain.messages import Fields, make_response
from broker.chain.review import Outbound
from broker.codes import Code, Denial
from broker.proxy.h2_engine import MAX_STREAMS
from broker.proxy.http2 import Http2Connection, Http2Stream, split_pseudo
from broker.proxy.link import Link
from broker.proxy.streams import Interrupted, ResponseReceiver

if TYPE_CHECKING:
    from broker.proxy.pool import Berth

_LAST_STREAM = 2**31 - 3


class _Stream(Http2Stream):
    answered = False

    def request(self, outbound: Outbound, data: bytes, end: bool) -> None:
        pseudo = [
            (b":method", outbound.method),
            (b":scheme", outbound.scheme),
            (b":authority", outbound.authority),
            (b":path", outbound.path),
        ]
        self.send_head([*pseudo, *outbound.fields], data, end, outbound.trailers if end else None)

    def cut(self) -> None:
        self.reset(ErrorCodes.CANCEL)


class Http2Client(Http2Connection):
    def __init__(self, link: Link, berth: "Berth") -> None:
        super().__init__(link, client_side=True)
        self._berth = berth
        self._retiring = False

    @property
    def available(self) -> bool:
        room = min(MAX_STREAMS, self.engine.remote_settings.max_concurrent_streams)
        return len(self.streams) < room and not self._retiring and not self._receiving

    def open(self, receiver: ResponseReceiver) -> _Stream:
        stream = _Stream(self, self.engine.get_next_available_stream_id())
        stream.receiver = receiver
        self.streams[stream.number] = stream
        self._retiring = stream.number >= _LAST_STREAM
        return stream

    def forget(self, stream: Http2Stream) -> None:
        super().forget(stream)
        if not self.streams and not self.link.closing:
            self.close() if self._retiring else self._berth.rest()

    def on_head(self, event: h2.events.Event) -> None:
        if not isinstance(event, h2.events.ResponseReceived | h2.events.InformationalResponseReceived):
            return
        stream = cast("_Stream | None", self.streams.get(event.stream_id))
        if stream and stream.receiver:
            stream.answered = True
            pseudo, fields = split_pseudo(event.headers)
            status = pseudo.pop(b":status", b"")
            valid = not pseudo and len(status) == 3 and status.isdigit() and status != b"101"
            response = make_response(int(status) if valid else 0, b"", b"HTTP/2.0", fields)
            cast(ResponseReceiver, stream.receiver).on_head(response)

    def on_end(self, stream: Http2Stream, trailers: Fields | None) -> None:
        receiver, stream.receiver = stream.receiver, None
        if stream.sent_all:
            self.forget(stream)
        else:
            stream.reset(ErrorCodes.CANCEL)
        if receiver:
            receiver.on_end(trailers)

    def on_reset(self, stream: Http2Stream, code: int) -> None:
        if code == ErrorCodes.REFUSED_STREAM:
            self.fail(stream, Interrupted("the upstream refused the stream", unprocessed=True))
        elif code == ErrorCodes.HTTP_1_1_REQUIRED:  # which does not say that nothing was done (RFC 9113 8.7)
            self.fail(stream, Interrupted("the upstream requires HTTP/1.1", wants_http1=True))
        else:
            self.fail(
                stream, Denial(Code.EGRESS_FAILED, f"the upstream reset the stream with error {int(code)}")
            )

    def on_goaway(self, last_stream: int, code: int) -> None:
        reason, http1 = "the upstream is closing the connection", code == ErrorCodes.HTTP_1_1_REQUIRED
        self._retiring = True
        self._berth.leave()
        for stream in list(self.streams.values()):
            if stream.number > last_stream:
                self.fail(stream, Interrupted(reason, unprocessed=True, wants_http1=http1))
        if not self.streams:
            self.close()

    def on_broken(self, description: str) -> None:
        self.close()
        self.fail_all(Denial(Code.EGRESS_FAILED, f"the upstream sent bad frames: {description}"))

    def ended(self, clean: bool) -> None:
        self.close()
        for stream in list(self.streams.values()):
            if stream.number > 1 and not cast(_Stream, stream).answered:
                self.fail(
                    stream, Interrupted("the upstream closed a kept-alive connection without answering")
                )
        self.fail_all(Denial(Code.EGRESS_FAILED, "the upstream closed the connection"))

    def close(self) -> None:
        self._retiring = True
        self._berth.leave()
        self.say_goodbye()
