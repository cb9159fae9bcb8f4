"""Incremental decoders for HTTP content codings."""

from collections.abc import Callable, Iterator
from typing import Protocol

import brotli
import httptools

from broker.scan.findings import DecodeError
from broker.scan.members import BITE, PIECE, Expander, Inflater, Member, zstd

MAX_STACKED = 4


class Decoder(Protocol):
    def feed(self, data: bytes) -> Iterator[bytes]: ...

    def finish(self) -> None:
        """Raises DecodeError if the input stopped short."""


class _Members:
    """One member after another. `open` is given the first byte of each."""

    def __init__(self, open: Callable[[int], Member], *, single: bool = False) -> None:
        self._open = open
        self._single = single
        self._member: Member | None = None

    def feed(self, data: bytes) -> Iterator[bytes]:
        for offset in range(0, len(data), BITE):
            bite: bytes | None = data[offset : offset + BITE]
            while bite:
                if self._member is None or self._member.rest is not None:
                    if self._member and self._single:
                        raise DecodeError("bytes follow the end of the compressed data")
                    self._member = self._open(bite[0])
                yield from self._member.feed(bite)
                bite = self._member.rest

    def finish(self) -> None:
        if self._member and self._member.rest is None:
            raise DecodeError("the compressed data is cut short")


def _gzip() -> Decoder:
    return _Members(lambda _: Inflater(31))


def _deflate() -> Decoder:
    # RFC 9110 8.4.1.2: "deflate" is the zlib format, though some senders omit the wrapper.
    return _Members(lambda first: Inflater(15 if first & 15 == 8 else -15), single=True)


def _zstd() -> Decoder:
    window: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 23}  # 8 MiB, as RFC 9659 has it
    return _Members(lambda _: Expander(zstd.ZstdDecompressor(options=window)))


class _Brotli:
    def __init__(self) -> None:
        self._stream = brotli.Decompressor()
        self._started = False

    def feed(self, data: bytes) -> Iterator[bytes]:
        self._started |= bool(data)
        try:
            while piece := self._stream.process(data, output_buffer_limit=PIECE):
                yield piece
                data = b""
        except brotli.error:
            raise DecodeError("the brotli data is corrupt") from None

    def finish(self) -> None:
        if self._started and not self._stream.is_finished():
            raise DecodeError("the brotli data is cut short")


class _AwsChunked:
    """S3 uploads repeat HTTP's chunked framing inside the body, so the HTTP parser can undo it."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append
        self._open = self._ended = False
        self._parser = httptools.HttpResponseParser(self)
        self._parser.feed_data(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\nConnection: close\r\n\r\n")

    def on_message_complete(self) -> None:
        self._ended = True

    def feed(self, data: bytes) -> Iterator[bytes]:
        self._open |= bool(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError as error:
            raise DecodeError(f"aws-chunked: {error}") from None
        piece = b"".join(self._pieces)
        self._pieces.clear()
        yield piece

    def finish(self) -> None:
        if self._open and not self._ended:
            raise DecodeError("the aws-chunked data is cut short")


class _Stacked:
    def __init__(self, outer: Decoder, inner: Decoder) -> None:
        self._outer, self._inner = outer, inner
        self._between = self._out = 0

    def feed(self, data: bytes) -> Iterator[bytes]:
        for middle in self._outer.feed(data):
            self._between += len(middle)
            # Limits count what comes out, so a layer that swallows its input needs a bound of its own.
            if self._between > 2 * self._out + 4 * PIECE:
                raise DecodeError("an inner encoding is mostly padding")
            for piece in self._inner.feed(middle):
                self._out += len(piece)
                yield piece

    def finish(self) -> None:
        self._outer.finish()
        self._inner.finish()


_DECODERS: dict[str, Callable[[], Decoder]] = {
    "gzip": _gzip,
    "x-gzip": _gzip,
    "deflate": _deflate,
    "br": _Brotli,
    "zstd": _zstd,
    "aws-chunked": _AwsChunked,
}


def _names(content_encoding: bytes) -> list[str]:
    names = (name.strip() for name in content_encoding.decode("latin-1").split(","))
    return [name for name in names if name.lower() not in ("", "identity")]


def is_prompt(content_encoding: bytes) -> bool:
    """Whether its decoder gives out all that the input so far can reveal.

    A zstd block decodes to nothing until it is whole, though its literals are there to read.
    """
    names = _names(content_encoding)
    return len(names) < 2 and all(name.lower() in ("gzip", "x-gzip", "deflate", "br") for name in names)


def decoder_for(content_encoding: bytes) -> Decoder | None:
    """The decoder for a Content-Encoding value, or None if the content is as it is."""
    names = _names(content_encoding)
    if len(names) > MAX_STACKED:
        raise DecodeError(f"more than {MAX_STACKED} encodings are stacked")
    decoder = None
    for name in names:  # listed in the order in which they were applied
        if name.lower() not in _DECODERS:
            raise DecodeError(f"the encoding {name!r} is unknown")
        outer = _DECODERS[name.lower()]()
        decoder = _Stacked(outer, decoder) if decoder else outer
    return decoder


def decode_within(decoder: Decoder, data: bytes, most: int) -> bytes | None:
    """All of `data`, decoded. None if that is more than `most` bytes."""
    content = bytearray()
    for piece in decoder.feed(data):
        content += piece
        if len(content) > most:
            return None
    decoder.finish()
    return bytes(content)
