"""Calls the addons in order and stops at the first denial.

A host opens a review, then calls `request_head`, feeds `request_inspection`, and calls `request`.
It resolves the name, calls `resolved`, and sends `review.outbound`. The response takes the same
steps. Whatever a step raises goes to `denial_for`, and every review ends with `close`.
"""

import logging
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from mitmproxy import http
from mitmproxy.websocket import WebSocketMessage

from broker.chain.custom import CustomAddon
from broker.chain.inspection import Inspection, Post, Work
from broker.chain.messages import READABLE_BYTES, by_name
from broker.chain.record import audit_record
from broker.chain.review import Review, Tunnel
from broker.chain.snapshot import Store
from broker.chain.spool import Room, Spool
from broker.chain.stages import Hooks, Stages
from broker.codes import Code, Denial
from broker.credentials.placeholders import escape_for_text
from broker.observe.audit import NO_AUDIT, AuditLog
from broker.observe.masking import mask_all_logs
from broker.observe.metrics import Metrics
from broker.policy.hosts import join_authority
from broker.policy.judge import RuleDenial
from broker.scan.findings import ScanError, UnpacksTooFar

log = logging.getLogger(__name__)


def _run(hooks: Hooks, review: Review) -> None:
    flow = review.flow
    for review.stage, hook in hooks:
        hook(flow)
        if review.answered_by:
            break
    review.stage = ""


def _run_request(review: Review) -> None:
    if review.flow.request.data.trailers is not None:
        _run(review.stages.request_trailers, review)
    _run(review.stages.request, review)


def _state_of(message: http.Message) -> tuple[object, ...]:
    """Differs after any change to a message."""
    data = message.data
    return (*vars(data).values(), data.headers.fields, data.trailers and data.trailers.fields)


def _changes_response(hooks: Hooks, review: Review) -> bool:
    response = review.flow.response
    assert response
    before = _state_of(response)
    _run(hooks, review)
    return review.flow.response is not response or _state_of(response) != before


class Chain:
    def __init__(
        self,
        addons: Sequence[Any],
        store: Store,
        audit: AuditLog,
        metrics: Metrics,
        execution_id: str,
        clock: Callable[[], float],
        is_own: Callable[[str, int], bool],
    ) -> None:
        self.is_own = is_own
        self.store = store
        self.audit = audit
        self.metrics = metrics
        self.room = Room()
        self.execution_id = execution_id or str(uuid.uuid4())
        self.custom = [addon for addon in addons if isinstance(addon, CustomAddon)]
        self.on_record: Callable[[dict[str, Any], Denial | None], None] | None = None
        self._clock = clock
        self._born = clock()

        self._addons = addons
        self.stages = Stages(addons, store.state[0].policy)

    def start(self) -> None:
        """Call once the host is about to take requests."""
        mask_all_logs(self.store.mask)
        for addon in self.custom:
            addon.notify("running")
        self.store.watch()

    def begin(self, execution_id: str) -> None:
        """For a chain that was made ahead of its execution. The deadline runs from now."""
        self.execution_id, self._born = execution_id, self._clock()

    def trace_into(self, trace: set[str]) -> None:
        """For a chain whose policy never changes."""
        self.stages = Stages(self._addons, self.stages.policy, trace)

    def refresh(self) -> None:
        """What SIGHUP asks for."""
        self.store.reload_soon()
        self.audit.reopen()

    def stop(self) -> None:
        self.store.stop()
        self.audit.flush()
        for addon in self.custom:
            addon.notify("done")

    def time_left(self) -> float | None:
        deadline = self.store.state[0].policy.limits.deadline
        return None if deadline is None else self._born + deadline - self._clock()

    def not_ready(self) -> Denial | None:
        """Why every request would be denied just now."""
        if failure := self.store.state[1]:
            return Denial(failure.code, failure.reason)
        if not self.audit.flush():
            return Denial(Code.EGRESS_UNAVAILABLE, NO_AUDIT)
        if (left := self.time_left()) is not None and left <= 0:
            return Denial(Code.TIMEOUT, "limits.deadline has passed", lasting=True)
        return None

    def open(self, flow: http.HTTPFlow, tunnel: Tunnel | None) -> Review:
        snapshot = self.store.state[0]
        policy = snapshot.policy
        if self.stages.policy is not policy:
            self.stages = Stages(self._addons, policy)
        body = Spool(self.room, policy.limits.spool_bytes)
        review = Review(flow, tunnel, snapshot, policy, policy.limits, self.stages, body)
        flow.egress_review = review  # type: ignore[attr-defined]
        self._read_head(review)
        return review

    def _read_head(self, review: Review) -> None:
        review.request_values = by_name(review.flow.request.data.headers.fields)
        review.request_inspection = Inspection(review.request_values, outbound=True)

    def request_head(self, review: Review) -> None:
        if denial := self.not_ready():
            raise denial
        _run(review.stages.request_head, review)
        if review.stages.custom_request_head and self._changes_request(
            review.stages.custom_request_head, review
        ):
            if review.flow.request.data.content is not None:
                raise Denial(Code.EXECUTION_FAILED, "an addon set the body in requestheaders; use request")
            custom_posts = self._check_head_again(review)
            review.request_inspection.posts += custom_posts

    def request(self, review: Review) -> Work:
        """Judges the whole request or, if it is streamed, its head. An addon may leave an answer."""
        inspection = review.request_inspection
        if (inspection.size or inspection.posts) and not (review.streaming or review.websocket):
            yield from inspection.finish()
        _run_request(review)
        if review.stages.custom_request and not review.answered_by:
            yield from self._offer_request(review)
        if not review.answered_by:
            _run(review.stages.after_custom, review)

    def _offer_request(self, review: Review) -> Work:
        data = review.flow.request.data
        if not review.streaming and review.body.size <= READABLE_BYTES:
            data.content = b"".join(review.body.pieces())
        content = data.content
        if not self._changes_request(review.stages.custom_request, review) or review.answered_by:
            return
        if data.content is not content:
            self._take_content(review)
        custom_posts = self._check_head_again(review)
        if review.answered_by:
            return
        for piece in review.body.pieces():
            yield from review.request_inspection.feed(piece)
        if not (review.streaming or review.websocket):
            yield from review.request_inspection.finish()
        review.request_inspection.posts += custom_posts
        _run_request(review)

    def _take_content(self, review: Review) -> None:
        if review.streaming:
            raise Denial(Code.EXECUTION_FAILED, "an addon replaced the body of a streamed request")
        review.body.close()
        review.body.append(review.flow.request.data.content or b"")

    def _changes_request(self, hooks: Hooks, review: Review) -> bool:
        request = review.flow.request
        before = _state_of(request)
        for hook in hooks:
            if not review.answered_by:
                _run([hook], review)
        return review.flow.request is not request or _state_of(request) != before

    def _check_head_again(self, review: Review) -> list[Post]:
        """Starts over on a request that an addon changed. Returns the addons' own inspectors."""
        names = {addon.name for addon in self.custom}
        custom_posts = [post for post in review.request_inspection.posts if post.stage in names]
        data = review.flow.request.data
        data.authority = join_authority(data.host, data.port).encode()
        review.tunnel = None
        self._read_head(review)
        if review.streaming and not review.request_inspection.grpc:
            raise Denial(Code.EXECUTION_FAILED, "an addon changed the content type of a gRPC call")
        _run(review.stages.request_head, review)
        return custom_posts

    def resolved(self, review: Review, addresses: Sequence[str]) -> None:
        review.addresses = addresses
        _run(review.stages.resolved, review)

    def response_head(self, review: Review, response: http.Response, values: dict[bytes, bytes]) -> bool:
        """Judges a head, interim or final. Users' addons see the final one; True if they changed it."""
        review.flow.response = response
        review.response_values = values
        review.response_inspection = Inspection(review.response_values, outbound=False)
        _run(review.stages.response_head, review)
        if not (custom := review.stages.custom_response_head):
            return False
        final = response.data.status_code >= 200 or response.data.status_code == 101
        return final and _changes_response(custom, review)

    def response_trailers(self, review: Review) -> None:
        """Call once `response_inspection` is finished, if there are any."""
        _run(review.stages.response_trailers, review)

    def reads_response(self, review: Review) -> bool:
        """Whether `offer_response` has a use for the whole content."""
        return bool(review.stages.custom_response or review.rewrite)

    def offer_response(self, review: Review) -> bool:
        """Shows a scanned response to those who may change it. True if they did."""
        response, rewritten = review.flow.response, False
        if response and review.rewrite and response.data.content:
            response.data.content, rewritten = review.rewrite(response.content or b""), True
            response.headers.pop("content-encoding", None)
        return _changes_response(review.stages.custom_response, review) or rewritten

    def message(self, review: Review, message: WebSocketMessage, tokens: Callable[[Review], object]) -> Work:
        """Judges a WebSocket message, and leaves what to send in `outbound_message`.

        `tokens` gives a future to wait for, if a placeholder in it needs one minted.
        """
        assert review.flow.websocket
        inspection = review.request_inspection if message.from_client else review.response_inspection
        content = message.content
        if message.from_client:
            review.escape = escape_for_text(content) if message.is_text else None
        yield from inspection.message(content)
        review.flow.websocket.messages = [message]  # no history, so memory stays flat
        if review.stages.custom_message and not message.type.iscontrol():
            _run(review.stages.custom_message, review)
            if message.content is not content:
                yield from inspection.message(message.content)
        if message.from_client and review.spots and (minted := tokens(review)):
            yield minted
        review.flow.websocket.messages = [message]  # the other direction may have had a turn
        review.outbound_message = message.content
        _run(review.stages.message, review)

    def denial_for(self, review: Review, error: BaseException) -> Denial:
        inspection = getattr(review, "response_inspection", review.request_inspection)
        review.stage = review.stage or inspection.stage or review.request_inspection.stage
        if isinstance(error, RuleDenial):
            review.rule = error.rule.id
        if isinstance(error, Denial):
            return error
        if isinstance(error, ScanError):
            return Denial(Code.DLP_POLICY_UNAVAILABLE, str(error), lasting=True)
        if isinstance(error, UnpacksTooFar):
            return Denial(
                Code.REQUEST_TOO_LARGE, "archives in the request unpack to more than limits.scan_bytes"
            )
        log.error("request %s failed", review.flow.id, exc_info=error)
        culprit = f"{review.stage} raised" if review.stage else "unexpected"
        return Denial(Code.EXECUTION_FAILED, f"{culprit} {type(error).__name__}: {error}")

    def close(self, review: Review, denial: Denial | None) -> Denial | None:
        """Records the request, and returns its denial: a new one if an allow could not be recorded."""
        review.body.close()
        review.outbound = None
        review.flow.live = False
        record = audit_record(review, denial, self.execution_id)
        if not self.audit.write(record) and denial is None and self.audit.retract():
            unrecorded = Denial(Code.EGRESS_UNAVAILABLE, NO_AUDIT)
            review.status = unrecorded.code.status
            return self.close(review, unrecorded)
        self.metrics.request(
            denial.code.text if denial else "",
            review.rule,
            record["durationMs"] / 1000,
            record["requestBytes"],
            review.response_bytes,
        )
        if self.on_record:
            self.on_record(record, denial)
        if not (denial or self.custom):  # a user's addon may have kept the flow
            review.dismantle()
        return denial
