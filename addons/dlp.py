"""Outbound data loss prevention: nothing that a detector matches may leave."""

from mitmproxy import http

from addons.watch import Watch
from broker.chain import review_of


class Dlp:
    name = "dlp"

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        review = review_of(flow)
        watch = Watch(review, outbound=True)
        review.inspect_request(watch.body())
        if review.request_inspection.encoded:
            review.inspect_request(watch.body(wire=True), wire=True)

    def request(self, flow: http.HTTPFlow) -> None:
        review, data = review_of(flow), flow.request.data
        watch = Watch(review, outbound=True)
        path, _, query = data.path.partition(b"?")
        host = (review.tunnel.authority if review.tunnel else b"") + b" " + data.authority
        lines = (("method", data.method), ("host", host), ("path", path), ("query", query))
        watch.head(lines, data.headers.fields)
        if data.trailers:
            watch.head((), data.trailers.fields, "trailer")
