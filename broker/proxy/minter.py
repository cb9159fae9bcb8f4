"""Mints tokens when requests need them: one refresh however many wait, and ahead of expiry when it can."""

import asyncio
import logging
import time
from collections.abc import Callable

from mitmproxy import http

from broker.chain.keyring import Slot
from broker.chain.messages import Fields, by_name, with_length
from broker.chain.review import Outbound, Review
from broker.chain.snapshot import Snapshot
from broker.codes import Code, Denial
from broker.credentials import minting
from broker.credentials.minting import TokenRequest
from broker.observe.metrics import Metrics
from broker.policy.addresses import all_loopback
from broker.policy.hosts import parse_url
from broker.policy.model import GitHubApp, OAuth2
from broker.proxy.dialer import HTTP1, Route
from broker.proxy.pool import Pool
from broker.proxy.resolver import Resolver

MINT_SECONDS = 30
_LARGEST_ANSWER = 4 * 2**20  # GitHub lists each repository that the token is for
_LONGEST_PAUSE = 60
_LONGEST_ASKED_PAUSE = 3600

log = logging.getLogger(__name__)


class _Answer:
    """A `ResponseReceiver` that keeps the whole response."""

    status = 0

    def __init__(self) -> None:
        self.body = bytearray()
        self.values: dict[bytes, bytes] = {}
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def on_head(self, response: http.Response) -> None:
        self.status, self.values = response.data.status_code, by_name(response.data.headers.fields)

    def on_data(self, data: bytes) -> None:
        self.body += data
        if len(self.body) > _LARGEST_ANSWER:
            self.on_failure(ValueError("its answer is too large"))

    def on_end(self, trailers: Fields | None) -> None:
        if not self.ended.done():
            self.ended.set_result(None)

    def on_failure(self, error: BaseException) -> None:
        if not self.ended.done():
            self.ended.set_exception(error)

    def on_drained(self) -> None:
        pass


class Minter:
    def __init__(
        self, resolver: Resolver, pool: Pool, is_own: Callable[[str, int], bool], metrics: Metrics
    ) -> None:
        self._resolver, self._pool, self._is_own, self._metrics = resolver, pool, is_own, metrics
        self._tasks: set[asyncio.Task[None]] = set()

    def wait_for(self, review: Review) -> asyncio.Future[object] | None:
        """Starts any refresh that is due. None if the request need not wait for one.

        The wait never fails. Whoever then asks for a token that is not there is told why.
        """
        awaited = []
        for name in review.wanted:
            slot = review.snapshot.slots[name]
            if slot.is_minted and slot.root and not slot.failure:
                now = time.time()
                if not slot.minting and now >= max(slot.renew_at, slot.retry_at):
                    self._tasks.add(task := asyncio.create_task(self._refresh(slot, review.snapshot)))
                    slot.minting = task
                    task.add_done_callback(self._tasks.discard)
                if slot.minting and (slot.doubted or now >= slot.usable_until):
                    awaited.append(slot.minting)
        if not awaited:
            return None
        patience = min(review.limits.connect_timeout, 0.9 * review.limits.request_timeout)
        return asyncio.ensure_future(asyncio.wait(awaited, timeout=patience))

    def doubt(self, review: Review) -> None:
        """After a 401. The token may have been revoked, but a sandbox must not be able to mint at will."""
        for slot in map(review.snapshot.slots.__getitem__, review.credentials):
            if slot.is_minted and time.time() > slot.doubt_after:
                slot.renew_at, slot.doubted = 0, True

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _refresh(self, slot: Slot, snapshot: Snapshot) -> None:
        name = slot.credential.name
        try:
            async with asyncio.timeout(MINT_SECONDS):
                await self._mint(slot, snapshot)
            slot.mint_failure, slot.failures = None, 0
        except Exception as error:
            cause = error if isinstance(error, Denial) else Denial(Code.CONTEXT_INVALID, _describe(error))
            reason = snapshot.scanner.mask(f"credential {name!r}: no token was minted: {cause.reason}")
            slot.mint_failure = Denial(Code.CONTEXT_INVALID, reason, lasting=cause.lasting)
            pause = max(
                min(2**slot.failures, _LONGEST_PAUSE), min(cause.retry_after or 0, _LONGEST_ASKED_PAUSE)
            )
            slot.retry_at, slot.failures = time.time() + pause, min(slot.failures + 1, 10)
            log.error("%s: %s", Code.CONTEXT_INVALID, reason)
        finally:
            slot.minting, slot.doubted = None, False
        self._metrics.mint(name, slot.mint_failure is None)

    async def _mint(self, slot: Slot, snapshot: Snapshot) -> None:
        provider, root, asked_at = slot.credential.provider, slot.root, time.time()
        assert isinstance(provider, OAuth2 | GitHubApp) and root
        request = await asyncio.to_thread(minting.token_request, provider, root, asked_at)
        if request.derived:  # it counts as replaced at once, and so is searched for until it expires
            await asyncio.to_thread(slot.keyring.replace, slot.credential, request.derived, None)
        answer = await self._post(provider.token_url, request, snapshot)
        if answer.status not in (200, 201):
            detail = minting.refusal_detail(bytes(answer.body), snapshot.scanner.mask)
            wait = minting.pause_asked(answer.values, time.time())
            raise Denial(
                Code.CONTEXT_INVALID,
                f"{provider.token_url} answered {answer.status}{detail}",
                lasting=answer.status < 500 and answer.status not in (408, 429) and wait is None,
                retry_after=wait,
            )
        await asyncio.to_thread(
            slot.take_token, minting.token_from(provider, bytes(answer.body), asked_at), asked_at
        )

    async def _post(self, url: str, request: TokenRequest, snapshot: Snapshot) -> _Answer:
        """The address is vetted as any other is, since a grant's author may have chosen it."""
        (target, query), network = parse_url(url), snapshot.policy.network
        try:
            terms = snapshot.judge.not_denied("POST", target)
            addresses = await self._resolver.resolve(target.host, network)
            snapshot.judge.addresses("POST", target, terms, addresses)
            if any(self._is_own(address, target.port) for address in addresses):
                raise Denial(Code.DESTINATION_DENIED, f"{target.origin} is the broker's own")
            if target.scheme != "https" and (network.parent_proxy or not all_loopback(addresses)):
                raise Denial(Code.DESTINATION_DENIED, "its secret would travel over plain http")
        except Denial as denial:
            denial.lasting |= denial.code is Code.DESTINATION_DENIED
            raise
        route = Route(target.scheme, target.host, target.port, (HTTP1,), snapshot)
        fields = with_length([*request.fields, (b"User-Agent", b"egress-broker")], len(request.body))
        path, answer = (target.path + query).encode(), _Answer()
        head = Outbound(b"POST", target.scheme.encode(), target.authority.encode(), path, fields, None, None)
        connection = await self._pool.connect(route, addresses, fresh=True)
        stream = connection.open(answer)
        try:
            stream.request(head, request.body, True)
            await answer.ended
        except BaseException:
            stream.cut()
            raise
        return answer


def _describe(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return f"the token endpoint gave no answer in {MINT_SECONDS}s"
    return str(error) if type(error) is ValueError else f"unexpected {type(error).__name__}"
