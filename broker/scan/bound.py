"""The bound secrets that are searched for. All of a broker's scanners share one set, which can grow."""

import re
import threading
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from itertools import groupby
from typing import NamedTuple

from broker.scan import engine, layout
from broker.scan.detectors import DETECTORS, Detector
from broker.scan.findings import BOUND, Finding
from broker.scan.spellings import Spelling, spellings

MAX_CANDIDATES = 32768  # in one window; past it, confirming them would stall other requests
_SHORTEST_STRETCH = 16  # the time that a hit takes would let a sandbox test guesses at a shorter one
_TAIL = 64  # pieces of a spelling that go to Hyperscan, which limits the length of an expression
LONGEST_TRIGGER = 32 * _TAIL
_SHORTEST_TOKEN = 20

type Named = tuple[str, bytes]  # a credential's name, and a value


class Shape(NamedTuple):
    """One of a detector's triggers."""

    detector: Detector
    length: int


class Spelled(NamedTuple):
    """One of a secret's spellings."""

    credential: str
    secret: bytes
    number: int

    def __repr__(self) -> str:
        return f"Spelled({self.credential!r})"

    def find(self, data: bytes) -> list[Finding]:
        matches = _expression(self.secret, self.number).finditer(data)
        return [Finding(BOUND, *match.span(), credential=self.credential) for match in matches]


type Owner = Shape | Spelled | layout.Undo
type Row = tuple[Owner, tuple[str | tuple[str, ...], int]]  # with its expression and flags for Hyperscan
type Pass = tuple[engine.Triggers, Sequence[Owner]]

_NOT_PLAIN = next(text for detector in DETECTORS for text, _ in detector.triggers if "[" in text)
_SHAPES: list[Row] = [
    (Shape(detector, length), (text, engine.SHORT_BUILD * (text is _NOT_PLAIN)))
    for detector in DETECTORS
    for text, length in detector.triggers
]


@lru_cache(maxsize=64)
def _expression(secret: bytes, number: int) -> re.Pattern[bytes]:
    spelling = list(spellings(secret))[number]
    return re.compile("".join(spelling.pieces).encode(), re.IGNORECASE * spelling.ignore_case)


def _trigger(spelling: Spelling, quickly: bool) -> tuple[str, int]:
    """Plain text compiles far faster than alternatives do, so `quickly` prefers a long stretch of it.

    It takes the last such stretch, since one issuer's tokens all begin alike. What wraps gets the
    shortest trigger, which a break near its start then leaves whole.
    """
    pieces = spelling.pieces[-_TAIL:]
    if quickly:
        runs = (list(run) for plain, run in groupby(spelling.pieces, lambda piece: piece[0] != "(") if plain)
        stretches = [run for run in runs if len(run) >= _SHORTEST_STRETCH]
        pieces = stretches[-1][-_TAIL // 2 :] if stretches else pieces
    if spelling.wraps:
        pieces = pieces[-_SHORTEST_STRETCH:]
    return "".join(pieces), engine.ONCE | engine.ANY_CASE * spelling.ignore_case


def _rows(named: Named, quickly: bool) -> list[Row]:
    return [
        *((Spelled(*named, n), _trigger(each, quickly)) for n, each in enumerate(spellings(named[1]))),
        (layout.unseparated, (layout.separated_hex(named[1]), engine.ONCE | engine.ANY_CASE)),
    ]


def _compile(rows: Sequence[Row]) -> Pass:
    return engine.Triggers([trigger for _, trigger in rows], MAX_CANDIDATES), [owner for owner, _ in rows]


@cache
def _shapes() -> Pass:
    return _compile(_SHAPES)


class BoundSecrets:
    """The first secrets share a pass with the detectors' shapes, and stay. Later ones take a second pass.

    With `quickly`, all take the second, and the first is one that the whole process shares.
    """

    def __init__(self, secrets: Iterable[Named], *, quickly: bool = False) -> None:
        given = dict.fromkeys(secrets)
        self._lock = threading.Lock()
        self._first = {} if quickly else given
        rows = [row for named in self._first for row in _rows(named, False)]
        self.passes = [_compile(_SHAPES + rows) if rows else _shapes()]
        self.shortest, self.any = _SHORTEST_TOKEN, False
        self._later: dict[Named, list[Row]] = {}
        self.change(given, ())

    def change(self, added: Iterable[Named], removed: Iterable[Named]) -> None:
        """Safe from any thread. It can take a while, and scans go on meanwhile."""
        with self._lock:
            gone = set(removed)
            later = {named: rows for named, rows in self._later.items() if named not in gone}
            for named in added:
                self.shortest, self.any = min(self.shortest, len(named[1])), True
                if named not in self._first and named not in later:
                    later[named] = self._later.get(named) or _rows(named, True)
            if later.keys() != self._later.keys():
                second = [_compile([row for rows in later.values() for row in rows])] if later else []
                self.passes, self._later = self.passes[:1] + second, later

    def hits(self, data: bytes | memoryview) -> list[tuple[Owner, int]]:
        """What may be there, and where its trigger ends."""
        found: list[tuple[Owner, int]] = []
        for triggers, owners in self.passes:
            if hits := triggers.hits(data):
                found += [(owners[number], end) for number, end in hits]
        return found
