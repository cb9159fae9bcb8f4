"""Keeps bound secrets, and anything shaped like a credential, from reaching the sandbox."""

from functools import partial
from urllib.parse import unquote_to_bytes

from mitmproxy import http

from addons.watch import BodyWatch, Watch
from broker.chain import review_of
from broker.chain.messages import trailers_of
from broker.scan.small import Located


class ResponseSecrets:
    name = "response_secrets"

    def responseheaders(self, flow: http.HTTPFlow) -> None:
        assert flow.response
        review, data = review_of(flow), flow.response.data
        watch = Watch(review, outbound=False)
        watch.head((("status line", data.reason),), data.headers.fields, "header", partial(_find, watch))
        review.inspect_response(BodyWatch(watch))
        if review.response_inspection.encoded:
            review.inspect_response(BodyWatch(watch, wire=True), wire=True)

    def responsetrailers(self, flow: http.HTTPFlow) -> None:
        watch = Watch(review_of(flow), outbound=False)
        watch.head((), trailers_of(flow.response).fields, "trailer", partial(_find, watch))


def _find(watch: Watch, text: bytes) -> list[Located]:
    if text.find(b"%") >= 0:
        text += b"\n\n" + unquote_to_bytes(text)
    return [(finding, ()) for finding in watch.review.snapshot.scanner.find(text, watch.detectors)]
