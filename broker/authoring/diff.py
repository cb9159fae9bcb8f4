"""Compares two policies by what they let through.

Each direction is searched for anything that one policy allows and the other does not. Whatever cannot be
ruled out counts as such a change, so `equal` and `narrower` are only ever said when they are shown.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from broker.authoring import probes
from broker.authoring.changes import Change, Changes
from broker.authoring.diff_settings import SettingsDiff, shared_settings
from broker.authoring.globs import may_meet
from broker.authoring.offline import Offline, Outcome
from broker.authoring.probes import Origin, Probe, Rules
from broker.codes import Code, Denial
from broker.policy import paths
from broker.policy.cases import Request, Step
from broker.policy.judge import Judge, RuleDenial
from broker.policy.model import MIB, Policy, Rule, Terms
from broker.proxy.resolver import Resolver

_EFFORT = 20_000  # small requests spent on trying the examples, in each direction
_EFFORT_EACH = 3000


@dataclass(frozen=True)
class Difference:
    widenings: Sequence[Change]  # the old policy is the tight one
    narrowings: Sequence[Change]  # the new policy is

    @property
    def verdict(self) -> str:
        if self.widenings:
            return "mixed" if self.narrowings else "wider"
        return "narrower" if self.narrowings else "equal"


def compare(old: Policy, new: Policy) -> Difference:
    forward, backward = _Search(old, new).run(), _Search(new, old).run()
    if forward or backward:
        before, after = Offline(old), Offline(new)
        _try_examples(forward, before, after)
        _try_examples(backward, after, before)
    return Difference(forward, backward)


def _same(one: Rules, other: Rules) -> bool:
    pairs = zip(one, other, strict=True)
    return all(list(map(_meaning, ours)) == list(map(_meaning, theirs)) for ours, theirs in pairs)


def _meaning(rule: Rule) -> object:
    return rule.host, rule.network, rule.methods, rule.patterns, rule.settings


class _Search:
    """For what `loose` lets through and `tight` does not."""

    def __init__(self, tight: Policy, loose: Policy) -> None:
        self._policies = (tight, loose)
        self._judges = (Judge(tight), Judge(loose))
        self._changes = Changes()
        self._settings = SettingsDiff(tight, loose, self._changes)
        self._rules_decide = shared_settings(tight) == shared_settings(loose)
        self._addresses = probes.addresses(self._policies)
        self._same_ranges = _ranges(tight) == _ranges(loose)
        self._lost: set[Rule] = set()  # deny rules that are shown to refuse something that `loose` allows
        self._doubts: dict[Rule, Step] = {}  # and those that may

    def run(self) -> list[Change]:
        for origin in probes.origins(self._policies):
            if self._rules_decide and _same(*origin.rules):
                self._settings.quotas.keep(origin.rules[0].allow)
            elif origin.rules[1].allow:
                self._visit(origin)
        for rule, step in self._doubts.items():
            if rule not in self._lost:
                subject = f"paths that a server may read as those under deny rule {rule.id!r}"
                self._changes.add(Change("destination", subject, "denied", "not denied", step, proven=False))
        self._settings.finish()
        return list(self._changes.found.values())

    def _visit(self, origin: Origin) -> None:
        for probe in origin.probes():
            if self._rules_decide and _same(*probe.matched):
                self._settings.quotas.keep(probe.matched[0].allow, first_only=True)
            elif not self._compare(probe):
                self._other_readings(origin, probe)
        if any(rule.paths for group in origin.rules[0] for rule in group):
            for probe in origin.odd_probes():
                self._compare(probe)
        if not origin.complete:
            subject, step = f"requests to {origin.target.origin}", Step(Request(origin.target.origin + "/"))
            loose = "rules whose paths overlap in too many ways to compare"
            self._changes.add(Change("destination", subject, "other rules", loose, step, proven=False))

    def _verdict(self, side: int, probe: Probe, address: str) -> Terms | Denial:
        judge, known = self._judges[side], Resolver().known(probe.target.host, self._policies[side].network)
        try:
            terms = judge.request(probe.method, probe.target)
            judge.addresses(probe.method, probe.target, terms, (address,) if known is None else known)
        except Denial as denial:
            return denial
        return terms

    def _compare(self, probe: Probe) -> bool:
        """True if `loose` allows the probe, and `tight` refuses it whatever its host resolves to."""
        compared = False
        for address in self._addresses:
            loose = self._verdict(1, probe, address)
            if isinstance(loose, Denial):
                if _at_any_address(loose):
                    break
                continue
            tight = self._verdict(0, probe, address)
            answer = () if address == self._addresses[0] else (address,)
            step = Step(Request(probe.url, probe.method), resolves_to=answer)
            if isinstance(tight, Denial):
                self._newly_allowed(probe, step, tight, loose)
                self._settings.compare(probe, step, None, loose)
                if _at_any_address(tight):
                    return True
                continue
            if not compared:
                self._settings.compare(probe, step, tight, loose)
                compared = True
            reach = {(terms.allow_private, terms.names_host) for terms in (tight, loose)}
            if self._same_ranges and len(reach) == 1:
                break
        return False

    def _newly_allowed(self, probe: Probe, step: Step, tight: Denial, loose: Terms) -> None:
        rule = loose.rules[0]
        if isinstance(tight, RuleDenial):
            self._lost.add(tight.rule)
            change = Change("destination", f"requests under deny rule {tight.rule.id!r}", "denied", "allowed")
        elif tight.code is Code.EGRESS_DENIED:
            change = Change("destination", f"requests under rule {rule.id!r}", "not listed", "allowed")
        elif ".." in probe.target.path.split("/"):
            change = Change("destination", "paths with a dot segment", "denied", "allowed")
        else:
            change = Change(
                "network", f"addresses that are not public, under rule {rule.id!r}", "denied", "allowed"
            )
        change.example, change.place = step, rule.place
        at = f" at {step.resolves_to[0]}" if step.resolves_to else ""
        self._changes.add(change, f"{probe.method} {probe.url}{at}")

    def _other_readings(self, origin: Origin, probe: Probe) -> None:
        """A deny rule also refuses an allowed path that some server would read as this one."""
        tight, loose = probe.matched
        for lost in tight.deny:
            if not lost.paths or any(rule.network in (None, lost.network) for rule in loose.deny):
                continue
            near = [
                pattern
                for rule in origin.rules[1].allow
                if not rule.methods or probe.method in rule.methods
                for pattern in rule.patterns
                if any(may_meet(paths.literal_reading(pattern), denied) for denied in lost.patterns)
            ]
            if near:
                tries = (
                    probe._replace(target=probe.target._replace(path=p)) for p in _disguises(probe, near)
                )
                if not any(map(self._compare, tries)):
                    self._doubts.setdefault(lost, Step(Request(probe.url, probe.method)))


def _at_any_address(denial: Denial) -> bool:
    return denial.code is Code.EGRESS_DENIED or (isinstance(denial, RuleDenial) and not denial.rule.network)


def _ranges(policy: Policy) -> object:
    network = policy.network
    by_address = [_meaning(rule) for rule in policy.deny if rule.network]
    return by_address, network.allow_private, network.parent_proxy and network.parent_proxy.resolves


def _disguises(probe: Probe, patterns: Sequence[str]) -> Iterator[str]:
    """Paths that may match one of `patterns`, and that some server reads as the probe's."""
    segments = probe.target.path.split("/")
    for pattern in patterns[:20]:
        parts = pattern.split("/")
        for at in (at for at, part in enumerate(parts[: len(segments)]) if "*" in part):
            rest = [part.replace("**", "x").replace("*", "x") for part in parts[at + 1 :]]
            yield "/".join([*segments[:at], "%2F".join(segments[at:]) + "%3F" * bool(rest), *rest])
            yield "/".join([*segments[:-1], segments[-1] + ";" + parts[at].rpartition("*")[2], *rest])


def _try_examples(changes: Sequence[Change], tight: Offline, loose: Offline) -> None:
    effort = _EFFORT
    for change in changes:
        if step := change.example:
            bodies = (step.request.body, step.response and step.response.body)
            cost = step.repeat + sum(body for body in bodies if isinstance(body, int)) * 100 // MIB
            if cost <= min(effort, _EFFORT_EACH):
                effort -= cost
                # Only one of the policies may know the pattern that a sample is made from.
                with contextlib.suppress(ValueError):
                    outcomes = [side.run([step])[0][-1] for side in (tight, loose)]
                    one, other = map(_summary, outcomes)
                    change.verdicts = (one, other) if one != other and not outcomes[1].denial else None


def _summary(outcome: Outcome) -> str:
    if outcome.denial:
        return outcome.verdict
    notes = [f"with credential {name!r}" for name in outcome.record["credentials"]]
    notes += ["redacted" for found in outcome.record.get("findings", ())[:1] if found.get("redacted")]
    return ", ".join(["allow", *notes, *([f"after {outcome.delay:g}s"] if outcome.delay else [])])
