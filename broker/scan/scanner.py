"""One scanner for requests, responses, messages and log lines.

Hyperscan finds candidates for all detectors in one pass, and Python looks only at those.
"""

import re
import threading
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import islice
from typing import Any
from urllib.parse import unquote_to_bytes

import hyperscan

from broker.scan.detectors import DETECTORS, GROUPS
from broker.scan.findings import BOUND, Finding, ScanError
from broker.scan.patterns import AuthorPattern
from broker.scan.spellings import Spelling, spellings

MAX_CANDIDATES = 8192  # in one window; past it, confirming them would stall other requests
WRAPPED_LINE = r"[A-Za-z0-9+/_-]{32}"  # how a line of wrapped base64 or hex ends

_TRIGGERS = [(detector, *trigger) for detector in DETECTORS for trigger in detector.triggers]
_SCRATCH = threading.Lock()  # a database has one scratch space, and any thread may log
_TAIL = 64  # pieces of a spelling that go to Hyperscan, which limits the length of an expression


def _compile(expressions: list[str], flags: list[int]) -> hyperscan.Database:
    database = hyperscan.Database()
    database.compile([text.encode() for text in expressions], ids=list(range(len(flags))), flags=flags)
    return database


@cache
def _trigger_database() -> hyperscan.Database:
    return _compile([expression for _, expression, _ in _TRIGGERS], [0] * len(_TRIGGERS))


def _collect(number: int, _start: int, end: int, _flags: int, hits: Any) -> bool:
    hits.append((number, end))
    return len(hits) > MAX_CANDIDATES


def _hits(database: hyperscan.Database, data: bytes) -> list[tuple[int, int]]:
    hits: list[tuple[int, int]] = []
    try:
        with _SCRATCH:
            database.scan(data, _collect, 0, hits)
    except hyperscan.ScanTerminated:
        raise ScanError("too much of the data resembles the start of a secret") from None
    return hits


class Scanner:
    def __init__(self, secrets: Iterable[tuple[str, bytes]], patterns: Mapping[str, AuthorPattern]) -> None:
        self._patterns = patterns
        self._triggers = _trigger_database()
        self._everything = GROUPS["secrets"].union(patterns)
        self._spellings = [(name, spelling) for name, secret in secrets for spelling in spellings(secret)]
        self._secrets = None
        if self._spellings:
            once = hyperscan.HS_FLAG_SINGLEMATCH
            self._secrets = _compile(
                ["".join(spelling.pieces[-_TAIL:]) for _, spelling in self._spellings]
                + [rf"{WRAPPED_LINE}(?:\r?\n|(?:\\r)?\\n)[ A-Za-z0-9+/_-]"],
                [once | hyperscan.HS_FLAG_CASELESS * spelling.ignore_case for _, spelling in self._spellings]
                + [once],
            )

    def bound(self, data: bytes) -> list[Finding]:
        """The bound secrets in `data`. One that is wrapped over lines is reported as all of `data`."""
        if not self._secrets:
            return []
        findings = []
        for number, _ in _hits(self._secrets, data):
            if number < len(self._spellings):
                findings += _occurrences(*self._spellings[number], data)
            else:
                joined = data.replace(b"\\r\\n", b"").replace(b"\\n", b"").translate(None, b"\r\n ")
                findings += [
                    found._replace(start=0, end=len(data))
                    for inner, _ in _hits(self._secrets, joined)
                    if inner < len(self._spellings)
                    for found in _occurrences(*self._spellings[inner], joined)[:1]
                ]
        return findings

    def find(self, data: bytes, detectors: frozenset[str]) -> list[Finding]:
        """Bound secrets, which are always searched for, and then what `detectors` match."""
        findings = self.bound(data)
        if detectors:
            for number, end in _hits(self._triggers, data):
                detector, _, length = _TRIGGERS[number]
                if detector.name in detectors and (finding := detector.confirm(data, end - length)):
                    findings.append(finding)
            for name, pattern in self._patterns.items():
                if name in detectors:
                    findings += islice(pattern.find(data), MAX_CANDIDATES)
        return findings

    def mask(self, text: str) -> str:
        """`text` with everything that any detector finds replaced by the detector's name."""
        data = text.encode(errors="replace")
        try:
            masked = self._mask(data)
            if b"%" in masked and (plain := unquote_to_bytes(masked)) != (again := self._mask(plain)):
                masked = again
        except ScanError:
            return "[unscannable]"
        return masked.decode(errors="replace")

    def _mask(self, data: bytes) -> bytes:
        parts, position = [], 0
        for finding in sorted(self.find(data, self._everything), key=lambda found: found.start):
            if finding.start >= position:
                parts += [data[position : finding.start], b"[%s]" % finding.detector.encode()]
            position = max(position, finding.end)
        return b"".join(parts) + data[position:]


def _occurrences(name: str, spelling: Spelling, data: bytes) -> list[Finding]:
    expression = re.compile("".join(spelling.pieces).encode(), re.IGNORECASE * spelling.ignore_case)
    return [Finding(BOUND, *match.span(), credential=name) for match in expression.finditer(data)]
