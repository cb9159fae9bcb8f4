"""The process that workers are forked from.

Deleted secrets survive in forked memory. So this is a new interpreter with a clean environment and one
thread, and is never given a secret, a grant or a sandbox's key. It only imports, warms up, and forks.
"""

import fcntl
import gc
import importlib
import logging
import os
import signal
import socket
import sys
import traceback
from typing import NoReturn

from broker.host import worker
from broker.host.board import BoardReader
from broker.observe.text import log_to_stderr
from broker.process import prepare_process
from broker.sandbox.launcher import linux

_IMPORTED_LATE = ("idna", "regex", ".http2_client", ".http2_server", ".websocket", ".vsock")


def main(requests: int, lifeline: int, board_descriptor: int) -> None:
    """Each request carries a worker's two sockets. The first message is the roots to trust for upstreams."""
    log_to_stderr()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the supervisor watches workers by their pidfds
    linux.prctl(linux.DUMPABLE, 0)  # workers inherit this, so that none can read another's memory
    supervisor, board = socket.socket(fileno=requests), BoardReader(board_descriptor)
    for name in _IMPORTED_LATE:
        importlib.import_module(name, "broker.proxy")
    size = int.from_bytes(supervisor.recv(4, socket.MSG_WAITALL))
    worker.warm_up(supervisor.recv(size, socket.MSG_WAITALL).decode() if size else None)
    gc.collect()
    prepare_process()
    while descriptors := socket.recv_fds(supervisor, 1, 2)[1]:
        try:
            if not os.fork():
                supervisor.close()
                _become_worker(descriptors, lifeline, board)
        except OSError as error:
            logging.error("cannot fork a worker: %s", error.strerror)
        for descriptor in descriptors:
            os.close(descriptor)


def _become_worker(descriptors: list[int], lifeline: int, board: BoardReader) -> NoReturn:
    try:
        _die_with_supervisor(lifeline)
        worker.run(descriptors[0], descriptors[1], board)
    except Exception as error:  # its message could hold anything
        frames = "".join(traceback.format_tb(error.__traceback__))
        print(
            f"egress-broker: a worker failed with {type(error).__name__}\n{frames}",
            file=sys.stderr,
            flush=True,
        )
    finally:
        os._exit(0)


def _die_with_supervisor(lifeline: int) -> None:
    """Only the supervisor holds the pipe's other end. Once it closes, even a stuck worker is killed."""
    own = os.open(f"/proc/self/fd/{lifeline}", os.O_RDONLY | os.O_NONBLOCK)
    os.close(lifeline)
    fcntl.fcntl(own, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(own, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(own, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
