"""Takes a response to the sandbox, no further than it has been cleared.

The head is held for a moment too, so that most denials are whole envelopes. Once the head has gone,
a denial cuts the stream, and the last byte of a declared length always waits for the final verdict.
"""

import asyncio
from typing import TYPE_CHECKING

from mitmproxy import http

from broker.chain import messages
from broker.chain.inspection import Work
from broker.chain.messages import MAX_HEAD_BYTES, READABLE_BYTES, Fields
from broker.chain.refusal import EventPosition, Refusal
from broker.chain.spool import PIECE, Spool
from broker.codes import Code, Denial
from broker.proxy.lane import Lane, step

if TYPE_CHECKING:
    from broker.proxy.exchange import Exchange
    from broker.proxy.websocket import Relay

HOLD_BYTES = 2**20
HOLD_PAUSE = 0.05
HOLD_LONGEST = 1.0
MAX_INTERIM = 16


def _check(fields: Fields, reason: bytes = b"") -> None:
    size, well_formed = messages.measure(fields, reason)
    if size > MAX_HEAD_BYTES or not well_formed:
        raise Denial(Code.EGRESS_FAILED, "the response's headers are malformed or too large")


class Delivery:
    _response: http.Response

    def __init__(self, exchange: "Exchange") -> None:
        self._exchange = exchange
        self._review = exchange.review
        self._client = exchange.client
        self._lane = Lane(exchange.fail, self._throttle)
        self._held = Spool(exchange.chain.room, exchange.review.limits.spool_bytes)
        self._judging = b""  # being scanned, and not yet among what is held
        self.started = False  # the head has gone out
        self._live = self._whole = self._ended = self._paused = self._has_body = False
        self._sent = self._interim = 0
        self._declared: int | None = None
        self._trailers: Fields | None = None
        self._relay: Relay | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._position: EventPosition | None = None  # in an event stream that an error event can be added to

    def on_head(self, response: http.Response) -> None:
        self._lane.add(step(self._head, response))

    def on_data(self, data: bytes) -> None:
        self._lane.add(self._data(data))

    def on_end(self, trailers: Fields | None) -> None:
        self._lane.add(self._end(trailers))

    def on_failure(self, error: BaseException) -> None:
        self._lane.add(step(self._upstream_failed, error))

    def client_drained(self) -> None:
        if self.started:
            self._lane.add(step(self._pump))

    def _upstream_failed(self, error: BaseException) -> None:
        if self._live and not self.started and self._review.response_inspection.cleared:
            self._pump()  # events that arrived whole are not lost with the rest
        raise error

    def _head(self, response: http.Response) -> None:
        exchange, review, data = self._exchange, self._review, response.data
        exchange.progress()
        status, fields = data.status_code, data.headers.fields
        _check(fields, data.reason)
        self._check_framing(status, values := messages.by_name(fields), data.http_version)
        changed = exchange.chain.response_head(review, response, values)
        if review.flow.response is not response or data.content is not None:
            assert review.flow.response
            self.send_made(review.flow.response)
        elif changed:
            self._accept_changed_head(response, status)
        else:
            self._accept_head(response)

    def _check_framing(self, status: int, values: dict[bytes, bytes], version: bytes) -> None:
        length = values.get(b"content-length")
        if status < 100 or not version or (length is not None and not messages.is_length(length)):
            raise Denial(Code.EGRESS_FAILED, "the response's status, version or Content-Length is malformed")
        if values.get(b"transfer-encoding", b"chunked").lower() != b"chunked":
            raise Denial(Code.EGRESS_FAILED, "the response has a transfer coding other than chunked")
        if status == 101 and (
            not self._review.websocket
            or values.get(b"upgrade", b"").lower() != b"websocket"
            or b"upgrade" not in messages.tokens(values.get(b"connection", b""))
            or b"sec-websocket-extensions" in values
        ):
            raise Denial(Code.EGRESS_FAILED, "the upstream switched to a protocol that was not asked for")
        self._has_body = messages.has_body(self._review.flow.request.data.method, status)
        self._declared = int(length) if length and self._has_body else None

    def _accept_changed_head(self, response: http.Response, status: int) -> None:
        """A user's addon may edit a head, but not so that it misdescribes the upstream's body."""
        data, method = response.data, self._review.flow.request.data.method
        _check(data.headers.fields, data.reason)
        if messages.has_body(method, data.status_code) != self._has_body or (status < 200) != (
            data.status_code < 200
        ):
            raise Denial(
                Code.EXECUTION_FAILED, "an addon gave the response a status that does not fit its body"
            )
        if self._has_body:
            fields = messages.without(data.headers.fields, (b"content-length", b"transfer-encoding"))
            data.headers.fields = tuple(
                fields if self._declared is None else messages.with_length(fields, self._declared)
            )
        self._accept_head(response)

    def _accept_head(self, response: http.Response) -> None:
        review, status = self._review, response.data.status_code
        if status == 101:
            self._upgrade(response)
        elif status < 200:
            self._interim += 1
            if self._interim > MAX_INTERIM:
                raise Denial(
                    Code.EGRESS_FAILED, f"the upstream sent more than {MAX_INTERIM} interim responses"
                )
            review.flow.response = None
            if status != 100:  # the broker has answered any Expect itself
                self._client.inform(response)
        else:
            self._response = response
            if self._has_body and self._declared != 0:
                self._decide_how_to_hold()

    def _decide_how_to_hold(self) -> None:
        exchange, review = self._exchange, self._review
        events = review.response_values.get(b"content-type", b"")[:17].lower() == b"text/event-stream"
        self._whole = exchange.buffered
        if self._declared is None:
            if events and review.response_inspection.is_plain:
                self._position = EventPosition()
            # HTTP/1.0 ends such a body by closing, so a cut would look like the end.
            self._whole |= review.flow.request.data.http_version == b"HTTP/1.0" and not events
        if self._whole:
            return
        self._held_since = exchange.last_progress
        if events or review.response_inspection.grpc:
            self._live, self._timer = True, exchange.gateway.loop.call_later(0, self._tick)
        elif not exchange.chain.reads_response(review):
            exchange.gateway.moment.after(self, self._tick)

    def _upgrade(self, response: http.Response) -> None:
        from broker.proxy.websocket import Relay

        exchange = self._exchange
        assert exchange.forwarding and exchange.forwarding.stream
        upstream, exchange.forwarding.stream = exchange.forwarding.stream.take_over(), None
        self._client.inform(response)
        self._review.status, self.started = 101, True
        self._relay = Relay(exchange, self._client.take_over(), upstream)
        self._relay.start()

    def _tick(self) -> None:
        loop = self._exchange.gateway.loop
        now = loop.time()
        wait = HOLD_PAUSE / 2 if self._lane.busy else self._exchange.last_progress + HOLD_PAUSE - now
        if self.started or self._review.response_inspection.held_whole:
            return
        if self._live or wait < 0.002 or now - self._held_since >= HOLD_LONGEST:
            self._lane.add(step(self._pump))
        else:
            self._timer = loop.call_later(wait, self._tick)

    def _data(self, data: bytes) -> Work:
        exchange, inspection = self._exchange, self._review.response_inspection
        exchange.progress()
        if not self._has_body:
            raise Denial(Code.EGRESS_FAILED, "the upstream sent a body where none can be")
        if self._declared is not None and inspection.size + len(data) > self._declared:
            raise Denial(Code.EGRESS_FAILED, "the response is longer than its Content-Length")
        self._judging = data
        yield from inspection.feed(data)
        self._judging = b""
        if inspection.framed:
            exchange.reserve(False, inspection.unfinished_message)
        self._held.append(data)
        if self.started or (self._held.size > HOLD_BYTES and self._has_held_enough()):
            self._pump()

    def _has_held_enough(self) -> bool:
        review, size = self._review, self._held.size
        if self._whole or review.response_inspection.held_whole or size == self._declared:
            return False
        return size > READABLE_BYTES or not self._exchange.chain.reads_response(review)

    def _end(self, trailers: Fields | None) -> Work:
        chain, review, response = self._exchange.chain, self._review, self._response
        if self._declared not in (None, review.response_inspection.size):
            raise Denial(Code.EGRESS_FAILED, "the response is not as long as its Content-Length")
        if trailers:
            _check(trailers)
            response.data.trailers = messages.make_headers(trailers)
        yield from review.response_inspection.finish()
        if response.data.trailers is not None:
            chain.response_trailers(review)
        if chain.reads_response(review):
            if not self.started and self._held.size <= READABLE_BYTES:
                response.data.content = b"".join(self._held.pieces())
            if chain.offer_response(review):
                assert review.flow.response
                self.send_made(review.flow.response)
                return
        self._trailers = response.data.trailers.fields if response.data.trailers else None
        if self._whole and self._declared is None and review.flow.request.data.http_version != b"HTTP/2.0":
            headers = response.data.headers
            headers.fields = tuple(messages.with_length(headers.fields, self._held.size))
        self._ended = True
        self._pump()

    def _pump(self) -> None:
        review, client, held = self._review, self._client, self._held
        while not (self.started and client.congested):
            ready = review.response_inspection.cleared
            if ready == self._declared and not self._ended:
                ready -= 1
            data = held.take(min(ready - self._sent, PIECE))
            last = self._ended and not held.size
            if self.started and not data and not last:
                break
            self._sent += len(data)
            if self._position and data:
                self._position.advance(data)
            self._emit(self._response, data, last, self._trailers if last else None)
            if last or self._exchange.done:
                return
        self._throttle()

    def _emit(self, response: http.Response, data: bytes, last: bool, trailers: Fields | None) -> None:
        review = self._review
        review.status = response.data.status_code
        review.response_bytes += len(data)
        if last and not self._exchange.conclude(None):
            return
        if self.started:
            self._client.send(data, last, trailers)
        else:
            self.started = True
            self._client.respond(response, data, last, trailers)

    def send_made(self, made: http.Response) -> None:
        """Sends a whole response that a user's addon made or changed."""
        data, method = made.data, self._review.flow.request.data.method
        if self.started or data.content is None or not 200 <= data.status_code <= 999:
            raise Denial(
                Code.EXECUTION_FAILED, "an addon changed a streamed response, or made an incomplete one"
            )
        trailers = data.trailers.fields if data.trailers else None
        fields = messages.without(
            data.headers.fields, messages.hop_by_hop(messages.by_name(data.headers.fields))
        )
        if not messages.well_formed([*fields, *(trailers or ())], data.reason):
            raise Denial(Code.EXECUTION_FAILED, "an addon made a response with a malformed header")
        if messages.has_body(method, data.status_code):
            fields = messages.with_length(fields, len(data.content))
        response = messages.make_response(data.status_code, data.reason, data.http_version, fields)
        self._emit(response, data.content, True, trailers)

    def _throttle(self) -> None:
        forwarding = self._exchange.forwarding
        paused = self._lane.busy or (self.started and self._client.congested)
        if paused != self._paused and forwarding and forwarding.stream:
            self._paused = paused
            forwarding.stream.pause(paused)

    def cut(self, refusal: Refusal) -> None:
        review, client = self._review, self._client
        if self._relay:
            self._relay.cut(refusal.code)
        elif review.streaming and review.response_inspection.grpc and self._declared is None:
            # Whole messages only, or the client would report broken framing in place of the status.
            cleared = review.response_inspection.cleared - self._sent
            rest = (self._held.take(cleared) + self._judging)[:cleared]
            client.send(rest, True, refusal.grpc_trailers())
        else:
            if self._position:
                client.send(self._position.break_off() + refusal.event())
            client.cut()

    def stop(self) -> None:
        self._lane.close()
        self._held.close()
        self._exchange.gateway.moment.forget(self)
        if self._timer:
            self._timer.cancel()
        if self._relay:
            self._relay.close()
