"""What each stage of the chain made of one request."""

from collections.abc import Iterator
from typing import Any

from broker.authoring.offline import Offline, Outcome
from broker.policy.judge import RuleDenial
from broker.policy.model import Rule

_SHOWN_BYTES = 2048
_RESPONSE_STAGES = ("response_secrets", "redirects", "response_size")
_HOST = "proxy"  # the server around the chain, which keeps time and checks framing


def trace(offline: Offline, outcome: Outcome, *, with_response: bool) -> list[dict[str, str]]:
    review, denial = outcome.review, outcome.denial
    culprit = (review.stage or _HOST) if denial else ""
    bindings = review.snapshot.bindings
    in_use = {
        "emulate": review.emulated,
        "stamp": bindings.stamped,
        "exclusive": bindings.exclusive,
        "sign": review.signer,
        "whole_pushes": False,  # it never denies
    }
    stages = [
        stage
        for stage in offline.stages
        if in_use.get(stage, True) and (with_response or stage == culprit or stage not in _RESPONSE_STAGES)
    ]
    answered = hasattr(review, "response_inspection")
    in_body = answered and review.response_inspection.size > 0  # so every stage has passed the head
    rows, stopped = [], False
    for stage in [*stages, *([_HOST] if culprit == _HOST else [])]:
        if stage == culprit:
            verdict, detail, stopped = "deny", outcome.record["planeReason"], True
        elif (
            stage not in outcome.trace
            or (stopped and not in_body)
            or (stage in _RESPONSE_STAGES and not answered)
        ):
            verdict, detail = "not reached", ""
        else:
            verdict, detail = "pass", "; ".join(_details(stage, outcome))
        rows.append({"stage": stage, "verdict": verdict, "detail": detail})
    return rows


def deciding_rule(outcome: Outcome) -> Rule | None:
    if isinstance(outcome.denial, RuleDenial):
        return outcome.denial.rule
    return next(iter(outcome.review.terms.rules), None) if outcome.review.terms else None


def _details(stage: str, outcome: Outcome) -> Iterator[str]:
    review, record = outcome.review, outcome.record
    terms = review.terms
    if stage == "destination" and terms:
        for rule in terms.rules:
            sets = f", which sets {', '.join(names)}" if (names := terms.settings_from(rule)) else ""
            if sets or rule is terms.rules[0]:
                yield f"{rule}{sets}"
    elif stage in ("dlp", "response_secrets"):
        for finding in record.get("findings", ()):
            if finding["place"].startswith("request" if stage == "dlp" else "response"):
                done = "redacted" if finding.get("redacted") else "reported"
                yield f"{done} {finding['detector']} in the {finding['place']}"
    elif stage == "budget" and terms:
        if review.limits.requests is not None:
            yield f"spends from the budget of {review.limits.requests}"
        if terms.budget:
            yield f"spends from the budget of {terms.budget[1]} of rule {terms.budget[0]!r}"
        for name in review.paid:
            yield f"spends from the budget of {review.wanted[name].requests} of credential {name!r}"
        if outcome.delay:
            yield f"waits {outcome.delay:g}s"
    elif stage == "addresses":
        yield ", ".join(review.addresses) or "left to the parent proxy"
        if review.allowed()[0].host in review.policy.network.hosts:
            yield "fixed by network.hosts, whatever DNS answers"
    elif stage == "substitute":
        for name in record["credentials"]:
            url = getattr(review.policy.credentials[name].provider, "token_url", None)
            yield f"credential {name!r}" + (f", minted at {url}" if url else "")
    elif stage == "stamp":
        yield from (f"adds credential {name!r}" for name in record.get("stamped", ()))
    elif stage == "sign":
        yield f"with credential {review.signer!r}"
    elif stage == "emulate" and review.emulated:
        yield f"answers with {review.emulated.shown_as} as the token"
    elif stage == "redirects" and "redirectTarget" in record:
        yield f"to {record['redirectTarget']}"
    elif stage == review.answered_by:
        yield "answers the request itself"


def outbound(offline: Offline, outcome: Outcome) -> dict[str, Any] | None:
    """The request as it would leave."""
    received, show = outcome.received, offline.show
    if not received:
        return None
    # Masked with plenty to spare, so that the cut cannot leave the start of a token.
    body = show(bytes(received.body[: 16 * _SHOWN_BYTES]))
    return {
        "method": show(received.head.method),
        "url": show(received.url),
        "headers": [[show(name), show(value)] for name, value in received.head.fields],
        "body": body[:_SHOWN_BYTES],
        "bodyBytes": received.size,
        "truncated": len(body) > _SHOWN_BYTES,
    }
