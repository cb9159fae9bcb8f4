"""Listeners, who may connect, the CA, capacity and shutdown."""

import base64
import contextlib
import platform
import signal
import socket
import ssl
import stat
import subprocess
import threading

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import Encoding

from broker.proxy import authority as authority_module
from broker.proxy.authority import Authority, key_pem
from broker.proxy.certificates import new_ca, new_key, new_leaf
from tests.support.brokers import HOSTS, eventually, policy_for
from tests.support.client import Http1, client, connect, fetch, tunnel
from tests.support.processes import clean_environment
from tests.support.upstream import Reply

TOKEN = {"EGRESS_BROKER_TOKEN": "open: sesame"}


def refuses_to_start(broker, *words):
    assert broker.process.wait(30) == 2
    assert all(word in broker.log for word in words), broker.log


def test_unix_listener(start, upstream, api, tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "s"
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(path))
    broker = start(policy_for(upstream.port), "--listen", f"unix:{path}")
    refuses_to_start(start(policy_for(), "--listen", f"unix:{path}", wait=False), "cannot listen")
    assert fetch(broker, api).body == b"ok"
    assert not path.stat().st_mode & stat.S_IRWXO
    broker.process.terminate()
    assert (broker.process.wait(30), path.exists()) == (0, False)


def test_an_open_listener_needs_a_token_or_a_client_list(start):
    refuses_to_start(start(policy_for(), "--listen", "0.0.0.0:0", wait=False), "EGRESS_BROKER_TOKEN")


def test_proxy_token(start, serve_upstream, upstream, api):
    plain = serve_upstream(tls=False)
    broker = start(policy_for(upstream.port, plain.port), environment=TOKEN)
    basic = "Basic " + base64.b64encode(b"anyone:open: sesame").decode()
    for offer in ({}, {"Proxy-Authorization": "Bearer wrong"}, {"Proxy-Authorization": "Basic !"}):
        with Http1(connect(broker), api) as session:
            for answer in (
                session.request("CONNECT", api, offer),
                fetch(broker, api, headers=offer, plain=True),
            ):
                assert (answer.status, answer.code) == (407, "UNAUTHORIZED")
                assert answer.headers["proxy-authenticate"].startswith("Basic")
    for value in (basic, "Bearer open: sesame"):
        assert fetch(broker, api, extra=f"Proxy-Authorization: {value}\r\n").status == 200
        assert (
            fetch(broker, f"api.test:{plain.port}", headers={"Proxy-Authorization": value}, plain=True).status
            == 200
        )
    assert [list(seen.headers) for seen in upstream.seen + plain.seen] == [["host"]] * 4
    assert "sesame" not in broker.audit_file.read_text()


def test_git_sends_its_token_after_a_challenge(start, upstream, api, program):
    broker = start(policy_for(upstream.port), environment={"EGRESS_BROKER_TOKEN": "sesame"})
    upstream.reply = Reply(b"0" * 39 + b"1\trefs/heads/main\n")
    proxy = broker.url.replace("//", "//sandbox:sesame@")
    environment = clean_environment(https_proxy=proxy, GIT_SSL_CAINFO=str(broker.ca))
    listed = subprocess.run(
        [program("git"), "ls-remote", f"https://{api}/r"], env=environment, capture_output=True
    )
    assert b"refs/heads/main" in listed.stdout, listed.stderr


def test_allow_client(start, upstream, api):
    broker = start(policy_for(upstream.port), "--allow-client", "127.0.0.2/32")
    for source, status in (("127.0.0.1", 407), ("127.0.0.2", 200)):
        with Http1(
            socket.create_connection(broker.address, 30, (source, 0)), api, f"https://{api}"
        ) as session:
            assert session.request().status == status


@pytest.mark.parametrize("host", HOSTS)
def test_the_brokers_own_ports_are_out_of_reach(start, host):
    broker = start(policy_for(), host=host)
    ports = (broker.admin_port, broker.address[1])
    names = [f"{name}:{port}" for name in ("api.test", "localhost", "127.1", "0.0.0.0") for port in ports]
    broker.write_policy(policy_for(allow=[f"http://{name}" for name in names]))
    eventually(lambda: broker.metric('policy_reloads_total{result="ok"}'))
    for name in names:
        assert fetch(broker, name, path="/metrics", plain=True).code == "DESTINATION_DENIED"
        assert "broker's own" in broker.records()[-1]["planeReason"]


def test_tls_sessions_do_not_pile_up(broker, api):
    context = ssl.create_default_context(cafile=broker.ca)
    context.maximum_version = ssl.TLSVersion.TLSv1_2

    def shake_hands(session=None):
        sock = tunnel(broker, api, tls=False)
        with context.wrap_socket(sock, server_hostname="api.test", session=session) as tls:
            assert Http1(tls, api).request().status == 200
            return tls.session, tls.session_reused

    first, _ = shake_hands()
    for _ in range(authority_module.MAX_SESSIONS):
        shake_hands()
    assert not shake_hands(first)[1]


def test_the_ca_is_made_once_and_only_its_public_part_is_shared(start, upstream, api, tmp_path):
    first = start(policy_for(upstream.port), "--export-dir", "public", directory=tmp_path)
    pem = first.ca.read_bytes()
    first.stop()
    broker = start(policy_for(upstream.port), directory=tmp_path)
    assert broker.ca.read_bytes() == pem == (tmp_path / "public/ca.pem").read_bytes()
    assert b"PRIVATE" not in pem
    assert sorted(file.name for file in (tmp_path / "public").iterdir()) == ["ca.p12", "ca.pem"]
    assert stat.S_IMODE((tmp_path / "state/ca-key.pem").stat().st_mode) == 0o600
    with tunnel(broker, api) as sock:
        leaf = x509.load_der_x509_certificate(sock.getpeercert(True))
    ca = x509.load_pem_x509_certificate(pem)
    assert isinstance(ca.public_key(), ec.EllipticCurvePublicKey)
    assert leaf.public_key() != ca.public_key()

    (tmp_path / "state/ca-key.pem").chmod(0o644)
    refuses_to_start(start(policy_for(), directory=tmp_path, wait=False), "chmod 600")
    refuses_to_start(start(policy_for(), "--export-dir", ".", wait=False), "--export-dir")


def test_strict_verification_of_names_and_addresses(start):
    broker = start(policy_for())
    context = ssl.create_default_context(cafile=broker.ca)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    for name in ("api.test", "127.0.0.1", "a" * 60 + "." + "b" * 60 + ".test"):
        with context.wrap_socket(tunnel(broker, f"{name}:443", tls=False), server_hostname=name) as sock:
            assert sock.getpeercert()["subjectAltName"][0][1] == name


def test_leaves_are_renewed(monkeypatch):
    authority = Authority.fresh()
    today = authority.context("api.test")
    tomorrow = authority_module.time.time() + 86400
    monkeypatch.setattr(authority_module.time, "time", lambda: tomorrow)
    assert authority.context("api.test") is not today


def test_the_operators_own_ca(start, upstream, api, tmp_path):
    key, other = rsa.generate_private_key(65537, 2048), new_key()
    ca = new_ca(key)
    files = {
        "ca.pem": ca.public_bytes(Encoding.PEM),
        "key.pem": key_pem(key),
        "other.pem": key_pem(other),
        "leaf.pem": new_leaf("a.test", other, ca, key).public_bytes(Encoding.PEM),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)

    def with_ca(certificate, key, **options):
        return start(
            policy_for(upstream.port),
            "--ca-cert",
            tmp_path / certificate,
            "--ca-key",
            tmp_path / key,
            **options,
        )

    broker = with_ca("ca.pem", "key.pem")
    assert (broker.ca.read_bytes(), fetch(broker, api).body) == (files["ca.pem"], b"ok")
    refuses_to_start(with_ca("ca.pem", "other.pem", wait=False), "is not for the key")
    refuses_to_start(with_ca("leaf.pem", "other.pem", wait=False), "not a CA")


def test_a_client_that_distrusts_the_ca_is_recorded(start, api):
    broker = start(policy_for())
    with pytest.raises(ssl.SSLCertVerificationError):
        ssl.create_default_context().wrap_socket(tunnel(broker, api, tls=False), server_hostname="api.test")
    assert "trust the CA" in broker.record()["planeReason"]


def test_limits_on_connections_and_requests_in_flight(start, upstream, api):
    broker = start(policy_for(upstream.port, limits={"connections": 3}))
    with contextlib.ExitStack() as stack:
        sessions = [stack.enter_context(client(broker, api, http2=True)) for _ in range(3)]
        with Http1(connect(broker), api) as session:
            assert session.request("CONNECT", api).code == "EGRESS_UNAVAILABLE"
        answers = [sessions[0].send("POST", end=False) for _ in range(4)]
        assert sessions[0].read(answers[3]).code == "EGRESS_UNAVAILABLE"
    eventually(lambda: broker.metric("connections") == 0)
    assert fetch(broker, api).body == b"ok"


@pytest.mark.parametrize("http2", [False, True])
def test_shutdown_lets_requests_finish_then_cancels(start, upstream, api, http2):
    broker, gate = start(policy_for(upstream.port), "--grace", "60"), threading.Event()
    upstream.reply = lambda seen: Reply(bytes(5_000_000), wait=gate if seen.target == "/quick" else 60)
    with (
        client(broker, api, http2=http2) as quick,
        client(broker, api, http2=http2) as slow,
        connect(broker) as idle,
    ):
        answers = quick.send("GET", "/quick"), slow.send("POST", "/slow")
        eventually(lambda: len(upstream.seen) == 2)
        broker.process.terminate()
        assert idle.recv(1) == b""
        assert broker.admin("/readyz")[0] == 503
        with pytest.raises(ConnectionRefusedError):
            connect(broker)
        gate.set()
        assert len(quick.read(answers[0]).body) == 5_000_000
        broker.process.send_signal(signal.SIGINT)  # a second signal ends the grace
        assert slow.read(answers[1]).code == "EGRESS_CANCELLED"
    assert broker.process.wait(30) == 0
    assert [record["decision"] for record in broker.records()] == ["allow", "deny"]


def test_deadline(start, upstream, api):
    broker = start(policy_for(upstream.port, limits={"deadline": "3s"}))
    upstream.reply = Reply(wait=60)
    in_flight, later = fetch(broker, api), fetch(broker, api)
    assert (in_flight.code, in_flight.status, later.code) == ("TIMEOUT", 504, "TIMEOUT")
    assert (later.json()["metadata"], len(upstream.seen)) == ({"retryable": False}, 1)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other C libraries need no asking")
def test_memory_is_given_back_once_idle(start, upstream, api, write):
    """What is kept pins the top of the heap, so freeing the rest is not enough."""
    text = "kept = []\n\ndef request(flow):\n    kept.extend([b'x' * n for n in [60_000] * 2000][-100:])\n"
    broker = start(policy_for(upstream.port), "--addon", write("hoards.py", text))
    before = broker.memory("VmRSS")
    assert fetch(broker, api).status == 200
    assert broker.memory() > before + 100
    eventually(lambda: broker.memory("VmRSS") < before + 50)
