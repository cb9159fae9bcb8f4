"""Runs a command as nobody. Root's tests start it so, since `run` must work without privileges.

The Python under test may lie in a folder that only root can enter. Such folders are replaced, in a private
mount namespace, by open ones that hold only what is needed.
"""

import os
from pathlib import Path

from broker.sandbox.launcher import linux

NOBODY = 65534


def main(arguments):
    """The folders that are needed, `--`, and the command."""
    split = arguments.index("--")
    needed, command = arguments[:split], arguments[split + 1 :]
    os.unshare(os.CLONE_NEWNS)
    linux.mount("none", "/", None, linux.REC | linux.PRIVATE)
    handles = {path: os.open(path, os.O_PATH) for path in map(Path, needed)}
    directory, replaced = os.getcwd(), []
    for path, handle in handles.items():
        closed = next((above for above in reversed(path.parents) if not above.stat().st_mode & 1), None)
        if closed:
            linux.mount("tmpfs", str(closed), "tmpfs", 0, "mode=755")
            replaced.append(closed)
        if any(map(path.is_relative_to, replaced)) and not path.exists():
            path.mkdir(parents=True)
            linux.mount(f"/proc/self/fd/{handle}", str(path), None, linux.BIND | linux.REC)
    os.chdir(directory)
    os.setgroups([])
    os.setgid(NOBODY)
    os.setuid(NOBODY)
    os.execv(command[0], command)
