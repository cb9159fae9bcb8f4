"""One sandbox, as the supervisor knows it. Its usage is added up from records, so it survives a crash."""

import asyncio
import contextlib
import socket
import uuid
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from broker.codes import Code, Denial
from broker.host.messages import Receipt, SandboxState, State, timestamp
from broker.host.workers import ANSWER_SECONDS, Worker
from broker.observe.records import Record
from broker.proxy.listeners import Address

_STOP_SECONDS = 2
_EXIT_SECONDS = 5


class Sandbox:
    state: State = "waiting"
    crashed = complete = False
    execution_id: str | None = None
    on_record: Callable[[Record], None] | None = None

    def __init__(self, worker: Worker, address: Address, environment: dict[str, str]) -> None:
        self.id = str(uuid.uuid4())
        self.worker, self.address, self.environment = worker, address, environment
        self.changing = asyncio.Lock()
        self.doubtful_grants: set[str] = set()  # the store never confirmed their redemption for it
        self._tasks: list[asyncio.Task[None]] = []
        self._created = timestamp()
        self._requests = self._request_bytes = self._response_bytes = 0
        self._denials: Counter[str] = Counter()

    def while_it_lives(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """A task that ends with its worker."""
        self._tasks.append(task := asyncio.create_task(work))
        if self.worker.gone.is_set():
            task.cancel()
        return task

    def exited(self) -> None:
        """Its worker is never restarted: a new one would have a full budget."""
        for task in self._tasks:
            task.cancel()
        if self.state not in ("destroying", "cancelled"):
            self.state, self.crashed = "crashed", True

    async def adopt(self, sockets: Sequence[socket.socket]) -> None:
        """Hands its worker the sockets that a launcher made, and closes them here."""
        with contextlib.ExitStack() as stack:
            for position, each in enumerate(list(map(stack.enter_context, sockets))):
                await self._ask("adopt", position, descriptor=each.fileno())

    async def report(self) -> Any:
        """What its addon has to say."""
        return await self._ask("report")

    async def _ask(self, *question: Any, descriptor: int | None = None) -> Any:
        try:
            return await self.worker.ask(ANSWER_SECONDS, *question, descriptor=descriptor)
        except OSError:
            raise Denial(Code.EGRESS_UNAVAILABLE, "the worker ended or did not answer") from None

    async def cancel(self) -> None:
        if self.state in ("waiting", "ready", "cancelled"):
            self.state = "cancelled"
            with contextlib.suppress(OSError):  # it has been killed instead
                await self.worker.ask(_STOP_SECONDS, "cancel")

    async def end_worker(self, grace: float) -> None:
        self.state, worker = "destroying", self.worker
        with contextlib.suppress(OSError):  # asked first, so that it records the requests in flight
            self.complete = await worker.ask(grace + _STOP_SECONDS, "stop", grace)
        worker.kill()
        try:
            async with asyncio.timeout(_EXIT_SECONDS):
                await worker.gone.wait()  # the kernel has closed its sockets by then
        except TimeoutError:
            raise Denial(Code.CLEANUP_FAILED, f"process {worker.pid} was killed, and has not ended") from None

    def count(self, record: Record) -> None:
        if self.on_record:
            self.on_record(record)
        self._requests += 1
        self._request_bytes += record.request_bytes
        self._response_bytes += record.response_bytes
        if record.code:
            self._denials[record.code] += 1

    def _usage(self) -> dict[str, Any]:
        self.worker.collect()
        return {
            "id": self.id,
            "pid": self.worker.pid,
            "execution_id": self.execution_id,
            "created_at": self._created,
            "requests": self._requests,
            "request_bytes": self._request_bytes,
            "response_bytes": self._response_bytes,
            "denials": dict(self._denials),
        }

    def describe[T: SandboxState](self, kind: type[T], **more: Any) -> T:
        return kind(**self._usage(), state=self.state, listen=str(self.address), env=self.environment, **more)

    def receipt(self, audit_head: str) -> Receipt:
        return Receipt(
            **self._usage(),
            state="destroyed",
            crashed=self.crashed,
            destroyed_at=timestamp(),
            complete=self.complete,
            audit_head=audit_head,
        )
