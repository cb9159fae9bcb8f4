"""An extension's `manifest.yaml`: what it can do, and where it needs to go."""

from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from msgspec import Struct

from broker.calls.catalog import NAME
from broker.calls.gate import EFFECTS, EffectRule
from broker.policy import document, paths, rules, schema
from broker.policy.credentials import BINDING, HEADER_NAME
from broker.policy.document import Invalid, Node, Problem
from broker.policy.model import HostPattern
from broker.policy.readers import (
    Reader,
    as_written,
    boolean,
    choice,
    either,
    list_of,
    map_of,
    matching,
    section,
    string,
)
from broker.policy.sources import COMMAND, VARIABLE

FILE = "manifest.yaml"
_OF_THE_AUTHOR = ("auth", "env", "alias", "user", "stamp")


class Tool(Struct, frozen=True):
    command: tuple[str, ...]
    check: tuple[str, ...] = ()
    platform_operations: tuple[str, ...] = ()


class Cli(Struct, frozen=True):
    command: tuple[str, ...]
    credential_hosts: tuple[HostPattern, ...] | None = None
    endpoint_env: str = ""
    identity: str = "any"
    emulate: tuple[str, ...] = ()
    preamble: str = ""
    requests: tuple[EffectRule, ...] = ()
    varying_headers: tuple[str, ...] = ()


class Manifest(Struct, frozen=True):
    hosts: tuple[HostPattern, ...]  # those of `egress`, each once
    egress: tuple[Any, ...] = ()  # these two are parts of its sandbox's policy
    credential: Mapping[str, Any] | None = None
    credential_hosts: tuple[HostPattern, ...] | None = None
    tools: Mapping[str, Tool] = {}
    hooks: Mapping[str, Tool] = {}
    clis: Mapping[str, Cli] = {}


def _fields(values: dict[str, Any]) -> dict[str, Any]:
    return {
        "".join(f"_{c.lower()}" if c.isupper() else c for c in key): value for key, value in values.items()
    }


def _effect_rule(_: Node, values: dict[str, Any]) -> EffectRule:
    widely = values["effect"] == "destructive"
    return EffectRule(
        values["effect"],
        values.get("host"),
        rules.methods_named(values["methods"]) if "methods" in values else None,
        paths.compile_patterns(values["paths"], deny=widely) if "paths" in values else None,
    )


def _cli(_: Node, values: dict[str, Any]) -> Cli:
    return Cli(**values.pop("bootstrap", {}), **_fields(values))


def _manifest(node: Node, values: dict[str, Any]) -> Manifest:
    del values["version"]
    values.pop("description", None)
    allowed = (rules.ALLOW_RULE.read(rule)[1]["host"]["host"] for rule in node.at("egress").items())
    return Manifest(tuple(dict.fromkeys(allowed)), **_fields(values))


_HOST = rules.host_reader(rules.host_pattern)
_HOSTS = list_of(_HOST, empty="list the hosts that receive the credential")
_HEADER = matching(HEADER_NAME, "a header name", "write the name alone; * stands for any text")
_TOOL = section(
    {"command": COMMAND, "check": COMMAND, "platformOperations": list_of(NAME)}, required=("command",)
).then(lambda _, values: Tool(**_fields(values)))
_REQUESTS = section({"host": _HOST, **rules.SCOPE_KEYS, "effect": choice(*EFFECTS)}, required=("effect",))
_CLI_KEYS: dict[str, Reader[Any]] = {
    "command": COMMAND,
    "credentialHosts": _HOSTS,
    "endpointEnv": VARIABLE,
    "identity": choice("any", "application"),
    "emulate": BINDING["emulate"].then(lambda _, points: tuple(point.url for point in points)),
    "bootstrap": section({"preamble": string}),
    "requests": list_of(_REQUESTS.then(_effect_rule)),
    "varyingHeaders": list_of(_HEADER.then(lambda _, name: name.lower())),
}
_MANIFEST = section(
    {
        "version": schema.VERSION,
        "description": string,
        "egress": list_of(
            as_written(either(_HOST, section({"host": _HOST, **rules.SCOPE_KEYS}, required=("host",))))
        ),
        "credential": section(
            {key: as_written(BINDING[key]) for key in _OF_THE_AUTHOR} | {"optional": boolean}
        ),
        "credentialHosts": _HOSTS,
        "tools": map_of(NAME, _TOOL),
        "hooks": map_of(NAME, _TOOL),
        "clis": map_of(NAME, section(_CLI_KEYS, required=("command",)).then(_cli)),
    },
    required=("version",),
).then(_manifest)


@lru_cache(maxsize=64)
def parse_manifest(text: str) -> Manifest:
    """Raises `Invalid`."""
    problems: list[Problem] = []
    manifest = _MANIFEST.read(document.parse(text.replace("\r\n", "\n"), Path(FILE), problems))
    if problems:
        raise Invalid(*problems)
    return manifest
