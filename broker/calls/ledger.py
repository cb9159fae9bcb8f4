"""What became of each call, by its id.

Invariants:
- An entry says `dispatched`, durably, before its tool starts.
- An entry that is `done` never changes.
- Whoever works on an entry changes it every second, so one that rests has lost its process.
"""

import asyncio
import contextlib
import time
import uuid
from typing import Literal

import msgspec
from msgspec.structs import replace

from broker.calls.messages import Answer, Call, Decision, Run
from broker.calls.tables import Row, Table
from broker.codes import Code, Denial

BEAT_SECONDS, DEAD_SECONDS = 1, 6
APPROVAL_SECONDS = 3600
_POLL_SECONDS = 0.05
_ANY_CALL = ""  # the digest of an id that was cancelled before its call came
_NO_RESULT = Denial(Code.EXEC_ACTION_EFFECT_UNKNOWN, "the call was dispatched, and no result was recorded")


class Entry(msgspec.Struct):
    """As it is stored, in JSON. Later versions must be able to read it."""

    digest: str
    state: Literal["claimed", "dispatched", "held", "done"]
    owner: str = ""
    answer: Answer | None = None
    call: Call | None = None  # to run again, from when it is held until it is done
    at: float = 0  # when it last changed, in seconds since the epoch
    approved: str = ""


class Claim:
    """The right to work on one call. One with no id is stored only if it comes to be held."""

    def __init__(self, ledger: "Ledger", call: Call, entry: Entry, row: Row | None) -> None:
        self._ledger, self.call, self.entry, self._row = ledger, call, entry, row
        self.approved, self.dispatched = entry.approved, False
        self.stopped: Denial | None = None
        self._writing = asyncio.Lock()
        self._beating = asyncio.create_task(self._beat()) if row else None

    async def _write(self, entry: Entry) -> bool:
        ledger, call_id = self._ledger, self.call.id
        assert call_id
        row = await ledger.swap(call_id, self._row, entry)
        if not row and (found := await ledger.read(call_id)) and found[0].owner == entry.owner:
            row = await ledger.swap(call_id, found[1], entry)  # a write that seemed to fail had not
        if row:
            self._row, self.entry = row, entry
        else:
            self.stopped = self.stopped or Denial(Code.CANCELLED, "its outcome has been settled elsewhere")
        return row is not None

    async def _beat(self) -> None:
        while not self.stopped:
            await asyncio.sleep(BEAT_SECONDS)
            with contextlib.suppress(Denial):
                async with self._writing:
                    await self._write(replace(self.entry, at=time.time()))

    async def dispatch(self) -> None:
        async with self._writing:
            if self._row and not self.stopped:
                await self._write(replace(self.entry, state="dispatched"))
        if self.stopped:
            raise self.stopped
        self.dispatched = True

    async def settle(self, answer: Answer, again: Run | None = None) -> Answer:
        """Returns the answer that stands. `again` is the run for a second start, if the call is held."""
        async with self._writing:
            if self._beating:
                self._beating.cancel()
        if not (self._row or answer.pending):
            return answer
        call_id = self.call.id or str(uuid.uuid4())
        self.call, stored = replace(self.call, id=call_id), _stored(call_id, answer)
        entry = Entry(self.entry.digest, "done", self.entry.owner, stored)
        if answer.pending and again:
            entry = replace(entry, state="held", call=replace(self.call, run=again), at=time.time())
        for _ in range(2):
            with contextlib.suppress(Denial):
                return stored if await self._write(entry) else await self._ledger.answer_to(call_id)
        return Answer.refusal(_NO_RESULT, dispatched=True) if self.dispatched else answer


def _stored(call_id: str, answer: Answer) -> Answer:
    return replace(answer, metadata=replace(answer.metadata, stored=True, call_id=call_id))


class Ledger:
    interrupted: Denial | None = None  # once set, nobody waits for another's work

    def __init__(self, table: Table) -> None:
        self._table = table

    async def read(self, call_id: str) -> tuple[Entry, Row] | None:
        row = await self._table.get(f"call:{call_id}")
        return row and (msgspec.json.decode(row.value, type=Entry), row)

    async def swap(self, call_id: str, old: Row | None, entry: Entry) -> Row | None:
        return await self._table.swap(f"call:{call_id}", old, msgspec.json.encode(entry))

    async def _end(
        self, call_id: str, entry: Entry, row: Row | None, why: Denial, dispatched: bool = False
    ) -> None:
        answer = _stored(call_id, Answer.refusal(why, dispatched=dispatched, repeatable=False))
        answer.metadata.request_id = str(uuid.uuid4())
        await self.swap(call_id, row, Entry(entry.digest, "done", answer=answer))

    async def _at_rest(self, call_id: str, digest: str | None = None) -> tuple[Entry, Row] | None:
        """Waits while somebody works on it. It is then done, held, or claimed by nobody."""
        last, since = None, time.monotonic()
        while found := await self.read(call_id):
            entry, row = found
            if digest and entry.digest not in (digest, _ANY_CALL):
                reason = "this id was used for a call with another tool, input, user or turn"
                raise Denial(Code.ALREADY_INVOKED, reason)
            if row != last:
                last, since = row, time.monotonic()
            dead = time.monotonic() - since > DEAD_SECONDS
            if entry.state == "held" and time.time() - entry.at > APPROVAL_SECONDS:
                late = Denial(Code.EXEC_ACTION_CONFIRMATION_DECLINED, "nobody approved it within an hour")
                await self._end(call_id, entry, row, late, dispatched=True)
            elif entry.state == "dispatched" and dead:
                await self._end(call_id, entry, row, _NO_RESULT, dispatched=True)
            elif entry.state in ("done", "held") or dead:
                break
            elif self.interrupted:
                raise Denial(self.interrupted.code, self.interrupted.reason)
            else:
                await asyncio.sleep(_POLL_SECONDS)
        return found

    async def _existing(self, call_id: str) -> tuple[Entry, Row]:
        if not (found := await self._at_rest(call_id)):
            raise Denial(Code.NOT_SUPPORTED, "no call has that id")
        return found

    async def answer_to(self, call_id: str) -> Answer:
        if not (answer := (await self._existing(call_id))[0].answer):
            reason = "its process ended before dispatch; send the call again"
            raise Denial(Code.EXEC_ACTION_NOT_DISPATCHED, reason)
        return answer

    async def claim(self, call: Call) -> Claim | Answer:
        entry = Entry(call.digest(), "claimed", str(uuid.uuid4()))
        if not (call_id := call.id):
            return Claim(self, call, entry, None)
        while True:
            earlier, row = await self._at_rest(call_id, entry.digest) or (None, None)
            if earlier and earlier.answer:
                return earlier.answer
            if earlier:  # it was never dispatched, so it can be taken over, with any approval
                entry, call = replace(earlier, owner=entry.owner), earlier.call or call
            if row := await self.swap(call_id, row, entry):
                return Claim(self, call, entry, row)

    async def decide(self, call_id: str, decision: Decision) -> Claim | Answer:
        """A decision on anything but the request that is held just now changes nothing."""
        while True:
            entry, row = await self._existing(call_id)
            pending = entry.answer and entry.answer.pending
            if not (pending and entry.call and pending.request == decision.request):
                return await self.answer_to(call_id)
            if not decision.approve:
                declined = Denial(Code.EXEC_ACTION_CONFIRMATION_DECLINED, "a person declined the request")
                await self._end(call_id, entry, row, declined, dispatched=True)
                continue
            again = Entry(
                entry.digest, "claimed", str(uuid.uuid4()), call=entry.call, approved=decision.request
            )
            if taken := await self.swap(call_id, row, again):
                return Claim(self, entry.call, again, taken)

    async def cancel(self, call_id: str) -> Answer:
        """Whoever works on it, on any host, finds out at the next beat. Its call may also be yet to come."""
        while True:
            entry, row = await self.read(call_id) or (Entry(_ANY_CALL, "claimed"), None)
            if entry.state == "done":
                return await self.answer_to(call_id)
            why = Denial(Code.CANCELLED, "the call was cancelled")
            await self._end(call_id, entry, row, why, dispatched=entry.state != "claimed")
