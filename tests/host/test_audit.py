"""One sealed audit stream, and `audit verify`."""

import json
import os
import resource
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from broker.observe.audit import AuditLog
from broker.observe.seals import hasher, seal
from tests.support.brokers import eventually
from tests.support.client import client, fetch


def record(number):
    return {"requestId": str(number), "decision": "allow", "method": "GET", "host": "a.test", "path": "/"}


@pytest.fixture
def lines(tmp_path):
    log = AuditLog(tmp_path / "made")
    assert all(log.write(record(number)) for number in range(6))
    return (tmp_path / "made").read_text().splitlines(keepends=True)


def forged(after):
    return seal(json.dumps(record(9)).encode(), 3, json.loads(after)["hash"].encode(), hasher())[0].decode()


DAMAGE = {
    "log:3: this record has been edited": lambda lines: [
        *lines[:2],
        lines[2].replace("allow", "deny"),
        *lines[3:],
    ],
    "log:6: this record has been edited": lambda lines: [*lines[:5], lines[5].replace("a.test", "b.test")],
    "log:6: this record has been edited, and cannot": lambda lines: [
        *lines[:5],
        lines[5].replace("allow", "x"),
        "x",
    ],
    "log:3: record 3, which came before this one, has been removed": lambda lines: lines[:2] + lines[3:],
    "log:4: record 3, which": lambda lines: [*lines[:2], "nonsense\n", *lines[3:]],
    "log:2: record 2, which": lambda lines: [lines[0], lines[2], lines[1], *lines[3:]],
    "log:4: the record before this one is out of place": lambda lines: [
        *lines[:2],
        forged(lines[1]),
        *lines[2:],
    ],
    "log:1: the log starts at record 2": lambda lines: lines[1:],
    "log:4: this record is a repeat": lambda lines: lines[:3] + lines[2:],
    "log:7: this record has no seal": lambda lines: [*lines, json.dumps(record(9))],
}


@pytest.mark.parametrize(("words", "damage"), DAMAGE.items(), ids=DAMAGE)
def test_verify_finds(cli, write, lines, words, damage):
    write("log", "".join(damage(lines)))
    result = cli("audit", "verify", "log")
    assert (result.returncode, result.stdout.startswith(words)) == (1, True), result.stdout


def test_what_takes_a_known_head_or_a_key_to_find(cli, write, lines, monkeypatch, tmp_path):
    head = json.loads(lines[-1])["hash"]
    write("short", "".join(lines[:-1]))
    runs = [["made", "--head", head], ["short"], ["short", "--head", head]]
    assert [cli("audit", "verify", *arguments).returncode for arguments in runs] == [0, 0, 1]
    monkeypatch.setenv("EGRESS_BROKER_AUDIT_KEY", "made-up")
    AuditLog(tmp_path / "keyed").write(record(1))
    assert [
        cli("audit", "verify", name, EGRESS_BROKER_AUDIT_KEY="made-up").returncode
        for name in ("keyed", "made")
    ] == [0, 1]


def test_a_log_from_before_seals_with_a_torn_line_and_two_writers(cli, write):
    file = write("log", json.dumps(record(0)) + '\n{"requestId": "torn')
    assert cli("audit", "verify", "log", "--partial").returncode == 1
    first = AuditLog(file)
    first.write(record(1))
    second = AuditLog(file)
    for number in range(2, 6):
        (first, second)[number % 2].write(record(number))
    assert cli("audit", "log").stdout.startswith("6 requests")
    assert cli("audit", "verify", "log").stdout.startswith("log:1: this record has no seal\n")
    answer = json.loads(cli("audit", "verify", "log", "--partial", "--shared", "--format", "json").stdout)
    assert (answer["intact"], answer["chains"], answer["skipped_lines"]) == (True, 1, 1)


def test_rotation_under_load_loses_nothing(cli, host, api, policy):
    def send(sandbox):
        with client(sandbox, api) as session:
            return [session.request("GET", "/").code for _ in range(150)]

    sandboxes, files = [host.ready(policy) for _ in range(3)], []
    with ThreadPoolExecutor() as pool:
        answers = pool.map(send, sandboxes)
        for number in range(3):
            eventually(lambda: host.audit_file.exists() and host.audit_file.stat().st_size)
            files.append(host.audit_file.rename(host.directory / f"audit.{number}"))
            host.refresh()
            eventually(host.audit_file.exists)
            fetch(sandboxes[0], api)
        assert list(answers) == [[None] * 150] * 3
    head = [host.destroy(sandbox).auditHead for sandbox in sandboxes][-1]
    assert cli("audit", "verify", *files, host.audit_file, "--head", head).stdout.startswith(
        "453 records intact, in 1 chain."
    )
    assert cli("audit", "verify", files[0], files[2]).returncode == 1


def test_while_the_log_cannot_be_written_every_worker_denies(cli, host, upstream, api, policy):
    one, other = host.ready(policy), host.ready(policy)
    fetch(one, api)
    host.record()
    resource.prlimit(host.process.pid, resource.RLIMIT_FSIZE, (host.audit_file.stat().st_size + 100, -1))
    fetch(one, api)
    eventually(lambda: host.admin("/readyz")[0] == 503)
    assert (fetch(other, api).code, host.create().code, len(upstream.seen)) == (
        "EGRESS_UNAVAILABLE",
        "EGRESS_UNAVAILABLE",
        2,
    )
    assert host.destroy(one).code == "CLEANUP_FAILED"
    resource.prlimit(host.process.pid, resource.RLIMIT_FSIZE, (-1, -1))
    host.record(3)
    assert eventually(lambda: fetch(other, api).code is None)
    host.destroy(other)
    assert cli("audit", "verify", host.audit_file).returncode == 0


def test_a_stalled_supervisor_loses_no_record(host, api, policy):
    sandbox = host.ready(policy)
    os.kill(host.process.pid, signal.SIGSTOP)
    with client(sandbox, api) as session:
        codes = [session.request("GET", "/").code for _ in range(600)]
    os.kill(host.process.pid, signal.SIGCONT)
    receipt = host.destroy(sandbox)
    assert (codes[-1], receipt.requests, receipt.complete, len(host.records())) == (
        "EGRESS_UNAVAILABLE",
        600,
        True,
        600,
    )


@pytest.mark.slow
def test_a_log_that_nobody_reads_denies_requests_and_stalls_nothing(start_host, api, policy, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as pipe:
        host = start_host("--audit", tmp_path / "pipe")
        sandbox, lines = host.ready(policy), bytearray()
        eventually(lambda: fetch(sandbox, api).code == "EGRESS_UNAVAILABLE")
        sent = host.ask("POST", f"/sandboxes/{sandbox.id}/cancel").requests
        eventually(lambda: lines.extend(pipe.read(2**20) or b"") or lines.count(b"\n") == sent)
