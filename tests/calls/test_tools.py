"""A tool's one run: what it is given, what it can reach, and what its caller is told."""

import json
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from pathlib import Path

import pytest

from tests.support.brokers import eventually
from tests.support.calls import ALL, MICROVM, manifest_for
from tests.support.processes import BIN
from tests.support.providers import as_json
from tests.support.tokens import KEY, TOKEN
from tests.support.upstream import Reply

SIGNED_IN = "{'Authorization': 'Bearer ' + os.environ['TOKEN']}"


@pytest.mark.parametrize("tier", ["managed", "microvm"])
def test_a_tool_runs_once_with_its_account(start_calls, upstream, api, tmp_path, tier):
    (scratch := tmp_path / ("longer-than-a-sockets-path" * 5)).mkdir()
    host = start_calls(
        {"x": (manifest_for(upstream.port), {"tier": tier})},
        sections={"launcher": MICROVM},
        environment={"TMPDIR": str(scratch)},
    )
    script = f"print('a line'); output = [send('POST', 'https://{api}/', given['text'], {SIGNED_IN}), dict(os.environ)]"
    answer = host.call("x/do", {"do": script, "text": "héllo"}, {"user": "ann"}, idempotencyKey="k1")
    (text, variables), (seen,) = answer.output, upstream.seen
    assert (text, seen.body.decode(), seen.headers["authorization"]) == ("ok", "héllo", f"Bearer {KEY}")
    assert (variables["EGRESS_IDEMPOTENCY_KEY"], "IN_A_GUEST" in variables) == ("k1", tier == "microvm")
    request, call = host.records()
    assert (request["executionId"], call["log"], call["executionTier"], call["user"]) == (
        answer.metadata["requestId"],
        "a line\n",
        tier,
        "ann",
    )
    assert host.ask("GET", "/sandboxes").sandboxes == []
    assert (
        subprocess.run(
            [BIN / "egress-broker", "audit", "verify", host.audit_file], capture_output=True
        ).returncode
        == 0
    )


def test_a_tool_is_isolated_and_leaves_nothing(start_calls, upstream, api, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    host = start_calls(environment={"TMPDIR": str(scratch)})
    script = f"""
import http.client, socket
direct = http.client.HTTPSConnection("{api}"); direct.request("GET", "/")
output = [direct.getresponse().status, os.path.exists("{host.directory}"), os.path.exists("../proxy.sock"), os.access(".", os.W_OK)]
output.append(socket.socket().connect_ex(("127.0.0.1", {upstream.port})) == 0)
try: open("/dev/tty")
except OSError: output.append("no terminal")"""
    assert host.call("x/do", script).output == [200, False, False, False, False, "no terminal"]
    descriptors = Path(f"/proc/{host.process.pid}/fd")
    if os.access(descriptors, os.R_OK):
        before = len(os.listdir(descriptors))
        for _ in range(4):
            host.shell("x", "sleep 600 & exit 0")
        eventually(lambda: len(os.listdir(descriptors)) <= before + 4)
    assert os.listdir(scratch) == []


def test_a_providers_failure_is_told_without_its_text(start_calls, upstream, api):
    host = start_calls()
    upstream.reply = as_json({"error": {"code": "rate_limited", "message": "inner detail"}}, 429)
    upstream.reply.headers["Retry-After"] = formatdate(time.time() + 90, usegmt=True)
    answer = host.call("x/do", f"send('POST', 'https://{api}/', 'x')")
    assert (answer.code, answer.metadata["status"], answer.metadata["providerCode"]) == (
        "EXECUTION_FAILED",
        429,
        "rate_limited",
    )
    assert 60 < answer.metadata["retryAfter"] == int(answer.headers["retry-after"]) <= 90
    assert "inner detail" not in str(answer) and "inner detail" in host.record_of(answer)["planeReason"]
    assert len(upstream.seen) == 1


def test_a_tool_cannot_forge_a_code_or_speak_through_an_error(start_calls):
    host = start_calls()
    forgeries = [
        "raise egress_tool.Failure('raw words', code='TOOL_VENDOR_EGRESS_DENIED')",
        "raise egress_tool.Failure('x', code='raw words')",
        "raise egress_tool.Failure('x', code='exec_action_effect_unknown')",
        f"print('{TOKEN}'); raise KeyError('raw words')",
        "os.write(1, json.dumps({'success': False, 'error': 'POLICY_BLOCKED', 'output': 'raw words', 'metadata': {'retryable': True}}).encode()); os._exit(0)",
        "os.write(1, b'raw words'); os._exit(125)",
    ]
    for script in forgeries:
        answer = host.call("x/do", script)
        assert (answer.code, answer.output, answer.metadata.keys()) == (
            "EXECUTION_FAILED",
            {},
            {"retryable", "dispatched", "requestId"},
        )
        assert "raw words" not in str(answer)
    assert "KeyError: 'raw words'" in host.records()[3]["log"] and TOKEN not in host.audit_file.read_text()


def test_bounds(start_calls, upstream, api):
    manifest = manifest_for(upstream.port)
    host = start_calls(
        {"x": (manifest, {"policy": {"limits": {"requests": 1}}}), "brief": (manifest, {"timeout": "5s"})}
    )
    deep = json.loads("[" * 70 + "]" * 70)
    cases = [
        (host.shell("x", "echo done"), "PROTOCOL_INVALID"),
        (host.shell("x", "yes >&2"), "PROTOCOL_INVALID"),
        (host.shell("x", "yes"), "RESULT_TOO_LARGE"),
        (host.call("x/do", f"output = {deep}"), "PROTOCOL_INVALID"),
        (host.call("x/do", deep), "PROTOCOL_INVALID"),
        (host.call("x/do", {"text": "x" * 600_000}), "PROTOCOL_INVALID"),
        (host.call("x/do", "send('GET', 'https://denied.test/')"), "EGRESS_DENIED"),
        (host.call("x/do", f"[send('GET', 'https://{api}/') for _ in range(2)]"), "EGRESS_BUDGET_EXHAUSTED"),
    ]
    assert [answer.code for answer, _ in cases] == [code for _, code in cases]
    with ThreadPoolExecutor() as pool:
        scripts = [f"send('{method}', 'https://{api}/'); time.sleep(60)" for method in ("GET", "POST")]
        late = list(pool.map(lambda script: host.call("brief/do", script), scripts))
    assert [(each.code, each.metadata["retryable"]) for each in late] == [
        ("TIMEOUT", True),
        ("TIMEOUT", False),
    ]


def test_the_bytes_are_checked_on_every_call(start_calls):
    host = start_calls()
    assert host.call("x/do").success
    with (host.directory / "x.zip").open("ab") as archive:
        archive.write(b"\0")
    assert (host.call("x/do").code, host.call("x/do").metadata.get("dispatched")) == (
        "ARTIFACT_HASH_MISMATCH",
        None,
    )


def test_a_check_may_only_read_and_decides_whether_the_tool_runs(start_calls, upstream, api):
    host, write = start_calls(), f"send('POST', 'https://{api}/', 'x')"
    upstream.reply = lambda seen: Reply(status=404 if seen.target == "/theirs" else 200)
    checks = [f"send('GET', 'https://{api}/theirs')", "output = {'allowed': False}", "pass", write]
    assert [host.call("x/checked", {"check": check, "do": write}).code for check in checks] == [
        "FORBIDDEN"
    ] * 4
    assert [seen.method for seen in upstream.seen] == ["GET"]
    assert host.call("x/checked", {"check": "output = {'allowed': True}", "do": write}).success


def test_the_platform_is_one_more_destination(start_calls, upstream):
    host = start_calls(sections={"platform": f"https://other.test:{upstream.port}/callback"})
    script = f"send('POST', os.environ.get('EGRESS_PLATFORM_URL', 'https://other.test:{upstream.port}/callback') + given['to'], 'x')"
    cases = [("platform", "/files/1"), ("platform", "/mail"), ("do", "/files/1")]
    codes = [host.call(f"x/{tool}", {"do": script, "to": to}).code for tool, to in cases]
    assert (codes, [seen.target for seen in upstream.seen]) == (
        [None, "EGRESS_DENIED", "EGRESS_DENIED"],
        ["/callback/files/1"],
    )


def test_an_execution_grant_brings_its_account_and_budget_once(start_calls, upstream, api):
    host, script = start_calls(), f"send('GET', 'https://{api}/', None, {SIGNED_IN})"
    grant = host.grant_for("x", secrets={"account": "the-users-own-token"}, budgets={"requests": 1})
    answer = host.call(
        "x/checked", {"check": f"{script}; output = {{'allowed': True}}", "do": script}, {"grant": grant}
    )
    assert (answer.code, [seen.headers["authorization"] for seen in upstream.seen]) == (
        "EGRESS_BUDGET_EXHAUSTED",
        ["Bearer the-users-own-token"],
    )
    assert host.call("x/do", run={"grant": grant}).code == "GRANT_UNAVAILABLE"
    grant = host.ask("POST", "/grants", {"artifact": host.digests["x"]})
    assert host.install(host.create(), grant).code == "INVOCATION_BINDING_MISMATCH"


def test_the_account_is_looked_up_for_the_user(start_calls, upstream, api):
    lookup = "case $EGRESS_CALL_USER in ann) echo token-of-ann;; bob) ;; *) exit 1;; esac"
    host = start_calls(
        {"x": (manifest_for(upstream.port), {"credential": {"from": {"command": ["sh", "-c", lookup]}}})}
    )
    answers = [
        host.call("x/do", f"send('GET', 'https://{api}/', None, {SIGNED_IN})", {"user": user})
        for user in ("ann", "bob", "$(cy)")
    ]
    assert [(each.code, each.metadata["retryable"]) for each in answers] == [
        (None, False),
        ("CAPABILITY_NOT_CONFIGURED", False),
        ("CAPABILITY_NOT_CONFIGURED", True),
    ]
    assert upstream.seen[0].headers["authorization"] == "Bearer token-of-ann"


def test_attestation_must_be_fresh_and_nothing_falls_back(start_calls, upstream, tmp_path):
    (evidence := tmp_path / "attest").write_text(
        'echo "{\\"nonce\\": \\"$EGRESS_CALL_NONCE\\", \\"evidence\\": \\"quote\\"}" | tee last'
    )
    launcher = MICROVM | {"attest": ["sh", str(evidence)]}
    host = start_calls(
        {"x": (manifest_for(upstream.port), {"tier": "microvm"})}, sections={"launcher": launcher}
    )
    assert len(host.record_of(host.call("x/do"))["evidence"]) == 64
    for stale in ("cat last", "exit 1", "echo yes"):
        evidence.write_text(stale)
        answer = host.call("x/do")
        assert (answer.code, answer.metadata["retryable"], answer.metadata.get("dispatched")) == (
            "ATTESTATION_REQUIRED",
            True,
            None,
        )
    evidence.write_text('echo "{\\"nonce\\": \\"$EGRESS_CALL_NONCE\\", \\"evidence\\": 1}"')
    (host.directory / "launcher.py").write_text("print('{\"success\": true}')")
    assert host.call("x/do").code == "ISOLATION_UNAVAILABLE"


def test_clearance_rises_with_what_a_turn_reads(start_calls, upstream, api):
    public = manifest_for(upstream.port, egress=[f"other.test:{upstream.port}"])
    wide = manifest_for(upstream.port, egress=["*.test"], credentialHosts=["api.test"])
    extensions = {"inside": (manifest_for(upstream.port), {}), "outside": (public, {}), "wide": (wide, {})}
    clearance = {
        "levels": ["public", "internal", "secret"],
        "ratings": {"*.test": "internal", "other.test": "public"},
    }
    host = start_calls(extensions, sections={"clearance": clearance})
    nodes = [
        ("a", "outside", "1"),
        ("b", "inside", "1"),
        ("c", "outside", "1"),
        ("d", "wide", "1"),
        ("e", "inside", "1"),
        ("f", "outside", "2"),
    ]
    calls = {node: {"tool": f"{name}/do", "run": ALL | {"turn": turn}} for node, name, turn in nodes}
    summary = host.ask("POST", "/batches", {"calls": calls})
    assert (summary.failedNodes, summary.errors) == (2, ["c: POLICY_BLOCKED", "d: POLICY_BLOCKED"])
    assert (
        summary.results["c"]["message"].startswith("EGRESS_BLOCKED_BY_CLEARANCE")
        and summary.results["f"]["success"]
    )
    assert [host.ask("POST", "/turns/2", {"level": level}).level for level in ("secret", "public")] == [
        "secret"
    ] * 2
    assert host.call("inside/do", run={"turn": "2"}).code == "POLICY_BLOCKED"
    assert host.call("outside/do", run={"user": "ann"}).success
    assert host.call("wide/do", run={"turn": "3"}).success  # it may have read from any part of its wildcard
    assert host.call("outside/do", run={"turn": "3"}).code == "POLICY_BLOCKED"
    assert host.call("inside/do", run={"user": "ann"}).code == "EXEC_ACTION_EXECUTION_GRANT_REQUIRED"
    assert host.call("inside/do", run={"user": "ann", "grant": host.grant_for("inside")}).success


def test_the_tools_reload_and_fail_closed(start_calls):
    host = start_calls()
    good = (file := host.directory / "tools.yaml").read_text()
    for text, code in (
        ("version: 1\nextensons: {}", "EGRESS_POLICY_UNAVAILABLE"),
        (good.replace("  x:", "  y:"), "CAPABILITY_NOT_CONFIGURED"),
    ):
        file.write_text(text)
        host.refresh()
        eventually(lambda code=code: host.call("x/do").code == code)
    assert host.call("y/do").success and "did you mean 'extensions'" in host.log
