"""Incremental decoders for HTTP content codings. Output comes in pieces, so a bomb costs no memory."""

import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Protocol

import brotli
import httptools

from broker.scan.findings import DecodeError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

PIECE = 256 * 1024
MAX_STACKED = 4


class Decoder(Protocol):
    # Whether everything that the input so far can reveal has come out. A zstd block decodes to
    # nothing until it is whole, though its literals are there to read.
    prompt: bool

    def feed(self, data: bytes) -> Iterator[bytes]: ...

    def finish(self) -> None:
        """Raises DecodeError if the input stopped short."""


class _Zlib:
    prompt = True

    def __init__(self, *, gzip: bool) -> None:
        self._gzip = gzip
        self._member: zlib._Decompress | None = None

    def feed(self, data: bytes) -> Iterator[bytes]:
        # Small bites, because each member's end copies the rest of the input.
        for offset in range(0, len(data), 16384):
            yield from self._inflate(data[offset : offset + 16384])

    def _inflate(self, data: bytes) -> Iterator[bytes]:
        while True:
            if self._member is None or self._member.eof:
                if self._member and not self._gzip:
                    raise DecodeError("bytes follow the end of the deflate stream")
                # RFC 9110 8.4.1.2: "deflate" is the zlib format, though some senders omit the wrapper.
                self._member = zlib.decompressobj(31 if self._gzip else 15 if data[0] & 15 == 8 else -15)
            try:
                piece = self._member.decompress(data, PIECE)
            except zlib.error as error:
                raise DecodeError(str(error)) from None
            yield piece
            data = self._member.unused_data if self._member.eof else self._member.unconsumed_tail
            if not data and (self._member.eof or len(piece) < PIECE):
                return

    def finish(self) -> None:
        if self._member and not self._member.eof:
            raise DecodeError("the compressed data is cut short")


class _Brotli:
    prompt = True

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


class _Zstd:
    prompt = False

    def __init__(self) -> None:
        self._frame: zstd.ZstdDecompressor | None = None

    def feed(self, data: bytes) -> Iterator[bytes]:
        for offset in range(0, len(data), 16384):
            yield from self._expand(data[offset : offset + 16384])

    def _expand(self, data: bytes) -> Iterator[bytes]:
        while True:
            if self._frame is None or self._frame.eof:
                # RFC 9659 limits the window to 8 MiB in HTTP.
                self._frame = zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 23})
            try:
                yield self._frame.decompress(data, PIECE)
            except zstd.ZstdError as error:
                raise DecodeError(str(error)) from None
            data = self._frame.unused_data
            if not data and (self._frame.eof or self._frame.needs_input):
                return

    def finish(self) -> None:
        if self._frame and not self._frame.eof:
            raise DecodeError("the zstd data is cut short")


class _AwsChunked:
    """S3 uploads repeat HTTP's chunked framing inside the body, so the HTTP parser can undo it."""

    prompt = False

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
    prompt = False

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
    "gzip": lambda: _Zlib(gzip=True),
    "x-gzip": lambda: _Zlib(gzip=True),
    "deflate": lambda: _Zlib(gzip=False),
    "br": _Brotli,
    "zstd": _Zstd,
    "aws-chunked": _AwsChunked,
}


def decoder_for(content_encoding: bytes) -> Decoder | None:
    """The decoder for a Content-Encoding value, or None if the content is as it is."""
    names = [name.strip() for name in content_encoding.decode("latin-1").split(",")]
    names = [name for name in names if name.lower() not in ("", "identity")]
    if len(names) > MAX_STACKED:
        raise DecodeError(f"more than {MAX_STACKED} encodings are stacked")
    decoder = None
    for name in names:  # listed in the order in which they were applied
        if name.lower() not in _DECODERS:
            raise DecodeError(f"the encoding {name!r} is unknown")
        outer = _DECODERS[name.lower()]()
        decoder = _Stacked(outer, decoder) if decoder else outer
    return decoder
