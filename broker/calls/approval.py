"""What a person is shown of a destructive request, which is also what their approval covers."""

import fnmatch
import hashlib
from collections.abc import Sequence

import msgspec

from broker.calls.messages import SHOWN_BYTES, Pending
from broker.chain import Review
from broker.chain.messages import by_name

# Any other header can change what a request does, so it is shown and compared.
_LEFT_OUT = (
    *("host", "content-length"),  # the URL and the body say the same
    *("authorization", "cookie"),  # signatures and sessions; the credentials' names are compared instead
    *("date", "x-amz-date", "x-goog-date", "x-ms-date"),
    *("*idempotency-key", "*idempotency-token", "*request-id", "*correlation-id", "amz-sdk-*"),
    *("traceparent", "tracestate", "baggage", "b3", "x-b3-*", "*-trace", "*-trace-id", "*-trace-context"),
    *("*user-agent", "x-goog-api-client", "x-stripe-client-telemetry", "kubectl-session"),
)


def _compared(review: Review, varying: Sequence[str]) -> dict[bytes, bytes]:
    fields = {
        name: value
        for name, value in review.request_values.items()
        if not any(fnmatch.fnmatchcase(name.decode(), pattern) for pattern in (*_LEFT_OUT, *varying))
    }
    if trailers := review.flow.request.data.trailers:
        fields |= {name + b" (trailer)": value for name, value in by_name(trailers.fields).items()}
    return dict(sorted(fields.items()))


def describe(review: Review, varying: Sequence[str]) -> Pending:
    """`varying` are further headers to leave out."""
    data, fields = review.flow.request.data, _compared(review, varying)
    url = review.allowed()[0].origin.encode() + data.path
    head = [data.method, url, list(fields.items()), sorted(review.wanted)]
    digest, start = hashlib.sha256(msgspec.json.encode(head)), b""
    for piece in review.body.pieces():
        digest.update(piece)
        start += piece[: SHOWN_BYTES - len(start)]
    return Pending(
        request=digest.hexdigest(),
        method=data.method.decode(),
        url=url.decode(errors="replace"),
        body=start.decode(errors="replace"),
        body_bytes=review.body.size,
        headers={name.decode(): value.decode(errors="replace") for name, value in fields.items()},
    )
