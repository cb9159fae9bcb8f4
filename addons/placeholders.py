"""Checks that each placeholder is bound, and stands where its credential may go."""

from functools import partial

from mitmproxy import http

from broker.chain import Code, Denial, Review, review_of
from broker.chain.messages import Fields
from broker.chain.overrides import blaming_the_field
from broker.credentials import placeholders
from broker.credentials.placeholders import BodySearch, Spot
from broker.policy.bindings import is_for, out_of_scope
from broker.policy.model import Credential

MAX_IN_BODY = 10_000


class Placeholders:
    name = "placeholders"

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        review, data = review_of(flow), flow.request.data
        target, terms = review.allowed()
        review.head_has_placeholder, review.spots, review.wanted = False, (), {}
        finder, check = review.snapshot.finder, partial(_check_head, review)
        finder.fill(target.host.encode(), ("the host name",), check)
        finder.fill_target(data.path, check)
        finder.fill_headers(data.headers.fields, check)
        if review.bodiless:
            return

        # A secret of another length would break the framing of these.
        inspection = review.request_inspection
        fixed = inspection.encoded and (inspection.framed or b"aws-chunked" in inspection.encoding.lower())
        review.escape = (
            None if fixed else placeholders.escape_for(review.request_values.get(b"content-type", b""))
        )
        if terms.body_placeholders == "check":
            review.inspect_request(_Body(review))

    def request(self, flow: http.HTTPFlow) -> None:
        review = review_of(flow)
        if trailers := flow.request.data.trailers:
            _deny_in_trailers(review, trailers.fields)
        for method in review.overrides:
            with blaming_the_field(method):
                for credential in review.wanted.values():
                    _check_scope(review, credential, method)


def _deny_in_trailers(review: Review, fields: Fields) -> None:
    for name, value in fields:
        review.snapshot.finder.fill(name + b": " + value, ("a trailer",), partial(_check_head, review))


def _check_head(review: Review, name: str, placements: tuple[str, ...]) -> bytes:
    _check(review, name, placements)
    review.head_has_placeholder = True
    return b""


def _check(review: Review, name: str, placements: tuple[str, ...]) -> None:
    target, terms = review.allowed()
    credential = review.policy.credentials.get(name)
    hint = "; to send it as plain text, set body_placeholders: text" if placements == ("body",) else ""
    if credential is None or not review.snapshot.slots[name].is_bound:
        why = "is optional and has no value" if credential else "is not defined"
        raise Denial(
            Code.UNKNOWN_CREDENTIAL_PLACEHOLDER, f"credential {name!r} in {placements[0]} {why}{hint}"
        )
    if not is_for(credential, target, terms):
        raise Denial(
            Code.CREDENTIAL_PLACEMENT_DENIED, f"credential {name!r} is not for {target.origin}{hint}"
        )
    if credential.methods or credential.paths:
        _check_scope(review, credential, review.flow.request.method, hint)
    if credential.auth.isdisjoint(placements):
        permitted = ", ".join(sorted(credential.auth))
        hint += "; presign with Signature Version 4" * (placements == ("query:AWSAccessKeyId",))
        raise Denial(
            Code.CREDENTIAL_PLACEMENT_DENIED,
            f"credential {name!r} is in {placements[0]}, and its auth is [{permitted}]{hint}",
        )
    review.wanted[name] = credential


def _check_scope(review: Review, credential: Credential, method: str, hint: str = "") -> None:
    if why := out_of_scope(credential, method, review.allowed()[0]):
        raise Denial(Code.CREDENTIAL_PLACEMENT_DENIED, f"credential {credential.name!r} {why}{hint}")


class _Body:
    """Leaves the placeholders of each body or message in `review.spots`."""

    def __init__(self, review: Review) -> None:
        self._review = review
        self._search: BodySearch | None = None
        self._spots: list[Spot] = []

    def feed(self, data: bytes) -> int:
        self._search = self._search or BodySearch(self._review.snapshot.finder)
        for spot in self._search.feed(data):
            self._accept(spot)
        return 0

    def finish(self) -> None:
        for spot in self._search.finish() if self._search else ():
            self._accept(spot)
        self._review.spots, self._spots = self._spots, []

    def _accept(self, spot: Spot) -> None:
        _check(self._review, spot.name, spot.placements if self._review.escape else ("a binary message",))
        self._spots.append(spot)
        if len(self._spots) > MAX_IN_BODY:
            raise Denial(Code.REQUEST_TOO_LARGE, f"the body has more than {MAX_IN_BODY} placeholders")
