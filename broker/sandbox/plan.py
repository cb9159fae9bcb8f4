"""Everything that the launcher is told. No secret is in it."""

import logging
import os
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from msgspec import Struct

from broker.credentials.environment import client_environment
from broker.observe.text import printable
from broker.policy.addresses import Reach, as_address, reach_of
from broker.policy.model import Policy
from broker.proxy.ca_files import PUBLIC_FILE
from broker.sandbox import environment, system
from broker.sandbox.guard import Guard, Private
from broker.sandbox.launcher.network import BROKER_ADDRESS
from broker.sandbox.mounts import Mount, share
from broker.sandbox.scrub import with_placeholders
from broker.sandbox.view import HOME, CannotIsolate, View

_MAX_PORTS = 512
_NAMED = 3
_QUIETER = {"npm_config_update_notifier": "false"}  # its check would be one more denial
_PROXY_PORT = 3128
_RUSTUP = Path("/run/rustup")  # rustup insists on writing beside its toolchains

log = logging.getLogger(__name__)


class Job(Struct, frozen=True):
    command: Sequence[str]
    pass_env: Sequence[str] = ()
    mounts: Sequence[Mount] = ()
    directory: Path | None = None  # by default, this process's


def isolated_plan(job: Job, private: Private, ca_files: Mapping[str, bytes]) -> tuple[dict[str, Any], Guard]:
    """Also returns the guard, which knows what it hid. The first of the plan's ports is the proxy's."""
    policy, view, directory = private.policy, View(), job.directory or Path.cwd()
    # 80 and 443 are always open, so that a request for an unlisted host is told why it fails.
    hosts = [rule.host for rule in policy.allow]
    hosts += [point.host for credential in policy.credentials.values() for point in credential.emulate]
    ports = sorted({80, 443}.union(host.port for host in hosts if host.port))
    if len(ports) > _MAX_PORTS:
        raise CannotIsolate(f"the policy allows more than {_MAX_PORTS} different ports; list fewer")
    proxy_port = next(port for port in count(_PROXY_PORT) if port not in ports)
    _mention_loopback_rules(policy)

    own = {
        "HOME": str(HOME),
        "USER": system.user_name(),
        "LOGNAME": system.user_name(),
        "PWD": str(directory),
    }
    if rustup := environment.rustup_home():
        own["RUSTUP_HOME"] = str(_RUSTUP)
    ca_file = system.CA_FOLDER / PUBLIC_FILE
    client = client_environment(
        policy, f"http://{BROKER_ADDRESS}:{proxy_port}", str(ca_file), own_loopback=True
    )
    plan = _command(job, own, client, private)

    system.add_system(view, ca_files)
    roots = share(view, directory, job.mounts)
    tools = system.Tools(view)
    variables = plan["environment"]
    tools.add(
        environment.tool_folders(variables), environment.folders(variables, "LD_LIBRARY_PATH"), job.command[0]
    )
    for part in filter(Path.exists, (rustup / "toolchains", rustup / "settings.toml") if rustup else ()):
        view.bind(part.resolve(), _RUSTUP / part.name, writable=False)
    guard = Guard(view, private)
    guard.apply(roots, tools)
    for why, paths in filter(lambda item: item[1], guard.surprises.items()):
        more = f" and {len(paths) - _NAMED:,} more" if len(paths) > _NAMED else ""
        log.info("%s: %s%s", why, printable(", ".join(map(os.path.relpath, paths[:_NAMED]))), more)
    place = {"directory": str(directory), "steps": view.steps(), "ports": [proxy_port, *ports]}
    return plan | place | {"isolated": True}, guard


def open_plan(job: Job, private: Private, proxy: str, ca_folder: Path) -> dict[str, Any]:
    own = environment.passed(["HOME", "USER", "LOGNAME", "PWD", "TMPDIR", "SHELL"])
    client = client_environment(private.policy, f"http://{proxy}", str(ca_folder / PUBLIC_FILE))
    return _command(job, own, client, private) | {"isolated": False}


def _command(job: Job, own: Mapping[str, str], client: Mapping[str, str], private: Private) -> dict[str, Any]:
    """A shell may have put a real secret into an argument or a variable. It becomes the placeholder."""

    def clean(text: str) -> str:
        return os.fsdecode(with_placeholders(os.fsencode(text), private.values))

    passed = environment.passed(job.pass_env)
    for name in passed.keys() & client.keys():
        if name == "JAVA_TOOL_OPTIONS":
            passed[name] += f" {client[name]}"
        elif not any(request.startswith(f"{name}=") for request in job.pass_env):
            del passed[name]  # the host's proxy, or a secret's own variable
    variables = {**environment.inherited(), **_QUIETER, **own, **client, **passed}
    return {
        "command": list(map(clean, job.command)),
        "environment": {name: clean(value) for name, value in variables.items()},
    }


def _mention_loopback_rules(policy: Policy) -> None:
    for rule in policy.allow:
        address = as_address(rule.host.host)
        if rule.host.host == "localhost" or (address and reach_of(address) is Reach.LOOPBACK):
            log.warning(
                "rule %r (%s): localhost is the sandbox's own; give this machine a name in network.hosts",
                rule.id,
                rule.place.where,
            )
