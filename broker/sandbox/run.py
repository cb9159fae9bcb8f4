"""One run: a broker with a fixed policy, and a command beside it."""

import contextlib
import logging
import os
import queue
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from logging.handlers import QueueHandler, QueueListener
from pathlib import Path
from typing import Any

import uvloop
from msgspec import Struct, field
from msgspec.structs import replace

from broker.assemble import make_chain, open_log
from broker.chain.custom import load_addons
from broker.chain.runner import Chain
from broker.chain.snapshot import Store, make_snapshot
from broker.codes import Code, Denial
from broker.credentials.rotation import Rotation
from broker.credentials.sources import read_secrets
from broker.observe.metrics import Metrics
from broker.observe.records import Record
from broker.observe.summary import Summary
from broker.policy.load import load_policy
from broker.process import prepare_process
from broker.proxy import ca_files
from broker.proxy.access import Access
from broker.proxy.authority import Authority
from broker.proxy.gateway import Gateway
from broker.proxy.listeners import Tcp
from broker.proxy.own_ports import OwnPorts
from broker.proxy.server import Server
from broker.sandbox import own_code
from broker.sandbox.covers import Covers
from broker.sandbox.dns import serve_socket
from broker.sandbox.guard import Private
from broker.sandbox.launcher import linux
from broker.sandbox.mounts import writable_paths
from broker.sandbox.plan import Job, isolated_plan, open_plan
from broker.sandbox.process import Launcher
from broker.sandbox.refreshing import out_of_reach
from broker.sandbox.supervision import Supervision, hold_signals
from broker.sandbox.view import CannotIsolate
from broker.scan.small import SmallSearch


class Settings(Struct, frozen=True):
    policy: Path
    job: Job
    isolated: bool = True
    audit: Path | None = None
    other_outputs: Sequence[Path] = ()
    addons: Sequence[Path] = ()
    report_only: bool = False
    execution_id: str = ""
    deadline: float | None = None
    grace: float = 5
    result_limit: int = 0


class Result(Struct):
    execution_id: str = ""
    status: int | None = None  # the command's; negative for a signal
    failure: Denial | None = None
    cancelled_by: int = 0
    by_keyboard: bool = False
    output: tuple[bytes, bytes] = (b"", b"")
    summary: Summary = field(default_factory=Summary)
    repeatable: bool = True  # no request that may have had an effect was sent
    seconds: float = 0

    @property
    def exit_code(self) -> int:
        """The command's, as a shell gives it."""
        status = self.status or 0
        return 128 - status if status < 0 else status


def run(settings: Settings, launcher: Launcher, on_record: Callable[[Record], None]) -> Result:
    """Raises a `Denial` if the command cannot be started."""
    prepare_process()
    if sys.platform == "linux":
        linux.prctl(linux.DUMPABLE, 0)  # closes /proc/PID/environ and mem to the same user
    try:
        writable = writable_paths(Path.cwd(), settings.job.mounts) if settings.isolated else []
    except FileNotFoundError:
        raise CannotIsolate("the working directory has been deleted") from None
    own_code.check_imports(writable)
    inputs = list(settings.addons)
    policy = load_policy(settings.policy, inputs.append)
    if settings.deadline:
        deadline = min(settings.deadline, policy.limits.deadline or settings.deadline)
        policy = replace(policy, limits=replace(policy.limits, deadline=deadline))
    policy = out_of_reach(policy, writable)
    secrets = read_secrets(policy.credentials.values(), policy.network.parent_proxy)
    covers = Covers(policy, writable)
    custom = load_addons(*settings.addons, untrusted=writable)
    log = open_log(settings.audit or Path(os.devnull))
    outputs = [*filter(None, [settings.audit]), *settings.other_outputs]
    roots = {name: value.secret for name, value in secrets.credentials.items()}
    private = Private(policy, roots, {secret: name for name, secret in secrets.searched()}, inputs, outputs)

    authority, own_ports = Authority.fresh(), OwnPorts()
    plan, hidden = None, []
    if settings.isolated:
        plan, guard = isolated_plan(settings.job, private, ca_files.public_files(authority))
        hidden = [("git", token) for token in guard.git.found - private.values.keys()]
        covers.add(guard.covered)
    snapshot = make_snapshot(policy, secrets._replace(others=hidden), report_only=settings.report_only)
    store = Store(snapshot, Rotation())
    chain = make_chain(store, log, custom, own_ports, Metrics(), settings.execution_id)
    result = Result(chain.execution_id)

    def note(members: dict[str, Any], _denial: Denial | None) -> None:
        record = Record.of(members)
        result.summary.add(record)
        result.repeatable &= not record.may_have_had_effect
        on_record(record)

    async def serve() -> None:
        gateway = Gateway(chain)
        server = Server(gateway, authority, Access(), own_ports)
        with contextlib.ExitStack() as stack:
            if plan:
                final = plan
            else:
                ca_folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="egress-broker-")))
                ca_files.publish(authority, ca_folder)
                final = open_plan(settings.job, private, await server.listen(Tcp("127.0.0.1", 0)), ca_folder)
            _refuse_encoded_secrets(chain, final)
            began, sockets = time.monotonic(), launcher.start(final | {"ignored": ignored})
            for position, made in enumerate(sockets):
                await serve_socket(server, made, position)
            supervision = Supervision(launcher, settings.grace, settings.result_limit)
            supervision.pass_on_signals()
            if covers:
                supervision.stop_when(covers.broken)
            await supervision.until_gone(chain.time_left())
        result.status, result.failure = supervision.status, supervision.failure
        result.cancelled_by, result.seconds = supervision.cancelled_by, time.monotonic() - began
        result.by_keyboard = supervision.by_keyboard
        result.output = (bytes(supervision.output[0]), bytes(supervision.output[1]))
        await server.shut_down(0)

    chain.on_record = note
    ignored = hold_signals()
    with _logging_aside():
        chain.start()
        uvloop.run(serve())
    try:
        chain.stop()
    except Denial as denial:
        result.failure = result.failure or denial
    return result


@contextlib.contextmanager
def _logging_aside() -> Iterator[None]:
    """The command can fill standard error. A write that waits there must not hold up the deadline."""
    root, records = logging.getLogger(), queue.SimpleQueue[logging.LogRecord]()
    writer = QueueListener(records, *root.handlers)
    root.handlers = [QueueHandler(records)]
    writer.start()
    try:
        yield
    finally:
        writer.stop()
        for handler in writer.handlers:
            handler.filters = root.handlers[0].filters
        root.handlers = list(writer.handlers)


def _refuse_encoded_secrets(chain: Chain, plan: dict[str, Any]) -> None:
    search = SmallSearch(chain.store.state[0].scanner, frozenset())
    texts = {f"argument {number} of the command": text for number, text in enumerate(plan["command"])}
    for where, text in (texts | {f"${name}": text for name, text in plan["environment"].items()}).items():
        for finding, _ in search.find(os.fsencode(text)):
            reason = f"{where} holds the secret of {finding.credential!r}; write its placeholder there"
            raise Denial(Code.CONTEXT_INVALID, reason, lasting=True)
