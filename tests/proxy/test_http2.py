"""HTTP/2 on either side."""

import random
import struct
import subprocess
import threading
import time

import pytest
from cryptography.hazmat.primitives.serialization import Encoding

from broker.proxy.authority import key_pem
from broker.proxy.certificates import new_key, new_leaf
from tests.support.brokers import eventually, policy_for
from tests.support.client import Http2, client, fetch, tunnel
from tests.support.tokens import KEY
from tests.support.upstream import CA, CUT, Reply

BOTH = ("h2", "http/1.1")


@pytest.fixture
def upstream(serve_upstream):
    return serve_upstream(protocols=BOTH)


@pytest.mark.parametrize("http2", [False, True], ids=["from h1", "from h2"])
@pytest.mark.parametrize("protocol", BOTH)
def test_any_pairing(start, serve_upstream, http2, protocol):
    upstream = serve_upstream(protocols=(protocol,))
    upstream.reply = lambda seen: Reply([bytes(seen.body)], {"X-Mixed-Case": "a"}, trailers={"x-sum": "2"})
    body = random.Random(1).randbytes(5_000_000)
    headers = [("Authorization", "Bearer scrydon_secret_key"), ("Cookie", "a=1")]
    with client(start(policy_for(upstream.port)), f"api.test:{upstream.port}", http2=http2) as session:
        for sent, trailers in ((body, ()), ([body[:10], body[10:]], ()), ([body], {"x-sum": "1"})):
            answer = session.request("POST", "/a?b", headers, sent, trailers)
            assert (answer.body == body, answer.trailers) == (True, [(b"x-sum", b"2")])
            assert answer.headers["x-mixed-case"] == "a"
    assert [(s.version, s.target, s.body == body) for s in upstream.seen] == [
        ("2" if protocol == "h2" else "1.1", "/a?b", True)
    ] * 3
    assert upstream.seen[2].trailers == [(b"x-sum", b"1")]
    assert upstream.seen[0].headers["authorization"] == f"Bearer {KEY}"
    assert len({seen.connection for seen in upstream.seen}) == 1


def test_a_body_without_a_length_cannot_smuggle_a_request(start, serve_upstream):
    upstream = serve_upstream()
    smuggled = b"GET /smuggled HTTP/1.1\r\nHost: api.test\r\n\r\n"
    cookies = [("cookie", "a=1"), ("cookie", "b=2")]
    fetch(
        start(policy_for(upstream.port)),
        f"api.test:{upstream.port}",
        "POST",
        "/",
        cookies,
        [smuggled],
        http2=True,
    )
    assert [(seen.target, seen.body, seen.headers["cookie"]) for seen in upstream.seen] == [
        ("/", smuggled, "a=1; b=2")
    ]


def test_streams_share_one_upstream_connection(broker, upstream, api):
    upstream.reply = lambda seen: Reply(seen.target.encode(), wait=0.05)
    with client(broker, api, http2=True) as session:
        answers = [session.send("GET", f"/{number}") for number in range(80)]
        assert [session.read(answer).body for answer in answers] == [b"/%d" % n for n in range(80)]
    assert upstream.connections == 1


def test_a_bad_stream_spares_its_siblings(broker, upstream, api):
    gate = threading.Event()
    upstream.reply = Reply(wait=gate)
    invalid = "EGRESS_PROTOCOL_INVALID"
    with client(broker, api, http2=True) as session:
        sibling = session.send()
        for method, path, headers, code in [
            ("GET", "/", {"host": "bad host"}, "DESTINATION_DENIED"),
            ("GET", "/a b HTTP/1.1\r\nX: y", {}, "DESTINATION_DENIED"),
            ("GET", "/", {"a": "b\r\nc: d"}, invalid),
            ("GET", "/", {"transfer-encoding": "chunked"}, invalid),
            ("GET", "/", {":unknown": "x"}, invalid),
            ("GET /x", "/", {}, invalid),
            ("delete", "/", {}, invalid),
            ("GET", "/", {"proxy-connection": "x"}, "HEADER_DENIED"),
            ("GET", "/", {"a": "b" * 70_000}, "REQUEST_TOO_LARGE"),
        ]:
            assert session.request(method, path, headers).code == code, (method, path)
        gate.set()
        assert session.read(sibling).body == b"ok"
    assert len(upstream.seen) == 1


def test_a_declared_length_must_be_met(broker, upstream, api):
    answer = fetch(broker, api, "POST", "/", {"content-length": "9"}, [b"abc"], {"a": "b"}, http2=True)
    assert (answer.code, upstream.seen) == ("EGRESS_PROTOCOL_INVALID", [])
    upstream.reply = Reply([b"abc"], {"content-length": "9"}, trailers={"a": "b"})
    assert fetch(broker, api, http2=True).code == "EGRESS_FAILED"


def test_an_empty_frame_does_not_flush_the_scanner(broker, upstream, api):
    upstream.reply = Reply([b"fine\n" + KEY[:16].encode(), b"", 0.2, b"", KEY[16:].encode()])
    answer = fetch(broker, api, http2=True)
    assert KEY[:4].encode() not in answer.body
    assert answer.code or not answer.complete


def test_a_stalled_stream_does_not_hold_up_others(broker, upstream, api):
    upstream.reply = lambda seen: Reply([b"a\n" * 2**19] * 300) if seen.target == "/big" else Reply()
    with client(broker, api, http2=True) as session:
        big = session.send("GET", "/big")
        session.stalled.add(session.stream)
        session.read(big, until=lambda answer: len(answer.body) >= 2**20)
        for _ in range(50):
            assert session.request().body == b"ok"
    assert upstream.bytes_sent < 16 * 2**20


def test_a_flood_of_resets_closes_the_connection(broker, api):
    with client(broker, api, http2=True) as session:
        for _ in range(600):
            stream = session.engine.get_next_available_stream_id()
            pseudo = [(":method", "POST"), (":scheme", "https"), (":authority", api), (":path", "/")]
            session.engine.send_headers(stream, pseudo)
            session.engine.reset_stream(stream)
        session.read(session.send())
    assert session.goaway == 11  # ENHANCE_YOUR_CALM
    assert fetch(broker, api, http2=True).body == b"ok"


def test_too_many_streams_close_the_connection(broker, upstream, api):
    with client(broker, api, http2=True) as session:
        answers = [session.send("POST", end=False) for _ in range(129)]
        session.read(answers[-1])
    assert (session.goaway, upstream.seen) == (1, [])
    assert broker.record()["code"] == "TOOL_VENDOR_EGRESS_PROTOCOL_INVALID"


def test_graceful_goaway_lets_responses_finish(broker, upstream, api):
    gate = threading.Event()
    upstream.reply = Reply([b"first\n", gate, b"second"])
    with client(broker, api, http2=True) as session:
        answer = session.read(session.send(), until=lambda answer: answer.body)
        goaway = b"\0\0\x08\x07\0\0\0\0\0" + struct.pack(">II", 1, 0)
        upstream._loop.call_soon_threadsafe(upstream.writer.write, goaway)
        upstream.reply = Reply()
        eventually(lambda: session.request().status == 200 and upstream.connections == 2)
        gate.set()
        assert (session.read(answer).body, answer.complete) == (b"first\nsecond", True)


def test_an_upstream_reset_fails_only_its_stream(broker, upstream, api):
    upstream.reply = lambda seen: Reply(wait=CUT if seen.target == "/reset" else 0)
    with client(broker, api, http2=True) as session:
        assert session.request("GET", "/reset").code == "EGRESS_FAILED"
        assert session.request().body == b"ok"
    assert upstream.connections == 1


def test_prior_knowledge_in_a_tunnel_without_tls(start, serve_upstream):
    upstream = serve_upstream(tls=False, protocols=("h2",))
    api = f"api.test:{upstream.port}"
    with Http2(tunnel(start(policy_for(upstream.port)), api, tls=False), api, "http") as session:
        assert session.request().body == b"ok"
    assert upstream.seen[0].version == "2"


def test_an_upstream_that_refuses_http_1_by_alert(start, program, tmp_path):
    key = new_key()
    leaf = new_leaf("api.test", key, CA.chain[0], CA._key)
    (tmp_path / "tls.pem").write_bytes(key_pem(key) + leaf.public_bytes(Encoding.PEM))
    script = """const pem = require("fs").readFileSync("tls.pem");
        const server = require("http2").createSecureServer({key: pem, cert: pem}, (i, o) => i.pipe(o));
        server.listen(0, "127.0.0.1", () => console.log(String(server.address().port)));"""
    with subprocess.Popen([program("node"), "-e", script], cwd=tmp_path, stdout=subprocess.PIPE) as server:
        try:
            port = int(server.stdout.readline())
            answer = fetch(start(policy_for(port)), f"api.test:{port}", "POST", body=bytes(5_000_000))
        finally:
            server.kill()
    assert (answer.status, len(answer.body)) == (200, 5_000_000)


GRPC = {"content-type": "application/grpc"}


def message(content):
    return b"\0" + len(content).to_bytes(4) + content


def test_a_wrong_length_fails_only_its_stream(broker, upstream, api):
    gate, length = threading.Event(), {"content-length": "5"}
    replies = {
        "/304": Reply(b"", length, 304),
        "/short": Reply([b"abc"], length),
        "/long": Reply([b"abcdef"], length),
    }
    upstream.reply = lambda seen: replies.get(seen.target, Reply(wait=gate))
    with client(broker, api, http2=True) as session:
        sibling = session.send("POST")
        assert [session.request("GET", path).status for path in replies] == [304, 502, 502]
        assert session.request("POST", "/", GRPC | length, [message(b"a")]).headers["grpc-status"] == "3"
        gate.set()
        assert session.read(sibling).body == b"ok"


def test_other_streams_do_not_renew_a_timeout(start, upstream, api):
    upstream.reply = lambda seen: Reply(wait=60) if seen.target == "/hang" else Reply(bytes(2**21))
    allow = [{"host": api, "paths": ["/hang"], "limits": {"request_timeout": "500ms"}}, api]
    with client(start(policy_for(allow=allow)), api, http2=True) as session:
        hung = session.send("GET", "/hang")
        eventually(lambda: session.request().complete and hung.over)
    assert hung.code == "EGRESS_TIMEOUT"


def test_a_slow_reader_is_not_idle(start, upstream, api):
    upstream.reply = Reply(bytes(100_000))
    with client(
        start(policy_for(upstream.port, limits={"idle_timeout": "500ms"})), api, http2=True
    ) as session:
        session.engine.update_settings({4: 16384})
        answer = session.read(session.send(), until=lambda answer: answer.body)
        time.sleep(1.2)
        assert (len(session.read(answer).body), answer.complete) == (100_000, True)


def test_a_grpc_type_does_not_give_get_a_body(broker, upstream, api):
    with client(broker, api, http2=True) as session:
        answer = session.send("GET", "/", GRPC, end=False)
        time.sleep(0.2)
        session.engine.send_data(session.stream, message(b"a"), end_stream=True)
        session.flush()
        assert (session.read(answer).code, upstream.seen) == ("REQUEST_INVALID", [])


def test_a_grpc_denial_follows_whole_messages(broker, upstream, api):
    first = message(b"harmless")
    upstream.reply = Reply([first[:7], 0.2, first[7:] + message(KEY.encode()), 9], GRPC)
    answer = fetch(broker, api, "POST", "/", GRPC, [message(b"")], http2=True)
    assert (answer.body in (b"", first), dict(answer.trailers or answer.fields)[b"grpc-status"]) == (
        True,
        b"7",
    )


def test_unfinished_messages_share_a_bound(broker, api):
    with client(broker, api, http2=True) as session:
        for _ in range(12):
            session.send("POST", "/", GRPC, [message(bytes(15 * 2**20))[:-1]], end=False)
    # The calls that did fit are recorded after it, as cancelled.
    assert eventually(broker.records)[0]["code"] == "TOOL_VENDOR_EGRESS_UNAVAILABLE"
    assert fetch(broker, api, "POST", "/", GRPC, [message(bytes(15 * 2**20))], http2=True).body == b"ok"
