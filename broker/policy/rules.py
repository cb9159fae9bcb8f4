"""Reads `allow` and `deny` rules and the host patterns in them."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from http import HTTPMethod
from ipaddress import ip_network
from typing import Any

from broker.policy import paths, readers
from broker.policy.addresses import as_address
from broker.policy.document import Node
from broker.policy.hosts import DEFAULT_PORTS, split_authority
from broker.policy.model import HostPattern, Rule
from broker.policy.readers import Reader, boolean, choice, count, duration, list_of, section, size, text
from broker.scan.detectors import GROUPS

_WEBDAV = "ACL COPY LOCK MERGE MKCALENDAR MKCOL MOVE PROPFIND PROPPATCH REPORT SEARCH UNLOCK"
METHODS = {*HTTPMethod.__members__, *_WEBDAV.split(), "LINK", "PURGE", "QUERY", "UNLINK"} - {"CONNECT"}
_SCHEMES = {"http": "http", "https": "https", "ws": "http", "wss": "https"}
_RANGE = re.compile(r"[0-9.]+/\d+|[0-9A-Fa-f.]*:[0-9A-Fa-f.]*:[0-9A-Fa-f:.]*/\d+")


def host_pattern(value: str) -> HostPattern:
    """`[scheme://]host[:port]`. A scheme implies its port; what is left out stays None."""
    written, separator, rest = value.strip().rpartition("://")
    scheme = _SCHEMES.get(written.lower())
    if separator and not scheme:
        raise ValueError(f"only http and https pass through the broker, not {written!r}; use one of those")
    if _RANGE.fullmatch(rest):
        raise ValueError(
            "an address range cannot stand here; name the hosts, and list the range in network.allow_private"
        )
    if "@" in rest:
        raise ValueError("a host has no user name or password; bind those under `credentials`")
    if re.search(r"[\s,]", rest):
        raise ValueError("this is more than one word; give one host per list item, each after a dash")
    authority, path = re.split("(?=[/?#])|$", rest, maxsplit=1)
    if path not in ("", "/"):
        raise ValueError(f"a host has no path; write `host: {authority}`, and list the path under `paths`")
    if authority.startswith("."):
        raise ValueError(f'a host cannot start with a dot; to cover subdomains, write "*{authority}"')
    if authority.count(":") > 1 and as_address(authority):
        authority = f"[{authority}]"
    wildcard = authority.startswith(("*.", "*:")) or authority == "*"
    if "*" in authority[wildcard:]:
        raise ValueError('* can only be the whole first label; write it as in "*.example.com"')
    host, port = split_authority("x" + authority[1:] if wildcard else authority)
    return HostPattern(scheme, "*" + host[1:] if wildcard else host, port or DEFAULT_PORTS.get(scheme or ""))


def _method(value: str) -> str:
    if re.search(r"[\s,|]", value):
        raise ValueError(f"{value!r} is more than one method; list them as in [GET, POST]")
    if value.upper() not in METHODS:
        hint = readers.suggest(value, map(str.lower, METHODS))
        raise ValueError(f"unknown method {value!r}; {hint}")
    return value.upper()


def methods_named(names: Iterable[str]) -> frozenset[str]:
    methods = frozenset(names)
    return methods | {"HEAD"} if "GET" in methods else methods


def _allowed_host(value: str) -> dict[str, Any]:
    pattern = host_pattern(value)
    scheme = pattern.scheme or "https"
    return {"id": value, "host": HostPattern(scheme, pattern.host, pattern.port or DEFAULT_PORTS[scheme])}


def _denied_host(value: str) -> dict[str, Any]:
    if _RANGE.fullmatch(value):
        return {"id": value, "host": HostPattern(None, "*", None), "network": ip_network(value, strict=False)}
    pattern = host_pattern(value)
    if as_address(pattern.host):  # it applies to whatever name resolves there
        anywhere = HostPattern(pattern.scheme, "*", pattern.port)
        return {"id": value, "host": anywhere, "network": ip_network(pattern.host)}
    return {"id": value, "host": pattern}


def host_reader[T](convert: Callable[[str], T]) -> Reader[T]:
    fix = "write [scheme://]name[:port], as in api.example.com"
    return text(convert, fix, type="string", examples=["api.example.com"])


RULE_LIMITS: dict[str, Reader[Any]] = {
    "requests": count.about("Requests for the life of the process."),
    "rate": readers.rate.about("Requests in any such period. The excess waits."),
    "request_bytes": size.about("The largest request body, as sent and decoded."),
    "response_bytes": size.about("The largest response body, as sent and decoded."),
    "message_bytes": size.about("The largest WebSocket or gRPC message."),
    "scan_bytes": size.about("What one body may unpack to."),
    "request_timeout": duration.about("The wait for a response's head, and between later bytes."),
    "connect_timeout": duration.about("DNS, connecting and the TLS handshake together."),
}
# Names are checked once every file has been read, since any of them may define a pattern.
DETECTORS = list_of(text(str, anyOf=[{"enum": sorted(GROUPS)}, {"pattern": "^[A-Za-z0-9_-]+$"}]))
_SKIP = DETECTORS.about("Detectors and patterns that do not apply to this rule.")
SCOPE_KEYS: dict[str, Reader[Any]] = {
    "methods": list_of(
        text(_method, anyOf=readers.any_case(METHODS)),
        empty="list at least one method, or leave `methods` out to cover all",
    ).about("Default: all. GET covers HEAD."),
    "paths": list_of(
        text(paths.check_pattern, type="string", pattern="^/"),
        empty="list at least one path, or leave `paths` out to cover all",
    ).about("* stays within a segment, and ** stands for any number of them. Default: all."),
}
_MATCH_KEYS: dict[str, Reader[Any]] = {
    "id": readers.matching(
        r"[\w.:/-]{1,100}", "a rule id", "use up to 100 letters, digits and . : / _ -"
    ).about("The rule's name in records and metrics. Default: its host."),
    **SCOPE_KEYS,
}
_ALLOWED_HOST = host_reader(_allowed_host).about("[scheme://]name[:port]. https and its port by default.")
_DENIED_HOST = host_reader(_denied_host).about("A host, an address or a range. Bare, it means every port.")
_ALLOW_KEYS: dict[str, Reader[Any]] = {
    "limits": section(RULE_LIMITS).about(
        "Budgets and rates add to the global ones; the rest replace theirs."
    ),
    "dlp": section({"skip": _SKIP, "action": choice("block", "redact", "report")}).about(
        "What to do with findings in a request."
    ),
    "responses": section({"skip": _SKIP, "action": choice("block", "report")}).about(
        "What to do with findings in a response. A bound secret always blocks."
    ),
    "allow_private": boolean.about("The host may resolve to a private or loopback address."),
    "body_placeholders": choice("check", "text").about("With text, placeholders in a body pass as they are."),
}

type Draft = tuple[Node, dict[str, Any]]


def _rule(host: Reader[Any], keys: dict[str, Reader[Any]]) -> Reader[Draft]:
    short = host.then(lambda _, value: {"host": value})
    rule = readers.either(short, section({"host": host, **_MATCH_KEYS, **keys}, required=("host",)))
    return rule.then(lambda node, values: (node, values))


ALLOW_RULE = _rule(_ALLOWED_HOST, _ALLOW_KEYS)
DENY_RULE = _rule(_DENIED_HOST, {})


def detectors_named(names: Iterable[str]) -> frozenset[str]:
    return frozenset().union(*(GROUPS.get(name, (name,)) for name in names))


class RuleBuilder:
    """Builds rules with ids that are unique across all files: budgets and metrics go by them."""

    def __init__(self) -> None:
        self._uses: Counter[str] = Counter()

    def build(self, node: Node, values: dict[str, Any], *, deny: bool) -> Rule:
        name = values.get("id") or values["host"]["id"]
        self._uses[name] += 1
        name = name if self._uses[name] == 1 else f"{name}#{self._uses[name]}"
        patterns = paths.with_what_is_meant(values.get("paths", ())) if deny else values.get("paths", ())
        return Rule(
            id=name,
            place=node.place,
            host=values["host"]["host"],
            network=values["host"].get("network"),
            methods=methods_named(values["methods"]) if "methods" in values else None,
            paths=paths.compile_patterns(patterns, deny=deny) if patterns else None,
            patterns=patterns,
            has_own_id="id" in values,
            settings=_settings(name, values),
        )


def _settings(name: str, values: dict[str, Any]) -> dict[str, object]:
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
            settings[f"{side}_skip"] = detectors_named(scanning["skip"])
    return settings
