"""The code that the broker runs, now or in a later run from the same folder. No command may change it."""

import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from broker.sandbox.survey import inodes_under
from broker.sandbox.view import CannotIsolate, follow


def _installation() -> list[Path]:
    prefixes = {sys.prefix, sys.base_prefix}
    return [Path(prefix, name) for prefix in prefixes for name in ("bin", "lib", "lib64", "pyvenv.cfg")]


def can_be_changed(path: Path, writable: Sequence[Path]) -> bool:
    real, links = follow(path)
    return any(each.is_relative_to(root) for each in (real, *links) for root in writable)


def check_imports(writable: Sequence[Path]) -> None:
    installation = _installation()
    for path in (Path(entry).absolute() for entry in sys.path):
        if can_be_changed(path, writable) and not any(map(path.is_relative_to, installation)):
            raise CannotIsolate(
                f"the broker's Python imports from {path}, where the command can write. Start it as "
                "egress-broker with no PYTHONPATH; --pass-env PYTHONPATH=... gives the command its own"
            )


def trusted_path(writable: Sequence[Path]) -> str:
    """PATH, without the folders in which a command can have left a program."""
    folders = os.environ.get("PATH", os.defpath).split(":")
    kept = [name for name in folders if name[:1] == "/" and not can_be_changed(Path(name), writable)]
    return ":".join(kept) or os.defpath


def to_lock(writable: Sequence[Path]) -> list[Path]:
    """An addon's folder is on `sys.path` by now, if the addon may import from it."""
    paths = [path for path in _installation() if not path.is_symlink() or path.name != "lib64"]
    paths += [Path(sys.modules[name].__path__[0]) for name in ("broker", "addons")]
    data = [Path(sys.modules["policies"].__path__[0]), *(Path(entry).absolute() for entry in sys.path)]
    paths += [path for path in data if not any(root.is_relative_to(path.resolve()) for root in writable)]
    return [path for path in paths if path.exists() and not any(above in paths for above in path.parents)]


def package_inodes(writable: Sequence[Path]) -> Iterator[int]:
    """Installers such as uv link one copy of a package's files into every environment on a disk."""
    devices = {os.stat(root).st_dev for root in writable}
    for entry in sys.path:
        if entry.endswith("-packages") and os.path.isdir(entry) and os.stat(entry).st_dev in devices:
            yield from inodes_under(entry)
