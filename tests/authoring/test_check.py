import json

import jsonschema
import pytest
import yaml

from broker.authoring.warnings import policy_warnings
from broker.policy.files import Library
from broker.policy.load import load
from broker.policy.schema import json_schema
from tests.support.brokers import ROOT
from tests.support.tokens import TOKEN

V = "version: 1\n"
KEY = "credentials: {key: {from: {env: KEY}, hosts: [%s]}}"

WARNINGS = {
    "allow:\n- a.test\n- A.test.": "4: rule 'A.test.' is shadowed: rule 'a.test' (p.yaml:3) allows the same",
    "allow:\n- '*.a.test'\n- {host: x.a.test, methods: GET}": "4: rule 'x.a.test' is shadowed",
    "allow:\n- {host: a.test, methods: GET}\n- a.test": "3: rule 'a.test' is shadowed",
    "allow:\n- {host: a.test, paths: /a/**}\n- {host: a.test, paths: /b/*}\n- {id: x, host: a.test, paths: [/a/1, /b/1]}": "5: rule 'x' is shadowed",
    "allow:\n- {host: a.test, limits: {requests: 9}}\n- {host: a.test, paths: /a, limits: {requests: 1}}": "so its limits.requests never applies",
    "allow:\n- {host: a.test, dlp: {action: report}}\n- {host: a.test, dlp: {action: block}, allow_private: true}": "4: the dlp.action of rule",
    "allow: [x.a.test]\ndeny: ['*.a.test']": "2: rule 'x.a.test' is unreachable: deny rule '*.a.test' (p.yaml:3)",
    "allow: [{host: a.test, paths: /Admin/x}]\ndeny: [{host: a.test, paths: /admin/**}]": "2: rule 'a.test' is unreachable",
    "allow: [a.test]\nnetwork: {hosts: {a.test: 10.0.0.1}}": "unreachable: a.test resolves to 10.0.0.1",
    "allow: [a.test]\ndeny: [{host: a.tset, methods: DELETE}]": "3: deny rule 'a.tset' is unreachable",
    "allow: [a.test]\ndeny:\n- {host: a.test, paths: /a/**}\n- {host: a.test, paths: /a/b}": "5: deny rule 'a.test#3' is shadowed",
    "deny: [b.test, B.test]": "deny rule 'B.test' is shadowed",
    "deny: [10.0.0.0/8, 10.1.0.0/16]": "deny rule '10.1.0.0/16' is shadowed",
    **{
        f"allow: [a.test]\ndeny: [{{host: a.test, paths: '{path}'}}]": "is taken as plain text"
        for path in ("/repos/{owner}/keys", "/users/:id", "/admin/.*", "/a, /b", "/a,", "/a\xa0", "/\u200ba")
    },
    **{
        f"dlp:\n patterns:\n  p: {pattern}": "4: pattern 'p' looks for"
        for pattern in ("\u2018ORION-\\d+\u2019", r"/ORION-\d+/i", r"'ORION-\\d{6}'")
    },
    "allow: ['*']": "allows every host",
    "allow: ['*.com']": "com is a public suffix",
    "allow: ['*.github.io']": "github.io is a public suffix",
    "allow: ['*.公司.cn']": "is a public suffix",
    "allow: ['*.amazonaws.com']": "covers the public suffix",
    "allow: ['*.a.test']\n" + KEY % "'*.a.test'": "3: credential 'key' is bound to *.a.test, so whoever",
    "allow: [a.test]\n" + KEY % "a.test, b.test": "bound to b.test, which no rule allows",
    "allow: [a.test]\n" + KEY % "'a.test:8443'": "which no rule allows",
    "allow: ['*.a.test']\ndeny: [x.a.test]\n" + KEY % "x.a.test": "which no rule allows",
    "allow: ['http://a.test']\n" + KEY % "a.test": "plain http only",
    "network: {parent_proxy: 'http://u:hunter2@p.test'}": "password is in the file",
}
SOUND = [
    r"dlp: {patterns: {a: '/home/\w+/', b: 'C:\\Users\\\w+', c: 'C:\\data'}}",
    "allow: ['*.example.com', example.com, 'http://example.com']\ndeny: [x.example.com, elsewhere.test, 10.0.0.0/8]",
    "allow: [{host: a.test, paths: /a, limits: {requests: 1}}, a.test]",
    "allow: [a.test, {host: a.test, paths: /a, responses: {action: report}}]",
    "allow: [{id: reads, host: a.test, methods: GET}, a.test]\ndeny: [{host: a.test, methods: DELETE}]",
    "allow: ['http://localhost:8080', '*.a.test']\n" + KEY % "localhost, x.a.test",
    "include: [preset:github]\ndeny: [{host: api.github.com, methods: DELETE}]",
    "allow: [{host: a.test, paths: ['/v1/m:predict', '/.well-known/*', '/$batch', '/*.*']}]",
    "include: [preset:github]\nallow: [api.github.com]",
]


def warnings(write, text):
    return [
        str(found).split("p.yaml:", 1)[1]
        for found in policy_warnings(load(Library(), write("p.yaml", V + text)))
    ]


@pytest.mark.parametrize(("text", "words"), WARNINGS.items(), ids=range(len(WARNINGS)))
def test_warning(write, text, words):
    (warning,) = warnings(write, text)
    line, _, rest = warning.split(":", 2)
    assert words in f"{line}:{rest}"
    assert "; " in rest


@pytest.mark.parametrize("text", SOUND)
def test_no_warning(write, text):
    assert warnings(write, text) == []


def test_each_error_shows_its_place_source_and_fix(cli, write):
    write("p.yaml", "\ufeffversion: 1\r\nalow: []\r\nlimits: {request_bytes: 10 megs}\r\n")
    result = cli("check", "p.yaml")
    assert result.returncode == 1
    assert result.stdout == (
        "p.yaml:2:1: error: unknown key 'alow'\n"
        "    2 | alow: []\n"
        "      | ^\n"
        "      fix: did you mean 'allow'?\n\n"
        "p.yaml:3:25: error: '10 megs' is not a size\n"
        "    3 | limits: {request_bytes: 10 megs}\n"
        "      |                         ^\n"
        "      fix: write one such as 512KiB, 10MB or 1GiB\n\n"
        "Checked 1 file: 2 errors.\n"
    )
    assert json.loads(cli("check", "p.yaml", "--format", "json").stdout)["problems"][0] == {
        "severity": "error",
        "file": "p.yaml",
        "line": 2,
        "column": 1,
        "message": "unknown key 'alow'",
        "fix": "did you mean 'allow'?",
        "source": "alow: []",
    }


def test_exit_codes(cli, write):
    write(
        "good.yaml",
        allow=["a.test"],
        credentials={"k": {"from": {"command": ["touch", "ran"]}, "hosts": "a.test"}},
    )
    wide = write("wide.yaml", allow=["*"])
    (wide.parent / "empty").mkdir()
    runs = [
        ["good.yaml", "--strict"],
        ["wide.yaml"],
        ["wide.yaml", "--strict"],
        ["missing.yaml"],
        ["empty"],
        ["preset:nope"],
    ]
    assert [cli("check", *arguments).returncode for arguments in runs] == [0, 0, 1, 2, 2, 2]
    assert not (wide.parent / "ran").exists()


@pytest.mark.parametrize("style", ["text", "json", "github"])
def test_a_pasted_secret_is_pointed_out_and_never_printed(cli, write, style):
    lines = [
        f"# was {TOKEN}",
        "credentials:",
        "  a: {hosts: a b, from: hunter2hunter2}",
        "  c: hunter2",
        "  d: {token: hunter2}",
        "  e: {from: {env: hunter2-x}}",
        f"  b: {{from: {{env: {TOKEN}!}}}}",
    ]
    write("p.yaml", V + "\n".join([*lines, "network: {parent_proxy: 'ftp://u:hunter2@p'}"]))
    printed = cli("check", "p.yaml", "--format", style).stdout
    assert printed.count("this looks like a literal github_token") == 2
    assert TOKEN[4:20] not in printed
    assert "hunter2" not in printed


def test_annotations_and_terminal_text_stay_text(cli, write):
    write("a,b.yaml", V + '"x\\n::error::\\e[2J%": 1')
    first, summary = cli("check", "a,b.yaml", "--format", "github").stdout.splitlines()
    assert first.startswith("::error file=a%2Cb.yaml,line=2,col=1,title=egress-broker::unknown key")
    assert "%25" in first and "\x1b" not in first
    assert summary == "Checked 1 file: 1 error."


def test_a_folder_holds_policies_includes_tests_and_other_tools_files(cli, write):
    write("d/policy.yaml", include=["team.yaml"])
    write("d/team.yaml", "allow: [a.test]")
    write("d/tests/t.yml", "policy: ../policy.yaml\ntests: [{request: 'https://a.test/', expect: allow}]")
    write("d/compose.yaml", "version: '3'\nservices: {a: {allow: {{ nonsense }} }}")
    write("d/x/manifest.yaml", egress=["a.test"], credential={"env": "KEY"}, limits={}, tools={})
    assert cli("check", "d").stdout == "Checked 3 files: no problems.\n"
    write("d/typo.yaml", V + "alow: []")
    assert "unknown key 'alow'" in cli("check", "d").stdout
    assert cli("check", "d/team.yaml", "d/policy.yaml").returncode == 0


def test_the_schema_file_is_current(cli):
    assert cli("schema").stdout == (ROOT / "policies/policy.schema.json").read_text(), "run `make docs`"


def test_the_schema_takes_what_the_loader_takes():
    jsonschema.Draft7Validator.check_schema(json_schema())
    valid = jsonschema.Draft7Validator(json_schema()).is_valid
    shipped = [file.read_text() for file in ROOT.glob("policies/*/*.yaml")]
    loose = "allow: {host: a.test, methods: get, limits: {request_bytes: 10 MB}}\ndeny:\nheaders:"
    for text in [*shipped, *WARNINGS, *SOUND, loose, "policy: p.yaml\ntests: []"]:
        assert valid(yaml.safe_load(text)), text
    for text in [
        "alow: []",
        "version: 2",
        "allow: [{methods: GET}]",
        "allow: [{host: a, methods: [GETT]}]",
        "limits: {deadline: 5}",
        "policy: p\nallow: []",
        "tests: [{request: x, expect: alow}]",
    ]:
        assert not valid(yaml.safe_load(text)), text


def test_a_base_policy(cli, write):
    base = V + "deny: [{host: a.test, methods: DELETE}]\n" + KEY % "a.test"
    write("base.yaml", base)
    assert cli("check", "base.yaml").stdout.count("give --base") == 2
    assert cli("check", "--base", "--strict", "base.yaml").stdout == "Checked 1 file: no problems.\n"
    write("base.yaml", base + "\nallow: [a.test]")
    result = cli("check", "--base", "base.yaml")
    assert (result.returncode, "base.yaml:4:1" in result.stdout, "holds only" in result.stdout) == (
        1,
        True,
        True,
    )


def test_an_empty_include(cli, write):
    write("p.yaml", include=["blank.yaml", "meant.yaml", "preset:github"])
    write("blank.yaml", "\n")
    write("meant.yaml", "# none yet")
    problems = json.loads(cli("check", "p.yaml", "--format", "json").stdout)["problems"]
    assert [(each["file"], "is empty" in each["message"]) for each in problems] == [("blank.yaml", True)]
