"""Reads `credentials`."""

import base64
import re
from itertools import permutations
from pathlib import Path
from typing import Any

from broker.policy import paths, readers, rules
from broker.policy.aliases import alias_from
from broker.policy.document import Node
from broker.policy.hosts import parse_url
from broker.policy.model import PLACEHOLDER_PREFIX, Aws, Credential, Endpoint, HostPattern, Source
from broker.policy.providers import PROVIDERS
from broker.policy.readers import Reader, boolean, count, duration, list_of, map_of, matching, section, text
from broker.policy.sources import SOURCE, VARIABLE, holds_a_value

HEADER_NAME = r"[!#$%&'*+.^_`|~0-9A-Za-z-]+"
_FRAMING_HEADERS = {"host", "content-length", "content-encoding", "transfer-encoding", "connection"}
_SECRET = "{secret}"
_SHORTEST_REFRESH = 1


def _placement(value: str) -> str:
    kind, _, name = (part.strip() for part in value.partition(":"))
    kind = kind.lower()
    if kind in ("bearer", "basic", "path", "body") and not name:
        return kind
    if kind == "query" and name:
        return f"query:{name}"
    if kind == "header" and re.fullmatch(HEADER_NAME, name):
        if name.lower() in _FRAMING_HEADERS:
            raise ValueError(f"a secret cannot travel in the {name} header; name another")
        return f"header:{name.lower()}"
    raise ValueError(f"unknown placement {value!r}; use bearer, basic, header:NAME, query:NAME, path or body")


_AUTH = readers.either(
    text(_placement, type="string", examples=["bearer", "basic", "header:x-api-key", "query:key"]),
    readers.refused("YAML reads this as a mapping; write it with no space after the colon: header:x-api-key"),
)


def _endpoint(url: str) -> Endpoint:
    if "*" in "/".join(url.split("/")[:3]):
        raise ValueError("an emulated endpoint has * only in its path; name the host")
    target, query = parse_url(url)
    path = paths.compile_patterns([paths.check_pattern(target.path + query)], deny=False)
    return Endpoint(target.origin + target.path, HostPattern(*target[:3]), path)


def _refresh(node: Node, seconds: float) -> float:
    if seconds < _SHORTEST_REFRESH:
        raise node.invalid(f"this is too often; give {_SHORTEST_REFRESH}s or more")
    return seconds


def _stamp_setting(node: Node) -> bool | str:
    if not (isinstance(node.value, str) and _SECRET in node.value):
        if node.entries() or " " in str(node.value):
            raise node.invalid(
                'this is true, or a value with {secret} in it; write one such as "Token {secret}"'
            )
        return boolean.read(node)
    if not (node.value.isascii() and node.value.isprintable()) or re.search(r"\{secret\}\w", node.value):
        raise node.invalid("a stamp is printable ASCII, with no letter or digit after {secret}; correct it")
    return node.value.strip()


BINDING: dict[str, Reader[Any]] = {
    "hosts": list_of(
        rules.host_reader(rules.host_pattern), empty="list the hosts that may receive this secret"
    ).about("Where the secret may go. Each also needs an allow rule."),
    "auth": list_of(_AUTH, empty="list at least one placement, or leave `auth` out").about(
        "Where in a request the placeholder may stand. Default: bearer and basic."
    ),
    **rules.SCOPE_KEYS,
    "limits": section({"requests": count}).about("A budget for the requests that use this credential."),
    "env": list_of(VARIABLE).about("The sandbox's variables that hold the placeholder."),
    "optional": boolean.about("A missing or empty secret leaves the credential unbound."),
    "alias": readers.string.about('A second placeholder, shaped like a token. {N} is N digits: "ghp_{36}".'),
    "stamp": Reader(_stamp_setting, {"type": ["boolean", "string"]}).about(
        "Adds the credential's header to a request that has none. It may be the value, with {secret} in it."
    ),
    "user": matching(r"[ -9;-~]*", "a user name", "write it in ASCII, with no colon").about(
        "The Basic user that goes with the secret, for stamp and exclusive."
    ),
    "exclusive": boolean.about("Refuses any other credential for its hosts."),
    "emulate": list_of(text(_endpoint, "write the whole URL", type="string")).about(
        "Token endpoints that the broker answers itself, with the placeholder."
    ),
    "refresh": duration.then(_refresh).about("How often a command runs again."),
    "lifetime": duration.about(
        "How long a replaced value stays valid, and so is searched for. Default: always."
    ),
    **PROVIDERS,
}
_NO_SOURCE = readers.refused(
    "a grant's policy cannot read the host; leave `from` out, and give the value in `secrets`"
)


def _stamp(node: Node, placeholder: str, values: dict[str, Any]) -> str:
    """The header goes where the first of `auth` that is a header says. `user` asks for Basic."""
    setting, user, aws = values["stamp"], values.get("user"), values.get("provider")
    if isinstance(aws, Aws):
        if len(aws.services) != 1 or len(aws.regions) != 1 or setting is not True:
            raise node.invalid(
                "to sign an unsigned request, write `stamp: true`; list one service and one region"
            )
        scope = f"{placeholder}/00000000/{aws.regions[0]}/{aws.services[0]}/aws4_request"
        return f"Authorization: AWS4-HMAC-SHA256 Credential={scope}"
    auth = values.get("auth", ("bearer", "basic"))
    headers = [each.removeprefix("header:") for each in auth if each.startswith("header:")]
    if setting is not True:
        if not headers:
            raise node.invalid(
                "this value needs a header to go in; list one in `auth`, as header:authorization"
            )
        return f"{headers[0]}: {setting.replace(_SECRET, placeholder)}"
    for placement in ("basic",) if user is not None else auth:
        if placement == "basic":
            pair = f"{placeholder}:" if user is None else f"{user}:{placeholder}"
            return f"Authorization: Basic {base64.b64encode(pair.encode()).decode()}"
        if placement == "bearer":
            return f"Authorization: Bearer {placeholder}"
        if placement.startswith("header:"):
            return f"{headers[0]}: {placeholder}"
    raise node.invalid("only a header can be stamped; list bearer, basic or header:NAME in `auth`")


def _take_provider(node: Node, values: dict[str, Any]) -> None:
    kinds = [kind for kind in PROVIDERS if kind in values]
    if len(kinds) > 1:
        raise node.invalid(f"a credential is of one kind; remove {kinds[0]} or {kinds[1]}")
    if kinds == ["aws"]:
        for key in values.keys() & {"auth", "user", "emulate"}:
            raise node.entries()[key][0].invalid(f"AWS keys only ever sign; remove `{key}`")
        values["auth"] = ("sigv4",)
        values.setdefault("env", ("AWS_ACCESS_KEY_ID",))
    if kinds:
        values["provider"] = values.pop(kinds[0])


def _credential(name: str, node: Node, values: dict[str, Any]) -> Credential:
    source = values.pop("from", None) or Source(Path(), written="the grant")
    _take_provider(node, values)
    values.setdefault("env", (source.env,) if source.env else ())
    values |= values.pop("limits", {})
    if "refresh" in values and not source.command:
        raise node.at("refresh").invalid(
            "only a command is refreshed, and a file is followed anyway; remove it"
        )
    if "user" in values and "basic" not in values.get("auth", Credential.DEFAULT_AUTH):
        raise node.at("user").invalid("a user is for Basic; add basic to `auth`, or remove this")
    if "alias" in values:
        try:
            values["alias"] = alias_from(values["alias"], name)
        except ValueError as error:
            raise node.at("alias").invalid(str(error), secret="real token" in str(error)) from None
    values["stamp"] = (
        _stamp(node.at("stamp"), PLACEHOLDER_PREFIX + name, values) if values.get("stamp") else ""
    )
    if "auth" in values:
        values["auth"] = frozenset(values["auth"])
    if "methods" in values:
        values["methods"] = rules.methods_named(values["methods"])
    if "paths" in values:
        values["patterns"], values["paths"] = (
            values["paths"],
            paths.compile_patterns(values["paths"], deny=False),
        )
    return Credential(name, source, **values)


def _check_apart(node: Node, credentials: list[Credential]) -> None:
    """No alias, and no emulated endpoint, may stand for two credentials."""
    for one, other in permutations([each for each in credentials if each.alias], 2):
        if one.alias in other.alias:
            raise node.at(one.name, "alias").invalid(
                f"the alias of {other.name!r} has this in it; change one"
            )
    owners: dict[str, str] = {}
    for credential in credentials:
        for endpoint in credential.emulate:
            if (owner := owners.setdefault(endpoint.url, credential.name)) != credential.name:
                raise node.at(credential.name, "emulate").invalid(
                    f"credential {owner!r} emulates {endpoint.url} too; keep it for one"
                )


def _credentials(keys: Reader[dict[str, Any]]) -> Reader[dict[str, Credential]]:
    name = matching(r"[A-Za-z0-9_]{1,100}", "usable in a placeholder", "use letters, digits and _")

    def settings(node: Node) -> tuple[Node, dict[str, Any]]:
        if holds_a_value(node):
            raise node.invalid(
                "a policy never holds a secret; give `from: {env: NAME}` and `hosts`", secret=True
            )
        return node, keys.read(node)

    def build(node: Node, found: dict[str, tuple[Node, dict[str, Any]]]) -> dict[str, Credential]:
        credentials = readers.gather(lambda key: _credential(key, *found[key]), found)
        _check_apart(node, credentials)
        return {credential.name: credential for credential in credentials}

    return map_of(name, Reader(settings, keys.schema)).then(build)


CREDENTIALS = _credentials(
    section(
        {"from": SOURCE.about("Where the broker reads the secret."), **BINDING}, required=("from", "hosts")
    )
)
GRANTED_CREDENTIALS = _credentials(section({"from": _NO_SOURCE, **BINDING}, required=("hosts",)))
