"""Streams, signals, the end of a run, and what it reports."""

import json
import os
import pty
import select
import signal
import subprocess
import sys
import termios
from pathlib import Path

import pytest

from tests.support.brokers import eventually
from tests.support.tokens import KEY

BOTH = pytest.mark.parametrize("mode", [[], ["--no-isolation"]], ids=["isolated", "open"])
# It leaves its session and ignores every signal. While it lives, it holds a lock on a file.
DAEMON = "setsid sh -c 'trap \"\" TERM INT HUP; exec 9>lock; flock 9; touch locked; sleep 100' >/dev/null 2>&1 & until [ -e locked ]; do sleep 0.01; done;"


def daemon_is_gone(run):
    return subprocess.run(["flock", "-n", run.work / "lock", "true"]).returncode == 0


@BOTH
def test_streams_and_status_pass_through(run, mode):
    result = run.sh(f"{DAEMON} cat; yes | head -1; echo err >&2; exit 7", input="in\n", options=mode)
    assert (result.returncode, result.stdout, result.stderr) == (7, "in\ny\n", "err\n")
    assert daemon_is_gone(run)
    assert run.sh("kill 0", options=mode).returncode == 128 + signal.SIGTERM
    assert run(run.write("script", "exit 4", 0o755), options=mode).returncode == 4
    (closed := run.work / "closed").mkdir(0)
    missing = run("no-such-program", options=mode, env={"PATH": f"{closed}:/usr/bin"})
    closed.rmdir()
    assert (missing.returncode, "cannot run 'no-such-program'" in missing.stderr) == (127, True)


@BOTH
def test_the_deadline(run, mode):
    run.policy(limits={"deadline": "1h"})
    result = run.sh(
        f"{DAEMON} trap '' TERM; sleep 100", options=[*mode, "--deadline", "1s", "--grace", "0.1", "--json"]
    )
    envelope = json.loads(result.stdout)
    assert (result.returncode, envelope["error"], envelope["metadata"]["retryable"]) == (
        124,
        "TOOL_VENDOR_TIMEOUT",
        True,
    )
    assert daemon_is_gone(run)


def test_children_get_the_grace_and_a_full_pipe_stops_nothing(run):
    run.write("child.sh", "trap 'sleep 0.3; touch cleaned; exit' TERM; while :; do sleep 0.05; done")
    script = "head -c 65536 /dev/zero >&2; curl -s http://denied.test/ >answer; sh child.sh 2>/dev/null; echo"
    process = run.start("sh", "-c", script, options=["--deadline", "2s"])
    eventually((run.work / "cleaned").exists)  # while nothing reads its standard error
    assert "EGRESS_DENIED" in (run.work / "answer").read_text()
    assert "TIMEOUT" in process.communicate()[1]


def test_an_interrupt_while_a_secret_is_read(run):
    source = {"command": ["flock", "work/lock", "sh", "-c", "touch work/locked; sleep 100"]}
    run.policy(credentials={"key": {"from": source, "hosts": "api.test"}})
    process = run.start("true", options=["--json"])
    eventually((run.work / "locked").exists)
    process.terminate()
    assert (json.loads(process.communicate()[0])["error"], process.returncode) == (
        "TOOL_VENDOR_CANCELLED",
        143,
    )
    eventually(lambda: daemon_is_gone(run))


def test_a_timeout_after_a_write_is_not_retryable(run, upstream):
    run.policy(upstream.port, limits={"deadline": "2s"})
    result = run.sh(f"curl -d x https://api.test:{upstream.port}/; sleep 100", options=["--json"])
    assert (len(upstream.seen), json.loads(result.stdout)["metadata"]["retryable"]) == (1, False)


@BOTH
@pytest.mark.parametrize(
    ("number", "trap", "status"),
    [
        (signal.SIGINT, "", 130),
        (signal.SIGTERM, "trap 'exit 9' TERM;", 9),
        (signal.SIGHUP, "trap '' HUP;", 129),
    ],
)
@pytest.mark.slow
def test_an_interrupt(run, mode, number, trap, status):
    script = f"{DAEMON} trap 'echo usr1' USR1; {trap} echo; while :; do sleep 0.05; done"
    process = run.start("sh", "-c", script, options=[*mode, "--grace", "1"])
    process.stdout.readline()
    process.send_signal(signal.SIGUSR1)
    assert process.stdout.readline() == "usr1\n"
    process.send_signal(number)
    assert f"TOOL_VENDOR_CANCELLED: the run was interrupted by {number.name}" in process.communicate()[1]
    assert (process.returncode, daemon_is_gone(run)) == (status, True)


@BOTH
def test_nothing_outlives_a_killed_broker(run, mode):
    process = run.start("sh", "-c", f"{DAEMON} echo; sleep 100", options=mode)
    process.stdout.readline()
    assert not daemon_is_gone(run)
    process.kill()
    eventually(lambda: daemon_is_gone(run))


def test_an_end_that_cannot_be_proved(run):
    process = run.start("sh", "-c", f"{DAEMON} sleep 100", options=["--json"])
    eventually((run.work / "locked").exists)
    (launcher,) = subprocess.check_output(["pgrep", "-P", str(process.pid)]).split()
    assert KEY.encode() not in Path(f"/proc/{int(launcher)}/environ").read_bytes()
    os.kill(int(launcher), signal.SIGKILL)
    assert json.loads(process.communicate()[0])["error"] == "TOOL_VENDOR_CLEANUP_FAILED"
    assert process.returncode == 2
    eventually(lambda: daemon_is_gone(run))


@pytest.fixture
def terminal(run):
    ours, theirs = pty.openpty()

    class Terminal:
        seen = ""

        def start(self, *command):
            streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
            return run.start(
                *command, preexec_fn=lambda: os.close(os.open(os.ttyname(0), os.O_RDWR)), **streams
            )

        def expect(self, text, then=""):
            while text not in self.seen:
                assert select.select([ours], [], [], 30)[0], self.seen
                self.seen += os.read(ours, 4096).decode()
            self.seen = self.seen.partition(text)[2]
            os.write(ours, then.encode())

        def echoes(self):
            return bool(termios.tcgetattr(ours)[3] & termios.ECHO)

    yield Terminal()
    os.close(ours)
    os.close(theirs)


# Python acts on a signal that comes just before a sleep only once that is over.
NAP = "import time\ndef nap():\n    for _ in range(600): time.sleep(0.1)\n"


def test_a_terminal(terminal):
    script = f"""{NAP}
import fcntl, os, termios, tty
print("tty", os.isatty(0), os.isatty(os.open("/dev/tty", os.O_RDWR)), os.ttyname(0))
for attempt in (lambda: fcntl.ioctl(0, termios.TIOCSTI, b"x"), lambda: os.kill(0, 0)):
    try: attempt()
    except PermissionError: print("refused")
try: print("first"); nap()
except KeyboardInterrupt: print("got", input("second"))
modes = termios.tcgetattr(0); modes[3] &= ~termios.ECHO; termios.tcsetattr(0, termios.TCSANOW, modes)
print("third"); nap()
"""
    process = terminal.start(sys.executable, "-c", script)
    terminal.expect("tty True True /dev/console\r\nrefused\r\nrefused\r\nfirst", "\x03")
    terminal.expect("second", "typed\n")
    terminal.expect("got typed\r\nthird", "\x03")
    terminal.expect("TOOL_VENDOR_CANCELLED")
    assert (process.wait(), terminal.echoes()) == (-signal.SIGINT, True)


def test_three_presses_end_a_command_that_ignores_them(terminal):
    script = (
        NAP + "import os, signal\nsignal.signal(2, lambda *_: os.write(1, b'no'))\nos.write(1, b'no')\nnap()"
    )
    process = terminal.start(sys.executable, "-c", script)
    for _ in range(3):
        terminal.expect("no", "\x03")
        subprocess.run(["sleep", "0.1"])  # signals that come together are merged
    assert process.wait(30) == -signal.SIGINT


def test_an_interactive_shell(terminal):
    process = terminal.start("env", "PS1=ready$((1+1))", "bash", "--norc", "-i")
    terminal.expect("ready2", "(echo s$((2+2)); exec tr a-z A-Z)\n")
    terminal.expect("s4", "running\n")  # bash can lose a Ctrl-C that comes just before its exec
    terminal.expect("RUNNING", "\x03")
    terminal.expect("ready2", "exit 5\n")
    assert process.wait(30) == 5


def test_the_envelope(run, upstream):
    run.policy(upstream.port)

    def envelope(script, *options):
        result = run.sh(script, options=["--json", "--execution-id", "e1", *options])
        return result.returncode, json.loads(result.stdout)

    status, answer = envelope(f"curl -s https://api.test:{upstream.port}/; printf '\\377' >&2")
    assert isinstance(answer["metadata"].pop("durationMs"), int)
    assert (status, answer) == (
        0,
        {
            "success": True,
            "output": {"exitCode": 0, "stdout": "ok", "stderr": "\ufffd"},
            "metadata": {"executionId": "e1", "requests": 1, "denials": {}},
        },
    )
    status, answer = envelope("echo why; exit 3")
    assert (status, answer["success"], answer["error"], answer["output"]["stdout"]) == (
        3,
        False,
        "TOOL_VENDOR_EXECUTION_FAILED",
        "why\n",
    )
    status, answer = envelope("curl -s https://denied.test/", "--fail-on-denial")
    assert (status, answer["error"], answer["metadata"]["denials"]) == (
        1,
        "TOOL_VENDOR_EGRESS_DENIED",
        {"TOOL_VENDOR_EGRESS_DENIED": 1},
    )
    for script in ("yes", "head -c 500 /dev/zero"):
        status, answer = envelope(script, "--result-limit", "1KiB")
        assert (status, answer["error"], answer["output"]) == (2, "TOOL_VENDOR_RESULT_TOO_LARGE", {})
    run.policy(credentials={"key": {"from": {"env": "UNSET"}, "hosts": "api.test"}})
    assert envelope("true")[1]["error"] == "TOOL_VENDOR_CONTEXT_INVALID"


@BOTH
def test_denials_are_shown_as_they_happen_and_at_the_end(run, upstream, mode):
    run.policy(upstream.port)
    summary = run.write("../summary.md", "before\n")
    script = f"curl -s https://api.test:{upstream.port}/; curl -sg 'https://denied.test/</code><img/src=x>[a](b)|`@me'; read _"
    process = run.start(
        "sh", "-c", script, options=mode, env={"GITHUB_STEP_SUMMARY": str(summary)}, stdin=subprocess.PIPE
    )
    assert process.stderr.readline().startswith("egress-broker: TOOL_VENDOR_EGRESS_DENIED GET denied.test/<")
    table = process.communicate("\n")[1]
    assert process.returncode == 0
    assert (
        "egress-broker: 2 requests, 1 denied\n" in table
        and "reason: no allow rule covers GET https://denied.test/" in table
    )
    page = summary.read_text()
    assert page.startswith("before\n\n### egress-broker: 2 requests, 1 denied\n")
    assert "denied.test/&lt;/code&gt;&lt;img/src=x&gt;&#91;a&#93;&#40;b&#41;&#124;&#96;@me</code>" in page


def test_fail_on_denial_and_report_only(run, upstream):
    script = f"curl -s https://other.test:{upstream.port}/"
    assert [run.sh(f"{script}; exit {n}", options=["--fail-on-denial", "-q"]).returncode for n in (0, 5)] == [
        1,
        5,
    ]
    assert upstream.seen == []
    result = run.sh(script, options=["--fail-on-denial", "--report-only"])
    assert (result.returncode, result.stdout) == (0, "ok")
    assert "egress-broker: would be TOOL_VENDOR_EGRESS_DENIED GET other.test" in result.stderr


def test_no_isolation_still_holds_secrets_back(run, upstream):
    run.policy(upstream.port)
    script = f'env; cat /proc/$(ps -o ppid= $PPID | tr -d " ")/environ; curl -s --oauth2-bearer $KEY https://api.test:{upstream.port}/'
    result = run.sh(script, options=["--no-isolation"], env={"OTHER": "1"})
    assert "OTHER" not in result.stdout and "Permission denied" in result.stderr
    assert upstream.seen[0].headers["authorization"] == f"Bearer {KEY}"


@pytest.mark.parametrize(
    "options",
    [
        ["--deadline", "10"],
        ["--result-limit", ""],
        ["--grace", "nan"],
        ["--mount", "..:data"],
        ["--mount", "..:/data:ro,z"],
        ["--pass-env", "A,B"],
        ["--mount", ".", "--no-isolation"],
        ["--audit", "/gone/x"],
        ["--addon", "gone.py"],
    ],
    ids=" ".join,
)
def test_bad_options_run_nothing(run, options):
    assert (run("touch", "ran", options=options).returncode, os.listdir(run.work)) == (2, [])
