"""Takes one plan from the broker, runs its command, and reports how that ended.

The broker sends the plan, and then signals to pass on, a byte each; closing the socket ends everything. The
launcher sends SOCKET with each of the broker's sockets, then READY or else FAILED and why. Lines follow:
`exit STATUS`, and `gone` once no process is left.
"""

import contextlib
import errno
import marshal
import os
import select
import signal
import socket
import sys
import time
import warnings  # noqa: F401  os.execvpe imports it, when the library may be out of sight

from broker.sandbox.launcher import linux, network, root, seccomp

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from typing import Any, NoReturn

SOCKET, READY, FAILED = b"S", b"R", b"F"
_SWEEP_SECONDS = 5
_HOW_TO_ENABLE = """
run needs Linux 5.12 or later, with veth and unprivileged user namespaces.
  Ubuntu 24.04 and later: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
  Other systems: sudo sysctl user.max_user_namespaces=15000
  Docker: give --security-opt for each of seccomp=unconfined, apparmor=unconfined and systempaths=unconfined
--no-isolation only sets variables, which hostile code can ignore."""

type Plan = dict[str, Any]


def main(descriptor: int) -> "NoReturn":
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {signal.SIGCHLD})
    signal.signal(signal.SIGCHLD, lambda *_: None)
    control = socket.socket(fileno=descriptor)
    control.set_inheritable(False)
    if size := control.recv(4, socket.MSG_WAITALL):
        plan = marshal.loads(control.recv(int.from_bytes(size), socket.MSG_WAITALL))
        try:
            (_isolated if plan["isolated"] else _in_the_open)(plan, control)
        except root.BadPlace as error:
            control.sendall(FAILED + os.fsencode(str(error)))
        except (BrokenPipeError, ConnectionResetError):
            pass  # the broker is gone
        except OSError as error:
            what = error.filename or "make namespaces"
            control.sendall(FAILED + os.fsencode(f"cannot {what}: {error.strerror}{_HOW_TO_ENABLE}"))
    os._exit(0)


def _isolated(plan: Plan, control: socket.socket) -> None:
    if sys.platform != "linux" or os.uname().machine not in linux.MACHINES:
        raise OSError(errno.ENOSYS, f"this is not Linux on {' or '.join(linux.MACHINES)}")
    user, group = os.geteuid(), os.getegid()
    os.unshare(os.CLONE_NEWUSER | os.CLONE_NEWIPC)
    linux.map_user(user, group)
    for made in network.build(plan["ports"]):
        socket.send_fds(control, [SOCKET], [made.fileno()])

    os.unshare(os.CLONE_NEWPID)
    if init := os.fork():
        os.waitpid(init, 0)  # when init exits, the kernel kills the rest and waits for them first
        control.sendall(b"gone\n")
        return
    linux.prctl(linux.PDEATHSIG, signal.SIGKILL)
    root.build(plan["steps"])
    os.chdir(plan["directory"])
    linux.drop_capabilities()
    linux.prctl(linux.DUMPABLE, 0)  # the command has the same user, and must not take over this process
    linux.refuse_outside_sockets()
    seccomp.install(shares_process_group=plan["terminal"])
    _supervise(plan, control)


def _in_the_open(plan: Plan, control: socket.socket) -> None:
    if sys.platform == "linux":
        linux.prctl(linux.SUBREAPER, 1)
    try:
        _supervise(plan, control)
    finally:
        gone = _sweep()
    if gone:
        control.sendall(b"gone\n")


def _supervise(plan: Plan, control: socket.socket) -> None:
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    control.sendall(READY)
    command = os.fork() or _become(plan)
    asked, running = 0, True  # the signal that asked it to stop
    while running or asked not in (0, signal.SIGKILL):
        if control.fileno() in select.select([control.fileno(), woken], [], [])[0]:
            number = control.recv(1)
            _signal(command, number[0] if number else signal.SIGKILL, plan)
            if not number:
                return
            asked = asked if number[0] in (signal.SIGUSR1, signal.SIGUSR2) else number[0]
            continue
        os.read(woken, 4096)
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == command:
                    running = False
                    control.sendall(b"exit %d\n" % os.waitstatus_to_exitcode(ended[1]))
                    _tell_the_rest(command, asked, plan)
        except ChildProcessError:
            return


def _tell_the_rest(command: int, asked: int, plan: Plan) -> None:
    """If the command was asked to stop, its children get the rest of the grace."""
    if asked != signal.SIGTERM or plan["terminal"]:  # or else its group has been told already
        # In a PID namespace, -1 is all that the command started.
        rest = -1 if plan["isolated"] and os.getpid() == 1 else -command
        with contextlib.suppress(OSError):
            os.kill(rest, signal.SIGTERM if asked else signal.SIGKILL)


def _signal(command: int, number: int, plan: Plan) -> None:
    for send in (os.kill,) if plan["terminal"] else (os.killpg, os.kill):  # it may have no group yet
        with contextlib.suppress(OSError):
            send(command, number)
            return


def _become(plan: Plan) -> "NoReturn":
    program, status = plan["command"][0], 126
    try:
        if not plan["terminal"]:
            os.setsid()
        for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT):  # Python changed these
            signal.signal(number, signal.SIG_IGN if number in plan["ignored"] else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        _execute(plan["command"], plan["environment"])
    except OSError as error:
        status = 127 if error.errno == errno.ENOENT else 126
        hint = "; if it or its interpreter is elsewhere, give --mount" * (status == 127 and plan["isolated"])
        os.write(2, os.fsencode(f"egress-broker: cannot run {program!r}: {error.strerror}{hint}\n"))
    finally:
        os._exit(status)


def _execute(command: list[str], environment: dict[str, str]) -> "NoReturn":
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        # After `su`, PATH often has a folder that cannot be searched, and that error would be the one given.
        places = (os.path.join(folder, command[0]) for folder in os.get_exec_path(environment))
        if "/" not in command[0] and not any(map(os.path.exists, places)):
            raise OSError(errno.ENOENT, os.strerror(errno.ENOENT)) from None
        if error.errno != errno.ENOEXEC:
            raise
    os.execve("/bin/sh", ["sh", "-c", 'exec "$@"', "sh", *command], environment)  # a script with no #! line


def _sweep() -> bool:
    """Without a PID namespace. On Linux, every orphan has become a child of this process."""
    deadline = time.monotonic() + _SWEEP_SECONDS
    while time.monotonic() < deadline:
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return True
        for name in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):
            with contextlib.suppress(OSError), open(f"/proc/{name}/stat", "rb") as file:
                if file.read().rpartition(b")")[2].split()[1:2] == [b"%d" % os.getpid()]:
                    os.kill(int(name), signal.SIGKILL)
        time.sleep(0.002)
    return False
