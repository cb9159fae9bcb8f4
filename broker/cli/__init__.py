"""The command line. Each command imports what it needs when it runs, so that all of them start quickly."""

import gc
from typing import Any

import click

from broker.cli.audit import audit
from broker.cli.call import call, pin
from broker.cli.check import check, schema
from broker.cli.codes import codes
from broker.cli.common import CannotAnswer
from broker.cli.demo import demo
from broker.cli.diff import diff
from broker.cli.env import env
from broker.cli.explain import explain
from broker.cli.host import host
from broker.cli.init import init
from broker.cli.learn import learn
from broker.cli.run import run
from broker.cli.serve import serve
from broker.cli.test import test
from broker.codes import Denial


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """A `Denial` that gets this far is why a command cannot start."""
        try:
            return super().invoke(ctx)
        except Denial as denial:
            from broker.observe.masking import startup_failure

            raise CannotAnswer(startup_failure(denial)) from None


@click.group(
    cls=_Commands,
    commands=[run, serve, host, call, pin, env, init, check, explain, test, diff, learn, audit, schema, codes,
              demo],
    context_settings={"help_option_names": ["-h", "--help"]},
)  # fmt: skip
@click.version_option(package_name="egress-broker")
def main() -> None:
    """A forward proxy that keeps secrets out of sandboxes and holds their traffic to a policy."""
    gc.set_threshold(100_000)  # imports and large policies are many small objects that all stay
