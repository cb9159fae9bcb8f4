"""Holds bodies while they are judged: in memory when small, in an unnamed temporary file when not."""

import os
import tempfile
from collections import deque
from collections.abc import Iterator
from typing import IO

from broker.codes import Code, Denial

PIECE = 512 * 1024
_MEMORY_EACH = 2 * 2**20
_MEMORY_FLOOR = 64 * 1024  # what a spool may keep in memory even when the total is used up
_MEMORY_TOTAL = 32 * 2**20
_MESSAGES_TOTAL = 128 * 2**20


class Room:
    """The space that all spools share."""

    def __init__(self) -> None:
        self.memory = 0
        self.disk = 0
        self.messages = 0  # unfinished gRPC and WebSocket messages, which are kept in memory


class Reservation:
    """One stream's share of the memory for unfinished messages."""

    __slots__ = ("_room", "_size")

    def __init__(self, room: Room) -> None:
        self._room = room
        self._size = 0

    def resize(self, size: int, largest_message: int = 0) -> None:
        growth, self._size = size - self._size, size
        self._room.messages += growth
        if growth > 0 and self._room.messages > max(_MESSAGES_TOTAL, 2 * largest_message):
            raise Denial(Code.EGRESS_UNAVAILABLE, "unfinished messages have used up their memory")


class Spool:
    """A queue of bytes. `take` consumes them, and `pieces` reads them in place."""

    __slots__ = ("_disk_limit", "_file", "_pieces", "_room", "_taken", "size")

    def __init__(self, room: Room, disk_limit: int) -> None:
        self._room = room
        self._disk_limit = disk_limit
        self._pieces: deque[bytes] = deque()
        self._file: IO[bytes] | None = None
        self._taken = 0  # from the file
        self.size = 0

    def append(self, data: bytes) -> None:
        if self._file is None:
            allowance = _MEMORY_EACH if self._room.memory < _MEMORY_TOTAL else _MEMORY_FLOOR
            if self.size + len(data) <= allowance:
                self.size += len(data)
                self._room.memory += len(data)
                small = self._pieces and len(self._pieces[-1]) + len(data) < 4096
                self._pieces.append(self._pieces.pop() + data if small else data)
                return
            data = self.take(self.size) + data
        self._spill(data)

    def _spill(self, data: bytes) -> None:
        if self._room.disk + len(data) > self._disk_limit:
            raise Denial(Code.EGRESS_UNAVAILABLE, "bodies in flight have used up limits.spool_bytes")
        try:
            self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            view = memoryview(data)
            while view:
                view = view[self._file.write(view) :]
        except OSError as error:
            raise Denial(Code.EGRESS_UNAVAILABLE, f"cannot spool a body to disk: {error.strerror}") from None
        self.size += len(data)
        self._room.disk += len(data)

    def take(self, most: int) -> bytes:
        if self._file:
            data = os.pread(self._file.fileno(), min(most, self.size), self._taken)
            self._taken += len(data)
            self.size -= len(data)
            if self.size <= _MEMORY_FLOOR:  # a stream always holds a little, and the file would never shrink
                rest = b"".join(self.pieces())
                self.close()
                self.append(rest)
            return data
        if most >= self.size:
            data = b"".join(self._pieces)
            self._pieces.clear()
        else:
            data = b"".join(self._first_pieces(most))
        self.size -= len(data)
        self._room.memory -= len(data)
        return data

    def _first_pieces(self, size: int) -> Iterator[bytes | memoryview]:
        while size:
            piece = self._pieces.popleft()
            if len(piece) > size:
                self._pieces.appendleft(piece[size:])
                yield memoryview(piece)[:size]
                return
            size -= len(piece)
            yield piece

    def pieces(self) -> Iterator[bytes]:
        if self._file is None:
            yield from tuple(self._pieces)
            return
        file = self._file
        for offset in range(self._taken, self._taken + self.size, PIECE):
            yield os.pread(file.fileno(), PIECE, offset)

    def close(self) -> None:
        """Empties the spool, which can then be used again."""
        if self._file:
            self._file.close()
            self._room.disk -= self._taken + self.size
        else:
            self._room.memory -= self.size
            self._pieces.clear()
        self._file, self._taken, self.size = None, 0, 0
