"""Reads sources again while the broker runs. Each has a thread, so one that hangs holds up no other."""

import math
import threading
import time
from collections.abc import Callable

from broker.codes import Denial
from broker.credentials import sources
from broker.credentials.values import Value
from broker.policy.model import Credential

POLL_SECONDS = 0.25
RETRY_SECONDS = 5
_FILE_SECONDS = 5  # for a read, which can hang on a network file system
_AHEAD_SECONDS = 300  # of an expiry that the source gave

type Reading = Value | Denial | None  # None if the credential is optional and has no value


class Watcher:
    """Tells `give` of each change, from its own thread."""

    def __init__(self, credential: Credential, give: Callable[[Reading], None]) -> None:
        self._credential, self._give = credential, give
        self._woken, self._lock = threading.Event(), threading.Lock()
        self._thread: threading.Thread | None = None
        self._stopped = False
        self._given: bytes | None = None  # the text that was last passed on
        self._overdue_at = math.inf
        self.settled = threading.Event()  # the reading that was asked for is in

    def follow(self, current: Reading) -> None:
        """Goes on from a reading that was made elsewhere."""
        if self._credential.rotates and sources.can_be_reread(self._credential.source):
            self._start(current, at_once=False)

    def read_soon(self) -> None:
        self.settled.clear()
        self._woken.set() if self._thread else self._start(None, at_once=True)

    def stop(self) -> None:
        self._stopped = True
        self._woken.set()

    def _start(self, current: Reading, *, at_once: bool) -> None:
        self._thread = threading.Thread(target=self._run, args=(current, at_once), name="source", daemon=True)
        self._thread.start()

    def _run(self, current: Reading, at_once: bool) -> None:
        while at_once or self._rest(current):
            at_once = False
            current = self._read(current)
            if not self._woken.is_set():
                self.settled.set()

    def _rest(self, current: Reading) -> bool:
        self._woken.wait(self._interval(current))
        self._woken.clear()
        return not self._stopped

    def _interval(self, current: Reading) -> float | None:
        source, wait = self._credential.source, self._credential.refresh or math.inf
        if source.file:
            return POLL_SECONDS if sources.can_be_reread(source) else None
        if source.command and isinstance(current, Denial):
            return min(wait, RETRY_SECONDS)
        if source.command and isinstance(current, Value) and current.expires < math.inf:
            left = current.expires - time.time()
            wait = min(wait, max(left - _AHEAD_SECONDS, min(left / 2, 30), 1))
        return min(wait, threading.TIMEOUT_MAX)

    def _text(self) -> tuple[bytes | ValueError, bytes]:
        """What the source gives, and something to compare that by."""
        if self._credential.source.file:
            self._overdue_at = time.monotonic() + _FILE_SECONDS
        try:
            raw = sources.attempt(self._credential.source)
        finally:
            self._overdue_at = math.inf
        return raw, b"+" + raw if isinstance(raw, bytes) else b"-" + str(raw).encode(errors="replace")

    def _read(self, current: Reading) -> Reading:
        (raw, mark), source = self._text(), self._credential.source
        while source.file and mark != self._given and sources.can_be_reread(source):  # it may be half written
            time.sleep(POLL_SECONDS)
            earlier, (raw, mark) = mark, self._text()
            if mark == earlier:
                break
        with self._lock:
            if mark != self._given and not self._stopped:
                self._given = mark
                try:
                    current = sources.value_of(self._credential, raw)
                except Denial as denial:
                    current = denial
                self._give(current)
        return current

    def check_progress(self) -> None:
        with self._lock:
            if time.monotonic() > self._overdue_at:
                self._overdue_at, self._given = math.inf, None
                self._give(sources.failure(self._credential, f"reading {self._credential.source.file} hangs"))


class Rotation:
    def __init__(self) -> None:
        self._watchers: set[Watcher] = set()
        self._stopped = threading.Event()
        self._monitor: threading.Thread | None = None

    def watcher(self, credential: Credential, give: Callable[[Reading], None]) -> Watcher:
        self._watchers.add(watcher := Watcher(credential, give))
        if credential.source.file and not self._monitor:
            self._monitor = threading.Thread(target=self._look_for_hangs, name="sources", daemon=True)
            self._monitor.start()
        return watcher

    def drop(self, watcher: Watcher) -> None:
        watcher.stop()
        self._watchers.discard(watcher)

    def _look_for_hangs(self) -> None:
        while not self._stopped.wait(1):
            for watcher in list(self._watchers):
                watcher.check_progress()

    def stop(self) -> None:
        self._stopped.set()
        for watcher in list(self._watchers):
            self.drop(watcher)
