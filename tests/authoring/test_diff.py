import functools
import itertools
import json
import random

import pytest

from broker.authoring.diff import compare
from broker.codes import Denial
from broker.policy import paths
from broker.policy.hosts import Target
from broker.policy.judge import Judge
from broker.policy.load import load_policy

A = "a.test"


def rule(*paths, **more):
    return {"host": A, **({"paths": list(paths)} if paths else {}), **more}


def allow(*rules, **sections):
    return {"allow": list(rules or [A]), **sections}


def key(hosts=A, **more):
    return {"key": {"from": {"env": "KEY"}, "hosts": hosts, **more}}


@pytest.fixture
def diff(write):
    return lambda old, new: compare(
        load_policy(write("old.yaml", **old)), load_policy(write("b/new.yaml", **new))
    )


# The second of each pair is wider, and running the example shows it.
WIDER = {
    "a host": (allow(), allow(A, "b.test")),
    "from nothing": ({}, allow()),
    "a wildcard": (allow("x.a.test"), allow("*.a.test")),
    "a wider wildcard": (allow("*.x.a.test", "any.a.test"), allow("*.a.test")),
    "every host": (allow("*.example", "*.test"), allow("*")),
    "a port": (allow(), allow(A, "a.test:8443")),
    "http": (allow(), allow(A, "http://a.test")),
    "a method": (allow(rule(methods=["GET"])), allow(rule(methods=["GET", "PUT"]))),
    "GET beside HEAD": (allow(rule(methods=["HEAD"])), allow(rule(methods=["GET"]))),
    "more segments": (allow(rule("/a/*")), allow(rule("/a/**"))),
    "part of a segment": (allow(rule("/a/v*.json")), allow(rule("/a/*.json"))),
    "an empty segment": (allow(rule("/a", "/a/", "/a/*/**")), allow(rule("/a/**"))),
    "dot segments": (allow(rule("/**", methods=["GET"])), allow(rule(methods=["GET"]))),
    "a deny rule less": (allow(deny=[rule(methods=["DELETE"])]), allow()),
    "a smaller deny rule": (allow(deny=[rule("/admin/**")]), allow(deny=[rule("/admin/*/**")])),
    "another reading": (allow(rule("/r/*/issues"), deny=[rule("/r/*/hooks")]), allow(rule("/r/*/issues"))),
    "a denied range": (allow(deny=["8.8.0.0/16"]), allow(deny=["8.8.0.0/17"])),
    "a private host": (allow(), allow(rule(allow_private=True))),
    "a private range": (allow(network={"allow_private": ["10.0.0.0/9"]}), allow(network={"allow_private": ["10.0.0.0/8"]})),
    "a named address": (allow("*"), allow("*", "10.0.0.1")),
    "a credential": (allow(), allow(credentials=key())),
    "a credential's host": (allow("*.test", credentials=key()), allow("*.test", credentials=key([A, "b.test"]))),
    "a credential's port": (allow(A, "a.test:1", credentials=key("a.test:443")), allow(A, "a.test:1", credentials=key())),
    **{f"auth {place}": (allow(credentials=key(auth="bearer")), allow(credentials=key(auth=["bearer", place]))) for place in ("basic", "body", "path", "query:k", "header:x-k")},
    "placeholders as text": (allow(), allow(rule(body_placeholders="text"))),
    "a detector": (allow(dlp={"detect": ["secrets", "credit_card"]}), allow()),
    "a skipped detector": (allow(rule(methods="GET")), allow(rule(methods="GET", dlp={"skip": ["private_key"]}))),
    "response detectors": (allow(), allow(responses={"detect": []})),
    "a pattern": (allow(dlp={"patterns": {"p": r"ORION-\d{6}"}}), allow()),
    "redact": (allow(), allow(rule(dlp={"action": "redact"}))),
    "report": (allow(rule(dlp={"action": "redact"})), allow(rule(dlp={"action": "report"}))),
    "rules in another order": (allow(rule(responses={"action": "block"}), rule("/a", responses={"action": "report"})), allow(rule("/a", responses={"action": "report"}), rule(responses={"action": "block"}))),
    "a budget": (allow(limits={"requests": 5}), allow(limits={"requests": 6})),
    "a rule's budget": (allow(rule(limits={"requests": 5})), allow()),
    "a rate": (allow(limits={"rate": "1/s"}), allow(limits={"rate": "2/s"})),
    "a burst": (allow(limits={"rate": "1/s"}), allow(limits={"rate": "60/min"})),
    "request size": (allow(limits={"request_bytes": "1KiB"}), allow(rule(limits={"request_bytes": "2KiB"}))),
    "response size": (allow(limits={"response_bytes": "1MiB"}), allow()),
    "a timeout": (allow(), allow(limits={"request_timeout": "1h"})),
    "the deadline": (allow(limits={"deadline": "1h"}), allow()),
    "a header": (allow(), allow(headers={"permit": ["x-forwarded-proto"]})),
    "a header pattern": (allow(headers={"forbid": ["x-a*"]}), allow(headers={"forbid": ["x-a-*"]})),
    "a header beside an idle rule": (allow(rule("/a")), allow(rule("/a"), deny=[rule("/b")], headers={"permit": ["via"]})),
    "headers that were all forbidden": (allow(headers={"forbid": ["*"], "permit": ["host"]}), allow(headers={"forbid": ["x*"]})),
    "a secret in a path pattern": (allow(rule("/v1/*/send"), credentials=key()), allow(rule("/v1/*/send"), credentials=key(auth=["bearer", "basic", "path"]))),
    "a reading without parameters": (allow(rule("/*.txt"), deny=[rule("/admin")]), allow(rule("/*.txt"), deny=[rule("/admin", methods="PUT")])),
    "cross-host redirects": (allow(A, "b.test", redirects={"cross_host": "deny"}), allow(A, "b.test")),
    "hops": (allow(redirects={"max_hops": 2}), allow()),
}  # fmt: skip


@pytest.mark.parametrize(("tight", "loose"), WIDER.values(), ids=WIDER)
def test_wider_with_an_example_that_shows_it(diff, tight, loose):
    forward, backward = diff(tight, loose), diff(loose, tight)
    assert (forward.verdict, backward.verdict) == ("wider", "narrower")
    assert [change.subject for change in forward.widenings if not change.verdicts] == []


EQUAL = {
    "spelling": (allow("HTTPS://A.test.:443/"), allow()),
    "order and ids": (allow(A, "b.test"), allow("b.test", rule(id="x"))),
    "a rule split in two": (allow(rule("/a", "/b", methods=["GET", "PUT"])), allow(rule("/a", "/b", methods="PUT"), rule("/b", "/a", methods="GET"))),
    "a shadowed rule": (allow("*.test"), allow("*.test", rule(methods="GET"))),
    "the same paths": (allow(rule("/a/**/**")), allow(rule("/a/**", "/a/b"))),
    "a deny rule that meets nothing": (allow(rule("/public/**"), deny=[rule("/admin/**"), "b.test"]), allow(rule("/public/**"))),
    "a limit moved into the rule": (allow(limits={"request_bytes": 5}), allow(rule(limits={"request_bytes": 5}))),
    "a budget under a new id": (allow(rule(id="x", limits={"requests": 5})), allow(rule(id="y", limits={"requests": 5}))),
    "a budget above the global one": (allow(rule(limits={"requests": 50}), limits={"requests": 5}), allow(limits={"requests": 5})),
    "a renamed pattern": (allow(dlp={"patterns": {"p": "x{9}"}}), allow(dlp={"patterns": {"q": "x{9}"}})),
    "a copy in another folder": 2 * (allow(credentials={"k": {"from": {"file": "k"}, "hosts": A}}),),
}  # fmt: skip


@pytest.mark.parametrize(("old", "new"), EQUAL.values(), ids=EQUAL)
def test_equal(diff, old, new):
    assert (diff(old, new).verdict, diff(new, old).verdict) == ("equal", "equal")


TANGLE = [f"/**/{letter}/**/{letter}{letter}" for letter in "abcdefghijklmnopqrst"]
NEVER_NARROWER = {
    "a shared budget split": (allow(rule("/a", "/b", limits={"requests": 5})), allow(rule("/a", limits={"requests": 5}), rule("/b", limits={"requests": 5}))),
    "another expression": (allow(dlp={"patterns": {"p": "x{9}"}}), allow(dlp={"patterns": {"p": "x{8}"}})),
    "another secret": (allow(credentials=key()), allow(credentials=key(**{"from": {"env": "OTHER"}}))),
    "a command that no request uses": (allow(), allow(credentials=key("z.test", **{"from": {"command": "id"}}))),
    "an optional secret": (allow(credentials=key()), allow(credentials=key(optional=True))),
    "the parent's password": tuple(allow(network={"parent_proxy": {"url": "http://u@p.test", "password": source}}) for source in ({"env": "A"}, {"file": "b"})),
    "an ignored finding": (allow(), allow(dlp={"ignore": ["0123456789abcdef"]})),
    "a fixed answer": (allow(), allow(network={"hosts": {A: "8.8.8.8"}})),
    "a parent proxy": (allow(), allow(network={"parent_proxy": "http://p.test:1"})),
    "more connections": (allow(), allow(limits={"connections": 9999})),
    "too tangled to compare": (allow(rule(*TANGLE)), allow(rule(*TANGLE[1:]))),
}  # fmt: skip


@pytest.mark.parametrize(("old", "new"), NEVER_NARROWER.values(), ids=NEVER_NARROWER)
def test_what_cannot_be_shown_is_not_claimed(diff, old, new):
    found = diff(old, new)
    assert found.verdict in ("wider", "mixed")
    assert all(change.example for change in found.widenings)


def random_policy(rng):
    def some_rule(hosts):
        made = {"host": rng.choice(hosts)}
        if rng.random() < 0.4:
            made["methods"] = rng.sample(["GET", "HEAD", "PUT"], rng.randint(1, 2))
        if rng.random() < 0.7:
            segments = ["a", "A", "b", "*", "**", "a*", "*b", ""]
            made["paths"] = [
                "/" + "/".join(rng.choices(segments, k=rng.randint(1, 3))) for _ in range(rng.randint(1, 2))
            ]
        return made

    return {
        "allow": [some_rule([A, A, "*.test"]) for _ in range(rng.randint(1, 3))],
        "deny": [some_rule([A, "*.test"]) for _ in range(rng.randint(0, 2))],
    }


SEGMENTS = ["a", "A", "b", "ab", "z", "", "..", "a%2Fb", "b%3F", "b;x"]
REQUESTS = [
    (method, Target("https", host, 443, "/" + "/".join(segments)))
    for method in ("GET", "HEAD", "PUT", "POST")
    for host in (A, "z.test")
    for length in (1, 2, 3)
    for segments in itertools.product(SEGMENTS, repeat=length)
    if length < 3 or (method, host) == ("GET", A)
]


def allowed(policy):
    judge, found = Judge(policy), set()
    for request in REQUESTS:
        try:
            judge.request(*request)
        except Denial:
            continue
        found.add(request)
    return found


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_no_widening_is_missed_among_random_policies(write, seed, monkeypatch):
    for name in ("all_readings", "literal_reading"):  # every policy is asked about the same paths
        monkeypatch.setattr(paths, name, functools.cache(getattr(paths, name)))
    rng, verdicts = random.Random(seed), set()
    for _ in range(40):
        one = random_policy(rng)
        other = one | {
            (kind := rng.choice(["allow", "deny"])): one[kind][1:]
            + random_policy(rng)[kind][: rng.randint(0, 1)]
        }
        old, new = load_policy(write("old.yaml", **one)), load_policy(write("new.yaml", **other))
        found, before, after = compare(old, new), allowed(old), allowed(new)
        assert found.widenings or after <= before, (one, other, min(after - before))
        assert found.narrowings or before <= after, (one, other, min(before - after))
        assert all(
            change.verdicts or not change.proven or " *" in change.example.request.url
            for change in found.widenings
        ), (one, other)
        verdicts.add(found.verdict)
    assert {"equal", "wider", "narrower"} <= verdicts


def test_the_command(cli, write):
    write("old.yaml", **allow(rule(methods="GET"), limits={"requests": 1}))
    write("new.yaml", **allow(rule(methods="GET"), "b.test", limits={"requests": 2}))
    assert cli("diff", "old.yaml", "old.yaml").returncode == 0
    assert cli("diff", "new.yaml", "old.yaml").returncode == 1
    assert cli("diff", "new.yaml", "old.yaml", "--allow-narrower").returncode == 0
    assert cli("diff", "old.yaml", "missing.yaml").returncode == 2

    wider = cli("diff", "old.yaml", "new.yaml", "--allow-narrower", "--format", "github")
    assert (wider.returncode, wider.stdout.split(":")[0]) == (1, "wider")
    assert "example: GET https://b.test/\n" in wider.stdout
    assert "\n::warning file=new.yaml,line=5,col=3,title=The policy is wider::requests under" in wider.stdout

    # Each example is a test that the old policy refuses and the new one allows.
    rows = json.loads(cli("diff", "old.yaml", "new.yaml", "--format", "json").stdout)["widenings"]
    assert [row["kind"] for row in rows] == ["destination", "limit"]
    for side in ("old", "new"):
        write(
            "t.yaml",
            policy=f"{side}.yaml",
            tests=[row["example"] | {"expect": row["verdicts"][side]} for row in rows],
        )
        assert cli("test", "t.yaml").stdout == "2 tests passed.\n"
