"""Writes the copy of a request that leaves, with secrets in place of placeholders.

The flow keeps its placeholders, so no other addon, log or record can see a secret.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import lru_cache, partial

from mitmproxy import http

from broker.chain import Code, Denial, Review, review_of
from broker.chain.messages import with_length, without
from broker.chain.review import Outbound
from broker.credentials.placeholders import splice
from broker.policy.addresses import all_loopback
from broker.policy.hosts import Target
from broker.scan.codings import decoder_for
from broker.scan.findings import Edit

_UPLOADS = (b"POST", b"PUT", b"PATCH")

type _Fields = list[tuple[bytes, bytes]]


class Substitute:
    name = "substitute"

    def request(self, flow: http.HTTPFlow) -> None:
        review, data = review_of(flow), flow.request.data
        target, _ = review.allowed()
        path, fields = data.path, without(data.headers.fields, (b"host",))
        if review.head_has_placeholder:
            finder, lookup = review.snapshot.finder, partial(_secret, review)
            path = finder.fill_target(path, lookup)
            fields = finder.fill_headers(fields, lookup)

        body, declared = None, b"content-length" in review.request_values
        if not review.streaming and (review.body.size or declared or data.method in _UPLOADS):
            body, fields = _content(review, fields)
        review.outbound = Outbound(
            data.method,
            data.scheme,
            _authority(review.request_values.get(b"host") or data.authority, *target[:3]),
            path,
            fields,
            body,
            data.trailers.fields if data.trailers else None,
        )

    def websocket_message(self, flow: http.HTTPFlow) -> None:
        assert flow.websocket
        review, message = review_of(flow), flow.websocket.messages[-1]
        if message.from_client and (review.spots or review.redactions) and not message.dropped:
            review.outbound_message = b"".join(splice([message.content], _edits(review)))


def _content(review: Review, fields: _Fields) -> tuple[Callable[[], Iterator[bytes]] | None, _Fields]:
    """The body as it leaves, and the fields that describe it."""
    body, length = review.body.pieces, review.body.size
    if review.spots or review.redactions:
        # The body leaves decoded: compressing a secret beside the sandbox's text would leak it by size.
        edits = _edits(review)
        body = partial(_filled_body, review, edits)
        length = review.request_inspection.decoded + sum(len(new) - end + start for start, end, new in edits)
        fields = without(fields, (b"content-encoding",))
    if int(review.request_values.get(b"content-length", -1)) != length:
        fields = with_length(fields, length)
    return body if length else None, fields


@lru_cache(maxsize=256)
def _authority(as_sent: bytes, scheme: str, host: str, port: int) -> bytes:
    """A signature may cover `Host`, so a plain spelling is kept. An odd one is made canonical."""
    canonical = Target(scheme, host, port, "").authority.encode()
    plain = as_sent == canonical or as_sent.lower() in (canonical, b"%s:%d" % (canonical, port))
    return as_sent if plain else canonical


def _secret(review: Review, name: str, _placements: tuple[str, ...] = ()) -> bytes:
    """For AWS keys it is the key's id. The secret key only signs, at the next stage."""
    value = review.snapshot.slots[name].value()
    if name not in review.credentials:
        target, _ = review.allowed()
        if target.scheme != "https" and (
            review.policy.network.parent_proxy or not all_loopback(review.addresses)
        ):
            raise Denial(
                Code.CREDENTIAL_PLACEMENT_DENIED, f"credential {name!r} would travel over plain http"
            )
        review.credentials.append(name)
    if value.key_id:
        review.signer = name
    return value.key_id.encode() or value.secret


def _edits(review: Review) -> list[Edit]:
    """Secrets for placeholders, and markers for findings. Where the two overlap, the finding goes."""
    assert review.escape
    edits, ends = list(review.redactions), [edit.end for edit in review.redactions]
    escaped: dict[str, bytes] = {}
    for spot in review.spots:
        following = bisect_right(ends, spot.start)
        if following < len(ends) and review.redactions[following].start < spot.end:
            continue
        if spot.name not in escaped:
            escaped[spot.name] = review.escape(_secret(review, spot.name))
        edits.append(Edit(spot.start, spot.end, escaped[spot.name]))
    return sorted(edits)


def _filled_body(review: Review, edits: list[Edit]) -> Iterator[bytes]:
    pieces = review.body.pieces()
    if decoder := decoder_for(review.request_inspection.encoding):
        pieces = (piece for encoded in review.body.pieces() for piece in decoder.feed(encoded))
    return splice(pieces, edits)
