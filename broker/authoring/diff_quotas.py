"""The part of a diff that is about budgets and rates. Requests share them, so they are compared as wholes."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from broker.authoring.changes import Change, describe
from broker.policy.cases import Step
from broker.policy.model import Limits, Rate, Rule, Terms

_OWN = {"requests": "budget", "rate": "pace"}  # each key of `limits`, and what a rule's own is called


class _Quota(NamedTuple):
    key: str
    owner: str  # a rule's id; empty for the global one
    rate: Rate  # a budget is a rate whose period never ends


def _quota(key: str, owner: str, value: Any) -> _Quota | None:
    if value is None:
        return None
    return _Quota(key, owner, value if isinstance(value, Rate) else Rate(value, math.inf))


def _own(key: str, setting: Any) -> _Quota | None:
    return _quota(key, *setting) if setting else None


def _capacity(quota: _Quota | None, seconds: float) -> float:
    """The most requests that it lets start in so many seconds."""
    if quota is None or (seconds == math.inf and quota.key == "rate"):
        return math.inf
    return quota.rate.most_in(seconds)


def _amount(quota: _Quota | None) -> str:
    return describe("", quota and (quota.rate if quota.key == "rate" else quota.rate.requests))


class Quotas:
    def __init__(self, loose: Limits) -> None:
        self._loose = loose
        # For each of the tight policy's quotas, those that the loose one puts on the same requests.
        self._successors: dict[_Quota, dict[_Quota | None, Step | None]] = defaultdict(dict)

    def keep(self, rules: Iterable[Rule], *, first_only: bool = False) -> None:
        """These rules cover some requests in both policies."""
        for key, name in _OWN.items():
            for quota in filter(None, (_own(key, rule.settings.get(name)) for rule in rules)):
                self._successors[quota].setdefault(quota, None)
                if first_only:
                    break

    def note(self, step: Step, tight: Terms, loose: Terms) -> None:
        for key, name in _OWN.items():
            for quota in (_own(key, getattr(tight, name)), _quota(key, "", getattr(tight.limits, key))):
                if quota:
                    successors, successor = self._successors[quota], _own(key, getattr(loose, name))
                    successors[successor] = successors.get(successor) or step

    def changes(self) -> Iterator[Change]:
        for quota, successors in self._successors.items():
            most, seconds = quota.rate.requests, quota.rate.seconds
            overall = _quota(quota.key, "", getattr(self._loose, quota.key))
            # Requests that shared one quota may now draw on several.
            capacities = {successor: _capacity(successor, seconds) for successor in successors}
            if min(sum(capacities.values()), _capacity(overall, seconds)) > most:
                roomiest = max(successors, key=lambda each: (bool(successors[each]), capacities[each]))
                step = successors[roomiest]
                subject = f"limits.{quota.key}" + (f" of rule {quota.owner!r}" if quota.owner else "")
                own = quota.owner and None not in successors
                after = " + ".join(map(_amount, successors)) if own else _amount(overall)
                yield Change("limit", subject, _amount(quota), after, step and replace(step, repeat=most + 1))
