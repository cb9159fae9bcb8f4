"""What several commands share."""

import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

TOKEN_VARIABLE = "EGRESS_BROKER_TOKEN"
DEFAULT_LISTEN = "127.0.0.1:3128"

PATH = click.Path(path_type=Path, readable=False)
policy_option = click.option("--policy", required=True, type=PATH, metavar="FILE", help="The policy file.")
addon_option = click.option(
    "--addon",
    type=PATH,
    multiple=True,
    metavar="FILE",
    help="A mitmproxy script to run inside the chain. May be repeated.",
)
report_only_option = click.option(
    "--report-only", is_flag=True, help="Forward and record what only the allow list would refuse."
)
force_option = click.option("--force", is_flag=True, help="Replace the file if it exists.")
logs_argument = click.argument("logs", nargs=-1, required=True, type=PATH, metavar="LOG...")


def listener(text: str) -> object:
    from broker.proxy.listeners import parse_address

    return parse_address(text)


def _tcp(text: str) -> tuple[str, int]:
    from broker.policy.hosts import listen_address

    return listen_address(text)


admin_option = click.option(
    "--admin",
    type=_tcp,
    envvar="EGRESS_BROKER_ADMIN",
    show_envvar=True,
    metavar="HOST:PORT",
    help="Serves /metrics, /healthz and /readyz.",
)
audit_option = click.option(
    "--audit", type=PATH, metavar="FILE", help="The audit log.  [default: standard output]"
)
grace_option = click.option(
    "--grace",
    type=click.FloatRange(0),
    default=10,
    show_default=True,
    metavar="SECONDS",
    help="How long requests in flight may take at shutdown.",
)


def ca_options[F: Callable[..., object]](command: F) -> F:
    key = click.option("--ca-key", type=PATH, metavar="FILE", help="Its private key, in PEM.")
    cert = click.option("--ca-cert", type=PATH, metavar="FILE", help="Your own CA's certificate, in PEM.")
    return cert(key(command))


class CannotAnswer(click.ClickException):
    exit_code = 2


def default_state_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "egress-broker"


state_dir_option = click.option(
    "--state-dir",
    type=PATH,
    default=default_state_dir,
    metavar="DIR",
    help="Holds the CA and its key.  [default: ~/.local/state/egress-broker]",
)


ledger_option = click.option(
    "--ledger",
    type=PATH,
    default=lambda: default_state_dir() / "calls.db",
    metavar="FILE",
    help="Calls' answers.  [default: ~/.local/state/egress-broker/calls.db]",
)


def check_pair(options: dict[str, Any], kind: str) -> None:
    if bool(options[f"{kind}_cert"]) != bool(options[f"{kind}_key"]):
        raise CannotAnswer(f"--{kind}-cert and --{kind}-key go together")


def proxy_token() -> str:
    return os.environ.get(TOKEN_VARIABLE, "").strip()


def write_new(file: Path, text: str, *, force: bool, has_tests: bool = True) -> None:
    """Writes a policy for the author to edit. `-` is standard output."""
    if str(file) == "-":
        click.echo(text, nl=False)
        return
    try:
        with file.open("w" if force else "x", encoding="utf-8") as stream:
            stream.write(text)
    except FileExistsError:
        raise CannotAnswer(f"{file} exists; name another file, or give --force to replace it") from None
    except OSError as error:
        raise CannotAnswer(f"cannot write {file}: {error.strerror}") from None
    hint = f" Read it, then run: egress-broker test {shlex.quote(str(file))}" if has_tests else ""
    click.echo(f"Wrote {file}.{hint}", err=True)
