"""One call, or one batch, with a supervisor of its own that ends with it."""

import asyncio
import signal
from collections.abc import Callable
from pathlib import Path

from broker.calls.dispatcher import Dispatcher
from broker.calls.messages import Answer, Batch, Call, Decision, Pending, Summary
from broker.calls.service import dispatching, table_at
from broker.host.service import Settings, supervise
from broker.host.supervisor import Supervisor
from broker.host.threads import apart

type Ask = Callable[[Pending], bool | None]  # None if nobody can be asked


def call_once(
    request: Call | Batch, tools: Path, ledger: Path, base_policy: Path | None, audit: Path, ask: Ask
) -> Answer | Summary:
    """Raises a `Denial` if it cannot start."""
    settings = Settings(base_policy=base_policy, audit=audit, spares=1, grace=0)
    table = table_at(ledger)  # first, since the audit log may be in its folder

    async def work(supervisor: Supervisor) -> Answer | Summary:
        async with dispatching(tools, table, settings, supervisor) as dispatcher:
            interrupted, terminal = asyncio.Event(), asyncio.Lock()

            def interrupt() -> None:
                interrupted.set()
                dispatcher.interrupt("the command was interrupted")

            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                asyncio.get_running_loop().add_signal_handler(number, interrupt)

            async def make(call: Call) -> Answer:
                if not (answer := await dispatcher.call(call)).pending:
                    return answer
                async with terminal:
                    return await _with_approval(dispatcher, answer, ask, interrupted)

            if isinstance(request, Batch):
                return await dispatcher.batch(request, lambda: not interrupted.is_set(), make)
            return await make(request)

    return supervise(settings, work)


async def _with_approval(
    dispatcher: Dispatcher, answer: Answer, ask: Ask, interrupted: asyncio.Event
) -> Answer:
    while answer.pending and (call_id := answer.metadata.call_id):
        asking = asyncio.create_task(apart(ask, answer.pending))
        waiting = asyncio.create_task(interrupted.wait())
        await asyncio.wait([asking, waiting], return_when=asyncio.FIRST_COMPLETED)
        waiting.cancel()
        if not asking.done():
            return await dispatcher.cancel_call(call_id)
        if (approve := asking.result()) is None:
            break
        answer = await dispatcher.decide(call_id, Decision(approve, answer.pending.request))
    return answer
