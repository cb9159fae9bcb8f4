"""Keeps `review.overrides` up to date as a POST's query and body arrive."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from broker.chain.review import Review
from broker.codes import Denial
from broker.policy.overrides import FORM, FieldSearch, JsonSearch, Search, is_json, syntaxes_of
from broker.scan.codings import decode_within, decoder_for

_MOST_PARSED = 32 * 2**20


def follow_overrides(review: Review, judge: Callable[[str], object] = lambda _: None) -> None:
    """Call from `requestheaders`. `judge` is given each method when it is first asked for, and may deny."""
    review.overrides = ()
    follower, inspection = partial(_Follower, review, judge), review.request_inspection
    if query := review.flow.request.data.path.partition(b"?")[2]:
        follower(FieldSearch(FORM)).feed(query, last=True)
    content_type = review.request_values.get(b"content-type", b"")
    for syntax in syntaxes_of(content_type):
        review.inspect_request(follower(FieldSearch(syntax)))
        if inspection.encoded:  # most servers ignore a request's encoding, and parse the bytes as sent
            review.inspect_request(follower(FieldSearch(syntax)), wire=True)
    if is_json(content_type) and not inspection.framed:
        review.inspect_request(follower(JsonSearch(partial(_content, review))))


@contextmanager
def blaming_the_field(method: str) -> Iterator[None]:
    """Or the reason would name a method that the request does not seem to have."""
    try:
        yield
    except Denial as denial:
        denial.reason = f"the field _method may ask for {method}, and {denial.reason}"
        raise


def _content(review: Review) -> bytes | None:
    if review.body.size > _MOST_PARSED:
        return None
    body, decoder = b"".join(review.body.pieces()), decoder_for(review.request_inspection.encoding)
    return decode_within(decoder, body, _MOST_PARSED) if decoder else body


class _Follower:
    def __init__(self, review: Review, judge: Callable[[str], object], search: Search) -> None:
        self._review, self._judge, self._search = review, judge, search

    def feed(self, data: bytes, *, last: bool = False) -> int:
        for method in sorted(self._search.feed(data, last=last).difference(self._review.overrides)):
            self._review.overrides += (method,)
            with blaming_the_field(method):
                self._judge(method)
        return 0

    def finish(self) -> None:
        self.feed(b"", last=True)
