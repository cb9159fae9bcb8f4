"""The keys of a policy file, and what each accepts."""

import contextlib
import re
from ipaddress import ip_network
from typing import Any
from urllib.parse import unquote

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from broker.policy import readers, rules
from broker.policy.cases import CASES, parse_address
from broker.policy.credentials import CREDENTIALS, GRANTED_CREDENTIALS, HEADER_NAME
from broker.policy.document import Node
from broker.policy.files import PATH, POLICY_PATH
from broker.policy.hosts import normalize_host, split_authority
from broker.policy.model import ParentProxy
from broker.policy.readers import (
    Reader,
    boolean,
    choice,
    count,
    duration,
    list_of,
    map_of,
    matching,
    section,
    text,
)
from broker.policy.sources import SOURCE
from broker.scan.patterns import Pattern, author_pattern


def _certificates(node: Node) -> str:
    file = PATH.read(node)
    try:
        certificates = x509.load_pem_x509_certificates(file.read_bytes())
    except OSError as error:
        raise node.invalid(f"cannot read {file}: {error.strerror}; name it relative to this file") from None
    except ValueError:
        raise node.invalid(f"{file} does not hold PEM certificates; export them as PEM") from None
    return b"".join(certificate.public_bytes(Encoding.PEM) for certificate in certificates).decode()


def _proxy_url(value: str) -> dict[str, Any]:
    # No message here quotes the URL, which may hold a password.
    match = re.fullmatch(r"http://(?:([^:@/]*)(?::(.*))?@)?([^@/]+)/?", value, re.IGNORECASE)
    try:
        host, port = split_authority(match[3] if match else "")
    except ValueError:
        raise ValueError("this is not a proxy's URL; write http://[user@]host:port") from None
    assert match
    user, password = (part and unquote(part) for part in match.group(1, 2))
    return {"host": host, "port": port or 80, "user": user, "password": password}


def _parent_proxy(node: Node, values: dict[str, Any]) -> ParentProxy:
    url = values.pop("url")
    if "password" in values and not url["user"]:
        raise node.invalid("a password needs a user; write the url as http://user@host:port")
    return ParentProxy(**url | values)


_PROXY_URL = text(_proxy_url, type="string", examples=["http://proxy.example.com:3128"])
_PARENT_PROXY = readers.either(
    _PROXY_URL.then(lambda _, url: {"url": url}),
    section({"url": _PROXY_URL, "password": SOURCE, "resolves": boolean}, required=("url",)),
).then(_parent_proxy)
_PATTERN_NAME = matching(r"[A-Za-z0-9_-]{1,64}", "a pattern name", "use letters, digits, _ and -")


def _pattern(pair: tuple[Node, Node]) -> Pattern:
    name, node = _PATTERN_NAME.read(pair[0]), pair[1]

    def compiled(source: str) -> Pattern:
        if node.is_block:
            with contextlib.suppress(ValueError):  # or else it needs its last newline, as after a backslash
                return author_pattern(name, source.rstrip("\n"))
        return author_pattern(name, source)

    return text(compiled).read(node)


def _patterns(node: Node) -> list[Pattern]:
    if not isinstance(node.value, dict | None):
        raise node.invalid("patterns have names; write each as `name: 'expression'`, with no dash")
    return readers.gather(_pattern, node.entries().values())


def _detect(node: Node, names: tuple[str, ...]) -> frozenset[str]:
    if node.value is None:
        raise node.invalid("no detector is listed; list some, or write [] to use none")
    return rules.detectors_named(names)


_PATTERNS = Reader(_patterns, map_of(_PATTERN_NAME, readers.string).schema).about(
    "Your own regular expressions, by name."
)
_DETECT = rules.DETECTORS.then(_detect).about("Built-in detectors and groups. Default: secrets.")
_IGNORE = list_of(
    matching(r"[0-9a-f]{16}", "a fingerprint", "copy its 16 hex digits from an audit record")
).about("Fingerprints of accepted findings, from audit records.")
_HEADERS = list_of(
    matching(HEADER_NAME, "a header name", "write the name alone; * stands for any text").then(
        lambda _, name: name.lower()
    )
)
VERSION = matching("1", "a known version", "write `version: 1`", enum=[1, "1"], examples=[1])

_SHARED: dict[str, Reader[Any]] = {
    "version": VERSION.about("Always 1."),
    "include": list_of(POLICY_PATH).about("Files and presets that add rules, patterns and tests."),
    "allow": list_of(rules.ALLOW_RULE).about("What may leave. Everything else is denied."),
    "deny": list_of(rules.DENY_RULE).about("What may not leave, whatever `allow` says."),
    "tests": CASES,
}
_GLOBAL: dict[str, Reader[Any]] = {
    "credentials": CREDENTIALS.about("Secrets by name. The sandbox writes scrydon_secret_NAME."),
    "redirects": section({"cross_host": choice("allowed", "deny"), "max_hops": count}).about(
        "Which redirects are passed on. Their targets must be allowed too."
    ),
    "headers": section({"forbid": _HEADERS, "permit": _HEADERS}).about(
        "Added to, and taken from, the built-in list of forbidden headers."
    ),
    "limits": section(
        rules.RULE_LIMITS
        | {
            "spool_bytes": readers.size.about("Temporary disk space for all bodies in flight."),
            "idle_timeout": duration.about("How long an unused connection stays open."),
            "deadline": duration.about("The life of the process."),
            "connections": count.about("Open connections from the sandbox, and requests in flight."),
        }
    ).about("Budgets, sizes and times."),
    "network": section(
        {
            "allow_private": list_of(
                text(lambda value: ip_network(value, strict=False), "write a range such as 10.20.0.0/16")
            ).about("Private ranges that allowed hosts may resolve to."),
            "hosts": map_of(
                text(normalize_host, "write the name alone, as in api.test"),
                list_of(
                    text(parse_address, "write an IP address"),
                    empty="give an address",
                ),
            ).about("Fixed answers in place of DNS, vetted like any others."),
            "ca_file": Reader(_certificates, PATH.schema).about("PEM certificates to trust for upstreams."),
            "parent_proxy": _PARENT_PROXY.about("A proxy that every connection goes through."),
        }
    ).about("How upstreams are reached."),
}
_NOT_IN_AN_INCLUDE = readers.refused(
    "an included file adds rules, patterns and tests only; move this to the main file"
)

_SCANNING: dict[str, Reader[Any]] = {
    "dlp": section({"detect": _DETECT, "patterns": _PATTERNS, "ignore": _IGNORE}).about(
        "What is searched for in requests."
    ),
    "responses": section({"detect": _DETECT, "patterns": _PATTERNS}).about(
        "What is searched for in responses."
    ),
}
_NOT_IN_A_GRANT = readers.refused("only the host's base policy can set this; leave it out")

SETTINGS = {
    "deny": _SHARED["deny"],
    **{key: _GLOBAL[key] for key in ("redirects", "headers", "limits")},
    **_SCANNING,
}
MAIN_FILE = section(_SHARED | _GLOBAL | _SCANNING, required=("version",))
GRANTED_FILE = section(
    _SHARED | _GLOBAL | _SCANNING | {"credentials": GRANTED_CREDENTIALS, "network": _NOT_IN_A_GRANT},
    required=("version",),
)
INCLUDED_FILE = section(
    _SHARED
    | dict.fromkeys(_GLOBAL, _NOT_IN_AN_INCLUDE)
    | {
        "dlp": section({"detect": _NOT_IN_AN_INCLUDE, "patterns": _PATTERNS, "ignore": _NOT_IN_AN_INCLUDE}),
        "responses": section({"detect": _NOT_IN_AN_INCLUDE, "patterns": _PATTERNS}),
    }
)
TEST_FILE = section(
    {"version": VERSION, "policy": POLICY_PATH.about("The policy that these tests run on."), "tests": CASES},
    required=("policy", "tests"),
)


def json_schema() -> dict[str, Any]:
    """For all three kinds of file. An included one has a main file's keys, and needs no `version`."""
    policy = {key: value for key, value in MAIN_FILE.schema.items() if key != "required"}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "egress-broker policy",
        "if": {"required": ["policy"]},
        "then": TEST_FILE.schema,
        "else": policy,
    }
