"""Keeps bound secrets, and anything shaped like a credential, from reaching the sandbox."""

from mitmproxy import http

from addons.watch import Watch
from broker.chain import review_of


class ResponseSecrets:
    name = "response_secrets"

    def responseheaders(self, flow: http.HTTPFlow) -> None:
        assert flow.response
        review, data = review_of(flow), flow.response.data
        watch = Watch(review, outbound=False)
        watch.head((("status line", data.reason),), data.headers.fields)
        review.inspect_response(watch.body())
        if review.response_inspection.encoded:
            review.inspect_response(watch.body(wire=True), wire=True)

    def response(self, flow: http.HTTPFlow) -> None:
        assert flow.response
        if trailers := flow.response.data.trailers:
            Watch(review_of(flow), outbound=False).head((), trailers.fields, "trailer")
