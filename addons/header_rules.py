"""Denies forbidden headers, and drops those that belong to one hop or to the broker."""

from mitmproxy import http

from broker.chain import Code, Denial, Review, review_of
from broker.chain.messages import (
    STRUCTURAL,
    Fields,
    by_name,
    hop_by_hop,
    is_length,
    make_response,
    tokens,
    trailers_of,
    without,
)

# An upstream is offered only encodings that can be scanned as they stream.
_STREAMABLE = (b"gzip", b"deflate", b"br", b"identity")
_OFFERS = {
    b"accept-encoding": _STREAMABLE,
    b"connect-accept-encoding": _STREAMABLE,
    b"grpc-accept-encoding": (b"gzip", b"deflate", b"identity"),
}
_UPGRADE = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
# What the broker answers when it is the last hop that Max-Forwards allows. It reflects no request.
_AS_LAST_HOP = {b"OPTIONS": 200, b"TRACE": 501}
_COUNTED = "egress_hop_counted"


class HeaderRules:
    name = "headers"

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        review, headers = review_of(flow), flow.request.data.headers
        values = review.request_values
        _deny_forbidden(review, headers.fields, "header")
        if review.tunnel:
            _deny_forbidden(review, review.tunnel.fields, "CONNECT header")
        dropped = hop_by_hop(values)
        added = []
        if b"expect" in values:
            dropped.add(b"expect")  # the host has answered it
        if b"te" in values and b"trailers" in tokens(values[b"te"]):
            added.append((b"TE", b"trailers"))
        if review.websocket:
            dropped.add(b"sec-websocket-extensions")  # so that messages are never compressed
            added += _UPGRADE
        for name, scannable in _OFFERS.items():
            if name in values and name not in dropped and values[name] not in scannable:
                offers = tokens(values[name])
                kept = [offer for offer in offers if offer.partition(b";")[0].strip() in scannable]
                if kept != offers:
                    dropped.add(name)
                    added.append((name.title(), b", ".join(kept) or b"identity"))
        if dropped:
            headers.fields = (*without(headers.fields, dropped), *added)
        if b"max-forwards" in values and b"max-forwards" not in dropped:
            _count_this_hop(review, values[b"max-forwards"])

    def requesttrailers(self, flow: http.HTTPFlow) -> None:
        review, trailers = review_of(flow), trailers_of(flow.request)
        _deny_forbidden(review, trailers.fields, "trailer")
        _clean_trailers(trailers, review.request_values)

    def responseheaders(self, flow: http.HTTPFlow) -> None:
        assert flow.response
        data, values = flow.response.data, review_of(flow).response_values
        status, dropped = data.status_code, _not_for_the_sandbox(values)
        # RFC 9110 8.6, which HTTP/2 clients enforce. They do put up with the common zero on a 204.
        if status < 200 or (status == 204 and values.get(b"content-length", b"0") != b"0"):
            dropped.add(b"content-length")
        if dropped:
            upgrade = _UPGRADE if status == 101 else []
            data.headers.fields = (*without(data.headers.fields, dropped), *upgrade)

    def responsetrailers(self, flow: http.HTTPFlow) -> None:
        _clean_trailers(trailers_of(flow.response), review_of(flow).response_values)


def _count_this_hop(review: Review, hops: bytes) -> None:
    """RFC 9110 7.6.2. A request in a tunnel is addressed to the upstream, so there the broker is no hop."""
    flow = review.flow
    status = _AS_LAST_HOP.get(flow.request.data.method)
    again = flow.metadata.get(_COUNTED)  # a head is checked a second time if an addon changes it
    flow.metadata[_COUNTED] = True
    if again or review.tunnel or not status or not is_length(hops):
        return
    if left := int(hops):
        flow.request.headers["Max-Forwards"] = str(left - 1)
    else:
        flow.response = make_response(status, b"", b"HTTP/1.1", ())
        flow.response.data.content = b""
        review.answered_by = HeaderRules.name


def _deny_forbidden(review: Review, fields: Fields, kind: str) -> None:
    if (name := review.snapshot.judge.first_forbidden(fields)) is not None:
        text = name.decode("latin-1")
        raise Denial(Code.HEADER_DENIED, f"the {kind} {text} is forbidden; headers.permit can allow it")


def _not_for_the_sandbox(values: dict[bytes, bytes]) -> set[bytes]:
    names = hop_by_hop(values)
    # Without X-Egress-*, an upstream cannot pass its own answer off as the broker's.
    if b" ".join(values).find(b"x-egress-") >= 0:
        names.update(name for name in values if name.startswith(b"x-egress-"))
    return names


def _clean_trailers(trailers: http.Headers, head: dict[bytes, bytes]) -> None:
    # RFC 9110 6.5.1. A peer that merged a structural trailer into the head would read it another way.
    dropped = _not_for_the_sandbox(by_name(trailers.fields)) | STRUCTURAL
    dropped.update(tokens(head.get(b"connection", b"")))  # RFC 9110 7.6.1 covers trailers too
    trailers.fields = tuple(without(trailers.fields, dropped))
