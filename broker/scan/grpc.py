"""Splits a body into length-prefixed messages, as gRPC, gRPC-Web and Connect's streams have them."""

import re
from collections.abc import Iterator
from functools import lru_cache

from broker.scan.codings import decode_within, decoder_for
from broker.scan.findings import DecodeError

ENCODING_FIELDS = (b"grpc-encoding", b"connect-content-encoding")
_PREFIX = 5
_COMPRESSED = 0x01
_KNOWN_FLAGS = _COMPRESSED | 0x02 | 0x80  # the others mark the end of a stream in Connect, and in gRPC-Web
_CONTENT_TYPES = (b"application/grpc", b"application/grpc+", b"application/grpc;")
_FRAMED_TYPE = re.compile(rb"(?i)application/(?:grpc|connect\+)")


@lru_cache(maxsize=16)
def framing_of(content_type: bytes) -> tuple[bool, bool]:
    """Whether it is gRPC itself, and whether its body is made of messages."""
    return content_type[:17].lower() in _CONTENT_TYPES, _FRAMED_TYPE.search(content_type) is not None


def message_encoding(values: dict[bytes, bytes]) -> bytes:
    """How a head says that its body's messages may be compressed. Empty if they may not."""
    named = (values.get(field, b"") for field in ENCODING_FIELDS)
    return b",".join(name for name in named if name.lower() not in (b"", b"identity"))


class MessageTooLarge(Exception):
    pass


class GrpcMessages:
    def __init__(self, encoding: bytes, largest: int) -> None:
        self._encoding = encoding
        self._largest = largest
        self._buffer = bytearray()

    @property
    def unfinished(self) -> int:
        return len(self._buffer)

    def feed(self, data: bytes) -> Iterator[tuple[bytes, bytes | None]]:
        """Each finished message as sent, prefix included, and its content if it was compressed."""
        self._buffer += data
        while len(self._buffer) >= _PREFIX:
            flags, length = self._buffer[0], int.from_bytes(self._buffer[1:_PREFIX])
            if flags & ~_KNOWN_FLAGS:
                raise DecodeError("a gRPC message has an unknown flag")
            if length > self._largest:
                raise MessageTooLarge
            if len(self._buffer) < _PREFIX + length:
                return
            frame = bytes(memoryview(self._buffer)[: _PREFIX + length])
            del self._buffer[: len(frame)]
            yield frame, self._decompress(frame[_PREFIX:]) if flags & _COMPRESSED else None

    def _decompress(self, data: bytes) -> bytes:
        decoder = decoder_for(self._encoding)
        if decoder is None:
            raise DecodeError("a gRPC message is compressed, and no grpc-encoding says how")
        content = decode_within(decoder, data, self._largest)
        if content is None:
            raise MessageTooLarge
        return content

    def finish(self) -> None:
        if self._buffer:
            raise DecodeError("a gRPC message is cut short")
