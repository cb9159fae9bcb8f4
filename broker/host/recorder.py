"""The one audit log and the one set of metrics, both fed by every worker's records."""

import asyncio
from typing import Any

import msgspec

from broker.host.board import Board
from broker.host.sandbox import Sandbox
from broker.observe.audit import AuditLog
from broker.observe.metrics import Metrics
from broker.observe.records import Record

_RETRY_SECONDS = 0.005
_SLOW_RETRY_SECONDS = 0.05
_CATCH_UP_SECONDS = 3


class Recorder:
    def __init__(self, audit: AuditLog, board: Board) -> None:
        self.audit, self._board = audit, board
        self.metrics = Metrics()
        self.metrics.gauge(
            "audit_records_lost", "Denials that could not be logged.", [], lambda: {(): audit.dropped}
        )
        self._decode = msgspec.json.Decoder(Record).decode
        self._retry: asyncio.TimerHandle | None = None

    def enter(self, sandbox: Sandbox, lines: list[bytes]) -> None:
        ending = b',"sandboxId":"%s"}' % sandbox.id.encode()
        for line in lines:
            record = self._decode(line)
            sandbox.count(record)
            # With no rule: each grant names its own, so there would be no end of labels.
            self.metrics.request(
                record.code or "", "", record.duration_ms / 1000, record.request_bytes, record.response_bytes
            )
            self.audit.append(line[:-1] + ending)
        self.flush()

    def add(self, record: dict[str, Any]) -> None:
        """One that is not a worker's."""
        self.audit.append(msgspec.json.encode(record))
        self.flush()

    def flush(self) -> bool:
        """False while requests must be denied."""
        healthy = self.audit.flush()
        self._board.set_audit_fails(not healthy)
        if not self._retry and self.audit.unwritten:
            wait = _RETRY_SECONDS if healthy else _SLOW_RETRY_SECONDS
            self._retry = asyncio.get_running_loop().call_later(wait, self._try_again)
        return healthy

    def _try_again(self) -> None:
        self._retry = None
        self.flush()

    async def written_head(self) -> str | None:
        """The hash of the latest record, once that is in the log. None if it does not get there soon."""
        head, count = self.audit.head, self.audit.count
        for _ in range(int(_CATCH_UP_SECONDS / _SLOW_RETRY_SECONDS)):
            if self.audit.count - self.audit.unwritten >= count:
                return head
            await asyncio.sleep(_SLOW_RETRY_SECONDS)
        return None
