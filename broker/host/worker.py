"""One sandbox's broker. It makes its own keys, and gets its listener and grant over a private socket."""

import asyncio
import contextlib
import os
import pickle
import resource
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import uvloop
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from broker.assemble import make_chain
from broker.chain.custom import CustomAddon
from broker.chain.runner import Chain
from broker.chain.snapshot import Store, make_snapshot
from broker.codes import Code, Denial
from broker.credentials.environment import placeholder_variables
from broker.credentials.sources import Secrets
from broker.credentials.values import Value
from broker.host.board import BoardReader
from broker.host.channel import Channel
from broker.host.grants import Base, Budgets, Grant, bind
from broker.observe.audit import AuditLog
from broker.observe.metrics import Metrics
from broker.policy.files import presets
from broker.policy.model import Policy
from broker.process import Shrinker
from broker.proxy import dialer
from broker.proxy.access import Access
from broker.proxy.authority import Authority
from broker.proxy.ca_files import public_files
from broker.proxy.certificates import new_ca, new_key
from broker.proxy.gateway import Gateway
from broker.proxy.server import Server
from broker.sandbox.dns import serve_socket
from broker.sandbox.launcher import linux
from broker.scan.search import Search

_RETRY_SECONDS = 0.005
_CHECKING_BYTES = 256 * 2**20
_REHEARSAL = """
allow: [{host: a.invalid, methods: [GET], paths: [/a/*]}]
credentials: {a: {hosts: [a.invalid]}}
"""


def _made_up(sections: str = "", **secrets: str) -> tuple[Policy, dict[str, Value]]:
    return bind(Grant(f"version: 1\n{sections}", secrets, Budgets(), "", 0), Base())


def _rehearse() -> Store:
    policy, secrets = _made_up(_REHEARSAL, a="this0is1no2secret3at4all")
    return Store(make_snapshot(policy, Secrets(secrets), quickly=True))


def warm_up(extra_roots: str | None) -> None:
    """Does once, in the template, what each worker would otherwise do and keep in memory of its own."""
    dialer.trust(extra_roots)
    Authority.fresh().context("a.invalid")  # for OpenSSL's tables; nobody trusts it
    _made_up(f"include: [{', '.join(f'preset:{name}' for name in presets())}]")
    snapshot = _rehearse().state[0]
    for form in (False, True):
        search = Search(snapshot.scanner, snapshot.policy.dlp_detect, lambda *_: None, 2**20, form=form)
        list(search.feed(b"%41\\u0041\n" + b"6162636465666768" * 8 + b"\nYWJj" * 2))
        list(search.finish())


class _ForwardedLog(AuditLog):
    """The supervisor writes the one log. While it cannot, this one counts as failing too."""

    def __init__(self, descriptor: int, board: BoardReader) -> None:
        super().__init__(descriptor)
        self._board = board
        self._retry: asyncio.TimerHandle | None = None

    def flush(self) -> bool:
        if not (sent := super().flush()) and not self._retry:
            self._retry = asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._try_again)
        return sent and not self._board.audit_fails

    def _try_again(self) -> None:
        self._retry = None
        self.flush()


class Worker:
    """Its public methods are what the supervisor can ask for."""

    def __init__(self, channel: Channel, audit: int, board: BoardReader) -> None:
        self._channel, self._board = channel, board
        self._store = _rehearse()  # which also touches the pages that a grant will need
        waiting = make_snapshot(_made_up()[0], Secrets({}))
        self._store.state = (waiting, Denial(Code.BROKER_NOT_READY, "no grant is installed yet"))
        self._chain = self._make_chain(_ForwardedLog(audit, board))
        self._chain.start()
        self._gateway = Gateway(self._chain)
        self._key = new_key()
        self._authority = Authority([new_ca(self._key)], self._key)
        self._server: Server | None = None

    def _make_chain(self, log: AuditLog, *custom: CustomAddon) -> Chain:
        chain = make_chain(self._store, log, custom, self._board, Metrics())
        chain.on_record = Shrinker().soon
        return chain

    def _hello(self) -> dict[str, Any]:
        key = self._key.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
        return {"pid": os.getpid(), "key": key, "files": public_files(self._authority)}

    async def certify(self, chain: bytes) -> None:
        """Takes a certificate for its key from the operator's CA."""
        self._authority.renew(x509.load_pem_x509_certificates(chain))

    async def listen(self, access: Access, guest: int | None) -> None:
        self._server = Server(self._gateway, self._authority, access, self._board)
        await self._server.adopt(socket.socket(fileno=self._channel.take_descriptor()), guest=guest)

    async def install(
        self, grant: Grant, base: Base, from_base: Secrets, failures: Mapping[str, str], addon: Any
    ) -> Mapping[str, str]:
        policy, given = bind(grant, base)
        self._from_base = base.credentials.keys() - grant.secrets.keys()
        kept = {name: value for name, value in from_base.credentials.items() if name in self._from_base}
        snapshot = make_snapshot(policy, from_base._replace(credentials=kept | given), quickly=True)
        for name in failures.keys() & self._from_base:
            snapshot.slots[name].failure = Denial(Code.CONTEXT_INVALID, failures[name])
        if addon:
            self._addon = addon
            custom = CustomAddon(type(addon).__name__.lower(), addon)
            self._chain = self._gateway.chain = self._make_chain(self._chain.audit, custom)
        self._chain.begin(grant.execution_id)
        self._store.state = (snapshot, None)
        return placeholder_variables(policy)

    async def adopt(self, position: int) -> None:
        assert self._server
        await serve_socket(self._server, socket.socket(fileno=self._channel.take_descriptor()), position)

    async def report(self) -> object:
        return self._addon.report()

    async def rotate(self, name: str, news: Value | str | None) -> None:
        """A base credential's new value, or why it has none."""
        if name in self._from_base:
            reading = Denial(Code.CONTEXT_INVALID, news) if isinstance(news, str) else news
            await asyncio.to_thread(self._store.state[0].slots[name].give, reading)

    async def cancel(self) -> None:
        self._store.state = (self._store.state[0], Denial(Code.CANCELLED, "the sandbox has been cancelled"))
        self._gateway.abandon("the sandbox was cancelled with the request in flight")

    async def stop(self, grace: float) -> bool:
        """True if every request has been recorded."""
        if self._server:
            await self._server.shut_down(grace)
        self._chain.stop()
        while self._chain.audit.unwritten:
            await asyncio.sleep(_RETRY_SECONDS)
        return not self._chain.audit.dropped

    async def check(self, grant: Grant, base: Base) -> None:
        """In a worker that is used for nothing else. It may run out of time or memory."""
        in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        with contextlib.suppress(ValueError):  # it has a lower limit already
            resource.setrlimit(resource.RLIMIT_AS, (in_use + _CHECKING_BYTES,) * 2)
        try:
            bind(grant, base)
        except MemoryError:
            os._exit(0)

    async def _obey(self) -> None:
        process = linux.pidfd_open(os.getpid())
        await self._channel.send(msgspec.msgpack.encode(self._hello()), process)
        os.close(process)
        verb = ""
        while verb != "stop":
            verb, *arguments = pickle.loads(await self._channel.receive())  # from the supervisor alone
            try:
                answer = {"value": await getattr(self, verb)(*arguments)}
            except Denial as denial:
                answer = {"code": denial.code.text, "reason": self._store.mask(denial.reason)}
            await self._channel.send(msgspec.msgpack.encode(answer))


def run(channel: int, audit: int, board: BoardReader) -> None:
    async def main() -> None:
        with contextlib.suppress(ConnectionError):
            await Worker(Channel(socket.socket(fileno=channel)), audit, board)._obey()
        os._exit(0)  # tidying up would only copy pages

    uvloop.run(main())
