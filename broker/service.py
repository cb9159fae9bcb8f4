"""The standalone proxy as a process: start-up, signals and shutdown."""

import asyncio
import logging
import signal
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import uvloop

from broker.assemble import assemble
from broker.chain.runner import Chain
from broker.policy.addresses import Network
from broker.policy.hosts import join_authority
from broker.process import Shrinker, prepare_process, starting
from broker.proxy import ca_files
from broker.proxy.access import Access
from broker.proxy.authority import Authority
from broker.proxy.gateway import Gateway
from broker.proxy.listeners import Address
from broker.proxy.own_ports import OwnPorts
from broker.proxy.server import Server

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    """The options of `egress-broker serve`."""

    policy: Path
    listen: Sequence[Address]
    allow_client: Sequence[Network]
    token: str = field(repr=False)
    state_dir: Path
    export_dir: Path | None
    ca_cert: Path | None
    ca_key: Path | None
    audit: Path | None
    execution_id: str
    admin: tuple[str, int] | None
    addon: Sequence[Path]
    keep_last_policy: bool
    report_only: bool
    grace: float


def run(settings: Settings) -> None:
    """Serves until a signal comes. Raises a `Denial` if the broker cannot start."""
    own_ports = OwnPorts()
    chain = assemble(
        settings.policy,
        own_ports,
        audit=settings.audit,
        addon_files=settings.addon,
        keep_last_policy=settings.keep_last_policy,
        report_only=settings.report_only,
        execution_id=settings.execution_id,
    )
    with starting("set up the CA"):
        authority = _authority(settings)
    prepare_process()
    uvloop.run(_serve(settings, chain, authority, own_ports))


def _authority(settings: Settings) -> Authority:
    if settings.ca_cert and settings.ca_key:
        authority = ca_files.load_authority(settings.ca_cert, settings.ca_key)
    else:
        authority = ca_files.own_authority(settings.state_dir)
    for directory in filter(None, (settings.state_dir, settings.export_dir)):
        ca_files.publish(authority, directory, keep=settings.ca_cert)
    return authority


async def _serve(settings: Settings, chain: Chain, authority: Authority, own_ports: OwnPorts) -> None:
    gateway = Gateway(chain)
    server = Server(gateway, authority, Access(settings.token.encode(), settings.allow_client), own_ports)
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        gateway.loop.add_signal_handler(number, signals.put_nowait, None)
    gateway.loop.add_signal_handler(signal.SIGHUP, chain.refresh)
    chain.start()
    chain.on_record = shrink_soon = Shrinker().soon
    shrink_soon()  # for what starting up has freed

    bound = []
    for address in settings.listen:
        with starting(f"listen on {address}"):
            bound.append(await server.listen(address))
    if settings.admin:
        from broker.proxy.admin import Admin

        with starting(f"listen on {join_authority(*settings.admin)}"):
            admin = Admin(*settings.admin, chain.metrics, gateway.not_ready).socket.getsockname()[:2]
        own_ports.add(*admin)
        log.info("metrics and health on http://%s", join_authority(*admin))
    if settings.report_only:
        log.warning("report-only: requests that no allow rule covers are forwarded, and marked wouldDeny")
    log.info("clients must trust %s", (settings.export_dir or settings.state_dir) / ca_files.PUBLIC_FILE)
    log.info("listening on %s", ", ".join(bound))

    await signals.get()
    log.info("shutting down")
    await server.shut_down(settings.grace, hurry=lambda: not signals.empty())
    chain.stop()
