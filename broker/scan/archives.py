"""Finds compressed data by its signature, wherever it lies, and unpacks it.

Looking anywhere rather than at the start is what makes tar, multipart, stored zip entries and git's
wire protocol need no parser: their contents are either in plain view or begin with a signature.
A signature also occurs by chance, so data that does not unpack is left to the plain scan.
"""

import bz2
import lzma
import struct
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple

from broker.scan.findings import DecodeError
from broker.scan.gitpack import GitPack
from broker.scan.members import BITE, Expander, Inflater, Member, zlib, zstd

LONGEST_SIGNATURE = 30
_MOST_MEMORY = 2**27  # as zstd has by default
ATTEMPT_COST = 64  # in bytes, for a signature that leads nowhere


class Opaque(Exception):
    """An archive that is real, and cannot be read."""


class _ZipEntry:
    """A local file header and its data (APPNOTE.TXT 4.3.7)."""

    rest: bytes | None = None

    def __init__(self, header: bytes) -> None:
        flags, method, checksum, name, extra = struct.unpack("<6xHH4x4s8xHH", header[:LONGEST_SIGNATURE])
        if flags & 1 or method != 8:
            raise Opaque
        self._skip = LONGEST_SIGNATURE + name + extra
        self._inflater = Inflater(-15)
        self._stated = None if flags & 8 else checksum  # or it follows the data (4.3.9)
        self._checksum = 0

    def feed(self, data: bytes) -> Iterator[bytes]:
        data, self._skip = data[self._skip :], max(0, self._skip - len(data))
        for piece in self._inflater.feed(data):
            self._checksum = zlib.crc32(piece, self._checksum)
            yield piece
        self.rest = self._inflater.rest
        # An entry that is cut short can run on into the next archive, and end there by chance.
        if self.rest is not None and self._checksum.to_bytes(4, "little") not in (
            self._stated or self.rest[:8]
        ):
            raise DecodeError("the zip entry is not known to be whole")


class Format(NamedTuple):
    name: str
    signature: str  # for Hyperscan, of fixed length
    length: int
    open: Callable[[bytes], Member]


def _zip(flags: str, methods: str) -> Format:
    # Stored entries are in plain view, and those in bzip2, zstd or xz have signatures of their own.
    start = rf"PK\x03\x04[\x0a-\x3f][\x00\x03]{flags}[\x00\x08\x10\x18][{methods}]\x00"
    signature = rf"(?s){start}.{{16}}.[\x00-\x03]..[ -~\x80-\xff]"  # on to the first letter of a short name
    return Format("zip", signature, LONGEST_SIGNATURE + 1, _ZipEntry)


def _zlib(_: bytes) -> Member:
    return Inflater(15)


def _opaque(_: bytes) -> Member:
    raise Opaque


def _lzma(_: bytes) -> Member:
    return Expander(lzma.LZMADecompressor(memlimit=_MOST_MEMORY))


_ZSTD = r"\x28\xb5\x2f\xfd"
_ODD = "[" + "".join(f"\\x{flags:02x}" for flags in range(1, 128, 2)) + "]"
FORMATS = (
    Format("gzip", r"\x1f\x8b\x08[\x00-\x1f]", 4, lambda _: Inflater(31, salvage=True)),
    _zip(r"[\x00-\x7f]", r"\x08\x09\x0e\x62"),
    _zip(_ODD, r"\x00\x0c\x5d\x5f\x63"),
    Format("git pack", r"PACK\x00\x00\x00[\x02\x03]", 8, lambda _: GitPack()),
    # These come before the plain signature. `zstd --long` can ask for a window, or a single segment,
    # of over 128 MiB (RFC 8878 3.1.1.1).
    Format("zstd", rf"{_ZSTD}[\x00\x04\x80\x84\xc0\xc4][\x90\x98\xa0\xa8]", 6, _opaque),
    Format("zstd", rf"(?s){_ZSTD}[\xa0\xa4]...[\x08-\x7f]", 9, _opaque),
    Format("zstd", _ZSTD, 4, lambda _: Expander(zstd.ZstdDecompressor())),
    Format("bzip2", r"BZh[1-9]1AY&SY", 10, lambda _: Expander(bz2.BZ2Decompressor())),
    Format("xz", r"\xfd7zXZ\x00\x00", 7, _lzma),
    Format("lzma", r"(?s)\x5d\x00\x00..\xff{8}", 13, _lzma),  # as xz writes it, with no size
    Format("zlib", r"\x78[\x01\x9c\xda]", 2, _zlib),
    # The fourth zlib header is "x^", which is also mathematics.
    *(Format("zlib", r"x\^" + r"[\t-~]" * text + r"[^\t-~]", text + 3, _zlib) for text in range(8)),
)


class Unpacker:
    """Follows one stream. Yields (format, what came out), and (format, None) for an opaque archive."""

    def __init__(self, spend: Callable[[int], None]) -> None:
        self._spend = spend
        self.open: tuple[str, Member] | None = None

    def feed(
        self, data: bytes, fresh: int, signatures: Sequence[tuple[int, Format]], last: bool
    ) -> Iterator[tuple[str, bytes | None]]:
        """`data[fresh:]` is new, and each of the `signatures`, by its start, ends there."""
        position = self._no_zlib_before = 0
        if self.open:
            position = yield from self._follow(data, fresh, last)
        for start, found in signatures:
            # The pixels of a PNG are large, and are not text.
            passed = found.name == "zlib" and (
                start < self._no_zlib_before or data.endswith(b"IDAT", 0, start)
            )
            if start < position or passed:
                continue
            try:
                self.open = (found.name, found.open(data[start : start + LONGEST_SIGNATURE]))
            except Opaque:
                yield found.name, None
            else:
                self._spend(ATTEMPT_COST)
                position = yield from self._follow(data, start, last)

    def _follow(self, data: bytes, start: int, last: bool) -> Generator[tuple[str, bytes | None], None, int]:
        """Returns where to look for signatures again."""
        assert self.open
        name, member = self.open
        offset = start
        try:
            for offset in range(start, len(data), BITE):
                bite = data[offset : offset + BITE]
                for piece in member.feed(bite):
                    yield name, piece
                if member.rest is not None:
                    self.open = None
                    yield name, b"\0"
                    return offset + len(bite) - len(member.rest)
            if not last:
                return len(data)
            offset = len(data)
        except DecodeError as error:
            if name in ("xz", "lzma") and "Memory usage limit" in str(error):
                yield name, None
        if name == "zlib":  # a repeating pattern would otherwise be tried again from each repeat
            self._no_zlib_before = offset
        # It is broken, cut short or no archive at all, and may have swallowed the start of a real one.
        self.open = None
        self._spend(offset - start)
        yield name, b"\0"
        return start + 1
