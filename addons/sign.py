"""Signs the copy of a request that leaves for AWS, and keeps that signature from coming back."""

import hashlib
from functools import partial

from mitmproxy import http
from msgspec.structs import replace

from broker.chain import Code, Denial, Review, review_of
from broker.chain.messages import by_name, trailers_of
from broker.credentials import aws
from broker.policy.model import Aws, Credential

_HEX = b"0123456789abcdef"


class Sign:
    name = "sign"

    def serves(self, credential: Credential) -> bool:
        return isinstance(credential.provider, Aws)

    def request(self, flow: http.HTTPFlow) -> None:
        review = review_of(flow)
        if not review.signer:
            return
        outbound, name = review.outbound, review.signer
        settings = review.policy.credentials[name].provider
        assert outbound and isinstance(settings, Aws)
        try:
            intent = aws.intent_of(outbound.path, by_name(outbound.fields))
            _check(settings, intent, review)
            value, digest = review.snapshot.slots[name].value(), partial(_digest, review)
            fields, review.signature = aws.sign(
                value, intent, outbound.method, outbound.authority, outbound.fields, digest
            )
        except ValueError as error:
            why = "a part of it is not UTF-8" if isinstance(error, UnicodeError) else error
            raise Denial(
                Code.CREDENTIAL_PLACEMENT_DENIED, f"credential {name!r} cannot sign this: {why}"
            ) from None
        review.outbound = replace(outbound, path=intent.target, fields=fields)

    def responseheaders(self, flow: http.HTTPFlow) -> None:
        assert flow.response
        review, data = review_of(flow), flow.response.data
        if review.signature:
            _Echo(review).feed(b" ".join([data.reason, *map(b" ".join, data.headers.fields)]))
            review.inspect_response(_Echo(review))

    def responsetrailers(self, flow: http.HTTPFlow) -> None:
        if (review := review_of(flow)).signature:
            _Echo(review).feed(b" ".join(map(b" ".join, trailers_of(flow.response).fields)))


def _check(settings: Aws, intent: aws.Intent, review: Review) -> None:
    if settings.services and intent.service not in settings.services:
        raise ValueError(f"its `services` do not list {intent.service}")
    if settings.regions and intent.region not in settings.regions:
        raise ValueError(f"its `regions` do not list {intent.region}")
    if review.streaming and not intent.payload:
        raise ValueError("its body is a stream, which cannot be hashed ahead")


def _digest(review: Review) -> str:
    """What the sandbox says stands if the body leaves as it came. AWS checks it."""
    assert review.outbound
    claimed = review.request_values.get(b"x-amz-content-sha256", b"")
    if len(claimed) == 64 and not claimed.strip(_HEX) and not (review.spots or review.redactions):
        return claimed.decode()
    digest = hashlib.sha256()
    for piece in review.outbound.body() if review.outbound.body else ():
        digest.update(piece)
    return digest.hexdigest()


class _Echo:
    """With the signature, anyone could send the request again for some minutes, past the broker."""

    def __init__(self, review: Review) -> None:
        self._review = review
        self._held = b""

    def feed(self, data: bytes) -> int:
        window, signature = self._held + data, self._review.signature
        if window.find(signature) >= 0:
            reason = f"found the signature of {self._review.signer!r} in the response; S3 quotes a wrong one"
            raise Denial(Code.RESPONSE_SECRET_BLOCKED, reason)
        end = window[1 - len(signature) :]
        self._held = end[len(end.rstrip(_HEX)) :]  # any hex, so that what is held tells nothing
        return len(window) - len(self._held)

    def finish(self) -> None:
        self._held = b""
