import base64
import json

import pytest
import yaml

from tests.support.tokens import TOKEN

POLICY = {
    "allow": [{"id": "api", "host": "a.test", "paths": ["/v1/**"], "limits": {"requests": 2}}, "b.test"],
    "deny": [{"id": "no-delete", "host": "a.test", "methods": ["DELETE"]}],
    "credentials": {
        "key": {"from": {"env": "KEY"}, "hosts": ["a.test"], "auth": ["bearer", "basic", "body"]}
    },
    "limits": {"request_bytes": 100, "response_bytes": 100},
}
BEARER = ["-H", "Authorization: Bearer scrydon_secret_key"]
API = "https://a.test/v1/x"


@pytest.fixture
def explain(cli, write):
    write("p.yaml", **POLICY)

    def explain(*arguments, policy="p.yaml"):
        result = cli("explain", policy, *arguments, "--format", "json")
        answer = json.loads(result.stdout)
        assert result.returncode == (answer["decision"] == "deny")
        return answer

    return explain


def test_an_allowed_request(cli, write, explain):
    write("body", '{"k": "scrydon_secret_key"}')
    arguments = ["post", API, "-H", "Authorization: Basic <base64:u:scrydon_secret_key>", "--data", "@body"]
    answer = explain(*arguments)
    assert (answer["decision"], answer["rule"], answer["ruleAt"]["line"], answer["credentials"]) == (
        "allow",
        "api",
        3,
        ["key"],
    )
    assert {row["verdict"] for row in answer["trace"]} == {"pass"}
    printed = cli("explain", "p.yaml", *arguments, KEY="the-real-secret").stdout
    assert "pass  rule 'api' (p.yaml:3), which sets limits.requests\n" in printed
    assert "  Authorization: Basic <base64:u:<secret:key>>\n" in printed
    assert '  {"k": "<secret:key>"}\n' in printed
    assert "the-real-secret" not in printed


REMEDIES = {
    "destination": (["PUT", "https://c.test:8443/a/b?q"], "destination", {"allow": [{"host": "c.test:8443", "methods": ["PUT"], "paths": ["/a/b"]}]}),
    "address": (["GET", "https://b.test/", "--resolves-to", "10.0.0.1"], "addresses", {"allow": [{"host": "b.test", "methods": ["GET"], "paths": ["/"], "allow_private": True}]}),
    "header": (["GET", API, "-H", "Via: x"], "headers", {"headers": {"permit": ["via"]}}),
    "binding": (["GET", "https://b.test/", *BEARER], "placeholders", {"credentials": {"key": {"hosts": ["a.test", "https://b.test"]}}}),
    "placement": (["GET", API + "?k=scrydon_secret_key"], "placeholders", {"credentials": {"key": {"auth": ["basic", "bearer", "body", "query:k"]}}}),
    "quoted placeholder": (["PUT", "https://b.test/", "-d", "scrydon_secret_key"], "placeholders", {"allow": [{"host": "b.test", "methods": ["PUT"], "paths": ["/"], "body_placeholders": "text"}]}),
    "size": (["PUT", API, "-d", "x" * 101], "request_size", {"allow": [{"host": "a.test", "methods": ["PUT"], "paths": ["/v1/x"], "limits": {"request_bytes": 101}}]}),
    "response size": (["GET", API, "--response-data", "x" * 101], "response_size", {"allow": [{"host": "a.test", "methods": ["GET"], "paths": ["/v1/x"], "limits": {"response_bytes": 101}}]}),
    "redirect": (["POST", API, "--status", "303", "--response-header", "Location: //c.test/y"], "redirects", {"allow": [{"host": "c.test", "methods": ["GET"], "paths": ["/y"]}]}),
    "a method in a form": (["POST", "https://c.test/x", "-H", "Content-Type: application/x-www-form-urlencoded", "-d", "_method=put"], "destination", {"allow": [{"host": "c.test", "methods": ["POST", "PUT"], "paths": ["/x"]}]}),
    "two causes": (["GET", "http://c.test/a/../b", "-H", "Via: x"], "destination", {"allow": [{"host": "http://c.test", "methods": ["GET"]}], "headers": {"permit": ["via"]}}),
}  # fmt: skip


@pytest.mark.parametrize(("arguments", "stage", "change"), REMEDIES.values(), ids=REMEDIES)
def test_the_smallest_change_that_allows_it(explain, write, arguments, stage, change):
    answer = explain(*arguments)
    assert [(row["stage"], row["detail"]) for row in answer["trace"] if row["verdict"] == "deny"] == [
        (stage, answer["planeReason"])
    ]
    assert (yaml.safe_load(answer["remedy"]["change"]), answer["remedy"]["allows"]) == (change, True)
    credentials = {"key": POLICY["credentials"]["key"] | change.get("credentials", {}).get("key", {})}
    write(
        "new.yaml",
        **POLICY | change | {"allow": change.get("allow", []) + POLICY["allow"], "credentials": credentials},
    )
    assert explain(*arguments, policy="new.yaml")["decision"] == "allow"


@pytest.mark.parametrize(
    ("arguments", "stage", "words"),
    [
        (["DELETE", API], "destination", "Narrow or remove rule 'no-delete' at p.yaml:11"),
        (["GET", "http://169.254.169.254/latest"], "destination", "metadata service"),
        (["GET", "a.test/v1"], "destination", "Give the whole URL"),
        (["GET", API, "--repeat", "3"], "budget", "Raise the limit"),
        (
            ["GET", API, *BEARER, "--response-data", "<base64:<secret:key>>"],
            "response_secrets",
            "bound secret",
        ),
    ],
    ids=range(5),
)
def test_where_no_rule_is_offered(explain, arguments, stage, words):
    answer = explain(*arguments)
    assert [row["stage"] for row in answer["trace"] if row["verdict"] == "deny"] == [stage]
    assert answer["remedy"]["change"] == ""
    assert words in answer["remedy"]["note"]


def test_later_stages_are_not_reached(explain):
    answer = explain("PUT", API, "-d", TOKEN, "--status", "200")
    assert [row["verdict"] for row in answer["trace"]] == ["pass"] * 5 + ["deny"] + ["not reached"] * 6
    assert answer["outbound"] is None
    assert yaml.safe_load(answer["remedy"]["change"]) == {
        "dlp": {"ignore": [answer["findings"][0]["fingerprint"]]}
    }


@pytest.mark.parametrize("style", ["text", "json", "github"])
def test_a_token_in_the_request_is_not_printed(cli, write, style):
    write("p.yaml", allow=[{"host": "a.test", "dlp": {"action": "report"}}])
    encoded = base64.b64encode(f"u:{TOKEN}".encode()).decode()
    for url in (
        f"https://a.test/{TOKEN}",
        f"https://b.test/{TOKEN}/\x1b[2J",
        f"https://{TOKEN}.test/",
        f"https://b.test/{TOKEN}",
    ):
        printed = cli(
            "explain",
            "p.yaml",
            "PUT",
            url,
            "-H",
            f"X: {TOKEN}",
            "-H",
            f"Authorization: Basic {encoded}",
            "-d",
            TOKEN,
            "--format",
            style,
        ).stdout
        assert "destination" in printed and encoded[:30] not in printed
        assert TOKEN[4:].lower() not in printed.lower() and "\x1b" not in printed


def test_bad_input_is_exit_2(cli, write):
    write("p.yaml", **POLICY)
    write("bad.yaml", alow=[])
    runs = [
        ["bad.yaml"],
        ["gone.yaml"],
        ["p.yaml", "-H", "x"],
        ["p.yaml", "-d", "@gone"],
        ["p.yaml", "--resolves-to", "x"],
    ]
    assert [cli("explain", policy, "PUT", API, *more).returncode for policy, *more in runs] == [2] * 5


def test_curls_ways_of_giving_a_body_and_a_user(cli, write):
    write("p.yaml", **POLICY)
    assert "a=1&b=2" in cli("explain", "p.yaml", "POST", API, "-d", "a=1", "-d", "b=2").stdout
    assert cli("explain", "p.yaml", "POST", API, "-d", "a=scrydon_secret_none", "-d", "b=2").returncode == 1
    assert "whole body" in cli("explain", "p.yaml", "POST", API, "-d", "@p.yaml", "-d", "b=2").stderr
    assert "Authorization: Basic" in cli("explain", "p.yaml", "GET", "https://me:x@a.test/v1/x").stdout
