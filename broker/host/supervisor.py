"""The life of sandboxes and grants. Every failure is a `Denial`."""

import asyncio
import contextlib
import logging
import socket
import time
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from secrets import token_urlsafe
from typing import Any

from broker.codes import Code, Denial
from broker.credentials.environment import JAVA_TRUST_STORE
from broker.host import messages, stores
from broker.host.attachment import Addresses
from broker.host.base_secrets import BaseSecrets, Subscription
from broker.host.grants import ACCOUNT, Grant, bind, is_quick_to_check
from broker.host.ledger import Ledger
from broker.host.messages import CreatedSandbox, Receipt, SandboxState
from broker.host.operator_ca import OperatorCa
from broker.host.sandbox import Sandbox, timestamp
from broker.host.workers import Worker, Workers
from broker.observe.audit import NO_AUDIT
from broker.observe.records import Record
from broker.proxy.ca_files import PUBLIC_FILE
from broker.proxy.listeners import Vsock

_INSTALL_SECONDS = 30
_STOP_SECONDS = 2
_EXIT_SECONDS = 5
_RECEIPTS = 4096
_CHECK_SECONDS = 10
_CHECKS_AT_ONCE = 2

log = logging.getLogger(__name__)


class NoSuchSandbox(Denial):
    def __init__(self) -> None:
        super().__init__(Code.ISOLATION_UNAVAILABLE, "no sandbox has that id", lasting=True)


class Supervisor:
    base_failure: Denial | None = None  # since the last reload
    closing = False

    def __init__(
        self,
        secrets: BaseSecrets,
        workers: Workers,
        store: stores.GrantStore,
        ledger: Ledger,
        addresses: Addresses,
        ca: OperatorCa | None,
        capacity: int,
    ) -> None:
        self.secrets, self._workers, self.store, self.ledger = secrets, workers, store, ledger
        self.addresses, self._ca, self._room = addresses, ca, capacity
        self._sandboxes: dict[str, Sandbox] = {}
        self._starting = 0
        self._checks = asyncio.Semaphore(_CHECKS_AT_ONCE)
        self._receipts: dict[str, Receipt] = {}
        self.events: Counter[tuple[str, ...]] = Counter({("created",): 0, ("crashed",): 0, ("destroyed",): 0})

    def states(self) -> Counter[tuple[str, ...]]:
        return Counter((sandbox.state,) for sandbox in self._sandboxes.values())

    def not_ready(self) -> Denial | None:
        if self.closing:
            return Denial(Code.EGRESS_CANCELLED, "the host is shutting down")
        if not self.ledger.flush():
            return Denial(Code.EGRESS_UNAVAILABLE, NO_AUDIT)
        return self.base_failure and Denial(self.base_failure.code, self.base_failure.reason)

    def _find(self, sandbox_id: str) -> Sandbox:
        if sandbox_id not in self._sandboxes:
            raise NoSuchSandbox
        return self._sandboxes[sandbox_id]

    async def create(self, request: messages.NewSandbox) -> CreatedSandbox:
        if denial := self.not_ready():
            raise denial
        if not self._room:
            raise Denial(Code.ISOLATION_UNAVAILABLE, "as many sandboxes as --max-sandboxes exist")
        self._room -= 1
        self._starting += 1
        try:
            sandbox = await self._start(request)
        except BaseException:
            self._room += 1
            raise
        finally:
            self._starting -= 1
        self.events["created",] += 1
        if self.closing:  # which destroys it
            raise Denial(Code.EGRESS_CANCELLED, "the host is shutting down")
        hello = sandbox.worker.hello
        files = (
            self._ca.files if self._ca else {PUBLIC_FILE: hello["ca_pem"], JAVA_TRUST_STORE: hello["ca_p12"]}
        )
        return sandbox.describe(
            CreatedSandbox, ca_pem=files[PUBLIC_FILE].decode(), ca_p12=files[JAVA_TRUST_STORE]
        )

    async def _start(self, request: messages.NewSandbox) -> Sandbox:
        with self.addresses.attach(request) as (listener, address, access, environment):
            worker = await self._workers.take()
            sandbox = Sandbox(worker, address, environment)
            worker.on_records = partial(self.ledger.enter, sandbox)
            guest = address.cid if isinstance(address, Vsock) else None
            try:
                if self._ca:
                    await self._ca.certify(worker)
                await worker.ask(_INSTALL_SECONDS, "listen", access, guest, descriptor=listener.fileno())
            except OSError:
                raise Denial(Code.ISOLATION_UNAVAILABLE, "the worker ended as it started") from None
        self._sandboxes[sandbox.id], worker.on_exit = sandbox, partial(self._exited, sandbox)
        if worker.gone.is_set():
            self._exited(sandbox)
        elif self._ca:
            sandbox.tasks.append(asyncio.create_task(self._ca.keep_certified(worker)))
        return sandbox

    def _exited(self, sandbox: Sandbox) -> None:
        """It is never restarted: a new worker would have a full budget."""
        for task in sandbox.tasks:
            task.cancel()
        if sandbox.state not in ("destroying", "cancelled"):
            sandbox.state, sandbox.crashed = "crashed", True
            self.events["crashed",] += 1
            log.error("the worker of sandbox %s has crashed", sandbox.id)

    async def issue(self, request: messages.NewGrant) -> messages.IssuedGrant:
        execution_id, expiry = request.execution_id or str(uuid.uuid4()), time.time() + request.expires_in
        grant = Grant(
            request.policy, request.secrets, request.budgets, execution_id, expiry, request.artifact
        )
        grant_id = token_urlsafe(32)
        if grant.artifact:
            if grant.policy or not grant.secrets.keys() <= {ACCOUNT}:
                raise Denial(
                    Code.GRANT_INVALID, f"with `artifact`, give no policy, and no secret but `{ACCOUNT}`"
                )
        elif is_quick_to_check(grant):
            bind(grant, self.secrets.base)
        else:
            await self._check_apart(grant)
        await self.store.put(grant_id, grant)
        return messages.IssuedGrant(grant_id, execution_id, timestamp(expiry))

    async def _check_apart(self, grant: Grant) -> None:
        async with self._checks:
            worker = await self._workers.take()
            try:
                await worker.ask(_CHECK_SECONDS, "check", grant, self.secrets.base)
            except OSError:
                raise Denial(Code.GRANT_INVALID, "its policy takes too much time or memory to load") from None
            finally:
                worker.kill()

    async def revoke(self, grant_id: str) -> messages.Revoked:
        if not await self.store.remove(grant_id):
            raise stores.unavailable()
        return messages.Revoked(True)

    async def install(self, sandbox_id: str, request: messages.Installation) -> SandboxState:
        """A grant is redeemed only for a sandbox that can take it. It is then spent, whatever happens."""
        return await self._install(self._find(sandbox_id), request.grant, None)

    async def install_directly(
        self, sandbox_id: str, grant: Grant, addon: object, on_record: Callable[[Record], None]
    ) -> SandboxState:
        """For a layer in this process. A copy of `addon`, unless that is None, joins the worker's chain."""
        (sandbox := self._find(sandbox_id)).on_record = on_record
        return await self._install(sandbox, grant, addon)

    async def adopt(self, sandbox_id: str, sockets: Sequence[socket.socket]) -> None:
        """Hands its worker the sockets that a launcher made."""
        with contextlib.ExitStack() as stack:
            for position, each in enumerate(list(map(stack.enter_context, sockets))):
                await self._ask(sandbox_id, "adopt", position, descriptor=each.fileno())

    async def report(self, sandbox_id: str) -> Any:
        """What its addon has to say."""
        return await self._ask(sandbox_id, "report")

    async def _ask(self, sandbox_id: str, *question: Any, descriptor: int | None = None) -> Any:
        try:
            return await self._find(sandbox_id).worker.ask(_INSTALL_SECONDS, *question, descriptor=descriptor)
        except OSError:
            raise Denial(Code.EGRESS_UNAVAILABLE, "the worker ended or did not answer") from None

    async def _install(self, sandbox: Sandbox, given: Grant | str, addon: object) -> SandboxState:
        async with sandbox.changing:
            _expect_waiting(sandbox)
            if denial := self.not_ready():
                raise denial
            subscription = self.secrets.subscribe()
            try:
                grant, variables = await self._hand_over(sandbox, given, addon, subscription)
            except BaseException:
                subscription.close()
                raise
            if subscription.base.credentials:
                sandbox.tasks.append(task := asyncio.create_task(_pass_on(subscription, sandbox.worker)))
                task.add_done_callback(lambda _: subscription.close())
                if sandbox.worker.gone.is_set():
                    task.cancel()
            else:
                subscription.close()
            sandbox.execution_id = grant.execution_id
            _expect_waiting(sandbox, installed=True)
            sandbox.state, sandbox.environment = "ready", sandbox.environment | variables
        return sandbox.describe(SandboxState)

    async def _hand_over(
        self, sandbox: Sandbox, given: Grant | str, addon: object, subscription: Subscription
    ) -> tuple[Grant, dict[str, str]]:
        from_base = await subscription.first()
        grant = await self._redeem_for(sandbox, given) if isinstance(given, str) else given
        _expect_waiting(sandbox)
        try:
            return grant, await sandbox.worker.ask(
                _INSTALL_SECONDS, "install", grant, subscription.base, *from_base, addon
            )
        except OSError:
            raise Denial(
                Code.GRANT_INSTALL_FAILED, "the worker ended or did not answer", lasting=True
            ) from None

    async def redeem(self, grant_id: str) -> Grant:
        if (grant := await self.store.take(grant_id)).expires_at <= time.time():
            raise stores.expired()
        return grant

    async def _redeem_for(self, sandbox: Sandbox, grant_id: str) -> Grant:
        try:
            grant = await self.redeem(grant_id)
        except Denial as denial:
            if denial.code in (Code.GRANT_TIMEOUT, Code.GRANT_STORE_UNAVAILABLE):
                sandbox.grants.add(grant_id)
                denial.reason += "; if the grant is then unavailable, it was spent, so issue another"
            raise
        sandbox.grants.discard(grant_id)
        if grant.artifact:
            raise Denial(
                Code.INVOCATION_BINDING_MISMATCH, "the grant is for an extension, and not for any guest"
            )
        return grant

    async def read(self, sandbox_id: str) -> SandboxState:
        return self._find(sandbox_id).describe(SandboxState)

    async def read_all(self) -> messages.Sandboxes:
        return messages.Sandboxes([sandbox.describe(SandboxState) for sandbox in self._sandboxes.values()])

    async def cancel(self, sandbox_id: str) -> SandboxState:
        sandbox = self._find(sandbox_id)
        if sandbox.state in ("waiting", "ready"):
            sandbox.state = "cancelled"
        if sandbox.state == "cancelled":
            with contextlib.suppress(OSError):  # it has been killed instead
                await sandbox.worker.ask(_STOP_SECONDS, "cancel")
        return sandbox.describe(SandboxState)

    async def destroy(self, sandbox_id: str, grace: float = 0) -> Receipt:
        """Asking again gives the same receipt, or tries again if there was none."""
        if sandbox_id not in self._receipts:
            sandbox = self._find(sandbox_id)
            sandbox.state = "destroying"
            await self._end_worker(sandbox, grace)
            async with sandbox.changing:
                if sandbox_id not in self._receipts:
                    await self._remove_traces(sandbox)
                    if not (head := await self.ledger.written_head()):
                        raise Denial(
                            Code.CLEANUP_FAILED,
                            "the worker is gone, but its records are not in the audit log yet",
                        )
                    self._file_receipt(sandbox, head)
        return self._receipts[sandbox_id]

    async def _end_worker(self, sandbox: Sandbox, grace: float) -> None:
        worker = sandbox.worker
        with contextlib.suppress(OSError):  # asked first, so that it records the requests in flight
            sandbox.complete = await worker.ask(grace + _STOP_SECONDS, "stop", grace)
        worker.kill()
        try:
            async with asyncio.timeout(_EXIT_SECONDS):
                await worker.gone.wait()  # the kernel has closed its sockets by then
        except TimeoutError:
            raise Denial(Code.CLEANUP_FAILED, f"process {worker.pid} was killed, and has not ended") from None

    async def _remove_traces(self, sandbox: Sandbox) -> None:
        try:
            for grant_id in list(sandbox.grants):
                await self.store.remove(grant_id)
                sandbox.grants.remove(grant_id)
            self.addresses.release(sandbox.address)
        except (Denial, OSError) as error:
            raise Denial(
                Code.CLEANUP_FAILED, f"the worker is gone, but not all else is shown to be: {error}"
            ) from None

    def _file_receipt(self, sandbox: Sandbox, head: str) -> None:
        self._receipts[sandbox.id] = Receipt(
            **sandbox.usage(),
            state="destroyed",
            crashed=sandbox.crashed,
            destroyed_at=timestamp(),
            complete=sandbox.complete,
            audit_head=head,
        )
        if len(self._receipts) > _RECEIPTS:
            del self._receipts[next(iter(self._receipts))]
        del self._sandboxes[sandbox.id]
        self._room += 1
        self.events["destroyed",] += 1

    async def shut_down(self, grace: float) -> None:
        self.closing = True
        while self._starting:
            await asyncio.sleep(0.01)
        endings = [self.destroy(sandbox_id, grace) for sandbox_id in self._sandboxes]
        for outcome in await asyncio.gather(*endings, return_exceptions=True):
            if isinstance(outcome, Denial):
                log.error("%s: %s", outcome.code, outcome.reason)


def _expect_waiting(sandbox: Sandbox, *, installed: bool = False) -> None:
    if sandbox.execution_id is not None and not installed:
        raise Denial(Code.ALREADY_INVOKED, "the sandbox has had its grant")
    if sandbox.state == "crashed":
        raise Denial(Code.GRANT_INSTALL_FAILED, "the sandbox's worker has crashed", lasting=True)
    if sandbox.state != "waiting":
        raise Denial(Code.CANCELLED, "the sandbox has been cancelled")


async def _pass_on(subscription: Subscription, worker: Worker) -> None:
    with contextlib.suppress(OSError):
        while await subscription.changed.wait():
            subscription.changed.clear()
            while subscription.changes:
                name, reading = subscription.changes.popitem()
                news = reading.reason if isinstance(reading, Denial) else reading
                await asyncio.shield(worker.ask(_INSTALL_SECONDS, "rotate", name, news))
