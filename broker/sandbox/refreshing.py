"""Sources are read again while the command runs, so it must have no hand in what they give."""

import contextlib
import os
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from broker.policy.model import Credential, Policy, Source
from broker.sandbox.own_code import can_be_changed
from broker.sandbox.view import CannotIsolate


def named_files(source: Source) -> Iterator[Path]:
    """Those that its command names."""
    program, *arguments = source.command or [""]
    words = [program] * ("/" in program)
    for argument in arguments:
        words += [argument, argument.partition("=")[2]]
        with contextlib.suppress(ValueError):
            words += shlex.split(argument)
    return filter(os.path.isfile, dict.fromkeys(source.directory / word for word in words))


def out_of_reach(policy: Policy, writable: Sequence[Path]) -> Policy:
    """Programs load code and settings from where they start, and from beside their scripts."""

    def moved(credential: Credential) -> Credential:
        source = credential.source
        if not (source.command and credential.rotates):
            return credential
        for file in named_files(source):
            if can_be_changed(file, writable):
                raise CannotIsolate(
                    f"credential {credential.name!r} is refreshed with {file}, which is in a folder that the "
                    "command can write to; keep it elsewhere"
                )
        exposed = can_be_changed(source.directory, writable)
        return replace(credential, source=replace(source, directory=Path("/"))) if exposed else credential

    return replace(policy, credentials={name: moved(each) for name, each in policy.credentials.items()})


class Covers:
    """Secrets' files in writable folders. The mount that hides one goes if the host replaces the file."""

    def __init__(self, policy: Policy, writable: Sequence[Path]) -> None:
        files = filter(None, (credential.source.file for credential in policy.credentials.values()))
        self._inodes = {file: _inode(file) for file in files if can_be_changed(file, writable)}

    def __bool__(self) -> bool:
        return bool(self._inodes)

    def broken(self) -> CannotIsolate | None:
        for file, inode in self._inodes.items():
            if _inode(file) != inode:
                return CannotIsolate(
                    f"{file} was replaced in a folder that the command shares, so it may have read the "
                    "new secret; keep the file elsewhere"
                )
        return None


def _inode(file: Path) -> int | None:
    with contextlib.suppress(OSError):
        return file.stat().st_ino
    return None
