"""What lasts between requests: budgets, rates, redirect chains and reloads."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.brokers import HOSTS, eventually, policy_for
from tests.support.client import client, fetch
from tests.support.tokens import KEY, TOKEN
from tests.support.upstream import Reply

BEARER = {"Authorization": "Bearer scrydon_secret_key"}
hosts = pytest.mark.parametrize("host", HOSTS)


def reload(broker, policy=None, result="ok"):
    name = f'policy_reloads_total{{result="{result}"}}'
    before = broker.metric(name)
    broker.write_policy(policy) if policy is not None else broker.process.send_signal(signal.SIGHUP)
    eventually(lambda: broker.metric(name) > before)


@hosts
def test_budgets_are_exact_and_carry_over(start, upstream, api, host):
    allow = [{"id": "few", "host": api, "paths": ["/few"], "limits": {"requests": 2}}, api]
    broker = start(policy_for(allow=allow, limits={"requests": 12}), host=host)
    assert fetch(broker, api, path=f"/{TOKEN}").code == "DLP_BLOCKED"  # spends nothing
    assert [fetch(broker, api, path="/few").status for _ in range(4)] == [200, 200, 429, 429]
    assert (broker.metric('budget_remaining{rule=""}'), broker.metric('budget_remaining{rule="few"}')) == (
        10,
        0,
    )
    with ThreadPoolExecutor(10) as pool:
        statuses = list(pool.map(lambda _: fetch(broker, api).status, range(30)))
    assert (statuses.count(200), statuses.count(429), len(upstream.seen)) == (10, 20, 12)
    reload(broker, policy_for(allow=allow, limits={"requests": 13}))
    assert [fetch(broker, api, path=path).status for path in ("/few", "/", "/")] == [429, 200, 429]


def test_requests_over_the_rate_wait_and_the_queue_is_bounded(start, upstream, api):
    allow = [{"host": api, "paths": ["/rare"], "limits": {"rate": "1/h"}}, api]
    broker = start(policy_for(allow=allow, limits={"rate": "2/3s"}))
    with client(broker, api, http2=True) as session:
        answers = [session.send() for _ in range(3)]
        session.read(answers[0]), session.read(answers[1])
        assert (len(upstream.seen), answers[2].status) == (2, 0)
        assert session.read(answers[2]).status == session.request("GET", "/rare").status == 200
        refused = session.request("POST", "/rare")
    assert (refused.code, refused.headers["x-should-retry"]) == ("EGRESS_TIMEOUT", "true")
    assert 3500 < refused.json()["metadata"]["retryAfter"] == int(refused.headers["retry-after"]) <= 3600


@hosts
def test_redirect_rules(start, upstream, api, host):
    other = f"other.test:{upstream.port}"
    broker = start(policy_for(allow=[api, other], redirects={"max_hops": 3, "cross_host": "deny"}), host=host)
    upstream.reply = lambda seen: Reply(b"", {"Location": f"/{int(seen.target[1:]) + 1}"}, 302)
    for _ in range(2):  # a chain starts afresh each time
        assert [fetch(broker, api, path=f"/{n}").code for n in range(4)] == [None] * 3 + ["REDIRECT_DENIED"]
    upstream.reply = Reply(b"", {"Location": f"https://{other}/asset?signature=abc"}, 302)
    assert fetch(broker, api).code == "REDIRECT_DENIED"
    assert broker.records()[-1]["redirectTarget"] == f"https://{other}/asset"


@hosts
def test_a_broken_policy_denies_until_it_is_good_again(start, upstream, api, host):
    good = policy_for(upstream.port)
    broker = start(good, host=host)
    unset = {"parent_proxy": {"url": "http://me@127.0.0.1:1", "password": {"env": "NOT_SET"}}}
    for broken, code in [
        ("version: 1\nalow: []", "EGRESS_POLICY_UNAVAILABLE"),
        (good | {"dlp": {"patterns": {"bad": "("}}}, "DLP_POLICY_UNAVAILABLE"),
        (good | {"network": unset}, "CONTEXT_INVALID"),
    ]:
        reload(broker, broken, "failed")
        answer = fetch(broker, api, "POST")
        assert (answer.status, answer.code, answer.json()["metadata"]) == (503, code, {"retryable": True})
        assert (broker.admin("/readyz"), broker.admin("/healthz")[0]) == ((503, f"TOOL_VENDOR_{code}\n"), 200)
    assert "policy.yaml:2:1: unknown key 'alow'" in broker.log
    assert upstream.connections == 0
    reload(broker, good)
    assert (fetch(broker, api).status, broker.admin("/readyz")[0]) == (200, 200)


def test_an_include_that_is_being_rewritten_opens_nothing(start, upstream, api, write):
    rules, spare = write("rules.yaml", "deny: [{host: api.test, paths: /admin}]"), write("spare.yaml", "")
    broker = start(policy_for(upstream.port, include=[str(rules), str(spare)]))
    reload(broker)
    assert fetch(broker, api, path="/admin").code == "DESTINATION_DENIED"
    rules.write_text("")
    eventually(lambda: "rules.yaml has become empty" in broker.log)
    reload(broker, result="failed")
    assert (fetch(broker, api, path="/admin").code, upstream.seen) == ("EGRESS_POLICY_UNAVAILABLE", [])
    rules.write_text("# no rules today")
    eventually(lambda: fetch(broker, api, path="/admin").status == 200)


def test_keep_last_policy(start, upstream, api):
    broker = start(policy_for(upstream.port), "--keep-last-policy")
    reload(broker, "", "failed")
    assert fetch(broker, api).status == 200


def test_a_request_keeps_the_policy_that_it_began_with(start, upstream, api):
    broker = start(policy_for(upstream.port))
    with client(broker, api) as session:
        answer = session.send("POST", "/", {"Content-Length": "1"})
        eventually(lambda: broker.metric("requests_in_flight"))
        reload(broker, policy_for())
        session.sock.sendall(b"x")
        assert (session.read(answer).status, session.request().code) == (200, "EGRESS_DENIED")


def test_included_files_are_watched(start, upstream, api, tmp_path):
    (tmp_path / "team.yaml").write_text("")
    broker = start(policy_for(upstream.port, include=["team.yaml"]), directory=tmp_path)
    (tmp_path / "team.yaml").write_text("deny: [api.test]")
    eventually(lambda: fetch(broker, api).code == "DESTINATION_DENIED")


@hosts
@pytest.mark.parametrize(
    "source", [{"file": "secret"}, {"command": ["cat", "secret"]}], ids=["file", "command"]
)
def test_a_rotated_secret_is_used_and_the_old_one_still_guarded(start, upstream, api, tmp_path, source, host):
    (tmp_path / "secret").write_text(KEY + "\n")
    policy = policy_for(upstream.port, credentials={"key": {"from": source, "hosts": ["api.test"]}})
    broker = start(policy, directory=tmp_path, host=host)
    fetch(broker, api, headers=BEARER)
    (tmp_path / "secret").write_text("the-second-value\n")
    reload(broker)
    upstream.reply = Reply(KEY.encode())
    assert fetch(broker, api, headers=BEARER).code == "RESPONSE_SECRET_BLOCKED"
    assert [seen.headers["authorization"] for seen in upstream.seen] == [
        f"Bearer {KEY}",
        "Bearer the-second-value",
    ]


def test_a_pattern_that_runs_away_denies(start, upstream, api):
    broker = start(policy_for(upstream.port, dlp={"patterns": {"slow": "(a|aa)+$"}}))
    answer = fetch(broker, api, "POST", body=b"a" * 100 + b"ba")
    assert (answer.code, answer.json()["metadata"]) == ("DLP_POLICY_UNAVAILABLE", {"retryable": False})
    assert fetch(broker, api, "POST", body=b"b").status == 200
