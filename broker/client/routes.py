"""A method for each route. Sandboxes and grants come back as the API's own JSON."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any
from urllib.parse import quote

from broker.client.errors import BrokerError, CancelledError, NotFoundError, ValidationError
from broker.client.results import BatchResult, Run, ToolResult
from broker.client.transport import Transport
from broker.codes import Code

type Json = dict[str, Any]

_CANCEL_SECONDS = 5


def _given(**members: Any) -> Json:
    return {name: value for name, value in members.items() if value is not None}


def _checked(own_id: str) -> str:
    if not isinstance(own_id, str) or not own_id.strip() or own_id in (".", ".."):
        raise ValidationError(Code.REQUEST_INVALID.text, "an id must be text, and not empty or only dots")
    return own_id


def _path(kind: str, own_id: str, ending: str = "") -> str:
    return f"/v1/{kind}/{quote(_checked(own_id), safe='', errors='replace')}{ending}"


def _call(run: Run, call_id: str | None = None, idempotency_key: str | None = None, **members: Any) -> Json:
    own_id = None if call_id is None else _checked(call_id)
    return members | _given(id=own_id, idempotencyKey=idempotency_key, run=_given(**asdict(run)))


class AsyncClient(Transport):
    """Cancelling a task stops its request, and the call that it is waiting for."""

    async def create_sandbox(
        self,
        listen: str,
        *,
        allow_client: Sequence[str] | None = None,
        proxy_url: str | None = None,
        ca_path: str | None = None,
    ) -> Json:
        body = _given(listen=listen, allowClient=allow_client, proxyUrl=proxy_url, caPath=ca_path)
        return await self._send("POST", "/v1/sandboxes", body, repeatable=False)

    async def sandboxes(self) -> list[Json]:
        return list((await self._send("GET", "/v1/sandboxes", repeatable=True))["sandboxes"])

    async def sandbox(self, sandbox_id: str) -> Json:
        return await self._send("GET", _path("sandboxes", sandbox_id), repeatable=True)

    async def install_grant(self, sandbox_id: str, grant_id: str) -> Json:
        path = _path("sandboxes", sandbox_id, "/grant")
        return await self._send("POST", path, {"grant": grant_id}, repeatable=False)

    async def cancel_sandbox(self, sandbox_id: str) -> Json:
        return await self._send("POST", _path("sandboxes", sandbox_id, "/cancel"), repeatable=True)

    async def destroy_sandbox(self, sandbox_id: str) -> Json:
        return await self._send("DELETE", _path("sandboxes", sandbox_id), repeatable=True)

    async def issue_grant(
        self,
        policy: str | None = None,
        *,
        artifact: str | None = None,
        secrets: dict[str, str] | None = None,
        expires_in: float | None = None,
        execution_id: str | None = None,
        requests: int | None = None,
        deadline_seconds: float | None = None,
    ) -> Json:
        body = _given(
            policy=policy, artifact=artifact, secrets=secrets, expiresIn=expires_in, executionId=execution_id
        )
        body["budgets"] = _given(requests=requests, deadlineSeconds=deadline_seconds)
        return await self._send("POST", "/v1/grants", body, repeatable=False)

    async def revoke_grant(self, grant_id: str) -> None:
        await self._send("DELETE", _path("grants", grant_id), repeatable=False)

    async def call(
        self,
        tool: str,
        input: Any,
        *,
        run: Run,
        call_id: str | None = None,
        idempotency_key: str | None = None,
    ) -> ToolResult:
        return await self._make(_call(run, call_id, idempotency_key, tool=tool, input=input))

    async def cli(
        self, cli: str, args: Sequence[str], *, run: Run, stdin: str | None = None, call_id: str | None = None
    ) -> ToolResult:
        return await self._make(_call(run, call_id, cli=cli, input=_given(args=args, stdin=stdin)))

    async def hook(
        self, hook: str, input: Any, *, run: Run, optional: bool = False, call_id: str | None = None
    ) -> ToolResult:
        """An `optional` hook that the extension lacks gives an empty answer."""
        try:
            return await self._make(_call(run, call_id, hook=hook, input=input))
        except NotFoundError as error:
            if optional and error.code == Code.NOT_SUPPORTED.text:
                return ToolResult({})
            raise

    async def batch(self, calls: Mapping[str, Mapping[str, Any]], *, run: Run) -> BatchResult:
        """Each call has `tool`, `cli` or `hook`, `input`, and perhaps a `call_id` and a `run` of its own."""
        nodes = {node: _call(**{"run": run, **call}) for node, call in calls.items()}
        ids = [call["id"] for call in nodes.values() if "id" in call]
        answer = await self._cancellable(
            "/v1/batches", {"calls": nodes}, ids, repeatable=len(ids) == len(nodes)
        )
        results = {node: ToolResult.of(result) for node, result in answer["results"].items()}
        return BatchResult(answer["failedNodes"], answer["errors"], results, answer["pending"])

    async def result(self, call_id: str) -> ToolResult:
        """Waits if the call is running."""
        return ToolResult.of(await self._send("GET", _path("calls", call_id), repeatable=True))

    async def decide(self, call_id: str, request: str, *, approve: bool) -> ToolResult:
        """`request` is that of the `pending` which the person was shown."""
        path, body = _path("calls", call_id, "/decision"), {"approve": approve, "request": request}
        return ToolResult.of(await self._cancellable(path, body, [call_id], repeatable=True))

    async def cancel_call(self, call_id: str) -> bool:
        """False if it had ended in some other way already."""
        try:
            await self._send("POST", _path("calls", call_id, "/cancel"), repeatable=True)
        except BrokerError as error:
            if not error.details.get("stored"):
                raise
            return isinstance(error, CancelledError)
        return False

    async def classify(self, turn: str, level: str) -> str:
        """Raises the turn to at least `level`, and returns its level."""
        answer = await self._send("POST", _path("turns", turn), {"level": level}, repeatable=True)
        return str(answer["level"])

    async def _make(self, call: Json) -> ToolResult:
        ids = [call["id"]] if "id" in call else []
        return ToolResult.of(await self._cancellable("/v1/calls", call, ids, repeatable=bool(ids)))

    async def _cancellable(self, path: str, body: Json, ids: Sequence[str], *, repeatable: bool) -> Json:
        """The host stops a call with no id when its connection closes. One with an id must be told."""
        try:
            return await self._send("POST", path, body, repeatable=repeatable)
        except asyncio.CancelledError:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CANCEL_SECONDS):
                    await asyncio.gather(*map(self.cancel_call, ids), return_exceptions=True)
            raise
