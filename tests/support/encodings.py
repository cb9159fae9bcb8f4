"""Every way and place that the tests hide a token in, made with the formats' own libraries."""

import base64
import bz2
import gzip
import io
import json
import lzma
import tarfile
import zipfile
import zlib
from urllib.parse import quote, quote_plus, urlencode

import brotli
import urllib3

from broker.scan.members import zstd

PADDING = b"an ordinary line of text\n" * 20  # so that compressors do not just store their input


def zipped(data, method=zipfile.ZIP_DEFLATED, seekable=True):
    class Pipe(io.BytesIO):
        def seek(self, *_):
            raise OSError

    file = io.BytesIO() if seekable else Pipe()
    with zipfile.ZipFile(file, "w", method) as archive:
        archive.writestr("README", PADDING)
        archive.writestr("config/.env", PADDING + data)
    return file.getvalue()


def tarred(data, mode="w"):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=mode) as archive:
        for name, content in (("README", PADDING), (".env", data)):
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def multipart(data):
    return urllib3.encode_multipart_formdata({"note": "100%25 fine", "file": ("a.bin", data)}, "boundary")[0]


def _text(data):
    return data.decode("latin-1")


# These take any bytes, and give text that fits on one line of a URL or header.
INLINE = {
    "percent": lambda data: quote(data, safe="").encode(),
    "percent, every byte": lambda data: b"".join(b"%%%02x" % byte for byte in data),
    "base64": base64.b64encode,
    "base64url": lambda data: base64.urlsafe_b64encode(data).rstrip(b"="),
    "base64 after a prefix": lambda data: b"v1-" + base64.urlsafe_b64encode(data),
    "base32": base64.b32encode,
    "base32, lower case": lambda data: base64.b32encode(data).lower().rstrip(b"="),
    "hex": lambda data: data.hex().encode(),
    "hex, upper case": lambda data: b"0x" + data.hex().upper().encode(),
}
WRAPPED = {
    "form": lambda data: urlencode({"a": "b c", "data": data}).encode(),
    "wrapped base64": base64.encodebytes,
    "wrapped base64, CRLF": lambda data: base64.encodebytes(data).replace(b"\n", b"\r\n"),
    "wrapped base64 in JSON": lambda data: json.dumps({"a": "\n" + _text(base64.encodebytes(data))}).encode(),
    "multipart": multipart,
}
# These take text.
TEXTUAL = {
    "JSON": lambda data: json.dumps({"a": _text(data)}).replace("/", "\\/").replace("+", "\\u002B").encode(),
    "JSON, every character": lambda data: b'"%b"' % b"".join(b"\\u%04x" % byte for byte in data),
    "UTF-16LE": lambda data: _text(data).encode("utf-16"),
    "UTF-16BE": lambda data: _text(data).encode("utf-16-be"),
}
ARCHIVES = {
    "gzip": lambda data: gzip.compress(PADDING) + gzip.compress(PADDING + data),
    "zlib": lambda data: zlib.compress(PADDING + data),
    "zstd": lambda data: zstd.compress(PADDING + data),
    "bzip2": bz2.compress,
    "xz": lambda data: lzma.compress(PADDING + data, preset=0),
    "zip": zipped,
    "zip, streamed": lambda data: zipped(data, seekable=False),
    "zip, stored": lambda data: zipped(data, zipfile.ZIP_STORED),
    "tar": tarred,
    "tar.gz": lambda data: tarred(data, "w:gz"),
}
ENCODINGS = {"plain": bytes, **INLINE, **WRAPPED, **TEXTUAL, **ARCHIVES}


def nested(rng):
    """Three encodings, innermost first. Those for text go only around text."""
    names, is_text = [], True
    for _ in range(3):
        names.append(rng.choice([*INLINE, *WRAPPED, *ARCHIVES, *(TEXTUAL if is_text else ())]))
        is_text = not (names[-1] in (*ARCHIVES, "multipart") or "UTF" in names[-1])
    return names


def encode(names, data):
    for name in names:
        data = ENCODINGS[name](data)
    return data


def _labels(data):
    return b".".join(data[at : at + 60] for at in range(0, len(data), 60)).decode()


def _coded(name, compress):
    return lambda data: {"body": compress(data), "headers": {"Content-Encoding": name}}


# Each gives the parts of a request that holds `data`.
IN_BODY = {
    "body": lambda data: {"body": data},
    "gzip body": _coded("gzip", gzip.compress),
    "deflate body": _coded("deflate", zlib.compress),
    "brotli body": _coded("br", lambda data: brotli.compress(data, quality=4)),
    "zstd body": _coded("zstd", zstd.compress),
    "stacked body": _coded("gzip, zstd", lambda data: zstd.compress(gzip.compress(data))),
}
IN_HEAD = {
    "host": lambda data: {"host": f"{_labels(data)}.cdn.test"},
    "path": lambda data: {"path": f"/v1/files/{data.decode()}/raw"},
    "query": lambda data: {"path": f"/?a=1&q={quote_plus(data)}"},
    "header name": lambda data: {"headers": {b"X-" + data: "1"}},
    "header value": lambda data: {"headers": {"X-Note": data}},
    "cookie": lambda data: {"headers": {"Cookie": b"a=1; b=" + data + b"; c=3"}},
    "Basic credentials": lambda data: {
        "headers": {"Authorization": b"Basic " + base64.b64encode(b"me:" + data)}
    },
    "trailer": lambda data: {"body": [b"a"], "trailers": {"X-Note": data}},
}
