"""Looks for the tests' secrets in a file. It shares nothing with the broker's scanner."""

import base64
import contextlib
import html
import json
import zlib
from functools import cache
from urllib.parse import quote, quote_plus

import brotli

from broker.scan.members import zstd
from tests.support.tokens import SECRETS

_PIECE = 2**24


def _squeezed(data):
    return data.translate(None, b"\r\n \0").lower()


@cache
def _spellings():
    found = {}
    for name, text in SECRETS.items():
        raw = text.encode()
        forms = {
            "plain or UTF-16": raw,
            "percent": quote(text, safe="").encode(),
            "form": quote_plus(text).encode(),
            "all percent": b"".join(b"%%%02x" % byte for byte in raw),
            "JSON": json.dumps(text)[1:-1].encode(),
            "all JSON": "".join(f"\\u{ord(char):04x}" for char in text).encode(),
            "HTML": html.escape(text).encode(),
            "repr": repr(raw)[2:-1].encode(),
            "hex": raw.hex().encode(),
        }
        for shift in range(3):
            forms[f"base64 +{shift}"] = base64.b64encode(bytes(shift) + raw)[4:-4]
            forms[f"base64url +{shift}"] = base64.urlsafe_b64encode(bytes(shift) + raw)[4:-4]
        found |= {_squeezed(form): f"{name} as {kind}" for kind, form in forms.items()}
    return found


def _unpacked(data):
    """As much as a sandbox could get out of it, even if it is cut short."""
    for unpack in (
        lambda: zlib.decompressobj(47).decompress(data, _PIECE),
        lambda: zlib.decompressobj(-15).decompress(data, _PIECE),
        lambda: brotli.Decompressor().process(data, output_buffer_limit=_PIECE),
        lambda: zstd.ZstdDecompressor().decompress(data, _PIECE),
    ):
        with contextlib.suppress(zlib.error, brotli.error, zstd.ZstdError):
            yield unpack()


def leaks_in(file):
    found, tail = set(), b""
    with file.open("rb") as stream:
        while piece := stream.read(_PIECE):
            for data in map(_squeezed, [tail + piece, *(() if tail else _unpacked(piece))]):
                found |= {name for form, name in _spellings().items() if form in data}
            tail = piece[-1024:]
    return sorted(found)
