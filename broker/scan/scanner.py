"""One scanner for requests, responses, messages and log lines.

Hyperscan finds candidates for all detectors in one pass, and Python looks only at those.
"""

from collections.abc import Mapping, Sequence
from itertools import islice
from urllib.parse import unquote_to_bytes

from broker.scan import layout
from broker.scan.bound import LONGEST_TRIGGER, MAX_CANDIDATES, BoundSecrets, Named, Owner, Shape, Spelled
from broker.scan.detectors import GROUPS
from broker.scan.findings import Finding, ScanError, marker
from broker.scan.patterns import Pattern
from broker.scan.spellings import MIN_SECRET

_NEWLINE, _BACKSLASH = b"\n\\"  # as numbers, which `in` finds sooner

type Candidates = Sequence[tuple[Owner, int]]  # with where each trigger ends


class Scanner:
    def __init__(self, secrets: Sequence[Named] | BoundSecrets, patterns: Mapping[str, Pattern]) -> None:
        self._secrets = secrets if isinstance(secrets, BoundSecrets) else BoundSecrets(secrets)
        self._patterns = patterns
        self.everything = GROUPS["secrets"].union(patterns)

    def needs(self, detectors: frozenset[str]) -> tuple[bool, int]:
        """Whether any pattern is among `detectors`, and the fewest bytes that are worth decoding."""
        return (False, self._secrets.shortest) if detectors.isdisjoint(self._patterns) else (True, MIN_SECRET)

    def candidates(self, data: bytes, quiet: int = 0) -> Candidates:
        """`data[:quiet]` is known to have none, so it is not searched again."""
        start = quiet - LONGEST_TRIGGER if quiet > LONGEST_TRIGGER else 0
        rest = memoryview(data)[start:] if start else data
        hits: Candidates = self._secrets.hits(rest)
        if hits and start:
            hits = [(owner, start + end) for owner, end in hits]
        if not self._secrets.any:
            return hits
        # The parts of a head have an empty line between them, which no wrapped text has.
        breaks = data.replace(b"\n\n", b"") if len(data) < LONGEST_TRIGGER else data
        if (_NEWLINE in breaks or _BACKSLASH in data) and layout.may_be_wrapped(rest):
            hits = [*hits, (layout.unwrapped, 0)]
        return hits

    def find(self, data: bytes, detectors: frozenset[str]) -> list[Finding]:
        """Bound secrets, which are always searched for, and then what `detectors` match."""
        return self.confirm(data, self.candidates(data), detectors)

    def _bound(self, data: bytes, candidates: Candidates) -> list[Finding]:
        """A secret that is wrapped or has separators is reported as all of `data`."""
        findings: list[Finding] = []
        layouts: set[layout.Undo] = set()
        for owner, _ in candidates:
            if isinstance(owner, Spelled):
                if found := owner.find(data):
                    findings += found
                else:  # its end is here, so its start may be on the line before
                    layouts.add(layout.unwrapped)
            elif callable(owner):
                layouts.add(owner)
        for undo in layouts:
            plain = undo(data)
            for owner, _ in self._secrets.hits(plain):
                if isinstance(owner, Spelled):
                    findings += [each._replace(start=0, end=len(data)) for each in owner.find(plain)]
        return findings

    def confirm(self, data: bytes, candidates: Candidates, detectors: frozenset[str]) -> list[Finding]:
        if not candidates and not self._patterns:
            return []
        findings = self._bound(data, candidates)
        if detectors:
            for owner, end in candidates:
                if isinstance(owner, Shape) and owner.detector.name in detectors:
                    findings += filter(None, [owner.detector.confirm(data, end - owner.length)])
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
