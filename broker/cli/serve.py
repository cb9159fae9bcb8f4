"""`egress-broker serve`"""

from ipaddress import ip_network
from typing import Any

import click

from broker.cli.common import (
    DEFAULT_LISTEN,
    PATH,
    TOKEN_VARIABLE,
    CannotAnswer,
    addon_option,
    admin_option,
    audit_option,
    ca_options,
    check_pair,
    grace_option,
    listener,
    policy_option,
    proxy_token,
    report_only_option,
    state_dir_option,
)
from broker.observe.text import log_to_stderr


def _network(text: str) -> object:
    return ip_network(text, strict=False)


@click.command()
@policy_option
@click.option("--listen", type=listener, multiple=True, default=[DEFAULT_LISTEN], show_default=True,
              envvar="EGRESS_BROKER_LISTEN", show_envvar=True, metavar="ADDRESS",
              help="HOST:PORT, unix:PATH or vsock:CID:PORT. May be repeated.")  # fmt: skip
@click.option("--allow-client", type=_network, multiple=True, metavar="CIDR",
              help="Serve only TCP clients in this range. May be repeated.")  # fmt: skip
@state_dir_option
@click.option("--export-dir", type=PATH, metavar="DIR", help="Gets the CA's public files, for the sandbox.")
@ca_options
@audit_option
@click.option("--execution-id", default="", metavar="ID", help="For audit records.  [default: random]")
@admin_option
@addon_option
@click.option("--keep-last-policy", is_flag=True, help="When a reload fails, keep the last good policy.")
@report_only_option
@grace_option
def serve(**options: Any) -> None:
    """Run the proxy.

    To listen beyond loopback, set EGRESS_BROKER_TOKEN or give --allow-client.
    """
    from broker.proxy.listeners import is_exposed

    exposed = [address.host for address in options["listen"] if is_exposed(address)]
    if exposed and not proxy_token() and not options["allow_client"]:
        raise CannotAnswer(
            f"anyone who can reach {exposed[0]} could use your credentials; "
            f"set {TOKEN_VARIABLE} or give --allow-client"
        )
    check_pair(options, "ca")
    exported = options["export_dir"]
    if exported and options["state_dir"].resolve().is_relative_to(exported.resolve()):
        raise CannotAnswer("--state-dir holds the CA's key, so it cannot be inside --export-dir")

    from broker.service import Settings, run

    log_to_stderr()
    run(Settings(token=proxy_token(), **options))
