"""The part of a diff that is about the terms on which a request goes: credentials, detectors and limits."""

import contextlib
from collections.abc import Iterator

from msgspec.structs import replace

from broker.authoring.changes import Change, Changes, describe
from broker.authoring.diff_credentials import use_changes
from broker.authoring.diff_globals import PER_PROCESS, global_changes, source_changes
from broker.authoring.diff_quotas import Quotas
from broker.authoring.probes import Probe
from broker.authoring.requests import carrying, request_under
from broker.authoring.samples import sample
from broker.policy.cases import Response, Step
from broker.policy.document import Place
from broker.policy.model import PLACEHOLDER_PREFIX, Credential, Limits, Policy, Terms
from broker.scan.detectors import GROUPS

_ACTIONS = ["block", "redact", "report"]  # from the tightest
_PER_REQUEST = [name for name in Limits.__struct_fields__ if name not in (*PER_PROCESS, "requests", "rate")]


def shared_settings(policy: Policy) -> object:
    """If two policies agree on these, requests that match the same rules fare the same."""
    network = policy.network
    return (
        policy.limits,
        [_detectors(policy, names) for names in (policy.dlp_detect, policy.responses_detect)],
        {name: (found.hosts, found.auth) for name, found in policy.credentials.items()},
        (network.allow_private, network.hosts, network.parent_proxy and network.parent_proxy.resolves),
    )


def _detectors(policy: Policy, names: frozenset[str]) -> dict[object, str]:
    """By what each finds, so that renaming a pattern changes nothing."""
    return {policy.patterns[n].expression.pattern if n in policy.patterns else n: n for n in sorted(names)}


class SettingsDiff:
    def __init__(self, tight: Policy, loose: Policy, changes: Changes) -> None:
        self._tight, self._loose, self._changes = tight, loose, changes
        self._allowed: Step | None = None  # by both policies
        self._compared: set[object] = set()
        self._sent: set[str] = set()  # credentials that can go somewhere new
        self.quotas = Quotas(loose.limits)

    def compare(self, probe: Probe, step: Step, tight: Terms | None, loose: Terms) -> None:
        """For a class of requests that `loose` allows."""
        method = next((method for method in probe.methods if method not in ("GET", "HEAD")), "")
        upload = replace(step, request=replace(step.request, method=method)) if method else None
        changes = list(self._credentials(probe, step, upload, tight, loose))
        if tight and (pair := (tight.rules, loose.rules, bool(upload))) not in self._compared:
            self._compared.add(pair)
            self._allowed = self._allowed or step
            changes += self._scanning(step, upload, tight, loose)
            changes += self._limits(step, upload, tight, loose)
            self.quotas.note(step, tight, loose)
        for change in changes:
            self._changes.add(change, f"{probe.method} {probe.url}")

    def _credentials(
        self, probe: Probe, step: Step, upload: Step | None, tight: Terms | None, loose: Terms
    ) -> Iterator[Change]:
        for name, credential in self._loose.credentials.items():
            if not (now := _placements(credential, probe, loose)):
                continue
            earlier = self._tight.credentials.get(name)
            before = _placements(earlier, probe, tight) if earlier and tight else set()
            if added := sorted(now - before):
                self._sent.add(name)
                subject = f"credential {name!r} for {probe.target.origin}"
                example = carrying(credential.placeholder, added[0], step, upload)
                was, becomes = (", ".join(sorted(each)) or "not sent" for each in (before, now))
                yield Change("credential", subject, was, becomes, example, loose.rules[0].place)
        if tight and upload and (tight.body_placeholders, loose.body_placeholders) == ("check", "text"):
            subject, place = _located("body_placeholders", tight, loose)
            example = carrying(f"{PLACEHOLDER_PREFIX}x", "body", step, upload)
            yield Change("credential", subject, "check", "text", example, place)

    def _scanning(self, step: Step, upload: Step | None, tight: Terms, loose: Terms) -> Iterator[Change]:
        for side in ("dlp", "responses"):
            before = _detectors(self._tight, getattr(tight, f"{side}_detect"))
            after = _detectors(self._loose, getattr(loose, f"{side}_detect"))
            if lost := [name for what, name in before.items() if what not in after]:
                subject, place = _located(f"{side}.skip", tight, loose, f"{side}.detect")
                listed = ", ".join(lost if len(lost) < 6 else [*lost[:4], f"{len(lost) - 4} more"])
                state = "another expression" if set(lost) <= set(after.values()) else "off"
                example = self._leaking(side, lost, step, upload)
                yield Change(
                    "detector", f"{listed} in {subject}", "on", state, example, place, state == "off"
                )
            actions = [getattr(terms, f"{side}_action") for terms in (tight, loose)]
            kept = [name for what, name in before.items() if what in after]
            if kept and _ACTIONS.index(actions[0]) < _ACTIONS.index(actions[1]):
                subject, place = _located(f"{side}.action", tight, loose)
                example = self._leaking(side, kept, step, upload)
                yield Change("detector", subject, actions[0], actions[1], example, place)

    def _leaking(self, side: str, names: list[str], step: Step, upload: Step | None) -> Step:
        name = "github_token" if "github_token" in names else names[0]
        text, own, other = f"<sample:{name}>", self._tight.patterns.get(name), self._loose.patterns.get(name)
        if own and name not in GROUPS:  # spelled out, so that both policies are sent the same
            changed = other if other and other.expression.pattern != own.expression.pattern else None
            with contextlib.suppress(ValueError):
                text = sample(name, own).decode()
                text = sample(name, own, changed).decode()
        if side == "responses":
            return replace(step, response=Response(body=text))
        return carrying(text, "body" if upload else "header:x-data", step, upload)

    def _limits(self, step: Step, upload: Step | None, tight: Terms, loose: Terms) -> Iterator[Change]:
        for name in _PER_REQUEST:
            before, after = getattr(tight.limits, name), getattr(loose.limits, name)
            if before is None or (after is not None and after <= before):
                continue
            example = step
            if name == "request_bytes":
                if not upload:
                    continue  # GET and HEAD have no body
                example = replace(upload, request=replace(upload.request, body=before + 1))
            elif name == "response_bytes":
                example = replace(step, response=Response(body=before + 1))
            elif name == "request_timeout":
                example = replace(step, response=Response(after=(before + after) / 2))
            subject, place = _located(f"limits.{name}", tight, loose)
            yield Change("limit", subject, describe(name, before), describe(name, after), example, place)

    def finish(self) -> None:
        """Adds what does not depend on any one request."""
        tight, loose = self._tight, self._loose
        step = self._allowed or next(map(request_under, loose.allow), None)
        changes = [*self.quotas.changes(), *source_changes(tight, loose, step, self._sent)]
        changes += use_changes(tight, loose)
        for change in [*changes, *(global_changes(tight, loose, step) if step else ())]:
            self._changes.add(change)


def _placements(credential: Credential, probe: Probe, terms: Terms) -> set[str]:
    if not any(host.matches(probe.target) for host in credential.hosts):
        return set()
    placements = set(credential.auth) | ({"bearer"} if "header:authorization" in credential.auth else set())
    return placements - ({"body"} if terms.body_placeholders == "text" else set())


def _located(key: str, tight: Terms, loose: Terms, otherwise: str = "") -> tuple[str, Place | None]:
    """A setting's name, with the rule that sets it in either policy."""
    for terms in (loose, tight):
        for rule in terms.rules:
            if key in rule.setting_names:
                return f"{key} of rule {rule.id!r}", (rule if terms is loose else loose.rules[0]).place
    return otherwise or key, None
