"""The encodings that turn bytes into text: how each looks, and how to undo it."""

import binascii
import json
import re
from collections.abc import Callable
from functools import cache
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

import pybase64

from broker.scan.regions import Run, Words, mask_of

_BASE64 = "A-Za-z0-9+/_-"
_URL = r"[!#-~]"
_STANDARD_BASE64 = bytes.maketrans(b"-_", b"+/")
_AS_BASE_32_DIGITS = bytes.maketrans(
    b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz234567",
    b"0123456789abcdefghijklmnop" * 2 + b"qrstuv",
)
_CODES = re.compile(rb"(?:\\u[0-9A-Fa-f]{4})+|(?:\\x[0-9A-Fa-f]{2})+")
_BREAK = r"\r\n?|\n|(?:\\{1,8}r)?\\{1,8}n"  # each level of JSON doubles the backslashes
_WRITTEN_BREAKS = re.compile(rb"\\\\*[rnt]")  # it starts with plain text, which `re` finds quickly


class Alphabet(NamedTuple):
    """`quantum` characters make whole bytes, and `zero` stands for bits that are all 0."""

    name: str
    members: str
    bits: int
    quantum: int
    zero: bytes
    decode: Callable[[bytes], bytes]


def _base64(text: bytes) -> bytes:
    standard = text.translate(_STANDARD_BASE64) if b"-" in text or b"_" in text else text
    return pybase64.b64decode(standard, validate=True)


def _base32(text: bytes) -> bytes:
    # As one number, since base64.b32decode loops in Python.
    return int(text.translate(_AS_BASE_32_DIGITS) or b"0", 32).to_bytes(len(text) * 5 // 8)


BASE64 = Alphabet("base64", _BASE64, 6, 4, b"A", _base64)
# Their characters are all base64's too, so they are looked for within its runs. Those come joined by
# commas, and with the comma as a member, a series of hashes is taken in one step.
WITHIN_BASE64 = (
    Alphabet("hex", ",0-9A-Fa-f", 4, 2, b"0", binascii.a2b_hex),
    Alphabet("base32", ",A-Z2-7", 5, 8, b"A", _base32),
    Alphabet("base32", ",a-z2-7", 5, 8, b"A", _base32),
)


@cache
def run_of(alphabet: Alphabet, shortest: int) -> Run:
    """A run long enough to hold `shortest` bytes. It goes on over the breaks between wrapped lines."""
    one = f"[{alphabet.members}]"
    expression = rf"{one}*+(?:(?<={one}{{32}})(?:&#13;)?(?:{_BREAK})(?:[ \t]|\\t){{0,64}}+{one}++)*+"
    needle = b"a" * -(-shortest * 8 // alphabet.bits)
    table, gate = mask_of({"a": alphabet.members}), f"{one}{{{len(needle)}}}"
    return Run(table, needle, re.compile(expression.encode()), set(b"\r\n\\&"), gate)


def unwrap(text: bytes) -> bytes:
    if b"\\" in text or b"&" in text:
        text = _WRITTEN_BREAKS.sub(b"", text).replace(b"&#13;", b"")
    elif b"\n" not in text and b"\r" not in text and b" " not in text and b"\t" not in text:
        return text
    return text.translate(None, b"\r\n\t ")


class Escaping(NamedTuple):
    """`gate` is for Hyperscan, and says whether a block is worth searching."""

    name: str
    gate: str | tuple[str, ...]
    shape: Run | Words
    decode: Callable[[bytes], bytes]


def _from_percent(text: bytes) -> bytes:
    return unquote_to_bytes(text.replace(b"+", b" "))


def _from_codes(match: re.Match[bytes]) -> bytes:
    if match[0][1:2] == b"x":
        return binascii.a2b_hex(match[0].replace(b"\\x", b""))
    return str(json.loads(b'"%b"' % match[0])).encode(errors="replace")


def _from_backslashes(text: bytes) -> bytes:
    text = text.replace(b"\\\\", b"\\x5c")  # so that the second one starts no escape
    for escape, meaning in (
        (b"\\n", b"\n"),
        (b"\\r", b"\r"),
        (b"\\t", b"\t"),
        (b'\\"', b'"'),
        (b"\\/", b"/"),
    ):
        text = text.replace(escape, meaning)
    return _CODES.sub(_from_codes, text)


_HEX = "[0-9A-Fa-f]"
PERCENT = Escaping(
    "percent",
    (f"%{_HEX}{{2}}{_URL}{{5}}", f"{_URL}{{5}}%{_HEX}{{2}}"),
    Words(f"%{_HEX}{{2}}", b"%", 0),
    _from_percent,
)
FORM = PERCENT._replace(name="form", gate="[%+]", shape=Words("[%+]", b"%", 0))
# Built-in detectors read \n and \" by themselves, so for them only escapes that hide a character count.
JSON = Escaping(
    "JSON escapes",
    (r"\\u00[0-7]", rf"\\x{_HEX}{{2}}{_URL}{{4}}", rf"{_URL}{{4}}\\/", rf"\\/{_URL}{{4}}"),
    Words(rf"\\(?:u00[0-7]|x{_HEX}|/)", b"\\", 128),
    _from_backslashes,
)
ALL_JSON = JSON._replace(
    gate=(r'[ -~]{4}\\["/nrtux]', r'\\["/nrtux][ -~]{4}'), shape=Words(r'\\["/nrtux]', b"\\", 128)
)
UTF16 = Escaping(
    "UTF-16",
    r"(?:[\t-~]\x00){7}",
    Run(mask_of({"a": r"\t-~", "z": r"\x00"}), b"az" * 7, re.compile(rb"\0?(?:[\t-~]\0)*+[\t-~]?")),
    lambda text: text.translate(None, b"\0"),
)
