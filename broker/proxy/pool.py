"""Upstream connections, shared between the sandbox's own."""

import asyncio
import time
from collections.abc import Sequence
from typing import Protocol

from broker.proxy.dialer import HTTP2, Dialer, Route
from broker.proxy.http1_client import Http1Client
from broker.proxy.link import Link
from broker.proxy.streams import ResponseReceiver, UpstreamStream

MAX_IDLE = 256
_MAX_INSISTENT = 1024


class Connection(Protocol):
    link: Link

    @property
    def available(self) -> bool: ...

    def open(self, receiver: ResponseReceiver) -> UpstreamStream: ...

    def close(self) -> None: ...


class Berth:
    """A connection's place in the pool."""

    connection: Connection

    def __init__(self, pool: "Pool", route: Route, address: str, shared: bool) -> None:
        self._pool = pool
        self.route = route
        self.address = address
        self.shared = shared  # it stays on offer while in use

    def rest(self) -> None:
        self._pool.offer(self)

    def leave(self) -> None:
        self._pool.withdraw(self)


class Pool:
    def __init__(self, dialer: Dialer) -> None:
        self._dialer = dialer
        self._offered: dict[Route, dict[Berth, None]] = {}
        self._idle: dict[Berth, float] = {}  # with the time to close each, oldest first
        self._dialing: dict[Route, asyncio.Event] = {}
        self._sweep: asyncio.TimerHandle | None = None
        self.insists_on: dict[tuple[str, int], str] = {}  # upstreams that have refused the other protocol

    def note_insistence(self, route: Route, protocol: str) -> None:
        if len(self.insists_on) >= _MAX_INSISTENT:
            self.insists_on.clear()
        self.insists_on[route.host, route.port] = protocol

    def take(self, route: Route, addresses: Sequence[str], *, careful: bool) -> Connection | None:
        """A connection to one of the addresses just vetted.

        `careful` is for a request that cannot be sent twice: it avoids an idle connection whose
        closing has reached the kernel but not the loop.
        """
        for berth in reversed(self._offered.get(route, {})):
            connection = berth.connection
            if (berth.address in addresses or not addresses) and connection.available:
                if connection.link.closing or (
                    careful and not berth.shared and connection.link.has_unread_input()
                ):
                    continue
                if berth.shared:
                    self._idle.pop(berth, None)
                else:
                    self.withdraw(berth)
                return connection
        return None

    async def connect(self, route: Route, addresses: Sequence[str], *, fresh: bool) -> Connection:
        """Use the result before the next await."""
        if not fresh:
            if dialing := self._dialing.get(route):
                await dialing.wait()  # it may bring HTTP/2, with room for all
            if connection := self.take(route, addresses, careful=True):
                return connection
        first = HTTP2 in route.protocols and route not in self._dialing
        if first:
            self._dialing[route] = asyncio.Event()
        try:
            link, address = await self._dialer.dial(route, addresses)
        finally:
            if first:
                self._dialing.pop(route).set()
        return self._admit(link, route, address)

    def _admit(self, link: Link, route: Route, address: str) -> Connection:
        http2 = link.alpn == HTTP2 or route.protocols == (HTTP2,)
        berth = Berth(self, route, address, shared=http2)
        if http2:
            from broker.proxy.http2_client import Http2Client  # h2 is slow to import

            connection: Http1Client | Http2Client = Http2Client(link, berth)
            self._offered.setdefault(route, {})[berth] = None
        else:
            connection = Http1Client(link, berth)
        berth.connection = connection
        # What the upstream has said already is heard once the request is there to hear it.
        asyncio.get_running_loop().call_soon(link.attach, connection)
        return connection

    def offer(self, berth: Berth) -> None:
        self._offered.setdefault(berth.route, {})[berth] = None
        timeout = berth.route.snapshot.policy.limits.idle_timeout
        self._idle[berth] = time.monotonic() + timeout
        if len(self._idle) > MAX_IDLE:
            next(iter(self._idle)).connection.close()
        if self._sweep is None:
            self._sweep = asyncio.get_running_loop().call_later(timeout, self._close_expired)

    def withdraw(self, berth: Berth) -> None:
        self._idle.pop(berth, None)
        berths = self._offered.get(berth.route, {})
        if berths.pop(berth, True) is None and not berths:
            del self._offered[berth.route]

    def _close_expired(self) -> None:
        now = time.monotonic()
        for berth, expiry in list(self._idle.items()):
            if expiry <= now:
                berth.connection.close()
        self._sweep = None
        if self._idle:
            wait = max(0.1, min(self._idle.values()) - now)
            self._sweep = asyncio.get_running_loop().call_later(wait, self._close_expired)

    def close(self) -> None:
        for berth in list(self._idle):
            berth.connection.close()
        if self._sweep:
            self._sweep.cancel()
