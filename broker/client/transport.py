"""One request to the control API, with its retries."""

import asyncio
import json
import random
import ssl
from collections.abc import Callable
from typing import Any, Self

import httpx

from broker import tool
from broker.client import errors
from broker.client.errors import BrokerError
from broker.client.views import View, view_of
from broker.codes import Code

MAX_RETRIES = 2
_PASSING = (429, 502, 503, 504)
_NOT_THE_TOOLS = [
    code.text
    for code in (
        Code.EGRESS_BUDGET_EXHAUSTED,
        Code.CANCELLED,
        Code.CLEANUP_FAILED,
        Code.EXEC_ACTION_EFFECT_UNKNOWN,
    )
]
_FIRST_PAUSE = 0.5
_CONNECT_SECONDS = 10


class Transport:
    def __init__(
        self,
        address: str,
        *,
        token: str | None = None,
        ca_file: str | None = None,
        timeout: float | None = 900,
        retries: int = MAX_RETRIES,
        longest_wait: float = 60,
        on_request: Callable[[View], object] | None = None,
        on_response: Callable[[View], object] | None = None,
    ) -> None:
        """`address` is `unix:PATH` or `https://HOST:PORT`. It never waits past `longest_wait`, but raises."""
        self._retries, self._longest_wait = retries, longest_wait
        self._on_request, self._on_response = on_request, on_response
        socket = address.removeprefix("unix:") if address.startswith("unix:") else None
        token = token and token.strip()
        try:
            if not (socket or (address.startswith("https://") and token and httpx.URL(address).host)):
                raise ValueError("the address is unix:PATH, or https://HOST:PORT with a token")
            if token and not (token.isascii() and token.isprintable()):
                raise ValueError("the token is not one line of ASCII")
            if retries not in range(MAX_RETRIES + 1):
                raise ValueError(f"retries is from 0 to {MAX_RETRIES}")
            trust = (
                ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
                if socket
                else ssl.create_default_context(cafile=ca_file)
            )
        except (ValueError, OSError, httpx.InvalidURL) as error:
            raise errors.ConfigurationError(Code.REQUEST_INVALID.text, str(error)) from None
        self._address = f"unix:{socket}" if socket else httpx.URL(address).netloc.decode()
        bearer = {"Authorization": f"Bearer {token}"} if token else {}
        self._http = httpx.AsyncClient(
            base_url="http://control" if socket else address,
            transport=httpx.AsyncHTTPTransport(trust, uds=socket, limits=httpx.Limits(max_connections=None)),
            headers={"Content-Type": "application/json", **bearer},
            timeout=httpx.Timeout(timeout, connect=_CONNECT_SECONDS),
            trust_env=False,
        )

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _send(self, method: str, path: str, body: Any = None, *, repeatable: bool) -> dict[str, Any]:
        """A failure that is the tool's own is returned like a result."""
        try:
            content = None if body is None else json.dumps(body, allow_nan=False, ensure_ascii=False).encode()
        except (TypeError, ValueError, RecursionError) as error:
            raise errors.ValidationError(Code.REQUEST_INVALID.text, f"this is not JSON: {error}") from None
        retries = self._retries if repeatable else 0
        for attempt in range(retries):
            try:
                return await self._once(method, path, body, content, attempt)
            except BrokerError as error:
                if not _may_pass(error) or (wait := error.retry_after or 0) > self._longest_wait:
                    raise
            await asyncio.sleep(wait + _FIRST_PAUSE * 2**attempt * random.uniform(0.5, 1))
        return await self._once(method, path, body, content, retries)

    async def _once(
        self, method: str, path: str, body: Any, content: bytes | None, attempt: int
    ) -> dict[str, Any]:
        if self._on_request:
            self._on_request(view_of(method, path, attempt, None, self._http.headers, body))
        try:
            response = await self._http.request(method, path, content=content)
        except (httpx.RequestError, ssl.SSLError) as error:  # httpx wraps only a handshake's
            refused = "CERTIFICATE_VERIFY_FAILED" in str(error)
            kind = errors.ConfigurationError if refused else errors.ConnectionError
            why = str(error) or type(error).__name__
            raise kind(Code.EGRESS_FAILED.text, f"no answer came from {self._address}: {why}") from None
        try:
            answer = response.json()
        except ValueError:
            answer = None
        if self._on_response:
            self._on_response(view_of(method, path, attempt, response.status_code, response.headers, answer))
        if isinstance(answer, dict) and (response.is_success or _is_the_tools(answer)):
            return answer
        raise _error(response, answer if isinstance(answer, dict) else {})


def _details(answer: dict[str, Any]) -> dict[str, Any]:
    return dict(details) if isinstance(details := answer.get("metadata"), dict) else {}


def _is_the_tools(answer: dict[str, Any]) -> bool:
    return bool(_details(answer).get("dispatched")) and answer.get("error") not in _NOT_THE_TOOLS


def _error(response: httpx.Response, answer: dict[str, Any]) -> BrokerError:
    """The answer may be a load balancer's, with no envelope."""
    details, status = _details(answer), response.status_code
    code = Code.parse(str(answer.get("error"))).text
    waits = [
        wait
        for wait in (details.pop("retryAfter", None), tool.retry_after(response.headers))
        if isinstance(wait, int | float)
    ]
    details |= {"retryAfter": max(waits)} if waits else {}
    message = str(answer.get("message") or f"the control API answered {status}")
    kind = errors.kind_of(code, status)
    return kind(code, message, status, response.headers.get("x-egress-request-id"), details)


def _may_pass(error: BrokerError) -> bool:
    """A policy's denial is never retryable, and a stored answer would only come again."""
    if isinstance(error, errors.ConnectionError):
        return True
    final = error.details.get("stored") or isinstance(error, errors.QuotaError)
    return error.status in _PASSING and bool(error.details.get("retryable", True)) and not final
