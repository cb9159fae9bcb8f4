"""From `serve --report-only` to a draft, and `init` and `audit` beside it."""

import gzip
import json
import os
import sys

import pytest
import yaml

from broker.policy.files import presets
from broker.policy.load import load_policy
from tests.support.brokers import policy_for
from tests.support.client import fetch
from tests.support.processes import BIN
from tests.support.tokens import KEY, TOKEN
from tests.support.upstream import Reply

BEARER = {"Authorization": "Bearer scrydon_secret_key"}


def record(method, path, host="a.test", **more):
    members = {
        "time": "2030-01-01T00:00:00.000Z",
        "requestId": "id",
        "decision": "deny" if "code" in more else "allow",
    }
    return (
        json.dumps(
            members | {"method": method, "scheme": "https", "host": host, "port": 443, "path": path} | more
        )
        + "\n"
    )


@pytest.fixture
def learn(cli, write):
    def learn(records, *options):
        write("log", "".join(records))
        draft = write("draft.yaml", cli("learn", "log", *options).stdout)
        assert cli("check", "--strict", "draft.yaml").returncode == 0
        assert cli("test", "draft.yaml", "--threshold", "100").returncode == 0
        return yaml.safe_load(draft.read_text())["allow"], draft.read_text()

    return learn


def test_a_method_that_a_form_asks_for_is_learnt(start, upstream, api, learn):
    broker = start(policy_for(allow=[]), "--report-only")
    assert fetch(broker, api, "POST", "/x", body=b"_method=patch").code is None
    rules, _ = learn([json.dumps(broker.record()) + "\n"])
    assert [rule["methods"] for rule in rules] == [["PATCH", "POST"]]


def test_report_only_forwards_what_only_the_allow_list_refuses(start, upstream, serve_upstream, api):
    policy = policy_for(
        allow=[{"host": api, "paths": ["/listed"]}],
        deny=["denied.test"],
        network={
            "hosts": {
                **dict.fromkeys(["api.test", "other.test", "denied.test"], "127.0.0.1"),
                "private.test": "127.0.0.2",
            }
        },
    )
    broker, other, port = start(policy, "--report-only"), f"other.test:{upstream.port}", upstream.port
    assert "report-only" in broker.log
    assert [fetch(broker, api, "GET", path, BEARER).code for path in ("/listed", "/unlisted")] == [None, None]
    assert fetch(broker, other).code is None
    assert [seen.headers.get("authorization") for seen in upstream.seen] == [
        f"Bearer {KEY}",
        f"Bearer {KEY}",
        None,
    ]
    assert [(each["rule"], each.get("wouldDeny")) for each in broker.records()] == [
        (api, None),
        *[(None, "TOOL_VENDOR_EGRESS_DENIED")] * 2,
    ]

    upstream.reset()
    second = serve_upstream()
    assert fetch(broker, f"denied.test:{port}").code == "DESTINATION_DENIED"
    assert fetch(broker, f"private.test:{port}").code == "DESTINATION_DENIED"
    assert fetch(broker, other, headers=BEARER).code == "CREDENTIAL_PLACEMENT_DENIED"
    assert fetch(broker, f"api.test:{second.port}", headers=BEARER).code == "CREDENTIAL_PLACEMENT_DENIED"
    assert fetch(broker, other, "POST", body=TOKEN.encode()).code == "DLP_BLOCKED"
    assert upstream.seen == second.seen == []

    for host, code in (
        ("other.test", None),
        ("denied.test", "REDIRECT_DENIED"),
        ("private.test", "REDIRECT_DENIED"),
    ):
        upstream.reply = Reply(b"", {"Location": f"https://{host}:{port}/asset"}, 302)
        assert fetch(broker, api, "GET", "/listed").code == code
    assert broker.records()[-3]["wouldDeny"] == "TOOL_VENDOR_REDIRECT_DENIED"


def test_a_draft_allows_what_was_seen_and_no_more(cli, start, upstream, api, tmp_path):
    broker, other = start(policy_for(), "--report-only"), f"other.test:{upstream.port}"
    seen = [(api, "GET", "/issues/1"), (api, "POST", "/issues"), (api, "GET", "/download")]
    for request in seen:
        upstream.reply = (
            Reply(b"", {"Location": f"https://{other}/asset"}, 302) if request[2] == "/download" else Reply()
        )
        assert fetch(broker, *request).code is None
    assert cli("learn", broker.audit_file, "-o", "draft.yaml").returncode == 0
    assert cli("learn", broker.audit_file, "-o", "draft.yaml").returncode == 2
    assert cli("test", "draft.yaml").returncode == 0

    upstream.reply = Reply()
    strict = start(policy_for(include=[str(tmp_path / "draft.yaml")]))
    assert {
        fetch(strict, *request).code
        for request in [*seen, (api, "GET", "/issues/2"), (other, "GET", "/asset")]
    } == {None}
    assert {
        fetch(strict, *request).code
        for request in [(api, "PUT", "/issues/1"), (api, "GET", "/admin"), (other, "GET", "/")]
    } == {"EGRESS_DENIED"}

    summary = cli("audit", broker.audit_file, strict.audit_file).stdout
    assert summary.startswith("11 requests, 3 denied, 3 only reported\n")
    assert f"2 x TOOL_VENDOR_EGRESS_DENIED: {api}\n    reason: no allow rule covers PUT" in summary
    refused = fetch(strict, other).headers["x-egress-request-id"]
    assert (
        json.loads(cli("audit", strict.audit_file, "--id", refused, "--format", "json").stdout)
        == strict.records()[-1]
    )


def test_paths_are_grouped(learn):
    records = [record("GET", f"/simple/package-{letter}/") for letter in "abcdefghij"]
    records += [
        record("HEAD", "/users/7"),
        record("PUT", "/users/8"),
        record("GET", "/bot/scrydon_secret_bot", credentials=["bot"]),
    ]
    rules, text = learn([*records, record("GET", "/simple/package-a/")])
    assert rules == [
        {"host": "a.test", "methods": ["GET"], "paths": ["/bot/scrydon_secret_bot", "/simple/*/"]},
        {"host": "a.test", "methods": ["GET", "PUT"], "paths": ["/users/*"]},
    ]
    assert "#   bot: {from: {env: BOT_TOKEN}, hosts: [a.test]}" in text
    assert learn(records, "--paths", "none")[0] == [{"host": "a.test", "methods": ["GET", "PUT"]}]
    assert len(learn(records, "--paths", "exact")[0][0]["paths"]) == 12
    mixed = [
        record("GET", path)
        for path in [
            *(f"/{n}/meta" for n in range(12)),
            *(f"/{n}" for n in "ghijklm"),
            "/admin/users",
            "/a[b]",
        ]
    ]
    assert [path for path in learn(mixed)[0][0]["paths"] if len(path) > 2] == [
        "/*/meta",
        "/a[b]",
        "/admin/users",
    ]
    scattered = [record("GET", f"/files/p{n}/q{n}") for n in range(30)] + [record("GET", "/repos/me/keys")]
    assert learn(scattered)[0][0]["paths"] == ["/files/**", "/repos/me/keys"]


def test_the_sandbox_cannot_write_the_policy(learn):
    hostile = [
        record("GET", path)
        for path in ("/**", "/%2A", "/a/../b", "/x\nallow: ['*']", "/<secret:k>", "/[github_token]")
    ]
    hostile += [
        record("GET", "/", host) for host in ("*", "169.254.169.254", "[github_token].test", "a\n- b.test")
    ]
    hostile += [record("X\nY", "/"), record("GET", "/", "b.test", code="TOOL_VENDOR_DLP_BLOCKED")]
    rules, text = learn(
        [*hostile, record("GET", "/a:b,c'\"&"), record("GET", "/ok", credentials=["k\nallow: ['*']"])]
    )
    assert rules == [{"host": "a.test", "methods": ["GET"], "paths": ["/a:b,c'\"&", "/ok"]}]
    assert "#   GET b.test: refused with TOOL_VENDOR_DLP_BLOCKED\n" in text


def test_denied_requests_and_a_base_policy(learn, write):
    records = [record("GET", "/"), record("GET", "/", "b.test", code="TOOL_VENDOR_EGRESS_DENIED")]
    write("base.yaml", allow=["a.test"])
    options = [[], ["--denied"], ["--denied", "--policy", "base.yaml"]]
    assert [[rule["host"] for rule in learn(records, *each)[0]] for each in options] == [
        ["a.test"],
        ["a.test", "b.test"],
        ["b.test"],
    ]


def test_learning_beside_a_policy(cli, write):
    write(
        "base.yaml", allow=[{"host": "a.test", "paths": "/ok", "allow_private": True}], include="learned.yaml"
    )
    write("learned.yaml", "")
    refused = {
        "code": "TOOL_VENDOR_REDIRECT_DENIED",
        "sent": True,
        "planeReason": "deny rule 'x' matches",
        "redirectTarget": "https://c.test/",
    }
    write(
        "log",
        record("GET", "/new", status=302, redirectTarget="https://b.test/x")
        + record("GET", "/ok", **refused)
        + '{"a":'
        + "[" * 100_000,
    )
    draft = cli("learn", "log", "--policy", "base.yaml", "--denied").stdout
    assert [(rule["host"], rule.get("allow_private")) for rule in yaml.safe_load(draft)["allow"]] == [
        ("a.test", True),
        ("b.test", None),
    ]
    assert "redirected there:\n#   GET https://b.test/x\n" in draft
    assert (
        "would be lost"
        in cli("learn", "log", "--policy", "base.yaml", "-o", "learned.yaml", "--force").stderr
    )


def test_logs_as_they_are_kept(cli, write, tmp_path):
    line = record("GET", "/", "\x1b[2J.test", requestId="abc-1")
    write("mixed", f"\ufeff{line[:-1]}\r\negress-broker: listening\nbroker-1  | {line}{line[:40]}")
    (tmp_path / "old.gz").write_bytes(gzip.compress(line.encode()))
    (tmp_path / "wide").write_text(line, "utf-16")
    write("empty", "")
    result = cli("audit", "mixed", "old.gz", "-", input=line)
    assert result.stdout.startswith("4 requests, 0 denied\n")
    assert "Passed over 2 lines" in result.stdout and "\x1b" not in result.stdout
    assert json.loads(cli("audit", "old.gz", "--format", "json").stdout)["destinations"][0]["requests"] == 1
    assert "requestId       abc-1\n" in cli("audit", "old.gz", "--id", "ABC").stdout
    assert "UTF-8" in cli("audit", "wide").stderr
    runs = [
        ["audit", "empty"],
        ["audit", "mixed", "--id", "x"],
        ["audit", "gone"],
        ["learn", "empty"],
        ["learn", "wide"],
    ]
    assert [cli(*arguments).returncode for arguments in runs] == [0, 1, 2, 2, 2]


@pytest.fixture
def init(cli, tmp_path):
    def init(*arguments, **environment):
        result = cli(
            "init", *arguments, **{"HOME": str(tmp_path), "PATH": f"{BIN}:{os.environ['PATH']}"} | environment
        )
        assert result.returncode == 0, result.stderr
        assert cli("check", "--strict", "policy.yaml").returncode == 0
        assert cli("test", "policy.yaml").returncode == 0
        return load_policy(tmp_path / "policy.yaml")

    return init


def test_init_reads_the_configured_indexes(init, cli, write, program, tmp_path):
    program("npm")
    write(
        "pip.conf",
        "[global]\nindex-url = https://old.test/\nextra-index-url =\n  https://me:hunter2@x.test:8443/simple\n  file:///wheels\n",
    )
    write(
        ".npmrc",
        "registry=https://mirror.test/npm/\n@corp:registry=http://scoped.test:4873\n//scoped.test/:_authToken=hunter2\n",
    )
    policy = init(
        PIP_CONFIG_FILE=str(tmp_path / "pip.conf"),
        PIP_INDEX_URL="https://mirror.test/simple",
        NPM_CONFIG_USERCONFIG=str(tmp_path / ".npmrc"),
    )
    assert sorted(str(rule.host) for rule in policy.allow) == [
        "http://scoped.test:4873",
        "https://mirror.test",
        "https://x.test:8443",
    ]
    assert all(
        (rule.methods, rule.settings) == ({"GET", "HEAD"}, {"responses_action": "report"})
        for rule in policy.allow
    )
    assert "hunter2" not in (tmp_path / "policy.yaml").read_text()
    assert cli("init").returncode == 2


def test_init_knows_both_hosts_of_pips_own_index(init, tmp_path):
    from pip._internal.models.index import PyPI

    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/pip").write_text(f'#!/bin/sh\nexec {sys.executable} -m pip "$@"\n')
    (tmp_path / "bin/pip").chmod(0o755)
    policy = init(PATH=str(tmp_path / "bin"), PIP_CONFIG_FILE=os.devnull)
    assert [rule.host.host for rule in policy.allow] == [PyPI.netloc, PyPI.file_storage_domain]


def test_init_with_presets_and_no_package_tools(init, cli):
    policy = init("--preset", ",".join(presets()), PATH="/nonexistent")
    assert policy.credentials.keys() == {name.partition("-")[0] for name in presets()}
    assert "did you mean 'github'?" in cli("init", "-", "--preset", "githb", "--no-indexes").stderr


def test_a_calls_own_record_is_no_request(cli, write):
    write("log", record("GET", "/") + record("CALL", "/tool", "extension", scheme=None, port=None))
    result = cli("learn", "log")
    assert ("a.test" in result.stdout, "extension" in result.stdout + result.stderr) == (True, False)
