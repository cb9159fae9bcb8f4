"""Runs one direction's work in order, and lets the loop serve others while a job is long."""

import asyncio
from collections import deque
from collections.abc import Callable

from broker.chain.inspection import Work

_NO_JOBS: deque[Work] = deque(maxlen=0)  # what a closed lane has, whatever is added


class Lane:
    """`on_change` hears when `busy` changes, so that the source can be paused meanwhile."""

    __slots__ = ("_idle", "_jobs", "_on_change", "_on_error", "busy")

    def __init__(self, on_error: Callable[[BaseException], None], on_change: Callable[[], None]) -> None:
        self._jobs: deque[Work] = deque()
        self._on_error = on_error
        self._on_change = on_change
        self._idle, self.busy = True, False

    def add(self, job: Work) -> None:
        self._jobs.append(job)
        if self._idle:
            self._run()

    def close(self) -> None:
        self._jobs = _NO_JOBS
        self._on_error = self._on_change = _ignore  # frees the owner without waiting for the collector

    def _run(self, _ended: object = None) -> None:
        self._idle = False
        try:
            while self._jobs:
                for awaited in (job := self._jobs.popleft()):
                    self._go_on_later(job, awaited)
                    return
        except BaseException as error:  # an addon may even call sys.exit
            self._on_error(error)
        self._idle = True
        if self.busy:  # not before: while a backlog is worked off, its source must stay paused
            self.busy = False
            self._on_change()

    def _go_on_later(self, job: Work, awaited: object) -> None:
        self._jobs.appendleft(job)
        if isinstance(awaited, asyncio.Future):
            awaited.add_done_callback(self._run)
        else:
            asyncio.get_running_loop().call_soon(self._run)
        if not self.busy:
            self.busy = True
            self._on_change()


def _ignore(*_: object) -> None:
    pass


def step(function: Callable[..., object], *arguments: object) -> Work:
    """A job that is never long."""
    function(*arguments)
    yield from ()
