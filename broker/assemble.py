"""Puts a chain together from a policy file. This is the only module that imports the addons."""

from collections.abc import Sequence
from pathlib import Path

import addons
from addons.budget import Budget
from broker.chain.custom import load_addons
from broker.chain.runner import Chain
from broker.chain.snapshot import PolicyStore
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
    execution_id: str = "",
) -> Chain:
    """Raises a `Denial` that says why, if the broker cannot start."""
    metrics, budget = Metrics(), Budget()
    store = PolicyStore(policy, metrics, keep_last=keep_last_policy)
    custom = [addon for file in addon_files for addon in load_addons(file)]
    try:
        log = AuditLog(audit)
    except OSError as error:
        reason = f"cannot write the audit log to {audit or 'standard output'}: {error.strerror}"
        raise Denial(Code.EGRESS_UNAVAILABLE, reason) from None
    chain = Chain(addons.chain(custom, budget, own_ports.includes), store, log, metrics, execution_id)
    metrics.gauge(
        "budget_remaining",
        "Requests left in each budget. The global one has an empty rule.",
        ["rule"],
        lambda: budget.left(store.state[0].policy),
    )
    metrics.gauge("ready", "1 if requests can be allowed.", [], lambda: {(): chain.not_ready() is None})
    metrics.gauge("audit_records_lost", "Denials that could not be logged.", [], lambda: {(): log.dropped})
    return chain
