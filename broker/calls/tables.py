"""Durable values by key, which change only by compare-and-swap: in SQLite, or on the grant store's server."""

import asyncio
import os
import sqlite3
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from broker.codes import Code, Denial

if TYPE_CHECKING:
    from broker.host.shared_server import SharedServer

_BUSY_SECONDS = 2
_INSERT = "INSERT OR IGNORE INTO ledger VALUES (?, ?)"
_UPDATE = "UPDATE ledger SET value = ? WHERE key = ? AND value = ?"
_SWAP = """
if (redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[2])
return 1
"""


class Row(NamedTuple):
    value: bytes
    version: bytes  # the value as it is stored


class Table(Protocol):
    """Each method may raise GRANT_STORE_UNAVAILABLE."""

    files: Sequence[Path] = ()  # which no tool may read

    async def get(self, key: str) -> Row | None: ...

    async def swap(self, key: str, old: Row | None, new: bytes) -> Row | None:
        """None if `old` is no longer there. Otherwise the new row is on disk."""

    async def close(self) -> None: ...


class FileTable(Table):
    """Several processes may share the file."""

    def __init__(self, file: Path) -> None:
        self.files = [file.with_name(file.name + ending) for ending in ("", "-wal", "-shm")]
        self._thread = ThreadPoolExecutor(1, "ledger")
        self._database: sqlite3.Connection | None = None

    def _open(self) -> sqlite3.Connection:
        os.close(os.open(self.files[0], os.O_RDWR | os.O_CREAT, 0o600))
        database = sqlite3.connect(self.files[0], timeout=_BUSY_SECONDS, isolation_level=None)
        deadline = time.monotonic() + _BUSY_SECONDS
        while True:  # SQLite does not wait for a lock in order to change the journal's mode
            try:
                database.executescript(
                    "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
                    "CREATE TABLE IF NOT EXISTS ledger (key TEXT PRIMARY KEY, value BLOB NOT NULL)"
                )
                break
            except sqlite3.OperationalError as error:
                if not error.sqlite_errorname.startswith("SQLITE_BUSY") or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
        return database

    async def _ask[T](
        self, statement: str, values: Sequence[object], read: Callable[[sqlite3.Cursor], T]
    ) -> T:
        def ask() -> T:
            self._database = self._database or self._open()
            return read(self._database.execute(statement, values))

        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, ask)
        except (sqlite3.Error, OSError) as error:
            lasting = not isinstance(error, sqlite3.OperationalError)
            reason = f"the ledger {self.files[0]} failed: {error}"
            raise Denial(Code.GRANT_STORE_UNAVAILABLE, reason, lasting=lasting) from None

    async def get(self, key: str) -> Row | None:
        rows = await self._ask("SELECT value FROM ledger WHERE key = ?", [key], sqlite3.Cursor.fetchall)
        return Row(rows[0][0], rows[0][0]) if rows else None

    async def swap(self, key: str, old: Row | None, new: bytes) -> Row | None:
        statement, values = (_UPDATE, [new, key, old.version]) if old else (_INSERT, [key, new])
        changed = await self._ask(statement, values, lambda cursor: cursor.rowcount)
        return Row(new, new) if changed else None

    async def close(self) -> None:
        if self._database:
            await asyncio.get_running_loop().run_in_executor(self._thread, self._database.close)
        self._thread.shutdown(wait=False)


class SharedTable(Table):
    def __init__(self, server: "SharedServer") -> None:
        self._server = server

    async def get(self, key: str) -> Row | None:
        async with self._server.asking():
            sealed: Any = await self._server.redis.get(self._server.name("ledger", key))
        if sealed is None:
            return None
        if (value := self._server.open(key, sealed)) is None:
            reason = "the ledger has been altered in the store"
            raise Denial(Code.GRANT_STORE_UNAVAILABLE, reason, lasting=True)
        return Row(value, sealed)

    async def swap(self, key: str, old: Row | None, new: bytes) -> Row | None:
        sealed, name = self._server.seal(key, new), self._server.name("ledger", key)
        async with self._server.asking():
            done = await self._server.redis.eval(_SWAP, 1, name, old.version if old else b"", sealed)
        return Row(new, sealed) if done else None

    async def close(self) -> None:
        pass  # the server is the grant store's
