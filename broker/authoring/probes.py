"""Divides all possible requests into classes that some policies treat alike, with one probe for each.

A question about every request then becomes a question about the probes, which the judge answers.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from ipaddress import IPv6Address, ip_address
from typing import NamedTuple
from urllib.parse import quote

from broker.authoring.globs import Glob, examples
from broker.authoring.simulation import PUBLIC_ADDRESS
from broker.policy import paths
from broker.policy.addresses import REACH_OF_RANGE, Address, reach_of, wrapped_ipv4
from broker.policy.hosts import Target
from broker.policy.judge import HostIndex
from broker.policy.model import Policy, Rule
from broker.policy.rules import METHODS

_COMMON_FIRST = list(dict.fromkeys(["GET", "POST", "PUT", "PATCH", "DELETE", *sorted(METHODS), "OTHER"]))
_PLAIN_PATH = re.compile(r"(?:/[\w.~@:+=,-]+)*/?", re.ASCII)


class Rules(NamedTuple):
    """Those of one policy, in order."""

    allow: Sequence[Rule]
    deny: Sequence[Rule]


class Probe(NamedTuple):
    methods: Sequence[str]  # any of them would do
    target: Target
    matched: Sequence[Rules]  # for each policy; deny rules whatever their address range

    @property
    def method(self) -> str:
        return self.methods[0]

    @property
    def url(self) -> str:
        return self.target.origin + (self.target.path if self.target.path != "*" else " *")


class Origin:
    """Stands for all the hosts that the same rules and credentials cover, at one scheme and port."""

    def __init__(self, target: Target, rules: Sequence[Rules]) -> None:
        self.target = target
        self.rules = rules
        self.complete = True  # False once `probes` has had to leave some class out

    def _method_classes(self) -> list[list[str]]:
        sets = {rule.methods for side in self.rules for group in side for rule in group if rule.methods}
        classes: dict[tuple[bool, ...], list[str]] = defaultdict(list)
        for method in _COMMON_FIRST:
            classes[tuple(method in methods for methods in sets)].append(method)
        return list(classes.values())

    def odd_probes(self) -> Iterator[Probe]:
        """The two kinds of path that no pattern describes."""
        for methods in self._method_classes():
            yield Probe(methods, self.target._replace(path="/x/../y"), ())
        yield Probe(["OPTIONS"], self.target._replace(path="*"), ())

    def probes(self) -> Iterator[Probe]:
        groups = [
            (group, deny) for side in self.rules for group, deny in zip(side, (False, True), strict=True)
        ]
        owners: dict[Glob | None, list[tuple[int, int]]] = defaultdict(list)
        for number, (group, deny) in enumerate(groups):
            for position, rule in enumerate(group):
                for text in rule.patterns or [""]:
                    glob = Glob(paths.literal_reading(text), deny) if text else None
                    owners[glob].append((number, position))
        found = examples(frozenset(glob for glob in owners if glob))
        self.complete, method_classes = found.complete, self._method_classes()
        for globs, example in found.paths.items():
            matched: list[list[Rule]] = [[] for _ in groups]
            for number, position in sorted({owner for glob in (None, *globs) for owner in owners[glob]}):
                matched[number].append(groups[number][0][position])
            path = quote(example, safe="/%@:+=,!$&'()*", errors="surrogateescape")
            if not _PLAIN_PATH.fullmatch(path) and matched != [_matching(path, *group) for group in groups]:
                self.complete = False  # some server would read the example as a path of another class
            for methods in method_classes:
                kept = [[r for r in rules if not r.methods or methods[0] in r.methods] for rules in matched]
                sides = [Rules(*kept[at : at + 2]) for at in range(0, len(kept), 2)]
                if any(side.allow or side.deny for side in sides):
                    yield Probe(methods, self.target._replace(path=path), sides)


def _matching(path: str, rules: Sequence[Rule], deny: bool) -> list[Rule]:
    readings = paths.all_readings(path) if deny else {paths.literal_reading(path)}
    if deny and paths.has_dot_segment(readings):
        return []
    return [rule for rule in rules if not rule.paths or any(map(rule.paths.fullmatch, readings))]


def origins(policies: Sequence[Policy]) -> Iterator[Origin]:
    """Those that some allow rule covers."""
    indexes = [(HostIndex(policy.allow), HostIndex(policy.deny)) for policy in policies]
    for host in _hosts(policies):
        covering = (rule.host for allow, _ in indexes for rule in allow.for_host(host))
        for scheme, port in dict.fromkeys((pattern.scheme, pattern.port) for pattern in covering):
            assert scheme and port
            target = Target(scheme, host, port, "/")
            yield Origin(target, [Rules(allow.find(target), deny.find(target)) for allow, deny in indexes])


def _hosts(policies: Sequence[Policy]) -> list[str]:
    """Each name that a policy spells out, and one more under each wildcard."""
    named: dict[str, None] = {}
    for policy in policies:
        patterns = [rule.host for rule in policy.allow + policy.deny]
        patterns += [host for credential in policy.credentials.values() for host in credential.hosts]
        named |= dict.fromkeys([*(pattern.host for pattern in patterns), *policy.network.hosts])

    def unnamed(wildcard: str) -> str:
        tails = ("", *map(str, range(len(named) + 1)))
        if wildcard == "*":
            suffix = next(f".example{tail}" for tail in tails if f"*.example{tail}" not in named)
        else:
            suffix = wildcard[1:]
        return next(f"any{tail}{suffix}" for tail in tails if f"any{tail}{suffix}" not in named)

    hosts = [unnamed(host) if host[0] == "*" else host for host in named]
    if any(rule.host.host == "*" for policy in policies for rule in policy.allow):
        hosts += ["localhost", *addresses(policies)]
    return list(dict.fromkeys(hosts))


def addresses(policies: Sequence[Policy]) -> list[str]:
    """One for each combination of reach and listed ranges. An ordinary public one comes first."""
    listed = list(
        {rule.network for policy in policies for rule in policy.deny if rule.network}.union(
            *(policy.network.allow_private for policy in policies)
        )
    )
    edges: list[Address] = list(map(ip_address, (PUBLIC_ADDRESS, "10.0.0.1", "127.0.0.1", "169.254.0.1")))
    for network in sorted([*listed, *(network for network, _ in REACH_OF_RANGE)], key=str):
        edges += [network[0]] + ([network[-1] + 1] if int(network[-1]) + 1 < 2**network.max_prefixlen else [])
    wrapped = (
        IPv6Address(int(IPv6Address(prefix)) | int(edge) << shift)
        for prefix, shift in (("::ffff:0:0", 0), ("64:ff9b::", 0), ("64:ff9b:1::", 0), ("2002::", 80))
        for edge in edges
        if edge.version == 4
    )
    classes: dict[object, Address] = {}
    for address in itertools.chain(edges, wrapped):
        inner = wrapped_ipv4(address) or address
        inside = tuple((address in network, inner in network) for network in listed)
        classes.setdefault((reach_of(address), inside), address)
    return [address.compressed for address in classes.values()]
