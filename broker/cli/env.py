"""`egress-broker env`"""

import json
import shlex
from collections.abc import Callable
from pathlib import Path

import click

from broker.cli.common import DEFAULT_LISTEN, CannotAnswer, policy_option, proxy_token, state_dir_option

_FORMATS: dict[str, Callable[[dict[str, str]], str]] = {
    "sh": lambda values: "\n".join(f"export {name}={shlex.quote(value)}" for name, value in values.items()),
    "dotenv": lambda values: "\n".join(f"{name}={value}" for name, value in values.items()),
    "json": lambda values: json.dumps(values, indent=2),
}


@click.command()
@policy_option
@click.option("--proxy-url", default=f"http://{DEFAULT_LISTEN}", show_default=True, metavar="URL")
@click.option(
    "--ca-path", metavar="PATH", help="Where the client finds ca.pem.  [default: in the state directory]"
)
@state_dir_option
@click.option("--format", "style", type=click.Choice(_FORMATS), default="sh", show_default=True)
def env(policy: Path, proxy_url: str, ca_path: str | None, state_dir: Path, style: str) -> None:
    """Print the proxy, CA and placeholder variables that a client needs.

    Addresses and paths are as the client sees them. No secret is read.
    """
    from broker.credentials.environment import client_environment, url_with_token
    from broker.policy.load import load_policy

    loaded = load_policy(policy)
    # Absolute, since clients change directory.
    ca_file = Path(ca_path or state_dir / "ca.pem").absolute()
    try:
        values = client_environment(loaded, url_with_token(proxy_url, proxy_token()), str(ca_file))
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--proxy-url") from None
    if not all(value.isprintable() for value in values.values()):
        raise CannotAnswer("the proxy URL or CA path holds a control character")
    click.echo(_FORMATS[style](values))
