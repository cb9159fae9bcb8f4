"""Looks through the folders that the user shares with a sandbox, for what must not be shared."""

import contextlib
import os
import re
from collections.abc import Callable, Container, Iterator
from pathlib import Path

from msgspec import Struct, field

_SETTINGS = re.compile(r"\.env.*|.*\.env|\.(?:npmrc|netrc|pypirc|yarnrc.*)|FETCH_HEAD|settings\.xml")
_GIT_SETTINGS = {".git-credentials", ".gitconfig"}
_IN_A_GIT_FOLDER = {"config", "config.worktree", "credentials"}
_FEW_FILES = 2000  # asking each of these for its links is quicker than collecting what is watched


class Survey(Struct):
    watched: Callable[[], Container[int]]  # inode numbers, which take a while to collect
    files: int = 0
    closed: list[Path] = field(default_factory=list)  # sockets, pipes, and folders that cannot be searched
    git_settings: list[Path] = field(default_factory=list)
    settings: list[Path] = field(default_factory=list)  # where a secret is likely to be written down
    environments: list[Path] = field(default_factory=list)  # Python's virtual ones
    hard_links: list[Path] = field(default_factory=list)  # perhaps, to a watched file

    def search(self, root: Path) -> None:
        if not root.is_dir():
            of_git = root.name in (*_GIT_SETTINGS, *_IN_A_GIT_FOLDER)
            (self.git_settings if of_git else self.settings).append(root)
            return
        top = str(root)
        folders = [top]
        while folders:
            folder = folders.pop()
            try:
                os.stat(f"{folder}/.")  # it must be open to enter, as well as to list
                entries = list(os.scandir(folder))
            except OSError:
                self.closed.append(Path(folder))
                continue
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
                elif entry.is_file(follow_symlinks=False):
                    self._file(entry, folder, folder == top)
                elif not entry.is_symlink():
                    self.closed.append(Path(entry))
                elif _SETTINGS.fullmatch(entry.name):
                    self.settings.append(Path(entry))

    def _file(self, entry: os.DirEntry[str], folder: str, on_top: bool) -> None:
        name = entry.name
        self.files += 1
        if (self.files > _FEW_FILES or _has_other_names(entry)) and entry.inode() in self.watched():
            self.hard_links.append(Path(entry))
        if name == "pyvenv.cfg":
            self.environments.append(Path(folder))
        if name in _GIT_SETTINGS or (name in _IN_A_GIT_FOLDER and _is_git_folder(folder)):
            self.git_settings.append(Path(entry))
        elif on_top or _SETTINGS.fullmatch(name):
            self.settings.append(Path(entry))


def _has_other_names(entry: os.DirEntry[str]) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return entry.stat().st_nlink > 1
    return False


def _is_git_folder(folder: str) -> bool:
    return folder.endswith(".git") or os.path.exists(f"{folder}/HEAD")


def inodes_under(folder: str) -> Iterator[int]:
    with contextlib.suppress(OSError):
        for entry in os.scandir(folder):
            if not entry.is_dir(follow_symlinks=False):
                yield entry.inode()
            elif entry.name != "__pycache__":
                yield from inodes_under(entry.path)


def bound_sockets() -> list[Path]:
    """Those of this network namespace, which finds the ones in folders too large to search."""
    lines = Path("/proc/net/unix").read_bytes().splitlines()
    names = {os.fsdecode(line[at + 1 :]) for line in lines if (at := line.find(b" /")) > 0}
    return [Path(name).resolve() for name in names if os.path.exists(name) and Path(name).is_socket()]
