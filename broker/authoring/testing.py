"""Runs a policy's tests, and notes which rules they exercise."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from broker.authoring.offline import Offline, Outcome
from broker.authoring.suites import Suite
from broker.chain.custom import CustomAddon
from broker.chain.messages import by_name
from broker.policy.cases import Case, Expectation, Step
from broker.policy.document import Place
from broker.policy.judge import RuleDenial
from broker.policy.model import Rule

_SHOWN = 300  # characters of a value in a failure


@dataclass(frozen=True, slots=True)
class Result:
    case: Case
    place: Place  # of the expectation that failed, or else of the case
    failures: Sequence[str]
    verdict: str
    seconds: float


@dataclass(frozen=True)
class Report:
    policy: Path
    results: Sequence[Result]
    rules: Sequence[Rule]  # the author's own, without those of presets
    untested: Sequence[Rule]


def run_suite(suite: Suite, cases: Sequence[Case], custom: Sequence[CustomAddon]) -> Report:
    policy = suite.loaded.policy
    offline, exercised, results = Offline(policy, custom), set[Rule](), []
    for case in cases:
        began = time.perf_counter()
        attempts = offline.run(step for step, _ in case.steps)
        place, failures = case.place, list[str]()
        for number, ((step, expectation), hops) in enumerate(zip(case.steps, attempts, strict=True), 1):
            exercised.update(rule for outcome in hops for rule in _deciding_rules(outcome))
            if not failures and (failures := list(_failures(step, expectation, hops, offline))):
                place = expectation.place
                failures = [f"step {number}: {text}" for text in failures] if len(attempts) > 1 else failures
        results.append(Result(case, place, failures, attempts[-1][-1].verdict, time.perf_counter() - began))
    shipped = {file.path for file in suite.loaded.files if file.shipped}
    rules = [rule for rule in policy.allow + policy.deny if rule.place.file not in shipped]
    return Report(suite.file, results, rules, [rule for rule in rules if rule not in exercised])


def _deciding_rules(outcome: Outcome) -> Iterator[Rule]:
    if isinstance(outcome.denial, RuleDenial):
        yield outcome.denial.rule
    elif terms := outcome.review.terms:
        yield from (rule for rule in terms.rules if rule is terms.rules[0] or terms.settings_from(rule))


def _failures(step: Step, expected: Expectation, hops: list[Outcome], offline: Offline) -> Iterator[str]:
    outcome = hops[-1]
    record = outcome.record
    if expected.expect not in (outcome.verdict, record["decision"]):
        why = f": {record['planeReason']}" if outcome.denial else f" by rule {record['rule']!r}"
        where = f" at {offline.show(outcome.request.url.encode())}" if len(hops) > 1 else ""
        yield f"expected {expected.expect}, got {outcome.verdict}{where}{why}"
        return
    short = step.redirects and len(hops) == 1 and not outcome.received
    if expected.expect == "deny" and (short or not outcome.review.target):
        what = "no redirect was reached" if outcome.review.target else "the request is malformed"
        fix = f"If that is meant, expect {outcome.verdict}"
        yield f"it is denied only because {what}: {record['planeReason']}. {fix}"
    if expected.rule not in (None, record["rule"]):
        yield f"expected rule {expected.rule!r} to decide, got {record['rule']!r}"
    found = {finding["detector"] for finding in record.get("findings", ())}
    if expected.findings is not None and found != set(expected.findings):
        yield f"expected findings [{', '.join(expected.findings)}], got [{', '.join(sorted(found))}]"
    if expected.credentials is not None and set(used := record["credentials"]) != set(expected.credentials):
        yield f"expected credentials [{', '.join(expected.credentials)}], got [{', '.join(used)}]"
    if expected.emulated not in (None, emulated := record.get("emulated")):
        yield f"expected the broker to answer with {expected.emulated!r}, got {emulated or 'no such answer'}"
    if expected.delay is not None and not math.isclose(expected.delay, outcome.delay, abs_tol=0.001):
        yield f"expected a delay of {expected.delay:g}s, got {outcome.delay:g}s"
    if expected.upstream is not None:
        yield from _upstream_failures(expected.upstream, outcome, offline)


def _upstream_failures(expected: dict[str, Any], outcome: Outcome, offline: Offline) -> Iterator[str]:
    received = outcome.received
    if not received:
        yield "expected the upstream to receive the request, but nothing was sent"
        return
    values = by_name([(b"host", received.head.authority), *received.head.fields])
    actual = {"method": received.head.method, "url": received.url, "body": bytes(received.body)}
    pairs: list[tuple[str, str | None, bytes | None]] = [
        (part, expected[part], value) for part, value in actual.items() if part in expected
    ]
    pairs += [
        (f"header {name}", ", ".join(texts) if texts else None, values.get(name.lower().encode()))
        for name, texts in expected.get("headers", {}).items()
    ]
    for what, text, got in pairs:
        if (wanted := None if text is None else offline.stand_ins.expand(text)) != got:
            one, other = ("none" if v is None else repr(offline.show(v)[:_SHOWN]) for v in (wanted, got))
            yield f"expected the upstream's {what} to be {one}, got {other}"
