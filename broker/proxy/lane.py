"""Runs one direction's work in order, and lets the loop serve others while a job is long."""

import asyncio
from collections import deque
from collections.abc import Callable

from broker.chain.inspection import Work


class Lane:
    """`on_change` hears when `busy` changes, so that the source can be paused meanwhile."""

    __slots__ = ("_jobs", "_on_change", "_on_error", "_running", "busy", "closed")

    def __init__(self, on_error: Callable[[BaseException], None], on_change: Callable[[], None]) -> None:
        self._jobs: deque[Work] = deque()
        self._on_error = on_error
        self._on_change = on_change
        self._running = self.busy = self.closed = False

    def add(self, job: Work) -> None:
        if not self.closed:
            self._jobs.append(job)
            if not (self._running or self.busy):
                self._run()

    def close(self) -> None:
        self.closed = True
        self._jobs.clear()
        self._on_error = self._on_change = _ignore  # frees the owner without waiting for the collector

    def _run(self, _ended: object = None) -> None:
        awaited = None
        on_error, jobs, busy, self._running = self._on_error, self._jobs, False, True
        try:
            while jobs and not busy:
                for awaited in (job := jobs.popleft()):  # noqa: B007
                    if busy := not self.closed:
                        jobs.appendleft(job)
                    break
        except BaseException as error:  # an addon may even call sys.exit
            on_error(error)
        self._running = False
        if busy and isinstance(awaited, asyncio.Future):
            awaited.add_done_callback(self._run)
        elif busy:
            asyncio.get_running_loop().call_soon(self._run)
        if busy != self.busy:  # not before: while a backlog is worked off, its source must stay paused
            self.busy = busy
            self._on_change()


def _ignore(*_: object) -> None:
    pass


def step(function: Callable[..., object], *arguments: object) -> Work:
    """A job that is never long."""
    function(*arguments)
    yield from ()
