"""The life of sandboxes. Every failure is a `Denial`."""

import asyncio
import logging
from collections import Counter
from functools import partial

from broker.codes import Code, Denial
from broker.credentials.environment import JAVA_TRUST_STORE
from broker.host import messages, stores
from broker.host.attachment import Addresses
from broker.host.base_secrets import BaseSecrets
from broker.host.grants import Grant
from broker.host.installation import expect_no_grant, hand_over
from broker.host.issuer import Issuer
from broker.host.messages import CreatedSandbox, Receipt, SandboxState
from broker.host.operator_ca import OperatorCa
from broker.host.recorder import Recorder
from broker.host.sandbox import Sandbox
from broker.host.workers import ANSWER_SECONDS, Workers
from broker.observe.audit import NO_AUDIT
from broker.proxy.ca_files import PUBLIC_FILE
from broker.proxy.listeners import Vsock

_RECEIPTS = 4096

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
        recorder: Recorder,
        addresses: Addresses,
        ca: OperatorCa | None,
        capacity: int,
    ) -> None:
        self.secrets, self._workers, self.recorder = secrets, workers, recorder
        self.issuer = Issuer(store, workers, lambda: self.secrets.base)
        self.addresses, self._ca, self._room = addresses, ca, capacity
        self._sandboxes: dict[str, Sandbox] = {}
        self._starting = 0
        self._receipts: dict[str, Receipt] = {}
        self.events: Counter[tuple[str, ...]] = Counter({("created",): 0, ("crashed",): 0, ("destroyed",): 0})

    def states(self) -> Counter[tuple[str, ...]]:
        return Counter((sandbox.state,) for sandbox in self._sandboxes.values())

    def not_ready(self) -> Denial | None:
        if self.closing:
            return Denial(Code.EGRESS_CANCELLED, "the host is shutting down")
        if not self.recorder.flush():
            return Denial(Code.EGRESS_UNAVAILABLE, NO_AUDIT)
        return self.base_failure and Denial(self.base_failure.code, self.base_failure.reason)

    def find(self, sandbox_id: str) -> Sandbox:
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
        files = self._ca.files if self._ca else sandbox.worker.hello["files"]
        return sandbox.describe(
            CreatedSandbox, ca_pem=files[PUBLIC_FILE].decode(), ca_p12=files[JAVA_TRUST_STORE]
        )

    async def _start(self, request: messages.NewSandbox) -> Sandbox:
        with self.addresses.attach(request) as (listener, address, access, environment):
            worker = await self._workers.take()
            sandbox = Sandbox(worker, address, environment)
            worker.on_records = partial(self.recorder.enter, sandbox)
            guest = address.cid if isinstance(address, Vsock) else None
            try:
                if self._ca:
                    await self._ca.certify(worker)
                await worker.ask(ANSWER_SECONDS, "listen", access, guest, descriptor=listener.fileno())
            except OSError:
                raise Denial(Code.ISOLATION_UNAVAILABLE, "the worker ended as it started") from None
        self._sandboxes[sandbox.id], worker.on_exit = sandbox, partial(self._exited, sandbox)
        if worker.gone.is_set():
            self._exited(sandbox)
        elif self._ca:
            sandbox.while_it_lives(self._ca.keep_certified(worker))
        return sandbox

    def _exited(self, sandbox: Sandbox) -> None:
        sandbox.exited()
        if sandbox.crashed:
            self.events["crashed",] += 1
            log.error("the worker of sandbox %s has crashed", sandbox.id)

    async def install(self, sandbox_id: str, request: messages.Installation) -> SandboxState:
        """A grant is redeemed only for a sandbox that can take it. It is then spent, whatever happens."""
        return await self.install_in(self.find(sandbox_id), request.grant)

    async def install_in(self, sandbox: Sandbox, grant: Grant | str, addon: object = None) -> SandboxState:
        """A layer in this process may give the grant itself, and an addon to copy into the worker's chain."""
        async with sandbox.changing:
            expect_no_grant(sandbox)
            if denial := self.not_ready():
                raise denial
            await hand_over(sandbox, grant, addon, self.secrets, self.issuer)
        return sandbox.describe(SandboxState)

    async def read(self, sandbox_id: str) -> SandboxState:
        return self.find(sandbox_id).describe(SandboxState)

    async def read_all(self) -> messages.Sandboxes:
        return messages.Sandboxes([sandbox.describe(SandboxState) for sandbox in self._sandboxes.values()])

    async def cancel(self, sandbox_id: str) -> SandboxState:
        await (sandbox := self.find(sandbox_id)).cancel()
        return sandbox.describe(SandboxState)

    async def destroy(self, sandbox_id: str, grace: float = 0) -> Receipt:
        """Asking again gives the same receipt, or tries again if there was none."""
        if sandbox_id not in self._receipts:
            sandbox = self.find(sandbox_id)
            await sandbox.end_worker(grace)
            async with sandbox.changing:
                if sandbox_id not in self._receipts:
                    await self._remove_traces(sandbox)
                    await self._file_receipt(sandbox)
        return self._receipts[sandbox_id]

    async def _remove_traces(self, sandbox: Sandbox) -> None:
        try:
            for grant_id in list(sandbox.doubtful_grants):
                await self.issuer.store.remove(grant_id)
                sandbox.doubtful_grants.remove(grant_id)
            self.addresses.release(sandbox.address)
        except (Denial, OSError) as error:
            reason = f"the worker is gone, but not all else is shown to be: {error}"
            raise Denial(Code.CLEANUP_FAILED, reason) from None

    async def _file_receipt(self, sandbox: Sandbox) -> None:
        if not (head := await self.recorder.written_head()):
            reason = "the worker is gone, but its records are not in the audit log yet"
            raise Denial(Code.CLEANUP_FAILED, reason)
        self._receipts[sandbox.id] = sandbox.receipt(head)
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
