"""The mount that hides a secret's file goes if the host replaces that file. The run must then end."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from broker.policy.model import Policy
from broker.sandbox.own_code import can_be_changed
from broker.sandbox.view import CannotIsolate


class Covers:
    def __init__(self, policy: Policy, writable: Sequence[Path]) -> None:
        """Starts with the `file:` sources. One in a read-only folder stays hidden whatever the host does."""
        files = filter(None, (credential.source.file for credential in policy.credentials.values()))
        self._watched = [(file, file, _inode(file)) for file in files if can_be_changed(file, writable)]

    def add(self, files: Iterable[Path]) -> None:
        """Each is found from its folder, which the command may rename with the cover still on."""
        for file in files:
            way = Path(f"/proc/self/fd/{os.open(file.parent, os.O_PATH)}", file.name)
            self._watched.append((file, way, _inode(way)))

    def __bool__(self) -> bool:
        return bool(self._watched)

    def broken(self) -> CannotIsolate | None:
        for file, way, inode in self._watched:
            if _inode(way) != inode:
                return CannotIsolate(
                    f"{file} was replaced in a folder that the command shares, so it may have read the "
                    "new secret; keep the file elsewhere"
                )
        return None


def _inode(file: Path) -> int | None:
    with contextlib.suppress(OSError):
        return file.stat().st_ino
    return None
