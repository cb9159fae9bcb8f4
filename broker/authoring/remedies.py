"""The smallest change to a policy that lets a denied request through.

Changes are only guessed here. One is offered when the chain, run on the changed policy, gets further.
"""

import contextlib
import copy
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from broker.authoring.changes import describe
from broker.authoring.offline import Offline, Outcome
from broker.authoring.writing import host_text, to_yaml
from broker.chain.messages import by_name
from broker.codes import Code
from broker.policy import document
from broker.policy.addresses import Reach, as_address, reach_of
from broker.policy.bindings import out_of_scope
from broker.policy.cases import Step
from broker.policy.document import Node
from broker.policy.hosts import Target, parse_url
from broker.policy.judge import NOT_LISTED, RuleDenial
from broker.policy.load import Loaded, PolicyError, build
from broker.policy.model import MIB
from broker.scan.findings import BOUND

_MAX_ROUNDS = 12

type Patch = dict[str, Any]  # part of a policy file


class Remedy(NamedTuple):
    change: str  # YAML; empty if nothing helps
    allows: bool
    note: str


def remedy(loaded: Loaded, offline: Offline, step: Step, outcome: Outcome) -> Remedy:
    change: Patch = {}
    for _ in range(_MAX_ROUNDS):
        for guess in _guesses(outcome, "<sample:" in repr(step)) if outcome.denial else ():
            trial = _combine(copy.deepcopy(change), guess)
            with contextlib.suppress(PolicyError):
                after = Offline(_amended(loaded, trial).policy, offline.custom).run([step])[0][-1]
                if _complaint(after) != _complaint(outcome):
                    change, outcome = trial, after
                    break
        else:
            break
    return Remedy(
        offline.show(to_yaml(change).encode()) if change else "",
        not outcome.denial,
        _note(outcome, bool(change)),
    )


def _complaint(outcome: Outcome) -> object:
    denial = outcome.denial
    unlisted = denial and NOT_LISTED in denial.reason  # its reason changes with any rule for the host
    return denial and (denial.code, outcome.review.overrides if unlisted else denial.reason)


def _note(outcome: Outcome, changed: bool) -> str:
    denial, record = outcome.denial, outcome.record
    if not denial:
        return ""
    if isinstance(denial, RuleDenial):
        note = f"A deny rule always wins. Narrow or remove rule {denial.rule.id!r} at {denial.rule.place}."
    elif any(finding["detector"] == BOUND for finding in record.get("findings", ())):
        note = "No setting lets a bound secret through."
    elif _is_metadata(outcome.review.target, outcome.review.addresses):
        note = (
            "No rule is offered for a link-local address: a cloud's metadata service hands out credentials."
        )
    elif "://" not in outcome.request.url:
        note = "Give the whole URL, with https:// or http://."
    elif re.match(r"\w+://[^/?#]*@", outcome.request.url):
        note = (
            "curl and git send a URL's user and password as a header, so give `Authorization: Basic` instead."
        )
    elif outcome.review.stage == "exclusive":
        note = "Send the placeholder, and no credential of the sandbox's own."
    elif denial.code is Code.UNKNOWN_CREDENTIAL_PLACEHOLDER:
        note = "Define the credential under `credentials`."
    elif denial.code in (Code.EGRESS_BUDGET_EXHAUSTED, Code.EGRESS_TIMEOUT, Code.TIMEOUT):
        note = "Raise the limit that the reason names."
    else:
        note = "No added rule would allow this."
    return f"It would then get {denial.code}: {record['planeReason']}. {note}" if changed else note


def _is_metadata(target: Target | None, addresses: Sequence[str] = ()) -> bool:
    found = [as_address(text) for text in (*addresses, target.host if target else "")]
    return any(address and reach_of(address) is Reach.LINK_LOCAL for address in found)


def _rules(methods: list[str], target: Target, path: str, **settings: Any) -> Iterator[Patch]:
    """The narrowest first. `path` is the record's, which masks findings. A pattern cannot spell a plain *."""
    if not _is_metadata(target):
        pattern = re.sub(
            r"(?i)(?:\*|%2a)+", "*", path if path == target.path else re.sub(r"\[[\w-]+\]", "*", path)
        )
        rule = {"host": host_text(target), "methods": methods, "paths": [pattern]}
        for left_out in ((), ("paths",), ("methods",)):
            yield {"allow": [{key: rule[key] for key in rule if key not in left_out} | settings]}


def _guesses(outcome: Outcome, has_samples: bool) -> Iterator[Patch]:
    review, record, denial = outcome.review, outcome.record, outcome.denial
    target, policy = review.target, review.policy
    if not denial or not target or isinstance(denial, RuleDenial) or record["host"] != target.host:
        return  # a host that the record masks holds a secret

    def rules(**settings: Any) -> Iterator[Patch]:
        return _rules([record["method"], *review.overrides], target, record["path"], **settings)

    if denial.code is Code.EGRESS_DENIED:
        yield from rules()
    elif denial.code is Code.DESTINATION_DENIED and review.addresses:
        yield from rules(allow_private=True)
    elif denial.code is Code.HEADER_DENIED:
        names = filter(review.snapshot.judge.forbids_header, by_name(review.flow.request.data.headers.fields))
        yield {"headers": {"permit": [*policy.headers.permit, *(name.decode() for name in names)]}}
    elif denial.code in (Code.CREDENTIAL_PLACEMENT_DENIED, Code.UNKNOWN_CREDENTIAL_PLACEHOLDER):
        yield from rules(body_placeholders="text")
        yield from _bindings(outcome, target)
    elif denial.code in (Code.DLP_BLOCKED, Code.RESPONSE_SECRET_BLOCKED) and review.terms:
        side = "dlp" if denial.code is Code.DLP_BLOCKED else "responses"
        place = "request" if side == "dlp" else "response"
        found = [each for each in record.get("findings", ()) if each["place"].startswith(place)]
        # A sample's fingerprint matches no real value.
        if found and not has_samples and all("fingerprint" in each for each in found):
            yield {"dlp": {"ignore": sorted(policy.dlp_ignore.union(each["fingerprint"] for each in found))}}
        skipped = getattr(policy, f"{side}_detect") - getattr(review.terms, f"{side}_detect")
        yield from rules(**{side: {"skip": sorted(skipped.union(each["detector"] for each in found))}})
    elif denial.code in (Code.REQUEST_TOO_LARGE, Code.RESULT_TOO_LARGE):
        side = "request" if denial.code is Code.REQUEST_TOO_LARGE else "response"
        declared = int(getattr(review, f"{side}_values", {}).get(b"content-length", 0) if review.terms else 0)
        size = max(declared, getattr(review, f"{side}_inspection").decoded)
        yield from rules(limits={f"{side}_bytes": f"{-(-size // MIB)}MiB" if size > MIB else size})
        yield from rules(limits={"scan_bytes": describe("bytes", max(4 * review.limits.scan_bytes, size))})
    elif denial.code is Code.REDIRECT_DENIED:
        yield {"redirects": {"cross_host": "allowed"}}
        with contextlib.suppress(KeyError, ValueError):
            onward = parse_url(record["redirectTarget"])[0]
            for method in dict.fromkeys(("GET", record["method"])):
                yield from list(_rules([method], onward, onward.path))[:1]
            yield from list(_rules([record["method"]], onward, onward.path, allow_private=True))[:1]
        yield {"redirects": {"max_hops": review.hops + 1}}


def _bindings(outcome: Outcome, target: Target) -> Iterator[Patch]:
    data, policy = outcome.review.flow.request.data, outcome.review.policy
    named = outcome.review.snapshot.finder.names_in(data.path, data.headers.fields)
    methods = {data.method.decode(), *outcome.review.overrides}
    for credential, placements in named.items():
        if bound := policy.credentials.get(credential):
            if not any(host.matches(target) for host in bound.hosts):
                yield {"credentials": {credential: {"hosts": [*map(str, bound.hosts), target.origin]}}}
            elif bound.methods and (lacking := sorted(methods - bound.methods)):
                yield {"credentials": {credential: {"methods": [*sorted(bound.methods), *lacking]}}}
            elif out_of_scope(bound, data.method.decode(), target):
                yield {"credentials": {credential: {"paths": [*bound.patterns, outcome.record["path"]]}}}
            elif bound.auth.isdisjoint(placements):
                yield {"credentials": {credential: {"auth": [*sorted(bound.auth), placements[0]]}}}


def _combine(change: Patch, more: Patch) -> Patch:
    for key, value in more.items():
        if key == "allow":
            rules = change.setdefault(key, [])
            same = [rule for rule in rules if _is_extended_by(rule, value[0])]
            if same:
                _combine(same[0], value[0])
            else:
                rules += value
        elif isinstance(value, dict):
            _combine(change.setdefault(key, {}), value)
        else:
            change[key] = value
    return change


def _is_extended_by(rule: Patch, other: Patch) -> bool:
    same_place = all(rule.get(key) == other.get(key) for key in ("host", "paths"))
    return same_place and set(rule.get("methods", "*")) <= set(other.get("methods", "*"))


def _amended(loaded: Loaded, change: Patch) -> Loaded:
    """Built from the very text that the author is shown."""
    main, *included = loaded.files
    root = _overlay(main.root, document.parse(to_yaml(change), main.path, []))
    return build([main._replace(root=root), *included])


def _overlay(base: Node, top: Node) -> Node:
    entries = dict(base.entries())
    for name, (key, value) in top.entries().items():
        if name == "allow":  # first, since the first rule to set something has the last word
            value.value = [*value.items(), *base.at(name).items()]
        entries[name] = (key, _overlay(base.at(name), value) if value.entries() else value)
    return Node(entries, base.file, base.line, base.column)
