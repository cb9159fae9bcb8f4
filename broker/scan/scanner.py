"""One scanner for requests, responses, messages and log lines.

Hyperscan finds candidates for all detectors in one pass, and Python looks only at those.
"""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import groupby, islice
from urllib.parse import unquote_to_bytes

from broker.scan import engine
from broker.scan.detectors import DETECTORS, GROUPS
from broker.scan.findings import BOUND, Finding, ScanError, marker
from broker.scan.patterns import Pattern
from broker.scan.spellings import MIN_SECRET, Spelling, spellings

MAX_CANDIDATES = 32768  # in one window; past it, confirming them would stall other requests
WRAPPED_LINE = r"[A-Za-z0-9+/_-]{32}"  # how a line of wrapped base64 or hex ends

_TRIGGERS = [(detector, *trigger) for detector in DETECTORS for trigger in detector.triggers]
_SHAPES = [(text, engine.SHORT_BUILD * (number == 0)) for number, (_, text, _) in enumerate(_TRIGGERS)]
_SHORTEST_STRETCH = 16  # the time that a hit takes would let a sandbox test guesses at a shorter one
_TAIL = 64  # pieces of a spelling that go to Hyperscan, which limits the length of an expression
_LONGEST_TRIGGER = 32 * _TAIL
_SHORTEST_TOKEN = 20
_SMALL = _LONGEST_TRIGGER  # such data is searched from its start
_WRAPPED = -1

type Candidates = list[tuple[int, int]]  # which trigger, and where it ends


@cache
def _wrapped_lines() -> engine.Triggers:
    # By itself: beside other expressions, Hyperscan makes it several times slower.
    return engine.Triggers([(rf"{WRAPPED_LINE}(?:\r?\n|(?:\\r)?\\n)[ A-Za-z0-9+/_-]", engine.ONCE)], 1)


@cache
def _shapes() -> engine.Triggers:
    return engine.Triggers(_SHAPES, MAX_CANDIDATES)


def _trigger(spelling: Spelling, quickly: bool) -> tuple[str, int]:
    """Plain text compiles far faster than alternatives do, so `quickly` prefers a long stretch of it."""
    pieces = spelling.pieces[-_TAIL:]
    if quickly:
        runs = (list(run) for plain, run in groupby(spelling.pieces, lambda piece: piece[0] != "(") if plain)
        longest = max(runs, key=len, default=[])
        pieces = longest[-_TAIL // 2 :] if len(longest) >= _SHORTEST_STRETCH else pieces
    return "".join(pieces), engine.ONCE | engine.ANY_CASE * spelling.ignore_case


class Scanner:
    def __init__(
        self, secrets: Sequence[tuple[str, bytes]], patterns: Mapping[str, Pattern], *, quickly: bool = False
    ) -> None:
        """`quickly` leaves the shapes in a database that all scanners share. A scan then takes two passes."""
        self._patterns = patterns
        self.everything = GROUPS["secrets"].union(patterns)
        self._shortest = min([_SHORTEST_TOKEN, *(len(secret) for _, secret in secrets)])
        self._spellings = [(name, spelling) for name, secret in secrets for spelling in spellings(secret)]
        own = [_trigger(spelling, quickly) for _, spelling in self._spellings]
        self._triggers = engine.Triggers(_SHAPES + own, MAX_CANDIDATES) if own and not quickly else _shapes()
        self._apart = engine.Triggers(own, MAX_CANDIDATES) if own and quickly else None

    def _hits(self, data: bytes | memoryview) -> Candidates:
        hits = self._triggers.hits(data)
        return hits + [(len(_SHAPES) + n, end) for n, end in self._apart.hits(data)] if self._apart else hits

    def needs(self, detectors: frozenset[str]) -> tuple[bool, int]:
        """Whether any pattern is among `detectors`, and the fewest bytes that are worth decoding."""
        return (False, self._shortest) if detectors.isdisjoint(self._patterns) else (True, MIN_SECRET)

    def candidates(self, data: bytes, quiet: int = 0) -> Candidates:
        """`data[:quiet]` is known to have none, so it is not searched again."""
        start = quiet - _LONGEST_TRIGGER if quiet > _LONGEST_TRIGGER else 0
        rest = memoryview(data)[start:] if start else data
        if (hits := self._hits(rest)) and start:
            hits = [(number, start + end) for number, end in hits]
        if not self._spellings:
            return hits
        # The parts of a head have an empty line between them, which no wrapped text has.
        breaks = data.replace(b"\n\n", b"") if len(data) < _SMALL else data
        has_breaks = breaks.find(b"\n", start) >= 0 or data.find(b"\\", start) >= 0
        return [*hits, (_WRAPPED, 0)] if has_breaks and _wrapped_lines().hits(rest) else hits

    def find(self, data: bytes, detectors: frozenset[str]) -> list[Finding]:
        """Bound secrets, which are always searched for, and then what `detectors` match."""
        return self.confirm(data, self.candidates(data), detectors)

    def _bound(self, data: bytes, candidates: Candidates) -> list[Finding]:
        """A secret that is wrapped over lines is reported as all of `data`."""
        findings = []
        for number, _ in candidates:
            if number >= len(_TRIGGERS):
                findings += _occurrences(*self._spellings[number - len(_TRIGGERS)], data)
            elif number == _WRAPPED:
                joined = data.replace(b"\\r\\n", b"").replace(b"\\n", b"").translate(None, b"\r\n ")
                inside = self._bound(joined, self._hits(joined))
                findings += [found._replace(start=0, end=len(data)) for found in inside]
        return findings

    def confirm(self, data: bytes, candidates: Candidates, detectors: frozenset[str]) -> list[Finding]:
        if not candidates and not self._patterns:
            return []
        findings = self._bound(data, candidates)
        if detectors:
            for number, end in candidates:
                if 0 <= number < len(_TRIGGERS):
                    detector, _, length = _TRIGGERS[number]
                    if detector.name in detectors and (finding := detector.confirm(data, end - length)):
                        findings.append(finding)
            for name, pattern in self._patterns.items():
                if name in detectors:
                    matches = (found for found in pattern.find(data) if not self._in_marker(data, found))
                    findings += islice(matches, MAX_CANDIDATES)
        return findings

    def _in_marker(self, data: bytes, found: Finding) -> bool:
        """A pattern such as `password=(?P<secret>.+)` matches what redaction put there."""
        start = data.rfind(marker(""), max(0, found.start - 80), found.start + len(marker("")))
        return 0 <= start <= found.start and any(
            data.startswith(text, start) and found.end <= start + len(text)
            for text in map(marker, self.everything)
        )

    def mask(self, text: str) -> str:
        """`text` with everything that any detector finds replaced by the detector's name."""
        data = text.encode(errors="replace")
        try:
            masked = self._mask(data)
            if masked.find(b"%") >= 0 and (plain := unquote_to_bytes(masked)) != (again := self._mask(plain)):
                masked = again
        except ScanError:
            return "[unscannable]"
        return masked.decode(errors="replace")

    def _mask(self, data: bytes) -> bytes:
        if not (findings := self.find(data, self.everything)):
            return data
        parts, position = [], 0
        for finding in sorted(findings, key=lambda found: found.start):
            if finding.start >= position:
                parts += [data[position : finding.start], b"[%s]" % finding.detector.encode()]
            word_end = data.find(b" ", finding.end) % (len(data) + 1)
            position = max(position, finding.end if finding.whole else word_end)
        return b"".join(parts) + data[position:]


def _occurrences(name: str, spelling: Spelling, data: bytes) -> list[Finding]:
    expression = re.compile("".join(spelling.pieces).encode(), re.IGNORECASE * spelling.ignore_case)
    return [Finding(BOUND, *match.span(), credential=name) for match in expression.finditer(data)]
