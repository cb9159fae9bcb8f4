"""The control API: its routes, and HTTP around the supervisor."""

import asyncio
import hmac
import logging
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

import msgspec
from aiohttp import web

from broker.codes import Code, Denial
from broker.host import messages
from broker.host.supervisor import NoSuchSandbox
from broker.observe.masking import masked_reason

MAX_BODY = 2**20
_LOOK_SECONDS = 0.1

log = logging.getLogger(__name__)


class Route(NamedTuple):
    method: str
    path: str
    action: str  # its owner's method, which is given the path's id and then the body
    summary: str
    body: type | None
    answer: type
    status: int = 200
    render: Callable[[Any], web.Response] | None = None  # for an answer that may itself be a failure
    ends_with_caller: bool = False  # the action is cancelled if the caller goes away
    asks_if_wanted: bool = False  # the action is also given a way to ask whether the caller is still there


_ONE = "/v1/sandboxes/{id}"
# fmt: off
SANDBOX_ROUTES = (
    Route("POST", "/v1/sandboxes", "create", "Start a worker that listens for one guest.",
          messages.NewSandbox, messages.CreatedSandbox, 201),
    Route("GET", "/v1/sandboxes", "read_all", "List the sandboxes.",
          None, messages.Sandboxes),
    Route("POST", f"{_ONE}/grant", "install", "Redeem a grant, and install it.",
          messages.Installation, messages.SandboxState),
    Route("GET", _ONE, "read", "Read a sandbox's state and usage.",
          None, messages.SandboxState),
    Route("POST", f"{_ONE}/cancel", "cancel", "Cut its requests, and deny all that follow.",
          None, messages.SandboxState),
    Route("DELETE", _ONE, "destroy", "End a sandbox, and get its receipt.",
          None, messages.Receipt),
)
GRANT_ROUTES = (
    Route("POST", "/v1/grants", "issue", "Issue a grant that can be redeemed once.",
          messages.NewGrant, messages.IssuedGrant, 201),
    Route("DELETE", "/v1/grants/{id}", "revoke", "Revoke a grant that has not been redeemed.",
          None, messages.Revoked),
)
# fmt: on

type Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def as_json(value: object, status: int = 200, **headers: str) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(value), status=status, content_type="application/json", headers=headers
    )


def _is_connected(request: web.Request) -> bool:
    return request.transport is not None and not request.transport.is_closing()


async def _while_connected(request: web.Request, work: Awaitable[Any]) -> Any:
    task = asyncio.ensure_future(work)
    try:
        while not (await asyncio.wait([task], timeout=_LOOK_SECONDS))[0]:
            if not _is_connected(request):
                raise ConnectionError
        return task.result()
    finally:
        task.cancel()


def _handler(owner: object, route: Route) -> Handler:
    action = getattr(owner, route.action)
    if_malformed = Code.GRANT_INVALID if route.body is messages.NewGrant else Code.REQUEST_INVALID

    async def handle(request: web.Request) -> web.Response:
        arguments: list[Any] = list(request.match_info.values())
        if route.body:
            try:
                arguments.append(msgspec.json.decode(await request.read(), type=route.body))
            except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
                raise Denial(if_malformed, f"the body is not as described: {error}") from None
        if route.asks_if_wanted:
            arguments.append(lambda: _is_connected(request))
        work = action(*arguments)
        answer = await (_while_connected(request, work) if route.ends_with_caller else work)
        return route.render(answer) if route.render else as_json(answer, route.status)

    return handle


def application(
    routes: Sequence[tuple[object, Route]], token: str, document: object, failures: Counter[tuple[str, ...]]
) -> web.Application:
    """Each route comes with its owner. With a `token`, every request must bear it."""

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        status, request_id = 0, str(uuid.uuid4())
        try:
            scheme, _, offered = request.headers.get("Authorization", "").partition(" ")
            given = offered.strip().encode(errors="replace") if scheme.lower() == "bearer" else b""
            if token and not hmac.compare_digest(given, token.encode()):
                raise Denial(Code.UNAUTHORIZED, "the control API's token is missing or wrong")
            return await handler(request)
        except Denial as error:
            denial, status = error, 404 if isinstance(error, NoSuchSandbox) else 0
        except web.HTTPRequestEntityTooLarge:
            denial = Denial(Code.REQUEST_TOO_LARGE, f"the body is larger than {MAX_BODY} bytes")
        except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
            denial = Denial(Code.NOT_SUPPORTED, "there is no such route; see /v1/openapi.json")
            status = error.status
        except (web.RequestPayloadError, ConnectionError):
            denial = Denial(Code.REQUEST_INVALID, "the body could not be read")
        except Exception as error:
            log.error("control request %s failed", request_id, exc_info=error)
            denial = Denial(Code.EXECUTION_FAILED, f"unexpected {type(error).__name__}")
        failures[denial.code.text,] += 1
        envelope = denial.envelope(repeatable=True)
        envelope["metadata"]["reason"] = masked_reason(denial)[:8192]
        challenge = {"WWW-Authenticate": "Bearer"} if denial.code is Code.UNAUTHORIZED else {}
        return as_json(
            envelope,
            status or denial.code.status,
            **{"X-Egress-Error": denial.code.text, "X-Egress-Request-Id": request_id},
            **challenge,
        )

    async def describe(_: web.Request) -> web.Response:
        return as_json(document)

    app = web.Application(middlewares=[guard], client_max_size=MAX_BODY)
    for owner, route in routes:  # by default, aiohttp matches no brace in an id
        app.router.add_route(route.method, route.path.replace("{id}", "{id:[^/]+}"), _handler(owner, route))
    app.add_routes([web.get("/v1/openapi.json", describe)])
    return app
