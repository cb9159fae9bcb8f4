"""The operator's file of tools: which extensions there are, what each is given, and where it runs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from broker.calls.clearance import Scale
from broker.codes import Code
from broker.policy import readers, rules, schema
from broker.policy.credentials import BINDING
from broker.policy.document import Invalid, Node, Problem
from broker.policy.files import PATH, Library
from broker.policy.hosts import parse_url
from broker.policy.load import PolicyError
from broker.policy.model import Source
from broker.policy.providers import url_like
from broker.policy.readers import (
    Reader,
    as_written,
    boolean,
    choice,
    list_of,
    map_of,
    matching,
    section,
    string,
)
from broker.policy.sources import COMMAND, SOURCE

NAME = matching(r"[A-Za-z0-9_.-]{1,64}", "a name", "use up to 64 letters, digits and . _ -")
_TIER = choice("managed", "microvm")
_OF_THE_OPERATOR = ("oauth2", "github_app", "aws", "methods", "paths", "limits", "exclusive")


class Extension(Struct, frozen=True):
    archive: Path
    sha256: str
    reviewed: bool = False
    tier: str = ""
    timeout: float = 300
    endpoints: tuple[str, ...] = ()
    reads: str | None = None
    source: Source | None = None  # of the account that it acts as
    credential: Mapping[str, Any] = {}  # these two are parts of its sandbox's policy
    policy: Mapping[str, Any] = {}


class Launcher(Struct, frozen=True):
    command: Source
    attest: Source | None = None


class Catalog(Struct, frozen=True):
    extensions: Mapping[str, Extension] = {}
    launcher: Launcher | None = None
    cli_tier: str = "microvm"
    platform: str = ""
    clearance: Scale = Scale()

    def tier_of(self, extension: Extension) -> str:
        return extension.tier or ("microvm" if self.launcher else "managed")


def _base_url(node: Node, url: str) -> str:
    target, query = parse_url(url)
    if query or "*" in target.path:
        raise node.invalid("this URL has no query and no *; give only its host and path")
    return url.rstrip("/")


def _extension(_: Node, values: dict[str, Any]) -> Extension:
    return Extension(source=values.get("credential", {}).pop("from", None), **values)


def _scale(node: Node, values: dict[str, Any]) -> Scale:
    levels = values["levels"]
    if len(set(levels)) < len(levels):
        raise node.at("levels").invalid("a level is listed twice; list each once, from the lowest")
    for _, rating in node.at("ratings").entries().values():
        _check_level(rating, levels)
    return Scale(levels, tuple(values.get("ratings", {}).items()))


def _check_level(node: Node, levels: tuple[str, ...]) -> None:
    if isinstance(node.value, str) and node.value not in levels:
        raise node.invalid(f"clearance.levels has no {node.value!r}; {readers.suggest(node.value, levels)}")


def _catalog(node: Node, values: dict[str, Any]) -> Catalog:
    del values["version"]
    catalog = Catalog(**values)
    for _, extension in node.at("extensions").entries().values():
        _check_level(extension.at("reads"), catalog.clearance.levels)
    return catalog


_URL = url_like("https://api.example.com/v1").then(_base_url)
_PROGRAM = COMMAND.then(lambda node, words: Source(node.file.parent, command=words))
_DIGEST = matching("[0-9a-fA-F]{64}", "a SHA-256", "copy it from `egress-broker pin`", examples=["DIGEST"])
_EXTENSION_KEYS: dict[str, Reader[Any]] = {
    "archive": PATH,
    "sha256": _DIGEST.then(lambda _, digest: digest.lower()),
    "reviewed": boolean,
    "tier": _TIER,
    "timeout": readers.duration,
    "endpoints": list_of(_URL),
    "reads": string,
    "credential": section({"from": SOURCE, **{key: as_written(BINDING[key]) for key in _OF_THE_OPERATOR}}),
    "policy": as_written(section(schema.SETTINGS)),
}
_CATALOG = section(
    {
        "version": schema.VERSION,
        "extensions": map_of(NAME, section(_EXTENSION_KEYS, required=("archive", "sha256")).then(_extension)),
        "launcher": section({"command": _PROGRAM, "attest": _PROGRAM}, required=("command",)).then(
            lambda _, values: Launcher(**values)
        ),
        "cli_tier": _TIER,
        "platform": _URL,
        "clearance": section(
            {
                "levels": list_of(NAME, empty="list them, from the lowest"),
                "ratings": map_of(rules.host_reader(rules.host_pattern), string),
            },
            required=("levels",),
        ).then(_scale),
    },
    required=("version",),
).then(_catalog)


def load_catalog(file: Path) -> Catalog:
    problems: list[Problem] = []
    try:
        catalog = _CATALOG.read(Library().parse(file, problems))
    except Invalid as invalid:
        problems += invalid.problems
    if problems:
        raise PolicyError(Code.EGRESS_POLICY_UNAVAILABLE, problems)
    return catalog
