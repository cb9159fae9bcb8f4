"""The chain's offline host. It runs the proxy's own exchange, so it cannot decide otherwise."""

import asyncio
import atexit
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from math import inf
from pathlib import Path
from typing import Any
from urllib.parse import quote_from_bytes, urljoin

from mitmproxy import connection, http
from msgspec.structs import replace

from broker.assemble import make_chain, open_log
from broker.authoring.simulation import (
    MadeUpClient,
    MadeUpDns,
    MadeUpPool,
    MadeUpUpstream,
    Received,
    SimulatedLoop,
)
from broker.authoring.standins import StandIns
from broker.chain import messages
from broker.chain.custom import CustomAddon
from broker.chain.review import Review, Tunnel
from broker.chain.snapshot import Store, make_snapshot
from broker.chain.spool import PIECE
from broker.codes import Code, Denial
from broker.credentials.sources import Secrets, failure
from broker.credentials.values import Value
from broker.observe.audit import AuditLog
from broker.observe.metrics import Metrics
from broker.policy.cases import Body, Headers, Request, Response, Step
from broker.policy.model import Policy
from broker.proxy import http1
from broker.proxy.access import Access
from broker.proxy.exchange import Exchange
from broker.proxy.gateway import Gateway
from broker.proxy.own_ports import OwnPorts
from broker.scan.small import SmallSearch

_CLIENT = connection.Client(peername=("127.0.0.1", 0), sockname=("127.0.0.1", 0))
_SERVER = connection.Server(address=None)
# Looser than the chain's own reading, so that it is the chain that refuses a bad URL.
_URL = re.compile(rb"([^:/?#]*)://([^/?#]*)([^#]*)", re.DOTALL)
_NOT_ASCII = re.compile(rb"[\x80-\xff]+")
_SCHEMES = {b"ws": b"http", b"wss": b"https"}
_FILLER = b"filler.\n" * (PIECE // 8)
_ORIGIN_BOUND = ("authorization", "cookie", "host")  # clients drop these when a redirect changes the origin


@dataclass(slots=True)
class Outcome:
    request: Request
    review: Review
    trace: set[str]  # the stages that ran
    record: dict[str, Any]
    denial: Denial | None
    received: Received | None
    delay: float  # from the sandbox to the upstream, in simulated seconds

    @property
    def verdict(self) -> str:
        return self.denial.code.text if self.denial else "allow"


@cache
def _world() -> tuple[SimulatedLoop, AuditLog]:
    loop = SimulatedLoop()
    atexit.register(loop.close)
    return loop, open_log(Path(os.devnull))


class Offline:
    stages: Sequence[str] = ()

    def __init__(
        self, policy: Policy, custom: Sequence[CustomAddon] = (), secrets: Mapping[str, bytes] | None = None
    ) -> None:
        """By default every credential is bound, to its stand-in."""
        self.stand_ins = StandIns(policy.credentials, policy.patterns)
        self.custom = custom
        roots, tokens, others = {}, {}, []
        for name, credential in policy.credentials.items():
            roots[name], token, earlier = self.stand_ins.secrets(credential)
            tokens[name] = token
            others += [(name, each) for each in (*earlier, *(token.searched if token else ()))]
        if secrets:
            roots = {name: Value(secret, (secret,)) for name, secret in secrets.items()}
        self._store = Store(make_snapshot(policy, Secrets(roots, others=others)))
        self._slots = self._store.state[0].slots
        for name, slot in self._slots.items():  # so nothing is ever minted
            slot.token, slot.renew_at, slot.usable_until, slot.doubt_after = tokens[name], inf, inf, inf

    def run(self, steps: Iterable[Step]) -> list[list[Outcome]]:
        """One life of a broker. For each step, the requests of its last attempt: one more per redirect."""
        return _world()[0].run_until_complete(self._run(steps))

    def show(self, data: bytes) -> str:
        """As text, with secrets by name, and with whatever a detector finds masked."""
        scanner = self._store.state[0].scanner
        return SmallSearch(scanner, scanner.everything).conceal(self.stand_ins.show(data))

    async def _run(self, steps: Iterable[Step]) -> list[list[Outcome]]:
        loop, log = _world()
        loop.restart_clock()
        chain = make_chain(self._store, log, self.custom, OwnPorts(), Metrics(), "offline", loop.time)
        self.stages, self._dns, self._pool = chain.stages.names, MadeUpDns(), MadeUpPool()
        self._trace = set[str]()
        chain.trace_into(self._trace)
        self._gateway = Gateway(chain, self._dns)
        self._gateway.pool = self._pool
        results = []
        for step in steps:
            if step.wait:
                await asyncio.sleep(step.wait)
            down = [slot for name in step.unavailable if (slot := self._slots.get(name))]
            for slot in down:
                slot.failure = failure(slot.credential, "its source fails")
            for _ in range(step.repeat):
                hops = await self._attempt(step)
            for slot in down:
                slot.failure = None
            results.append(hops)
        return results

    async def _attempt(self, step: Step) -> list[Outcome]:
        hops, request = [], step.request
        for location in step.redirects:
            hops.append(await self._send(request, Response(302, (("Location", location),)), ()))
            if hops[-1].denial or hops[-1].record["status"] != 302:
                return hops
            request = _redirected(request, location)
        return [*hops, await self._send(request, step.response or Response(), step.resolves_to)]

    async def _send(self, request: Request, response: Response, addresses: Sequence[str]) -> Outcome:
        gateway, flow = self._gateway, http.HTTPFlow(_CLIENT, _SERVER, live=True)
        size, body = self._body(request.body)
        flow.request, tunnel = self._head(request, size)
        upstream = self._pool.upstream = self._upstream(flow.request.data.method, response)
        self._dns.answer = addresses
        self._trace.clear()
        closed: asyncio.Future[tuple[dict[str, Any], Denial | None]] = gateway.loop.create_future()
        gateway.chain.on_record = lambda *ending: closed.set_result(ending)

        began, client = gateway.loop.time(), MadeUpClient(body)
        exchange = Exchange(gateway, client, flow, tunnel)
        exchange.on_done = client.cut
        if not _is_known(flow.request.data.method):
            exchange.fail(Denial(Code.EGRESS_PROTOCOL_INVALID, "unreadable HTTP/1: the method is unknown"))
        else:
            exchange.start(
                websocket=exchange.review.request_values.get(b"upgrade", b"").lower() == b"websocket"
            )
        client.speak(exchange)
        record, denial = await closed
        delay = round(upstream.received.at - began, 6) if upstream.received else 0
        return Outcome(request, exchange.review, self._trace.copy(), record, denial, upstream.received, delay)

    def _head(self, request: Request, size: int) -> tuple[http.Request, Tunnel | None]:
        """As a client sends it: https inside a tunnel, and anything else in absolute form."""
        url = self.stand_ins.expand(request.url)
        scheme, authority, path = match.groups() if (match := _URL.match(url)) else (b"", b"", b"")
        scheme = _SCHEMES.get(scheme.lower(), scheme.lower())
        fields = self._fields(request.headers, size or None)
        if b"host" not in messages.by_name(fields):
            sendable = messages.well_formed([(b"Host", authority)])
            fields.insert(0, (b"Host", authority if sendable else quote_from_bytes(authority).encode()))
        method = request.method.encode(errors="replace")
        path = b"/" + _NOT_ASCII.sub(_escaped, path.removeprefix(b"/"))
        if scheme == b"https":
            head = messages.make_request(method, b"", b"", path, b"HTTP/1.1", fields)
            return head, Tunnel(authority, (), tls=True)
        head = messages.make_request(method, scheme, authority, path, b"HTTP/1.1", fields)
        Access().admit(head, "")
        return head, None

    def _upstream(self, method: bytes, response: Response) -> MadeUpUpstream:
        size, body = self._body(response.body if messages.has_body(method, response.status) else "")
        head = messages.make_response(response.status, b"", b"HTTP/1.1", self._fields(response.headers, size))
        return MadeUpUpstream(head, body, response.after)

    def _fields(self, headers: Headers, length: int | None) -> list[tuple[bytes, bytes]]:
        expand = self.stand_ins.expand
        fields = [(expand(name), expand(value).strip(b" \t\n")) for name, value in headers]
        framed = any(name.lower() in (b"content-length", b"transfer-encoding") for name, _ in fields)
        return fields if framed or length is None else messages.with_length(fields, length)

    def _body(self, body: Body) -> tuple[int, Iterator[bytes]]:
        if isinstance(body, int):
            return body, (_FILLER[: body - offset] for offset in range(0, body, PIECE))
        if isinstance(body, Path):
            return body.stat().st_size, _pieces_of(body)
        data = self.stand_ins.expand(body) if isinstance(body, str) else body
        return len(data), (data[offset : offset + PIECE] for offset in range(0, len(data), PIECE))


@cache
def _is_known(method: bytes) -> bool:
    """To the proxy's HTTP/1 parser."""
    reader = http1.Reader(requests=True)
    reader.feed(method + b" / HTTP/1.1\r\n")
    return not reader.events


def _escaped(match: re.Match[bytes]) -> bytes:
    return quote_from_bytes(match[0]).encode()


def _pieces_of(file: Path) -> Iterator[bytes]:
    with file.open("rb") as stream:
        yield from iter(lambda: stream.read(PIECE), b"")


def _redirected(request: Request, location: str) -> Request:
    """The request that a client makes after a 302."""
    url = urljoin(request.url, location)
    dropped = [] if url.lower().split("/")[:3] == request.url.lower().split("/")[:3] else [*_ORIGIN_BOUND]
    if (method := messages.method_after_redirect(request.method, 302)) != request.method:
        request = replace(request, method=method, body="")
        dropped += ["content-type", "content-length", "content-encoding"]
    headers = tuple(field for field in request.headers if field[0].lower() not in dropped)
    return replace(request, url=url, headers=headers)
