"""Picks out the stretches of a stream that look encoded: runs of an alphabet, and words with escapes.

Searching is done on a mask, a copy in which each byte is replaced by its class, because `bytes.find`
is many times faster than a regular expression that must be tried at every position.
"""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple, Protocol

from broker.scan import engine

KEEP = 4096  # the end of a block, which waits for the next one in case a region begins there
_SPACE = ord(" ")
_BEHIND = 64  # what an expression may look back on
_WORTH_A_GATE = 8 * 1024


def mask_of(classes: dict[str, str]) -> bytes:
    """A table for `bytes.translate` that maps each regex class to its name, and all else to a space."""
    table = bytearray(b" " * 256)
    for name, members in classes.items():
        for byte in re.findall(f"[{members}]".encode(), bytes(range(256))):
            table[byte[0]] = ord(name)
    return bytes(table)


class Shape(Protocol):
    table: bytes

    def may_start_in(self, data: bytes) -> bool:
        """False only if no region does. It spares making a mask."""

    def find(self, data: bytes, mask: bytearray, position: int, limit: int) -> tuple[list[bytes], int]:
        """The regions that lie from `position` to `limit`, and where the next one starts, or -1."""

    def extend(self, data: bytes, mask: bytearray, position: int) -> int:
        """The end of a region that is under way at `position`."""

    def cut(self, data: bytes, near: int) -> int:
        """A place, just before `near`, at which the two halves of a region decode separately."""


class Run:
    """Begins where the mask has `needle`, and goes on for as long as `expression` matches.

    With `goes_on`, the expression is needed only where one of those bytes follows the mask's own run.
    `gate` is the needle as an expression for Hyperscan.
    """

    def __init__(
        self,
        table: bytes,
        needle: bytes,
        expression: re.Pattern[bytes],
        goes_on: set[int] | None = None,
        gate: str = "",
    ) -> None:
        self._gate_source = gate
        self._goes_on = goes_on
        self.table = table
        self._needle = needle
        self._match = expression.match

    @cached_property
    def _gate(self) -> engine.Triggers:
        return engine.Triggers([(self._gate_source, engine.ONCE)], 1)

    def may_start_in(self, data: bytes) -> bool:
        return len(data) < _WORTH_A_GATE or not self._gate_source or bool(self._gate.hits(data))

    def occurs_in(self, data: bytes) -> bool:
        return data.translate(self.table).find(self._needle) >= 0

    def find(self, data: bytes, mask: bytearray, position: int, limit: int) -> tuple[list[bytes], int]:
        needle, search, goes_on, whole = self._needle, mask.find, self._goes_on, []
        while (start := search(needle, position)) >= 0:
            position = search(_SPACE, start)
            if position < 0 or goes_on is None or data[position] in goes_on:
                position = self.extend(data, mask, start)
            if position > limit:
                break
            whole.append(data[start:position])
        return whole, start

    def extend(self, data: bytes, mask: bytearray, position: int) -> int:
        if self._goes_on is not None and (position := mask.find(_SPACE, position)) < 0:
            return len(data)
        match = self._match(data, position)
        return match.end() if match else position

    def cut(self, data: bytes, near: int) -> int:
        return near - 128 + max(0, data[near - 128 : near].translate(self.table).find(self._needle[:4]) + 2)


class Words:
    """The words around each `escape`, out to `context` bytes on either side."""

    table = mask_of({"w": r"!#-~\x80-\xff"})

    def __init__(self, escape: str, marker: bytes, context: int) -> None:
        self._search = re.compile(escape.encode()).search
        self._marker = marker
        self._context = context

    def may_start_in(self, data: bytes) -> bool:
        return True  # its layer has asked Hyperscan already

    def find(self, data: bytes, mask: bytearray, position: int, limit: int) -> tuple[list[bytes], int]:
        whole: list[bytes] = []
        while hit := self._search(data, position):
            start = max(position, mask.rfind(b" ", position, max(position, hit.start() - self._context)) + 1)
            position = self.extend(data, mask, hit.start())
            if position > limit:
                return whole, start
            whole.append(data[start:position])
        return whole, -1

    def extend(self, data: bytes, mask: bytearray, position: int) -> int:
        while (end := mask.find(b" ", position + self._context)) >= 0:
            # Any escape in the context, or whose own context would touch it, carries the region on.
            reach = mask.find(b" ", end + self._context + 1) if self._context else end
            hit = self._search(
                data, max(position + 1, end - self._context), reach if reach >= 0 else len(data)
            )
            if not hit:
                return end
            position = max(hit.start(), data.rfind(self._marker, hit.start(), end))
        return len(data)

    def cut(self, data: bytes, near: int) -> int:
        last = data.rfind(self._marker, near - 12, near)
        return near if last < 0 else last - 64 + len(data[last - 64 : last].rstrip(self._marker))


class Found(NamedTuple):
    """`parts` are whole regions, unless `long`: then it is one more part of a region that crosses blocks."""

    parts: list[bytes]
    long: bool = False
    ends: bool = True


class Regions:
    """Follows one stream, block by block."""

    __slots__ = ("_carry", "_resume", "_shape", "open")

    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self._carry = b""
        self._resume = 0  # how much of the carry has been dealt with
        self.open = False

    def skip(self, block: bytes) -> None:
        """For a block that is known to start no region, in place of `feed`."""
        self._carry, self._resume = (self._carry[self._resume :] + block[-KEEP:])[-KEEP:], 0

    def feed(self, block: bytes, last: bool) -> Iterator[Found]:
        shape, data, position = self._shape, self._carry + block, self._resume
        limit = len(data) if last else len(data) - KEEP
        if limit - position < 512 and not last:
            self._carry = data
            return
        # A bytearray translates in half the time, copy included.
        mask = bytearray(data if self.open or shape.may_start_in(data) else b"").translate(shape.table)
        opened = None
        if self.open:
            start, position = position, shape.extend(data, mask, position)
            self.open = position > limit
            if self.open:
                position = limit = shape.cut(data, limit)
            yield Found([data[start:position]], True, not self.open)
        whole, start = ([], -1) if self.open or not mask else shape.find(data, mask, position, limit)
        if start > limit - 512 and start >= 0:
            limit = min(limit, start)
        elif start >= 0:
            self.open, limit = True, shape.cut(data, limit)
            opened = data[start:limit]
        if whole:
            yield Found(whole)
        if opened:
            yield Found([opened], True, False)
        self._resume = min(_BEHIND, limit)
        self._carry = b"" if last else data[limit - self._resume :]
