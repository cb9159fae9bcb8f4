"""The objects in a git pack, as gitformat-pack(5) lays them out.

Inflating alone would not do: a delta cuts new text into runs of 127 bytes, and may copy a token's
prefix from an older version of the file. So deltas are applied to recent objects, which git writes
close to their bases. What a delta copies from an object outside the pack is on the server already.
"""

import hashlib
import re
from collections.abc import Iterator

from broker.scan.findings import DecodeError
from broker.scan.members import PIECE, Inflater

_LARGEST_KEPT = 4 * 2**20
_ALL_KEPT = 16 * 2**20
_OVERHEAD = 512  # what keeping any object costs
_KINDS = {1: b"commit", 2: b"tree", 3: b"blob", 4: b"tag"}
_SHA1, _SHA256 = 20, 32  # bytes in an object's name
_OFFSET_DELTA, _NAME_DELTA = 6, 7
_SHORTEST_NAME_DELTA = 44  # with the checksum after it
_ZLIB_HEADER = re.compile(rb"x[\x01\x5e\x9c\xda]")
_VARINT = re.compile(rb"[\x80-\xff]{0,9}[\x00-\x7f]")
_TWO_VARINTS = re.compile(_VARINT.pattern * 2)


class GitPack:
    rest: bytes | None = None

    def __init__(self) -> None:
        self._unread = b""
        self._offset = 0  # of the unread bytes, in the pack
        self._left: int | None = None
        self._inflater: Inflater | None = None
        self._delta: _Delta | None = None
        self._start = 0
        self._kind = b""
        self._content: bytearray | None = None  # None if the object is not to be kept
        self._kept: dict[int, tuple[bytes, bytes, bytes]] = {}  # by offset: kind, content and name
        self._offsets: dict[bytes, int] = {}
        self._kept_size = 0
        self._name_size = _SHA1

    def feed(self, data: bytes) -> Iterator[bytes]:
        self._unread += data
        if self._left is None:
            if len(self._unread) < 12:
                return
            self._left = int.from_bytes(self._unread[8:12])
            self._consume(12)
        while self._left and self._unread and (inflater := self._inflater or self._begin()):
            for inflated in inflater.feed(self._unread):
                for piece in self._delta.feed(inflated) if self._delta else (inflated,):
                    self._keep(piece)
                    yield piece
            self._consume(len(self._unread) - len(inflater.rest or b""))
            if inflater.rest is not None:
                self._end()
                yield b"\0"
        if not self._left:
            self.rest = self._unread

    def _consume(self, count: int) -> None:
        self._unread = self._unread[count:]
        self._offset += count

    def _begin(self) -> Inflater | None:
        """Reads an object's header, if all of it is here. The pack's checksum follows the last object."""
        data = self._unread
        if len(data) < (_SHORTEST_NAME_DELTA if data[0] >> 4 & 7 == _NAME_DELTA else 20):
            return None
        kind, size = data[0] >> 4 & 7, _VARINT.match(data)
        distance = size and _VARINT.match(data, size.end())
        if not size or kind in (0, 5):
            raise DecodeError("this is not a git object")
        end, base = size.end(), None
        if kind == _OFFSET_DELTA and distance:
            back = -1
            for byte in distance[0]:
                back = (back + 1) << 7 | byte & 0x7F
            end, base = distance.end(), self._kept.get(self._offset - back)
        elif kind == _NAME_DELTA:
            # A pack does not say whether its names are SHA-1 or SHA-256, but zlib's header follows them.
            if self._name_size == _SHA1 and not _ZLIB_HEADER.match(data, end + _SHA1):
                self._rename_with_sha256()
            name = data[end : end + self._name_size]
            end, base = end + len(name), self._kept.get(self._offsets.get(name, -1))
        self._start, self._content = self._offset, bytearray()
        self._kind = base[0] if base else _KINDS.get(kind, b"")
        self._delta = None if kind in _KINDS else _Delta(base[1] if base else None)
        self._consume(end)
        self._inflater = Inflater(15)
        return self._inflater

    def _name_of(self, kind: bytes, content: bytes) -> bytes:
        algorithm = hashlib.sha1 if self._name_size == _SHA1 else hashlib.sha256
        return algorithm(b"%b %d\0%b" % (kind, len(content), content), usedforsecurity=False).digest()

    def _rename_with_sha256(self) -> None:
        self._name_size = _SHA256
        for offset, (kind, content, _) in self._kept.items():
            self._kept[offset] = (kind, content, self._name_of(kind, content))
        self._offsets = {name: offset for offset, (_, _, name) in self._kept.items()}

    def _keep(self, piece: bytes) -> None:
        if self._content is not None:
            self._content += piece
            if len(self._content) > _LARGEST_KEPT:
                self._content = None

    def _end(self) -> None:
        assert self._left
        self._left -= 1
        self._inflater = None
        if self._content is None or not self._kind:
            return
        content = bytes(self._content)
        name = self._name_of(self._kind, content)
        self._kept[self._start], self._offsets[name] = (self._kind, content, name), self._start
        self._kept_size += len(content) + _OVERHEAD
        while self._kept_size > _ALL_KEPT:
            _, content, name = self._kept.pop(next(iter(self._kept)))
            self._offsets.pop(name, None)
            self._kept_size -= len(content) + _OVERHEAD


class _Delta:
    """Without its base, it gives the inserted text, with a line break for each copy."""

    def __init__(self, base: bytes | None) -> None:
        self._base = base
        self._unread = b""
        self._begun = False

    def feed(self, more: bytes) -> Iterator[bytes]:
        data, at, out = self._unread + more, 0, bytearray()
        if not self._begun and (sizes := _TWO_VARINTS.match(data)):
            self._begun, at = True, sizes.end()
        elif not self._begun and len(data) > 20:
            raise DecodeError("this is not a git delta")
        while self._begun and at < len(data):
            code = data[at]
            end = at + 1 + ((code & 0x7F).bit_count() if code & 0x80 else code)
            if end > len(data):
                break
            out += self._copy(code, data[at + 1 : end]) if code & 0x80 else data[at + 1 : end]
            at = end
            if len(out) >= PIECE:
                yield bytes(out)
                out.clear()
        self._unread = data[at:]
        yield bytes(out)

    def _copy(self, code: int, arguments: bytes) -> bytes:
        if self._base is None:
            return b"\n"
        present = iter(arguments)
        fields = bytes(next(present) if code >> bit & 1 else 0 for bit in range(7))
        start = int.from_bytes(fields[:4], "little")
        return self._base[start : start + (int.from_bytes(fields[4:], "little") or 0x10000)]
