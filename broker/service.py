"""The standalone proxy as a process: start-up, signals and shutdown."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import uvloop

from broker.assemble import assemble
from broker.chain.runner import Chain
from broker.codes import Code, Denial
from broker.policy.addresses import Network
from broker.policy.hosts import join_authority
from broker.proxy import ca_files
from broker.proxy.access import Access
from broker.proxy.authority import Authority
from broker.proxy.gateway import Gateway
from broker.proxy.listeners import Address
from broker.proxy.own_ports import OwnPorts
from broker.proxy.server import Server

_COLLECT_AFTER = (2000, 10, 10)  # new objects; the command line sets it higher while it starts
_SHRINK_SECONDS = 2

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


@contextlib.contextmanager
def starting(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise Denial(Code.EGRESS_UNAVAILABLE, f"cannot {what}: {error}") from None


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


def prepare_process() -> None:
    # A request can take a descriptor for each side and each body.
    with contextlib.suppress(ValueError):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core file would hold the secrets
    gc.freeze()
    gc.set_threshold(*_COLLECT_AFTER)


def return_free_memory() -> None:
    """glibc keeps what large bodies have used, for the next ones. Other C libraries need no asking."""
    import ctypes

    if trim := getattr(ctypes.pythonapi, "malloc_trim", None):
        trim(0)


def _keep_small(loop: asyncio.AbstractEventLoop) -> None:
    return_free_memory()
    loop.call_later(_SHRINK_SECONDS, _keep_small, loop)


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
    gateway.loop.call_later(_SHRINK_SECONDS, _keep_small, gateway.loop)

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
