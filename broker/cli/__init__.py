"""The command line. Each command imports what it needs when it runs, so that all of them start quickly."""

import click

from broker.cli.codes import codes
from broker.cli.demo import demo
from broker.cli.env import env
from broker.cli.serve import serve


@click.group(commands=[serve, env, codes, demo], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="egress-broker")
def main() -> None:
    """A forward proxy that keeps secrets out of sandboxes and holds their traffic to a policy."""
