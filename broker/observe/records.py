"""Reads audit logs back."""

import gzip
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, Literal, cast

import msgspec

from broker.observe.text import counted
from broker.policy.hosts import DEFAULT_PORTS, join_authority

_MAX_LINE = 2**20  # a record is a few kilobytes at most


class Record(msgspec.Struct, rename="camel", gc=False):
    """The members that summaries and drafts use."""

    request_id: str
    decision: Literal["allow", "deny"]
    method: str
    host: str
    path: str
    scheme: str | None = None
    port: int | None = None
    time: str = ""
    status: int = 0
    request_bytes: int = 0
    response_bytes: int = 0
    duration_ms: float = 0
    credentials: tuple[str, ...] = ()
    overrides: tuple[str, ...] = ()
    code: str | None = None
    plane_reason: str = ""
    sent: bool = False
    effect: str = "read"  # as a CLI's manifest has it
    would_deny: str | None = None
    redirect_target: str | None = None

    @classmethod
    def of(cls, members: dict[str, Any]) -> "Record":
        return msgspec.convert(members, cls)

    @property
    def may_have_had_effect(self) -> bool:
        safe = self.method in ("GET", "HEAD", "OPTIONS") and self.effect == "read"
        return (self.sent or not self.code) and not safe

    @property
    def destination(self) -> str:
        if self.scheme is None:  # the request was too malformed to have one
            return self.host or "(unknown)"
        port = None if self.port == DEFAULT_PORTS.get(self.scheme) else self.port
        return ("" if self.scheme == "https" else f"{self.scheme}://") + join_authority(self.host, port)


class LogError(Exception):
    pass


class LogReader:
    """Passes over lines that are not records, since a container's output mixes them with the broker's log."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._files = files
        self._decode = msgspec.json.Decoder(Record).decode
        self.skipped = 0
        self.line = b""  # the last one read, which is that of the record last given
        self.on_skipped: Callable[[], None] = lambda: None
        self._at = (Path(), 0)

    def place(self) -> str:
        return f"{self._at[0]}:{self._at[1]}"

    def skipped_note(self) -> str:
        return f"Passed over {counted(self.skipped, 'line')} that held no record."

    def __iter__(self) -> Iterator[Record]:
        for file in self._files:
            try:
                with _open(file) as stream:
                    yield from self._records(file, stream)
            except (OSError, EOFError, zlib.error) as error:
                raise LogError(f"cannot read {file}: {getattr(error, 'strerror', None) or error}") from None

    def _records(self, file: Path, stream: IO[bytes]) -> Iterator[Record]:
        found, skipped = False, self.skipped
        for number, line in enumerate(iter(partial(stream.readline, _MAX_LINE), b""), 1):
            if not line.strip():
                continue
            self._at = (file, number)
            self.line = line[max(0, line.find(b"{")) :]  # after any byte order mark or log prefix
            try:
                record = self._decode(self.line)
            except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
                self.skipped += 1
                self.on_skipped()
            else:
                found = True
                yield record
        if not found and self.skipped > skipped:
            raise LogError(
                f"{file} holds no audit record; a log is UTF-8 text, with one JSON object per line"
            )


def _open(file: Path) -> IO[bytes]:
    if str(file) == "-":
        return sys.stdin.buffer
    return cast(IO[bytes], gzip.open(file)) if file.suffix == ".gz" else file.open("rb")
