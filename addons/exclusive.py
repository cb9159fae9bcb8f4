"""Refuses a credential that the sandbox brought, so that data cannot go to somebody else's account."""

from mitmproxy import http

from broker.chain import Code, Denial, Review, review_of
from broker.chain.messages import without
from broker.credentials.foreign import Foreign
from broker.policy.model import Credential

_FORMS = (b"application/x-www-form-urlencoded", b"multipart/form-data")
_KEPT = 8192  # of a body, since a field may lie across two pieces


class Exclusive:
    name = "exclusive"

    def serves(self, credential: Credential) -> bool:
        return credential.exclusive

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        review, data = review_of(flow), flow.request.data
        if not (foreign := _foreign(review)):
            return
        _refuse(review, "header", foreign.in_fields(data.headers.fields))
        _refuse(review, "query parameter", foreign.in_query(data.path.partition(b"?")[2]))
        media_type = review.request_values.get(b"content-type", b"").partition(b";")[0].strip().lower()
        # Some servers take a POST of no type for a form.
        if not review.bodiless and (media_type in _FORMS or (not media_type and data.method == b"POST")):
            review.inspect_request(_Form(review, foreign, multipart=media_type == _FORMS[1]))

    def request(self, flow: http.HTTPFlow) -> None:
        review, trailers = review_of(flow), flow.request.data.trailers
        if not (foreign := _foreign(review)):
            return
        _refuse(review, "trailer", foreign.in_fields(trailers.fields if trailers else ()))
        # A body or a message may sign in with anything, in a form that only the service knows.
        if (review.body.size or review.streaming or review.websocket) and not review.wanted:
            raise _denial(review, "this request sends data without a placeholder; `stamp: true` adds one")

    def responseheaders(self, flow: http.HTTPFlow) -> None:
        assert flow.response
        review, headers = review_of(flow), flow.response.data.headers
        if b"set-cookie" in review.response_values and _foreign(
            review
        ):  # or the client would be refused next
            headers.fields = tuple(without(headers.fields, (b"set-cookie",)))


def _foreign(review: Review) -> Foreign | None:
    bindings = review.snapshot.bindings
    credentials = bindings.exclusive_at(review.allowed()[0])
    return Foreign(credentials, review.snapshot.finder) if credentials else None


def _denial(review: Review, why: str) -> Denial:
    target = review.allowed()[0]
    name = review.snapshot.bindings.exclusive_at(target)[0].name
    return Denial(
        Code.CREDENTIAL_PLACEMENT_DENIED, f"credential {name!r} is exclusive on {target.origin}, and {why}"
    )


def _refuse(review: Review, kind: str, name: bytes | None) -> None:
    if name is not None:
        raise _denial(review, f"the {kind} {name.decode('latin-1')[:64]} holds one of the sandbox's own")


class _Form:
    def __init__(self, review: Review, foreign: Foreign, *, multipart: bool) -> None:
        self._review, self._foreign, self._multipart = review, foreign, multipart
        self._tail = b"&"

    def feed(self, data: bytes) -> int:
        window = self._tail + data
        if len(window) > 2 * _KEPT:
            self._search(window, len(window) - _KEPT)
            window = window[-_KEPT:]
        self._tail = window
        return 0

    def finish(self) -> None:
        window, self._tail = self._tail, b"&"
        self._search(window, len(window))

    def _search(self, window: bytes, until: int) -> None:
        _refuse(self._review, "form field", self._foreign.in_form(window, until, multipart=self._multipart))
