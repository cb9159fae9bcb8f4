"""Decompresses one self-delimiting stream, in bounded pieces, so that a bomb costs no memory."""

import lzma
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol

from broker.scan.findings import DecodeError

if TYPE_CHECKING:  # zlib-ng has the same interface and twice the speed, but incomplete types
    import zlib
else:
    from zlib_ng import zlib_ng as zlib

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

__all__ = ["BITE", "PIECE", "Expander", "Inflater", "Member", "zlib", "zstd"]

PIECE = 256 * 1024
BITE = 16 * 1024  # feed no more at a time: the end of a member copies whatever follows it


class Member(Protocol):
    rest: bytes | None  # once the member has ended, the input that followed it

    def feed(self, data: bytes) -> Iterator[bytes]: ...


class Inflater:
    """`wbits` is as in zlib: 31 for gzip, 15 for zlib and -15 for bare deflate.

    With `salvage`, what precedes an error still comes out. zlib drops it, even for a bad checksum.
    """

    rest: bytes | None = None

    def __init__(self, wbits: int, *, salvage: bool = False) -> None:
        self._salvage = salvage
        self._stream = zlib.decompressobj(wbits)

    def feed(self, data: bytes) -> Iterator[bytes]:
        while True:
            before = self._stream.copy() if self._salvage else None
            try:
                piece = self._stream.decompress(data, PIECE)
            except zlib.error as error:
                if before:
                    yield from _up_to_error(before, data)
                raise DecodeError(str(error)) from None
            yield piece
            data = self._stream.unconsumed_tail
            if self._stream.eof:
                self.rest = self._stream.unused_data
                return
            if not data and len(piece) < PIECE:
                return


def _up_to_error(stream: "zlib._Decompress", data: bytes) -> Iterator[bytes]:
    while len(data) > 1:
        half, trial = len(data) // 2, stream.copy()
        try:
            yield trial.decompress(data[:half])
            stream, data = trial, data[half:]
        except zlib.error:
            data = data[:half]


class _Decompressor(Protocol):
    @property
    def eof(self) -> bool: ...

    @property
    def needs_input(self) -> bool: ...

    @property
    def unused_data(self) -> bytes: ...

    def decompress(self, data: bytes, max_length: int, /) -> bytes: ...


class Expander:
    """For bz2, lzma and zstd, whose decompressors are alike."""

    rest: bytes | None = None

    def __init__(self, stream: _Decompressor) -> None:
        self._stream = stream

    def feed(self, data: bytes) -> Iterator[bytes]:
        while True:
            try:
                piece = self._stream.decompress(data, PIECE)
            except (OSError, lzma.LZMAError, zstd.ZstdError) as error:
                raise DecodeError(str(error)) from None
            yield piece
            data = b""
            if self._stream.eof:
                self.rest = self._stream.unused_data
            if self._stream.eof or self._stream.needs_input:
                return
