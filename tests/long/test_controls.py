"""Takes out each control behind a promise, in a copy of the source, and shows that the promise's tests then fail."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.brokers import ROOT

ALLOWED, BOUND = "nothing_leaves_before_it_is_allowed", "a_secret_goes_only_where_it_is_bound"
FAILURE, UNTOUCHED, OFFLINE = "failure_denies", "allowed_traffic_is_untouched", "offline_equals_live"
CHAIN, JUDGE, RUNNER = "addons/__init__.py", "broker/policy/judge.py", "broker/chain/runner.py"
# Each is the promise, a file, some text in it, and what takes the place of that.
CONTROLS = {
    "allow rules": (ALLOWED, JUDGE, "if not matching and not self._report_only:", "if False:"),
    "deny rules": (ALLOWED, JUDGE, "raise RuleDenial(", "RuleDenial("),
    "forbidden headers": (ALLOWED, "addons/header_rules.py", "raise Denial(Code.HEADER_DENIED", "Denial(Code.HEADER_DENIED"),
    "DLP": (ALLOWED, CHAIN, "Dlp(),", ""),
    "budget": (ALLOWED, CHAIN, "        budget,\n", ""),
    "address vetting": (ALLOWED, CHAIN, "Addresses(is_own),", ""),
    "address pinning": (ALLOWED, "broker/proxy/dialer.py", "addresses or [route.host]", "[route.host]"),
    "a credential's hosts": (BOUND, "addons/placeholders.py", "if not is_for(credential, target, terms):", "if False:"),
    "a credential's auth": (BOUND, "addons/placeholders.py", "if credential.auth.isdisjoint(placements):", "if False:"),
    "TLS only": (BOUND, "addons/substitute.py", 'target.scheme != "https"', "False"),
    "certificate checks": (BOUND, "broker/proxy/dialer.py", "context.load_default_certs()", "context.check_hostname = False"),
    "the scan of heads": (BOUND, "addons/response_secrets.py", "watch.head(((", "((("),
    "the scan of bodies": (BOUND, "addons/response_secrets.py", "review.inspect_response(BodyWatch(watch))", ""),
    "holding back": (BOUND, "broker/proxy/delivery.py", "ready = review.response_inspection.cleared", "ready = review.response_inspection.size"),
    "masking records": (BOUND, "broker/chain/record.py", "method, path = mask(method), mask(path)", "pass"),
    "masking logs": (BOUND, "broker/observe/masking.py", "self._mask(text)", "text"),
    "catching exceptions": (FAILURE, RUNNER, "        hook(flow)\n", "        try: hook(flow)\n        except RuntimeError: pass\n"),
    "a broken policy": (FAILURE, RUNNER, "if failure := self.store.state[1]:", "if failure := None:"),
    "an unwritable log": (FAILURE, RUNNER, "if not self.audit.flush():", "if False:"),
    "an undecodable body": (FAILURE, "broker/chain/inspection.py", "raise self._refusal(error) from None", "pass"),
    "a scan's time limit": (FAILURE, "broker/scan/patterns.py", 'raise ScanError(f"the pattern {self.name!r} ran out of time") from None', "pass"),
    "headers as sent": (UNTOUCHED, "addons/substitute.py", 'without(data.headers.fields, (b"host",))', 'without(list(review.request_values.items()), (b"host",))'),
    "paths as sent": (UNTOUCHED, "addons/substitute.py", "path, fields = data.path,", 'path, fields = data.path.replace(b"//", b"/"),'),
    "declared lengths": (UNTOUCHED, "addons/header_rules.py", "names = hop_by_hop(values)", 'names = hop_by_hop(values) | {b"content-length"}'),
    "the same chain": (OFFLINE, "broker/authoring/offline.py", "        results = []\n", "        results, chain.stages.request = [], []\n"),
    "the same addresses": (OFFLINE, "broker/authoring/simulation.py", "if fixed is None else fixed", "if True else fixed"),
    "the same secrets": (OFFLINE, "broker/authoring/offline.py", "Value(secret, (secret,))", "Value(secret, ())"),
}  # fmt: skip


def run_tests(copy, *arguments):
    command = [sys.executable, "-m", "pytest", "-qx", "--timeout=60", "--basetemp", copy / "t", *arguments]
    return subprocess.run(
        command, cwd=copy, env=os.environ | {"PYTHONPATH": str(copy)}, capture_output=True, text=True
    )


def run_promise(copy, promise):
    return run_tests(
        copy, "-k", promise, "tests/test_table.py" if promise == OFFLINE else "tests/test_promises.py"
    )


@pytest.fixture
def copy(tmp_path):
    for name in ("addons", "broker", "policies", "tests"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    return tmp_path


def take_out(copy, control):
    _, file, old, new = CONTROLS[control]
    text = (copy / file).read_text()
    assert old in text
    (copy / file).write_text(text.replace(old, new))


@pytest.mark.parametrize("promise", [ALLOWED, BOUND, FAILURE, UNTOUCHED, OFFLINE])
def test_with_every_control_they_pass(copy, promise):
    result = run_promise(copy, promise)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("control", CONTROLS)
def test_without_a_control_they_fail(copy, control):
    take_out(copy, control)
    result = run_promise(copy, CONTROLS[control][0])
    assert (result.returncode, "1 failed" in result.stdout) == (1, True), result.stdout
    assert "NameError" not in result.stdout and "SyntaxError" not in result.stdout


@pytest.mark.parametrize(
    ("control", "words"), [("the scan of bodies", "in sandbox"), ("masking records", "in logs")]
)
def test_the_canary_sings(copy, control, words):
    """On a test that checks nothing itself."""
    take_out(copy, control)
    (copy / "tests/test_quiet.py").write_text(
        "import base64\nfrom tests.support.client import fetch\nfrom tests.support.tokens import KEY\n"
        "from tests.support.upstream import Reply\n\n\ndef test_quiet(broker, upstream, api):\n"
        "    upstream.reply = Reply(base64.b64encode(KEY.encode()))\n"
        "    fetch(broker, api)\n    fetch(broker, api, path='/' + KEY.encode().hex())\n"
    )
    assert words in run_tests(copy, "-p", "tests.canary", "tests/test_quiet.py").stdout
