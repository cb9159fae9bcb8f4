"""The promises of docs/security.md, on a broker in this process whose resolver and connector are stubs.

No address here is ever contacted: the connector records it, and fails or goes to a loopback upstream.
"""

import asyncio
import contextlib
import ssl
import threading
from types import SimpleNamespace

import pytest
import uvloop
import yaml
from websockets import ConnectionClosed
from websockets.sync.client import connect
from websockets.sync.server import serve

import addons
from broker.assemble import assemble
from broker.proxy.access import Access
from broker.proxy.authority import Authority
from broker.proxy.dialer import Dialer
from broker.proxy.gateway import Gateway
from broker.proxy.http1_client import Http1Client
from broker.proxy.http1_server import Http1Server
from broker.proxy.listeners import Tcp
from broker.proxy.own_ports import OwnPorts
from broker.proxy.resolver import Resolver
from broker.proxy.server import Server
from tests.support.brokers import policy_for
from tests.support.client import client, fetch
from tests.support.tokens import KEY, TOKEN
from tests.support.upstream import CA, Reply

PUBLIC = "93.184.216.34"
BEARER = {"Authorization": "Bearer scrydon_secret_key"}


class Network(Resolver, Dialer):
    def __init__(self, upstream):
        super().__init__()
        self.upstream, self.answers, self.queries, self.dialed = upstream, [PUBLIC], [], []

    async def query(self, host):
        self.queries.append(host)
        if self.answers is None:
            await asyncio.sleep(60)
        if isinstance(self.answers, Exception):
            raise self.answers
        return self.answers

    async def connect(self, address, port):
        self.dialed.append(address)
        return await super().connect("127.0.0.1", self.upstream.port)


class LocalBroker:
    def __init__(self, directory, upstream, **sections):
        policy = {
            "version": 1,
            "allow": ["*.example.test", "http://api.example.test"],
            "credentials": {"key": {"from": {"file": "key"}, "hosts": ["api.example.test"]}},
            "network": {"ca_file": "upstream.pem", **sections.pop("network", {})},
        }
        authority, self.ca, self.audit = Authority.fresh(), directory / "ca.pem", directory / "audit"
        files = {"key": KEY.encode(), "upstream.pem": CA.pem, "ca.pem": authority.pem}
        for name, content in (files | {"policy.yaml": yaml.safe_dump(policy | sections).encode()}).items():
            (directory / name).write_bytes(content)
        self.network = Network(upstream)
        chain = self.chain = assemble(directory / "policy.yaml", OwnPorts(), audit=self.audit)
        ready, self._stop = threading.Event(), threading.Event()

        async def listen():
            server = Server(Gateway(chain, self.network, self.network), authority, Access(), OwnPorts())
            self.address = ("127.0.0.1", int((await server.listen(Tcp("127.0.0.1", 0))).split(":")[1]))
            ready.set()
            await asyncio.to_thread(self._stop.wait)
            await server.shut_down(0)

        self._thread = threading.Thread(target=lambda: uvloop.run(listen()))
        self._thread.start()
        assert ready.wait(30)

    def close(self):
        self._stop.set()
        self._thread.join()


@pytest.fixture
def local(tmp_path, upstream):
    with contextlib.ExitStack() as stack:
        yield lambda **sections: stack.enter_context(
            contextlib.closing(LocalBroker(tmp_path, upstream, **sections))
        )


API = "api.example.test:443"


def test_nothing_leaves_before_it_is_allowed__no_query(local):
    broker = local(deny=["bad.example.test"], limits={"requests": 0})
    for authority, options, code in [
        ("unlisted.test:443", {}, "EGRESS_DENIED"),
        ("bad.example.test:443", {}, "DESTINATION_DENIED"),
        (f"{TOKEN}.example.test:443", {"sni": "x.test"}, "DESTINATION_DENIED"),
        (f"{KEY}.example.test:443", {}, "DLP_BLOCKED"),
        ("scrydon_secret_key.example.test:443", {}, "CREDENTIAL_PLACEMENT_DENIED"),
        (API, {"headers": {"Via": "x"}}, "HEADER_DENIED"),
        (API, {"method": "POST", "body": TOKEN.encode()}, "DLP_BLOCKED"),
        (API, {}, "EGRESS_BUDGET_EXHAUSTED"),
    ]:
        assert fetch(broker, authority, **options).code == code, authority
    assert broker.network.queries == broker.network.dialed == []


def test_nothing_leaves_before_it_is_allowed__no_connection(local):
    broker = local(deny=["10.20.5.0/24"], network={"allow_private": ["10.20.0.0/16"]})
    answers = ["169.254.169.254", "10.0.0.1", "10.20.5.9", "198.18.0.7", "::ffff:127.0.0.1", "64:ff9b::a00:1"]
    for number, address in enumerate(answers):
        broker.network.answers = [PUBLIC, address]
        assert fetch(broker, f"n{number}.example.test:443").code == "DESTINATION_DENIED", address
    assert broker.network.dialed == []
    assert (
        "resolves to 198.18.0.7, which is private; to allow it, set allow_private" in broker.audit.read_text()
    )
    broker.network.answers = ["10.20.4.9"]
    assert (fetch(broker, API).status, broker.network.dialed) == (200, ["10.20.4.9"])


def test_nothing_leaves_before_it_is_allowed__the_vetted_address_is_the_one_dialed(local, upstream):
    broker = local()
    upstream.reply = Reply(headers={"Connection": "close"})
    assert fetch(broker, API).status == 200
    broker.network.answers = ["127.0.0.1"]
    broker.network._answers.clear()
    assert fetch(broker, API).code == "DESTINATION_DENIED"
    assert (len(broker.network.queries), broker.network.dialed) == (2, [PUBLIC])


def test_a_secret_goes_only_where_it_is_bound(local, upstream):
    broker = local()
    assert fetch(broker, "api.example.test", headers=BEARER, plain=True).code == "CREDENTIAL_PLACEMENT_DENIED"
    assert broker.network.dialed == []
    upstream.reply = Reply(b"", {"Location": "https://assets.example.test/a"}, 302)
    assert fetch(broker, API, headers=BEARER).status == 302
    assert fetch(broker, "assets.example.test:443", "GET", "/a", BEARER).code == "CREDENTIAL_PLACEMENT_DENIED"
    assert [seen.headers["host"] for seen in upstream.seen] == [API]
    assert fetch(broker, API, headers={"X-Note": "scrydon_secret_key"}).code == "CREDENTIAL_PLACEMENT_DENIED"
    assert KEY not in broker.audit.read_text()


def test_a_secret_goes_only_where_it_is_bound__not_to_an_impostor(local, serve_upstream):
    broker = local()
    broker.network.upstream = impostor = serve_upstream(name="other.example.test")
    assert (fetch(broker, API, headers=BEARER).code, impostor.seen) == ("EGRESS_FAILED", [])


def test_a_secret_goes_only_where_it_is_bound__not_back_to_the_sandbox(local, upstream):
    broker, secret = local(), KEY.encode()
    late = [b"a line\n", 0.2, secret[:20], 0.1, secret[20:]]
    for upstream.reply in (Reply(headers={"X-Echo": KEY}), Reply(secret), Reply(late)):
        answer = fetch(broker, API, headers=BEARER)
        assert (answer.code or not answer.complete) and secret[:4] not in answer.everything()


def test_a_secret_goes_only_where_it_is_bound__not_into_a_log(start, upstream, api, tmp_path):
    (addon := tmp_path / "addon.py").write_text(
        "import os\ndef request(flow): raise KeyError(os.environ['KEY'])"
    )
    broker = start(policy_for(upstream.port), "--addon", addon)
    assert [fetch(broker, api, path=path).code for path in (f"/{KEY}", "/")] == [
        "DLP_BLOCKED",
        "EXECUTION_FAILED",
    ]
    assert KEY not in broker.log + broker.audit_file.read_text() + broker.admin("/metrics")[1]


CHAIN = addons.chain([], addons.Budget(float), bool, float)
HOOKS = [
    (type(addon), hook)
    for addon in CHAIN
    for hook in ("requestheaders", "requesttrailers", "request", "responseheaders", "responsetrailers")
    if hasattr(addon, hook)
]


@pytest.mark.parametrize(("kind", "hook"), HOOKS, ids=lambda value: getattr(value, "name", value))
def test_failure_denies__an_exception_in_any_hook(local, upstream, monkeypatch, kind, hook):
    original, faults = getattr(kind, hook), [RuntimeError("injected")]

    def fails_once(self, flow):
        if faults:
            raise faults.pop()
        original(self, flow)

    monkeypatch.setattr(kind, hook, fails_once)
    monkeypatch.delattr(kind, "serves", raising=False)  # so that it runs under any policy
    broker, upstream.reply = local(), Reply([b"ok"], trailers={"X-Sum": "2"})
    assert fetch(broker, API, "POST", body=[b"a"], trailers={"X-Sum": "1"}).code == "EXECUTION_FAILED"
    assert len(upstream.seen) == hook.startswith("response")
    assert fetch(broker, API).body == b"ok"


@pytest.mark.parametrize(
    ("codec", "method"), [(Http1Server, "_begin"), (Http1Client, "_head"), (Http1Client, "request")]
)
def test_failure_denies__an_exception_in_a_codec_leaves_nobody_waiting(local, monkeypatch, codec, method):
    broker = local()
    with client(broker, API) as session, monkeypatch.context() as patch:
        patch.setattr(codec, method, lambda *_: 1 / 0)
        answer = session.request()
    assert answer.code or (answer.over and not answer.status)
    assert fetch(broker, API).body == b"ok"


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        *((addons.dlp._Body, name) for name in ("feeding", "finishing")),
        *(
            (kind, name)
            for kind in (addons.placeholders._Body, addons.watch.BodyWatch)
            for name in ("feed", "finish")
        ),
    ],
)
def test_failure_denies__an_exception_in_an_inspector(local, upstream, monkeypatch, kind, method):
    broker = local()
    with monkeypatch.context() as patch:
        patch.setattr(kind, method, lambda *_: 1 / 0)
        assert fetch(broker, API, "POST", body=b"x").code == "EXECUTION_FAILED"
    assert len(upstream.seen) == (kind is addons.watch.BodyWatch)
    assert fetch(broker, API, "POST", body=b"x").body == b"ok"


@pytest.mark.parametrize("kind", [type(addon) for addon in CHAIN if hasattr(addon, "websocket_message")])
def test_failure_denies__an_exception_in_a_message_hook(local, monkeypatch, kind):
    received, context = [], Authority(CA.chain, CA._key).context("api.example.test")
    monkeypatch.setattr(kind, "websocket_message", lambda *_: 1 / 0)
    with serve(received.extend, "127.0.0.1", 0, ssl=context) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        broker = local()
        usual, broker.network.upstream = (
            broker.network.upstream,
            SimpleNamespace(port=server.socket.getsockname()[1]),
        )
        options = {
            "proxy": "http://{}:{}".format(*broker.address),
            "ssl": ssl.create_default_context(cafile=broker.ca),
        }
        with (
            connect(f"wss://{API}/", **options) as socket,
            pytest.raises(ConnectionClosed, match="EXECUTION_FAILED"),
        ):
            socket.send("a message")
            socket.recv()
    broker.network.upstream = usual
    assert (received, fetch(broker, API).body) == ([], b"ok")


def test_failure_denies__whatever_cannot_be_judged_or_recorded(local, upstream, tmp_path):
    broker = local(dlp={"patterns": {"slow": "(a|aa)+$"}})
    assert fetch(broker, API, "POST", "/", {"Content-Encoding": "gzip"}, b"no gzip").code == "REQUEST_INVALID"
    assert fetch(broker, API, "POST", body=b"a" * 100 + b"ba").code == "DLP_POLICY_UNAVAILABLE"
    good = (tmp_path / "policy.yaml").read_text()
    for text, code in (("alow: []", "EGRESS_POLICY_UNAVAILABLE"), (good, "EGRESS_DENIED")):
        (tmp_path / "policy.yaml").write_text(text)
        broker.chain.store.reload()
        assert fetch(broker, "unlisted.test:443").code == code
    broker.chain.store.stop()
    broker.audit.unlink()
    broker.audit.symlink_to("/dev/full")
    broker.chain.audit.reopen()
    fetch(broker, "unlisted.test:443")
    assert (fetch(broker, API).code, upstream.seen) == ("EGRESS_UNAVAILABLE", [])


def test_failure_denies__a_failing_resolver(local):
    broker = local(limits={"connect_timeout": "200ms"})
    for answers, code in (
        (OSError("down"), "EGRESS_FAILED"),
        ([], "EGRESS_FAILED"),
        (None, "EGRESS_TIMEOUT"),
    ):
        broker.network.answers = answers
        assert fetch(broker, API).code == code
    assert broker.network.dialed == []


def test_allowed_traffic_is_untouched(local, upstream):
    fields = [(b"X-a", b"1"), (b"x-B", b"\xc3\xa9\t;"), (b"X-a", b"2"), (b"Accept-Encoding", b"GZIP,deflate")]
    body = bytes(range(256))
    upstream.reply = Reply(body, fields, 299, b"Just So")
    answer = fetch(local(), API, "PATCH", "/a//%2f;b?c=%7E&&", fields, body)
    length = (b"Content-Length", b"256")
    (seen,) = upstream.seen
    assert (seen.method, seen.target, seen.body) == ("PATCH", "/a//%2f;b?c=%7E&&", body)
    assert seen.fields == [(b"Host", API.encode()), *fields, length]
    assert (answer.status, answer.reason, answer.fields, answer.body) == (
        299,
        "Just So",
        [*fields, length],
        body,
    )
