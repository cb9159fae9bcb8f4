"""Minted, signed, stamped and rotated credentials in `check`, `explain`, `test` and `diff`."""

import json

import pytest

from tests.support.tokens import TOKEN

POLICY = """
version: 1
allow: [api.test, s3.test]
credentials:
  app:
    from: {command: [does-not-exist]}
    refresh: 5m
    oauth2: {token_url: "https://login.test/token", client_id: me}
    emulate: ["https://login.test/*/token"]
    hosts: [api.test]
    alias: "sk-ant-{40}"
    stamp: true
    exclusive: true
    paths: [/v1/**]
    limits: {requests: 2}
  aws: {from: {env: UNSET}, aws: {services: [s3]}, hosts: [s3.test]}
tests:
  - request: GET https://api.test/v1/me
    expect: allow
    credentials: [app]
    upstream: {headers: {authorization: "Bearer <secret:app>"}}
  - {request: "GET https://api.test/other", expect: allow, credentials: []}
  - {request: "GET https://api.test/v1", repeat: 3, expect: EGRESS_BUDGET_EXHAUSTED}
  - {request: "GET https://api.test/v1", unavailable: [app], expect: CONTEXT_INVALID}
  - {request: "GET https://s3.test/", unavailable: [app], expect: allow}
  - {request: "POST https://login.test/tenant/token", expect: allow, emulated: app}
  - {request: {url: "https://api.test/v1", headers: {authorization: Bearer mine}}, expect: CREDENTIAL_PLACEMENT_DENIED}
  - {request: "GET https://api.test/v1", response: {body: "<secret:app.replaced>"}, expect: RESPONSE_SECRET_BLOCKED}
  - {request: "GET https://api.test/v1?<secret:app.source>", expect: DLP_BLOCKED}
  - request:
      url: https://s3.test/bucket
      headers: {authorization: "AWS4-HMAC-SHA256 Credential=scrydon_secret_aws/20250101/eu-west-1/s3/aws4_request"}
    expect: allow
    upstream: {headers: {x-amz-security-token: "<secret:aws.session_token>"}}
"""


def test_all_of_it_is_tested_with_no_secret(cli, write):
    write("p.yaml", POLICY)
    assert cli("test", "p.yaml").stdout == "10 tests passed.\n"
    assert cli("check", "--strict", "p.yaml").returncode == 0
    write(
        "p.yaml",
        POLICY.replace("    stamp: true\n", "").replace('    emulate: ["https://login.test/*/token"]\n', ""),
    )
    assert "expected credentials [app], got []" in cli("test", "p.yaml").stdout


def test_explain(cli, write):
    write("p.yaml", POLICY)
    text = cli("explain", "p.yaml", "GET", "https://api.test/v1").stdout
    for words in (
        "adds credential 'app'",
        "minted at https://login.test/token",
        "Bearer <secret:app>",
        "2 of credential 'app'",
    ):
        assert words in text
    assert "answers with sk-ant-2222" in cli("explain", "p.yaml", "POST", "https://login.test/a/token").stdout
    refused = cli(
        "explain", "p.yaml", "GET", "https://api.test/v2", "-H", "Authorization: Bearer scrydon_secret_app"
    )
    assert "do not cover /v2" in refused.stdout and "that allows it" in refused.stdout


@pytest.mark.parametrize(
    ("old", "new", "subject"),
    [
        ("[/v1/**]", "[/v1/**, /v2]", "the paths of credential 'app'"),
        ("requests: 2", "requests: 3", "the budget of credential 'app'"),
        ("exclusive: true", "exclusive: false", "other accounts on api.test"),
        ("services: [s3]", "services: [s3, iam]", "the services of credential 'aws'"),
        ("stamp: false", "stamp: true", "the stamp of credential 'app'"),
        ("methods: [GET]", "methods: [GET, POST]", "the methods of credential 'app'"),
        ("methods: [GET, POST, DELETE, OPTIONS]", "", "the methods of credential 'app'"),
        ("emulate: []", "emulate: [https://login.test/t]", "the token endpoint https://login.test/t"),
    ],
)
def test_diff(cli, write, old, new, subject):
    key = old.partition(":")[0]
    lines = [
        line
        for line in POLICY.partition("tests:")[0].splitlines()
        if old in line or not line.startswith(f"    {key}:")
    ]
    text = (
        "\n".join(lines)
        if old in POLICY
        else "\n".join(lines).replace("    hosts:", f"    {old}\n    hosts:")
    )
    write("old.yaml", text)
    write("new.yaml", text.replace(old, new))
    wider, narrower = (
        json.loads(cli("diff", *files, "--format", "json").stdout)
        for files in (("old.yaml", "new.yaml"), ("new.yaml", "old.yaml"))
    )
    assert (wider["verdict"], narrower["verdict"]) == ("wider", "narrower")
    assert subject in str(wider)


def test_diff_shows_where_a_client_secret_goes(cli, write):
    write("old.yaml", POLICY)
    write("new.yaml", POLICY.replace("https://login.test/token", "https://elsewhere.test/token"))
    assert "elsewhere.test" in cli("diff", "old.yaml", "new.yaml").stdout


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"stamp": True, "auth": ["query:k"]}, "only a header can be stamped"),
        ({"stamp": "Token {secret}"}, "needs a header"),
        ({"stamp": "Token {secret}\nX: y", "auth": ["header:x"]}, "printable ASCII"),
        ({"stamp": True, "aws": {}}, "one service and one region"),
        ({"alias": TOKEN}, "looks like a real token"),
        ({"alias": "a{3}"}, "16 to 1024 characters"),
        ({"refresh": "5m"}, "only a command is refreshed"),
        ({"from": {"command": "x", "refresh": "5m"}}, "beside `from`"),
        ({"aws": {}, "auth": ["bearer"]}, "only ever sign"),
        ({"aws": {}, "oauth2": {"token_url": "https://a.test", "client_id": "a"}}, "of one kind"),
        ({"oauth2": {"token_url": "a.test/token", "client_id": "a"}}, "write it in full"),
        ({"oauth2": {"client_secret": TOKEN}}, "what `from` reads"),
        ({"github_app": {"app_id": 1, "installation_id": 2, "repositories": ["me/x"]}}, "without its owner"),
        ({"emulate": ["https://a.test/token?x"]}, "without the query"),
    ],
    ids=range(14),
)
def test_mistakes_are_named(cli, write, settings, words):
    write(
        "p.yaml", allow=["a.test"], credentials={"a": {"from": {"env": "A"}, "hosts": ["a.test"], **settings}}
    )
    result = cli("check", "p.yaml")
    assert (result.returncode, words in result.stdout, TOKEN in result.stdout) == (1, True, False), (
        result.stdout
    )


@pytest.mark.parametrize(
    ("old", "new"),
    [({"exclusive": True, "auth": ["bearer", "header:shop"]}, {"exclusive": True, "auth": ["bearer"]}), ({"emulate": ["https://a.test/token"]}, {})],
)  # fmt: skip
def test_diff_sees_a_guard_go_with_its_setting(cli, write, old, new):
    for name, settings in (("old.yaml", old), ("new.yaml", new)):
        write(
            name, allow=["a.test"], credentials={"a": {"from": {"env": "A"}, "hosts": ["a.test"], **settings}}
        )
    assert json.loads(cli("diff", "old.yaml", "new.yaml", "--format", "json").stdout)["verdict"] == "mixed"
