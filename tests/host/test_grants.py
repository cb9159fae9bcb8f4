"""What a grant may say, and that it is redeemed once: in the embedded store, and in a real server."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.support.brokers import eventually
from tests.support.client import fetch
from tests.support.hosts import BEARER, STORE_KEY, grant_policy
from tests.support.tokens import KEY, TOKEN


@pytest.fixture(params=["embedded", "shared"])
def hosts(request, start_host):
    """Two that share their grants, or one twice."""
    if request.param == "embedded":
        return [start_host()] * 2
    return [start_host(*request.getfixturevalue("store").options, environment=STORE_KEY) for _ in range(2)]


@pytest.mark.slow
def test_a_grant_is_redeemed_once_under_a_race(hosts, api, policy):
    sandboxes = [(host, host.create()) for host in hosts for _ in range(6)]
    with ThreadPoolExecutor(len(sandboxes)) as pool:
        for _ in range(3):
            grant = hosts[0].issue(policy)
            codes = list(pool.map(lambda pair, grant=grant: pair[0].install(pair[1], grant).code, sandboxes))
            assert sorted(codes, key=str) == ["GRANT_UNAVAILABLE"] * (len(codes) - 1) + [None]
            assert fetch(sandboxes.pop(codes.index(None))[1], api, headers=BEARER).code is None
    assert {fetch(sandbox, api).code for _, sandbox in sandboxes} == {"BROKER_NOT_READY"}


def test_a_sandbox_takes_one_grant_and_spends_no_other(hosts, policy):
    host, sandbox = hosts[1], hosts[1].create()
    grants = [hosts[0].issue(policy) for _ in range(5)]
    with ThreadPoolExecutor() as pool:
        codes = list(pool.map(lambda grant: host.install(sandbox, grant).code, grants))
    assert sorted(codes, key=str) == ["ALREADY_INVOKED"] * 4 + [None]
    cancelled = host.create()
    host.ask("POST", f"/sandboxes/{cancelled.id}/cancel")
    assert host.install(cancelled, grants[codes.index("ALREADY_INVOKED")]).code == "CANCELLED"
    assert [host.install(host.create(), grant).code for grant in grants] == [
        None if code else "GRANT_UNAVAILABLE" for code in codes
    ]


def test_expired_revoked_and_unknown_grants(hosts, policy):
    issuer, host = hosts
    sandbox, expired, revoked = host.create(), issuer.issue(policy, expiresIn=0.05), issuer.issue(policy)
    assert [host.ask("DELETE", f"/grants/{revoked.id}").code for _ in range(2)] == [None, "GRANT_UNAVAILABLE"]
    time.sleep(0.1)
    answers = [
        host.install(sandbox, grant)
        for grant in (expired, revoked, SimpleNamespace(id="unknown"), issuer.issue(policy))
    ]
    assert [(answer.status, answer.code) for answer in answers] == [
        (410, "GRANT_EXPIRED"),
        *[(404, "GRANT_UNAVAILABLE")] * 2,
        (200, None),
    ]


def test_the_server_can_neither_read_nor_forge_a_grant(start_host, store, policy):
    host, stored = start_host(*store.options, environment=STORE_KEY), store.client

    def issue():
        before, grant = set(stored.keys("*}")), host.issue(policy, executionId="the-execution")
        (name,) = set(stored.keys("*}")) - before
        return grant, name, stored.get(name)

    (altered, name, sealed), (swapped, other_name, _), (replayed, last_name, last) = issue(), issue(), issue()
    everything = b"".join(name + stored.get(name) for name in stored.keys())  # noqa: SIM118
    assert not [
        text for text in (KEY, "api.test", "the-execution", altered.id) if text.encode() in everything
    ]
    assert all(stored.pttl(name) > 0 for name in stored.keys())  # noqa: SIM118
    stored.set(name, sealed[:-1] + bytes([sealed[-1] ^ 1]))
    stored.set(other_name, last)
    sandbox = host.create()
    assert [host.install(sandbox, grant).code for grant in (altered, swapped, replayed)] == [
        "GRANT_INVALID",
        "GRANT_INVALID",
        None,
    ]
    stored.set(last_name, last)
    assert host.install(host.create(), replayed).code == "GRANT_UNAVAILABLE"
    host.destroy(sandbox)
    assert stored.keys() == []
    stranger = start_host(*store.options, environment={"EGRESS_BROKER_STORE_KEY": "x" * 32})
    assert stranger.install(stranger.create(), host.issue(policy)).code == "GRANT_UNAVAILABLE"


def test_a_slow_store_and_a_dead_one(start_host, store, api, policy):
    host = start_host(*store.options, "--store-timeout", "500ms", environment=STORE_KEY)
    running, sandbox, grant = host.ready(policy), host.create(), host.issue(policy)
    os.kill(store.process.pid, signal.SIGSTOP)
    assert host.install(sandbox, grant).code == "GRANT_TIMEOUT"
    assert host.destroy(sandbox).code == "CLEANUP_FAILED"
    os.kill(store.process.pid, signal.SIGCONT)
    assert (host.destroy(sandbox).code, store.client.keys()) == (None, [])

    grant = host.issue(policy)
    store.process.kill()
    store.process.wait()
    failures = [host.issue(policy), host.install(host.create(), grant)]
    assert [(each.code, each.metadata["retryable"]) for each in failures] == [
        ("GRANT_STORE_UNAVAILABLE", True)
    ] * 2
    assert fetch(running, api).code is host.destroy(running).code is None


def test_a_store_that_has_restarted_is_used_again(start_host, store, policy):
    host = start_host(*store.options, environment=STORE_KEY)
    grant = host.issue(policy)
    store.client.client_kill_filter(_type="normal", skipme=True)
    assert host.install(host.create(), grant).code is None


INVALID = {
    "cannot read the host": {"credentials": {"key": {"hosts": "a.test", "from": {"env": "HOME"}}}},
    "leave `from` out": {"credentials": {"key": {"hosts": "a.test", "from": {"command": "touch ran"}}}},
    "include only presets": {"include": ["base.yaml"]},
    "unknown preset": {"include": ["preset:../examples/ci-build"]},
    "only the host's base policy": {"network": {"ca_file": "/etc/passwd"}},
    "asks for a private address": {"allow": [{"host": "a.test", "allow_private": True}]},
    "rule '10.0.0.1' (grant:2) names an address that is not public": {"allow": ["10.0.0.1"]},
    "not public; only": {"allow": ["http://169.254.169.254"]},
    "grant:3:1: unknown key 'alow'": {"alow": []},
    "has a name that the policy's `credentials` lacks": {"credentials": {}},
    "credential 'other': its value in `secrets` is empty": {
        "credentials": {name: {"hosts": "a.test"} for name in ("key", "other")}
    },
    "too much time or memory": {
        "dlp": {"patterns": {name: name + "{250000}" for name in "abcdefghijklmnop"}}
    },
    "points the guest at the broker": {"credentials": {"key": {"hosts": "a.test", "env": "HTTPS_PROXY"}}},
    "[github_token]": {"allow": [f"a {TOKEN}", f"{TOKEN}!"]},
}


def test_what_a_grant_may_not_say(host, policy, subtests):
    for words, sections in INVALID.items():
        with subtests.test(words):
            answer = host.issue(grant_policy(1, **sections))
            assert (answer.status, answer.code) == (422, "GRANT_INVALID")
            assert words in answer.metadata["reason"]
    for more in (
        {"secret": "short"},
        {"secret": "two\nlines of text"},
        {"expiresIn": 0},
        {"expires_in": 5},
        {"executionId": "a\n"},
        {"budgets": {"requests": 10**30}},
    ):
        assert host.issue(policy, **more).code == "GRANT_INVALID"
    assert not (host.directory / "ran").exists()
    assert (
        host.issue("\ufeffversion: 1\r\ninclude: [preset:github]\r\n" + "# long\r\n" * 999, None).code is None
    )


def test_the_base_policy(start_host, upstream, api):
    credentials = {
        "key": {"from": {"env": "BASE_KEY"}, "hosts": ["api.test", "other.test"], "auth": ["bearer"]}
    }
    base = {
        "deny": [{"host": "api.test", "paths": "/admin"}],
        "credentials": credentials,
        "network": {
            "hosts": {"api.test": "127.0.0.1", "other.test": "127.0.0.1", "private.test": "127.0.0.2"}
        },
    }
    host, other = start_host(base=base, environment={"BASE_KEY": KEY}), f"other.test:{upstream.port}"
    everywhere = [f"*.test:{upstream.port}"]

    whole = host.ready(grant_policy(1, allow=everywhere, credentials={}), None)
    assert whole.env["BASE_KEY"] == "scrydon_secret_key"
    narrowed = host.ready(grant_policy(1, allow=everywhere), None)
    own = host.ready(grant_policy(1, allow=everywhere), "the-grants-own-secret")
    assert [fetch(sandbox, api, headers=BEARER).code for sandbox in (whole, narrowed, own)] == [None] * 3
    assert [seen.headers["authorization"][7:] for seen in upstream.seen] == [
        KEY,
        KEY,
        "the-grants-own-secret",
    ]
    assert [fetch(sandbox, other, headers=BEARER).code for sandbox in (whole, narrowed)] == [
        None,
        "CREDENTIAL_PLACEMENT_DENIED",
    ]
    assert (
        fetch(own, api, "GET", "/admin").code
        == fetch(own, f"private.test:{upstream.port}").code
        == "DESTINATION_DENIED"
    )
    for wider in ({"hosts": "elsewhere.test"}, {"hosts": "*.test"}, {"hosts": "api.test", "auth": "body"}):
        assert (
            "can only be narrowed"
            in host.issue(grant_policy(1, credentials={"key": wider}), None).metadata["reason"]
        )


def test_the_base_policy_reloads_for_new_grants(host, api, policy):
    running, secret = host.ready(policy), host.directory / "secret"
    secret.write_text("a-made-up-secret")
    host.write_base(allow=["a.test"])
    host.refresh()
    eventually(lambda: host.admin("/readyz")[0] == 503)
    assert "a base policy holds only" in host.create().metadata["reason"]
    host.write_base(
        deny=["api.test"], credentials={"file": {"from": {"file": "secret"}, "hosts": "api.test"}}
    )
    host.refresh()
    eventually(lambda: host.admin("/readyz")[0] == 200)
    assert [fetch(sandbox, api).code for sandbox in (running, host.ready(policy))] == [
        None,
        "DESTINATION_DENIED",
    ]
    secret.unlink()
    eventually(lambda: host.metric('credential_available{credential="file"}') == 0)


def test_the_base_policy_sets_ceilings(start_host, upstream, api):
    credentials = {
        "key": {"from": {"env": "BASE_KEY"}, "hosts": "api.test", "auth": ["bearer", "basic", "body"]}
    }
    host = start_host(
        base={"limits": {"requests": 1, "request_bytes": 50}, "credentials": credentials},
        environment={"BASE_KEY": KEY},
    )
    sections = {
        "allow": [{"host": api, "limits": {"request_bytes": "1GiB"}}],
        "limits": {"requests": 9},
        "dlp": {"detect": ["secrets"]},
    }
    sandbox = host.ready(
        grant_policy(1, **sections, credentials={"key": {"hosts": "api.test", "auth": ["bearer", "basic"]}}),
        None,
    )
    codes = [
        fetch(sandbox, api, "POST", body=body).code for body in (b"x" * 51, b"scrydon_secret_key", b"x", b"x")
    ]
    assert codes == ["REQUEST_TOO_LARGE", "CREDENTIAL_PLACEMENT_DENIED", None, "EGRESS_BUDGET_EXHAUSTED"]


def test_a_store_that_refuses_the_password_is_not_worth_retrying(start_host, store, policy):
    host = start_host(*store.options, environment=STORE_KEY)
    sandbox, grant = host.create(), host.issue(policy)
    store.client.config_set("requirepass", "a-made-up-password")
    store.client.client_kill_filter(_type="normal", skipme=True)
    failures = [host.issue(policy), host.install(sandbox, grant), host.ask("GET", "/calls/one")]
    assert [(each.code, each.metadata["retryable"]) for each in failures] == [
        ("GRANT_STORE_UNAVAILABLE", False)
    ] * 3
