"""Minted and rotating credentials, in grants and in the base policy."""

import os

import pytest

from tests.support.brokers import eventually
from tests.support.client import fetch
from tests.support.hosts import BEARER, grant_policy
from tests.support.providers import OAuthServer
from tests.support.tokens import AWKWARD, KEY


def sent(sandbox, upstream):
    answer = fetch(sandbox, f"api.test:{upstream.port}", headers=BEARER)
    return answer.code or upstream.seen[-1].headers["authorization"].removeprefix("Bearer ")


def test_a_grant_mints_but_not_at_a_private_address(start_host, upstream, api):
    upstream.reply = OAuthServer()
    host = start_host(
        base={
            "deny": ["denied.test"],
            "network": {"hosts": {"api.test": "127.0.0.1", "denied.test": "127.0.0.1"}},
        }
    )
    outcomes = []
    for name in ("api.test", "denied.test", "127.0.0.2"):
        client = {"token_url": f"https://{name}:{upstream.port}/token", "client_id": "my:client"}
        sandbox = host.ready(
            grant_policy(upstream.port, credentials={"key": {"hosts": ["api.test"], "oauth2": client}}),
            AWKWARD,
        )
        outcomes.append(sent(sandbox, upstream))
    assert outcomes == [*upstream.reply.tokens, "CONTEXT_INVALID", "CONTEXT_INVALID"]
    assert "is loopback" in host.record(3)["planeReason"]


def test_a_base_secret_rotates_in_running_sandboxes(start_host, upstream, policy, tmp_path):
    (secret := tmp_path / "secret").write_text(KEY)
    host = start_host(base={"credentials": {"key": {"from": {"file": str(secret)}, "hosts": ["api.test"]}}})
    shared, own = host.ready(policy, None), host.ready(policy, "a-secret-of-its-own")
    host.refresh()
    eventually(lambda: "reloaded" in host.log)
    secret.write_text("the-second-value")
    eventually(lambda: sent(shared, upstream) == "the-second-value")
    for sandbox in (shared, own, host.ready(policy, None)):
        assert fetch(sandbox, f"api.test:{upstream.port}", path=f"/{KEY}").code == "DLP_BLOCKED"
    secret.unlink()
    eventually(lambda: sent(shared, upstream) == "CONTEXT_INVALID")
    eventually(lambda: sent(host.ready(policy, None), upstream) == "CONTEXT_INVALID")
    assert sent(own, upstream) == "a-secret-of-its-own"


def test_a_slow_command_does_not_hold_up_a_grant(start_host, upstream, policy, tmp_path):
    (secret := tmp_path / "secret").write_text(KEY)
    host = start_host(
        base={"credentials": {"key": {"from": {"command": ["cat", str(secret)]}, "hosts": ["api.test"]}}}
    )
    secret.unlink()
    os.mkfifo(secret)
    sandbox = host.ready(policy, None)
    assert sent(sandbox, upstream) == "CONTEXT_INVALID"
    secret.write_text("the-late-value")
    eventually(lambda: sent(sandbox, upstream) == "the-late-value")


@pytest.mark.parametrize(
    ("asked", "code"),
    [
        ({"key": {"methods": ["HEAD"], "paths": ["/a"], "limits": {"requests": 9}, "stamp": True}}, None),
        ({"key": {"methods": ["POST"]}}, "GRANT_INVALID"),
        ({"key": {"paths": ["/**"]}}, "GRANT_INVALID"),
        ({"key": {"oauth2": {"token_url": "https://other.test/", "client_id": "a"}}}, "GRANT_INVALID"),
        ({"key": {"hosts": ["api.test:1"]}}, "GRANT_INVALID"),
        ({"key": {"auth": ["bearer"]}}, "GRANT_INVALID"),  # another account could then go in X-Account
        ({"own": {}}, "GRANT_INVALID"),
    ],
    ids=range(7),
)
def test_a_grant_can_only_narrow(start_host, upstream, api, asked, code):
    key = {
        "from": {"env": "KEY"},
        "hosts": ["api.test"],
        "methods": ["GET"],
        "paths": ["/a", "/b"],
        "auth": ["bearer", "header:X-Account"],
        "exclusive": True,
    }
    host = start_host(
        base={"credentials": {"key": key | {"limits": {"requests": 1}}}}, environment={"KEY": KEY}
    )
    policy = grant_policy(
        upstream.port, credentials={name: {"hosts": ["api.test"], **more} for name, more in asked.items()}
    )
    secrets = {"own": "another-account"} if "own" in asked else {}
    assert host.ask("POST", "/grants", {"policy": policy, "secrets": secrets}).code == code
    if not code:
        sandbox = host.ready(policy, None)
        assert [fetch(sandbox, api, "HEAD", "/a").status for _ in range(2)] == [200, 429]


def test_a_grant_narrows_paths_within_a_wildcard(start_host, upstream, api):
    key = {"from": {"env": "KEY"}, "hosts": ["api.test"], "paths": ["/repos/**", "/users/*"]}
    host = start_host(base={"credentials": {"key": key}}, environment={"KEY": KEY})

    def asking(*paths):
        return grant_policy(upstream.port, credentials={"key": {"hosts": ["api.test"], "paths": list(paths)}})

    sandbox = host.ready(asking("/repos/acme/**", "/users/**"), None)
    for path in ("/repos/acme/web", "/repos/other/web", "/users/ann", "/users/ann/keys", "/users"):
        fetch(sandbox, api, path=path, headers=BEARER)
    assert [seen.target for seen in upstream.seen] == ["/repos/acme/web", "/users/ann"]
    refused = host.issue(asking("/orgs/acme"), None)
    assert (refused.code, "check its paths" in str(refused)) == ("GRANT_INVALID", True)
