"""A denial as the sandbox sees it. Nothing here reads the reason."""

import re

import msgspec
from mitmproxy import http

from broker.chain.messages import make_response
from broker.chain.review import Review
from broker.codes import Code, Denial

# By HTTP status: INVALID_ARGUMENT, UNAUTHENTICATED, PERMISSION_DENIED, RESOURCE_EXHAUSTED,
# UNAVAILABLE and DEADLINE_EXCEEDED. Anything else is INTERNAL.
_GRPC_STATUS = {400: 3, 401: 16, 403: 7, 413: 8, 429: 8, 502: 14, 503: 14, 504: 4}
_DATA_LINE = re.compile(rb"\n(?:\xef\xbb\xbf)?data")  # the stream may open with a byte order mark
_TELLING_BYTES = 7  # of a line, to match that


def status_at_proxy(code: Code) -> int:
    return 407 if code is Code.UNAUTHORIZED else code.status


class Refusal:
    def __init__(self, review: Review, denial: Denial) -> None:
        self.code = denial.code
        repeatable = not review.sent or review.is_safe_to_repeat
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
        content = self._envelope + b"\n"  # so that a terminal's next line starts afresh
        fields = [(b"Content-Type", b"application/json"), (b"Content-Length", b"%d" % len(content))]
        if status == 407:
            fields.append((b"Proxy-Authenticate", b'Basic realm="egress-broker"'))
        response = make_response(status, self.code.text.encode(), b"HTTP/1.1", fields + self._fields)
        response.data.content = content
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
        """A server-sent event, for a point in the stream at which no line or data is pending."""
        return b"event: error\ndata: " + self._envelope + b"\n\n"


class EventPosition:
    """Where a client stands in a stream of server-sent events, so that a denial can be added anywhere."""

    _line = b""  # the start of the unfinished line
    _has_data = False  # the unfinished event has a data line
    _after_cr = False

    def advance(self, data: bytes) -> None:
        if data.endswith(b"\n\n"):
            self._line, self._has_data, self._after_cr = b"", False, False
            return
        rest = data.removeprefix(b"\n") if self._after_cr else data
        self._after_cr = data.endswith(b"\r")
        lines = b"\n" + self._line + rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        blank = lines.rfind(b"\n\n")
        self._has_data = (self._has_data and blank < 0) or bool(_DATA_LINE.search(lines, blank + 1))
        self._line = lines.rpartition(b"\n")[2][:_TELLING_BYTES]

    def break_off(self) -> bytes:
        """What to send so that the next event stands alone.

        Data lines cannot be taken back, and would join the next event's. So they are dispatched
        under a type of their own, which no listener takes for the event that they were part of.
        """
        return (b"\n" if self._line else b"") + (b"event: incomplete\n\n" if self._has_data else b"")
