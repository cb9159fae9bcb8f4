"""Targets for what arrives on a connection: URLs, HTTP/1, content codings, gRPC and method fields."""

import contextlib
import fnmatch
import gzip
import zlib
from collections.abc import Sequence
from urllib.parse import urlsplit

import brotli

from broker.policy import hosts, overrides, paths
from broker.proxy import http1 as h1
from broker.scan.codings import decoder_for
from broker.scan.findings import DecodeError
from broker.scan.grpc import GrpcMessages, MessageTooLarge
from broker.scan.members import zstd
from tests.fuzz.inputs import pick, pieces

_MOST = 2**20


def _matches(pattern: Sequence[str], path: Sequence[str]) -> bool:
    """What an allow pattern means, segment by segment."""
    reached = {0}
    for glob in pattern:
        if glob == "**":
            reached = set(range(min(reached, default=len(path) + 1), len(path) + 1))
        else:
            plain = "?*" if glob == "*" else glob.replace("[", "[[]").replace("?", "[?]")
            reached = {at + 1 for at in reached if at < len(path) and fnmatch.fnmatchcase(path[at], plain)}
    return len(path) in reached


def urls(data: bytes) -> None:
    """A canonical URL reads as itself, here and in urllib. Patterns agree with a plain matcher."""
    url, _, pattern = data.decode(errors="replace").partition(" ")
    with contextlib.suppress(ValueError):
        hosts.listen_address(url)
    try:
        target, query = hosts.parse_url(url)
    except ValueError:
        return
    assert hosts.parse_url(target.origin + target.path + query) == (target, query)
    assert urlsplit(target.origin).hostname == target.host
    readings, literal = paths.all_readings(target.path), paths.literal_reading(target.path)
    assert {target.path, literal} <= readings and literal.count("/") == target.path.count("/")
    try:
        paths.check_pattern(pattern)
    except ValueError:
        return
    allowed = bool(paths.compile_patterns([pattern], deny=False).fullmatch(literal))
    assert allowed == _matches(paths.literal_reading(pattern).split("/"), literal.split("/"))
    assert not allowed or any(map(paths.compile_patterns([pattern], deny=True).fullmatch, readings))


def url_seeds() -> list[bytes]:
    return [
        b"https://API.test.:443/a/b/c.json?q=1#f /a/**/*.json",
        b"http://0x7f.0.01:80/a%2Fb/%252e%252e;p=1//\\ /a%2fb/*/**",
        b"http://[::ffff:1.2.3.4]:8080/aXbXc/ /a*b*c/",
        "https://faß.例え。test/é /**/%C3%A9".encode(),
        b"127.0.0.1:3128",
    ]


def _events(parts: list[bytes], requests: bool) -> tuple[list[tuple[int, object]], bytes | None]:
    """As a connection does, it takes the events away after each read."""
    reader, events = h1.Reader(requests=requests), []
    for part in parts:
        reader.feed(part)
        while reader.events:
            kind, value = reader.events.popleft()
            if kind == h1.DATA:
                value = (events.pop()[1] if events[-1][0] == h1.DATA else b"") + b"".join(value)
            events.append((kind, None if kind in (h1.ERROR, h1.TOO_LARGE) else value))
    reader.close()
    return events, reader.rest


def http1(data: bytes) -> None:
    """The events do not depend on the reads, and no part of a head could begin another line."""
    requests, data = pick((True, False), data)
    events, rest = _events([data], requests)
    assert _events(pieces(data), requests) == (events, rest)
    for kind, value in events:
        line, fields = (value[1], value[3]) if kind == h1.HEAD else (b"", value if kind == h1.END else ())
        text = line + b"".join(name + content for name, content in fields or ())
        assert b"\r" not in text and b"\n" not in text


def http1_seeds() -> list[bytes]:
    chunked = b"Transfer-Encoding: chunked\r\n\r\n3;a=b\r\nabc\r\n0\r\nTrailer: 1\r\n\r\n"
    upgrade = b"Connection: upgrade\r\nUpgrade: "
    return [
        b"\0POST http://a.test/ HTTP/1.1\r\nA:  b \r\nB:\r\nContent-Length: 2\r\n\r\nabGET / HTTP/1.0\r\n\r\n",
        b"\0PUT / HTTP/1.1\r\n" + chunked,
        b"\0CONNECT a.test:443 HTTP/1.1\r\n\r\n\x16\x03",
        b"\0GET / HTTP/1.1\r\n" + upgrade + b"websocket\r\n\r\n\x81\x00",
        b"\0POST / HTTP/1.1\r\n" + upgrade + b"h2c\r\n" + chunked + b"GET / HTTP/1.1\r\n\r\n",
        b"\1HTTP/1.1 103 Hints\r\n\r\nHTTP/1.1 200 OK\r\n" + chunked,
        b"\1HTTP/1.1 101 Go\r\n" + upgrade + b"websocket\r\n\r\n\x81\x00",
        b"\1HTTP/1.0 200\r\n" + upgrade + b"h2\r\n\r\nto the end",
    ]


_ENCODERS = {
    b"gzip": lambda data: gzip.compress(data[:9], mtime=0) + gzip.compress(data[9:], mtime=0),
    b"deflate": zlib.compress,
    b"Deflate": lambda data: zlib.compress(data, wbits=-15),
    b"br": lambda data: brotli.compress(data, quality=1),
    b"zstd": lambda data: zstd.compress(data[:9]) + zstd.compress(data[9:]),
    b"gzip, zstd": lambda data: zstd.compress(gzip.compress(data, mtime=0)),
    b"aws-chunked": lambda data: b"".join(h1.chunk(part, not part, None) for part in (*pieces(data), b"")),
}


def _decoded(encoding: bytes, parts: list[bytes]) -> bytes | None:
    decoder, content = decoder_for(encoding), bytearray()
    try:
        for part in parts:
            for piece in decoder.feed(part):
                content += piece
                if len(content) > _MOST:
                    return None
        decoder.finish()
    except DecodeError:
        return None
    return bytes(content)


def _ends_short(frames: bytes) -> bool:
    """libzstd refuses a frame that holds less than it states only if it is given all of it at once."""
    while frames:
        size, decoder = zstd.get_frame_size(frames), zstd.ZstdDecompressor()
        held = decoder.decompress(frames[: size - 1]) + decoder.decompress(frames[size - 1 : size])
        if len(held) < (zstd.get_frame_info(frames).decompressed_size or 0):
            return True
        frames = frames[size:]
    return False


def codings(data: bytes) -> None:
    """Any bytes decode alike whole and in pieces, and come back from the format's own encoder."""
    encoding, data = pick(_ENCODERS, data)
    if _decoded(encoding, [data]) != _decoded(encoding, pieces(data)):
        assert b"zstd" in encoding and _ends_short(data)
    assert _decoded(encoding, pieces(_ENCODERS[encoding](data))) == data


def coding_seeds() -> list[bytes]:
    sound = [bytes([n]) + encode(b"some text, " * 9) for n, encode in enumerate(_ENCODERS.values())]
    return [*sound, bytes.fromhex("05 28b52ffd 20ff 010000")]  # zstd that ends short of its size


_GRPC_ENCODINGS = (b"gzip", b"deflate", b"identity", b"snappy")


def _messages(encoding: bytes, parts: list[bytes]) -> tuple[list[tuple[bytes, bytes | None]], bool]:
    reader, messages = GrpcMessages(encoding, 1000), []
    try:
        for part in parts:
            for message in reader.feed(part):
                messages += [message]
        reader.finish()
    except (DecodeError, MessageTooLarge):
        return messages, False
    return messages, True


def grpc(data: bytes) -> None:
    """The messages do not depend on the reads, stay within the limit, and add up to the body."""
    encoding, data = pick(_GRPC_ENCODINGS, data)
    messages, complete = _messages(encoding, [data])
    assert _messages(encoding, pieces(data)) == (messages, complete)
    assert all(len(content or frame[5:]) <= 1000 for frame, content in messages)
    framed = b"".join(frame for frame, _ in messages)
    assert data.startswith(framed) and complete == (framed == data)


def grpc_seeds() -> list[bytes]:
    packed = [_ENCODERS[encoding](b"a" * 900) for encoding in _GRPC_ENCODINGS[:2]]
    return [b"%c\0\0\0\0\2ab\1%b%b" % (n, len(body).to_bytes(4), body) for n, body in enumerate(packed)]


def methods(data: bytes) -> None:
    """The methods that a body names do not depend on the reads."""
    syntax, data = pick((overrides.FORM, None, overrides.MULTIPART), data)

    def named(reads: list[bytes]) -> set[str]:
        search = overrides.FieldSearch(syntax) if syntax else overrides.JsonSearch(lambda: data)
        return set().union(*map(search.feed, reads), search.feed(b"", last=True))

    assert named(pieces(data)) == named([data])


def method_seeds() -> list[bytes]:
    return [
        b"\0a=1&%5fmethod=put&" + b"x" * 600 + b"&_method=DELETE",
        b'\1{"_method" : "put", "a": ["_method"]' + b" " * 600 + b"}",
        b"\2" + b" " * 300 + b'form-data; name="_method"\r\n\r\nput\r\n--' + b"x" * 300,
    ]
