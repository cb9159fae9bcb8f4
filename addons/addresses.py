"""Vets the addresses that a name resolved to. The host connects to these and to no others."""

from collections.abc import Callable

from mitmproxy import http

from broker.chain import Code, Denial, review_of


class Addresses:
    name = "addresses"

    def __init__(self, is_own: Callable[[str, int], bool]) -> None:
        self._is_own = is_own

    def request(self, flow: http.HTTPFlow) -> None:
        review = review_of(flow)
        target, terms = review.allowed()
        for method in (flow.request.data.method.decode(), *review.overrides):
            review.snapshot.judge.addresses(method, target, terms, review.addresses)
        for address in review.addresses:
            if self._is_own(address, target.port):
                raise Denial(Code.DESTINATION_DENIED, f"port {target.port} of {address} is the broker's own")
