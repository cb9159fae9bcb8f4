"""Outbound data loss prevention: nothing that a detector matches may leave, however it is encoded."""

from collections.abc import Iterator

from mitmproxy import http

from addons.watch import BodyWatch, Watch, within
from broker.chain import Code, Denial, Review, review_of
from broker.chain.inspection import SlowInspector
from broker.chain.messages import STRUCTURAL
from broker.credentials import placeholders
from broker.scan.findings import Finding
from broker.scan.redaction import Redactor
from broker.scan.search import Search
from broker.scan.small import SmallSearch
from broker.scan.stream import StreamScanner

MAX_REDACTIONS = 10_000
# Formats with length prefixes, which a replacement of another length would break.
_BINARY_TYPES = (b"octet-stream", b"protobuf", b"grpc", b"msgpack", b"cbor", b"x-git-", b"pdf", b"thrift")
_DIGESTS = (b"content-md5", b"digest", b"content-digest", b"x-amz-content-sha256")


class Dlp:
    name = "dlp"

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        review = review_of(flow)
        review.redactions = ()
        if review.bodiless:
            return
        watch = Watch(review, outbound=True)
        review.inspect_request(_Body(watch))
        if review.request_inspection.encoded:
            review.inspect_request(_Wire(watch), wire=True)

    def request(self, flow: http.HTTPFlow) -> None:
        review, data = review_of(flow), flow.request.data
        watch = Watch(review, outbound=True)
        if watch.action == "redact":
            _redact_head(watch, data)
        path, _, query = data.path.partition(b"?")
        host = review.tunnel.authority if review.tunnel else data.authority
        # Data in a host name is cut into labels, and a query may spell a space as a plus.
        names = b" ".join({host, data.authority or host, review.request_values.get(b"host", host)})
        lines = (
            ("method", data.method),
            ("host", names + b" " + names.replace(b".", b"")),
            ("path", path),
            ("query", query + b"\n\n" + query.replace(b"+", b"%20") if query.find(b"+") >= 0 else query),
        )
        find = SmallSearch(review.snapshot.scanner, watch.detectors, review.limits.scan_bytes).find
        clean = watch.head(lines, data.headers.fields, "header", find)
        review.head_is_clean = clean and watch.detectors >= review.snapshot.scanner.everything
        if data.trailers:
            watch.head((), data.trailers.fields, "trailer", find)


def _redactor(watch: Watch, syntax: str, place: str) -> Redactor:
    def wanted(finding: Finding) -> bool:
        if finding.credential:  # it may have a token's shape too, and must not just be taken out
            watch.act([finding], place)
        return watch.counts(finding)

    return Redactor(
        StreamScanner(watch.review.snapshot.scanner, watch.detectors, by_line=False), syntax, wanted
    )


def _redact_head(watch: Watch, data: http.RequestData) -> None:
    """Only values change. With another name or path, it would be a request that no rule has judged."""

    def redact(value: bytes, syntax: str, place: str) -> bytes:
        redactor = _redactor(watch, syntax, place)
        value = redactor.feed(value) + redactor.finish()
        for finding in redactor.replaced:
            watch.record(finding, place, redacted=True)
        return value

    path, mark, query = data.path.partition(b"?")
    parameters = (parameter.partition(b"=") for parameter in query.split(b"&"))
    data.path = (
        path
        + mark
        + b"&".join(name + sign + redact(value, "form", "query") for name, sign, value in parameters)
    )
    data.headers.fields = tuple(
        (name, value if name.lower() in STRUCTURAL else redact(value, "text", "headers"))
        for name, value in data.headers.fields
    )


def _syntax(review: Review) -> str | None:
    """Of the body or the current message. None if nothing in it can be replaced."""
    content_type = review.request_values.get(b"content-type", b"").lower()
    if not review.request_values.keys().isdisjoint(_DIGESTS):
        return None
    if review.escape is None or any(name in content_type for name in _BINARY_TYPES):
        return None
    if review.escape is placeholders.for_json:
        return "json"
    return "form" if review.escape is placeholders.for_query else "text"


class _Body(SlowInspector):
    """Under `redact`, what is searched is the body as it will leave, so whatever remains in it blocks."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._search: Search | None = None
        self._redactor: Redactor | None = None

    def feeding(self, data: bytes) -> Iterator[None]:
        watch, review = self._watch, self._watch.review
        if self._search is None:
            syntax = _syntax(review)
            self._search = Search(
                review.snapshot.scanner,
                watch.detectors,
                self._report,
                review.limits.scan_bytes,
                form=review.escape is placeholders.for_query,
            )
            self._redactor = _redactor(watch, syntax, "body") if syntax and watch.action == "redact" else None
        if self._redactor:
            data = self._redactor.feed(data)
            if len(self._redactor.edits) > MAX_REDACTIONS:
                raise Denial(Code.DLP_BLOCKED, f"the body has more than {MAX_REDACTIONS} findings to redact")
        return self._search.feed(data, unpacked=not review.request_inspection.is_plain)

    def finishing(self) -> Iterator[None]:
        watch, search, redactor = self._watch, self._search, self._redactor
        self._search = self._redactor = None
        watch.review.redactions = ()
        if search and redactor:
            yield from search.feed(redactor.finish())
            if redactor.binary:
                watch.act(redactor.replaced, "body")
            for finding in redactor.replaced:
                watch.record(finding, "body", redacted=True)
            watch.review.redactions = redactor.edits
        if search:
            yield from search.finish()

    def _report(self, findings: list[Finding], trail: tuple[str, ...]) -> None:
        self._watch.act(findings, within("body", trail))


class _Wire(BodyWatch):
    """Encoded bytes have room for text of their own, such as gzip's file name."""

    def __init__(self, watch: Watch) -> None:
        super().__init__(watch)
        self._findings: list[Finding] = []

    def _act(self, findings: list[Finding]) -> None:
        self._findings = (self._findings + list(filter(self._watch.counts, findings)))[:MAX_REDACTIONS]
        self._watch.act([finding for finding in findings if finding.credential], "body")

    def finish(self) -> None:
        super().finish()
        findings, self._findings = self._findings, []
        if not self._watch.review.redactions:  # a redacted body leaves decoded, without these bytes
            self._watch.act(findings, "body")
