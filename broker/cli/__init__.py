"""The command line. Each command imports what it needs when it runs, so that all of them start quickly."""

import gc

import click

from broker.cli.audit import audit
from broker.cli.call import call, pin
from broker.cli.check import check, schema
from broker.cli.codes import codes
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


@click.group(
    commands=[
        run,
        serve,
        host,
        call,
        pin,
        env,
        init,
        check,
        explain,
        test,
        diff,
        learn,
        audit,
        schema,
        codes,
        demo,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="egress-broker")
def main() -> None:
    """A forward proxy that keeps secrets out of sandboxes and holds their traffic to a policy."""
    gc.set_threshold(100_000)  # imports and large policies are many small objects that all stay
