"""A CONNECT to the parent proxy. Only its status is read, and nothing that it says is passed on."""

import asyncio

from broker.chain.snapshot import Snapshot
from broker.codes import Code, Denial
from broker.proxy import http1
from broker.proxy.link import Link


class ParentTunnel:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._reader = http1.Reader(requests=False)
        self._status: asyncio.Future[int] = asyncio.get_running_loop().create_future()

    async def open(self, authority: str, snapshot: Snapshot) -> None:
        fields = [(b"Host", authority.encode())]
        if snapshot.parent_authorization:
            fields.append((b"Proxy-Authorization", snapshot.parent_authorization))
        self._link.write(http1.head(f"CONNECT {authority} HTTP/1.1".encode(), fields))
        self._link.attach(self)
        try:
            status = await self._status
            if status in (403, 407):
                raise Denial(
                    Code.EGRESS_FAILED, f"the parent proxy refused {authority} with {status}", lasting=True
                )
            if not 200 <= status < 300:
                raise ConnectionError(f"it answered {status}" if status else "it gave no HTTP answer")
        except BaseException:
            self._link.abort()
            raise

    def received(self, data: bytes) -> None:
        self._reader.feed(data)
        events = self._reader.events
        if events:
            early = b"".join(piece for kind, value in events if kind == http1.DATA for piece in value)
            self._link.attach(None, early)
            self._settle(events[0][1][0] if events[0][0] == http1.HEAD else 0)

    def ended(self, clean: bool) -> None:
        self._settle(0)

    def drained(self) -> None:
        pass

    def _settle(self, status: int) -> None:
        self._reader.close()
        if not self._status.done():
            self._status.set_result(status)
