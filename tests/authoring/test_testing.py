import json
from xml.etree import ElementTree

import pytest

from broker.authoring.offline import Offline
from broker.policy.cases import Request, Step
from broker.policy.files import presets
from broker.policy.load import load_policy
from broker.scan.detectors import GROUPS
from tests.support.brokers import ROOT

POLICY = """\
version: 1
allow:
  - {id: paced, host: a.test, paths: [/paced], limits: {rate: 2/min, request_timeout: 2m}}
  - {id: few, host: a.test, paths: [/few], limits: {requests: 2, response_bytes: 1MiB}}
  - {id: api, host: a.test}
  - b.test
deny:
  - {id: no-delete, host: a.test, methods: [DELETE]}
credentials:
  key: {from: {command: [touch, ran]}, hosts: [a.test], auth: [bearer, basic, "query:k", body, "header:x-key"]}
redirects: {max_hops: 2}
limits: {deadline: 1d}
"""
PASSING = """\
tests:
  - {request: {method: delete, url: "https://a.test/", headers: {}, body: ""}, expect: TOOL_VENDOR_DESTINATION_DENIED, rule: no-delete}
  - {request: "https://c.test/", expect: egress_denied}
  - {request: "https://c.test/", expect: deny}
  - {request: "https://a.test/", resolves_to: [8.8.8.8, 10.0.0.1], expect: DESTINATION_DENIED}
  - {request: {url: "wss://a.test/", headers: {upgrade: websocket}}, expect: allow}
  - name: substitution
    request:
      method: POST
      url: https://a.test/x?k=scrydon_secret_key#fragment
      headers: {Authorization: "Basic <base64:u:scrydon_secret_key>", Connection: x-hop, X-Hop: 1, X-Two: [1, 2], Content-Encoding: gzip}
      body: <gzip:scrydon_secret_key>
    upstream:
      method: POST
      url: https://a.test/x?k=<secret:key>
      headers: {authorization: "Basic <base64:u:<secret:key>>", x-hop: , x-two: [1, 2], host: a.test}
    expect: allow
  - {request: {method: PUT, url: "https://a.test/", body: {file: body.txt}}, upstream: {body: "<secret:key>"}, expect: allow}
  - {request: {method: PUT, url: "https://a.test/", body: {size: 65MiB}}, expect: REQUEST_TOO_LARGE}
  - {request: {method: PUT, url: "https://a.test/", body: {size: 5MiB}}, response: {body: {size: 9MiB}}, expect: allow}
  - {request: "https://a.test/?q=<sample:npm_token>", findings: [npm_token], expect: DLP_BLOCKED}
  - {request: "https://a.test/", response: {headers: {content-encoding: gzip}, body: "<gzip:<secret:key>>"}, expect: RESPONSE_SECRET_BLOCKED}
  - {request: "https://a.test/", response: {status: 302, headers: {location: "https://c.test/"}}, expect: REDIRECT_DENIED}
  - {request: "https://a.test/few", response: {body: {size: 2MiB}}, expect: RESULT_TOO_LARGE}
  - {request: "https://a.test/", response: {after: 9m}, expect: allow}
  - {request: "https://a.test/", response: {after: 11m}, expect: EGRESS_TIMEOUT}
  - name: a client drops Authorization on the way to another host
    request: {method: POST, url: "https://a.test/", headers: {authorization: Bearer scrydon_secret_key}, body: x}
    redirects: [/next, "https://b.test/end"]
    upstream: {method: GET, url: "https://b.test/end", headers: {authorization: }, body: ""}
    expect: allow
  - {request: {url: "https://a.test/", headers: {x-key: scrydon_secret_key}}, redirects: "https://b.test/", expect: CREDENTIAL_PLACEMENT_DENIED}
  - {request: "https://a.test/", redirects: [/1, /2, /3], expect: REDIRECT_DENIED}
  - {request: "https://a.test/", redirects: "https://b.test/", resolves_to: 10.0.0.1, rule: b.test, expect: DESTINATION_DENIED}
  - {request: "https://a.test/few", repeat: 3, expect: EGRESS_BUDGET_EXHAUSTED}
  - {request: "https://a.test/few", repeat: 2, expect: allow, name: each test starts afresh}
  - steps:
      - {request: "https://a.test/paced", repeat: 2, delay: 0s, expect: allow}
      - {request: "https://a.test/paced", wait: 15s, delay: 45s, expect: allow}
      - {request: "https://a.test/", wait: 3000d, expect: TIMEOUT}
"""


def test_every_kind_of_case(cli, write):
    write("body.txt", "scrydon_secret_key")
    file = write("p.yaml", POLICY + PASSING)
    result = cli("test", "p.yaml", "--threshold", "100%")
    assert result.stdout + result.stderr == "Rule coverage: 100% (5 of 5).\n22 tests passed.\n"
    assert result.returncode == 0
    assert not (file.parent / "ran").exists()


@pytest.mark.parametrize(
    "url",
    [
        "",
        "a.test",
        "https://",
        "https://[",
        "https://a.test:x/",
        "https://a.test@b.test/",
        "ftp://a.test/",
        "https://a b/",
        "https://a.test/a b",
        "https://a\r\n.test/",
    ],
)
def test_a_url_that_cannot_be_parsed_is_a_result(cli, write, url):
    write(
        "p.yaml", allow=["*"], tests=[{"request": {"url": url}, "expect": "TOOL_VENDOR_DESTINATION_DENIED"}]
    )
    assert cli("test", "p.yaml").stdout == "1 test passed.\n"


FAILING = {
    "{request: 'https://c.test/', expect: allow}": "expected allow, got TOOL_VENDOR_EGRESS_DENIED: no allow rule covers GET https://c.test/",
    "{request: 'https://a.test/', expect: deny}": "expected deny, got allow by rule 'api'",
    "{request: 'https://c.test/', expect: DLP_BLOCKED}": "expected TOOL_VENDOR_DLP_BLOCKED, got TOOL_VENDOR_EGRESS_DENIED: no allow rule covers GET https://c.test/",
    "{request: 'https://a.test/', expect: allow, rule: few}": "expected rule 'few' to decide, got 'api'",
    "{request: 'https://a.test/', expect: allow, findings: npm_token}": "expected findings [npm_token], got []",
    "{request: 'https://a.test/', expect: allow, delay: 1s}": "expected a delay of 1s, got 0s",
    "{request: 'https://c.test/', expect: deny, upstream: {}}": "expected the upstream to receive the request, but nothing was sent",
    "{request: {url: 'https://a.test/', headers: {x-key: scrydon_secret_key}}, expect: allow, upstream: {headers: {x-key: }}}": "expected the upstream's header x-key to be none, got '<secret:key>'",
    "{request: DELETE a.test/x, expect: deny}": "it is denied only because the request is malformed: the destination is unclear: a request to a proxy needs an absolute URL or CONNECT. If that is meant, expect TOOL_VENDOR_DESTINATION_DENIED",
    "{request: 'https://c.test/', redirects: /x, expect: deny}": "it is denied only because no redirect was reached: no allow rule covers GET https://c.test/. If that is meant, expect TOOL_VENDOR_EGRESS_DENIED",
    "{request: 'DELTE https://a.test/', expect: allow}": "expected allow, got TOOL_VENDOR_EGRESS_PROTOCOL_INVALID: unreadable HTTP/1: the method is unknown",
    "{steps: [{request: 'https://a.test/', expect: deny}, {request: 'https://a.test/', expect: allow}]}": "step 1: expected deny, got allow by rule 'api'",
}


def test_every_expectation_can_fail(cli, write):
    write("p.yaml", POLICY + "tests:\n" + "".join(f"- {case}\n" for case in FAILING))
    result = cli("test", "p.yaml", "--format", "json")
    answer = json.loads(result.stdout)
    assert (result.returncode, answer["passed"], answer["failed"]) == (1, 0, len(FAILING))
    assert [row["failures"] for row in answer["tests"]] == [[text] for text in FAILING.values()]


def test_reports(cli, write):
    name = "<b> & \x1b[2J\n::error::x"
    write("p.yaml", POLICY)
    cases = [
        {"name": "good", "request": "https://b.test/", "expect": "allow"},
        {"name": name, "request": "https://c.test/", "expect": "allow"},
    ]
    file = write("tests/t.yaml", policy="../p.yaml", tests=cases)

    result = cli("test", "tests", "--junit", "out/junit.xml", "--format", "github", "--coverage")
    lines = result.stdout.splitlines()
    assert lines[0].startswith(
        "::error file=tests/t.yaml,line=9,col=11,title=<b> & \\x1b[2J\\n%3A%3Aerror%3A%3Ax::expected allow"
    )
    assert (
        lines[1] == "::warning file=p.yaml,line=3,col=5,title=Rule coverage::no test exercises rule 'paced'"
    )
    assert lines[-2:] == ["Rule coverage: 20% (1 of 5).", "1 of 2 tests failed."]
    (suite,) = ElementTree.parse(file.parents[1] / "out/junit.xml").getroot()
    assert (suite.get("name"), suite.get("tests"), suite.get("failures")) == ("p.yaml", "2", "1")
    assert [[child.tag for child in case] for case in suite] == [[], ["failure"]]

    assert cli("test", ".", "--run", "^GO", "-v").stdout == "ok   good\n1 test passed.\n"
    assert [cli("test", ".", "--run", "good", "--threshold", least).returncode for least in ("20", "21")] == [
        0,
        1,
    ]


@pytest.mark.parametrize(
    ("text", "arguments", "words"),
    [
        (POLICY, [], "found no tests"),
        (POLICY + "tests: [{request: x, expect: deny}]", ["--run", "nope"], "no test's name matches"),
        (POLICY + "tests: [{request: '<secret:kye>', expect: deny}]", [], "did you mean 'key'?"),
        (POLICY + "tests: [{request: '<sample:pii>', expect: deny}]", [], "no detector 'pii'"),
        (POLICY + "tests: [{request: x, expect: denied}]", [], "write allow, deny or a code"),
        (POLICY + "tests: [{request: x, expect: deny, rule: apl}]", [], "did you mean 'api'?"),
        (
            POLICY + "tests: [{request: {url: x, body: {file: gone}}, expect: deny}]",
            [],
            "cannot read the body",
        ),
        (POLICY + "tests: [{request: '<secrets:key>', expect: deny}]", [], "stands for nothing"),
        (POLICY + "alow:\ntests: [{request: '<secret:x>', expect: deny, rule: zz}]", [], "found 3 errors"),
        ("policy: gone.yaml\ntests: [{request: x, expect: deny}]", [], "cannot read gone.yaml"),
        ("policy: preset:github\ntest: [{request: x, expect: deny}]", [], "did you mean 'tests'?"),
    ],
    ids=range(11),
)
def test_no_answer_is_exit_2(cli, write, text, arguments, words):
    write("p.yaml", text)
    result = cli("test", ".", *arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert words in result.stderr


def test_an_included_files_tests_run_once_on_the_whole_policy(cli, write):
    write("policy.yaml", include=["team.yaml", "preset:github"], allow=["a.test"])
    write("team.yaml", tests=[{"request": "https://a.test/", "expect": "allow"}])
    assert cli("test", ".", "--coverage").stdout == "Rule coverage: 100% (1 of 1).\n1 test passed.\n"


def test_no_test_in_a_folder_is_passed_over(cli, write):
    failing = [{"request": "https://b.test/", "expect": "allow"}]
    file = write("d/base.yaml", allow=["a.test"], tests=failing)
    write("d/prod.yaml", include=["base.yaml"], allow=["b.test"])
    assert [cli("test", *paths).returncode for paths in (["d"], ["d/base.yaml", "d/prod.yaml"])] == [0, 1]
    write("d/indented.yaml", f"  policy: base.yaml\n  tests: {failing}")
    write("d/t.json", json.dumps({"policy": "base.yaml", "tests": failing}))
    write("elsewhere/t.yaml", policy="../d/base.yaml", tests=failing)
    (file.parent / "linked").symlink_to("../elsewhere")
    (file.parent / "loop").symlink_to(".")
    write("d/.gitlab-ci.yml", "tests: {script: x}")
    write("d/.github/labeler.yml", "tests: [x]")
    write("d/.github/t.yaml", policy="../base.yaml", tests=failing)
    write("d/.venv/t.yaml", policy="../base.yaml", tests=failing)
    assert cli("test", "d").stdout.endswith("4 of 5 tests failed.\n")
    for text in (f"Policy: base.yaml\nTests: {failing}", str(failing)):
        write("d/odd.yaml", text)
        assert cli("test", "d").returncode == 2


def test_addons_take_part(cli, write):
    write("p.yaml", allow=["a.test"], tests=[{"request": "https://a.test/", "expect": "EGRESS_DENIED"}])
    write("addon.py", "def request(flow):\n    flow.kill()\n")
    assert [cli("test", "p.yaml", *more).returncode for more in ([], ["--addon", "addon.py"])] == [1, 0]


@pytest.mark.slow
def test_every_detector_has_a_sample_that_it_finds(write):
    policy = write(
        "p.yaml",
        allow=["a.test"],
        dlp={"detect": list(GROUPS), "patterns": {"own": r"(?i)orion-\w+-\d{6}\b"}},
    )
    offline = Offline(load_policy(policy))
    for name in ["own", *(name for name, members in GROUPS.items() if len(members) == 1)]:
        ((outcome,),) = offline.run([Step(Request("https://a.test/", "POST", (), f"<sample:{name}>"))])
        assert name in [found["detector"] for found in outcome.record.get("findings", ())], name


def test_shipped_policies_are_clean_and_every_rule_is_tested(cli):
    assert cli("check", "--strict", ROOT / "policies").returncode == 0
    result = cli("test", ROOT / "policies", "--threshold", "100", "--format", "json")
    assert result.returncode == 0, result.stdout
    tested = {row["policy"] for row in json.loads(result.stdout)["tests"]}
    assert tested == {str(file) for file in ROOT.glob("policies/*/*.yaml")}
    assert {"github", "gitlab", "openai", "anthropic", "huggingface", "slack", "stripe"} <= presets().keys()
