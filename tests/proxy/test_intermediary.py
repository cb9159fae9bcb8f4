"""What RFC 9110 and RFC 9112 ask of a proxy."""

import pytest

from tests.support.brokers import policy_for
from tests.support.client import Http1, client, connect, fetch
from tests.support.tokens import KEY
from tests.support.upstream import Reply

EMPTY = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"


@pytest.fixture
def upstream(serve_upstream):
    return serve_upstream(tls=False)


def send(broker, text):
    with Http1(connect(broker)) as session:
        session.sock.sendall(text.encode())
        return session.read()


def test_max_forwards_counts_the_broker_once_and_only_outside_a_tunnel(start, upstream, api, tmp_path):
    # The chain checks a request again after an addon has changed it.
    (tmp_path / "addon.py").write_text("def request(flow): flow.request.headers['A'] = 'b'\n")
    broker = start(policy_for(upstream.port), "--addon", tmp_path / "addon.py")
    for method, sent, options, status, received in [
        ("OPTIONS", "5", {"plain": True}, 200, ["4"]),
        ("TRACE", "1", {"plain": True}, 200, ["0"]),
        ("OPTIONS", "0", {"plain": True}, 200, []),
        ("TRACE", "0", {"plain": True}, 501, []),
        ("OPTIONS", "many", {"plain": True}, 200, ["many"]),
        ("GET", "0", {"plain": True}, 200, ["0"]),
        ("OPTIONS", "0", {"tls": False}, 200, ["0"]),
    ]:
        upstream.reset()
        answer = fetch(broker, api, method, "/", {"Max-Forwards": sent}, **options)
        assert (answer.status, [seen.headers["max-forwards"] for seen in upstream.seen]) == (status, received)
    denied = fetch(broker, f"denied.test:{upstream.port}", "OPTIONS", "/", {"Max-Forwards": "0"}, plain=True)
    assert denied.code == "EGRESS_DENIED"


def test_options_for_a_whole_server(broker, upstream, api):
    for method, rest in [("OPTIONS", ""), ("OPTIONS", "/"), ("OPTIONS", "?a"), ("GET", "")]:
        fetch(broker, api, method, rest, plain=True)
    assert [seen.target for seen in upstream.seen] == ["*", "/", "/?a", "/"]


def test_trace_does_not_reflect_a_secret(broker, upstream, api):
    upstream.reply = lambda seen: Reply(repr(seen.fields).encode(), {"Content-Type": "message/http"})
    answer = fetch(broker, api, "TRACE", "/", {"Authorization": "Bearer scrydon_secret_key"}, plain=True)
    assert answer.code == "RESPONSE_SECRET_BLOCKED"


def test_connection_options_apply_to_trailers(broker, upstream, api):
    options, trailers = {"Connection": "X-Hop"}, {"X-Hop": "1", "X-Sum": "2"}
    upstream.reply = Reply([b"a"], options, trailers=trailers)
    answer = fetch(broker, api, "POST", "/", options, [b"b"], trailers, plain=True)
    assert upstream.seen[0].trailers == answer.trailers == [(b"x-sum", b"2")]


def test_an_upgrade_in_http_1_0_is_ignored(broker, upstream, api):
    offer = "Connection: Upgrade\r\nUpgrade: websocket\r\n"
    assert send(broker, f"GET http://{api}/ HTTP/1.0\r\n{offer}\r\n").body == b"ok"
    assert list(upstream.seen[0].headers) == ["host"]


def test_http_1_0_has_no_chunks(broker, upstream, api):
    chunks = "Connection: keep-alive\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n"
    answer = send(broker, f"POST http://{api}/ HTTP/1.0\r\n{chunks}")
    assert (answer.code, upstream.seen) == ("EGRESS_PROTOCOL_INVALID", [])
    upstream.reply = Reply([f"HTTP/1.0 200 OK\r\n{chunks}".encode(), 9], raw=True)
    assert [fetch(broker, api, plain=True).body for _ in range(2)] == [b"a", b"a"]
    assert upstream.connections == 2


def test_chunk_framing_is_never_taken_for_content(broker, upstream, api):
    """It would keep the halves of a secret apart for the scanner, and the sandbox could join them."""
    halves = [half.encode() for half in (KEY[:16], KEY[16:])]
    chunks = b"".join(b"%x\r\n%b\r\n" % (len(half), half) for half in halves)
    for padding, code in [
        (b" ", "RESPONSE_SECRET_BLOCKED"),
        (b"\t", "EGRESS_FAILED"),
        (b"\t ", "EGRESS_FAILED"),
    ]:
        head = b"HTTP/1.1 200 OK\r\nConnection: close\r\nTransfer-Encoding: chunked%b\r\n\r\n" % padding
        upstream.reply = Reply([head + chunks + b"0\r\n\r\n", 9], raw=True)
        with client(broker, api, plain=True) as session:
            answer = session.read(session.send(), until=lambda answer: answer.body)
        assert (halves[0] in answer.body, answer.code) == (False, code)


def test_the_final_response_follows_an_interim_one_that_says_close(broker, upstream, api):
    for interim in (
        b"HTTP/1.1 103 Early Hints\r\nConnection: close\r\n\r\n",
        b"HTTP/1.0 100 Continue\r\n\r\n",
    ):
        upstream.reply = Reply([interim + EMPTY, 9], raw=True)
        assert fetch(broker, api, plain=True).status == 200
    assert upstream.connections == 2


def test_a_response_that_cannot_have_a_body_does_not_announce_one(broker, upstream, api):
    length = b"Content-Length: 2\r\n\r\n"
    upstream.reply = Reply([b"HTTP/1.1 103 A\r\n" + length + b"HTTP/1.1 204 B\r\n" + length, 9], raw=True)
    answer = fetch(broker, api, plain=True)
    assert (answer.interim, answer.status, answer.fields) == ([(103, [])], 204, [])
    # The announced bytes may yet come, and would pass for the start of the next response.
    upstream.reply = Reply(b"", {"Content-Length": "0"}, 204)
    assert fetch(broker, api, plain=True).headers == {"content-length": "0"}
    assert [seen.connection for seen in upstream.seen] == [1, 2]
