"""Calls from start to audit record. Its public methods are the actions of the control API."""

import asyncio
import fnmatch
import logging
import re
import time
import uuid
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from broker.calls.attempt import Attempt
from broker.calls.catalog import Catalog
from broker.calls.clearance import Turns
from broker.calls.ledger import Claim, Ledger
from broker.calls.messages import (
    MAX_DEPTH,
    MAX_ID,
    Answer,
    Batch,
    Call,
    Classification,
    Decision,
    Summary,
    is_too_deep,
)
from broker.calls.record import call_record
from broker.calls.results import Failed
from broker.calls.tables import Table
from broker.codes import Code, Denial
from broker.host.messages import LINE
from broker.host.supervisor import Supervisor

MAX_INPUT = 512 * 1024
_BATCH_AT_ONCE = 8

log = logging.getLogger(__name__)


def _admit(call: Call) -> None:
    """Before the ledger is asked, so that a run cannot fetch the answer of a tool that it may not use."""
    if not any(fnmatch.fnmatchcase(call.target, pattern) for pattern in call.run.tools):
        raise Denial(Code.FORBIDDEN, f"the run's tools do not include {call.target}")
    if is_too_deep(call.input) or len(msgspec.json.encode(call.input)) > MAX_INPUT:
        raise Denial(Code.PROTOCOL_INVALID, f"an input may have {MAX_INPUT} bytes, nested {MAX_DEPTH} deep")


class Dispatcher:
    catalog_failure: Denial | None = None  # since the last reload

    def __init__(
        self, supervisor: Supervisor, catalog: Catalog, table: Table, hidden: Sequence[Path]
    ) -> None:
        self._supervisor, self.catalog, self._table, self._hidden = supervisor, catalog, table, hidden
        self._ledger = Ledger(table)
        self._running: dict[asyncio.Task[Answer], Claim] = {}
        self._closing: Denial | None = None

    async def call(self, call: Call) -> Answer:
        async def claim() -> Claim | Answer:
            _admit(call)
            return await self._ledger.claim(call)

        return await self._answer(call, call.id, claim)

    async def decide(self, call_id: str, decision: Decision) -> Answer:
        return await self._answer(None, call_id, lambda: self._ledger.decide(call_id, decision))

    async def read_call(self, call_id: str) -> Answer:
        return await self._ledger.answer_to(call_id)

    async def cancel_call(self, call_id: str) -> Answer:
        if len(call_id) > MAX_ID or not re.search(LINE, call_id):  # an unknown id is stored
            raise Denial(Code.PROTOCOL_INVALID, f"a call's id is one line of up to {MAX_ID} characters")
        answer = await self._ledger.cancel(call_id)
        if tasks := [task for task, claim in self._running.items() if claim.call.id == call_id]:
            self._stop("the call was cancelled", tasks)
            await asyncio.wait(tasks)
        return answer

    async def batch(
        self,
        batch: Batch,
        is_wanted: Callable[[], bool],
        make: Callable[[Call], Awaitable[Answer]] | None = None,
    ) -> Summary:
        """Calls of one turn go in their order, since each may change what the next is cleared for."""
        answers, lanes, room = {}, defaultdict(list), asyncio.Semaphore(_BATCH_AT_ONCE)
        for node, call in batch.calls.items():
            lanes[call.run.turn or (node,)].append(node)

        async def work(nodes: list[str]) -> None:
            held = False
            for node in nodes:
                async with room:
                    if held or not is_wanted():
                        reason = "an earlier call of its turn is held" if held else "the caller went away"
                        answers[node] = Answer.refusal(Denial(Code.CANCELLED, reason))
                    else:
                        answers[node] = await (make or self.call)(batch.calls[node])
                        held = bool(answers[node].pending)

        await asyncio.gather(*map(work, lanes.values()))
        results = {node: answers[node] for node in batch.calls}
        errors = [f"{node}: {answer.error}" for node, answer in results.items() if answer.error]
        return Summary(len(errors), errors, results, [node for node in results if results[node].pending])

    async def classify(self, turn: str, classification: Classification) -> Classification:
        scale = self.catalog.clearance
        if classification.level not in scale.levels:
            raise Denial(Code.REQUEST_INVALID, f"the levels are {', '.join(scale.levels)}")
        level = await Turns(self._table, scale).raise_to(turn, scale.levels.index(classification.level))
        return Classification(scale.levels[level])

    async def _answer(
        self, call: Call | None, call_id: str | None, claim: Callable[[], Awaitable[Claim | Answer]]
    ) -> Answer:
        began, request_id = time.time(), str(uuid.uuid4())
        try:
            if refusal := self._closing or self.catalog_failure or self._supervisor.not_ready():
                raise Denial(refusal.code, refusal.reason)
            claimed = await claim()
        except Denial as denial:
            answer = Answer.refusal(denial)
            answer.metadata.request_id, answer.metadata.call_id = request_id, call_id
            return self._record(call, answer, request_id, began, denial.reason)
        if isinstance(claimed, Answer):
            reason = claimed.metadata.reason or "the ledger has this answer"
            return self._record(call, claimed, request_id, began, reason, notes={"fromLedger": True})
        claimed.stopped = self._closing  # which may have come while it was being claimed
        task = asyncio.create_task(self._work(claimed, request_id, began))
        self._running[task] = claimed
        task.add_done_callback(self._running.pop)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            if not call_id:  # so nobody can come back for its answer
                self._stop("the caller went away", [task])
            raise

    async def _work(self, claim: Claim, request_id: str, began: float) -> Answer:
        turns, reason, again = Turns(self._table, self.catalog.clearance), "", None
        attempt = Attempt(claim, self._supervisor, self.catalog, turns, request_id)
        try:
            answer = await attempt.run(self._hidden)
            again = await attempt.run_for_approval() if answer.pending else None
        except Failed as failed:
            answer, reason = failed.answer, failed.denial.reason
        except Denial as denial:
            answer, reason = Answer.refusal(denial), denial.reason
        except Exception as error:
            log.error("call %s failed", request_id, exc_info=error)
            code = Code.EXEC_ACTION_EFFECT_UNKNOWN if claim.dispatched else Code.EXECUTION_FAILED
            reason = f"unexpected {type(error).__name__}"
            answer = Answer.refusal(Denial(code, reason), dispatched=claim.dispatched)
        answer.metadata.request_id = request_id
        answer = await claim.settle(answer, again)
        notes = attempt.notes | ({"approved": claim.approved} if claim.approved else {})
        return self._record(claim.call, answer, request_id, began, reason, attempt.log, notes)

    def _record(
        self,
        call: Call | None,
        answer: Answer,
        request_id: str,
        began: float,
        reason: str,
        tool_log: bytes = b"",
        notes: dict[str, Any] | None = None,
    ) -> Answer:
        record = call_record(call, answer, request_id, began, reason, tool_log)
        self._supervisor.recorder.add(record | (notes or {}))
        return answer

    def _stop(self, why: str, tasks: Sequence[asyncio.Task[Answer]]) -> None:
        for claim in filter(None, map(self._running.get, tasks)):
            claim.stopped = claim.stopped or Denial(Code.CANCELLED, why)

    def interrupt(self, why: str) -> None:
        """Cancels every call, and any that follows."""
        self._closing = self._ledger.interrupted = Denial(Code.CANCELLED, why)
        self._stop(why, list(self._running))

    async def shut_down(self, grace: float) -> None:
        self._closing = Denial(Code.ISOLATION_UNAVAILABLE, "the host is shutting down")
        if self._running:
            await asyncio.wait(list(self._running), timeout=grace)
        self._stop("the host shut down", list(self._running))
        if self._running:
            await asyncio.wait(list(self._running))
