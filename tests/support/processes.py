"""Starts the installed commands.

Most of a start goes on imports. So on Linux a command is forked from a process that has done those and nothing else.
EGRESS_TEST_FRESH=1 gives every command a new interpreter instead.
"""

import atexit
import contextlib
import functools
import multiprocessing
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

BIN = Path(sys.executable).parent
_IMPORTS = {
    BIN
    / "egress-broker": """broker.cli broker.service broker.host.service broker.calls.service broker.authoring.testing
        broker.authoring.diff broker.authoring.explain broker.authoring.learn h2.connection httpx idna jwt prometheus_client
        redis.asyncio regex rich.syntax""",
    BIN / "mitmdump": "mitmproxy.tools.dump mitmproxy.tools.main broker.assemble prometheus_client",
}


def clean_environment(**extra):
    inherited = {
        k: v
        for k, v in os.environ.items()
        if not re.search(r"(?i)proxy|cert|_ca_|cainfo|ssl|EGRESS|^(pip|npm|aws|git)_", k)
    }
    return inherited | extra


def launch(command, directory, environment, log):
    """Starts it, with no input, and both outputs in that file."""
    with open(os.devnull) as nothing, log.open("wb") as output:
        if _can_fork(command, environment):
            return _Forked(command, directory, environment, (nothing, output, output))
        return subprocess.Popen(
            command, cwd=directory, env=environment, stdin=nothing, stdout=output, stderr=output
        )


def complete(command, directory, environment, input=None):
    """As `subprocess.run`, with the outputs captured as text."""
    if input is not None or not _can_fork(command, environment):
        return subprocess.run(
            command, cwd=directory, env=environment, input=input, capture_output=True, text=True
        )
    with (
        open(os.devnull) as nothing,
        tempfile.TemporaryFile("w+") as out,
        tempfile.TemporaryFile("w+") as errors,
    ):
        process = _Forked(command, directory, environment, (nothing, out, errors))
        try:
            status = process.wait()
        finally:
            process.kill()
        out.seek(0)
        errors.seek(0)
        return subprocess.CompletedProcess(command, status, out.read(), errors.read())


def _can_fork(command, environment):
    """Not with a variable of its own that the interpreter or OpenSSL reads as it starts."""
    own = environment.items() - clean_environment().items()
    early = any(re.match("PYTHON|LANG|LC_|TZ|(OPEN)?SSL", name) for name, _ in own)
    return (
        sys.platform == "linux"
        and command[0] in _IMPORTS
        and not (early or os.environ.get("EGRESS_TEST_FRESH"))
    )


@functools.cache
def _server(program):
    orders, theirs = socket.socketpair()
    script = Path(__file__).with_name("fork_server.py")
    with theirs, tempfile.TemporaryFile() as output:  # a file, as the streams of those that it forks will be
        server = subprocess.Popen(
            [sys.executable, "-P", script, str(theirs.fileno()), *_IMPORTS[program].split()],
            env=clean_environment(),
            stdin=subprocess.DEVNULL,
            stdout=output,
            pass_fds=[theirs.fileno()],
        )
    atexit.register(server.wait)
    atexit.register(orders.close)
    return orders


class _Forked:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, command, directory, environment, streams):
        self.args, self.returncode = list(map(os.fsdecode, command)), None
        self._reports, theirs = multiprocessing.Pipe()
        with theirs:
            socket.send_fds(_server(command[0]), [b"."], [each.fileno() for each in (theirs, *streams)])
        self._reports.send((self.args, os.fspath(directory), environment))
        self.pid = self._reports.recv()

    def poll(self, timeout=0):
        if self.returncode is None and self._reports.poll(timeout):
            with self._reports:
                self.returncode = self._reports.recv()
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    terminate = functools.partialmethod(send_signal, signal.SIGTERM)
    kill = functools.partialmethod(send_signal, signal.SIGKILL)
