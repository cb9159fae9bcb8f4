"""One sandbox, as the supervisor knows it. Its usage is added up from records, so it survives a crash."""

import asyncio
import uuid
from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from broker.host.messages import SandboxState, State
from broker.host.workers import Worker
from broker.observe.records import Record
from broker.proxy.listeners import Address


def timestamp(epoch: float | None = None) -> str:
    moment = datetime.now(UTC) if epoch is None else datetime.fromtimestamp(epoch, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


class Sandbox:
    state: State = "waiting"
    crashed = complete = False
    execution_id: str | None = None
    on_record: Callable[[Record], None] | None = None

    def __init__(self, worker: Worker, address: Address, environment: dict[str, str]) -> None:
        self.id = str(uuid.uuid4())
        self.worker, self.address, self.environment = worker, address, environment
        self.changing = asyncio.Lock()
        self.tasks: list[asyncio.Task[None]] = []  # they serve its worker, and end with it
        self.grants: set[str] = set()  # those whose redemption for it the store never confirmed
        self._created = timestamp()
        self._requests = self._request_bytes = self._response_bytes = 0
        self._denials: Counter[str] = Counter()

    def count(self, record: Record) -> None:
        if self.on_record:
            self.on_record(record)
        self._requests += 1
        self._request_bytes += record.request_bytes
        self._response_bytes += record.response_bytes
        if record.code:
            self._denials[record.code] += 1

    def usage(self) -> dict[str, Any]:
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
        return kind(**self.usage(), state=self.state, listen=str(self.address), env=self.environment, **more)
