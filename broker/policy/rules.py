"""Reads `allow` and `deny` rules and the host patterns in them."""

import re
from collections.abc import Iterable
from http import HTTPMethod
from ipaddress import ip_network
from typing import Any

from broker.policy import paths, readers
from broker.policy.addresses import as_address
from broker.policy.document import Node
from broker.policy.hosts import DEFAULT_PORTS, split_authority
from broker.policy.model import HostPattern, Rule
from broker.policy.readers import boolean, choice, count, duration, list_of, section, size, text

_WEBDAV = "ACL COPY LOCK MERGE MKCALENDAR MKCOL MOVE PROPFIND PROPPATCH REPORT SEARCH UNLOCK"
_METHODS = {*HTTPMethod.__members__, *_WEBDAV.split(), "LINK", "PURGE", "QUERY", "UNLINK"} - {"CONNECT"}
_SCHEMES = {"http": "http", "https": "https", "ws": "http", "wss": "https"}
_RANGE = re.compile(r"[0-9.]+/\d+|[0-9A-Fa-f.]*:[0-9A-Fa-f.]*:[0-9A-Fa-f:.]*/\d+")


def host_pattern(value: str) -> HostPattern:
    """`[scheme://]host[:port]`. A scheme implies its port; what is left out stays None."""
    written, separator, rest = value.strip().rpartition("://")
    scheme = _SCHEMES.get(written.lower())
    if separator and not scheme:
        raise ValueError(f"only http and https pass through the broker, not {written!r}")
    if _RANGE.fullmatch(rest):
        raise ValueError("an address range can stand only in `deny` or in network.allow_private")
    if "@" in rest:
        raise ValueError("a host has no user name or password; bind those under `credentials`")
    if re.search(r"[\s,]", rest):
        raise ValueError("give one host per list item, each after a dash and a space")
    authority, _, path = rest.partition("/")
    if path:
        raise ValueError(f"a host has no path; write `host: {authority}`, and list the path under `paths`")
    if authority.startswith("."):
        raise ValueError(f'to cover subdomains, write "*{authority}"')
    if authority.count(":") > 1 and as_address(authority):
        authority = f"[{authority}]"
    wildcard = authority.startswith(("*.", "*:")) or authority == "*"
    if "*" in authority[wildcard:]:
        raise ValueError('* can only be the whole first label, as in "*.example.com"')
    host, port = split_authority("x" + authority[1:] if wildcard else authority)
    return HostPattern(scheme, "*" + host[1:] if wildcard else host, port or DEFAULT_PORTS.get(scheme or ""))


@text
def _method(value: str) -> str:
    if value.upper() not in _METHODS:
        hint = readers.suggest(value, map(str.lower, _METHODS))
        raise ValueError(f"unknown method {value!r}; {hint}")
    return value.upper()


def _methods(names: Iterable[str]) -> frozenset[str]:
    methods = frozenset(names)
    return methods | {"HEAD"} if "GET" in methods else methods


@text
def _allowed_host(value: str) -> dict[str, Any]:
    pattern = host_pattern(value)
    scheme = pattern.scheme or "https"
    return {"id": value, "host": HostPattern(scheme, pattern.host, pattern.port or DEFAULT_PORTS[scheme])}


@text
def _denied_host(value: str) -> dict[str, Any]:
    if _RANGE.fullmatch(value):
        return {"id": value, "host": HostPattern(None, "*", None), "network": ip_network(value, strict=False)}
    pattern = host_pattern(value)
    if as_address(pattern.host):  # it applies to whatever name resolves there
        anywhere = HostPattern(pattern.scheme, "*", pattern.port)
        return {"id": value, "host": anywhere, "network": ip_network(pattern.host)}
    return {"id": value, "host": pattern}


RULE_LIMITS: dict[str, readers.Reader[Any]] = {
    "requests": count,
    "rate": readers.rate,
    "request_bytes": size,
    "response_bytes": size,
    "message_bytes": size,
    "scan_bytes": size,
    "request_timeout": duration,
    "connect_timeout": duration,
}
_MATCH_KEYS: dict[str, readers.Reader[Any]] = {
    "id": readers.matching(r"[\w.:/-]{1,100}", "a rule id: up to 100 letters, digits and . : / _ -"),
    "methods": list_of(_method, empty="list at least one method, or leave `methods` out to cover all"),
    "paths": list_of(
        text(paths.check_pattern), empty="list at least one path, or leave `paths` out to cover all"
    ),
}
# Detector names stay nodes until every file has been read, since any of them may define a pattern.
_SKIP = list_of(lambda node: node)
_DENY = section({"host": _denied_host, **_MATCH_KEYS}, required=["host"])
_ALLOW = section(
    {
        "host": _allowed_host,
        **_MATCH_KEYS,
        "limits": section(RULE_LIMITS),
        "dlp": section({"skip": _SKIP, "action": choice("block", "redact", "report")}),
        "responses": section({"skip": _SKIP, "action": choice("block", "report")}),
        "allow_private": boolean,
        "body_placeholders": choice("check", "text"),
    },
    required=["host"],
)


def allow_rule(node: Node) -> tuple[Node, dict[str, Any]]:
    return node, _ALLOW(node) if isinstance(node.value, dict) else {"host": _allowed_host(node)}


def deny_rule(node: Node) -> tuple[Node, dict[str, Any]]:
    return node, _DENY(node) if isinstance(node.value, dict) else {"host": _denied_host(node)}


class RuleBuilder:
    """Builds rules with ids that are unique across all files: budgets and metrics go by them."""

    def __init__(self, detectors: readers.Reader[frozenset[str]]) -> None:
        self._detectors = detectors
        self._given: dict[str, Node] = {}
        self._uses: dict[str, int] = {}

    def build(self, node: Node, values: dict[str, Any], *, deny: bool) -> Rule:
        name = values.get("id") or values["host"]["id"]
        if "id" in values:
            if name in self._given:
                raise node.invalid(f"the id {name!r} is already used at {self._given[name].where}")
            self._given[name] = node
        uses = self._uses[name] = self._uses.get(name, 0) + 1
        name = name if uses == 1 else f"{name}#{uses}"
        return Rule(
            id=name,
            where=node.where,
            host=values["host"]["host"],
            network=values["host"].get("network"),
            methods=_methods(values["methods"]) if "methods" in values else None,
            paths=paths.compile_patterns(values["paths"], deny=deny) if "paths" in values else None,
            settings=self._settings(name, values),
        )

    def _settings(self, name: str, values: dict[str, Any]) -> dict[str, object]:
        settings = dict(values.get("limits", {}))
        for key, own in (("requests", "budget"), ("rate", "pace")):  # these add to the global ones
            if key in settings:
                settings[own] = (name, settings.pop(key))
        settings |= {key: values[key] for key in ("allow_private", "body_placeholders") if key in values}
        for side in ("dlp", "responses"):
            scanning = values.get(side, {})
            if "action" in scanning:
                settings[f"{side}_action"] = scanning["action"]
            if "skip" in scanning:
                settings[f"{side}_skip"] = frozenset().union(*map(self._detectors, scanning["skip"]))
        return settings
