"""Works out where a request is going, and applies the deny and allow rules."""

from functools import lru_cache, partial

from mitmproxy import http

from broker.chain import Code, Denial, Review, review_of
from broker.chain.overrides import follow_overrides
from broker.policy.hosts import DEFAULT_PORTS, Target, split_authority
from broker.policy.model import Terms


class Destination:
    name = "destination"

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        review, data = review_of(flow), flow.request.data
        try:
            target = review.target = _target(review, data)
        except ValueError as error:
            raise Denial(Code.DESTINATION_DENIED, f"the destination is unclear: {error}") from None
        data.scheme, data.host, data.port = target.scheme.encode(), target.host, target.port
        bindings, method = review.snapshot.bindings, data.method.decode()
        if bindings.emulated:
            review.emulated = bindings.emulated_at(method, target)
        terms = review.terms = _judge(review, method, target)
        review.rule, review.limits = terms.rules[0].id if terms.rules else "", terms.limits
        if method == "POST" and review.snapshot.judge.minds_methods:
            follow_overrides(review, partial(_judge, review, target=target))


def _judge(review: Review, method: str, target: Target) -> Terms:
    if review.emulated:
        return review.snapshot.judge.not_denied(method, target)
    terms = review.snapshot.judge.request(method, target)
    if not terms.rules:
        review.would_deny(Code.EGRESS_DENIED)
    return terms


def _target(review: Review, data: http.RequestData) -> Target:
    host, path = review.request_values.get(b"host"), data.path.partition(b"?")[0]
    tunnel = review.tunnel
    hop = tunnel and (tunnel.authority, tunnel.tls, tunnel.sni)
    return Target(*_origin(data.scheme, data.authority, host, hop), path.decode(errors="surrogateescape"))


@lru_cache(maxsize=256)  # what does not raise is short
def _origin(
    url_scheme: bytes, url: bytes, header: bytes | None, tunnel: tuple[bytes, bool, str | None] | None
) -> tuple[str, str, int]:
    """Every name that the client gave must agree, or an allowed one could front for another."""
    first, tls, sni = tunnel or (url, False, None)
    scheme = url_scheme.decode("latin-1").lower()
    if tunnel:
        actual = "https" if tls else "http"
        if scheme not in ("", actual):
            raise ValueError(f"an {scheme} URL came over {actual}")
        scheme = actual
    elif not url:
        raise ValueError("a request to a proxy needs an absolute URL or CONNECT")
    if scheme not in DEFAULT_PORTS:
        raise ValueError(f"the scheme is {scheme}, not http or https")

    host, given_port = split_authority(first.decode())
    port = given_port or DEFAULT_PORTS[scheme]
    others = (
        ("the URL", url or None),
        ("Host", header),
        ("SNI", sni.encode() if sni and sni != host else None),
    )
    for label, other in others:
        if other is not None and split_authority(other.decode()) not in ((host, port), (host, None)):
            raise ValueError(f"{label} names {other.decode()}, but the request is for {first.decode()}")
    return scheme, host, port
