"""WebSocket, with the websockets library at both ends."""

import contextlib
import json
import logging
import ssl
import threading

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect as connect_websocket
from websockets.sync.server import serve

from broker.proxy.authority import Authority
from tests.support.brokers import eventually, policy_for
from tests.support.providers import OAuthServer
from tests.support.tokens import AWKWARD, KEY, TOKEN
from tests.support.upstream import CA


class Server(logging.Handler):
    """Echoes, and records messages and (through the library's log) every frame."""

    def __init__(self):
        super().__init__()
        self.messages, self.handshakes, self.frames, self.closed = [], [], [], []

    def emit(self, record):
        self.frames += [bytes(frame.data) for frame in record.args or () if hasattr(frame, "opcode")]

    def talk(self, socket):
        self.handshakes.append(socket.request.headers)
        try:
            while True:
                message = socket.recv()
                self.messages.append(message)
                {
                    "leak": lambda: socket.send([KEY[:9], KEY[9:]]),
                    "leak in a ping": lambda: socket.ping(KEY),
                    "leak in a reason": lambda: socket.close(1000, KEY),
                    "too much": lambda: socket.send(bytes(2_000_000)),
                    "bad text": lambda: socket.send(b"\xff", text=True),
                    "bad gateway": lambda: socket.close(1014, "try later"),
                    "bye": lambda: socket.close(4000, "so long"),
                }.get(
                    message, lambda message=message: socket.send(message if len(message) != 0 else "empty")
                )()
        except ConnectionClosed as closed:
            self.closed.append(closed.rcvd and (closed.rcvd.code, closed.rcvd.reason))


@pytest.fixture
def server():
    server, logger = Server(), logging.Logger("frames", logging.DEBUG)
    logger.addHandler(server)
    context = Authority(CA.chain, CA._key).context("api.test")
    with serve(server.talk, "127.0.0.1", 0, ssl=context, logger=logger) as listener:
        server.port = listener.socket.getsockname()[1]
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        yield server


@pytest.fixture
def broker(start, server):
    credentials = {
        "key": {"from": {"env": "KEY"}, "hosts": ["api.test"]},
        "any": {"from": {"env": "AWKWARD"}, "hosts": ["api.test"], "auth": ["body"]},
    }
    return start(policy_for(server.port, credentials=credentials, limits={"message_bytes": "1MB"}))


def connect(broker, server, host="api.test", **options):
    trust = ssl.create_default_context(cafile=broker.ca)
    return connect_websocket(f"wss://{host}:{server.port}/chat", proxy=broker.url, ssl=trust, **options)


def test_messages_pings_and_closes_pass(broker, server):
    with connect(broker, server, additional_headers={"Authorization": "Bearer scrydon_secret_key"}) as socket:
        for message in ("héllo", bytes(range(256)) * 3000):
            socket.send(message)
            assert socket.recv(30) == message
        socket.send(["frag", "ments"])
        assert socket.recv(30) == "fragments"
        socket.send("")
        assert socket.recv(30) == "empty"
        assert socket.ping(b"are you there").wait(30)
        socket.close(4001, "done")
    assert eventually(lambda: server.closed) == [(4001, "done")]
    assert server.handshakes[0]["Authorization"] == f"Bearer {KEY}"
    assert "Sec-WebSocket-Extensions" not in server.handshakes[0]
    record = broker.record()
    assert (record["decision"], record["status"], record["credentials"]) == ("allow", 101, ["key"])
    assert record["requestBytes"] > 768_000 < record["responseBytes"]

    with connect(broker, server) as socket, pytest.raises(ConnectionClosed, match=r"4000.*so long"):
        socket.send("bye")
        socket.recv(30)


def test_a_placeholder_in_a_text_message_is_filled(broker, server):
    with connect(broker, server) as socket, pytest.raises(ConnectionClosed, match="RESPONSE_SECRET_BLOCKED"):
        socket.send('{"token": "scrydon_secret_any"}')
        socket.recv(30)  # the echo
    assert json.loads(server.messages[0]) == {"token": AWKWARD}


@pytest.mark.parametrize(
    ("act", "close_code", "code"),
    [
        (lambda s: s.send(TOKEN), 1008, "DLP_BLOCKED"),
        (lambda s: s.send([TOKEN[:9].encode(), TOKEN[9:].encode()]), 1008, "DLP_BLOCKED"),
        (lambda s: s.ping(TOKEN), 1008, "DLP_BLOCKED"),
        (lambda s: s.pong(TOKEN), 1008, "DLP_BLOCKED"),
        (lambda s: s.close(1000, TOKEN), 1008, "DLP_BLOCKED"),
        (lambda s: s.send("scrydon_secret_key"), 1008, "CREDENTIAL_PLACEMENT_DENIED"),
        (lambda s: s.send(b"scrydon_secret_any"), 1008, "CREDENTIAL_PLACEMENT_DENIED"),
        (lambda s: s.send([bytes(600_000)] * 2), 1009, "REQUEST_TOO_LARGE"),
        (lambda s: s.socket.sendall(b"\x81\x01a"), 1002, "EGRESS_PROTOCOL_INVALID"),
        (lambda s: s.send(b"\xff", text=True), 1007, "EGRESS_PROTOCOL_INVALID"),
        (lambda s: s.send("leak"), 1008, "RESPONSE_SECRET_BLOCKED"),
        (lambda s: s.send("leak in a ping"), 1008, "RESPONSE_SECRET_BLOCKED"),
        (lambda s: s.send("leak in a reason"), 1008, "RESPONSE_SECRET_BLOCKED"),
        (lambda s: s.send("too much"), 1009, "RESULT_TOO_LARGE"),
    ],
)
def test_a_denial_closes_with_its_code(broker, server, act, close_code, code):
    with connect(broker, server) as socket, pytest.raises(ConnectionClosed) as closed:
        with contextlib.suppress(ssl.SSLError):  # the client's other thread may have seen the close
            act(socket)
        socket.recv(30)
    assert (closed.value.rcvd.code, closed.value.rcvd.reason) == (close_code, f"TOOL_VENDOR_{code}")
    assert broker.record()["code"] == f"TOOL_VENDOR_{code}"
    eventually(lambda: server.closed)
    assert server.frames
    assert TOKEN[:9].encode() not in b"".join(server.frames)


def test_close_codes_reach_the_side_that_they_concern(broker, server):
    with connect(broker, server) as socket, pytest.raises(ConnectionClosed, match=r"1011.*EGRESS_FAILED"):
        socket.send("bad text")
        socket.recv(30)
    assert eventually(lambda: server.closed) == [(1007, "")]
    with connect(broker, server) as socket, pytest.raises(ConnectionClosed, match=r"1014.*try later"):
        socket.send("bad gateway")
        socket.recv(30)


@pytest.mark.slow
def test_memory_is_flat_over_many_messages(start, server):
    broker = start(policy_for(server.port, limits={"request_bytes": "1GiB"}))
    with connect(broker, server) as socket:
        before = broker.memory()
        for _ in range(200):
            socket.send(bytes(500_000))
            socket.recv(30)
            server.messages.clear()
            server.frames.clear()
    assert broker.memory() - before < 32


def test_handshakes_are_judged(broker, start, server):
    with pytest.raises(InvalidStatus) as refused:
        connect(broker, server, "denied.test")
    assert refused.value.response.headers["X-Egress-Error"] == "TOOL_VENDOR_EGRESS_DENIED"
    with pytest.raises(InvalidStatus) as refused:
        connect(start(policy_for(server.port), host="mitmdump"), server)
    assert refused.value.response.headers["X-Egress-Error"] == "TOOL_VENDOR_EGRESS_PROTOCOL_INVALID"
    assert server.handshakes == []


def test_an_addon_sees_each_message(start, server, tmp_path):
    (tmp_path / "addon.py").write_text(
        "def websocket_message(flow):\n"
        "    message = flow.websocket.messages[-1]\n"
        "    if message.text == 'drop': message.drop()\n"
        f"    elif message.text == 'swap': message.text = {TOKEN!r}\n"
        "    elif message.from_client: message.text = message.text.upper()\n"
    )
    with connect(start(policy_for(server.port), "--addon", tmp_path / "addon.py"), server) as socket:
        socket.send("drop")
        socket.send("shout")
        assert socket.recv(30) == "SHOUT"
        socket.send("swap")
        with pytest.raises(ConnectionClosed, match="DLP_BLOCKED"):
            socket.recv(30)
    assert server.messages == ["SHOUT"]


def test_text_is_redacted_and_encodings_are_seen_through(start, server):
    broker = start(policy_for(allow=[{"host": f"api.test:{server.port}", "dlp": {"action": "redact"}}]))
    for blocked in (TOKEN.encode(), TOKEN.encode().hex()):
        with connect(broker, server) as socket, pytest.raises(ConnectionClosed, match="DLP_BLOCKED"):
            for text in (f'{{"a": "{TOKEN}"}}', "next"):
                socket.send(text)
                socket.recv(30)
            socket.send(blocked)
            socket.recv(30)
    assert server.messages == ['{"a": "REDACTED-github_token"}', "next"] * 2


def test_a_message_waits_for_its_token_and_spends_its_budget_once(start, server, upstream):
    upstream.reply = issuer = OAuthServer()
    issuer.wait, client = (
        0.2,
        {"token_url": f"https://other.test:{upstream.port}/token", "client_id": "my:client"},
    )
    app = {"from": {"env": "AWKWARD"}, "hosts": ["api.test"], "auth": ["body"], "oauth2": client}
    broker = start(policy_for(server.port, credentials={"app": app | {"limits": {"requests": 1}}}))
    with connect(broker, server) as socket, pytest.raises(ConnectionClosed, match="RESPONSE_SECRET_BLOCKED"):
        for message in ("first", "scrydon_secret_app"):
            socket.send(message)
            socket.recv()
    with connect(broker, server) as socket, pytest.raises(ConnectionClosed, match="BUDGET_EXHAUSTED"):
        socket.send("scrydon_secret_app")
        socket.recv()
    assert server.messages == ["first", *issuer.tokens]
