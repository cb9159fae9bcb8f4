"""`egress-broker host`"""

import importlib.util
import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

import click

from broker.cli.common import (
    PATH,
    CannotAnswer,
    admin_option,
    audit_option,
    ca_options,
    check_pair,
    grace_option,
    ledger_option,
    listener,
)
from broker.observe.text import log_to_stderr

CONTROL_TOKEN, STORE_KEY = "EGRESS_BROKER_CONTROL_TOKEN", "EGRESS_BROKER_STORE_KEY"
_SHORTEST_TOKEN, _SHORTEST_KEY = 16, 32


def _duration(text: str) -> float:
    from broker.policy.readers import parse_duration

    return parse_duration(text)


def _print_document(context: click.Context, _option: click.Parameter, wanted: bool) -> None:
    if wanted:
        from broker.calls import service
        from broker.cli.output import print_json
        from broker.host import openapi

        print_json(openapi.document(service.ROUTES))
        context.exit()


@click.command()
@click.option("--control", required=True, type=listener, metavar="ADDRESS",
              help="unix:PATH, or IP:PORT with TLS and a token.")  # fmt: skip
@click.option("--tls-cert", type=PATH, metavar="FILE", help="The control API's certificate, in PEM.")
@click.option("--tls-key", type=PATH, metavar="FILE", help="Its private key, in PEM.")
@click.option("--base-policy", type=PATH, metavar="FILE", help="Network, deny rules and credentials for all.")
@click.option("--store", default="", envvar="EGRESS_BROKER_STORE", show_envvar=True, metavar="URL",
              help="Valkey or Redis, to share grants between hosts.  [default: in memory]")  # fmt: skip
@click.option("--store-timeout", type=_duration, default="2s", show_default=True, metavar="TIME")
@click.option("--tools", type=PATH, metavar="FILE", help="The extensions that POST /v1/calls may run.")
@ledger_option
@ca_options
@click.option("--intermediate-life", type=_duration, default="24h", show_default=True, metavar="TIME",
              help="Of the certificate that your CA signs for each worker.")  # fmt: skip
@audit_option
@admin_option
@click.option("--max-sandboxes", type=click.IntRange(1), default=1000, show_default=True, metavar="N")
@click.option("--spares", type=click.IntRange(0, 1000), default=2, show_default=True, metavar="N",
              help="Workers to fork ahead of need.")  # fmt: skip
@grace_option
@click.option("--openapi", is_flag=True, is_eager=True, expose_value=False, callback=_print_document,
              help="Print the control API's OpenAPI document, and exit.")  # fmt: skip
def host(tools: Path | None, ledger: Path, **options: Any) -> None:
    """Run a broker for each sandbox on this machine, under a control API.

    On TCP, set EGRESS_BROKER_CONTROL_TOKEN. With --store, set EGRESS_BROKER_STORE_KEY alike on every host.
    """
    token, store_key = (os.environ.get(name, "").strip() for name in (CONTROL_TOKEN, STORE_KEY))
    _check(options, token, store_key)

    from broker.calls.service import layer
    from broker.host.service import Settings, run

    log_to_stderr()
    run(Settings(token=token, store_key=store_key, **options), partial(layer, tools, ledger))


def _check(options: dict[str, Any], token: str, store_key: str) -> None:
    from broker.proxy.listeners import Tcp, Vsock

    if sys.platform != "linux":
        raise CannotAnswer("host needs Linux")
    if isinstance(options["control"], Vsock):
        raise CannotAnswer("--control is unix:PATH or IP:PORT")
    check_pair(options, "tls")
    if isinstance(options["control"], Tcp) and not (options["tls_cert"] and len(token) >= _SHORTEST_TOKEN):
        raise CannotAnswer(
            f"on TCP, the control API needs --tls-cert, --tls-key, and {_SHORTEST_TOKEN} or more "
            f"characters in {CONTROL_TOKEN}"
        )
    if options["store"] and len(store_key) < _SHORTEST_KEY:
        raise CannotAnswer(
            f"--store needs {_SHORTEST_KEY} or more random characters in {STORE_KEY}, "
            "as from `openssl rand -hex 32`"
        )
    if options["store"] and not importlib.util.find_spec("redis"):
        raise CannotAnswer("--store needs the extra `redis`: pip install 'egress-broker[redis]'")
    check_pair(options, "ca")
