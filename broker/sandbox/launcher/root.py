"""Builds the sandbox's files from nothing, out of the steps that the broker planned."""

import contextlib
import fcntl
import os
import stat
from collections.abc import Sequence

from broker.sandbox.launcher import linux

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from typing import Any

_HOST, _NEW = "/host", "/new"  # while building
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_DEVICE_LINKS = {"fd": "/proc/self/fd", "ptmx": "pts/ptmx"}
_DEVICE_LINKS |= {name: f"/proc/self/fd/{n}" for n, name in enumerate(("stdin", "stdout", "stderr"))}
_INERT = linux.NOSUID | linux.NODEV | linux.NOEXEC


class BadPlace(Exception):
    """A step cannot be taken as planned. Namespaces themselves work."""


def build(steps: Sequence[tuple[str, str, "Any", bool]]) -> None:
    """Each step is a place, a kind, its value, and whether it is writable. Parents come first."""
    terminal = next((os.ttyname(number) for number in range(3) if _has_name(number)), "")
    input_file = os.readlink("/proc/self/fd/0")
    os.unshare(os.CLONE_NEWNS)
    linux.mount("none", "/", None, linux.REC | linux.PRIVATE)
    linux.mount("tmpfs", "/tmp", "tmpfs", linux.NOSUID | linux.NODEV)
    os.mkdir(f"/tmp{_HOST}")
    os.mkdir(f"/tmp{_NEW}")
    linux.pivot_root("/tmp", f"/tmp{_HOST}")
    os.chdir("/")

    _protect_input(input_file)
    umask, builder = os.umask(0o022), _Builder()
    builder.folder("/", writable=False)
    builder.kernel_files(terminal)
    for step in steps:
        builder.take(*step)
    for place in builder.to_seal:
        linux.restrict(place, read_only=True, recursive=False)
    os.umask(umask)

    os.chdir(_NEW)
    linux.pivot_root(".", ".")  # stacks the old root on the new one, as pivot_root(2) describes
    linux.detach(".")
    os.chdir("/")


def _protect_input(name: str) -> None:
    """A file that was given for reading could be opened again as /dev/stdin, and written."""
    status = os.fstat(0)
    if stat.S_ISREG(status.st_mode) and status.st_nlink and not fcntl.fcntl(0, fcntl.F_GETFL) & os.O_ACCMODE:
        with contextlib.suppress(FileNotFoundError, PermissionError):  # out of this user's sight
            os.mknod("/input", stat.S_IFREG)
            linux.mount(_HOST + name, "/input", None, linux.BIND)
            linux.restrict("/input", read_only=True)
            with open("/input", "rb", buffering=0) as file:
                file.seek(os.lseek(0, 0, os.SEEK_CUR))
                os.dup2(file.fileno(), 0)


def _has_name(descriptor: int) -> bool:
    try:
        return bool(os.ttyname(descriptor))
    except OSError:
        return False


class _Builder:
    def __init__(self) -> None:
        self.to_seal: list[str] = []
        self._own: set[int] = set()  # the devices of the file systems made here
        self._files = 0

    def take(self, place: str, kind: str, value: "Any", writable: bool) -> None:
        try:
            if kind == "bind":
                self.bind(_HOST + value, place, writable=writable)
            elif kind == "folder":
                self.folder(place, writable=writable)
            elif kind == "link" and self._can_make(_NEW + place):
                os.symlink(value, _NEW + place)
            elif kind == "file" and (os.path.lexists(_NEW + place) or self._can_make(_NEW + place)):
                self._files += 1
                with open(f"/{self._files}", "wb") as file:
                    file.write(value)
                self.bind(file.name, place, writable=False)
        except OSError as error:
            raise BadPlace(f"cannot set up {place} in the sandbox: {error.strerror}") from None

    def _can_make(self, target: str) -> bool:
        """Makes its parents if so. Nothing is ever made among the host's files."""
        if os.path.lexists(target):
            return False
        above = parent = os.path.dirname(target)
        while not os.path.lexists(above):
            above = os.path.dirname(above)
        if os.path.realpath(above) != above or os.stat(above).st_dev not in self._own:
            return False
        if above != parent:
            os.makedirs(parent)
        return True

    def _mount_point(self, place: str, *, is_folder: bool) -> str:
        target = (_NEW + place).rstrip("/")
        if self._can_make(target):
            os.mkdir(target) if is_folder else os.mknod(target, stat.S_IFREG | 0o444)
        elif not os.path.lexists(target) or os.path.realpath(target) != target:
            raise BadPlace(
                f"cannot mount on {place}: in a shared folder, the place must exist and be no link"
            )
        return target

    def folder(self, place: str, *, writable: bool) -> None:
        target = self._mount_point(place, is_folder=True)
        mode = "1777" if place.endswith(("/tmp", "/shm")) else "755"
        linux.mount("tmpfs", target, "tmpfs", linux.NOSUID | linux.NODEV, f"mode={mode}")
        self._own.add(os.stat(target).st_dev)
        if not writable:
            self.to_seal.append(target)

    def bind(self, source: str, place: str, *, writable: bool, devices: bool = False) -> None:
        target = self._mount_point(place, is_folder=stat.S_ISDIR(os.stat(source).st_mode))
        linux.mount(source, target, None, linux.BIND | linux.REC)
        linux.restrict(target, read_only=not writable, devices=devices)

    def kernel_files(self, terminal: str) -> None:
        self.folder("/dev", writable=False)
        self.folder("/dev/shm", writable=True)
        for name in _DEVICES:
            self.bind(f"{_HOST}/dev/{name}", f"/dev/{name}", writable=False, devices=True)
        if terminal:  # so that ttyname(3) finds it
            self.bind(_HOST + terminal, "/dev/console", writable=False, devices=True)
        for name, value in _DEVICE_LINKS.items():
            os.symlink(value, f"{_NEW}/dev/{name}")
        pts = self._mount_point("/dev/pts", is_folder=True)
        linux.mount("devpts", pts, "devpts", linux.NOSUID | linux.NOEXEC, "newinstance,ptmxmode=666,mode=620")
        with contextlib.suppress(PermissionError):  # a container hides parts of it, and little needs it
            sysfs = self._mount_point("/sys", is_folder=True)
            linux.mount("sysfs", sysfs, "sysfs", _INERT | linux.READ_ONLY)

        proc = self._mount_point("/proc", is_folder=True)
        linux.mount("proc", proc, "proc", _INERT)
        # From a mount namespace of its own, a command could rename or delete the files that are covered here.
        for setting in ("user/max_user_namespaces", "net/ipv4/ip_unprivileged_port_start"):
            with open(f"{proc}/sys/{setting}", "w") as file:
                file.write("0")
        # The host's root needs no capability to write the kernel's settings, or to change their modes.
        for entry in os.scandir(proc):
            if not (entry.name.isdigit() or entry.is_symlink()):
                self.bind(entry.path, f"/proc/{entry.name}", writable=False)
