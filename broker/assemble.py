"""Puts a chain together. This is the only module that imports the addons."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

import addons
from addons.budget import Budget
from broker.chain.custom import CustomAddon, load_addons
from broker.chain.reloading import ReloadingStore
from broker.chain.runner import Chain
from broker.chain.snapshot import Store
from broker.codes import Code, Denial
from broker.observe.audit import AuditLog
from broker.observe.metrics import Metrics
from broker.proxy.own_ports import OwnPorts


def assemble(
    policy: Path,
    own_ports: OwnPorts,
    *,
    audit: Path | None = None,
    addon_files: Sequence[Path] = (),
    keep_last_policy: bool = False,
    report_only: bool = False,
    execution_id: str = "",
) -> Chain:
    """A chain that follows a policy file. Raises a `Denial` that says why, if the broker cannot start."""
    metrics = Metrics()
    store = ReloadingStore(policy, metrics, keep_last=keep_last_policy, report_only=report_only)
    custom = load_addons(*addon_files)
    return make_chain(store, open_log(audit), custom, own_ports, metrics, execution_id)


def open_log(audit: Path | None, *, waits: bool = True) -> AuditLog:
    try:
        return AuditLog(audit, waits=waits)
    except OSError as error:
        reason = f"cannot write the audit log to {audit or 'standard output'}: {error.strerror}"
        raise Denial(Code.EGRESS_UNAVAILABLE, reason) from None


def make_chain(
    store: Store,
    log: AuditLog,
    custom: Sequence[CustomAddon],
    own_ports: OwnPorts,
    metrics: Metrics,
    execution_id: str = "",
    clock: Callable[[], float] = time.monotonic,
) -> Chain:
    """Its budgets are full, and its deadline runs from now."""
    budget = Budget(clock)
    stages = addons.chain(custom, budget, own_ports.includes, clock)
    chain = Chain(stages, store, log, metrics, execution_id, clock, own_ports.includes)
    metrics.gauge(
        "budget_remaining",
        "Requests left in each budget. The global one has an empty rule.",
        ["rule"],
        lambda: budget.left(store.state[0].policy),
    )
    metrics.credentials(lambda: {name: not slot.failure for name, slot in store.state[0].slots.items()})
    metrics.gauge("ready", "1 if requests can be allowed.", [], lambda: {(): chain.not_ready() is None})
    metrics.gauge("audit_records_lost", "Denials that could not be logged.", [], lambda: {(): log.dropped})
    return chain
