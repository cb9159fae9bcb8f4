"""HTTP/1 framing on both sides, including the places where stock mitmproxy goes wrong."""

import socket
import ssl
import threading
import time

import pytest

from tests.support.brokers import HOSTS, eventually, policy_for
from tests.support.client import Http1, client, connect, fetch, tunnel
from tests.support.tokens import KEY, TOKEN
from tests.support.upstream import CUT, Reply

POST = "POST / HTTP/1.1\r\nHost: {api}\r\n"
CHUNKED = POST + "Transfer-Encoding: chunked\r\n\r\n"
INVALID, TOO_LARGE = "EGRESS_PROTOCOL_INVALID", "REQUEST_TOO_LARGE"

BAD_ON_BOTH_HOSTS = {
    "ssh": ("SSH-2.0-OpenSSH_9.2\r\n\r\n", INVALID),
    "binary": ("\x00\x01\x02\x03\r\n\r\n", INVALID),
    "duplicate Host": (POST + "Host: denied.test\r\n\r\n", INVALID),
    "no Host": ("GET / HTTP/1.1\r\n\r\n", INVALID),
    "bare CR": (POST + "A: b\rC: d\r\n\r\n", INVALID),
    "NUL": (POST + "A: b\0c\r\n\r\n", INVALID),
    "folded value": (POST + "A: b\r\n c\r\n\r\n", INVALID),
    "space before the colon": (POST + "A : b\r\n\r\n", INVALID),
    "two lengths": (POST + "Content-Length: 1\r\nContent-Length: 2\r\n\r\nab", INVALID),
    "length and chunks": (POST + "Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n", INVALID),
    "another transfer coding": (POST + "Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n", INVALID),
    "bad chunk size": (CHUNKED + "zz\r\nab\r\n0\r\n\r\n", INVALID),
    "HTTP/0.9": ("GET /\r\n\r\n", INVALID),
    "RTSP": ("OPTIONS / RTSP/1.0\r\nHost: {api}\r\n\r\n", INVALID),
    "CONNECT in a tunnel": ("CONNECT {api} HTTP/1.1\r\nHost: {api}\r\n\r\n", INVALID),
    "URL names another host": (
        "GET https://denied.test/ HTTP/1.1\r\nHost: {api}\r\n\r\n",
        "DESTINATION_DENIED",
    ),
    "endless head": (POST + "A: " + "b" * 66_000, TOO_LARGE),
}
BAD = BAD_ON_BOTH_HOSTS | {
    "bare LF": ("GET / HTTP/1.1\nHost: {api}\n\n", INVALID),
    "HTTP/2.0 as text": ("GET / HTTP/2.0\r\nHost: {api}\r\n\r\n", INVALID),
    "http URL over TLS": ("GET http://{api}/ HTTP/1.1\r\nHost: {api}\r\n\r\n", "DESTINATION_DENIED"),
    "endless chunk extension": (CHUNKED + "1;" + "a" * 900_000, TOO_LARGE),
    "endless trailer": (CHUNKED + "0\r\nA: " + "b" * 900_000, TOO_LARGE),
    "forbidden trailer": (CHUNKED + "0\r\nX-Forwarded-For: b\r\n\r\n", "HEADER_DENIED"),
    "token in a trailer": (CHUNKED + f"0\r\nA: {TOKEN}\r\n\r\n", "DLP_BLOCKED"),
    "placeholder in a trailer": (
        CHUNKED + "0\r\nA: scrydon_secret_key\r\n\r\n",
        "CREDENTIAL_PLACEMENT_DENIED",
    ),
    "token after an h2c offer": (
        POST + f"Connection: Upgrade\r\nUpgrade: h2c\r\nContent-Length: {len(TOKEN)}\r\n\r\n{TOKEN}",
        "DLP_BLOCKED",
    ),
}


@pytest.mark.parametrize(("host", "cases"), [("serve", BAD), ("mitmdump", BAD_ON_BOTH_HOSTS)])
def test_bad_input_gets_its_code_and_the_next_request_works(start, upstream, api, host, cases):
    broker = start(policy_for(upstream.port), host=host)
    for name, (text, code) in cases.items():
        upstream.reset()
        with client(broker, api) as session:
            session.sock.sendall(text.format(api=api).encode())
            assert session.read().code == code, name
        assert broker.records()[-1]["code"] == f"TOOL_VENDOR_{code}", name
        assert upstream.seen == [], name
        assert fetch(broker, api).body == b"ok", name


@pytest.mark.parametrize(
    "text",
    [
        "CONNECT api.test HTTP/1.1\r\n\r\n",
        "CONNECT 1.2.3.4.5:443 HTTP/1.1\r\n\r\n",
        "GET / HTTP/1.1\r\nHost: api.test\r\n\r\n",
        "GET ftp://api.test/ HTTP/1.1\r\nHost: api.test\r\n\r\n",
        "GET http://api.test@denied.test/ HTTP/1.1\r\nHost: api.test\r\n\r\n",
    ],
)
def test_unclear_destination(broker, text):
    with Http1(connect(broker)) as session:
        session.sock.sendall(text.encode())
        assert session.read().code == "DESTINATION_DENIED"


@pytest.mark.parametrize("host", HOSTS)
def test_port_53_is_not_special(start, host):
    broker = start(policy_for(), host=host)
    with Http1(tunnel(broker, "127.0.0.1:53", tls=False)) as session:
        session.sock.sendall(b"\0\x1d\x12\x34\1\0\0\1\0\0\0\0\0\0\3api\4test\0\0\1\0\1\r\n\r\n")
        assert session.read().code == INVALID


def test_client_hello_in_the_same_packet_as_connect(broker, api):
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    tls = ssl.create_default_context(cafile=broker.ca).wrap_bio(incoming, outgoing, False, "api.test")
    with pytest.raises(ssl.SSLWantReadError):
        tls.do_handshake()
    with connect(broker) as sock:
        sock.sendall(f"CONNECT {api} HTTP/1.1\r\n\r\n".encode() + outgoing.read())
        assert sock.recv(39, socket.MSG_WAITALL).startswith(b"HTTP/1.1 200")
        incoming.write(sock.recv(65536))
        tls.do_handshake()
    assert tls.getpeercert()["subjectAltName"] == (("DNS", "api.test"),)


def test_pipelined_requests_are_answered_in_order(broker, upstream, api):
    upstream.reply = lambda seen: Reply(seen.target.encode())
    paths = [f"/{TOKEN}" if number % 3 == 0 else f"/{number}" for number in range(300)]
    with client(broker, api) as session:
        session.sock.sendall(
            "".join(f"GET {path} HTTP/1.1\r\nHost: {api}\r\n\r\n" for path in paths).encode()
        )
        answers = [session.read() for _ in paths]
    assert [answer.code or answer.body.decode() for answer in answers] == [
        "DLP_BLOCKED" if TOKEN in path else path for path in paths
    ]
    assert upstream.connections == 1


def test_a_pipeline_is_not_read_ahead(broker, upstream, api):
    upstream.reply = Reply(wait=60)
    before = broker.memory()
    with client(broker, api) as session:
        session.sock.settimeout(1)
        requests = f"GET / HTTP/1.1\r\nHost: {api}\r\n\r\n".encode() * 25_000
        with pytest.raises(TimeoutError):
            for _ in range(200):
                session.sock.sendall(requests)
    assert broker.memory() - before < 32


def test_h2c_offer_is_dropped_and_its_body_kept(broker, upstream, api):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AA"}
    with client(broker, api) as session:
        for body in (b"hello", [b"hel", b"lo"], None):
            assert session.request("POST", "/", offer, body).status == 200
    assert [(bytes(seen.body), list(seen.headers)) for seen in upstream.seen] == [
        (body, ["host", "content-length"]) for body in (b"hello", b"hello", b"")
    ]


def test_trailers_and_interim_responses_pass(broker, upstream, api):
    upstream.reply = Reply([b"a"], trailers={"X-Sum": "2"}, interim=[(100, {}), (103, {"Link": "</a>"})])
    answer = fetch(broker, api, "POST", body=[b"b"], trailers={"X-Sum": "1", "Host": "denied.test"})
    assert upstream.seen[0].trailers == [(b"x-sum", b"1")]
    assert answer.interim == [(103, [(b"link", b"</a>")])]
    assert (answer.status, answer.body, answer.trailers) == (200, b"a", [(b"x-sum", b"2")])


def test_a_trailer_does_not_spoil_the_next_response(broker, upstream, api):
    upstream.reply = Reply([b"a"], trailers={"Connection": "close"})
    assert [fetch(broker, api).body for _ in range(3)] == [b"a"] * 3


def test_expect_gets_one_interim_response(broker, upstream, api):
    with client(broker, api) as session:
        answer = session.send("PUT", "/", {"Expect": "100-continue", "Content-Length": "5"})
        session.read(answer, until=lambda answer: answer.interim)
        session.sock.sendall(b"hello")
        session.read(answer)
    assert (answer.interim, answer.status, upstream.seen[0].body) == ([(100, [])], 200, b"hello")
    assert "expect" not in upstream.seen[0].headers


def test_early_denial_neither_invites_nor_awaits_the_body(broker, upstream):
    headers = {"Expect": "100-continue", "Content-Length": "50000000"}
    answer = fetch(broker, f"denied.test:{upstream.port}", "PUT", "/", headers)
    assert (answer.code, answer.interim) == ("EGRESS_DENIED", [])


def test_the_connection_survives_a_denied_body(broker, upstream, api):
    with client(broker, api) as session:
        smuggled = f"GET /smuggled HTTP/1.1\r\nHost: {api}\r\n\r\n".encode()
        answer = session.send("POST", "/", {"Via": "x", "Content-Length": str(len(smuggled))})
        assert session.read(answer).code == "HEADER_DENIED"
        session.sock.sendall(smuggled)
        assert session.request("GET", "/next").status == 200
    assert [seen.target for seen in upstream.seen] == ["/next"]


def test_head_and_304_keep_both_connections_usable(broker, upstream, api):
    with client(broker, api) as session:
        for method, reply in [
            ("HEAD", Reply(b"12345")),
            ("HEAD", Reply([b"chunked"])),
            ("GET", Reply(b"", {"Content-Length": "5"}, 304)),
        ]:
            upstream.reply = reply
            assert session.request(method).body == b""
        upstream.reply = Reply()
        assert session.request().body == b"ok"
    assert upstream.connections == 1


def test_bytes_after_a_response_answer_nobody(broker, upstream, api):
    response = b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\n"
    upstream.reply = Reply([response + b"first" + response + b"extra", 60], raw=True)
    assert fetch(broker, api).body == b"first"
    upstream.reply = Reply()
    assert fetch(broker, api).body == b"ok"


def test_close_delimited_body_needs_close_notify(broker, upstream, api):
    upstream.reply = Reply([b"HTTP/1.0 200 OK\r\n\r\nwhole"], raw=True)
    assert fetch(broker, api).body == b"whole"
    upstream.reply = Reply([b"HTTP/1.0 200 OK\r\n\r\ncut", 0.01, CUT], raw=True)
    answer = fetch(broker, api)
    assert answer.code == "EGRESS_FAILED" or not answer.complete


@pytest.mark.parametrize(
    "head",
    [
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab",
        b"HTTP/1.1 200 OK\r\nA: " + b"b" * 70_000 + b"\r\nContent-Length: 0\r\n\r\n",
        b"HTTP/1.1 103 Early Hints\r\n\r\n" * 50,
        b"HTTP/1.1 200 O\0K\r\nContent-Length: 0\r\n\r\n",
    ],
    ids=range(5),
)
def test_bad_response_heads(broker, upstream, api, head):
    upstream.reply = Reply([head], raw=True)
    assert fetch(broker, api).code == "EGRESS_FAILED"


def test_an_http_1_0_client_never_gets_half_a_body(start, serve_upstream):
    upstream = serve_upstream(tls=False)
    broker, filler = start(policy_for(upstream.port)), b"a\n" * 1_000_000
    for tail, code in ((KEY.encode(), "RESPONSE_SECRET_BLOCKED"), (b"", None)):
        upstream.reply = Reply([filler, 0.2, tail])
        with Http1(connect(broker)) as session:
            session.sock.sendall(f"GET http://api.test:{upstream.port}/ HTTP/1.0\r\n\r\n".encode())
            answer = session.read()
        assert answer.code == code
    assert (answer.body, answer.headers["content-length"]) == (filler, "2000000")


def test_an_early_answer_to_an_upload_is_passed_on(start):
    def refuse_uploads():
        for _ in range(5):
            with listener.accept()[0] as sock:
                sock.recv(4096)
                sock.sendall(b"HTTP/1.1 413 Too Large\r\nContent-Length: 2\r\n\r\nno")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        threading.Thread(target=refuse_uploads, daemon=True).start()
        broker = start(policy_for(port))
        answers = [
            fetch(broker, f"api.test:{port}", "POST", body=bytes(8_000_000), plain=True) for _ in range(5)
        ]
    assert [(answer.status, answer.body) for answer in answers] == [(413, b"no")] * 5


def test_a_malformed_server_name_is_not_logged(broker, api):
    incoming, outgoing, name = ssl.MemoryBIO(), ssl.MemoryBIO(), "q" * (len(KEY) + 1)
    with pytest.raises(ssl.SSLWantReadError):
        ssl.create_default_context().wrap_bio(incoming, outgoing, False, name).do_handshake()
    with tunnel(broker, api, tls=False) as sock:
        sock.sendall(outgoing.read().replace(name.encode(), KEY.encode() + b"\xff"))
        assert broker.record()["code"] == f"TOOL_VENDOR_{INVALID}"
    assert KEY not in broker.log


def test_slow_head_and_idle_connections_are_closed(start, upstream, api):
    broker = start(policy_for(upstream.port, limits={"idle_timeout": "300ms"}))
    with client(broker, api) as session, connect(broker) as silent, tunnel(broker, api, tls=False) as unused:
        session.sock.sendall(b"GET / HTTP/1.1\r\n")
        for _ in range(300):
            session.sock.sendall(b"A: b\r\n")
            time.sleep(0.02)
            if broker.records():
                break
        assert session.read().code == "EGRESS_TIMEOUT"
        assert silent.recv(1) == unused.recv(1) == b""
    eventually(lambda: broker.metric("connections") == 0)
