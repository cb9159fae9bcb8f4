"""The policy's decisions on destinations, addresses and header names. Values in, a verdict out."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from ipaddress import ip_address
from typing import Any

from msgspec.structs import replace

from broker.codes import Code, Denial
from broker.policy import paths
from broker.policy.addresses import Reach, as_address, reach_of, wrapped_ipv4
from broker.policy.hosts import Target
from broker.policy.model import Credential, Limits, Policy, Rule, Terms

FORBIDDEN_HEADERS = (
    *("proxy-*", "x-egress-*", "forwarded", "via", "x-forwarded-*", "x-real-ip"),
    *("x-http-method", "x-http-method-override", "x-method-override", "x-original-method"),
    *("x-original-url", "x-original-uri", "x-rewrite-url", "x-http-host-override", "x-original-host"),
)
NOT_LISTED = "no allow rule covers"  # `learn` looks for this in records
_FEW_RULES = 8  # for one origin; these are quicker to try than to look up


class RuleDenial(Denial):
    """A denial that a particular rule made."""

    def __init__(self, rule: Rule, what: str) -> None:
        super().__init__(Code.DESTINATION_DENIED, f"deny {rule} matches {what}")
        self.rule = rule


class HostIndex:
    """Rules by host, so that the cost of a request does not grow with the policy."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self._by_host: dict[str, list[tuple[int, Rule]]] = defaultdict(list)
        for position, rule in enumerate(rules):
            self._by_host[rule.host.host].append((position, rule))

    def for_host(self, host: str) -> list[Rule]:
        labels = host.split(".")
        keys = [host, "*", *("*." + ".".join(labels[start:]) for start in range(1, len(labels)))]
        return [rule for _, rule in sorted(row for key in keys for row in self._by_host.get(key, ()))]

    def find(self, origin: Target) -> list[Rule]:
        return [rule for rule in self.for_host(origin.host) if rule.host.matches(origin)]


class _PathIndex:
    """One origin's allow rules by the whole segments that their paths start with, for the same reason."""

    def __init__(self, rules: list[Rule]) -> None:
        self.rules = rules
        self._by_start: dict[str, list[int]] = defaultdict(list)
        for position, rule in enumerate(rules if len(rules) > _FEW_RULES else ()):
            for pattern in map(paths.literal_reading, rule.patterns or ["/*"]):
                start, star, _ = pattern.partition("*")
                self._by_start[start.rpartition("/")[0] if star else start].append(position)
        self._depth = max((start.count("/") for start in self._by_start), default=0)

    def candidates(self, path: str) -> list[Rule]:
        if not self._by_start:
            return self.rules
        segments = path.split("/", self._depth + 1)
        starts = ["", *("/".join(segments[:end]) for end in range(2, len(segments) + 1))]
        return [
            self.rules[at] for at in sorted({at for each in starts for at in self._by_start.get(each, ())})
        ]


def _header_globs(globs: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(fnmatch.translate(glob.replace("_", "-")) for glob in globs) or "(?!)")


class Judge:
    """With `report_only`, a request that no allow rule covers gets terms too, with no rules in them."""

    def __init__(self, policy: Policy, *, report_only: bool = False) -> None:
        self._policy = policy
        self._report_only = report_only
        self._allow = HostIndex(policy.allow)
        self._deny = HostIndex(rule for rule in policy.deny if rule.network is None)
        self._deny_networks = [rule for rule in policy.deny if rule.network is not None]
        self._forbid = _header_globs(FORBIDDEN_HEADERS + policy.headers.forbid)
        self._permit = _header_globs(policy.headers.permit)
        self._rules_for = lru_cache(2048)(self._find_rules)
        self._terms_of = lru_cache(2048)(self._merge)
        self._vetted = lru_cache(2048)(self._vet)
        scoped: list[Rule | Credential] = [*policy.allow, *policy.deny, *policy.credentials.values()]
        # A report is what `learn` drafts rules from, and those name methods.
        self.minds_methods = report_only or any(each.methods is not None for each in scoped)
        self._harmless: set[bytes] = set()

    def request(self, method: str, target: Target) -> Terms:
        """The terms on which this request may go, before its name is resolved."""
        deny, index, has_paths = self._rules_for(target.scheme, target.host, target.port)
        allow = index.rules
        if deny or has_paths:
            _apply_deny_rules(deny, method, target, target.origin, has_paths)
        path = paths.literal_reading(target.path) if has_paths else ""
        matching = [
            rule
            for rule in index.candidates(path)
            if (rule.methods is None or method in rule.methods)
            and (rule.paths is None or rule.paths.fullmatch(path))
        ]
        if not matching and not self._report_only:
            near = f"; {allow[0]} covers the host only" if allow else ""
            raise Denial(Code.EGRESS_DENIED, f"{NOT_LISTED} {method} {target.origin}{target.path}{near}")
        terms = self._terms_of(tuple(matching)) if matching else self._unlisted(target, allow)
        if as_address(target.host):
            self.addresses(method, target, terms, (target.host,))
        return terms

    def not_denied(self, method: str, target: Target) -> Terms:
        """For a destination that needs no allow rule: a token endpoint that the policy names."""
        deny, _, _ = self._rules_for(target.scheme, target.host, target.port)
        _apply_deny_rules(deny, method, target, target.origin, any(rule.paths for rule in deny))
        return replace(self._terms_of(()), names_host=self._policy.opens_named_addresses)

    def addresses(self, method: str, target: Target, terms: Terms, addresses: Sequence[str]) -> None:
        """Refuses unless every address is fit to connect to."""
        for address in addresses:
            deny, fault = self._vetted(target[:3], address, terms.names_host, terms.allow_private)
            if deny:
                _apply_deny_rules(deny, method, target, address, any(rule.paths for rule in deny))
            if fault:
                raise Denial(Code.DESTINATION_DENIED, fault)

    def first_forbidden(self, fields: Iterable[tuple[bytes, bytes]]) -> bytes | None:
        harmless = self._harmless
        for name, _ in fields:
            if name not in harmless:
                if self.forbids_header(name):
                    return name
                if len(harmless) > 2048:
                    harmless.clear()
                if len(name) < 128:  # the sandbox chooses them
                    harmless.add(name)
        return None

    def forbids_header(self, name: bytes) -> bool:
        text = name.decode("latin-1").lower().replace("_", "-")  # CGI servers read _ as -
        return bool(self._forbid.match(text) and not self._permit.match(text))

    def _find_rules(self, scheme: str, host: str, port: int) -> tuple[list[Rule], _PathIndex, bool]:
        origin = Target(scheme, host, port, "")
        deny, allow = self._deny.find(origin), self._allow.find(origin)
        if as_address(host):
            deny += self._denying_networks(origin, host)
        return deny, _PathIndex(allow), any(rule.paths for rule in deny + allow)

    def _denying_networks(self, origin: Target, text: str) -> list[Rule]:
        address = ip_address(text)
        inner = wrapped_ipv4(address) or address
        return [
            rule
            for rule in self._deny_networks
            if rule.network and (address in rule.network or inner in rule.network)
            if rule.host.matches(origin)
        ]

    def _merge(self, rules: tuple[Rule, ...]) -> Terms:
        settings: dict[str, Any] = {}
        for rule in reversed(rules):  # so that the first rule to set something has the last word
            settings |= rule.settings
        limits = {key: settings.pop(key) for key in Limits.__struct_fields__ if key in settings}
        return Terms(
            rules=rules,
            limits=replace(self._policy.limits, **limits),
            dlp_detect=self._policy.dlp_detect - settings.pop("dlp_skip", frozenset()),
            responses_detect=self._policy.responses_detect - settings.pop("responses_skip", frozenset()),
            names_host=self._policy.opens_named_addresses and any(rule.host.host[0] != "*" for rule in rules),
            **settings,
        )

    def _unlisted(self, target: Target, covering: list[Rule]) -> Terms:
        """Rules for other paths of this origin still say whether it may be private, but open no metadata."""
        near, address = self._terms_of(tuple(covering)), as_address(target.host)
        return replace(
            self._terms_of(()),
            names_host=near.names_host and not (address and reach_of(address) is Reach.LINK_LOCAL),
            allow_private=near.allow_private,
            any_port=bool(covering) or (target.scheme, target.port) == ("https", 443),
        )

    def _vet(
        self, place: tuple[str, str, int], text: str, named: bool, allow_private: bool
    ) -> tuple[list[Rule], str]:
        origin, address = Target(*place, ""), ip_address(text)
        reach = reach_of(address)
        ranges = [network for network in self._policy.network.allow_private if address in network]
        if reach is Reach.PUBLIC or (named and origin.host == text):
            fix = ""
        elif reach is Reach.NOT_A_HOST:
            fix = "no setting allows that"
        elif reach is Reach.LINK_LOCAL:
            # A range as wide as 0.0.0.0/0 must not open the metadata service by accident.
            exact = any(reach_of(network[0]) is reach_of(network[-1]) is reach for network in ranges)
            fix = "" if exact else "to allow it, list that very address under network.allow_private"
        elif allow_private or ranges or (named and origin.host == "localhost" and reach is Reach.LOOPBACK):
            fix = ""
        else:
            fix = "to allow it, set allow_private on the rule or list its range under network.allow_private"
        subject = text if origin.host == text else f"{origin.host} resolves to {text}, which"
        return self._denying_networks(origin, text), fix and f"{subject} is {reach.value}; {fix}"


def _apply_deny_rules(rules: list[Rule], method: str, target: Target, what: str, has_paths: bool) -> None:
    readings = paths.all_readings(target.path) if has_paths else set()
    if paths.has_dot_segment(readings):
        raise Denial(Code.DESTINATION_DENIED, "the path has a dot segment, and this host has path rules")
    for rule in rules:
        if (rule.methods is None or method in rule.methods) and (
            rule.paths is None or any(map(rule.paths.fullmatch, readings))
        ):
            raise RuleDenial(rule, f"{method} {what}")
