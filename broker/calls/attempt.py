"""One attempt at a call: the checks in their order, and then the tool."""

import asyncio
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from broker.calls import invocation, results, tiers
from broker.calls.archive import Archive
from broker.calls.catalog import Catalog, Extension
from broker.calls.clearance import Turns
from broker.calls.execution import Execution
from broker.calls.gate import Gate
from broker.calls.invocation import Invocation
from broker.calls.ledger import APPROVAL_SECONDS, Claim
from broker.calls.messages import Answer, Run
from broker.codes import Code, Denial
from broker.credentials import values
from broker.credentials.sources import read_raw
from broker.host.grants import ACCOUNT, Budgets, Grant
from broker.host.supervisor import Supervisor
from broker.host.threads import apart


class Attempt:
    log = b""  # the tool's standard error
    _redeemed: Grant | None = None

    def __init__(
        self, claim: Claim, supervisor: Supervisor, catalog: Catalog, turns: Turns, request_id: str
    ) -> None:
        self._claim, self._call, self._request_id = claim, claim.call, request_id
        self._supervisor, self._catalog, self._turns = supervisor, catalog, turns
        self.notes: dict[str, Any] = {}  # for its audit record

    async def run(self, hidden: Sequence[Path]) -> Answer:
        """Raises a `Denial`, or `Failed` once a sandbox has been tried."""
        call, catalog = self._call, self._catalog
        if not (extension := catalog.extensions.get(call.extension)):
            raise Denial(
                Code.CAPABILITY_NOT_CONFIGURED, f"no extension is called {call.extension!r}", lasting=True
            )
        self.notes |= {"executionTier": catalog.tier_of(extension), "artifact": extension.sha256}
        archive = await asyncio.to_thread(Archive, extension.archive, extension.sha256)
        asked = invocation.plan(call, catalog, extension, archive.manifest)
        reads = await self._check_clearance(extension, asked)
        await self._check_launcher(extension)
        grant = await self._grant(extension, asked)

        await self._turns.raise_to(call.run.turn, reads)  # first, so that no result is ever ahead of its turn
        execution = Execution(
            self._supervisor, catalog, extension, archive, asked, hidden, lambda: self._claim.stopped
        )
        if asked.check:
            outcome = await execution.run(asked.check, grant, Gate(reads_only=True))
            self.log = outcome.stderr
            results.of_check(outcome)
            _spend(grant, outcome.charged)
        await self._claim.dispatch()
        cli = asked.cli
        gate = Gate(cli.requests, cli.varying_headers, self._claim.approved) if cli else None
        outcome = await execution.run(asked.command, grant, gate)
        self.log += outcome.stderr
        _spend(grant, outcome.charged)
        return results.of_cli(outcome) if gate else results.of_tool(outcome)

    async def _check_clearance(self, extension: Extension, asked: Invocation) -> int:
        """Returns the level of what the call may read."""
        scale, run = self._catalog.clearance, self._call.run
        level = await self._turns.raise_to(run.turn, 0)
        scale.check(level, asked.hosts)
        highest = max((max(scale.within(host)) for host in asked.hosts), default=0)
        reads = highest if extension.reads is None else scale.levels.index(extension.reads)
        if max(level, reads):
            self.notes["classification"] = name = scale.levels[max(level, reads)]
            if run.user and not run.grant:
                reason = f"the call is {name} and is made for a user, so its run needs a `grant`"
                raise Denial(Code.EXEC_ACTION_EXECUTION_GRANT_REQUIRED, reason)
        return reads

    async def _check_launcher(self, extension: Extension) -> None:
        if self._catalog.tier_of(extension) == "microvm":
            if not (launcher := self._catalog.launcher):
                raise Denial(
                    Code.ISOLATION_UNAVAILABLE,
                    "its tier is microvm, and there is no `launcher`",
                    lasting=True,
                )
            if launcher.attest:
                self.notes["evidence"] = await apart(tiers.attest, launcher.attest)

    async def _grant(self, extension: Extension, asked: Invocation) -> Grant:
        """The sandbox's own. An execution grant supplies its budgets, and perhaps its account."""
        secrets, budgets = {}, Budgets()
        if self._call.run.grant:
            given = self._redeemed = await self._supervisor.issuer.redeem(self._call.run.grant)
            if given.artifact != extension.sha256:
                reason = (
                    f"the grant is for {given.artifact or 'no artifact'}, and the call for {extension.sha256}"
                )
                raise Denial(Code.INVOCATION_BINDING_MISMATCH, reason)
            secrets, budgets = given.secrets, given.budgets
        if asked.credential is None:
            secrets = {}
        elif not secrets:
            secrets = await self._account(extension, asked.credential.get("optional", False))
        return Grant(asked.policy, secrets, budgets, self._request_id, 0)

    async def _account(self, extension: Extension, optional: bool) -> dict[str, str]:
        try:
            if not extension.source:
                raise values.Missing("it has no `credential.from`, and the call no grant with a secret")
            raw = await apart(
                read_raw, replace(extension.source, variables={"EGRESS_CALL_USER": self._call.run.user or ""})
            )
            return {ACCOUNT: values.as_text("the account's secret", raw)}
        except ValueError as error:
            if (missing := isinstance(error, values.Missing)) and optional:
                return {}
            reason = f"{self._call.extension} has no account to act as: {error}"
            raise Denial(Code.CAPABILITY_NOT_CONFIGURED, reason, lasting=missing) from None

    async def run_for_approval(self) -> Run:
        """The execution grant is spent, and its secret may not enter the ledger, so it is issued again."""
        if not self._redeemed:
            return self._call.run
        again = replace(self._redeemed, expires_at=time.time() + APPROVAL_SECONDS)
        return replace(self._call.run, grant=await self._supervisor.issuer.keep(again))


def _spend(grant: Grant, requests: int) -> None:
    """One budget covers the check, the tool, and its second start."""
    if grant.budgets.requests is not None:
        grant.budgets.requests = max(0, grant.budgets.requests - requests)
