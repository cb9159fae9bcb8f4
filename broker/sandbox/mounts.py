"""What the user shares with a sandbox: the working directory, and each `--mount`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from broker.sandbox import system
from broker.sandbox.view import HOME, CannotIsolate, View, follow

_KERNEL = (Path("/proc"), Path("/sys"))


class Mount(NamedTuple):
    source: Path
    place: Path | None = None  # by default, its own path
    writable: bool = False


def writable_paths(directory: Path, mounts: Sequence[Mount]) -> list[Path]:
    return [directory, *(mount.source.resolve() for mount in mounts if mount.writable)]


def share(view: View, directory: Path, mounts: Sequence[Mount]) -> list[Path]:
    """Adds the working directory and the user's mounts, and returns their real paths."""
    if not any(mount.source.resolve() == directory and not mount.place for mount in mounts):
        # Any other home that lies below it is covered.
        held = (Path("/"), *system.account_home())
        if directory in system.homes() or any(home.is_relative_to(directory) for home in held):
            raise CannotIsolate(
                f"the working directory {directory} holds your home folder, with its keys; "
                "run from a project's folder, or share it with --mount .:rw"
            )
        mounts = [Mount(directory, writable=True), *mounts]
    roots = []
    for source, place, writable in mounts:
        real, links = follow(source)
        if not (os.path.isdir(real) or os.path.isfile(real)):
            raise CannotIsolate(f"cannot mount {source}: only files and folders can be shared")
        if real in (Path("/"), Path("/dev")) or any(map(real.is_relative_to, _KERNEL)):
            raise CannotIsolate(f"cannot mount {source}: it would show the host's processes or devices")
        if any(map(view.can_write, links)):
            raise CannotIsolate(
                f"cannot mount {source}: the command can change a link on the way; name {real}"
            )
        view.bind(real, place or real, writable=writable)
        roots.append(real)
        view.keep_links([] if place else links)
        named, home = place or Path(os.path.abspath(source)), Path(os.path.expanduser("~"))
        if real != directory and home in named.parents:
            view.bind(real, HOME / named.relative_to(home), writable=writable)  # where tools look for it
    if (logical := Path(os.environ.get("PWD", "/"))).resolve() == directory:
        view.keep_links(follow(logical)[1])
    for home in system.homes():
        if home not in roots and any(map(home.is_relative_to, roots)):
            view.cover(home)
    return roots
