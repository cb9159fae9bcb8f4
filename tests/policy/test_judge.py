"""Decisions on hosts, paths and addresses. They are made offline; nothing here is contacted."""

import fnmatch
import itertools
import random
from ipaddress import ip_address

import pytest
import yaml

from broker.codes import Denial
from broker.policy.addresses import Reach, reach_of
from broker.policy.hosts import Target, normalize_host, parse_url
from broker.policy.judge import Judge
from broker.policy.load import load_policy
from broker.policy.paths import compile_patterns, literal_reading

NO_RULE, DENIED = "EGRESS_DENIED", "DESTINATION_DENIED"


@pytest.fixture
def decide(tmp_path):
    def decide(url, address=None, method="GET", **policy):
        (tmp_path / "p.yaml").write_text(yaml.safe_dump({"version": 1, **policy}))
        judge, target = Judge(load_policy(tmp_path / "p.yaml")), parse_url(url)[0]
        try:
            judge.addresses(method, target, judge.request(method, target), [address] if address else [])
        except Denial as denial:
            return denial.code.name

    return decide


@pytest.mark.parametrize(
    ("text", "host"),
    [
        ("API.Test.", "api.test"),
        ("faß.de", "xn--fa-hia.de"),
        ("\uff41pi\u3002test", "api.test"),
        *[(form, "127.0.0.1") for form in ("2130706433", "0x7f.1", "0177.0.0.01", "127.1", "127.0.0.1.")],
        ("[0:0::1]", "::1"),
        *[(bad, None) for bad in ("", "a..b", "a b", "a%2eb", "1.2.3.256", "a.1", "08", "a/b", "fe80::1%lo")],
        ("a" * 64 + ".test", None),
    ],
)
def test_hosts(text, host):
    if host:
        assert normalize_host(text) == host
    else:
        with pytest.raises(ValueError):
            normalize_host(text)


@pytest.mark.parametrize(
    ("rule", "allowed", "refused"),
    [
        (
            "a.test",
            "https://a.test:443",
            "http://a.test https://a.test:8443 https://b.a.test http://a.test:443",
        ),
        ("*.a.test", "https://b.a.test https://c.b.a.test", "https://a.test https://ba.test"),
        ("http://a.test", "http://a.test:80", "https://a.test"),
        ("*", "https://a.test", "http://a.test"),
        ("[2606:4700::1]:8", "https://[2606:4700:0::1]:8", "https://[2606:4700::2]:8"),
    ],
)
def test_allow_hosts(decide, rule, allowed, refused):
    assert {decide(url, allow=[rule]) for url in allowed.split()} == {None}
    assert {decide(url, allow=[rule]) for url in refused.split()} == {NO_RULE}


def test_a_bare_deny_covers_every_scheme_and_port(decide):
    assert decide("http://a.test:8/", allow=["http://a.test:8"], deny=["a.test"]) == DENIED
    assert (
        decide("http://a.test:8/", allow=["http://a.test:8"], deny=["a.test:9", "https://a.test:8"]) is None
    )


@pytest.mark.parametrize(
    ("pattern", "path", "code"),
    [
        ("/a/**", "/a", None),
        ("/a/**", "/a/b/c", None),
        ("/a/**", "/ab", NO_RULE),
        ("/a/**", "/A/b", NO_RULE),
        ("/a/**", "/%61/b", None),
        ("/a/**", "/a%2Fb", NO_RULE),
        ("/a/*", "/a/b%2Fc", None),
        ("/a/*", "/a/b/c", NO_RULE),
        ("/a/*/c", "/a//c", NO_RULE),
        ("/**/*.json", "/a/b.json", None),
        ("/é", "/%C3%A9", None),
        *[
            ("/a/**", f"/a/{dots}/b", DENIED)
            for dots in ("..", ".", "%2e%2E", "..;x", "%252e%252e", "x\\..", "x%2f..")
        ],
    ],
)
def test_allow_paths(decide, pattern, path, code):
    assert decide(f"https://a.test{path}", allow=[{"host": "a.test", "paths": [pattern]}]) == code


@pytest.mark.parametrize(
    "path",
    ["/a/b", "/a/b/", "/A/B", "//a//b", "/a%2fb", "/a%252Fb", "/a;x/b", "/a\\b", "/%61/b", "/a/b%00.png"],
)
def test_deny_matches_every_reading(decide, path):
    policy = {"allow": ["a.test"], "deny": [{"host": "a.test", "paths": ["/a/b"]}]}
    assert (decide(f"https://a.test{path}", **policy), decide("https://a.test/a/bc", **policy)) == (
        DENIED,
        None,
    )


def test_path_patterns_agree_with_a_naive_matcher_and_do_not_backtrack():
    def naive(pattern, path):
        if not pattern:
            return not path
        if pattern[0] == "**":
            return any(naive(pattern[1:], path[skip:]) for skip in range(len(path) + 1))
        return bool(path) and fnmatch.fnmatchcase(path[0], pattern[0]) and naive(pattern[1:], path[1:])

    rng = random.Random(1)
    for _ in range(400):
        pattern = rng.choices(["a", "b", "*", "**", "a*", "*b", "*a*b"], k=rng.randint(1, 5))
        expression = compile_patterns(["/" + "/".join(pattern)], deny=False)
        for path in itertools.product(["a", "b", "aab"], repeat=rng.randint(1, 4)):
            assert bool(expression.fullmatch("/" + "/".join(path))) == naive(pattern, path), (pattern, path)
    assert not compile_patterns(["/**/a/**/a/**/a/**/*a*a*a*b"], deny=False).fullmatch(
        "/a" * 20_000 + "a" * 20_000
    )


@pytest.mark.parametrize(
    ("reach", "addresses"),
    [
        (Reach.PUBLIC, "8.8.8.8 192.0.0.9 2606:4700::1 64:ff9b::808:808 2001:3::1"),
        (Reach.LOOPBACK, "127.0.0.1 127.9.9.9 ::1"),
        (Reach.PRIVATE, "10.0.0.1 100.64.0.1 198.18.0.1 240.0.0.1 fc00::1 2001:db8::1 2001::1 ::7f00:1"),
        (Reach.PRIVATE, "64:ff9b::a00:1 ::ffff:10.0.0.1 ::ffff:8.8.8.8 2002:a00:1::"),
        (Reach.LINK_LOCAL, "169.254.169.254 fe80::1 fd00:ec2::254 100.100.100.200 ::ffff:169.254.169.254"),
        (Reach.LINK_LOCAL, "fd00:c1::a9fe:a9fe fd00:a9fe:a9fe::1 fd00:42::42"),
        (Reach.NOT_A_HOST, "0.0.0.0 224.0.0.1 255.255.255.255 :: ff02::1"),
    ],
)
def test_reach(reach, addresses):
    assert {reach_of(ip_address(address)) for address in addresses.split()} == {reach}


PRIVATE_RULE = {"allow": [{"host": "a.test", "allow_private": True}]}


@pytest.mark.parametrize(
    ("host", "address", "policy", "code"),
    [
        ("a.test", "10.0.0.1", {"allow": ["a.test"]}, DENIED),
        ("a.test", "10.0.0.1", PRIVATE_RULE, None),
        ("a.test", "169.254.169.254", PRIVATE_RULE, DENIED),
        ("a.test", "0.0.0.0", PRIVATE_RULE, DENIED),
        ("a.test", "::ffff:a00:1", PRIVATE_RULE | {"deny": ["10.0.0.1"]}, DENIED),
        (
            "a.test",
            "169.254.169.254",
            {"allow": ["a.test"], "network": {"allow_private": ["0.0.0.0/0"]}},
            DENIED,
        ),
        ("a.test", "169.254.1.1", {"allow": ["a.test"], "network": {"allow_private": ["169.254.1.1"]}}, None),
        ("0xa.1", None, {"allow": ["10.0.0.1"]}, None),
        ("10.0.0.1", None, {"allow": ["*"]}, DENIED),
        ("localhost", "127.0.0.1", {"allow": ["localhost"]}, None),
        ("localhost", "127.0.0.1", {"allow": ["*"]}, DENIED),
        ("localhost", "10.0.0.1", {"allow": ["localhost"]}, DENIED),
    ],
)
def test_addresses(decide, host, address, policy, code):
    assert decide(f"https://{host}/", address, **policy) == code


def test_many_rules_for_one_host_decide_as_each_does_alone(write):
    patterns = [
        "/",
        "/*",
        "/**",
        "/a",
        "/a/",
        "/a*",
        "/a/*",
        "/a/**",
        "/a/b",
        "/a/b*/c",
        "/%61/b/**",
        "/a%2Fb/*",
        "/%2A/b",
        "/a//b",
    ]
    rules = [{"host": "a.test", "paths": [pattern]} for pattern in patterns] + [{"host": "a.test"}]
    policy = load_policy(write("p.yaml", allow=rules))
    for path in [
        "*",
        "/",
        "/a",
        "/a/",
        "/ab",
        "/a/b",
        "/%61/b/",
        "/a/bb/c",
        "/a%2fb/c",
        "/z/b",
        "/a//b",
        "/a/b/c/d/e",
    ]:
        alone = [
            rule for rule in policy.allow if not rule.paths or rule.paths.fullmatch(literal_reading(path))
        ]
        assert list(Judge(policy).request("GET", Target("https", "a.test", 443, path)).rules) == alone, path
