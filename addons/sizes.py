"""Size limits. A declared length is judged at once; the inspection counts the bytes as they come."""

import math

from mitmproxy import http

from broker.chain import Code, Denial, Review, review_of
from broker.chain.inspection import Inspection
from broker.chain.messages import has_body


def _limit(inspection: Inspection, most: float, review: Review) -> None:
    limits, inspection.limited_by = review.limits, review.stage
    inspection.most_sent = most
    inspection.most_decoded = most if inspection.is_plain else min(most, limits.scan_bytes)
    inspection.largest_message = limits.message_bytes


class RequestSize:
    name = "request_size"

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        review = review_of(flow)
        limits = review.limits
        declared = int(review.request_values.get(b"content-length", 0))
        bodiless = flow.request.data.method in (b"GET", b"HEAD")
        review.bodiless = bodiless and not review.websocket
        if declared and bodiless:
            raise _unwanted_body(flow)
        if declared > limits.request_bytes:
            raise Denial(
                Code.REQUEST_TOO_LARGE,
                f"the body is {declared} bytes, and limits.request_bytes is {limits.request_bytes}",
            )
        _limit(review.request_inspection, limits.request_bytes, review)

    def request(self, flow: http.HTTPFlow) -> None:
        if review_of(flow).body.size and flow.request.data.method in (b"GET", b"HEAD"):
            raise _unwanted_body(flow)


def _unwanted_body(flow: http.HTTPFlow) -> Denial:
    return Denial(Code.REQUEST_INVALID, f"a {flow.request.method} request cannot have a body")


class ResponseSize:
    name = "response_size"

    def responseheaders(self, flow: http.HTTPFlow) -> None:
        assert flow.response
        review = review_of(flow)
        most = review.limits.response_bytes
        if most is not None and has_body(flow.request.data.method, flow.response.data.status_code):
            declared = int(review.response_values.get(b"content-length", 0))
            if declared > most:
                raise Denial(
                    Code.RESULT_TOO_LARGE,
                    f"the body is {declared} bytes, and limits.response_bytes is {most}",
                )
        _limit(review.response_inspection, math.inf if most is None else most, review)
