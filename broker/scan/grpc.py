"""Splits a gRPC body into its length-prefixed messages."""

from collections.abc import Iterator

from broker.scan.codings import decode_within, decoder_for
from broker.scan.findings import DecodeError

_PREFIX = 5
_CONTENT_TYPES = (b"application/grpc", b"application/grpc+", b"application/grpc;")


def is_grpc(content_type: bytes) -> bool:
    return content_type[:17].lower() in _CONTENT_TYPES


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
            compressed, length = self._buffer[0], int.from_bytes(self._buffer[1:_PREFIX])
            if compressed > 1:
                raise DecodeError("a gRPC message has an unknown flag")
            if length > self._largest:
                raise MessageTooLarge
            if len(self._buffer) < _PREFIX + length:
                return
            frame = bytes(memoryview(self._buffer)[: _PREFIX + length])
            del self._buffer[: len(frame)]
            yield frame, self._decompress(frame[_PREFIX:]) if compressed else None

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
