"""`egress-broker call` and `pin`, and the helper for tool authors."""

import contextlib
import io
import json
import os
import pty
import re
import select
import shlex
import subprocess
import threading
import time
import zipfile
from email.utils import formatdate

import httpx
import pytest
import requests
import yaml

from broker import tool
from tests.support.brokers import ROOT, eventually, policy_for
from tests.support.calls import ALL, cli_for, write_tools
from tests.support.processes import BIN, clean_environment
from tests.support.providers import as_json
from tests.support.tokens import KEY
from tests.support.upstream import CA, Reply


@pytest.fixture
def options(tmp_path, upstream, write):
    write_tools(tmp_path, {"x": (cli_for(upstream.port), {})})
    write("upstream-ca.pem", CA.pem.decode())
    write("base.yaml", network=policy_for()["network"])
    return ["call", "--tools", "tools.yaml", "--base-policy", "base.yaml", "--ledger", "state/calls.db"]


@pytest.fixture
def at_a_terminal(options, tmp_path):
    """Starts `call`, and gives its process and the person's end of its terminal."""
    with contextlib.ExitStack() as stack:

        def start(*arguments):
            ours, theirs = pty.openpty()
            command = ["setsid", "-cw", BIN / "egress-broker", *options, *arguments]
            process = subprocess.Popen(
                command, cwd=tmp_path, env=clean_environment(KEY=KEY), stdin=theirs, stdout=subprocess.PIPE
            )
            stack.enter_context(process)
            stack.callback(os.close, ours)  # which hangs up on it
            stack.callback(os.close, theirs)
            return process, ours

        yield start


def prompt(terminal):
    shown = b""
    while b"[y/N]" not in shown:
        assert select.select([terminal], [], [], 30)[0], shown
        shown += os.read(terminal, 1000)
    return shown.decode()


def test_the_documented_command(tmp_path):
    line, printed = re.search(
        r"```sh\n(.*?)\n```\s+```json\n(.*?)```", (ROOT / "docs/calls.md").read_text(), re.S
    ).groups()
    command = shlex.split(line.replace("\\\n", ""))
    output = subprocess.check_output(
        [BIN / command[0], *command[1:]], cwd=ROOT, env=clean_environment(XDG_STATE_HOME=str(tmp_path))
    )
    assert re.sub(r"[0-9a-f-]{36}|\s", "", output.decode()) == re.sub(r"[0-9a-f-]{36}|\s", "", printed)


def test_the_example_reads_an_issue(cli, options, write, upstream, api):
    tools = yaml.safe_load((ROOT / "deploy/tools/tools.yaml").read_text())
    tools["extensions"]["github"] |= {
        "archive": str(ROOT / "deploy/tools/github"),
        "endpoints": [f"https://{api}"],
    }
    write("tools.yaml", yaml.safe_dump(tools))
    upstream.reply = as_json({"title": "A title", "state": "open"})
    result = cli(
        *options, "github/issue", "--input", "@-", input='\ufeff{"url": "https://github.com/a/b/issues/7"}'
    )
    assert (json.loads(result.stdout)["output"], upstream.seen[0].target) == (
        {"title": "A title", "state": "open"},
        "/repos/a/b/issues/7",
    )


def test_a_batch_and_exit_statuses(cli, options):
    calls = {"a": {"tool": "x/do", "run": ALL}, "b": {"tool": "x/none", "run": ALL}}
    result = cli(*options, "--batch", json.dumps({"calls": calls}), KEY=KEY)
    assert (result.returncode, json.loads(result.stdout)["errors"]) == (1, ["b: TOOL_VENDOR_NOT_SUPPORTED"])
    for mistake, words in (
        (["x/do", "--input", "{a"], "JSON is malformed"),
        (["do"], "not just 'do'"),
        (["x/do", "--input", ""], "not as described"),
        (["x/do", "--ledger", "."], "is a folder"),
        (["--batch", "{}", "--allow", "y/*"], "give those there"),
        (["--cli", "x/tk", b"\xff"], "not as described"),
        (["x/do", "arg"], "arguments go with"),
    ):
        result = cli(*options, *mistake)
        assert (result.returncode, words in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("typed", "error"),
    [(b"y\n", None), (b"\n", "EXEC_ACTION_CONFIRMATION_DECLINED"), (b"\x03", "TOOL_VENDOR_CANCELLED")],
)
def test_a_person_at_a_terminal_is_asked(at_a_terminal, upstream, api, typed, error):
    process, terminal = at_a_terminal("--cli", "x/tk", "--", f"DELETE https://{api}/1 \x1b[2Jtext")
    shown = prompt(terminal)
    assert f"DELETE https://{api}/1" in shown and "\x1b" not in shown and not upstream.seen
    os.write(terminal, typed)
    assert (json.load(process.stdout).get("error"), len(upstream.seen)) == (error, int(not error))


def test_a_batch_asks_for_each_held_call_and_takes_no_answer_in_advance(at_a_terminal, upstream, api):
    steps = {
        "a": f"DELETE https://{api}/a",
        "b": f"DELETE https://{api}/b {'x' * 3000}",
        "c": f"GET https://{api}/c",
    }
    calls = {
        node: {"cli": "x/tk", "input": {"args": [step]}, "run": ALL | {"turn": "t"}}
        for node, step in steps.items()
    }
    process, terminal = at_a_terminal("--batch", json.dumps({"calls": calls}))
    assert f"{api}/a" in prompt(terminal)
    os.write(terminal, b"y\ny\n")
    assert "Only 2,048 of the body's 3,000 bytes" in prompt(terminal)
    os.write(terminal, b"n\n")
    assert json.load(process.stdout)["errors"] == ["b: EXEC_ACTION_CONFIRMATION_DECLINED"]
    assert [seen.target for seen in upstream.seen] == ["/a", "/c"]


def test_ctrl_c_ends_the_wait_for_a_call_that_another_process_runs(at_a_terminal, tmp_path, upstream, api):
    upstream.reply = Reply(wait=(release := threading.Event()))
    step = {"id": "one", "cli": "x/tk", "input": {"args": [f"GET https://{api}/"]}, "run": ALL}
    first, _ = at_a_terminal("--batch", json.dumps({"calls": {"a": step}}))
    eventually(lambda: upstream.seen)
    calls = {"a": step, "b": {"tool": "x/none", "run": ALL}}  # its record shows that the other is waiting
    second, terminal = at_a_terminal("--batch", json.dumps({"calls": calls}), "--audit", "second.jsonl")
    eventually(lambda: (log := tmp_path / "second.jsonl").exists() and log.read_text())
    os.write(terminal, b"\x03")
    second.wait(30)
    release.set()
    assert [json.load(each.stdout)["errors"][:1] for each in (first, second)] == [
        [],
        ["a: TOOL_VENDOR_CANCELLED"],
    ]


def zipped(**files):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"not a zip", "not a zip file"),
        (zipped(**{"folder/manifest.yaml": "version: 1"}), "zip the folder's contents"),
        (zipped(**{"manifest.yaml": "version: 1\ntool: {}"}), "manifest.yaml:2:1: unknown key 'tool'"),
        (zipped(**{"manifest.yaml": "version: 1\negress: [{host: a.test, allow_private: true}]"}), "unknown key 'allow_private'"),
        (zipped(**{"manifest.yaml": "version: 1".encode("utf-16")}), "not UTF-8"),
        (zipped(**{"manifest.yaml": "#" * 70_000}), "larger than 64 KiB"),
    ],
    ids=range(6),
)  # fmt: skip
def test_pin_names_what_is_wrong(cli, tmp_path, content, words):
    (tmp_path / "x.zip").write_bytes(content)
    result = cli("pin", "x.zip")
    assert (result.returncode, words in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After-Ms": "1500", "Retry-After": "9"}, 1.5),
        ({"retry-after-ms": "soon", "Retry-After": " 9 "}, 9),
        ({"Retry-After": "Sunday, 06-Nov-94 08:49:37 GMT"}, 0),
        *(
            ({"Retry-After": text}, None)
            for text in ("", "-1", "nan", "inf", "later", "Sun, 06 Nov 99999 08:49:37 GMT")
        ),
    ],
)
def test_retry_after(headers, seconds):
    assert tool.retry_after(headers) == seconds


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ({"error": {"type": "invalid_request_error", "code": "card_declined"}}, "card_declined"),
        ({"type": "error", "error": {"type": "overloaded_error"}}, "overloaded_error"),
        ({"error": {"code": 429, "status": "RESOURCE_EXHAUSTED"}}, "RESOURCE_EXHAUSTED"),
        ({"ok": False, "error": "ratelimited"}, "ratelimited"),
        ({"__type": "com.amazonaws.dynamodb.v20120810#ThrottlingException"}, "ThrottlingException"),
        ({"errors": [{"code": "missing_field"}], "status": "422"}, "missing_field"),
        ({"error": "Something went wrong", "errors": 3}, None),
        ([], None),
    ],
)
def test_a_failure_from_each_library(serve_upstream, body, code):
    upstream = serve_upstream(tls=False)
    upstream.reply = as_json(body, 503)
    upstream.reply.headers["Retry-After"] = formatdate(time.time() + 60, usegmt=True)
    session, url = requests.Session(), f"http://127.0.0.1:{upstream.port}/"
    session.trust_env = False
    for response in (session.get(url), httpx.get(url, trust_env=False)):
        failure = tool.failure_from(response)
        assert (failure.status, failure.code, 30 < failure.retry_after <= 60) == (503, code, True)
