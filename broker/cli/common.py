"""What several commands share."""

import os
from pathlib import Path

import click

from broker.codes import Denial

TOKEN_VARIABLE = "EGRESS_BROKER_TOKEN"
DEFAULT_LISTEN = "127.0.0.1:3128"

PATH = click.Path(path_type=Path, readable=False)
policy_option = click.option("--policy", required=True, type=PATH, metavar="FILE", help="The policy file.")


class CannotAnswer(click.ClickException):
    exit_code = 2

    @classmethod
    def because(cls, denial: Denial) -> "CannotAnswer":
        from broker.observe.masking import startup_failure

        return cls(startup_failure(denial))


def _default_state_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "egress-broker"


state_dir_option = click.option(
    "--state-dir",
    type=PATH,
    default=_default_state_dir,
    metavar="DIR",
    help="Holds the CA and its key.  [default: ~/.local/state/egress-broker]",
)


def proxy_token() -> str:
    return os.environ.get(TOKEN_VARIABLE, "").strip()
