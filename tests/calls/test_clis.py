"""Declared command-line tools, and the approval of what they would destroy."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.brokers import eventually
from tests.support.calls import ALL, MICROVM, cli_for
from tests.support.providers import OAuthServer
from tests.support.tokens import AWKWARD, KEY
from tests.support.upstream import CUT, Reply


def sent(upstream):
    return [f"{seen.method} {seen.target}" for seen in upstream.seen]


@pytest.fixture
def host(start_calls, upstream):
    requests = [
        {"methods": ["POST"], "paths": ["/search"], "effect": "read"},
        {"methods": ["POST"], "paths": ["/*/purge"], "effect": "destructive"},
        {"methods": ["DELETE"], "paths": ["/drafts/*"], "effect": "write"},
    ]
    return start_calls(
        {"x": (cli_for(upstream.port, {"requests": requests, "varyingHeaders": ["X-Run-*"]}), {})}
    )


def test_a_cli_is_stamped_and_given_its_input(host, upstream, api):
    answer = host.cli("x", f"GET https://{api}/", "stdin", stdin="typed; $(in)")
    assert answer.output == {"exitCode": 0, "stdout": "ok\ntyped; $(in)\n"}
    assert upstream.seen[0].headers["authorization"] == f"Bearer {KEY}"
    failed = host.cli("x", f"GET https://{api}/", f"GET https://{api}/?access_token=another-accounts-token")
    assert (failed.code, failed.output) == ("CREDENTIAL_PLACEMENT_DENIED", {"exitCode": 1, "stdout": "ok\n"})
    assert "HTTPError" in host.record_of(failed)["log"]


def test_a_cli_logs_in_as_an_application_in_a_microvm(start_calls, upstream, api):
    upstream.reply, login = OAuthServer(), f"https://other.test:{upstream.port}/token"
    preamble = f'python3 program.py cli "POST {login} id={{{{clientId}}}}" | grep {{{{ credential }}}}\nexport AT={{{{endpoint}}}}/v2'
    cli = {
        "identity": "application",
        "emulate": [login],
        "endpointEnv": "URL",
        "bootstrap": {"preamble": preamble},
    }
    credential = {"from": {"env": "AWKWARD"}, "oauth2": {"token_url": login, "client_id": "my:client"}}
    settings = {"tier": "microvm", "credential": credential, "endpoints": [f"https://{api}/"]}
    extensions = {"x": (cli_for(upstream.port, cli, egress=[]), settings)}
    host = start_calls(
        extensions, sections={"launcher": MICROVM, "cli_tier": "microvm"}, environment={"AWKWARD": AWKWARD}
    )
    assert host.cli("x", "GET $URL/a", "GET $AT/b").output["stdout"] == '{"name": "demo"}\n' * 2
    assert sent(upstream) == ["POST /token", "GET /a", "GET /v2/b"]


def test_approval_runs_it_again_for_that_one_request(host, upstream, api):
    steps = [
        f"POST https://{api}/search q",
        f"-DELETE https://{api}/items/1?hard=1",
        f"-PUT https://{api}/after x",
    ]
    held = host.cli("x", *steps)
    assert (held.status, held.code, held.pending["url"], sent(upstream)) == (
        202,
        None,
        f"https://{api}/items/1?hard=1",
        ["POST /search"],
    )
    stale = host.ask(
        "POST", f"/calls/{held.metadata['callId']}/decision", {"approve": True, "request": "another"}
    )
    assert (stale.pending, len(upstream.seen)) == (held.pending, 1)
    done = host.decide(held)
    assert sent(upstream)[1:] == ["POST /search", "DELETE /items/1?hard=1", "PUT /after"]
    assert (done.success, host.decide(held).metadata, len(upstream.seen)) == (True, done.metadata, 4)
    assert [record.get("approved") for record in host.records() if record["method"] == "DELETE"] == [
        None,
        True,
    ]


def test_an_approval_does_not_cover_a_second_request_or_a_changed_one(host, upstream, api):
    twice = host.decide(host.cli("x", *[f"DELETE https://{api}/1"] * 2))
    assert (twice.code, sent(upstream)) == ("CLI_CONFIRMATION_AFTER_WRITE", ["DELETE /1"])
    upstream.reset()
    held = host.cli("x", f"POST https://{api}/a/purge in=$PWD")  # which is another folder each time
    again = host.decide(held)
    assert again.pending["body"] != held.pending["body"] and not upstream.seen


def test_an_approval_covers_every_header_but_those_known_to_vary(host, upstream, api):
    held = host.cli("x", "+Content-Profile:$PWD", f"DELETE https://{api}/1 body")
    assert held.pending["headers"].keys() == {
        "accept-encoding",
        "connection",
        "content-profile",
        "content-type",
    }
    again = host.decide(held)
    assert again.pending["headers"] != held.pending["headers"] and not upstream.seen
    varying = host.cli("x", "+X-Request-Id:$PWD", "+X-Run-Folder:$PWD", f"DELETE https://{api}/1")
    assert (host.decide(varying).success, sent(upstream)) == (True, ["DELETE /1"])


def test_declining_and_what_counts_as_destructive(host, upstream, api):
    for step in (
        "DELETE /1",
        "POST /a/PURGE/ x",
        "POST /a/b/%2e%2e/purge x",
        "POST /1?_method=DELETE x",
        "POST /1 a=1&_method=delete",
        "POST /1 _%6dethod=delete",
        'POST /1 {"\\u005fmethod" : "delete"}',
        'POST /1 Content-Disposition: form-data; name="_method"',
    ):
        kind = "application/json" if "{" in step else "multipart/form-data" if "name=" in step else ""
        held = host.cli(
            "x",
            *[f"+Content-Type:{kind}"] * bool(kind),
            step.replace(" /", f" https://{api}/", 1),
            id=step.replace("/", "").replace("?", "").replace("%", ""),
        )
        assert host.decide(held, False).code == host.decide(held).code == "EXEC_ACTION_CONFIRMATION_DECLINED"
    assert not upstream.seen
    after = host.cli("x", f"DELETE https://{api}/drafts/1", f"DELETE https://{api}/1")
    assert (after.code, hasattr(after, "pending"), sent(upstream)) == (
        "CLI_CONFIRMATION_AFTER_WRITE",
        False,
        ["DELETE /drafts/1"],
    )


def test_an_execution_grant_lasts_until_approval_and_stays_out_of_the_ledger(host, upstream, api):
    grant = host.grant_for("x", secrets={"account": "the-users-own-token"})
    held = host.cli("x", f"DELETE https://{api}/1", run={"grant": grant})
    assert not any(b"users-own" in file.read_bytes() for file in host.directory.glob("calls.db*"))
    assert (
        host.decide(held).success
        and upstream.seen[0].headers["authorization"] == "Bearer the-users-own-token"
    )


def test_where_the_credential_may_go(start_calls, upstream, api):
    other, port = f"other.test:{upstream.port}", upstream.port
    invalid, login = "CLI_INVALID_CREDENTIAL_HOSTS", ["https://other.test/token"]
    cases = {
        "named": ({"credentialHosts": ["api.test"]}, [api, other], [], None),
        "beside_an_endpoint": ({}, [api], [f"https://{other}"], None),
        "only_an_endpoint": ({}, ["*.cdn.test", ], [f"https://{api}"], None),
        "several": ({}, [api, other], [], "CLI_CREDENTIAL_HOSTS_REQUIRED"),
        "ungranted": ({"credentialHosts": ["denied.test"]}, [api], [], invalid),
        "wildcard": ({"credentialHosts": ["*.test"]}, ["*.test"], [], invalid),
        "twice": ({"credentialHosts": ["api.test", "API.test"]}, [api], [], invalid),
        "emulated": ({"credentialHosts": ["other.test"], "emulate": login}, [api, other], [], invalid),
        "only_a_wildcard": ({}, ["*.test"], [], "CLI_NO_BINDABLE_CREDENTIAL"),
        "no_endpoint": ({"endpointEnv": "URL"}, [api], [], "CLI_NO_BINDABLE_CREDENTIAL"),
        "two_endpoints": ({"endpointEnv": "URL"}, [], [f"https://{api}", f"https://{other}"], "CLI_NO_BINDABLE_CREDENTIAL"),
        **{
            f"preamble{number}": ({"bootstrap": {"preamble": text}}, [api], [], "CLI_DISALLOWED_PREAMBLE_PLACEHOLDER")
            for number, text in enumerate(["echo {{secret}}", "echo {{credential", "echo {{clientId}}", "echo scrydon_secret_base"])
        },
    }  # fmt: skip
    host = start_calls(
        {
            name: (cli_for(port, cli, egress=egress), {"endpoints": ends})
            for name, (cli, egress, ends, _) in cases.items()
        }
    )
    codes = {name: host.cli(name, f"GET https://{api}/", f"-GET https://{other}/").code for name in cases}
    assert codes == {name: case[3] for name, case in cases.items()}
    assert {(seen.headers["host"], "authorization" in seen.headers) for seen in upstream.seen} == {
        (api, True),
        (other, False),
    }


def test_a_get_with_an_effect_is_never_repeated(start_calls, upstream, api):
    cli = {"requests": [{"methods": ["GET"], "paths": ["/wipe"], "effect": "destructive"}]}
    host = start_calls({"x": (cli_for(upstream.port, cli), {})})
    upstream.reply = lambda seen: CUT if seen.target == "/wipe" else Reply()
    answer = host.decide(host.cli("x", f"GET https://{api}/", f"GET https://{api}/wipe"))
    assert (answer.code, answer.metadata["retryable"]) == ("EGRESS_FAILED", False)
    assert sent(upstream).count("GET /wipe") == 1


def test_a_write_whose_record_died_with_its_worker_is_not_retryable(host, upstream, api):
    upstream.reply = Reply(wait=threading.Event())
    with ThreadPoolExecutor() as pool:
        running = pool.submit(host.cli, "x", f"POST https://{api}/ x")
        eventually(lambda: upstream.seen)
        os.kill(host.ask("GET", "/sandboxes").sandboxes[0]["pid"], signal.SIGKILL)
    assert (running.result().code, running.result().metadata["retryable"]) == ("EGRESS_UNAVAILABLE", False)


def test_a_grants_budgets_cover_what_is_sent_and_how_long_it_runs(host, upstream, api):
    grant = host.grant_for("x", budgets={"requests": 1})
    held = host.cli("x", f"DELETE https://{api}/1 body", run={"grant": grant}, id="{braces}")
    assert host.decide(held).success and sent(upstream) == ["DELETE /1"]
    grant = host.grant_for("x", budgets={"deadlineSeconds": 0.3})
    assert "TIMEOUT" in host.call("x/do", "import time; time.sleep(20)", run={"grant": grant}).code


def test_a_batch_waits_at_a_held_call(host, upstream, api):
    calls = {
        method: {
            "id": method,
            "cli": "x/tk",
            "input": {"args": [f"{method} https://{api}/1"]},
            "run": ALL | {"turn": "t"},
        }
        for method in ("DELETE", "PUT")
    }
    first = host.http.post("/v1/batches", json={"calls": calls}).json()
    assert (first["pending"], first["errors"], upstream.seen) == (
        ["DELETE"],
        ["PUT: TOOL_VENDOR_CANCELLED"],
        [],
    )
    decision = {"approve": True, "request": first["results"]["DELETE"]["pending"]["request"]}
    host.ask("POST", "/calls/DELETE/decision", decision)
    assert host.http.post("/v1/batches", json={"calls": calls}).json()["failedNodes"] == 0
    assert sent(upstream) == ["DELETE /1", "PUT /1"]
