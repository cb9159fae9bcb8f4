"""Each fault gives its code, and the broker serves the next request."""

import sys
import threading
from pathlib import Path

import pytest

from broker.proxy.authority import Authority
from tests.support.brokers import eventually, policy_for
from tests.support.client import fetch
from tests.support.upstream import CUT, Reply

HEAD = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n"
UPSTREAMS = {
    "stalls before its head": (Reply(wait=threading.Event()), "EGRESS_TIMEOUT"),
    "stalls in its body": (Reply([b"a line\n", threading.Event()]), "EGRESS_TIMEOUT"),
    "resets before its head": (Reply(wait=CUT), "EGRESS_FAILED"),
    "resets in its body": (Reply([b"a line\n", 0.1, CUT]), "EGRESS_FAILED"),
    "sends less than it declared": (Reply([HEAD % 9, b"short"], raw=True), "EGRESS_FAILED"),
    "declares two lengths": (Reply([HEAD[:-2] % 2 + b"Content-Length: 3\r\n\r\nabc"], raw=True), "EGRESS_FAILED"),
    "lies in a chunk's size": (Reply([b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nabc\r\n0\r\n\r\n"], raw=True), "EGRESS_FAILED"),
    "lies about its encoding": (Reply(b"plain text", {"Content-Encoding": "gzip"}), "RESPONSE_SECRET_BLOCKED"),
}  # fmt: skip
# It runs the broker with a small file system of its own at ./disk.
SMALL_DISK = """
import os, sys
from broker.sandbox.launcher import linux
ids = os.geteuid(), os.getegid()
os.unshare(os.CLONE_NEWUSER | os.CLONE_NEWNS)
linux.map_user(*ids)
os.mkdir("disk")
linux.mount("tmpfs", "disk", "tmpfs", 0, "size=4m")
os.execv(sys.argv[1], sys.argv[1:])
"""


@pytest.mark.parametrize("http2", [False, True])
def test_an_upstream_at_fault(start, upstream, api, serve_upstream, http2):
    stranger, misnamed = serve_upstream(ca=Authority.fresh()), serve_upstream(name="other.test")
    broker = start(
        policy_for(upstream.port, stranger.port, misnamed.port, limits={"request_timeout": "700ms"})
    )
    cases = [(name, api, *case) for name, case in UPSTREAMS.items()]
    cases += [
        ("has a bad certificate", f"api.test:{bad.port}", None, "EGRESS_FAILED")
        for bad in (stranger, misnamed)
    ]
    for number, (name, authority, reply, code) in enumerate(cases):
        upstream.reply = reply
        answer = fetch(broker, authority, "POST", body=b"x", http2=http2)
        assert answer.code == code or not answer.complete, name
        assert broker.record(2 * number + 1)["code"] == f"TOOL_VENDOR_{code}", name
        upstream.reply = Reply()
        assert fetch(broker, api, http2=http2).body == b"ok", name
    assert not stranger.seen and not misnamed.seen


def test_bytes_past_a_declared_length_reach_nobody(broker, upstream, api):
    upstream.reply = Reply([HEAD % 2 + b"ok" + HEAD % 6 + b"forged", threading.Event()], raw=True)
    assert fetch(broker, api).body == b"ok"
    upstream.reply = Reply(b"its own")
    assert fetch(broker, api).body == b"its own"


@pytest.mark.skipif(sys.platform != "linux", reason="it mounts a file system")
def test_a_full_disk(start, upstream, api, tmp_path):
    options = {
        "before": [sys.executable, "-c", SMALL_DISK],
        "environment": {"TMPDIR": str(tmp_path / "disk")},
    }
    broker = start(policy_for(upstream.port), "--audit", "disk/audit", directory=tmp_path, **options)
    disk = Path(f"/proc/{broker.process.pid}/cwd/disk")
    assert (
        fetch(broker, api, "PUT", body=b"a line\n" * 2**20).code == "EGRESS_UNAVAILABLE"
    )  # too large to spool
    assert (fetch(broker, api).status, len(upstream.seen)) == (200, 1)

    with pytest.raises(OSError, match="No space"):
        (disk / "filler").write_bytes(bytes(5 * 2**20))
    codes = [fetch(broker, api).code for _ in range(20)]  # until the log's last page is full too
    assert codes[-1] == "EGRESS_UNAVAILABLE" and broker.admin("/readyz")[0] == 503
    assert len(upstream.seen) <= 2 + codes.count(None)  # the one whose record failed had been sent
    (disk / "filler").unlink()
    assert fetch(broker, api).status == 200
    eventually(lambda: len((disk / "audit").read_text().splitlines()) == 23)
