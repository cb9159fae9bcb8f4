"""What is valid in a policy, and yet is probably not what its author meant."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from broker.authoring import slips
from broker.authoring.probes import Origin, origins
from broker.codes import Denial
from broker.policy.addresses import all_loopback
from broker.policy.document import Place, Problem
from broker.policy.files import Library
from broker.policy.hosts import normalize_host, parse_url
from broker.policy.judge import Judge, RuleDenial
from broker.policy.load import Loaded
from broker.policy.model import GitHubApp, HostPattern, OAuth2, Policy, Rule, Terms
from broker.proxy.resolver import Resolver
from broker.scan.detectors import GROUPS
from broker.scan.findings import ScanError
from broker.scan.scanner import Scanner

URL_PASSWORD = re.compile(r"://[^\s:@/]*:(?!scrydon_secret_|<secret:)(\S+)@")
_OR_BASE = ", or give --base if this is a base policy"


def policy_warnings(loaded: Loaded, *, base: bool = False) -> list[Problem]:
    """A base policy allows nothing itself, since grants do that."""
    policy, survey = loaded.policy, _Survey(loaded.policy, base)
    found = [*survey.allow_rules(), *survey.deny_rules(), *_credentials(loaded, survey)]
    for rule in policy.allow:
        if why := _open_to_strangers(rule.host.host):
            found.append(Problem(rule.place, f"{why}; list the hosts that you need"))
    found += [each for rule in policy.allow + policy.deny for each in slips.in_paths(rule)]
    found += [each for file in loaded.files for each in slips.in_patterns(file.root)]
    proxy = loaded.files[0].root.at("network", "parent_proxy")
    if policy.network.parent_proxy and isinstance(policy.network.parent_proxy.password, str):
        text = "the parent proxy's password is in the file; use the long form, with `password: {env: NAME}`"
        found.append(Problem(proxy.place, text))
    shipped = {file.path for file in loaded.files if file.shipped}
    return [problem for problem in found if problem.place.file not in shipped]


def empty_includes(loaded: Loaded, library: Library) -> Iterator[Problem]:
    for file in loaded.files:
        if not (file.shipped or library.texts[file.path].strip()):
            yield Problem(
                Place(file.path), "this included file is empty; if that is meant, put a comment in it"
            )


def literal_secrets(file: Path, text: str, scanner: Scanner) -> Iterator[Problem]:
    """Comments count too."""
    data = text.encode()
    try:
        findings = scanner.find(data, GROUPS["secrets"])
    except ScanError:
        yield Problem(Place(file), "this file is full of what look like secrets; remove them")
        return
    line, position = 1, 0
    for finding in sorted(set(findings), key=lambda found: found.start):
        line, position = line + data.count(b"\n", position, finding.start), finding.start
        column = len(data[data.rfind(b"\n", 0, position) + 1 : position].decode(errors="replace")) + 1
        fix = f"if it is real, revoke it and use `from`. In a test, write <sample:{finding.detector}>"
        yield Problem(Place(file, line, column), f"this looks like a literal {finding.detector}; {fix}", True)


@cache
def _suffixes() -> tuple[frozenset[str], dict[str, str]]:
    """The Public Suffix List, and for each name above an entry, one such entry."""
    from publicsuffixlist import PSLFILE

    lines = [line.strip() for line in Path(PSLFILE).read_text("utf-8").splitlines()]
    entries = [line for line in lines if line and not line.startswith(("//", "!"))]
    for number, entry in enumerate(entries):
        if not entry.isascii():
            entries[number] = ".".join(
                label if label.isascii() else normalize_host(label) for label in entry.split(".")
            )
    above: dict[str, str] = {}
    for entry in sorted(entries, key=len):
        labels = entry.split(".")
        for start in range(1, len(labels)):
            above.setdefault(".".join(labels[start:]), entry)
    return frozenset(entries), above


def _open_to_strangers(host: str) -> str:
    if host == "*":
        return '"*" allows every host, so data can be sent to anyone'
    if host[0] != "*":
        return ""
    name, (entries, above) = host[2:], _suffixes()
    if name in entries or host in entries or "*." + name.partition(".")[2] in entries:
        return f"{name} is a public suffix, so anyone can get a name that {host} allows"
    if name in above:
        return f"{host} covers the public suffix {above[name]}, under which anyone can get a name"
    return ""


def _credentials(loaded: Loaded, survey: "_Survey") -> Iterator[Problem]:
    for name, credential in loaded.policy.credentials.items():
        if isinstance(credential.provider, OAuth2 | GitHubApp):
            target = parse_url(credential.provider.token_url)[0]
            addresses = Resolver().known(target.host, loaded.policy.network) or ()
            if target.scheme == "http" and not all_loopback(addresses):
                text = f"credential {name!r} would be minted over plain http, which is refused; use https"
                yield Problem(loaded.files[0].root.at("credentials", name).place, text)
        nodes = loaded.files[0].root.at("credentials", name, "hosts").items()
        for node, host in zip(nodes, credential.hosts, strict=True):
            subject = f"credential {name!r} is bound to {host}"
            if host.host[0] == "*":
                text = (
                    f"{subject}, so whoever runs any host there can receive it; list the hosts that need it"
                )
                yield Problem(node.place, text)
            if survey.base:
                continue
            if not (reached := survey.reached(host)):
                fix = "allow it, or correct the name" if loaded.policy.allow else f"allow it{_OR_BASE}"
                yield Problem(node.place, f"{subject}, which no rule allows; {fix}")
            elif not any(reached):
                yield Problem(node.place, f"{subject}, which is allowed over plain http only; allow https")


class _Survey:
    """What each rule does, over every class of request."""

    def __init__(self, policy: Policy, base: bool) -> None:
        self._policy, self._judge, self.base = policy, Judge(policy), base
        self._needed: set[Rule] = set()
        self._company: dict[Rule, list[set[Rule]]] = defaultdict(list)  # the rules beside it, in each class
        self._on_allowed_hosts: set[Rule] = set()
        self._first: set[Rule] = set()
        self._applied: dict[Rule, set[str]] = defaultdict(set)
        self._blocked: dict[Rule, str] = {}
        self._earlier_deny: dict[Rule, Rule] = {}
        self._open: dict[str, list[tuple[Origin, bool]]] = defaultdict(list)  # and whether a secret may go
        for origin in origins([policy]):
            self._visit(origin)

    def _visit(self, origin: Origin) -> None:
        target, (rules,) = origin.target, origin.rules
        self._on_allowed_hosts.update(rules.deny)
        addresses = Resolver().known(target.host, self._policy.network) or ()
        is_open = len(rules.allow) == 1 and not addresses and all(rule.network for rule in rules.deny)
        if is_open:
            self._trust(rules.allow[0])
        for probe in () if is_open else origin.probes():
            ((allow, deny),) = probe.matched
            if not allow:
                continue
            by_name = [rule for rule in deny if not rule.network]
            self._needed.update(by_name[:1])
            self._earlier_deny |= dict.fromkeys(by_name[1:], *by_name[:1])
            try:
                terms = self._judge.request(probe.method, probe.target)
                self._judge.addresses(probe.method, probe.target, terms, addresses)
            except Denial as denial:
                why = (
                    f"deny {denial.rule} refuses it all; narrow that rule, or remove this one"
                    if isinstance(denial, RuleDenial)
                    else denial.reason
                )
                self._blocked |= dict.fromkeys(allow, why if "; " in why else f"{why}; remove the rule")
            else:
                is_open = True
                self._note(terms, bool(addresses) and not terms.allow_private)
        if not origin.complete:
            is_open = True
            for rule in (*rules.allow, *rules.deny):
                self._trust(rule)
        if is_open:
            self._open[target.host].append((origin, target.scheme == "https" or all_loopback(addresses)))

    def _trust(self, rule: Rule) -> None:
        self._needed.add(rule)
        self._applied[rule].update(rule.setting_names)

    def _note(self, terms: Terms, name_matters: bool) -> None:
        self._first.add(terms.rules[0])
        together = set(terms.rules)
        for rule in terms.rules:
            self._company[rule].append(together)
            self._applied[rule].update(terms.settings_from(rule))
        naming = [rule for rule in terms.rules if rule.host.host[0] != "*"]
        if name_matters and len(naming) == 1:  # a rule that spells out a private address also opens it
            self._needed.update(naming)

    def reached(self, host: HostPattern) -> list[bool]:
        """For each allowed origin that it covers, whether a secret may travel there."""
        groups = self._open.values() if host.host[0] == "*" else [self._open.get(host.host, [])]
        return [safe for group in groups for origin, safe in group if host.matches(origin.target)]

    def allow_rules(self) -> Iterator[Problem]:
        spare: set[Rule] = set()
        for rule in reversed(self._policy.allow):  # of two equal rules, the later one is spare
            company, applied = self._company.get(rule, []), self._applied[rule]
            unused = ", ".join(name for name in rule.setting_names if name not in applied)
            if not company and rule not in self._needed:
                if rule in self._blocked:
                    yield Problem(rule.place, f"rule {rule.id!r} is unreachable: {self._blocked[rule]}")
                continue
            stands = rule in self._needed or applied or (rule.has_own_id and rule in self._first)
            if not stands and all(len(rules) > len(rules & spare) + 1 for rules in company):
                spare.add(rule)
                other = min(company[0] - spare, key=lambda each: each.place)
                if unused:
                    text = f"is shadowed by {other}, so its {unused} never applies; move it above that rule"
                else:
                    text = f"is shadowed: {other} allows the same requests; remove one, or narrow that rule"
                yield Problem(rule.place, f"rule {rule.id!r} {text}")
            elif unused:
                text = f"the {unused} of rule {rule.id!r} is shadowed by an earlier rule's; move this rule up"
                yield Problem(rule.place, text)

    def deny_rules(self) -> Iterator[Problem]:
        whole: dict[object, Rule] = {}  # those with no methods or paths
        for rule in self._policy.deny:
            ranges = (
                [rule.network.supernet(n) for n in range(rule.network.prefixlen + 1)]
                if rule.network
                else [None]
            )
            earlier = next(filter(None, (whole.get((rule.host, network)) for network in ranges)), None)
            if earlier := earlier or (None if rule in self._needed else self._earlier_deny.get(rule)):
                text = f"is shadowed: {earlier} denies the same requests; remove it"
                yield Problem(rule.place, f"deny rule {rule.id!r} {text}")
            elif not (rule.methods or rule.paths):  # a whole host may well be listed just to be sure
                whole[rule.host, rule.network] = rule
            elif not (self.base or rule.network or rule in self._on_allowed_hosts):
                fix = "check the name, scheme and port" if self._policy.allow else f"remove it{_OR_BASE}"
                text = f"is unreachable: no rule allows its host; {fix}"
                yield Problem(rule.place, f"deny rule {rule.id!r} {text}")
