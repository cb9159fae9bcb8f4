"""The supervisor as a process: start-up, signals and shutdown."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import ssl
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import uvloop
from aiohttp import web

from broker.assemble import open_log
from broker.codes import Code, Denial
from broker.credentials.sources import Secrets, read_secrets
from broker.host import openapi
from broker.host.api import GRANT_ROUTES, SANDBOX_ROUTES, Route, application
from broker.host.attachment import Addresses
from broker.host.base_secrets import BaseSecrets
from broker.host.board import Board
from broker.host.grants import Base, load_base
from broker.host.operator_ca import OperatorCa
from broker.host.recorder import Recorder
from broker.host.stores import EmbeddedStore, GrantStore
from broker.host.supervisor import Supervisor
from broker.host.workers import Workers
from broker.observe.audit import AuditLog
from broker.observe.masking import mask_all_logs
from broker.process import prepare_process, starting
from broker.proxy import listeners
from broker.proxy.admin import Admin
from broker.proxy.ca_files import load_authority
from broker.sandbox.launcher import linux
from broker.scan.scanner import Scanner

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    """The options of `egress-broker host`."""

    control: listeners.Address | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    token: str = field(default="", repr=False)
    base_policy: Path | None = None
    store: str = field(default="", repr=False)
    store_key: str = field(default="", repr=False)
    store_timeout: float = 2
    ca_cert: Path | None = None
    ca_key: Path | None = None
    intermediate_life: float = 86400
    audit: Path | None = None
    admin: tuple[str, int] | None = None
    max_sandboxes: int = 1000
    spares: int = 2
    grace: float = 10


class Layer(NamedTuple):
    """What something that is built on the supervisor adds to the control API, and does on SIGHUP."""

    owner: object
    routes: Sequence[Route]
    refresh: Callable[[], None]


type MakeLayer = Callable[[Settings, Supervisor], contextlib.AbstractAsyncContextManager[Layer]]


def run(settings: Settings, make_layer: MakeLayer) -> None:
    """Serves until a signal comes. Raises a `Denial` if it cannot start."""
    log.info("the audit log ends at %s", supervise(settings, partial(_serve, settings, make_layer)).head)


def supervise[T](settings: Settings, work: Callable[[Supervisor], Awaitable[T]]) -> T:
    """Does `work` with a supervisor, whose sandboxes end with it."""
    mask_all_logs(Scanner((), {}).mask)
    (base, secrets), board, ca = _base(settings.base_policy), Board(), None
    if settings.ca_cert and settings.ca_key:
        with starting("use the CA"):
            ca = OperatorCa(load_authority(settings.ca_cert, settings.ca_key), settings.intermediate_life)
    prepare_process()
    linux.prctl(linux.DUMPABLE, 0)

    async def main() -> T:
        recorder = Recorder(open_log(settings.audit, waits=False), board)
        async with contextlib.AsyncExitStack() as ending:
            store = await _open_store(settings)
            ending.push_async_callback(store.close)
            workers = Workers(board, base.network.ca_file, settings.spares)
            ending.push_async_callback(workers.close)
            supervisor = Supervisor(
                BaseSecrets(base, secrets),
                workers,
                store,
                recorder,
                Addresses(board),
                ca,
                settings.max_sandboxes,
            )
            await workers.start()
            result = await work(supervisor)
        if not await recorder.written_head():
            raise Denial(
                Code.EGRESS_UNAVAILABLE, f"{recorder.audit.unwritten:,} audit records could not be written"
            )
        return result

    return uvloop.run(main())


def _base(file: Path | None) -> tuple[Base, Secrets]:
    base = load_base(file) if file else Base()
    return base, read_secrets(base.credentials.values(), base.network.parent_proxy)


async def _open_store(settings: Settings) -> GrantStore:
    if not settings.store:
        return EmbeddedStore()
    from broker.host.shared_server import SharedServer
    from broker.host.shared_store import SharedStore

    with starting("use the grant store"):
        store = SharedStore(SharedServer(settings.store, settings.store_key.encode(), settings.store_timeout))
    await store.check()
    return store


def _tls(settings: Settings) -> ssl.SSLContext | None:
    if not settings.tls_cert:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    with starting("use --tls-cert and --tls-key"):
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password=b"")
    return context


async def _serve(settings: Settings, make_layer: MakeLayer, supervisor: Supervisor) -> AuditLog:
    loop, stop, tls = asyncio.get_running_loop(), asyncio.Event(), _tls(settings)
    recorder, addresses = supervisor.recorder, supervisor.addresses
    failures, reloads = _add_metrics(supervisor), set[asyncio.Task[None]]()
    assert settings.control
    async with contextlib.AsyncExitStack() as ending:
        async with make_layer(settings, supervisor) as layer:
            for number in (signal.SIGINT, signal.SIGTERM):
                loop.add_signal_handler(number, stop.set)
            loop.add_signal_handler(signal.SIGHUP, _refresh, settings, supervisor, layer, reloads)
            if settings.admin:
                with starting(f"listen on {listeners.Tcp(*settings.admin)}"):
                    server = Admin(*settings.admin, recorder.metrics, supervisor.not_ready)
                addresses.reserve(admin := listeners.Tcp(*server.socket.getsockname()[:2]))
                log.info("metrics and health on http://%s", admin)
            with starting(f"listen on {settings.control}"):
                listener = listeners.bind(settings.control, mode=0o600)
            addresses.reserve(control := listeners.as_bound(settings.control, listener))
            ending.callback(addresses.release, control)
            routes = [
                *product([supervisor], SANDBOX_ROUTES),
                *product([supervisor.issuer], GRANT_ROUTES),
                *product([layer.owner], layer.routes),
            ]
            app = application(routes, settings.token, openapi.document(layer.routes), failures)
            runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
            await runner.setup()
            ending.push_async_callback(runner.cleanup)
            await web.SockSite(runner, listener, ssl_context=tls, backlog=listeners.BACKLOG).start()
            log.info("control API on %s", control)
            _tell_systemd("READY=1")

            await stop.wait()
            log.info("shutting down")
            stopped_at = loop.time()
        await supervisor.shut_down(max(0, stopped_at + settings.grace - loop.time()))
    return recorder.audit


def _add_metrics(supervisor: Supervisor) -> Counter[tuple[str, ...]]:
    """Returns the counts of failed control requests. Those that alerts watch are there from the start."""
    watched = [code for code in Code if code.group == Code.CLEANUP_FAILED.group]
    failures = Counter[tuple[str, ...]]({(code.text,): 0 for code in watched})
    metrics = supervisor.recorder.metrics
    metrics.gauge("ready", "1 if sandboxes can be made.", [], lambda: {(): supervisor.not_ready() is None})
    metrics.credentials(lambda: supervisor.secrets.available())
    metrics.gauge("sandboxes", "Sandboxes that have not been destroyed.", ["state"], supervisor.states)
    metrics.counter(
        "sandbox_events", "Sandboxes created, crashed and destroyed.", ["event"], supervisor.events.copy
    )
    metrics.counter("control_failures", "Control requests that failed.", ["code"], failures.copy)
    return failures


def _refresh(
    settings: Settings, supervisor: Supervisor, layer: Layer, tasks: set[asyncio.Task[None]]
) -> None:
    """What SIGHUP asks for. Sandboxes keep the base policy that they were granted under."""
    recorder = supervisor.recorder

    async def reload(earlier: list[asyncio.Task[None]]) -> None:
        await asyncio.gather(*earlier)
        try:
            base = await asyncio.to_thread(_base, settings.base_policy)
            supervisor.secrets.retire()
            supervisor.secrets, supervisor.base_failure = BaseSecrets(*base, supervisor.secrets), None
            log.info("reloaded %s", settings.base_policy)
        except Denial as denial:
            supervisor.base_failure = denial
            log.error("%s: reload failed, so no grant is installed\n%s", denial.code, denial.reason)
        recorder.metrics.reload(supervisor.base_failure is None)

    layer.refresh()
    recorder.audit.reopen()
    recorder.flush()
    if settings.base_policy:
        tasks.add(task := asyncio.create_task(reload(list(tasks))))
        task.add_done_callback(tasks.discard)


def _tell_systemd(message: str) -> None:
    """As sd_notify(3) describes."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.sendto(message.encode(), "\0" + address[1:] if address[0] == "@" else address)
