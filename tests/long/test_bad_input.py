"""Floods and bombs, against processes whose memory the kernel caps. The test's timeout caps their time."""

import bz2
import contextlib
import gzip
import os
import resource
import socket
import subprocess
import sys
from collections import Counter

import brotli
import pytest

from broker.scan.members import zstd
from tests.support.brokers import eventually, policy_for
from tests.support.client import client, connect, fetch
from tests.support.encodings import zipped
from tests.support.processes import BIN
from tests.support.upstream import Reply

CAPPED = ["prlimit", f"--data={384 * 2**20}"]  # threads' stacks count too
GIB = 2**30


@pytest.fixture
def capped(start, upstream, api):
    """Afterwards it must still serve, and have given back its descriptors."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    broker = start(policy_for(upstream.port, limits={"idle_timeout": "5s"}), before=CAPPED)
    fetch(broker, api)
    before, descriptors = broker.memory(), f"/proc/{broker.process.pid}/fd"
    at_start = len(os.listdir(descriptors))
    yield broker
    upstream.reply = Reply()
    eventually(lambda: len(os.listdir(descriptors)) <= at_start, 60)
    assert fetch(broker, api).body == b"ok"
    print(f" (peak grew by {broker.memory() - before:.0f} MiB)", end="")
    assert broker.memory() - before < 200


def status_of(sock):
    with contextlib.suppress(ConnectionError):
        return sock.recv(100)[9:12].decode() or "closed"
    return "closed"


def test_slow_heads(capped, api):
    with contextlib.ExitStack() as stack:
        socks = [stack.enter_context(connect(capped)) for _ in range(1000)]
        for piece in (b"GET http://api.test/ HTTP/1.1\r\n", *[b"X-Slow: " + b"a" * 2000 + b"\r\n"] * 30):
            for sock in socks:
                sock.sendall(piece)
        assert fetch(capped, api).status == 200
        assert set(map(status_of, socks)) == {"504"}


def test_an_endless_head(capped):
    with connect(capped) as sock:
        sock.sendall(b"GET http://api.test/ HTTP/1.1\r\nX-Long: " + b"a" * 2**20)
        assert status_of(sock) == "413"


def test_a_flood_of_connections(capped):
    with contextlib.ExitStack() as stack:
        socks = [stack.enter_context(connect(capped)) for _ in range(3000)]
        for sock in reversed(socks):
            with contextlib.suppress(ConnectionError):
                sock.sendall(b"GET http://unlisted.test/ HTTP/1.1\r\nHost: unlisted.test\r\n\r\n")
        statuses = Counter(map(status_of, socks))
    assert statuses.keys() <= {"403", "503", "closed"} and 2000 < statuses["403"] <= 2048


def test_a_flood_of_streams(capped, api, upstream):
    with contextlib.ExitStack() as stack:
        sessions = [stack.enter_context(client(capped, api, http2=True)) for _ in range(40)]
        for session in sessions:
            for _ in range(100):
                session.send("POST", body=[b"never ended"], end=False)
        eventually(lambda: len(capped.records()) >= 1 + 4000 - 2048)
        assert Counter(record.get("code") for record in capped.records()[1:]) == {
            "TOOL_VENDOR_EGRESS_UNAVAILABLE": 4000 - 2048
        }
    assert len(upstream.seen) == 1


@pytest.mark.timeout(600)  # for 10,000 handshakes in a row
def test_a_flood_of_host_names(capped):
    """Each gets a certificate of its own, and then a denial."""
    for number in range(10_000):
        assert fetch(capped, f"n{number}.{'a' * 60}.unlisted.test:443").code == "EGRESS_DENIED"
        if number == 3000:
            settled = capped.memory("VmRSS")
    assert capped.memory("VmRSS") - settled < 10


def repeated(compress, size=2 * GIB):
    return compress(bytes(2**26)) * (size // 2**26)


def brotli_bomb():
    stream = brotli.Compressor(quality=2)
    return b"".join(stream.process(bytes(2**26)) for _ in range(16)) + stream.finish()


BOMBS = {"gzip": lambda: repeated(gzip.compress), "zstd": lambda: repeated(zstd.compress), "br": brotli_bomb}


@pytest.mark.parametrize("coding", BOMBS)
def test_a_bomb_either_way(capped, upstream, api, coding):
    bomb, headers = BOMBS[coding](), {"Content-Encoding": coding}
    assert fetch(capped, api, "POST", headers=headers, body=bomb).code == "REQUEST_TOO_LARGE"
    upstream.reply = Reply(bomb, headers)
    answer = fetch(capped, api)
    assert answer.code or not answer.complete
    assert capped.record(3)["code"] == "TOOL_VENDOR_RESULT_TOO_LARGE"


def nested(wrap, depth, data=b"text"):
    for _ in range(depth):
        data = wrap(data)
    return data


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (lambda: repeated(bz2.compress), "REQUEST_TOO_LARGE"),
        (lambda: zipped(repeated(gzip.compress)), "REQUEST_TOO_LARGE"),
        (lambda: nested(lambda data: gzip.compress(data + b"padding " * 999), 200), "DLP_BLOCKED"),
        (lambda: b"[" * 2**23 + b"]" * 2**23, None),  # JSON is parsed only if `_method` occurs in it
        (lambda: b"%" + b"25" * 2**22, None),
    ],
    ids=["bzip2", "zip", "archives", "JSON", "escapes"],
)
def test_archives_and_deep_nesting(capped, api, body, code):
    assert fetch(capped, api, "POST", headers={"Content-Type": "application/json"}, body=body()).code == code


LAUGHS = "version: 1\ntests:\n- &a0 [x]\n" + "".join(f"- &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (LAUGHS, "expands to more than"),
        ("version: 1\nallow: " + "[" * 100_000, "maximum nesting depth"),
        ("version: 1\ninclude: [other.yaml]", "including itself"),
        ("version: 1\ninclude: [/dev/zero]", "larger than 8 MiB"),
        ("version: 1\ndlp: {patterns: {a: '((a{999}){999}){999}'}}", "multiply to more than"),
    ],
    ids=["aliases", "nesting", "cycle", "endless", "pattern"],
)
def test_a_policy(write, text, words):
    write("other.yaml", "include: [policy.yaml]")
    result = subprocess.run(
        [*CAPPED, BIN / "egress-broker", "check", write("policy.yaml", text)], capture_output=True, text=True
    )
    assert (result.returncode, words in result.stdout, result.stderr) == (1, True, "")


@pytest.mark.skipif(sys.platform != "linux", reason="host needs Linux")
def test_the_control_api(start_host):
    host = start_host(before=CAPPED)
    for path, body, code in [
        ("calls", b'{"tool": "a/b", "run": {"tools": ["*"]}, "input": ' + b"[" * 500_000, "REQUEST_INVALID"),
        ("calls", b" " * 2**21, "REQUEST_TOO_LARGE"),
    ]:
        assert host.http.post(f"/v1/{path}", content=body).json()["error"] == f"TOOL_VENDOR_{code}"
    assert host.issue(LAUGHS, None).code == "GRANT_INVALID"
    with contextlib.ExitStack() as stack:
        for _ in range(500):
            stack.enter_context(idle := socket.socket(socket.AF_UNIX)).connect(str(host.socket))
            idle.sendall(b"POST /v1/grants HTTP/1.1\r\n")
        assert host.create().code is None
