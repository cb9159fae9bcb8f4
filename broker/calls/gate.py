"""An addon for a call's worker, which tells reads from writes, and holds what is destructive."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from mitmproxy import http

from broker.calls.approval import describe
from broker.calls.messages import Pending
from broker.chain import Code, Denial, Review, review_of
from broker.chain.messages import SAFE_METHODS
from broker.chain.overrides import follow_overrides
from broker.policy import paths
from broker.policy.model import HostPattern

EFFECTS = ("read", "write", "destructive")


class EffectRule(NamedTuple):
    effect: str
    host: HostPattern | None
    methods: frozenset[str] | None
    paths: re.Pattern[str] | None

    def matches(self, review: Review) -> bool:
        """As a deny rule would if it is destructive, and otherwise as an allow rule."""
        target = review.allowed()[0]
        if self.host and not self.host.matches(target):
            return False
        if self.methods and review.flow.request.method not in self.methods:
            return False
        if not self.paths:
            return True
        readings = paths.all_readings(target.path)
        if paths.has_dot_segment(readings):
            return self.effect == "destructive"
        literal = [paths.literal_reading(target.path)]
        return any(map(self.paths.fullmatch, readings if self.effect == "destructive" else literal))


class Gate:
    """`approved` lets through one request with that digest. With `reads_only`, nothing is ever held."""

    def __init__(
        self,
        rules: Sequence[EffectRule] = (),
        varying_headers: Sequence[str] = (),
        approved: str = "",
        *,
        reads_only: bool = False,
    ) -> None:
        self._rules, self._varying_headers = rules, varying_headers
        self._approved, self._reads_only = approved, reads_only
        self._has_written = False
        self._writes_in_flight: list[Review] = []
        self._stopped: Denial | None = None
        self._held: Pending | None = None

    def report(self) -> Pending | None:
        """The request that waits for a person, if any."""
        return self._held

    def _effect(self, review: Review) -> str:
        data = review.flow.request.data
        effects = [rule.effect for rule in self._rules if rule.matches(review)]
        if "destructive" in effects or review.overrides:
            return "destructive"
        if effects:
            return effects[0]
        if data.method in SAFE_METHODS and not review.websocket:
            return "read"
        return "destructive" if data.method == b"DELETE" else "write"

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        review = review_of(flow)
        if flow.request.data.method == b"POST" and not review.snapshot.judge.minds_methods:
            follow_overrides(review)  # otherwise `destination` does

    def request(self, flow: http.HTTPFlow) -> None:
        review = review_of(flow)
        if self._stopped:  # or it could change things while the person is asked
            raise Denial(self._stopped.code, "the command has been stopped")
        effect = review.notes["effect"] = self._effect(review)
        if effect == "read":
            return
        review.has_effect = True
        if self._reads_only:
            raise Denial(Code.FORBIDDEN, "a tool's check may only read")
        self._has_written |= any(each.sent for each in self._writes_in_flight)
        self._writes_in_flight = [each for each in self._writes_in_flight if each.flow.live]
        if effect == "destructive" and (denial := self._judge(review)):
            self._stopped = denial
            raise denial
        self._writes_in_flight.append(review)

    def _judge(self, review: Review) -> Denial | None:
        if review.streaming or review.websocket:
            return Denial(
                Code.FORBIDDEN, "a destructive stream cannot be shown to a person, and so is refused"
            )
        pending = describe(review, self._varying_headers)
        if pending.request == self._approved:
            self._approved, review.notes["approved"] = "", True
            return None
        if self._has_written or self._writes_in_flight:
            return Denial(
                Code.CLI_CONFIRMATION_AFTER_WRITE, "the command had sent a write before this request"
            )
        self._held = pending
        return Denial(Code.FORBIDDEN, "the request is held for a person's approval")
