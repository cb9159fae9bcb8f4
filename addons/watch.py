"""What `dlp` and `response_secrets` share: scanning a head or a body, and acting on findings."""

from collections.abc import Callable, Iterable
from urllib.parse import unquote_to_bytes

from broker.chain import Code, Denial, Review
from broker.chain.messages import Fields
from broker.credentials.placeholders import basic_credentials
from broker.scan.findings import Finding, ScanError
from broker.scan.stream import StreamScanner

MAX_RECORDED = 20


class Watch:
    __slots__ = ("_action", "_code", "_detectors", "_review", "_side")

    def __init__(self, review: Review, *, outbound: bool) -> None:
        _, terms = review.allowed()
        self._review = review
        self._side = "request" if outbound else "response"
        self._code = Code.DLP_BLOCKED if outbound else Code.RESPONSE_SECRET_BLOCKED
        self._detectors = terms.dlp_detect if outbound else terms.responses_detect
        self._action = terms.dlp_action if outbound else terms.responses_action

    def head(self, lines: Iterable[tuple[str, bytes]], fields: Fields, kind: str = "header") -> None:
        """`lines` are the parts of the first line, by name. All is scanned at once unless there is a hit."""
        lines = list(lines)
        whole = b"\n".join([*(text for _, text in lines), *map(b": ".join, fields)])
        if self._judge(_readings(whole, fields), None):
            for place, text in lines:
                self._judge(_readings(text, ()), place)
            for field in fields:
                name = self._review.snapshot.scanner.mask(field[0].decode("latin-1"))
                self._judge(_readings(b": ".join(field), [field]), f"{kind} {name[:64]}")
            self._judge(_readings(whole, fields), "head")

    def body(self, *, wire: bool = False) -> "BodyWatch":
        return BodyWatch(StreamScanner(self._review.snapshot.scanner, self._detectors), self.act, wire)

    def _judge(self, data: bytes, place: str | None) -> bool:
        try:
            findings = self._review.snapshot.scanner.find(data, self._detectors)
        except ScanError as error:
            raise unscannable(error) from None
        if place:
            self.act(findings, place)
        return bool(findings)

    def act(self, findings: list[Finding], place: str) -> None:
        review, blocking = self._review, None
        for finding in findings:
            if finding.fingerprint in review.policy.dlp_ignore:
                continue
            self._record(finding, place)
            if finding.credential or self._action == "block":
                blocking = blocking or finding
            else:
                review.notes["wouldDeny"] = self._code.text
        if blocking:
            what = f"the secret of {blocking.credential!r}" if blocking.credential else blocking.detector
            raise Denial(self._code, f"found {what} in the {self._side} {place}")

    def _record(self, finding: Finding, place: str) -> None:
        recorded = self._review.notes.setdefault("findings", [])
        entry = {"detector": finding.detector, "place": f"{self._side} {place}"}
        if finding.fingerprint:
            entry["fingerprint"] = finding.fingerprint
        repeat = place == "head" and any(known["detector"] == finding.detector for known in recorded)
        if len(recorded) < MAX_RECORDED and entry not in recorded and not repeat:
            recorded.append(entry)


def _readings(text: bytes, fields: Fields) -> bytes:
    """`text`, followed by what its percent-escapes and Basic credentials stand for."""
    parts = [text]
    if b"%" in text:
        parts.append(unquote_to_bytes(text))
    if b"asic " in text or b"ASIC " in text:
        parts += filter(None, (basic_credentials(value) for _, value in fields))
    return b"\n\n".join(parts)


def unscannable(error: ScanError) -> Denial:
    return Denial(Code.DLP_POLICY_UNAVAILABLE, str(error), lasting=True)


class BodyWatch:
    __slots__ = ("_act", "_stream", "_wire")

    def __init__(self, stream: StreamScanner, act: Callable[[list[Finding], str], None], wire: bool) -> None:
        self._stream = stream
        self._act = act
        self._wire = wire

    def feed(self, data: bytes) -> int:
        try:
            cleared, findings = self._stream.feed(data)
            if self._wire:  # these bytes may be forwarded before their line ends
                findings += self._stream.peek()
        except ScanError as error:
            raise unscannable(error) from None
        if findings:
            self._act(findings, "body")
        return cleared

    def finish(self) -> None:
        try:
            findings = self._stream.finish()
        except ScanError as error:
            raise unscannable(error) from None
        if findings:
            self._act(findings, "body")
