"""Works out where a request is going, and applies the deny and allow rules."""

from mitmproxy import http

from broker.chain import Code, Denial, Review, review_of
from broker.policy.hosts import DEFAULT_PORTS, Target, split_authority


class Destination:
    name = "destination"

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        review, data = review_of(flow), flow.request.data
        try:
            target = review.target = _target(review, data)
        except ValueError as error:
            raise Denial(Code.DESTINATION_DENIED, f"the destination is unclear: {error}") from None
        data.scheme, data.host, data.port = target.scheme.encode(), target.host, target.port
        snapshot, method = review.snapshot, data.method.decode()
        if snapshot.bindings.emulated:
            review.emulated = snapshot.bindings.emulated_at(method, target)
        judge = snapshot.judge.not_denied if review.emulated else snapshot.judge.request
        terms = review.terms = judge(method, target)
        review.rule, review.limits = terms.rules[0].id if terms.rules else "", terms.limits
        if not terms.rules and not review.emulated:
            review.would_deny(Code.EGRESS_DENIED)


def _target(review: Review, data: http.RequestData) -> Target:
    """Every name that the client gave must agree, or an allowed one could front for another."""
    tunnel = review.tunnel
    scheme = data.scheme.decode("latin-1").lower()
    if tunnel:
        actual = "https" if tunnel.tls else "http"
        if scheme not in ("", actual):
            raise ValueError(f"an {scheme} URL came over {actual}")
        scheme = actual
    elif not data.authority:
        raise ValueError("a request to a proxy needs an absolute URL or CONNECT")
    if scheme not in DEFAULT_PORTS:
        raise ValueError(f"the scheme is {scheme}, not http or https")

    first = tunnel.authority if tunnel else data.authority
    host, given_port = split_authority(first.decode())
    port = given_port or DEFAULT_PORTS[scheme]
    others = (
        ("the URL", data.authority or first),
        ("Host", review.request_values.get(b"host", first)),
        ("SNI", tunnel.sni.encode() if tunnel and tunnel.sni and tunnel.sni != host else first),
    )
    for label, other in others:
        if other != first and split_authority(other.decode()) not in ((host, port), (host, None)):
            raise ValueError(f"{label} names {other.decode()}, but the request is for {first.decode()}")
    return Target(scheme, host, port, data.path.partition(b"?")[0].decode(errors="surrogateescape"))
