"""The audit log: one sealed JSON line per request."""

import contextlib
import logging
import os
import select
import stat
import time
from pathlib import Path
from typing import Any

import msgspec

from broker.observe import seals

NO_AUDIT = "the audit log cannot be written"
MAX_BACKLOG = 16 * 2**20
_STALL_SECONDS = 2
_MAX_LAG = 2**20  # behind a slow reader, for a log that does not wait
_TAIL = 256 * 1024  # of an existing log, where its last record is looked for

log = logging.getLogger(__name__)


class AuditLog:
    """Writes each record before its response is finished.

    A record that cannot be written is kept and tried again. Until then `flush` is false, and the
    chain denies every request.
    """

    def __init__(self, file: Path | int | None, *, waits: bool = True) -> None:
        """A descriptor leads to a supervisor, which does the sealing. `waits` is for a pipe that is full."""
        self._waits, self._moved_at = waits, time.monotonic()
        self._file = file
        self._descriptor = self._open()
        self._encode = msgspec.json.Encoder().encode
        self._hash_of = None if isinstance(file, int) else seals.hasher()
        self._backlog = bytearray()  # it starts with a whole line
        self._written = 0  # of that line
        self._last = self._before_last = (0, seals.START)
        self._last_size = 0
        self._failing = False
        self.dropped = 0
        os.write(self._descriptor, b"")  # fails at start if this can never be written
        if isinstance(file, Path) and self._is_file:
            self._resume(file)

    def _open(self) -> int:
        if isinstance(self._file, Path):
            descriptor = os.open(self._file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        else:
            descriptor = self._file or 1
        self._is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
        return descriptor

    def _resume(self, file: Path) -> None:
        """Carries on the chain of the broker that wrote there last."""
        with contextlib.suppress(OSError), file.open("rb") as stream:
            stream.seek(max(0, stream.seek(0, os.SEEK_END) - _TAIL))
            tail = stream.read(_TAIL)
            if match := next(filter(None, map(seals.SEAL.search, reversed(tail.split(b"\n")))), None):
                self._last = (int(match[1]), match[4])
            if tail[-1:] not in b"\n":  # it stopped in the middle of a line
                self._backlog += b"\n"

    @property
    def head(self) -> str:
        """The last record's hash."""
        return self._last[1].decode()

    @property
    def count(self) -> int:
        """Of the records in its chain, written or not."""
        return self._last[0]

    @property
    def unwritten(self) -> int:
        return self._backlog.count(b"\n")

    def reopen(self) -> None:
        """Follows the name to a new file, after rotation. The chain goes on there."""
        if not isinstance(self._file, Path):
            return
        try:
            old, self._descriptor = self._descriptor, self._open()
        except OSError as error:
            log.error("cannot reopen the audit log, so the old file stays in use: %s", error)
        else:
            if not os.path.sameopenfile(old, self._descriptor):
                self._written = 0
            os.close(old)

    def write(self, record: dict[str, Any]) -> bool:
        self.append(self._encode(record))
        return self.flush()

    def append(self, record: bytes) -> None:
        if len(self._backlog) > MAX_BACKLOG:
            self.dropped, self._last_size = self.dropped + 1, 0  # only denials get this far
            return
        self._before_last, (seq, previous) = self._last, self._last
        if self._hash_of:
            line, digest = seals.seal(record, seq + 1, previous, self._hash_of)
            self._last = (seq + 1, digest)
        else:
            line = record + b"\n"
        if not (self._waits or self._backlog):
            self._moved_at = time.monotonic()
        self._backlog += line
        self._last_size = len(line)

    def retract(self) -> bool:
        """Takes back the last record, unless part of it has been written."""
        if whole := 0 < self._last_size <= len(self._backlog) - self._written:
            del self._backlog[-self._last_size :]
            self._last, self._last_size = self._before_last, 0
        return whole

    def flush(self) -> bool:
        try:
            while self._backlog:
                self._written += self._write()
                done = self._backlog.rfind(b"\n", 0, self._written) + 1
                del self._backlog[:done]
                self._written -= done
        except OSError as error:
            if isinstance(error, TimeoutError) and self._may_catch_up():
                return not self._failing
            if not self._failing:
                log.error("cannot write the audit log, so requests are denied: %s", error)
            self._failing = True
            return False
        self._failing = False
        return True

    def _write(self) -> int:
        if self._is_file:
            return os.write(
                self._descriptor, self._backlog[self._written :] if self._written else self._backlog
            )
        # A pipe that nobody reads must deny requests, not hang them.
        poll = select.poll()
        poll.register(self._descriptor, select.POLLOUT)
        if not poll.poll(_STALL_SECONDS * 1000 if self._waits and not self._failing else 0):
            raise TimeoutError("nothing is reading it")
        self._moved_at = time.monotonic()
        return os.write(self._descriptor, self._backlog[self._written : self._written + select.PIPE_BUF])

    def _may_catch_up(self) -> bool:
        moving = time.monotonic() - self._moved_at < _STALL_SECONDS
        return not self._waits and moving and len(self._backlog) < _MAX_LAG
