"""The broker's handle on a launcher. It imports little, so that one can start while the broker loads."""

import contextlib
import marshal
import os
import socket
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from broker.codes import Code, Denial
from broker.sandbox.terminal import Terminal

_START_SECONDS = 30
_SCRIPT = (
    "import sys; sys.path.append(sys.argv[1]); import broker; sys.path.pop(); "
    "from broker.sandbox.launcher.main import main; main(int(sys.argv[2]))"
)


class Launcher:
    def __init__(self, *, capture: bool, stdin: IO[bytes] | None = None) -> None:
        """With `capture`, the command's output goes to `process.stdout` and `process.stderr`.

        With `stdin`, it gets nothing of this process's terminal.
        """
        self.terminal = Terminal(shared=stdin is None)
        self.control, theirs = socket.socketpair()
        output = subprocess.PIPE if capture else None
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _SCRIPT, Path(__file__).parents[2], str(theirs.fileno())],
                env={name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ},
                pass_fds=[theirs.fileno()],
                stdin=stdin,
                stdout=output,
                stderr=output,
                start_new_session=not self.terminal.present,
            )

    def start(self, plan: Mapping[str, Any]) -> list[socket.socket]:
        """Returns the sockets that the broker must serve, once the command is about to run."""
        from broker.sandbox.launcher.main import READY, SOCKET

        data, sockets = marshal.dumps({**plan, "terminal": self.terminal.present}), []
        self.control.settimeout(_START_SECONDS)
        try:
            self.control.sendall(len(data).to_bytes(4) + data)
            while (message := socket.recv_fds(self.control, 1, 1))[0] == SOCKET and message[1]:
                sockets.append(socket.socket(fileno=message[1][0]))
            if message[0] == READY:
                return sockets
            reason = os.fsdecode(self.control.makefile("rb").read()).removesuffix("gone\n")
        except OSError as error:
            reason = str(error)
        raise Denial(Code.ISOLATION_UNAVAILABLE, reason or "the launcher ended unexpectedly", lasting=True)

    def close(self) -> None:
        """Ends the sandbox, if there still is one."""
        self.control.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        self.process.kill()
        for pipe in filter(None, (self.process.stdout, self.process.stderr)):
            pipe.close()
