"""What all exchanges share, on either host."""

import asyncio
from typing import TYPE_CHECKING

from broker.chain.runner import Chain
from broker.codes import Code, Denial
from broker.proxy.dialer import Dialer
from broker.proxy.minter import Minter
from broker.proxy.moment import Moment
from broker.proxy.pool import Pool
from broker.proxy.resolver import Resolver

if TYPE_CHECKING:
    from broker.proxy.exchange import Exchange


class Gateway:
    def __init__(self, chain: Chain, resolver: Resolver | None = None, dialer: Dialer | None = None) -> None:
        self.chain = chain
        self.resolver = resolver or Resolver()
        self.pool = Pool(dialer or Dialer())
        self.minter = Minter(self.resolver, self.pool, chain.is_own, chain.metrics)
        self.loop = asyncio.get_running_loop()
        self.moment = Moment(self.loop)
        self.active: set[Exchange] = set()
        self.closing = False
        chain.metrics.gauge(
            "requests_in_flight", "Requests not yet finished.", [], lambda: {(): len(self.active)}
        )

    def not_ready(self) -> Denial | None:
        if self.closing:
            return Denial(Code.EGRESS_CANCELLED, "the broker is shutting down")
        return self.chain.not_ready()

    def abandon(self, reason: str) -> None:
        for exchange in list(self.active):
            exchange.fail(Denial(Code.EGRESS_CANCELLED, reason))

    def close(self) -> None:
        self.closing = True
        self.abandon("the broker shut down with the request in flight")
        self.minter.close()
        self.pool.close()
