"""What `dlp` and `response_secrets` share: deciding on findings, and recording them."""

from collections.abc import Callable, Sequence

from broker.chain import Code, Denial, Review
from broker.chain.messages import Fields
from broker.credentials.placeholders import basic_credentials
from broker.scan.findings import Finding
from broker.scan.small import Located, SmallSearch
from broker.scan.stream import StreamScanner

MAX_RECORDED = 20

type Lines = Sequence[tuple[str, bytes]]
type Find = Callable[[bytes], list[Located]]


class Watch:
    __slots__ = ("_code", "_side", "action", "detectors", "review")

    def __init__(self, review: Review, *, outbound: bool) -> None:
        _, terms = review.allowed()
        self.review = review
        self._side = "request" if outbound else "response"
        self._code = Code.DLP_BLOCKED if outbound else Code.RESPONSE_SECRET_BLOCKED
        self.detectors = terms.dlp_detect if outbound else terms.responses_detect
        self.action = terms.dlp_action if outbound else terms.responses_action

    def counts(self, finding: Finding) -> bool:
        return finding.fingerprint not in self.review.policy.dlp_ignore

    def act(self, findings: list[Finding], place: str) -> None:
        """Denies, unless the action is `report`. Under `redact`, these are what could not be taken out."""
        blocking = None
        for finding in filter(self.counts, findings):
            self.record(finding, place)
            if finding.credential or self.action != "report":
                blocking = blocking or finding
            else:
                self.review.would_deny(self._code)
        if blocking:
            what = f"the secret of {blocking.credential!r}" if blocking.credential else blocking.detector
            why = (
                ", where it cannot be redacted" if self.action == "redact" and not blocking.credential else ""
            )
            raise Denial(self._code, f"found {what} in the {self._side} {place}{why}")

    def record(self, finding: Finding, place: str, *, redacted: bool = False) -> None:
        recorded = self.review.notes.setdefault("findings", [])
        entry: dict[str, object] = {"detector": finding.detector, "place": f"{self._side} {place}"}
        if finding.fingerprint:
            entry["fingerprint"] = finding.fingerprint
        if redacted:
            entry["redacted"] = True
        if len(recorded) < MAX_RECORDED and entry not in recorded:
            recorded.append(entry)

    def head(self, lines: Lines, fields: Fields, kind: str, find: Find) -> bool:
        """`lines` are the parts of the first line, by name. True if there is no finding at all."""
        whole = _text([text for _, text in lines], fields)
        if not (findings := find(whole)):
            return True
        scanner, placed = self.review.snapshot.scanner, set()
        conceal = SmallSearch(scanner, scanner.everything).conceal
        places = [(place, b"", text) for place, text in lines]
        for place, name, text in places + [(kind, field[0], _text([], [field])) for field in fields]:
            for finding, trail in find(text):
                placed.add(finding.detector)
                self.act([finding], within(f"{place} {conceal(name.decode('latin-1'))[:64]}".strip(), trail))
        self.act([finding for finding, _ in findings if finding.detector not in placed], "head")
        return False


def _text(lines: list[bytes], fields: Fields) -> bytes:
    text = b"\n\n".join([*lines, *map(b": ".join, fields)])
    if text.lower().find(b"basic ") >= 0:
        return b"\n\n".join([text, *filter(None, (basic_credentials(value) for _, value in fields))])
    return text


def within(place: str, trail: tuple[str, ...]) -> str:
    return f"{place} ({' > '.join(trail)})" if trail else place


class BodyWatch:
    """Scans bytes as they are, and clears them as it goes."""

    __slots__ = ("_stream", "_watch", "_wire")

    def __init__(self, watch: Watch, *, wire: bool = False) -> None:
        self._stream = StreamScanner(watch.review.snapshot.scanner, watch.detectors)
        self._watch = watch
        self._wire = wire

    def feed(self, data: bytes) -> int:
        cleared, findings = self._stream.feed(data)
        if self._wire:  # these bytes may be forwarded before their line ends
            findings += self._stream.peek()
        if findings:
            self._act(findings)
        return cleared

    def finish(self) -> None:
        if findings := self._stream.finish():
            self._act(findings)

    def _act(self, findings: list[Finding]) -> None:
        self._watch.act(findings, "body")
