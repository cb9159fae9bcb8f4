"""Request budgets and rates. They belong to the process, so a policy reload does not refill them."""

import heapq
from collections import defaultdict
from collections.abc import Callable

from mitmproxy import http

from broker.chain import Code, Denial, Review, review_of
from broker.policy.model import Credential, Policy, Rate, Rule

_GLOBAL = ""  # no rule has this id


class Budget:
    name = "budget"

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._spent: dict[str, int] = defaultdict(int)
        self._turns: dict[str, list[float]] = defaultdict(list)  # each a heap of the latest start times

    def request(self, flow: http.HTTPFlow) -> None:
        review = review_of(flow)
        _, terms = review.allowed()
        limits = review.limits
        budgets = [(_GLOBAL, limits.requests), *_unpaid(review)]
        if terms.budget:
            budgets.insert(1, terms.budget)
        self._check(budgets)
        if limits.rate or terms.pace:
            rates = [(_GLOBAL, limits.rate)] if limits.rate else []
            self._take_turn(review, rates + ([terms.pace] if terms.pace else []))
        for owner, _ in budgets:
            self._spent[owner] += 1

    def websocket_message(self, flow: http.HTTPFlow) -> None:
        """A stream spends from a credential's budget once, when it first uses that."""
        self._check(budgets := _unpaid(review_of(flow)))
        for owner, _ in budgets:
            self._spent[owner] += 1

    def _check(self, budgets: list[tuple[str, int | None]]) -> None:
        for owner, size in budgets:
            if size is not None and self._spent[owner] >= size:
                whose = owner if " " in owner else f"rule {owner!r}" if owner else "limits.requests"
                raise Denial(
                    Code.EGRESS_BUDGET_EXHAUSTED, f"the budget of {size} requests ({whose}) is spent"
                )

    def _take_turn(self, review: Review, rates: list[tuple[str, Rate]]) -> None:
        """No window of a rate's length sees more than its number of requests start."""
        now = start = self._clock()
        for owner, rate in rates:
            turns = self._turns[owner]
            while len(turns) > rate.requests or (turns and turns[0] + rate.seconds <= now):
                heapq.heappop(turns)
            if len(turns) == rate.requests:
                start = max(start, turns[0] + rate.seconds)
        review.delay = start - now
        if review.delay >= review.limits.request_timeout:
            reason = f"under `rate` the request would wait {review.delay:.1f}s, past request_timeout"
            raise Denial(Code.EGRESS_TIMEOUT, reason, retry_after=review.delay)
        for owner, _ in rates:
            heapq.heappush(self._turns[owner], start)

    def left(self, policy: Policy) -> dict[tuple[str, ...], float]:
        """What remains of each budget, by rule id; the global one has an empty id."""
        owners: list[Rule | Credential] = [*policy.allow, *policy.credentials.values()]
        budgets = [(_GLOBAL, policy.limits.requests), *(each.budget for each in owners if each.budget)]
        return {
            (owner,): max(0, size - self._spent.get(owner, 0)) for owner, size in budgets if size is not None
        }


def _unpaid(review: Review) -> list[tuple[str, int | None]]:
    budgets: list[tuple[str, int | None]] = []
    for name, credential in review.wanted.items():
        if credential.requests is not None and credential.budget and name not in review.paid:
            review.paid += (name,)
            budgets.append(credential.budget)
    return budgets
