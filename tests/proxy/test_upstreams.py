"""Reaching upstreams: trust, the pool, failures, time limits and the parent proxy."""

import base64
import contextlib
import select
import socket
import socketserver
import threading

import pytest

from broker.proxy.authority import Authority
from tests.support.brokers import HOSTS, eventually, policy_for
from tests.support.client import client, fetch
from tests.support.tokens import KEY
from tests.support.upstream import CUT, Reply

BEARER = {"Authorization": "Bearer scrydon_secret_key"}
hosts = pytest.mark.parametrize("host", HOSTS)


def outcome(answer):
    return answer.code, answer.json()["metadata"]["retryable"], answer.headers["x-egress-sent"]


@hosts
def test_certificates_are_checked_against_the_allowed_name(start, serve_upstream, host):
    stranger, misnamed = serve_upstream(ca=Authority.fresh()), serve_upstream(name="other.test")
    broker = start(policy_for(stranger.port, misnamed.port), host=host)
    for upstream in (stranger, misnamed):
        answer = fetch(broker, f"api.test:{upstream.port}", headers=BEARER)
        assert outcome(answer) == ("EGRESS_FAILED", False, "false")
        assert (upstream.seen, upstream.server_names) == ([], ["api.test"])
        assert "certificate" in broker.records()[-1]["planeReason"]


def test_the_systems_roots_are_trusted_and_session_keys_not_logged(start, upstream, api, tmp_path):
    policy = policy_for(upstream.port)
    del policy["network"]["ca_file"]
    environment = {"SSL_CERT_FILE": "upstream-ca.pem", "SSLKEYLOGFILE": str(tmp_path / "keys")}
    assert fetch(start(policy, environment=environment), api).body == b"ok"
    assert not (tmp_path / "keys").exists()


@hosts
def test_connections_are_shared_and_pinned(start, upstream, api, host):
    broker = start(policy_for(upstream.port), host=host)
    with client(broker, api) as session:
        assert [session.request().status for _ in range(12)] == [200] * 12
    assert [fetch(broker, api, http2=True).status for _ in range(6)] == [200] * 6
    assert upstream.connections == 2  # one for each offer of protocols


def test_a_refused_connection_fails_only_its_request(start, upstream, api):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        policy = policy_for(upstream.port, port)
        policy["network"] |= {
            "hosts": {"api.test": ["127.0.0.2", "127.0.0.1"]},
            "allow_private": ["127.0.0.0/8"],
        }
        broker = start(policy)
        assert outcome(fetch(broker, f"api.test:{port}", "POST", body=b"x")) == (
            "EGRESS_FAILED",
            True,
            "false",
        )
    assert fetch(broker, api).body == b"ok"  # by its second address


def test_reconnects_after_the_upstream_closes_an_idle_connection(start, upstream, api):
    with client(start(policy_for(upstream.port)), api) as session:
        for _ in range(20):
            assert session.request("POST", body=b"x").status == 200
            upstream.hang_up()
    assert len(upstream.seen) == 20


@pytest.mark.parametrize(("method", "attempts", "code"), [("GET", 2, None), ("POST", 1, "EGRESS_FAILED")])
def test_only_a_harmless_request_is_sent_again(start, upstream, api, method, attempts, code):
    broker = start(policy_for(upstream.port))
    fetch(broker, api)
    upstream.reply = lambda seen: Reply(wait=CUT if seen.connection == 1 else 0)
    answer = fetch(broker, api, method)
    assert (answer.code, len(upstream.seen) - 1) == (code, attempts)
    assert code is None or outcome(answer) == (code, False, "true")


@hosts
def test_timeouts(start, upstream, api, host):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        port = mute.getsockname()[1]
        policy = policy_for(port, limits={"connect_timeout": "200ms"})
        policy["allow"].append({"host": api, "limits": {"request_timeout": "500ms", "connect_timeout": "9s"}})
        broker = start(policy, host=host)
        assert outcome(fetch(broker, f"api.test:{port}", "POST")) == ("EGRESS_TIMEOUT", True, "false")
    upstream.reply = Reply(wait=60)
    assert outcome(fetch(broker, api)) == ("EGRESS_TIMEOUT", True, "true")
    assert outcome(fetch(broker, api, "POST")) == ("EGRESS_TIMEOUT", False, "true")
    upstream.reply = Reply([b"a\n", 0.1] * 8)
    assert fetch(broker, api).body == b"a\n" * 8  # the time is between bytes, not in all
    upstream.reply = Reply([b"a\n", 60])
    answer = fetch(broker, api)
    assert answer.code or not answer.complete
    assert broker.records()[-1]["code"] == "TOOL_VENDOR_EGRESS_TIMEOUT"


def test_a_stalled_upload_times_out(start, upstream, api):
    broker = start(policy_for(upstream.port, limits={"request_timeout": "200ms"}))
    assert fetch(broker, api, "POST", headers={"Content-Length": "5"}).code == "EGRESS_TIMEOUT"


def test_idle_upstream_connections_are_closed(start, upstream, api):
    fetch(start(policy_for(upstream.port, limits={"idle_timeout": "500ms"})), api)
    eventually(lambda: not upstream._writers)


@hosts
def test_a_client_that_leaves_cancels_its_request(start, upstream, api, host):
    broker = start(policy_for(upstream.port), host=host)
    upstream.reply = Reply(wait=60)
    with client(broker, api) as session:
        session.send()
        eventually(lambda: upstream.seen)
    assert broker.record()["code"] == "TOOL_VENDOR_EGRESS_CANCELLED"


class Parent(socketserver.BaseRequestHandler):
    def handle(self):
        head = self.request.recv(65536).decode()
        self.server.heads.append(head)
        if base64.b64encode(b"corp:" + KEY.encode()).decode() not in head:
            self.request.sendall(
                b"HTTP/1.1 407 Who\r\nContent-Length: %d\r\n\r\n%b" % (len(head), head.encode())
            )
            return
        port = int(head.split()[1].rpartition(":")[2])
        with socket.create_connection(("127.0.0.1", port)) as origin, contextlib.suppress(OSError):
            self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            while data := (ready := select.select([origin, self.request], [], [])[0][0]).recv(65536):
                (origin if ready is self.request else self.request).sendall(data)


@pytest.fixture
def parent():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Parent) as server:
        server.heads, server.daemon_threads = [], True
        server.authority = f"127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@hosts
def test_parent_proxy_credentials_reach_nobody_else(start, serve_upstream, upstream, api, parent, host):
    plain = serve_upstream(tls=False)
    network = {"parent_proxy": f"http://corp:{KEY}@{parent.authority}"}
    credentials = {"key": {"from": {"env": "AWKWARD"}, "hosts": ["api.test"]}}
    broker = start(policy_for(upstream.port, plain.port, network=network, credentials=credentials), host=host)
    assert fetch(broker, api).body == fetch(broker, f"api.test:{plain.port}", plain=True).body == b"ok"
    assert [head.split()[1] for head in parent.heads] == [f"127.0.0.1:{up.port}" for up in (upstream, plain)]
    assert [list(up.seen[0].headers) for up in (upstream, plain)] == [["host"], ["host"]]

    upstream.reply = Reply(parent.heads[0].encode())
    assert fetch(broker, api).code == "RESPONSE_SECRET_BLOCKED"
    # The parent's loopback is not the broker's, and the way there is in clear.
    assert (
        fetch(broker, f"api.test:{plain.port}", headers=BEARER, plain=True).code
        == "CREDENTIAL_PLACEMENT_DENIED"
    )


def test_a_parents_refusal_is_not_passed_on(start, upstream, api, parent):
    broker = start(
        policy_for(upstream.port, network={"parent_proxy": f"http://corp:mistaken@{parent.authority}"})
    )
    answer = fetch(broker, api)
    assert outcome(answer) == ("EGRESS_FAILED", False, "false")
    assert b"Basic" not in answer.everything()
    assert "407" in broker.record()["planeReason"]


def test_a_parent_can_resolve_names(start, upstream, parent):
    settings = {"url": f"http://corp@{parent.authority}", "password": {"env": "KEY"}, "resolves": True}
    name = f"only-the-parent-knows.invalid:{upstream.port}"
    assert fetch(start(policy_for(allow=[name], network={"parent_proxy": settings})), name).body == b"ok"
    assert parent.heads[0].split()[1] == name
