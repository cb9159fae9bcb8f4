"""A grant's life before it reaches a sandbox: it is checked and stored, and then redeemed or revoked."""

import asyncio
import time
import uuid
from collections.abc import Callable
from secrets import token_urlsafe

from broker.codes import Code, Denial
from broker.host import stores
from broker.host.grants import ACCOUNT, Base, Grant, bind, is_quick_to_check
from broker.host.messages import IssuedGrant, NewGrant, Revoked, timestamp
from broker.host.workers import Workers

_CHECK_SECONDS = 10
_CHECKS_AT_ONCE = 2


class Issuer:
    def __init__(self, store: stores.GrantStore, workers: Workers, base: Callable[[], Base]) -> None:
        """`base` gives the base policy as last loaded."""
        self.store, self._workers, self._base = store, workers, base
        self._checks = asyncio.Semaphore(_CHECKS_AT_ONCE)

    async def issue(self, request: NewGrant) -> IssuedGrant:
        execution_id, expiry = request.execution_id or str(uuid.uuid4()), time.time() + request.expires_in
        grant = Grant(
            request.policy, request.secrets, request.budgets, execution_id, expiry, request.artifact
        )
        await self._check(grant)
        return IssuedGrant(await self.keep(grant), execution_id, timestamp(expiry))

    async def keep(self, grant: Grant) -> str:
        """Returns a new id for it."""
        await self.store.put(grant_id := token_urlsafe(32), grant)
        return grant_id

    async def _check(self, grant: Grant) -> None:
        if grant.artifact:
            if grant.policy or not grant.secrets.keys() <= {ACCOUNT}:
                reason = f"with `artifact`, give no policy, and no secret but `{ACCOUNT}`"
                raise Denial(Code.GRANT_INVALID, reason)
        elif is_quick_to_check(grant):
            bind(grant, self._base())
        else:
            await self._check_in_a_worker(grant)

    async def _check_in_a_worker(self, grant: Grant) -> None:
        async with self._checks:
            worker = await self._workers.take()
            try:
                await worker.ask(_CHECK_SECONDS, "check", grant, self._base())
            except OSError:
                raise Denial(Code.GRANT_INVALID, "its policy takes too much time or memory to load") from None
            finally:
                worker.kill()

    async def redeem(self, grant_id: str) -> Grant:
        if (grant := await self.store.take(grant_id)).expires_at <= time.time():
            raise stores.expired()
        return grant

    async def revoke(self, grant_id: str) -> Revoked:
        if not await self.store.remove(grant_id):
            raise stores.unavailable()
        return Revoked(True)
