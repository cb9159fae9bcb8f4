"""A sandbox's life, from its creation to its receipt."""

import base64
import json
import os
import re
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

import pytest

from tests.support.brokers import eventually
from tests.support.client import client, fetch
from tests.support.hosts import BEARER, grant_policy, is_running
from tests.support.tokens import AWKWARD, KEY
from tests.support.upstream import Reply


@pytest.mark.parametrize("kind", ["tcp", "unix"])
def test_from_creation_to_receipt(host, upstream, api, policy, kind):
    path = host.directory / "v.sock_3128"
    sandbox = host.create(f"unix:{path}" if kind == "unix" else "127.0.0.1:0")
    assert (sandbox.status, sandbox.state) == (201, "waiting")
    assert sandbox.env["HTTPS_PROXY"] == (
        "http://127.0.0.1:3128" if kind == "unix" else f"http://{sandbox.listen}"
    )
    with client(sandbox, api) as session:
        early = session.request("GET", "/", BEARER)
        assert (early.code, early.json()["metadata"]["retryable"], upstream.connections) == (
            "BROKER_NOT_READY",
            True,
            0,
        )
    state = host.install(sandbox, host.issue(policy, executionId="run-1"))
    assert (state.state, state.executionId, state.env["KEY"]) == ("ready", "run-1", "scrydon_secret_key")

    assert [
        fetch(sandbox, api, "POST", "/", BEARER, b"12345", http2=http2).body for http2 in (False, True)
    ] == [b"ok"] * 2
    assert {seen.headers["authorization"] for seen in upstream.seen} == {f"Bearer {KEY}"}
    upstream.reply = Reply(KEY.encode())
    assert fetch(sandbox, api).code == "RESPONSE_SECRET_BLOCKED"
    assert host.read(sandbox).requests == 4
    assert [each["id"] for each in host.ask("GET", "/sandboxes").sandboxes] == [sandbox.id]

    receipt = host.destroy(sandbox)
    assert (receipt.requests, receipt.requestBytes, receipt.responseBytes, receipt.crashed) == (
        4,
        10,
        4,
        False,
    )
    assert receipt.denials == {"TOOL_VENDOR_BROKER_NOT_READY": 1, "TOOL_VENDOR_RESPONSE_SECRET_BLOCKED": 1}
    assert not is_running(sandbox.pid) and not path.exists()
    with pytest.raises(OSError):
        fetch(sandbox, api)
    assert (host.destroy(sandbox), host.read(sandbox).status) == (receipt, 404)
    records = host.records()
    assert {record["sandboxId"] for record in records} == {sandbox.id}
    assert (records[-1]["executionId"], records[-1]["hash"]) == ("run-1", receipt.auditHead)


def test_budgets_are_exact_and_each_sandboxs_own(host, upstream, api):
    policy = grant_policy(upstream.port, limits={"requests": 9})
    sandboxes = {size: host.ready(policy, budgets={"requests": size}) for size in (0, 3, 7, 50)}
    with ThreadPoolExecutor(16) as pool:
        answers = {
            size: [pool.submit(fetch, sandbox, api) for _ in range(12)] for size, sandbox in sandboxes.items()
        }
    assert [sum(not answer.result().code for answer in each) for each in answers.values()] == [0, 3, 7, 9]
    assert len(upstream.seen) == 19
    assert host.metric('requests_total{code="",decision="allow",rule=""}') == 19
    assert host.metric('sandboxes{state="ready"}') == 4


def test_the_deadline_runs_from_the_grant(host, api, policy):
    sandbox = host.create()
    time.sleep(1.1)
    host.install(sandbox, host.issue(policy, budgets={"deadlineSeconds": 1}))
    assert fetch(sandbox, api).code is None
    eventually(lambda: fetch(sandbox, api).code == "TIMEOUT")


@pytest.mark.parametrize("action", ["cancel", "destroy"])
def test_requests_in_flight_are_cut_and_recorded(host, upstream, api, policy, action):
    sandbox, never = host.ready(policy), threading.Event()
    upstream.reply = Reply(wait=never)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(fetch, sandbox, api)
        eventually(lambda: upstream.seen)
        state = (
            host.ask("POST", f"/sandboxes/{sandbox.id}/cancel")
            if action == "cancel"
            else host.destroy(sandbox)
        )
    never.set()
    assert (answer.result().code, state.denials) == ("EGRESS_CANCELLED", {"TOOL_VENDOR_EGRESS_CANCELLED": 1})
    if action == "cancel":
        assert (state.state, fetch(sandbox, api).code, len(upstream.seen)) == ("cancelled", "CANCELLED", 1)


def test_a_crash_touches_no_other_and_brings_no_new_budget(host, api, policy):
    lost, waiting, other = host.ready(policy), host.create(), host.ready(policy)
    fetch(lost, api)
    (template,) = subprocess.check_output(["pgrep", "-P", str(host.process.pid)]).split()
    for pid in (lost.pid, waiting.pid, int(template)):
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: host.read(lost).state == host.read(waiting).state == "crashed")
    grant = host.issue(policy)
    assert [host.install(sandbox, grant).code for sandbox in (lost, waiting)] == [
        "ALREADY_INVOKED",
        "GRANT_INSTALL_FAILED",
    ]
    with pytest.raises(OSError):
        fetch(lost, api)
    assert host.create(lost.listen).code == "EGRESS_UNAVAILABLE"
    assert fetch(other, api).code is None
    assert [host.create().code for _ in range(4)] == [None] * 4  # past the spares, from a new template
    assert host.install(host.create(), grant).code is None
    receipt = host.destroy(lost)
    assert (receipt.crashed, receipt.requests, host.metric('sandbox_events_total{event="crashed"}')) == (
        True,
        1,
        2,
    )


def test_a_stuck_worker_is_destroyed_all_the_same(host, policy):
    sandbox = host.ready(policy)
    os.kill(sandbox.pid, signal.SIGSTOP)
    assert host.create().code is None
    assert (host.destroy(sandbox).complete, is_running(sandbox.pid)) == (False, False)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.slow
def test_no_worker_outlives_the_supervisor(start_host, policy, number):
    host = start_host("--grace", "0")
    first, stuck = host.ready(policy, listen=f"unix:{host.directory}/a"), host.ready(policy)
    (template,) = subprocess.check_output(["pgrep", "-P", str(host.process.pid)]).split()
    family = [template, *subprocess.check_output(["pgrep", "-P", template]).split()]
    os.kill(stuck.pid, signal.SIGSTOP)
    host.process.send_signal(number)
    assert str(first.pid).encode() in family
    eventually(lambda: not any(is_running(int(pid)) for pid in family))
    if number == signal.SIGTERM:
        assert (host.process.wait(), host.socket.exists(), (host.directory / "a").exists()) == (
            0,
            False,
            False,
        )


def test_a_shutdown_during_creation_leaves_nothing(start_host):
    host = start_host("--spares", "0")
    with ThreadPoolExecutor(20) as pool:
        first, *_ = [pool.submit(host.create, f"unix:{host.directory}/{n}.sock") for n in range(20)]
        first.result()
        host.process.terminate()
    assert (host.process.wait(), list(host.directory.glob("*.sock")), "crashed" in host.log) == (0, [], False)


def test_an_address_is_taken_under_any_spelling(host):
    (host.directory / "link").symlink_to(".")
    sandbox = host.create(f"unix:{host.directory}/a")
    os.kill(sandbox.pid, signal.SIGKILL)
    eventually(lambda: host.read(sandbox).state == "crashed")
    assert {
        host.create(f"unix:{path}/a").code for path in (f"/{host.directory}", host.directory / "link")
    } == {"EGRESS_UNAVAILABLE"}


def test_a_socket_that_cannot_be_removed_gives_no_receipt(host, policy):
    path = host.directory / "a"
    sandbox = host.ready(policy, listen=f"unix:{path}")
    path.unlink()
    path.mkdir()
    assert (host.destroy(sandbox).code, is_running(sandbox.pid)) == ("CLEANUP_FAILED", False)
    path.rmdir()
    assert host.destroy(sandbox).state == "destroyed"


def test_no_room_and_no_listener(start_host, upstream):
    host = start_host("--max-sandboxes", "1", "--spares", "0")
    for listen in (
        f"127.0.0.1:{upstream.port}",
        "unix:/nonexistent/a",
        f"unix:{host.socket}",
        f"unix:{host.directory}/base.yaml",
    ):
        assert host.create(listen).code == "EGRESS_UNAVAILABLE"
    first, full = host.create(), host.create()
    assert (first.code, full.code, full.metadata["retryable"]) == (None, "ISOLATION_UNAVAILABLE", True)
    host.destroy(first)
    assert host.create(first.listen).code is None


def memory_of(pid):
    with open(f"/proc/{pid}/mem", "rb") as memory:
        for start, end in re.findall(r"(?m)^(\w+)-(\w+) rw-p", Path(f"/proc/{pid}/maps").read_text()):
            memory.seek(int(start, 16))
            yield memory.read(int(end, 16) - int(start, 16))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can read a worker's memory")
def test_a_worker_holds_nothing_of_another_sandbox(start_host, api, policy):
    host = start_host("--spares", "0", environment={"UNRELATED": "the-supervisors-own-variable"})
    secrets = [f"{n}-{KEY[::-1]}" for n in range(3)]
    host.issue(policy, "a-grant-that-is-never-redeemed")
    sandboxes = [host.ready(policy, secret) for secret in secrets]
    texts = [
        *secrets,
        *(sandbox.caPem.splitlines()[-3] for sandbox in sandboxes),
        "never-redeemed",
        "supervisors-own",
    ]
    sockets = []
    for number, sandbox in enumerate(sandboxes):
        fetch(sandbox, api, headers=BEARER)
        memory = b"".join(memory_of(sandbox.pid))
        assert {text for text in texts if text.encode() in memory} - {texts[3 + number]} == {secrets[number]}
        assert (
            len(set(re.findall(rb"-----BEGIN PRIVATE KEY-----\n(\S{64}\n\S{64})", memory))) <= 2
        )  # its own, and the warm-up's
        links = {
            os.readlink(file) for file in Path(f"/proc/{sandbox.pid}/fd").iterdir() if int(file.name) > 2
        }
        sockets += [link for link in links if link.startswith("socket:")]
    supervisors = {os.readlink(file) for file in Path(f"/proc/{host.process.pid}/fd").iterdir()}
    assert len(sockets) == len(set(sockets) - supervisors)
    assert len({sandbox.caPem for sandbox in sandboxes}) == 3


def test_a_sandbox_cannot_reach_the_hosts_other_listeners(host, upstream):
    earlier = host.create()
    ports = [earlier.address[1], host.admin_port]
    sandbox = host.create()
    ports += [sandbox.address[1], host.create().address[1]]
    host.install(
        sandbox, host.issue(grant_policy(upstream.port, allow=[f"http://api.test:{port}" for port in ports]))
    )
    assert {fetch(sandbox, f"api.test:{port}", plain=True).code for port in ports} == {"DESTINATION_DENIED"}
    assert host.read(earlier).requests == 0


@pytest.mark.parametrize("secret", [KEY, AWKWARD, "sk-a_b-" + KEY[:20] + "/+" + KEY[::-1], "a.b-c_d.e"])
def test_every_spelling_of_a_granted_secret_is_withheld(host, upstream, api, policy, secret):

    sandbox, raw = host.ready(policy, secret), secret.encode()
    spellings = [
        raw,
        raw.hex().encode(),
        quote(secret, safe="").encode(),
        json.dumps(secret).encode(),
        secret.encode("utf-16-le") + b"\0",
    ]
    spellings += [base64.b64encode(b"x" * shift + raw + b"yy") for shift in range(3)]
    for text in spellings:
        upstream.reply = Reply(
            [b"start " + text[: len(text) * 2 // 3], 0.005, text[len(text) * 2 // 3 :] + b" end"]
        )
        answer = fetch(sandbox, api)
        assert answer.code == "RESPONSE_SECRET_BLOCKED" or (
            not answer.complete and text[:6] not in answer.body
        ), text
    upstream.reply = Reply(raw[:-1] + b"?")
    assert fetch(sandbox, api).code is None


def test_workers_forked_from_one_template_draw_their_own_request_ids(host, api, policy):
    for sandbox in [host.ready(policy) for _ in range(3)]:
        assert fetch(sandbox, api).status == 200
    host.record(3)
    assert len({record["requestId"] for record in host.records()}) == 3
