"""Audit records and metrics."""

import json
import re
import resource
import signal
import subprocess

import pytest

from tests.support.brokers import HOSTS, eventually, policy_for
from tests.support.client import fetch
from tests.support.processes import BIN
from tests.support.tokens import KEY, TOKEN


def test_records(start, upstream, api):
    broker = start(policy_for(allow=[{"id": "api", "host": api}]), "--execution-id", "run-1")
    fetch(broker, api, "POST", "/a/b?private=1", {"Authorization": "Bearer scrydon_secret_key"}, b"12345")
    fetch(broker, api, "POST", "/", {"X-Note": TOKEN})
    allowed, denied = broker.records()
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z", allowed.pop("time"))
    assert allowed.pop("requestId") != denied["requestId"]
    assert allowed.pop("durationMs") >= 0
    assert (allowed.pop("seq"), allowed.pop("prev"), len(allowed.pop("hash"))) == (1, "0" * 64, 64)
    assert allowed == {
        "executionId": "run-1",
        "decision": "allow",
        "rule": "api",
        "method": "POST",
        "scheme": "https",
        "host": "api.test",
        "port": upstream.port,
        "path": "/a/b",
        "status": 200,
        "requestBytes": 5,
        "responseBytes": 2,
        "credentials": ["key"],
    }
    fingerprint = denied["findings"][0]["fingerprint"]
    assert (
        denied.items()
        >= {
            "decision": "deny",
            "message": "Governed vendor tool execution failed",
            "code": "TOOL_VENDOR_DLP_BLOCKED",
            "childExecId": denied["requestId"],
            "executionTier": "proxy",
            "planeReason": "found github_token in the request header X-Note",
        }.items()
    )
    assert denied["findings"] == [
        {"detector": "github_token", "place": "request header X-Note", "fingerprint": fingerprint}
    ]

    ignoring = start(policy_for(upstream.port, dlp={"ignore": [fingerprint]}))
    assert fetch(ignoring, api, "POST", body=TOKEN.encode()).status == 200
    assert fetch(ignoring, api, "POST", body=TOKEN.encode() + b"2").code == "DLP_BLOCKED"


def test_findings_are_masked_even_if_an_earlier_check_denies(start):
    broker = start(policy_for(dlp={"patterns": {"code": r"ORION-\d+"}}))
    escaped = "".join(f"%{byte:02x}" for byte in TOKEN.encode())
    for host, path in [
        ("denied.test", f"/{TOKEN}/{KEY}/ORION-1"),
        ("denied.test", f"/{escaped}"),
        (f"{TOKEN}.localhost", "/"),
        (f"{KEY}.localhost", "/" + "a" * 60_000),
    ]:
        assert fetch(broker, host, path=path, plain=True).code == "EGRESS_DENIED"
    records = broker.records()
    assert [(record["host"], record["path"][:40]) for record in records] == [
        ("denied.test", "/[github_token]/[bound_secret]/[code]"),
        ("denied.test", "/[github_token]"),
        ("[github_token].localhost", "/"),
        ("[bound_secret].localhost", "/" + "a" * 39),
    ]
    assert len(records[3]["planeReason"]) == 512
    assert not re.search(f"(?i){TOKEN}|{KEY}|{escaped}|ORION-1", json.dumps(records))


def test_a_deny_rule_is_named_whether_it_matches_the_name_or_the_address(start, upstream, api):
    deny = [{"id": "by-name", "host": "other.test"}, {"id": "by-address", "host": "127.0.0.0/8"}]
    broker = start(policy_for(upstream.port, deny=deny))
    assert [fetch(broker, host).code for host in ("other.test:443", api)] == ["DESTINATION_DENIED"] * 2
    assert [record["rule"] for record in broker.records()] == ["by-name", "by-address"]


def test_report_mode_says_what_would_be_denied(start, upstream, api):
    broker = start(policy_for(allow=[{"host": api, "dlp": {"action": "report"}}]))
    fetch(broker, api, "POST", body=TOKEN.encode())
    assert (broker.record()["decision"], broker.record()["wouldDeny"]) == ("allow", "TOOL_VENDOR_DLP_BLOCKED")


@pytest.mark.parametrize("host", HOSTS)
def test_metrics(start, upstream, api, host):
    broker = start(policy_for(allow=[{"id": "api", "host": api}]), host=host)
    fetch(broker, api, "POST", body=b"12345")
    fetch(broker, "chosen-by-the-sandbox.localhost:443")
    assert broker.metric('requests_total{code="",decision="allow",rule="api"}') == 1
    assert broker.metric('requests_total{code="TOOL_VENDOR_EGRESS_DENIED",decision="deny",rule=""}') == 1
    assert [broker.metric(f'bytes_total{{direction="{way}"}}') for way in ("request", "response")] == [5, 2]
    assert (broker.metric("request_duration_seconds_count"), broker.metric("ready")) == (2, 1)
    assert "chosen" not in broker.admin("/metrics")[1]
    assert [broker.admin(path)[0] for path in ("/healthz", "/readyz", "/")] == [200, 200, 404]


def test_requests_are_denied_while_records_cannot_be_written(start, upstream, api):
    broker = start(policy_for(upstream.port))
    for _ in range(9):  # until the log is longer than what the broker has to say on stderr
        fetch(broker, api)
    limit = resource.prlimit(broker.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(broker.process.pid, resource.RLIMIT_FSIZE, (broker.audit_file.stat().st_size, limit[1]))
    answers = [fetch(broker, api, "POST") for _ in range(2)]
    assert [(answer.code, answer.headers["x-egress-sent"]) for answer in answers] == [
        ("EGRESS_UNAVAILABLE", "true"),
        ("EGRESS_UNAVAILABLE", "false"),
    ]
    assert broker.admin("/readyz")[0] == 503
    resource.prlimit(broker.process.pid, resource.RLIMIT_FSIZE, limit)
    assert fetch(broker, api).status == 200
    assert [record["decision"] for record in broker.records()[9:]] == ["deny", "deny", "allow"]


def test_sighup_follows_a_rotated_log(start, api):
    broker = start(policy_for())
    fetch(broker, api)
    broker.audit_file.rename(broker.directory / "old")
    broker.process.send_signal(signal.SIGHUP)
    eventually(broker.audit_file.exists)
    fetch(broker, api)
    assert len(broker.records()) == len((broker.directory / "old").read_text().splitlines()) == 1


def test_records_go_to_stdout_by_default_and_a_full_pipe_denies(tmp_path):
    (tmp_path / "policy.yaml").write_text("version: 1")
    command = [
        BIN / "egress-broker",
        "serve",
        "--policy",
        "policy.yaml",
        "--state-dir",
        ".",
        "--listen",
        "unix:s",
    ]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        try:
            process.address = str(tmp_path / "s")
            eventually((tmp_path / "s").exists)
            eventually(lambda: fetch(process, "denied.localhost", plain=True))
            codes = [fetch(process, "denied.localhost", plain=True).code for _ in range(400)]
            assert (codes[0], codes[-1]) == ("EGRESS_DENIED", "EGRESS_UNAVAILABLE")
        finally:
            process.terminate()
        assert json.loads(process.stdout.readline())["code"] == "TOOL_VENDOR_EGRESS_DENIED"
