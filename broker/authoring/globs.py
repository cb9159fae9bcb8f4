"""One example path for each way in which a set of patterns can overlap.

All the patterns run side by side as one automaton, and a search of its states finds the plainest path
that ends in each combination of matches. Paths with a dot segment are left out: path rules deny them all.
"""

import heapq
import itertools
import string
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

_IN_SEGMENT, _ANYTHING, _END = "in segment", "anything", "end"
_BASE_EFFORT = 1_000_000
_EFFORT_PER_STEP = 100


class Glob(NamedTuple):
    text: str  # as `paths.literal_reading` gives it
    deny: bool  # it ignores case and a final slash


class Examples(NamedTuple):
    paths: dict[frozenset[Glob], str]  # by the patterns that match
    complete: bool  # False if there were too many combinations to list


class _Step(NamedTuple):
    takes: str  # a character, or one of the kinds above
    glob: Glob
    repeats: bool = False
    skip: int = 0  # how far on the automaton may go without taking a character


def _steps(glob: Glob) -> Iterator[_Step]:
    """The same language as `paths.compile_patterns` gives."""
    for segment in (glob.text.rstrip("/") if glob.deny else glob.text).split("/")[1:]:
        if segment == "**":
            yield from (_Step("/", glob, skip=2), _Step(_ANYTHING, glob, True, 1))
            continue
        yield _Step("/", glob)
        if segment == "*" and not glob.deny:
            yield _Step(_IN_SEGMENT, glob)
        for char in segment:
            yield _Step(_IN_SEGMENT, glob, True, 1) if char == "*" else _Step(char, glob)
    if glob.deny:
        yield _Step("/", glob, skip=1)
    yield _Step(_END, glob)


class _Automaton:
    def __init__(self, globs: Iterable[Glob]) -> None:
        self.steps: list[_Step] = []
        starts = []
        for glob in globs:
            starts.append(len(self.steps))
            self.steps += _steps(glob)
        self.start = frozenset(self._reach(starts))

    def _reach(self, positions: list[int]) -> list[int]:
        for position in positions:  # it grows as it is read
            if skip := self.steps[position].skip:
                positions.append(position + skip)
        return positions

    def matched(self, state: frozenset[int]) -> frozenset[Glob]:
        return frozenset(self.steps[at].glob for at in state if self.steps[at].takes is _END)

    def moves(self, state: frozenset[int]) -> Iterator[tuple[str, frozenset[int]]]:
        """For the slash, each character that some pattern names here, and last, one that none does."""
        after: dict[str, list[int]] = defaultdict(list, {"/": []})
        for position in state:
            step = self.steps[position]
            cases = {step.takes, step.takes.lower(), step.takes.upper()} if step.glob.deny else {step.takes}
            for takes in [step.takes] if len(step.takes) > 1 else (c for c in cases if len(c) == 1):
                after[takes].append(position + (not step.repeats))
        anything, in_segment, _ = (after.pop(kind, []) for kind in (_ANYTHING, _IN_SEGMENT, _END))
        letters = itertools.chain(
            "xyz", string.ascii_lowercase, string.digits, map(chr, itertools.count(0x4E00))
        )
        after[next(char for char in letters if char not in after)] = []
        for char, positions in after.items():
            yield char, frozenset(self._reach(positions + anything + (in_segment if char != "/" else [])))


def _oddness(before: str, char: str, unnamed: str) -> int:
    """An example reads best if it spells out no more than it must, and has no empty segment."""
    if char == "/" == before:
        return 1000
    return 1 if char in ("/", unnamed) else 2 + char.isupper()


@lru_cache(maxsize=4096)
def examples(globs: frozenset[Glob]) -> Examples:
    automaton = _Automaton(globs)
    effort = _BASE_EFFORT + _EFFORT_PER_STEP * len(automaton.steps)
    found: dict[frozenset[Glob], str] = {}
    seen = set()
    queue = [(0, "/", dict(automaton.moves(automaton.start))["/"])]
    while queue and effort > 0:
        oddness, path, state = heapq.heappop(queue)
        last = path[path.rindex("/") + 1 :]
        kind = last if last in ("", ".", "..") else "name"
        if (state, kind) in seen:
            continue
        seen.add((state, kind))
        dotted = kind in (".", "..")
        if not dotted:
            found.setdefault(automaton.matched(state), path)
        moves = list(automaton.moves(state))
        for char, following in moves:
            effort -= len(following) + 5
            if char != "/" or not dotted:
                cost = _oddness(path[-1], char, unnamed=moves[-1][0])
                heapq.heappush(queue, (oddness + cost, path + char, following))
    return Examples(found, not queue)


def may_meet(allow: str, deny: str) -> bool:
    """False if they begin differently, so that no reading of a path under `allow` can match `deny`."""
    for ours, theirs in zip(allow.lower().split("/")[1:], deny.lower().split("/")[1:], strict=False):
        if not (_is_plain(ours) and _is_plain(theirs)):
            break
        if ours != theirs:
            return False
    return True


def _is_plain(segment: str) -> bool:
    return bool(segment) and not segment.strip(string.ascii_lowercase + string.digits + "._~-")
