"""`broker.client`: against a real host, and its retries against a scripted server."""

import asyncio
import contextlib
import inspect
import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from broker import client as api_client
from broker.client import AsyncClient, Client, Run, transport
from broker.codes import Code, Denial
from tests.support.brokers import eventually
from tests.support.calls import cli_for, manifest_for
from tests.support.hosts import DOCUMENT, grant_policy
from tests.support.providers import as_json
from tests.support.tokens import KEY
from tests.support.upstream import CA, CUT, Reply

RUN = Run(["*"])


def test_every_route_and_what_hooks_see(start_calls, upstream, api):
    manifest = cli_for(upstream.port, hooks={"options": manifest_for(0)["tools"]["do"]})
    host, views = start_calls({"x": (manifest, {})}), []
    with Client(
        f"unix:{host.socket}", token="a-control-token", on_request=views.append, on_response=views.append
    ) as client:
        sandbox = client.create_sandbox("127.0.0.1:0")["id"]
        grants = [
            client.issue_grant(grant_policy(upstream.port), secrets={"key": KEY}, requests=5)["id"]
            for _ in range(2)
        ]
        assert (
            client.install_grant(sandbox, grants[0])["state"] == client.sandbox(sandbox)["state"] == "ready"
        )
        client.revoke_grant(grants[1])
        assert [client.cancel_sandbox(sandbox)["state"], client.destroy_sandbox(sandbox)["state"]] == [
            "cancelled",
            "destroyed",
        ]
        assert (client.sandboxes(), client.classify("a/b c", "public")) == ([], "public")

        grants.append(client.issue_grant(artifact=host.digests["x"])["id"])
        done = client.call(
            "x/do", {"do": "output = 'a private result'"}, run=Run(["x/*"], grant=grants[2]), call_id="a/1?"
        )
        assert (done.is_error, done.text, client.result("a/1?"), client.cancel_call("a/1?")) == (
            False,
            "a private result",
            done,
            False,
        )
        assert [
            client.hook(f"x/{name}", {"do": "output = 1"}, run=RUN, optional=True).output
            for name in ("options", "none")
        ] == [1, {}]
        held = client.cli("x/tk", [f"DELETE https://{api}/1"], run=RUN)
        assert "waiting for a person" in held.text
        assert client.decide(held.call_id, held.pending["request"], approve=True).output["exitCode"] == 0
        batch = client.batch({"a": {"tool": "x/do"}, "b": {"tool": "x/do", "run": Run([])}}, run=RUN)
        assert (batch.failed_nodes, batch.errors, batch.results["a"].is_error) == (1, ["b: FORBIDDEN"], False)
    assert not [secret for secret in (KEY, "a-control-token", "private", *grants) if secret in str(views)]
    shapes = {
        (
            view.method.lower(),
            "/".join("{id}" if n == 3 else part for n, part in enumerate(view.path.split("/"))),
        )
        for view in views
    }
    assert shapes == {(method, path) for path, methods in DOCUMENT["paths"].items() for method in methods}
    assert {
        name for name, _ in inspect.getmembers(AsyncClient, inspect.iscoroutinefunction) if name[0] != "_"
    } <= set(dir(Client))


def test_a_tools_failure_is_data_and_the_rest_raises(start_calls, upstream, api):
    port = upstream.port
    extensions = {
        "x": (manifest_for(port), {"policy": {"limits": {"requests": 0}}}),
        "bare": (manifest_for(port), {"credential": {}}),
    }
    host = start_calls(extensions | {"changed": (manifest_for(port), {"sha256": "0" * 64})})
    with Client(f"unix:{host.socket}") as client:
        failed = client.call(
            "x/do", {"do": "raise egress_tool.Failure('raw', 429, 'slow_down', 1.5)"}, run=RUN
        )
        assert (failed.is_error, failed.retry_after) == (True, 2)
        assert failed.text.endswith(
            "unexpectedly. The provider answered 429 slow_down. Wait 2 seconds before another try."
        )
        for kind, status, arguments in [
            (api_client.AuthError, 403, {"run": Run([])}),
            (api_client.ValidationError, 400, {"tool": "no slash"}),
            (api_client.ValidationError, 0, {"call_id": ""}),
            (api_client.ValidationError, 0, {"input": {1, 2}}),
            (api_client.NotFoundError, 404, {"tool": "x/none"}),
            (api_client.QuotaError, 429, {"input": {"do": f"send('GET', 'https://{api}/')"}}),
            (api_client.NotConnectedError, 403, {"tool": "bare/do"}),
            (api_client.ConfigurationError, 409, {"tool": "changed/do"}),
        ]:
            with pytest.raises(kind) as raised:
                client.call(**{"tool": "x/do", "input": {}, "run": RUN} | arguments)
            error = raised.value
            assert (
                error.status,
                bool(error.request_id),
                bool(error.details),
                Code.parse(error.code).text,
            ) == (status, bool(status), bool(status), error.code)
    with (
        pytest.raises(api_client.ConnectionError) as raised,
        Client("unix:/no/such/socket", retries=0) as client,
    ):
        client.sandboxes()
    assert raised.value.status == 0
    for address in ("http://127.0.0.1:1", "https://127.0.0.1:1", "control"):
        with pytest.raises(api_client.ConfigurationError):
            Client(address)


@pytest.mark.parametrize("call_id", [None, "one"])
def test_cancelling_stops_the_tool(start_calls, upstream, api, call_id):
    host, script, cancel = (
        start_calls(),
        {"do": f"send('GET', 'https://{api}/'); time.sleep(60)"},
        threading.Event(),
    )
    with Client(f"unix:{host.socket}") as client, ThreadPoolExecutor() as pool:
        running = pool.submit(client.until(cancel).call, "x/do", script, run=RUN, call_id=call_id)
        eventually(lambda: upstream.seen)
        cancel.set()
        assert isinstance(running.exception(), api_client.CancelledError)

    async def give_up():
        async with AsyncClient(f"unix:{host.socket}") as client:
            task = asyncio.create_task(client.call("x/do", script, run=RUN, call_id=call_id and "two"))
            await asyncio.to_thread(eventually, lambda: len(upstream.seen) == 2)
            task.cancel()
            await task

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(give_up())
    eventually(
        lambda: [r.get("code") for r in host.records() if r["method"] == "CALL"] == [Code.CANCELLED.text] * 2
    )


def test_a_cancelled_batch_starts_no_further_call(start_calls, upstream, api):
    host, script = start_calls(), {"do": f"send('GET', 'https://{api}/'); time.sleep(60)"}
    calls = {node: {"tool": "x/do", "input": script, "call_id": node} for node in "ab"}
    with Client(f"unix:{host.socket}") as client, ThreadPoolExecutor() as pool:
        running = pool.submit(
            client.until(cancel := threading.Event()).batch, calls, run=Run(["*"], turn="t")
        )
        eventually(lambda: upstream.seen)
        cancel.set()
        assert isinstance(running.exception(), api_client.CancelledError)
        with pytest.raises(TypeError):
            client.call("x/do", run=RUN)
        client.call("x/do", {}, run=RUN)
        with pytest.raises(api_client.CancelledError) as raised:
            client.result("b")
    assert (raised.value.details.get("dispatched"), len(upstream.seen)) == (None, 1)


def refusal(code, **more):
    envelope = Denial(code, "").envelope(True)
    return as_json(envelope | {"metadata": envelope["metadata"] | more}, code.status)


@pytest.fixture
def scripted(upstream, tmp_path, monkeypatch):
    monkeypatch.setattr(transport, "_FIRST_PAUSE", 0.01)
    (tmp_path / "ca.pem").write_bytes(CA.pem)
    with Client(
        f"https://127.0.0.1:{upstream.port}", token="a-control-token", ca_file=str(tmp_path / "ca.pem")
    ) as client:
        yield client


@pytest.mark.parametrize(
    ("reply", "tries"),
    [
        *((Reply(b"<html>", status=status), 3) for status in (429, 502, 503, 504)),
        (Reply(wait=CUT), 3),
        (refusal(Code.GRANT_STORE_UNAVAILABLE), 3),
        (Reply(b"<html>", status=500), 1),
        (refusal(Code.EGRESS_BUDGET_EXHAUSTED), 1),
        (refusal(Code.POLICY_BLOCKED, retryable=True), 1),
        (refusal(Code.EXEC_ACTION_EFFECT_UNKNOWN), 1),
        (refusal(Code.ATTESTATION_REQUIRED, stored=True), 1),
        (refusal(Code.ISOLATION_UNAVAILABLE, retryAfter=3600), 1),
    ],
    ids=range(12),
)
def test_what_is_retried(scripted, upstream, reply, tries):
    upstream.reply = reply
    repeatable = [
        lambda: scripted.call("x/do", {}, run=RUN, call_id="1"),
        scripted.sandboxes,
        lambda: scripted.batch({"a": {"tool": "x/do", "call_id": "1"}}, run=RUN),
    ]
    others = [
        lambda: scripted.call("x/do", {}, run=RUN, idempotency_key="1"),
        lambda: scripted.issue_grant("version: 1"),
        lambda: scripted.batch({"a": {"tool": "x/do"}}, run=RUN),
    ]
    for request in repeatable + others:
        upstream.seen.clear()
        with pytest.raises(api_client.BrokerError) as raised:
            request()
        assert len(upstream.seen) == (tries if request in repeatable else 1)
    assert isinstance(raised.value, api_client.RateLimitError) == (
        reply.body == b"<html>" and reply.status == 429
    )


def test_it_waits_at_least_retry_after(scripted, upstream):
    replies, times = [Reply(b"", {"Retry-After": "1"}, 429), as_json({"sandboxes": []})], []
    upstream.reply = lambda _: times.append(time.monotonic()) or replies.pop(0)
    assert scripted.sandboxes() == [] and times[1] - times[0] >= 1
    assert upstream.seen[0].headers["authorization"] == "Bearer a-control-token"


def test_broken_tls_after_the_handshake_is_a_connection_error(tmp_path):
    (tmp_path / "ca.pem").write_bytes(CA.pem)
    context = CA.context("127.0.0.1")

    def garble(listener):
        with context.wrap_socket(listener.accept()[0], server_side=True) as connection:
            connection.recv(65536)
            os.write(connection.fileno(), b"this is no TLS record")

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        pool.submit(garble, listener)
        address = f"https://127.0.0.1:{listener.getsockname()[1]}"
        client = Client(address, token="a-control-token", ca_file=str(tmp_path / "ca.pem"), retries=0)
        with client, pytest.raises(api_client.ConnectionError, match="SSL"):
            client.sandboxes()


def test_closing_leaves_no_other_thread_waiting():
    def ask(client, asked):
        with contextlib.suppress(api_client.ConfigurationError):  # it is closed
            while True:
                with contextlib.suppress(api_client.ConnectionError, api_client.CancelledError):
                    client.sandboxes()
                asked.set()

    for _ in range(10):
        with Client("unix:/no/such/socket", retries=0) as client:
            asked = threading.Event()
            threads = [threading.Thread(target=ask, args=(client, asked), daemon=True) for _ in range(4)]
            for thread in threads:
                thread.start()
            assert asked.wait(30)
        for thread in threads:
            thread.join(10)
            assert not thread.is_alive()
