"""Scans a stream, and says how much of it can be let go.

Invariants:
- No byte of a finding is cleared before the finding is reported, however the stream is cut.
- What is held never depends on a secret. Holding "a tail that could begin the secret" would let a
  sandbox have its guesses echoed and count the bytes that do not come back.

So the unfinished last line is held, with any lines of wrapped base64 or hex before it, up to a fixed length.
"""

from broker.scan.bound import LONGEST_TRIGGER
from broker.scan.findings import Finding, ScanError
from broker.scan.layout import may_go_on
from broker.scan.scanner import Scanner

HOLD = 32 * 1024  # more than any spelling of the longest secret, and any detector's span
_STEP = 16 * 1024  # an endless line is cleared in steps, so that small writes do not each cost a rescan
CONTEXT = 1024  # cleared bytes that are scanned again, for matches that began on earlier lines
_WINDOW = 256 * 1024
_TAIL = HOLD + _STEP  # what is held, and its context, lie within this much of the end


class StreamScanner:
    """Findings are placed from the start of the stream. After `finish` it starts on a new one."""

    __slots__ = ("_by_line", "_detectors", "_held", "_offset", "_quiet", "_scanner", "_window")

    def __init__(self, scanner: Scanner, detectors: frozenset[str], *, by_line: bool = True) -> None:
        """Unless `by_line`, the full length is always held, so a finding is seen with what follows it."""
        self._by_line = by_line
        self._scanner = scanner
        self._detectors = detectors
        self._window = b""  # some context, then the held bytes
        self._offset = 0  # of the window, in the stream
        self._quiet = 0  # up to here in the stream, the window has no candidates
        self._held = 0

    def feed(self, data: bytes) -> tuple[int, list[Finding]]:
        """How many more bytes are cleared, provided that the findings are acceptable."""
        cleared = 0
        findings: list[Finding] = []
        if len(data) > 3 * _TAIL and self._is_quiet_with(data):  # so most of it need not be copied
            cleared, self._quiet = self._held + len(data) - _TAIL, self._quiet + len(data)
            self._window, self._offset, self._held, data = b"", self._quiet - _TAIL, 0, data[-_TAIL:]
        for offset in range(0, len(data), _WINDOW):
            start = len(self._window) - self._held
            window = self._window + data[offset : offset + _WINDOW]
            end = _clear_to(window, start, len(self._window) if self._by_line else len(window))
            if end > start:
                findings += self._scan(window, start, end)
                cleared += end - start
            self._window = window[max(0, end - CONTEXT) :]
            self._offset += len(window) - len(self._window)
            self._held = len(window) - end
        return cleared, findings

    def _is_quiet_with(self, data: bytes) -> bool:
        """Whether neither the window nor `data` has anything to confirm."""
        scanner, window = self._scanner, self._window
        if self._quiet != self._offset + len(window) or scanner.needs(self._detectors)[0]:
            return False
        seam = window[-LONGEST_TRIGGER:] + data[:LONGEST_TRIGGER]
        try:
            return not (scanner.candidates(seam) or scanner.candidates(data))
        except ScanError:  # a window may have few enough
            return False

    def peek(self) -> list[Finding]:
        """Bound secrets that are whole within the held bytes."""
        return self._scanner.find(self._window, frozenset()) if self._held else []

    def finish(self) -> list[Finding]:
        window, held = self._window, self._held
        findings = self._scan(window, len(window) - held, len(window)) if held else []
        self._window, self._offset, self._quiet, self._held = b"", 0, 0, 0
        return findings

    def _scan(self, window: bytes, start: int, end: int) -> list[Finding]:
        candidates = self._scanner.candidates(window, self._quiet - self._offset)
        self._quiet = 0 if candidates else self._offset + len(window)
        # A shape that begins in the held part waits: its last bytes may yet show it to be an example.
        return [
            finding._replace(start=finding.start + self._offset, end=finding.end + self._offset)
            for finding in self._scanner.confirm(window, candidates, self._detectors)
            if finding.credential or (finding.start < end and finding.end > start)
        ]


def _clear_to(window: bytes, start: int, fresh: int) -> int:
    """The end of the last finished line. Bytes before `fresh` are known to finish none."""
    floor = len(window) - HOLD
    low, high = max(fresh, floor), len(window)
    while high > low:
        newline = window.rfind(b"\n", low, high)
        last = max(newline, window.rfind(b"\r", max(newline, low), high))
        if last < 0:
            break
        high = last - 1 if last and window[last - 1 : last + 1] == b"\r\n" else last
        if not may_go_on(window, high):
            return last + 1
    return floor if floor - start >= _STEP else start
