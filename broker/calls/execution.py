"""Runs one command in one sandbox, and leaves nothing behind."""

import asyncio
import contextlib
import math
import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from broker import tool
from broker.calls import tiers
from broker.calls.archive import Archive
from broker.calls.catalog import Catalog, Extension
from broker.calls.gate import Gate
from broker.calls.invocation import Invocation
from broker.calls.messages import Pending
from broker.codes import Code, Denial
from broker.host.grants import Grant, bind
from broker.host.messages import CreatedSandbox, NewSandbox
from broker.host.sandbox import Sandbox
from broker.host.supervisor import Supervisor
from broker.observe.records import Record
from broker.policy.model import MIB
from broker.sandbox.guard import Private
from broker.sandbox.process import Launcher
from broker.sandbox.supervision import Supervision

MAX_RESULT, MAX_LOG = MIB, MIB
_GRACE_SECONDS = 1
_CANNOT_RUN = (126, 127)
_OF_THE_GATE = (Code.FORBIDDEN.text, Code.CLI_CONFIRMATION_AFTER_WRITE.text)


@dataclass
class Outcome:
    started: bool = False
    status: int | None = None
    stdout: bytes = b""
    stderr: bytes = b""
    failure: Denial | None = None  # the platform's own
    last_denial: Denial | None = None  # of its last request, if that was denied
    stopped: Denial | None = None  # by the gate
    pending: Pending | None = None
    repeatable: bool = True
    requests: int = 0
    charged: int = 0  # those of them that the gate did not stop

    def note(self, record: Record) -> None:
        self.requests += 1
        self.charged += record.code not in _OF_THE_GATE
        self.repeatable &= not record.may_have_had_effect
        if record.code != Code.EGRESS_CANCELLED.text:  # which is the tool's own doing
            self.last_denial = Denial(record.code, record.plane_reason) if record.code else None
        if record.code in _OF_THE_GATE:
            self.stopped = self.stopped or self.last_denial


@dataclass(frozen=True)
class Execution:
    """What the sandboxes of one call share. `hidden` are the host's files that no tool may read."""

    supervisor: Supervisor
    catalog: Catalog
    extension: Extension
    archive: Archive
    invocation: Invocation
    hidden: Sequence[Path]
    cancelled: Callable[[], Denial | None]

    @property
    def tier(self) -> str:
        return self.catalog.tier_of(self.extension)

    async def run(self, command: Sequence[str], grant: Grant, gate: Gate | None) -> Outcome:
        outcome, folder = Outcome(), Path(tempfile.mkdtemp(prefix="egress-call-")).resolve()
        try:
            private = await asyncio.to_thread(self._prepare, folder, grant)
            async with self._sandbox(folder, outcome) as (sandbox, created):
                state = await self.supervisor.install_in(sandbox, grant, gate)
                plan = await asyncio.to_thread(self._plan, folder, command, created, state.env, private)
                seconds = min(self.extension.timeout, grant.budgets.deadline_seconds or math.inf)
                await self._launch(plan, folder, sandbox, seconds, outcome)
                if gate and outcome.started and (held := await sandbox.report()):
                    outcome.pending = msgspec.convert(held, Pending)
        except Denial as denial:
            outcome.failure = denial
        finally:
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
        return outcome

    @contextlib.asynccontextmanager
    async def _sandbox(self, folder: Path, outcome: Outcome) -> AsyncIterator[tuple[Sandbox, CreatedSandbox]]:
        # A socket's path may have only 107 bytes, however long TMPDIR is.
        handle = os.open(folder, os.O_PATH)
        try:
            created = await self.supervisor.create(NewSandbox(f"unix:/proc/self/fd/{handle}/{tiers.SOCKET}"))
        finally:
            os.close(handle)
        sandbox = self.supervisor.find(created.id)
        sandbox.on_record = outcome.note
        try:
            yield sandbox, created
        finally:
            try:
                await self.supervisor.destroy(sandbox.id)
            finally:
                outcome.repeatable &= sandbox.complete  # or else some of its requests may have no record
        if not sandbox.complete:
            outcome.failure = outcome.failure or Denial(Code.EGRESS_UNAVAILABLE, "its worker was killed")

    def _prepare(self, folder: Path, grant: Grant) -> Private:
        try:
            policy, values = bind(grant, self.supervisor.secrets.base)
        except Denial as denial:
            reason = f"its sandbox's policy is not valid: {denial.reason}"
            raise Denial(Code.CAPABILITY_NOT_CONFIGURED, reason, lasting=True) from None
        self.archive.unpack(folder / tiers.EXTENSION)
        with (
            contextlib.suppress(FileExistsError),
            (folder / tiers.EXTENSION / "egress_tool.py").open("xb") as copy,
        ):
            copy.write(Path(tool.__file__).read_bytes())
        searched = {secret: name for name, value in values.items() for secret in value.searched}
        sources = [each.source for each in self.catalog.extensions.values() if each.source]
        return Private(policy, {}, searched, (), self.hidden, sources, shares_streams=False)

    def _plan(
        self,
        folder: Path,
        command: Sequence[str],
        sandbox: CreatedSandbox,
        env: dict[str, str],
        private: Private,
    ) -> dict[str, Any]:
        variables = self.invocation.variables
        if self.tier == "managed":
            return tiers.managed_plan(folder, command, variables, sandbox, private)
        assert self.catalog.launcher
        return tiers.microvm_plan(folder, command, {**variables, **env}, sandbox, self.catalog.launcher)

    async def _launch(
        self, plan: dict[str, Any], folder: Path, sandbox: Sandbox, seconds: float, outcome: Outcome
    ) -> None:
        if denial := self.cancelled():
            raise denial
        with tempfile.TemporaryFile() as stdin:
            stdin.write(self.invocation.stdin)
            stdin.seek(0)
            launcher = Launcher(capture=True, stdin=stdin)
        try:
            try:
                sockets = await asyncio.to_thread(launcher.start, plan | {"ignored": []})
            except Denial as denial:
                code = Code.MANAGED_EXECUTION_UNAVAILABLE if self.tier == "managed" else denial.code
                raise Denial(code, denial.reason) from None
            outcome.started = True
            await sandbox.adopt(sockets)
            supervision = Supervision(launcher, _GRACE_SECONDS, MAX_RESULT + MAX_LOG)
            supervision.stop_when(lambda: self.cancelled() or outcome.stopped)
            await supervision.until_gone(seconds)
        finally:
            await asyncio.to_thread(launcher.close)
        outcome.status, outcome.failure = supervision.status, supervision.failure
        outcome.stdout, outcome.stderr = map(bytes, supervision.output)
        # A tool can choose its exit status, so that cannot say whether the launcher started it.
        if self.tier == "microvm" and not (outcome.requests or (folder / tiers.STARTED).exists()):
            outcome.started = False
            reason = f"the launcher made no `{tiers.STARTED}` file, and exited with status {outcome.status}"
            never = Denial(Code.ISOLATION_UNAVAILABLE, reason, lasting=outcome.status in _CANNOT_RUN)
            outcome.failure = outcome.failure or never
