"""The rules for a declared command-line tool, and for where an extension's credential may go."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec

from broker.calls.manifest import Cli
from broker.codes import Code, Denial
from broker.policy.hosts import parse_url
from broker.policy.model import PLACEHOLDER_PREFIX, HostPattern

_PLACEHOLDER = re.compile(r"\{\{(?:\s*(\w+)\s*\}\})?")
_Argument = Annotated[str, msgspec.Meta(pattern=r"^[^\x00]*$", max_length=32_000)]  # execve(2) takes 128 KiB


class Input(msgspec.Struct, forbid_unknown_fields=True):
    args: Annotated[list[_Argument], msgspec.Meta(max_length=1000)]
    stdin: str = ""


def parse_input(given: Any) -> Input:
    try:
        return msgspec.convert(given, Input)
    except msgspec.ValidationError as error:
        raise Denial(Code.CLI_INVALID_INPUT, f"the input is not {{args, stdin?}}: {error}") from None


def host_of(url: str) -> HostPattern:
    return HostPattern(*parse_url(url)[0][:3])


def check(cli: Cli, credential: Mapping[str, Any] | None, endpoints: Sequence[str]) -> None:
    """`credential` has the author's settings and the operator's."""
    if cli.identity == "application" and {"oauth2", "github_app"}.isdisjoint(credential or ()):
        raise Denial(Code.CLI_IDENTITY_NOT_CONFIGURED, "its credential needs `oauth2` or `github_app`")
    auth = (credential or {}).get("auth") or ()
    if any(each.strip().lower().startswith("query") for each in ([auth] if isinstance(auth, str) else auth)):
        raise Denial(Code.CLI_QUERY_PARAM_CREDENTIAL, "the credential's `auth` has a query parameter")
    if cli.endpoint_env and len(endpoints) != 1:
        reason = f"endpointEnv needs exactly one of `endpoints`, and there are {len(endpoints)}"
        raise Denial(Code.CLI_NO_BINDABLE_CREDENTIAL, reason)


def credential_hosts(cli: Cli, own: Sequence[HostPattern], endpoints: Sequence[str]) -> list[HostPattern]:
    """`own` are the extension's hosts. The host is never guessed."""
    operators, emulated = list(map(host_of, endpoints)), {host_of(url).host for url in cli.emulate}
    if cli.credential_hosts is not None:
        named = [
            _checked(host, cli.credential_hosts, [*own, *operators], emulated)
            for host in cli.credential_hosts
        ]
        return named + (operators if cli.endpoint_env else [])
    if len({host.host for host in own}) > 1:
        raise Denial(
            Code.CLI_CREDENTIAL_HOSTS_REQUIRED, "`egress` has several hosts, so list credentialHosts"
        )
    exact = [host for host in own if host.host[0] != "*" and host.host not in emulated]
    if exact and not cli.endpoint_env:
        return exact
    if len(operators) != 1:
        raise Denial(
            Code.CLI_NO_BINDABLE_CREDENTIAL, "no one host without a wildcard can carry the credential"
        )
    return operators


def _checked(
    host: HostPattern, listed: Sequence[HostPattern], granted: Sequence[HostPattern], emulated: set[str]
) -> HostPattern:
    faults = {
        "is a wildcard": host.host[0] == "*",
        "is listed twice": sum(other.host == host.host for other in listed) > 1,
        "is a token endpoint's": host.host in emulated,
        "is not granted": not any(
            each.covers(host.host) and host.port in (None, each.port) for each in granted
        ),
    }
    for fault, applies in faults.items():
        if applies:
            raise Denial(Code.CLI_INVALID_CREDENTIAL_HOSTS, f"{host} in credentialHosts {fault}")
    return host


def preamble(text: str, values: Mapping[str, str]) -> str:
    """Shell text, with each `{{name}}` as one quoted word. None of the `values` is a secret."""

    def fill(match: re.Match[str]) -> str:
        if match[1] not in values:
            permitted = ", ".join(f"{{{{{name}}}}}" for name in values) or "none"
            reason = (
                f"the preamble has {text[match.start() :][:40].split()[0]!r}; here it may use {permitted}"
            )
            raise Denial(Code.CLI_DISALLOWED_PREAMBLE_PLACEHOLDER, reason)
        return shlex.quote(values[match[1]])

    if PLACEHOLDER_PREFIX in text:
        raise Denial(
            Code.CLI_DISALLOWED_PREAMBLE_PLACEHOLDER, "the preamble names a secret; write {{credential}}"
        )
    return _PLACEHOLDER.sub(fill, text)
