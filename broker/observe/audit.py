"""The audit log: one JSON line per request."""

import logging
import os
import select
import stat
from pathlib import Path
from typing import Any

import msgspec

MAX_BACKLOG = 16 * 2**20
_STALL_SECONDS = 2

log = logging.getLogger(__name__)


class AuditLog:
    """Writes each record before its response is finished.

    A record that cannot be written is kept and tried again. Until then `flush` is false, and the
    chain denies every request.
    """

    def __init__(self, file: Path | None) -> None:
        self._file = file
        self._descriptor = self._open()
        self._encode = msgspec.json.Encoder().encode
        self._backlog = bytearray()
        self._failing = False
        self.dropped = 0
        os.write(self._descriptor, b"")  # fails at start if this can never be written

    def _open(self) -> int:
        descriptor = os.open(self._file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600) if self._file else 1
        self._is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
        return descriptor

    def reopen(self) -> None:
        """Follows the name to a new file, after rotation."""
        if self._file is None:
            return
        try:
            old, self._descriptor = self._descriptor, self._open()
        except OSError as error:
            log.error("cannot reopen the audit log, so the old file stays in use: %s", error)
        else:
            os.close(old)

    def write(self, record: dict[str, Any]) -> bool:
        if len(self._backlog) > MAX_BACKLOG:
            self.dropped += 1  # only denials get this far
        else:
            self._backlog += self._encode(record) + b"\n"
        return self.flush()

    def retract(self, record: dict[str, Any]) -> bool:
        """Takes back the last record, unless part of it has been written."""
        line = self._encode(record) + b"\n"
        if whole := self._backlog.endswith(line):
            del self._backlog[-len(line) :]
        return whole

    def flush(self) -> bool:
        try:
            while self._backlog:
                del self._backlog[: self._write()]
        except OSError as error:
            if not self._failing:
                log.error("cannot write the audit log, so requests are denied: %s", error)
            self._failing = True
            return False
        self._failing = False
        return True

    def _write(self) -> int:
        if self._is_file:
            return os.write(self._descriptor, self._backlog)
        # A pipe that nobody reads must deny requests, not hang them.
        poll = select.poll()
        poll.register(self._descriptor, select.POLLOUT)
        if not poll.poll(0 if self._failing else _STALL_SECONDS * 1000):
            raise TimeoutError("nothing is reading it")
        return os.write(self._descriptor, self._backlog[: select.PIPE_BUF])
