"""One timer for many requests. Most end within a moment, and then never need a timer of their own."""

import asyncio
from collections.abc import Callable

SECONDS = 0.01


class Moment:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._waiting: dict[object, Callable[[], None]] = {}
        self._armed = False

    def after(self, owner: object, call: Callable[[], None]) -> None:
        """`call` comes within `SECONDS`, unless its owner is forgotten first. It must not raise."""
        self._waiting[owner] = call
        if not self._armed:
            self._armed = True
            self._loop.call_later(SECONDS, self._passed)

    def forget(self, owner: object) -> None:
        self._waiting.pop(owner, None)

    def _passed(self) -> None:
        self._armed = False
        for owner in list(self._waiting):
            if call := self._waiting.pop(owner, None):
                call()
