"""One request, from its head to its audit record, for every HTTP version and both hosts.

Invariants:
- No name is resolved, and no byte is sent, before the chain has allowed the request.
- Every exchange ends in `conclude`, once, and that writes its record.
- Nothing raises past this class: any error becomes a denial.
"""

import asyncio
from collections.abc import Callable

from mitmproxy import http

from broker.chain.inspection import Work
from broker.chain.messages import Fields, make_headers, make_response
from broker.chain.refusal import Refusal, status_at_proxy
from broker.chain.review import Tunnel
from broker.chain.spool import Reservation
from broker.codes import Code, Denial
from broker.proxy.delivery import Delivery
from broker.proxy.forwarding import Forwarding
from broker.proxy.gateway import Gateway
from broker.proxy.lane import Lane, step
from broker.proxy.streams import ClientStream

# How long a gRPC call's head waits for its first message, so that a refused call sends nothing at all.
_FIRST_MESSAGE_SECONDS = 0.05


class Exchange:
    """It is the `Receiver` for the sandbox's side."""

    def __init__(
        self,
        gateway: Gateway,
        client: ClientStream,
        flow: http.HTTPFlow,
        tunnel: Tunnel | None,
        *,
        buffered: bool = False,
    ) -> None:
        self.gateway = gateway
        self.chain = gateway.chain
        self.client = client
        self.buffered = buffered  # the host takes whole responses only
        self.review = gateway.chain.open(flow, tunnel)
        self.done = self.request_complete = self._admitted = self._paused = False
        self.forwarding: Forwarding | None = None
        self.delivery: Delivery | None = None
        self.on_done: Callable[[], None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._reserved: dict[bool, Reservation] = {}
        self._lane = Lane(self.fail, self.throttle)
        self._grpc = self.review.request_inspection.grpc and flow.request.data.http_version == b"HTTP/2.0"
        self.last_progress = gateway.loop.time()
        gateway.active.add(self)

    def start(self, *, websocket: bool = False) -> None:
        review = self.review
        review.websocket = websocket
        review.streaming = self._grpc and not self.buffered and review.flow.request.data.method == b"POST"
        try:
            if self.gateway.closing:
                raise Denial(Code.EGRESS_CANCELLED, "the broker is shutting down")
            if len(self.gateway.active) > review.limits.connections:
                raise Denial(Code.EGRESS_UNAVAILABLE, "as many requests as limits.connections are in flight")
            self._declared = review.request_values.get(b"content-length")
            expects = review.request_values.get(b"expect", b"").lower() == b"100-continue"
            if websocket and b"transfer-encoding" in review.request_values:
                raise Denial(Code.REQUEST_INVALID, "a WebSocket handshake cannot have a body")
            self.chain.request_head(review)
            self.gateway.moment.after(self, self._watch_the_clock)
            if review.answered_by:
                self._answer()
            elif expects:
                self.client.inform(make_response(100, b"Continue", b"HTTP/1.1", ()))
            if review.streaming and not self.done:
                self.gateway.loop.call_later(_FIRST_MESSAGE_SECONDS, self._lane.add, self._admit_if_silent())
        except BaseException as error:  # an addon may even call sys.exit
            self.fail(error)

    def on_data(self, data: bytes) -> None:
        self._lane.add(self._take(data))

    def on_end(self, trailers: Fields | None) -> None:
        self._lane.add(self._end(trailers))

    def on_drained(self) -> None:
        self.progress()
        if self.delivery:
            self.delivery.client_drained()

    def _take(self, data: bytes) -> Work:
        review = self.review
        self.progress()
        yield from review.request_inspection.feed(data)
        if self._declared and review.request_inspection.size > int(self._declared):
            raise Denial(Code.EGRESS_PROTOCOL_INVALID, "the body is longer than its Content-Length")
        self.reserve(True, review.request_inspection.unfinished_message)
        review.body.append(data)
        if review.streaming and review.request_inspection.cleared:
            yield from self._admit()

    def _end(self, trailers: Fields | None) -> Work:
        review, request = self.review, self.review.flow.request
        if self._declared and int(self._declared) != review.request_inspection.size:
            raise Denial(Code.EGRESS_PROTOCOL_INVALID, "the body is not as long as its Content-Length")
        if review.streaming:
            if trailers:
                raise Denial(Code.EGRESS_PROTOCOL_INVALID, "a gRPC request has no trailers")
            yield from review.request_inspection.finish()
        elif trailers:
            request.data.trailers = make_headers(trailers)
        self.request_complete = True
        yield from self._admit()

    def _admit_if_silent(self) -> Work:
        if not self.review.request_inspection.size:  # a call in which the server speaks first
            yield from self._admit()

    def _admit(self) -> Work:
        if self.forwarding:
            self.forwarding.upload()
        elif not self._admitted:
            self._admitted = True
            yield from self.chain.request(self.review)
            if self.review.answered_by:
                self._answer()
            else:
                self.forwarding = Forwarding(self)
                self.forwarding.begin()

    def _answer(self) -> None:
        assert self.review.flow.response
        self.delivery = Delivery(self)
        self.delivery.send_made(self.review.flow.response)

    def reserve(self, outbound: bool, size: int) -> None:
        """Accounts for the unfinished message in one direction."""
        if size or outbound in self._reserved:
            reservation = self._reserved.setdefault(outbound, Reservation(self.chain.room))
            reservation.resize(size, self.review.limits.message_bytes)

    def throttle(self) -> None:
        backlog = self.forwarding is not None and self.forwarding.has_backlog
        if (paused := self._lane.busy or backlog) != self._paused and not self.done:
            self._paused = paused
            self.client.pause(paused)

    def guard(self, function: Callable[[], None]) -> None:
        """Calls `function` in order with the request's other work, and denies if it raises."""
        self._lane.add(step(function))

    def progress(self) -> None:
        self.last_progress = self.gateway.loop.time()

    def _watch_the_clock(self) -> None:
        timeout = self.review.limits.request_timeout
        wait = self.last_progress + timeout - self.gateway.loop.time()
        life = self.chain.time_left()
        if life is not None and life <= 0:
            self.fail(Denial(Code.TIMEOUT, "limits.deadline passed with the request in flight", lasting=True))
        elif wait <= 0:
            self.fail(Denial(Code.EGRESS_TIMEOUT, f"nothing moved for {timeout:g}s, the request_timeout"))
        else:
            self._timer = self.gateway.loop.call_later(min(wait, life or wait) + 0.001, self._watch_the_clock)

    def fail(self, error: BaseException) -> None:
        if self.done:
            return
        denial = self.chain.denial_for(self.review, error)
        if not (self.delivery and self.delivery.started):
            self.review.status = status_at_proxy(denial.code)
            self.review.response_bytes = 0
        self.conclude(denial)

    on_failure = fail

    def conclude(self, denial: Denial | None) -> bool:
        """Records the request. If it ends in a denial, tells the sandbox and returns False."""
        if self.done:
            return False
        self.done = True
        for reservation in self._reserved.values():
            reservation.resize(0)
        self.gateway.active.discard(self)
        self._lane.close()
        self.gateway.moment.forget(self)
        if self._timer:
            self._timer.cancel()
        forwarding, delivery = self.forwarding, self.delivery
        self.forwarding = self.delivery = None
        if forwarding:
            forwarding.stop()
        try:
            denial = self.chain.close(self.review, denial)
        except Exception as error:
            denial = self.chain.denial_for(self.review, error)
        if self.on_done:
            self.on_done()
        if denial and delivery and delivery.started:
            delivery.cut(Refusal(self.review, denial))
        elif denial:
            refusal = Refusal(self.review, denial)
            as_grpc = self._grpc and denial.code is not Code.UNAUTHORIZED
            response = refusal.grpc_response() if as_grpc else refusal.response()
            self.client.respond(response, response.data.content or b"", True)
        if delivery:
            delivery.stop()
        return denial is None
