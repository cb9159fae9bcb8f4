"""Imports the modules that it is given, then forks a process for each order from `processes.py`."""

import atexit
import gc
import importlib
import os
import runpy
import signal
import socket
import sys
from multiprocessing.connection import Connection


def next_order(orders):
    """Returns only in a new process, with its command."""
    while descriptors := socket.recv_fds(orders, 1, 4)[1]:
        if not os.fork():
            orders.close()
            return fork_and_report(Connection(descriptors[0]), descriptors[1:])
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)


def fork_and_report(test, streams):
    """The test is not the process's parent, so this one tells it the id and the exit status."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    command, directory, environment = test.recv()
    if pid := os.fork():
        try:
            test.send(pid)
            test.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        finally:
            os._exit(0)
    test.close()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    return command


def leave(statuses):
    """After the command's own exit handlers. Taking its modules apart would copy every shared page."""
    gc.collect()
    sys.stdout.flush()
    sys.stderr.flush()
    if statuses and isinstance(statuses[0], int):
        os._exit(statuses[0])


if __name__ == "__main__":
    atexit.register(leave, statuses := [])
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for name in sys.argv[2:]:
        importlib.import_module(name)
    gc.freeze()
    sys.argv = next_order(socket.socket(fileno=int(sys.argv[1])))
    sys.path.insert(0, os.path.dirname(sys.argv[0]))
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as ending:
        statuses.append(ending.code or 0)
        raise
