"""Takes an allowed request to its upstream: wait, resolve, vet, connect, send."""

import asyncio
from collections.abc import Iterator
from typing import TYPE_CHECKING

from mitmproxy import http

from broker.chain.messages import Fields
from broker.chain.spool import PIECE
from broker.codes import Code, Denial
from broker.proxy.delivery import Delivery
from broker.proxy.dialer import HTTP1, HTTP2, Route
from broker.proxy.pool import Connection
from broker.proxy.streams import Interrupted, UpstreamStream

if TYPE_CHECKING:
    from broker.proxy.exchange import Exchange

_MAX_ATTEMPTS = 3
_REPEATABLE_BYTES = 64 * 1024  # of a streamed call, kept in case the upstream turns it away (RFC 9113 8.7)
_PIECES_IN_A_TURN = 8  # an upstream that reads as fast as we write must not keep the loop to itself


class Forwarding:
    """It is the `ResponseReceiver` for the upstream's side, and hands the response to a `Delivery`."""

    def __init__(self, exchange: "Exchange") -> None:
        self._exchange = exchange
        self._review = exchange.review
        self._gateway = exchange.gateway
        self._delivery = exchange.delivery = Delivery(exchange)
        self.stream: UpstreamStream | None = None
        self._task: asyncio.Task[None] | None = None
        self._pieces: Iterator[bytes] | None = None
        self._next: bytes | None = None  # read ahead, so that the last piece can leave together with the end
        self._kept = b""  # all that has been streamed, while that is little and unanswered
        self._attempts = self._streamed = 0
        self._uploaded = self._heard = False

    def begin(self) -> None:
        review, gateway = self._review, self._gateway
        route = self._route()
        waits = review.delay or gateway.minter.wait_for(review)
        addresses = None if waits else gateway.resolver.known(route.host, review.policy.network)
        if addresses is not None:
            gateway.chain.resolved(review, addresses)
            if connection := gateway.pool.take(route, addresses, careful=not self._review.is_safe_to_repeat):
                self._send(connection)
                return
        self._task = gateway.loop.create_task(self._connect())
        self._exchange.throttle()

    def _route(self) -> Route:
        """HTTP/1 costs less, so HTTP/2 is offered only if the client chose it or the upstream needs it."""
        review = self._review
        target, _ = review.allowed()
        http2_client = review.flow.request.data.http_version == b"HTTP/2.0"
        protocols: tuple[str, ...] = (HTTP1,)
        insisted = self._gateway.pool.insists_on.get((target.host, target.port))
        if review.websocket or (insisted == HTTP1 and not review.request_inspection.grpc):
            pass
        elif insisted == HTTP2:
            protocols = (HTTP2,)
        elif http2_client and target.scheme == "https":
            protocols = (HTTP2, HTTP1)
        elif http2_client and review.request_inspection.grpc:
            protocols = (HTTP2,)
        return Route(target.scheme, target.host, target.port, protocols, review.snapshot)

    async def _connect(self) -> None:
        review, gateway, route = self._review, self._gateway, self._route()
        seconds = review.limits.connect_timeout
        self._attempts += 1
        try:
            if review.delay:
                await asyncio.sleep(review.delay)
                review.delay = 0
            if review.outbound is None and (minted := gateway.minter.wait_for(review)):
                await minted
            async with asyncio.timeout(seconds):
                if review.outbound is None:
                    gateway.chain.resolved(
                        review, await gateway.resolver.resolve(route.host, review.policy.network)
                    )
                connection = await gateway.pool.connect(route, review.addresses, fresh=review.sent)
            self._task = None
            self._send(connection)
        except TimeoutError:
            self._exchange.fail(
                Denial(Code.EGRESS_TIMEOUT, f"no connection within {seconds:g}s, the connect_timeout")
            )
        except Exception as error:
            self._task = None
            self._exchange.fail(error) if self.stream else self.on_failure(error)

    def _send(self, connection: Connection) -> None:
        review = self._review
        outbound = review.outbound
        assert outbound
        review.sent = True
        self._pieces = outbound.body() if outbound.body else None
        self._next = next(self._pieces, None) if self._pieces else None
        again = self._kept
        data, self._uploaded = self._read()
        self.stream = connection.open(self)
        self.stream.request(outbound, again + data, self._uploaded)
        if not self._uploaded or review.streaming:
            self.upload()

    def _read(self) -> tuple[bytes, bool]:
        """The next bytes that may leave, and whether they are the last."""
        review = self._review
        if review.streaming:
            data = review.body.take(min(PIECE, review.request_inspection.cleared - self._streamed))
            self._streamed += len(data)
            repeatable = self._streamed <= _REPEATABLE_BYTES and not self._heard
            self._kept = self._kept + data if repeatable else b""
            return data, self._exchange.request_complete and not review.body.size
        data, self._next = self._next or b"", next(self._pieces, None) if self._pieces else None
        return data, self._next is None

    def upload(self) -> None:
        outbound, pieces = self._review.outbound, 0
        while (stream := self.stream) and outbound and not (self._uploaded or stream.congested):
            if (pieces := pieces + 1) > _PIECES_IN_A_TURN:
                self._gateway.loop.call_soon(self.on_drained)
                break
            data, self._uploaded = self._read()
            if not data and not self._uploaded and self._review.streaming:
                break
            stream.send(data, self._uploaded, outbound.trailers if self._uploaded else None)
        self._exchange.throttle()

    @property
    def has_backlog(self) -> bool:
        review = self._review
        return review.streaming and review.request_inspection.cleared - self._streamed > PIECE

    def on_drained(self) -> None:
        self._exchange.progress()
        if not self._uploaded:
            self._exchange.guard(self.upload)

    def on_head(self, response: http.Response) -> None:
        self._heard = True
        if response.data.status_code == 401:
            self._gateway.minter.doubt(self._review)
        self._delivery.on_head(response)

    def on_data(self, data: bytes) -> None:
        self._delivery.on_data(data)

    def on_end(self, trailers: Fields | None) -> None:
        self.stream = None  # it may be serving another request already
        self._delivery.on_end(trailers)

    def on_failure(self, error: BaseException) -> None:
        self.stream = None
        if isinstance(error, Interrupted) and (error.wants_http1 or error.wants_http2):
            self._gateway.pool.note_insistence(self._route(), HTTP1 if error.wants_http1 else HTTP2)
        if isinstance(error, Interrupted) and self._may_try_again(error):
            self._task = self._gateway.loop.create_task(self._connect())
        else:
            self._delivery.on_failure(error)

    def _may_try_again(self, error: Interrupted) -> bool:
        """A request that may have had an effect is never sent twice."""
        lost = self._streamed > len(self._kept)
        if self._heard or lost or self._attempts >= _MAX_ATTEMPTS or self._exchange.done:
            return False
        return (error.unprocessed or self._review.is_safe_to_repeat) and not (
            error.wants_http2 and self._review.websocket
        )

    def stop(self) -> None:
        if self._task and self._task is not asyncio.current_task():
            self._task.cancel()
        stream, self.stream = self.stream, None
        if stream:
            stream.cut()
        self._pieces = self._next = None
