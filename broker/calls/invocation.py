"""What a call asks for, as a command and the policy of its sandbox. Nothing runs here."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from broker.calls import clis
from broker.calls.catalog import Catalog, Extension
from broker.calls.manifest import Cli, Manifest, Tool
from broker.calls.messages import Call
from broker.codes import Code, Denial
from broker.host.grants import ACCOUNT
from broker.policy.aliases import alias_from
from broker.policy.hosts import parse_url
from broker.policy.model import PLACEHOLDER_PREFIX, HostPattern


class Invocation(NamedTuple):
    command: Sequence[str]
    check: Sequence[str]
    stdin: bytes
    variables: Mapping[str, str]
    policy: str
    hosts: Sequence[HostPattern]  # all that it may reach
    credential: Mapping[str, Any] | None
    cli: Cli | None


def _in_shell(command: Sequence[str], preamble: str = "") -> list[str]:
    """A program that is named outright would be mounted, wherever on the host it is."""
    first = f"{{ :\n{preamble}\n}} </dev/null >&2\n" if preamble else ""
    return ["sh", "-ec", f'{first}exec "$@"', "sh", *command] if command else []


def _rule_for(url: str, below: Sequence[str] = ("**",)) -> dict[str, Any]:
    target = parse_url(url)[0]
    path = target.path.rstrip("/")
    return {"host": target.origin, "paths": [path or "/", *(f"{path}/{each}" for each in below)]}


def plan(call: Call, catalog: Catalog, extension: Extension, manifest: Manifest) -> Invocation:
    if manifest.clis and not extension.reviewed:
        reason = f"{call.extension} declares a CLI, and is not marked `reviewed`"
        raise Denial(Code.CAPABILITY_NOT_CONFIGURED, reason, lasting=True)
    credential = None
    if manifest.credential is not None:
        default = {} if "aws" in extension.credential else {"env": "EGRESS_CREDENTIAL"}
        credential = {**default, **manifest.credential, **extension.credential}
    endpoints, allow = extension.endpoints, [*manifest.egress, *map(_rule_for, extension.endpoints)]
    hosts = [*manifest.hosts, *map(clis.host_of, endpoints)]
    variables = {
        "PYTHONPATH": ".",
        "EGRESS_ENDPOINT": next(iter(endpoints), None),
        "EGRESS_CALL_USER": call.run.user,
        "EGRESS_IDEMPOTENCY_KEY": call.idempotency_key,
    }
    if call.cli:
        cli, given = _cli_for(call, catalog, extension, manifest), clis.parse_input(call.input)
        command = _in_shell([*cli.command, *given.args], _bind_cli(cli, credential, extension, manifest))
        check, stdin = [], given.stdin.encode()
        variables |= {cli.endpoint_env: endpoints[0]} if cli.endpoint_env else {}
    else:
        tool = _tool_for(call, catalog, manifest)
        command, check = _in_shell(tool.command), _in_shell(tool.check)
        stdin, cli = msgspec.json.encode(call.input), None
        _bind_tool(credential, extension, manifest)
        if tool.platform_operations:
            allow.append(_rule_for(catalog.platform, [f"{name}/**" for name in tool.platform_operations]))
            hosts.append(clis.host_of(catalog.platform))
            variables["EGRESS_PLATFORM_URL"] = catalog.platform
    policy = {"version": 1, **extension.policy, "allow": allow}
    policy |= {"credentials": {ACCOUNT: credential}} if credential else {}
    present = {name: value for name, value in variables.items() if value}
    return Invocation(
        command, check, stdin, present, json.dumps(policy, ensure_ascii=False), hosts, credential, cli
    )


def _tool_for(call: Call, catalog: Catalog, manifest: Manifest) -> Tool:
    kind, known = ("tool", manifest.tools) if call.tool else ("hook", manifest.hooks)
    if call.name not in known:
        raise Denial(Code.NOT_SUPPORTED, f"{call.extension} has no {kind} {call.name!r}")
    if known[call.name].platform_operations and not catalog.platform:
        raise Denial(
            Code.PLATFORM_SDK_UNAVAILABLE, "it declares platformOperations, and `platform` is not set"
        )
    return known[call.name]


def _cli_for(call: Call, catalog: Catalog, extension: Extension, manifest: Manifest) -> Cli:
    if call.name not in manifest.clis:
        raise Denial(Code.CLI_NOT_CONFIGURED, f"{call.extension} declares no CLI {call.name!r}")
    if (catalog.cli_tier, catalog.tier_of(extension)) == ("microvm", "managed"):
        reason = "CLIs need the microVM tier; set `launcher`, or accept less with `cli_tier: managed`"
        raise Denial(Code.CLI_ISOLATION_REQUIRED, reason)
    return manifest.clis[call.name]


def _bind_tool(credential: dict[str, Any] | None, extension: Extension, manifest: Manifest) -> None:
    if credential:
        try:
            hosts = clis.credential_hosts(
                Cli((), manifest.credential_hosts), manifest.hosts, extension.endpoints
            )
        except Denial as denial:
            raise Denial(Code.CAPABILITY_NOT_CONFIGURED, denial.reason, lasting=True) from None
        credential["hosts"] = list(map(str, hosts))


def _bind_cli(cli: Cli, credential: dict[str, Any] | None, extension: Extension, manifest: Manifest) -> str:
    """Completes the credential, and returns the preamble."""
    clis.check(cli, credential, extension.endpoints)
    values = {"endpoint": extension.endpoints[0]} if len(extension.endpoints) == 1 else {}
    if credential:
        if cli.credential_hosts is None:
            cli = msgspec.structs.replace(cli, credential_hosts=manifest.credential_hosts)
        credential["hosts"] = list(map(str, clis.credential_hosts(cli, manifest.hosts, extension.endpoints)))
        credential.setdefault("exclusive", True)  # its arguments could hold another account's token
        if "aws" not in credential:
            credential.setdefault("stamp", True)
            credential["emulate"] = cli.emulate
        try:
            alias = "alias" in credential and alias_from(credential["alias"], ACCOUNT)
        except ValueError as error:
            raise Denial(Code.CAPABILITY_NOT_CONFIGURED, str(error), lasting=True) from None
        values["credential"] = alias or PLACEHOLDER_PREFIX + ACCOUNT
        oauth2, app = credential.get("oauth2", {}), credential.get("github_app", {})
        if client := oauth2.get("client_id") or app.get("app_id"):
            values["clientId"] = client
    return clis.preamble(cli.preamble, values)
