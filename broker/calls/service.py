"""Calls as a layer over a supervisor: their routes in the control API, and their start and end."""

import contextlib
import logging
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

from aiohttp import web

from broker.calls import messages
from broker.calls.catalog import Catalog, load_catalog
from broker.calls.dispatcher import Dispatcher
from broker.calls.messages import Answer
from broker.calls.tables import FileTable, SharedTable, Table
from broker.codes import Denial
from broker.host.api import Route, as_json
from broker.host.service import Layer, Settings
from broker.host.supervisor import Supervisor
from broker.process import starting

log = logging.getLogger(__name__)


def _render(answer: Answer) -> web.Response:
    details = answer.metadata
    headers = {
        "X-Egress-Request-Id": details.request_id,
        "X-Egress-Error": answer.error,
        "Retry-After": details.retry_after,
    }
    return as_json(
        answer, answer.status, **{name: str(value) for name, value in headers.items() if value is not None}
    )


_ONE = "/v1/calls/{id}"
_answering = partial(Route, answer=Answer, render=_render, ends_with_caller=True)
# fmt: off
ROUTES = (
    _answering("POST", "/v1/calls", "call", "Run a tool once.", messages.Call),
    Route("POST", "/v1/batches", "batch", "Make several calls.",
          messages.Batch, messages.Summary, ends_with_caller=True, asks_if_wanted=True),
    _answering("GET", _ONE, "read_call", "Wait for a call's answer, or read it again.", None),
    _answering("POST", f"{_ONE}/decision", "decide", "Approve or decline a held request.", messages.Decision),
    _answering("POST", f"{_ONE}/cancel", "cancel_call", "Stop a call that is running or held.", None),
    Route("POST", "/v1/turns/{id}", "classify",
          "Raise a turn's classification, for what it has read elsewhere.",
          messages.Classification, messages.Classification),
)
# fmt: on


def table_at(ledger: Path) -> FileTable:
    with starting("make the ledger's folder"):
        ledger.parent.mkdir(0o700, parents=True, exist_ok=True)
    return FileTable(ledger)


def _catalog(tools: Path | None) -> Catalog:
    return load_catalog(tools) if tools else Catalog()


@contextlib.asynccontextmanager
async def dispatching(
    tools: Path | None, table: Table, settings: Settings, supervisor: Supervisor
) -> AsyncIterator[Dispatcher]:
    """Raises a `Denial` if it cannot start."""
    hidden = [*filter(None, (settings.audit, settings.ca_key, settings.tls_key)), *table.files]
    dispatcher = Dispatcher(supervisor, _catalog(tools), table, hidden)
    try:
        if tools:
            await table.get("")  # so that a ledger which cannot be used stops the start
        yield dispatcher
    finally:
        await dispatcher.shut_down(settings.grace)
        await table.close()


@contextlib.asynccontextmanager
async def layer(
    tools: Path | None, ledger: Path, settings: Settings, supervisor: Supervisor
) -> AsyncIterator[Layer]:
    def refresh() -> None:
        try:
            dispatcher.catalog, dispatcher.catalog_failure = _catalog(tools), None
        except Denial as denial:
            dispatcher.catalog_failure = denial
            log.error("%s: reload failed, so no call is made\n%s", denial.code, denial.reason)

    table: Table
    if server := getattr(supervisor.issuer.store, "server", None):
        table = SharedTable(server)
    else:  # a host with no tools needs no state folder
        table = table_at(ledger) if tools else FileTable(ledger)
    async with dispatching(tools, table, settings, supervisor) as dispatcher:
        yield Layer(dispatcher, ROUTES, refresh)
