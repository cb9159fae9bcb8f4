"""Grants in Valkey or Redis, for several hosts."""

import asyncio
import time

import msgspec

from broker.codes import Code, Denial
from broker.host.grants import Grant
from broker.host.shared_server import NONCE, SharedServer
from broker.host.stores import expired, unavailable

_REMEMBERED_SECONDS = 3600  # for so long after its expiry, a grant is told apart from one that never was


class SharedStore:
    def __init__(self, server: SharedServer) -> None:
        self.server = server
        self._redeemed: set[bytes] = set()  # until they expire, in case the server is given an old copy back

    def _names(self, grant_id: str) -> tuple[str, str]:
        """Of the grant, and of a mark that outlasts it."""
        name = self.server.name("grant", grant_id)
        return name, f"{name}:issued"

    async def put(self, grant_id: str, grant: Grant) -> None:
        name, mark = self._names(grant_id)
        life = max(1, round((grant.expires_at - time.time()) * 1000))
        async with self.server.asking(), self.server.redis.pipeline() as together:
            together.set(name, self.server.seal(grant_id, msgspec.msgpack.encode(grant)), px=life)
            together.set(mark, b"", px=life + _REMEMBERED_SECONDS * 1000)
            await together.execute()

    async def _pop(self, grant_id: str, if_late: Code) -> tuple[bytes | None, bool]:
        """In one transaction. Also says whether it was issued, and has not been taken before."""
        name, mark = self._names(grant_id)
        async with self.server.asking(if_late), self.server.redis.pipeline() as together:
            together.getdel(name)
            together.delete(mark)
            sealed, issued = await together.execute()
        return sealed, bool(issued)

    async def take(self, grant_id: str) -> Grant:
        sealed, issued = await self._pop(grant_id, Code.GRANT_TIMEOUT)
        if sealed is None:
            raise expired() if issued else unavailable()
        if (opened := self.server.open(grant_id, sealed)) is None:
            raise Denial(Code.GRANT_INVALID, "the grant has been altered in the store")
        grant, nonce = msgspec.msgpack.decode(opened, type=Grant), sealed[:NONCE]
        if nonce in self._redeemed:
            raise unavailable()
        self._redeemed.add(nonce)
        asyncio.get_running_loop().call_later(
            max(0, grant.expires_at - time.time()), self._redeemed.discard, nonce
        )
        return grant

    async def remove(self, grant_id: str) -> bool:
        return (await self._pop(grant_id, Code.GRANT_STORE_UNAVAILABLE))[0] is not None

    async def check(self) -> None:
        async with self.server.asking():
            await self.server.redis.ping()

    async def close(self) -> None:
        await self.server.redis.aclose()
