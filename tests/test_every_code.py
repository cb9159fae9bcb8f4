"""Each code of the catalogue, provoked by its real cause through the proxy or the control API."""

import contextlib
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from broker.codes import Code
from tests.support.brokers import eventually, policy_for
from tests.support.calls import MICROVM, CallHost, cli_for, manifest_for
from tests.support.client import fetch
from tests.support.hosts import BEARER, STORE_KEY, grant_policy
from tests.support.tokens import KEY, TOKEN
from tests.support.upstream import CUT, Reply

NO_NAMESPACES = """
import os, sys
from broker.sandbox.launcher import linux
ids = os.geteuid(), os.getegid()
os.unshare(os.CLONE_NEWUSER)
linux.map_user(*ids)
open("/proc/sys/user/max_user_namespaces", "w", buffering=1).write("0\\n")
os.execv(sys.argv[1], sys.argv[1:])
"""


def at_the_proxy(start, upstream, api, tmp_path):
    (secret := tmp_path / "secret").write_text("a-made-up-secret")
    (addon := tmp_path / "addon.py").write_text(
        "def request(flow):\n    assert flow.request.path != '/raise'"
    )
    limits = {"request_bytes": 500, "response_bytes": 500, "request_timeout": "1s"}
    policy = policy_for(
        allow=[{"host": api, "paths": ["/spent"], "limits": {"requests": 0}}, api],
        deny=["denied.test"],
        limits=limits,
    )
    policy["credentials"]["file"] = {"from": {"file": str(secret)}, "hosts": ["api.test"]}
    broker = start(policy, "--addon", addon)
    replies = {
        "/away": Reply(b"", {"Location": "https://other.test/"}, 302),
        "/echo": Reply(KEY.encode()),
        "/large": Reply(bytes(501)),
        "/slow": Reply(wait=threading.Event()),
        "/cut": Reply(wait=CUT),
    }
    upstream.reply = lambda seen: replies.get(seen.target, Reply())
    yield Code.EGRESS_DENIED, fetch(broker, "other.test:443")
    yield Code.DESTINATION_DENIED, fetch(broker, "denied.test:443")
    yield Code.REDIRECT_DENIED, fetch(broker, api, path="/away")
    yield Code.HEADER_DENIED, fetch(broker, api, headers={"X-Forwarded-For": "a"})
    yield Code.UNKNOWN_CREDENTIAL_PLACEHOLDER, fetch(broker, api, path="/scrydon_secret_none")
    yield Code.CREDENTIAL_PLACEMENT_DENIED, fetch(broker, api, path="/scrydon_secret_key")
    yield Code.DLP_BLOCKED, fetch(broker, api, "POST", body=TOKEN.encode())
    yield Code.RESPONSE_SECRET_BLOCKED, fetch(broker, api, path="/echo", headers=BEARER)
    yield Code.REQUEST_INVALID, fetch(broker, api, body=b"a body")
    yield Code.EGRESS_PROTOCOL_INVALID, fetch(broker, api, headers={"Content-Length": "two"})
    yield Code.REQUEST_TOO_LARGE, fetch(broker, api, "POST", body=bytes(501))
    yield Code.RESULT_TOO_LARGE, fetch(broker, api, path="/large")
    yield Code.EGRESS_BUDGET_EXHAUSTED, fetch(broker, api, path="/spent")
    yield Code.EGRESS_TIMEOUT, fetch(broker, api, path="/slow")
    yield Code.EGRESS_FAILED, fetch(broker, api, path="/cut")
    yield Code.EXECUTION_FAILED, fetch(broker, api, path="/raise")

    def once_denied(**request):
        return eventually(lambda: (answer := fetch(broker, api, **request)).code and answer)

    secret.unlink()
    yield Code.CONTEXT_INVALID, once_denied(headers={"Authorization": "Bearer scrydon_secret_file"})
    broker.write_policy(policy | {"dlp": {"patterns": {"bad": "("}}})
    yield Code.DLP_POLICY_UNAVAILABLE, once_denied()
    broker.policy_file.unlink()
    eventually(lambda: "cannot read" in broker.log.rpartition("reload failed")[2])
    yield Code.EGRESS_POLICY_UNAVAILABLE, fetch(broker, api)


def of_sandboxes(start_host, store, upstream, api):
    host = start_host(
        *store.options, "--store-timeout", "500ms", "--max-sandboxes", "5", environment=STORE_KEY
    )
    policy, waiting, crashed = grant_policy(upstream.port), host.create(), host.create()
    yield Code.BROKER_NOT_READY, fetch(waiting, api)
    yield Code.EGRESS_UNAVAILABLE, host.create(waiting.listen)
    yield Code.GRANT_INVALID, host.issue("version: 2")
    late, spent = host.issue(policy, expiresIn=0.01), host.issue(policy)
    time.sleep(0.05)
    yield Code.GRANT_EXPIRED, host.install(waiting, late)
    host.install(used := host.create(), spent)
    yield Code.GRANT_UNAVAILABLE, host.install(waiting, spent)
    yield Code.ALREADY_INVOKED, host.install(used, host.issue(policy))
    os.kill(crashed.pid, signal.SIGKILL)
    yield Code.GRANT_INSTALL_FAILED, host.install(crashed, host.issue(policy))
    upstream.reset()
    upstream.reply = Reply(wait=threading.Event())
    with ThreadPoolExecutor() as pool:
        in_flight = pool.submit(fetch, used, api)
        eventually(lambda: upstream.seen)
        host.ask("POST", f"/sandboxes/{used.id}/cancel")
        yield Code.EGRESS_CANCELLED, in_flight.result()
    yield Code.CANCELLED, fetch(used, api)
    yield Code.TIMEOUT, fetch(host.ready(policy, budgets={"deadlineSeconds": 0.1}), api)
    host.create()
    yield Code.ISOLATION_UNAVAILABLE, host.create()
    grant = host.issue(policy)
    os.kill(store.process.pid, signal.SIGSTOP)
    yield Code.GRANT_TIMEOUT, host.install(waiting, grant)
    yield Code.CLEANUP_FAILED, host.destroy(waiting)
    store.process.kill()
    yield Code.GRANT_STORE_UNAVAILABLE, host.issue(policy)


def of_calls(start_calls, upstream, api):
    port, other = upstream.port, f"other.test:{upstream.port}"
    extensions = {
        "x": (cli_for(port), {}),
        "changed": (manifest_for(port), {"sha256": "0" * 64}),
        "in_a_vm": (manifest_for(port), {"tier": "microvm"}),
        "unreviewed": (cli_for(port), {"reviewed": False}),
        "rated": (manifest_for(port, egress=[other]), {}),
        "application": (cli_for(port, {"identity": "application"}), {}),
        "wildcard": (cli_for(port, egress=["*.test"]), {}),
        "query": (cli_for(port, credential={"auth": ["query:key"]}), {}),
        "ungranted": (cli_for(port, {"credentialHosts": ["other.test"]}), {}),
        "several": (cli_for(port, egress=[api, other]), {}),
        "preamble": (cli_for(port, {"bootstrap": {"preamble": "login {{password}}"}}), {}),
    }
    clearance = {"levels": ["public", "secret"], "ratings": {"other.test": "secret"}}
    host = start_calls(
        extensions, sections={"launcher": MICROVM | {"attest": ["false"]}, "clearance": clearance}
    )
    upstream.reset()
    yield Code.NOT_SUPPORTED, host.call("x/none")
    yield Code.PROTOCOL_INVALID, host.shell("x", "echo no JSON")
    yield Code.ARTIFACT_HASH_MISMATCH, host.call("changed/do")
    yield Code.INVOCATION_BINDING_MISMATCH, host.call("x/do", run={"grant": host.grant_for("rated")})
    yield Code.ATTESTATION_REQUIRED, host.call("in_a_vm/do")
    yield Code.PLATFORM_SDK_UNAVAILABLE, host.call("x/platform")
    yield Code.FORBIDDEN, host.call("x/do", run={"tools": ["x/other"]})
    yield Code.CAPABILITY_NOT_CONFIGURED, host.cli("unreviewed")
    yield Code.CLI_NOT_CONFIGURED, host.cli("rated")
    yield Code.CLI_INVALID_INPUT, host.cli("x", input={"args": "one line"})
    yield Code.CLI_IDENTITY_NOT_CONFIGURED, host.cli("application")
    yield Code.CLI_NO_BINDABLE_CREDENTIAL, host.cli("wildcard")
    yield Code.CLI_QUERY_PARAM_CREDENTIAL, host.cli("query")
    yield Code.CLI_INVALID_CREDENTIAL_HOSTS, host.cli("ungranted")
    yield Code.CLI_CREDENTIAL_HOSTS_REQUIRED, host.cli("several")
    yield Code.CLI_DISALLOWED_PREAMBLE_PLACEHOLDER, host.cli("preamble")
    yield Code.EXEC_ACTION_CONFIRMATION_DECLINED, host.decide(host.cli("x", f"DELETE https://{api}/"), False)
    yield Code.CLI_CONFIRMATION_AFTER_WRITE, host.cli("x", f"PUT https://{api}/ x", f"DELETE https://{api}/")
    yield Code.EXEC_ACTION_EXECUTION_GRANT_REQUIRED, host.call("rated/do", run={"user": "ann"})
    host.call("rated/do", run={"turn": "1"})
    yield Code.POLICY_BLOCKED, host.call("x/do", run={"turn": "1"})

    script = f"send('POST', 'https://{api}/unknown', 'x'); time.sleep(60)"
    with ThreadPoolExecutor() as pool:
        pool.submit(host.call, "x/do", script, id="one")
        eventually(lambda: upstream.seen[-1].target == "/unknown")
        host.process.kill()
    # The same ledger, on a machine with no namespaces, no scale, a token, and the default tier for CLIs.
    options = {"sections": {"cli_tier": "microvm"}, "before": [sys.executable, "-c", NO_NAMESPACES]}
    token = {"EGRESS_BROKER_CONTROL_TOKEN": "a-control-token"}
    host = start_calls(
        {"x": extensions["x"]}, "--ledger", host.directory / "calls.db", environment=token, **options
    )
    yield Code.UNAUTHORIZED, host.call("x/do")
    host.http.headers["Authorization"] = "Bearer a-control-token"
    yield Code.EXEC_ACTION_EFFECT_UNKNOWN, host.call("x/do", script, id="one")
    yield Code.EXEC_ACTION_NOT_DISPATCHED, host.call("x/do", run={"turn": "1"})
    yield Code.CLI_ISOLATION_REQUIRED, host.cli("x")
    yield Code.MANAGED_EXECUTION_UNAVAILABLE, host.call("x/do")


@pytest.mark.skipif(sys.platform != "linux", reason="host needs Linux")
@pytest.mark.slow
def test_every_code_is_provoked(start, start_host, store, upstream, api, tmp_path, tmp_path_factory):
    with contextlib.ExitStack() as stack:

        def start_calls(*arguments, **options):
            host = CallHost(tmp_path_factory.mktemp("calls"), *arguments, **options)
            stack.callback(host.stop)
            return host

        answers = dict(at_the_proxy(start, upstream, api, tmp_path))
        answers |= of_sandboxes(start_host, store, upstream, api)
        answers |= of_calls(start_calls, upstream, api)
    assert {code: (answer.code, answer.status) for code, answer in answers.items()} == {
        code: (code.name, code.status) for code in Code
    }
    assert len(answers) == 58
