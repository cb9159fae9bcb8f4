"""What the targets share."""

import contextlib
import errno
import io
import os
import random
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple


class Target(NamedTuple):
    check: Callable[[bytes], None]  # any exception is a finding
    seeds: Callable[[], Iterable[bytes]]


def chance(data: bytes) -> random.Random:
    """Choices that follow from the input, so that a finding can be replayed."""
    return random.Random(zlib.crc32(data))


def pieces(data: bytes) -> list[bytes]:
    rng = chance(data)
    cuts = {rng.randint(0, len(data)) for _ in range(rng.choice([1, 4, 40]))}
    return [data[start:end] for start, end in pairwise(sorted({0, len(data), *cuts}))]


def pick[T](options: Iterable[T], data: bytes) -> tuple[T, bytes]:
    """The option that the first byte names, and the other bytes."""
    listed = list(options)
    return listed[int.from_bytes(data[:1]) % len(listed)], data[1:]


@contextlib.contextmanager
def only_files(files: Mapping[Path, bytes]) -> Iterator[None]:
    """A fuzzed document may name any file, so `Path` sees these in place of the disk."""

    def read_bytes(path: Path) -> bytes:
        os.fsencode(path)
        if path not in files:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        return files[path]

    def open_(path: Path, mode: str = "r", encoding: str | None = None) -> io.IOBase:
        stream = io.BytesIO(read_bytes(path))
        return stream if "b" in mode else io.TextIOWrapper(stream, encoding)

    real = Path.open, Path.read_bytes, Path.resolve
    Path.open, Path.read_bytes, Path.resolve = open_, read_bytes, lambda path: Path(os.path.normpath(path))
    try:
        yield
    finally:
        Path.open, Path.read_bytes, Path.resolve = real
