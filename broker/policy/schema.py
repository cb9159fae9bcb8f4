"""The keys of a policy file, and what each accepts."""

import re
import shlex
from ipaddress import ip_address, ip_network
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from broker.policy import readers, rules
from broker.policy.document import Node
from broker.policy.hosts import normalize_host, split_authority
from broker.policy.model import Credential, ParentProxy, Source
from broker.policy.readers import boolean, choice, count, duration, list_of, map_of, matching, section, text
from broker.scan.patterns import Pattern, author_pattern

_TOKEN = r"[!#$%&'*+.^_`|~0-9A-Za-z-]+"
_FRAMING_HEADERS = {"host", "content-length", "content-encoding", "transfer-encoding", "connection"}
_variable = matching(r"[A-Za-z_][A-Za-z0-9_]*", "the name of an environment variable (write it with no $)")
_header_glob = matching(_TOKEN, "a header name")


def _node(node: Node) -> Node:
    return node


def path(node: Node) -> Path:
    if "\0" in (value := text(str)(node)):
        raise node.invalid("a file name cannot hold a NUL character")
    return node.file.parent / (Path.home() / value[2:] if value.startswith("~/") else value)


def _command(node: Node) -> tuple[str, ...]:
    words = list_of(text(str))(node) if isinstance(node.value, list) else tuple(text(shlex.split)(node))
    if not words:
        raise node.invalid("the command is empty")
    if isinstance(node.value, str) and {"|", "||", "&&", ";", "<", ">"} & set(words):
        raise node.invalid("no shell runs the command; for pipes, write [sh, -c, '...']")
    return words


def _source(node: Node) -> Source:
    values = section({"env": _variable, "file": path, "command": _command})(node)
    if len(values) != 1:
        raise node.invalid("give exactly one of env, file and command")
    return Source(node.file.parent, **values)


@text
def _placement(value: str) -> str:
    kind, _, name = (part.strip() for part in value.partition(":"))
    kind = kind.lower()
    if kind in ("bearer", "basic", "path", "body") and not name:
        return kind
    if kind == "query" and name:
        return f"query:{name}"
    if kind == "header" and re.fullmatch(_TOKEN, name):
        if name.lower() in _FRAMING_HEADERS:
            raise ValueError(f"a secret cannot travel in the {name} header")
        return f"header:{name.lower()}"
    raise ValueError(f"unknown placement {value!r}; use bearer, basic, header:NAME, query:NAME, path or body")


def _auth(node: Node) -> str:
    if isinstance(node.value, dict):
        raise node.invalid("write a placement with no space after the colon, as in header:x-api-key")
    return _placement(node)


_CREDENTIAL = section(
    {
        "from": _source,
        "hosts": list_of(text(rules.host_pattern), empty="list the hosts that may receive this secret"),
        "auth": list_of(_auth, empty="list at least one placement, or leave `auth` out"),
        "env": list_of(_variable),
        "optional": boolean,
    },
    required=["from", "hosts"],
)


def _credential(key: Node, node: Node) -> tuple[str, Credential]:
    name = matching(r"[A-Za-z0-9_]{1,100}", "usable in a placeholder: use letters, digits and _")(key)
    values = _CREDENTIAL(node)
    source = values.pop("from")
    values.setdefault("env", (source.env,) if source.env else ())
    if "auth" in values:
        values["auth"] = frozenset(values["auth"])
    return name, Credential(name, source, **values)


def _certificates(node: Node) -> str:
    file = path(node)
    try:
        certificates = x509.load_pem_x509_certificates(file.read_bytes())
    except OSError as error:
        raise node.invalid(f"cannot read {file}: {error.strerror}") from None
    except ValueError:
        raise node.invalid(f"{file} does not hold PEM certificates") from None
    return b"".join(certificate.public_bytes(Encoding.PEM) for certificate in certificates).decode()


@text
def _proxy_url(value: str) -> dict[str, Any]:
    # No message here quotes the URL, which may hold a password.
    match = re.fullmatch(r"http://(?:([^:@/]*)(?::(.*))?@)?([^@/]+)/?", value, re.IGNORECASE)
    try:
        host, port = split_authority(match[3] if match else "")
    except ValueError:
        raise ValueError("expected http://[user[:password]@]host:port") from None
    assert match
    user, password = (part and unquote(part) for part in match.group(1, 2))
    return {"host": host, "port": port or 80, "user": user, "password": password}


def _parent_proxy(node: Node) -> ParentProxy:
    if not isinstance(node.value, dict):
        return ParentProxy(**_proxy_url(node))
    values = section({"url": _proxy_url, "password": _source, "resolves": boolean}, required=["url"])(node)
    url = values.pop("url")
    if "password" in values and not url["user"]:
        raise node.invalid("a password needs a user; write the url as http://user@host:port")
    return ParentProxy(**url | values)


def _pattern(key: Node, node: Node) -> tuple[str, tuple[Node, Pattern]]:
    name = matching(r"[A-Za-z0-9_-]{1,64}", "a pattern name: use letters, digits, _ and -")(key)
    return name, (key, text(lambda source: author_pattern(name, source))(node))


def _patterns(node: Node) -> dict[str, tuple[Node, Pattern]]:
    return readers.pairs(node, _pattern)


def _include(node: Node) -> tuple[Node, Path]:
    if isinstance(node.value, str) and node.value.startswith("preset:"):
        raise node.invalid("this version has no presets; include a file instead")
    return node, path(node)


_SHARED: dict[str, readers.Reader[Any]] = {
    "version": matching("1", "a known version; write `version: 1`"),
    "include": list_of(_include),
    "allow": list_of(rules.allow_rule),
    "deny": list_of(rules.deny_rule),
    "tests": readers.refused("this version cannot run policy tests; remove `tests`"),
}
_GLOBAL: dict[str, readers.Reader[Any]] = {
    "credentials": lambda node: readers.pairs(node, _credential),
    "redirects": section({"cross_host": choice("allowed", "deny"), "max_hops": count}),
    "headers": section(dict.fromkeys(("forbid", "permit"), list_of(lambda node: _header_glob(node).lower()))),
    "limits": section(
        rules.RULE_LIMITS
        | {"spool_bytes": readers.size, "idle_timeout": duration, "deadline": duration, "connections": count}
    ),
    "network": section(
        {
            "allow_private": list_of(text(lambda value: ip_network(value, strict=False))),
            "hosts": map_of(
                text(normalize_host),
                list_of(text(lambda value: normalize_host(str(ip_address(value)))), empty="give an address"),
            ),
            "ca_file": _certificates,
            "parent_proxy": _parent_proxy,
        }
    ),
}
_fingerprint = matching(r"[0-9a-f]{16}", "a fingerprint: copy its 16 hex digits from an audit record")
_NOT_IN_AN_INCLUDE = readers.refused(
    "an included file adds rules and patterns only; move this to the main file"
)


def _detect(node: Node) -> tuple[Node, ...]:
    if node.value is None:
        raise node.invalid("list the detectors, or write [] to use none")
    return list_of(_node)(node)


MAIN_FILE = section(
    _SHARED
    | _GLOBAL
    | {
        "dlp": section({"detect": _detect, "patterns": _patterns, "ignore": list_of(_fingerprint)}),
        "responses": section({"detect": _detect, "patterns": _patterns}),
    },
    required=["version"],
)
INCLUDED_FILE = section(
    _SHARED
    | dict.fromkeys(_GLOBAL, _NOT_IN_AN_INCLUDE)
    | {
        "dlp": section({"detect": _NOT_IN_AN_INCLUDE, "patterns": _patterns, "ignore": _NOT_IN_AN_INCLUDE}),
        "responses": section({"detect": _NOT_IN_AN_INCLUDE, "patterns": _patterns}),
    }
)
