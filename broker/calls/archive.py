"""An extension's bytes. They are read once for a call, and what is hashed is what is unpacked."""

import hashlib
import io
import os
import stat
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from broker.calls.manifest import FILE, Manifest, parse_manifest
from broker.codes import Code, Denial
from broker.policy.document import Invalid
from broker.policy.model import MIB

MAX_BYTES = 256 * MIB  # both packed and unpacked
MAX_FILES = 20_000
MAX_MANIFEST = 64 * 1024
_LITTER = {"__pycache__", ".git", ".DS_Store"}


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RuntimeError, EOFError, zipfile.BadZipFile, zlib.error, Invalid) as error:
        why = getattr(error, "strerror", None) or error
        raise Denial(Code.CAPABILITY_NOT_CONFIGURED, f"cannot use {path}: {why}", lasting=True) from None


def _check_size(files: int, size: int) -> None:
    if files > MAX_FILES or size > MAX_BYTES:
        raise ValueError(f"an extension may have {MAX_FILES:,} files and {MAX_BYTES // MIB} MiB")


def _pack(folder: Path) -> bytes:
    """The same files always give the same bytes."""
    files = sorted(each for each in folder.rglob("*") if _LITTER.isdisjoint(each.relative_to(folder).parts))
    _check_size(len(files), sum(file.lstat().st_size for file in files))
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for file in files:
            mode = file.lstat().st_mode
            if stat.S_ISREG(mode):
                entry = zipfile.ZipInfo(file.relative_to(folder).as_posix())
                entry.external_attr = (0o755 if mode & stat.S_IXUSR else 0o644) << 16
                archive.writestr(entry, file.read_bytes())
            elif not stat.S_ISDIR(mode):
                raise ValueError(f"{file} is a link or a device; an extension holds only files")
    return packed.getvalue()


class Archive:
    """A zip file, or a folder. Its methods raise a `Denial`, and are too slow for the event loop's thread."""

    def __init__(self, path: Path, pinned: str | None) -> None:
        self._path = path
        with _reading(path):
            _check_size(0, path.stat().st_size)
            data = _pack(path) if path.is_dir() else path.read_bytes()
            self.sha256 = hashlib.sha256(data).hexdigest()
            if pinned not in (None, self.sha256):  # before anything parses it
                raise Denial(
                    Code.ARTIFACT_HASH_MISMATCH, f"{path} has the SHA-256 {self.sha256}, not {pinned}"
                )
            self._zip = zipfile.ZipFile(io.BytesIO(data))
            _check_size(len(entries := self._zip.infolist()), sum(entry.file_size for entry in entries))
            self.manifest = self._manifest()

    def _manifest(self) -> Manifest:
        if FILE not in self._zip.namelist():
            raise ValueError(f"it has no {FILE} at its top; zip the folder's contents, not the folder")
        if self._zip.getinfo(FILE).file_size > MAX_MANIFEST:
            raise ValueError(f"its {FILE} is larger than {MAX_MANIFEST // 1024} KiB")
        try:
            return parse_manifest(self._zip.read(FILE).decode("utf-8-sig"))
        except UnicodeDecodeError:
            raise ValueError(f"its {FILE} is not UTF-8 text") from None

    def unpack(self, folder: Path) -> None:
        """zipfile keeps each name inside the folder, makes no links, and stops at an entry's stated size."""
        with _reading(self._path):
            for entry in self._zip.infolist():
                file = self._zip.extract(entry, folder)
                os.chmod(file, 0o755 if entry.is_dir() or entry.external_attr >> 16 & stat.S_IXUSR else 0o644)
