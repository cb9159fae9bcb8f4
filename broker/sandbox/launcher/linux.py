"""The system calls that Python does not wrap. Each failure is an OSError that names what was tried."""

import ctypes
import os
import struct

READ_ONLY, NOSUID, NODEV, NOEXEC, BIND, REC, PRIVATE = 0x1, 0x2, 0x4, 0x8, 0x1000, 0x4000, 0x40000
PDEATHSIG, DUMPABLE, SECCOMP, CAPBSET_DROP, SUBREAPER, NO_NEW_PRIVS = 1, 4, 22, 24, 36, 38

_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long
_AT_FDCWD, _AT_RECURSIVE, _DETACH = -100, 0x8000, 2
# Calls added since Linux 5.1 have one number on every architecture.
_MOUNT_SETATTR, _LANDLOCK_CREATE, _LANDLOCK_ADD_RULE, _LANDLOCK_RESTRICT = 442, 444, 445, 446
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434
_PIVOT_ROOT = {"x86_64": 155, "aarch64": 41}
MACHINES = tuple(_PIVOT_ROOT)

type Argument = int | bytes | str | None


def _call(what: str, function: str, *arguments: Argument) -> int:
    converted = [
        ctypes.c_long(each) if isinstance(each, int) else each and os.fsencode(each) for each in arguments
    ]
    if (result := getattr(_libc, function)(*converted)) < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), what)
    return int(result)


def prctl(option: int, value: int, more: Argument = 0) -> None:
    _call(f"prctl {option}", "prctl", option, value, more, 0, 0)


def mount(source: str, target: str, kind: str | None, flags: int, options: str | None = None) -> None:
    _call(f"mount {kind or source}", "mount", source, target, kind, flags, options)


def restrict(target: str, *, read_only: bool, recursive: bool = True, devices: bool = False) -> None:
    attributes = struct.pack("4Q", read_only | NOSUID | (0 if devices else NODEV), 0, 0, 0)
    flags = _AT_RECURSIVE * recursive
    _call("mount_setattr", "syscall", _MOUNT_SETATTR, _AT_FDCWD, target, flags, attributes, len(attributes))


def pivot_root(new: str, old: str) -> None:
    _call("pivot_root", "syscall", _PIVOT_ROOT[os.uname().machine], new, old)


def detach(target: str) -> None:
    _call("umount", "umount2", target, _DETACH)


def pidfd_open(pid: int) -> int:
    """Python has these two, but not in every build."""
    return _call("pidfd_open", "syscall", _PIDFD_OPEN, pid, 0)


def pidfd_send_signal(descriptor: int, number: int) -> None:
    _call("pidfd_send_signal", "syscall", _PIDFD_SEND_SIGNAL, descriptor, number, None, 0)


def map_user(user: int, group: int) -> None:
    """In a new user namespace, keeps the ids that the process had outside."""
    for name, text in (
        ("setgroups", "deny"),
        ("uid_map", f"{user} {user} 1"),
        ("gid_map", f"{group} {group} 1"),
    ):
        try:
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
        except OSError as error:
            raise OSError(error.errno, error.strerror, f"write {name}") from None


def drop_capabilities() -> None:
    """With an empty bounding set, not even root regains any by running a program."""
    with open("/proc/sys/kernel/cap_last_cap") as file:
        for capability in range(int(file.read()) + 1):
            prctl(CAPBSET_DROP, capability)
    _call("capset", "capset", struct.pack("Ii", 0x20080522, 0), bytes(24))
    prctl(NO_NEW_PRIVS, 1)


def landlock_version() -> int:
    """Negative if there is none."""
    return int(_libc.syscall(*map(ctypes.c_long, (_LANDLOCK_CREATE, 0, 0, 1))))


def refuse_outside_sockets() -> None:
    """From Linux 7.1, Landlock refuses every Unix socket that was not made inside, wherever its file is."""
    refer, resolve_unix = 1 << 13, 1 << 16
    if landlock_version() < 9:
        return
    rules = _call("landlock", "syscall", _LANDLOCK_CREATE, struct.pack("Q", refer | resolve_unix), 8, 0)
    root = os.open("/", os.O_PATH)
    # Any ruleset forbids moving a file between folders unless a rule says otherwise.
    _call("landlock", "syscall", _LANDLOCK_ADD_RULE, rules, 1, struct.pack("=Qi", refer, root), 0)
    _call("landlock", "syscall", _LANDLOCK_RESTRICT, rules, 0)
    os.close(root)
    os.close(rules)
