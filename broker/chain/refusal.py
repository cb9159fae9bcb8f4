"""A denial as the sandbox sees it. Nothing here reads the reason."""

import msgspec
from mitmproxy import http

from broker.chain.messages import SAFE_METHODS, make_response
from broker.chain.review import Review
from broker.codes import Code, Denial

# By HTTP status: INVALID_ARGUMENT, UNAUTHENTICATED, PERMISSION_DENIED, RESOURCE_EXHAUSTED,
# UNAVAILABLE and DEADLINE_EXCEEDED. Anything else is INTERNAL.
_GRPC_STATUS = {400: 3, 401: 16, 403: 7, 413: 8, 429: 8, 502: 14, 503: 14, 504: 4}


def status_at_proxy(code: Code) -> int:
    return 407 if code is Code.UNAUTHORIZED else code.status


class Refusal:
    def __init__(self, review: Review, denial: Denial) -> None:
        self.code = denial.code
        repeatable = not review.sent or review.flow.request.data.method in SAFE_METHODS
        self._envelope = msgspec.json.encode(denial.envelope(repeatable))
        self._fields = [
            (b"X-Egress-Error", denial.code.text.encode()),
            (b"X-Egress-Request-Id", review.flow.id.encode()),
            (b"X-Egress-Sent", b"true" if review.sent else b"false"),
            (b"X-Should-Retry", b"true" if denial.retryable(repeatable) else b"false"),
        ]
        if denial.retry_after is not None:
            self._fields.append((b"Retry-After", b"%d" % denial.retry_after))

    def response(self) -> http.Response:
        status = status_at_proxy(self.code)
        fields = [(b"Content-Type", b"application/json"), (b"Content-Length", b"%d" % len(self._envelope))]
        if status == 407:
            fields.append((b"Proxy-Authenticate", b'Basic realm="egress-broker"'))
        response = make_response(status, self.code.text.encode(), b"HTTP/1.1", fields + self._fields)
        response.data.content = self._envelope
        return response

    def grpc_trailers(self) -> list[tuple[bytes, bytes]]:
        return [
            (b"grpc-status", b"%d" % _GRPC_STATUS.get(self.code.status, 13)),
            (b"grpc-message", f"{self.code}: {self.code.message}".encode()),
            *self._fields,
        ]

    def grpc_response(self) -> http.Response:
        """What gRPC calls a trailers-only response."""
        fields = [(b"content-type", b"application/grpc"), *self.grpc_trailers()]
        response = make_response(200, b"", b"HTTP/2.0", fields)
        response.data.content = b""
        return response

    def event(self) -> bytes:
        """A server-sent event. It takes over any event under way, so that half of one is never dispatched."""
        return b"event: error\ndata: " + self._envelope + b"\n\n"
