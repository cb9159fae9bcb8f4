"""OAuth 2 client credentials, GitHub App tokens, and token emulation."""

import base64
import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qsl

import pytest
from cryptography.hazmat.primitives.serialization import PrivateFormat

from tests.support.brokers import eventually, policy_for
from tests.support.client import fetch
from tests.support.providers import GitHub, OAuthServer, as_json, pem_of, rsa_key
from tests.support.tokens import AWKWARD, KEY
from tests.support.upstream import Reply

MINTED, PLAIN = ({"Authorization": f"Bearer scrydon_secret_{name}"} for name in ("app", "key"))


def with_app(port, app, **sections):
    key = {"from": {"env": "KEY"}, "hosts": ["api.test"]}
    return policy_for(port, credentials={"app": {"hosts": ["api.test"], **app}, "key": key}, **sections)


@pytest.fixture
def server(upstream):
    upstream.reply = OAuthServer()
    return upstream.reply


@pytest.fixture
def oauth(start, upstream, server):
    """The token endpoint is on other.test, which no rule allows."""

    def oauth(settings=(), app=(), host="serve", **sections):
        client = {"token_url": f"https://other.test:{upstream.port}/token", "client_id": "my:client"}
        app = {"from": {"env": "AWKWARD"}, "oauth2": client | dict(settings), **dict(app)}
        return start(with_app(upstream.port, app, **sections), host=host)

    return oauth


@pytest.mark.parametrize(("client_auth", "host"), [("basic", "serve"), ("body", "mitmdump")])
def test_one_token_is_minted_for_many_requests(oauth, server, api, client_auth, host):
    broker = oauth(
        {"client_auth": client_auth, "scope": ["a", "b"], "parameters": {"audience": "x&y"}}, host=host
    )
    assert not server.asked
    server.wait = 0.3
    with ThreadPoolExecutor(20) as pool:
        assert set(pool.map(lambda _: fetch(broker, api, headers=MINTED).status, range(40))) == {200}
    (asked,) = server.asked
    assert dict(parse_qsl(asked.body.decode())).items() >= {"scope": "a b", "audience": "x&y"}.items()
    assert ("authorization" in asked.headers) == (client_auth == "basic")
    assert broker.record(40)["credentials"] == ["app"]
    assert broker.metric('tokens_minted_total{credential="app",result="ok"}') == 1


def test_a_token_is_renewed_ahead_of_expiry_and_the_old_one_still_guarded(oauth, server, upstream, api):
    server.life, broker = 6, oauth()
    assert fetch(broker, api, headers=MINTED).status == 200
    server.wait = threading.Event()  # so the requests that follow cannot have waited for it
    eventually(lambda: fetch(broker, api, headers=MINTED).status != 200 or len(server.asked) == 2)
    first, second = server.tokens
    assert upstream.seen[-1].headers["authorization"] != f"Bearer {second}"
    server.wait.set()
    eventually(
        lambda: fetch(broker, api, headers=MINTED) and second in upstream.seen[-1].headers["authorization"]
    )
    assert {record["status"] for record in broker.records()} == {200}
    assert fetch(broker, api, path="/first", headers=MINTED).code == "RESPONSE_SECRET_BLOCKED"
    for secret in (first, second, AWKWARD):
        assert fetch(broker, api, "POST", body=base64.b64encode(secret.encode())).code == "DLP_BLOCKED"
        assert secret not in broker.log + broker.audit_file.read_text()


def test_a_response_that_began_earlier_is_searched_for_a_new_token(oauth, server, upstream, api):
    broker, minted = oauth(), threading.Event()

    def late_token():
        yield from (b"waiting\n", minted)
        yield f"{next(iter(server.tokens))}\n".encode()

    upstream.reply = lambda seen: Reply(late_token()) if seen.target == "/log" else server(seen)
    with ThreadPoolExecutor() as pool:
        log = pool.submit(fetch, broker, api, path="/log")
        eventually(lambda: upstream.seen)
        assert fetch(broker, api, headers=MINTED).status == 200
        minted.set()
        assert not log.result().complete or log.result().code
    assert next(iter(server.tokens)).encode() not in log.result().body


def test_a_revoked_token_is_replaced(oauth, server, api):
    server.life, broker = 8, oauth()
    fetch(broker, api, headers=MINTED)
    server.tokens.clear()
    assert [fetch(broker, api, headers=MINTED).status for _ in range(3)] == [401] * 3
    assert len(server.asked) == 1  # not at once, or a sandbox could mint at will
    time.sleep(0.9)
    assert [fetch(broker, api, headers=MINTED).status for _ in range(2)] == [401, 200]


def test_a_doubted_token_stays_if_no_other_can_be_had(oauth, server, upstream, api):
    server.life, broker = 8, oauth()
    fetch(broker, api, headers=MINTED)
    time.sleep(0.9)
    upstream.reply, server.override = (
        lambda seen: Reply(status=401) if seen.target == "/no" else server(seen),
        Reply(status=503),
    )
    assert [fetch(broker, api, path=path, headers=MINTED).status for path in ("/no", "/", "/")] == [
        401,
        200,
        200,
    ]
    assert len(server.asked) == 2


@pytest.mark.parametrize(
    ("answer", "words", "retryable"),
    [
        (as_json({"error": "invalid_client", "error_description": f"{AWKWARD} is wrong"}, 401), "401 (invalid_client: [bound_secret] is", False),
        (Reply(b"<html>", {"Retry-After": "7"}, 429), "answered 429", True),
        (Reply(b"", {"Location": "https://denied.test/token"}, 307), "answered 307", False),
        (Reply(b"<html>"), "not JSON with a token", True),
        (as_json({"access_token": "one line\r\nX-Second: line"}), "several lines", True),
        (as_json({"access_token": "long enough", "expires_in": "0"}), "has expired", True),
        (Reply([b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n{"], raw=True), "closed the connection", True),
    ],
    ids=range(7),
)  # fmt: skip
def test_a_failed_mint_denies_only_those_that_need_it(oauth, server, upstream, api, answer, words, retryable):
    server.override, broker = answer, oauth()
    answers = [fetch(broker, api, headers=MINTED) for _ in range(3)]
    assert {(each.code, each.json()["metadata"]["retryable"]) for each in answers} == {
        ("CONTEXT_INVALID", retryable)
    }
    assert (len(upstream.seen), answers[0].headers["x-egress-sent"]) == (1, "false")
    assert words in broker.record(3)["planeReason"] and AWKWARD not in broker.log
    assert answers[0].headers.get("retry-after") == ("7" if "429" in words else "1" if retryable else None)
    fetch(broker, api, headers=PLAIN)
    assert upstream.seen[-1].headers["authorization"] == f"Bearer {KEY}"


@pytest.mark.parametrize(
    ("status", "headers", "wait"),
    [
        (503, {"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"}, 3600),
        (403, {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "4102444800"}, 3600),
        (403, {"X-RateLimit-Remaining": "9", "X-RateLimit-Reset": "4102444800"}, 0),
    ],
    ids=["a date", "GitHub's rate limit", "a refusal within that limit"],
)
def test_a_pause_that_the_token_endpoint_asks_for_is_kept(oauth, server, api, status, headers, wait):
    server.override = Reply(b"", headers, status)
    answer = fetch(oauth(), api, headers=MINTED)
    assert answer.json()["metadata"]["retryable"] == bool(wait)
    assert int(answer.headers.get("retry-after", 0)) == pytest.approx(wait, abs=60)


def test_a_token_endpoint_that_hangs_stalls_no_others(oauth, server, api):
    server.wait, broker = threading.Event(), oauth(limits={"connect_timeout": "1s"})
    assert fetch(broker, api, headers=MINTED).code == "CONTEXT_INVALID"
    assert fetch(broker, api, headers=PLAIN).code is None
    server.wait.set()
    assert (fetch(broker, api, headers=MINTED).status, len(server.asked)) == (200, 1)


@pytest.mark.parametrize(
    ("sections", "words"),
    [({"deny": ["other.test"]}, "deny rule"), ({"network": {"allow_private": []}, "allow": [{"host": "*.test:PORT", "allow_private": True}]}, "is loopback")],
)  # fmt: skip
def test_a_token_endpoint_is_vetted(oauth, upstream, api, sections, words):
    broker = oauth(**json.loads(json.dumps(sections).replace("PORT", str(upstream.port))))
    assert fetch(broker, api, headers=MINTED).code == "CONTEXT_INVALID"
    assert words in broker.record()["planeReason"] and not upstream.connections


def test_a_signed_token_may_be_long_and_its_signature_is_guarded(oauth, server, api):
    signature = "s1gn" + KEY[::-1]
    token = server.issue(f"eyJhbGciOiJSUzI1NiJ9.{'eyJ4' * 1500}.{signature}")
    server.override, broker = as_json({"access_token": token}), oauth()
    assert fetch(broker, api, headers=MINTED).status == 200
    assert fetch(broker, api, path="/first", headers=MINTED).code == "RESPONSE_SECRET_BLOCKED"
    assert fetch(broker, api, path=f"/{signature}").code == "DLP_BLOCKED"


def in_sandbox(broker, script):
    done = subprocess.run(
        [sys.executable, "-c", script], env=broker.client_environment(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_an_sdk_that_logs_in_gets_a_placeholder(oauth, server, upstream, api):
    login = f"https://other.test:{upstream.port}"
    broker = oauth(app={"emulate": [f"{login}/*/token"], "alias": "tok_{32}"})
    script = f"""
import os, oauthlib.oauth2, requests_oauthlib
session = requests_oauthlib.OAuth2Session(client=oauthlib.oauth2.BackendApplicationClient("id"))
token = session.fetch_token("{login}/tenant/token", client_secret=os.environ["AWKWARD"])
print(token["access_token"][:12], session.get("https://{api}/").json())"""
    assert in_sandbox(broker, script) == "tok_22222222 {'name': 'demo'}"
    assert [seen.target for seen in upstream.seen] == ["/token", "/"]
    assert (broker.records()[0]["emulated"], broker.records()[0]["credentials"]) == ("app", [])
    assert fetch(broker, login[8:], "POST", "/tenant/other").code == "EGRESS_DENIED"
    assert fetch(broker, login[8:], "DELETE", "/tenant/token").code == "EGRESS_DENIED"


@pytest.fixture
def github(start, upstream, api, tmp_path):
    upstream.reply = GitHub()

    def github(pem, **more):
        (tmp_path / "app.pem").write_text(pem, newline="")
        settings = {"app_id": "Iv1.abc", "installation_id": 42, "api_url": f"https://{api}/api/v3/"}
        settings |= {"repositories": ["demo"], "permissions": {"contents": "read"}}
        app = {"from": {"file": "app.pem"}, "github_app": settings, **more}
        return start(with_app(upstream.port, app), directory=tmp_path)

    return github


@pytest.mark.parametrize("saved", ["as given", "pkcs8", "windows", "escaped"])
def test_a_github_app(github, upstream, api, saved):
    pem = pem_of(rsa_key(), PrivateFormat.PKCS8) if saved == "pkcs8" else pem_of(rsa_key())
    broker = github(pem.replace("\n", {"windows": "\r\n", "escaped": "\\n"}.get(saved, "\n")))
    assert [fetch(broker, api, headers=MINTED).status for _ in range(2)] == [200, 200]
    (asked,) = upstream.reply.asked
    assert json.loads(asked.body) == {"repositories": ["demo"], "permissions": {"contents": "read"}}
    for secret in (asked.headers["authorization"], pem.splitlines()[-5], next(iter(upstream.reply.tokens))):
        assert fetch(broker, api, "POST", body=secret.encode()).code == "DLP_BLOCKED"
        assert broker.records()[-1]["findings"][0]["detector"] == "bound_secret"


def test_a_wrong_app_key_can_be_replaced(github, api, tmp_path):
    broker = github(pem_of(rsa_key("other")))
    assert fetch(broker, api, headers=MINTED).code == "CONTEXT_INVALID"
    assert "could not be decoded" in broker.record()["planeReason"]
    (tmp_path / "app.pem").write_text(pem_of(rsa_key()))
    eventually(lambda: fetch(broker, api, headers=MINTED).status == 200)


def test_pygithub_logs_in_as_an_app_with_any_key(github, upstream, api):
    broker = github(pem_of(rsa_key()), emulate=[f"https://{api}/api/v3/app/installations/*/access_tokens"])
    script = f"""
import github
auth = github.Auth.AppAuth(1, {pem_of(rsa_key("other"))!r}).get_installation_auth(7)
print(github.Github(auth=auth, base_url="https://{api}/api/v3").get_repo("me/demo").name, auth.token)"""
    assert in_sandbox(broker, script) == "demo scrydon_secret_app"
    assert len(upstream.reply.asked) == 1
