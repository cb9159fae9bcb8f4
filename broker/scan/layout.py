"""Text that is laid out in lines or columns: wrapped base64, and hex with separators.

The scanner takes the layout out and looks for the usual spellings, so a layout adds little to compile.
"""

import re
from collections.abc import Callable
from functools import cache

from broker.scan import engine
from broker.scan.findings import ScanError

type Undo = Callable[[bytes], bytes]  # takes out a layout that the data seems to have

_BASE64 = "[A-Za-z0-9+/_-]"
_HEX = "[0-9A-Fa-f]"
_NARROWEST = 32  # columns of a wrapped line
_LOOKED_AT = 64  # bytes at the end of a line
_MANY_LINES = 64
_NEXT_LINE = re.compile(f" |{_BASE64}".encode())

# Sixteen characters, perhaps with JSON's escapes. A longer one may be a table's cell, with the hex in it.
_TEXT_COLUMN = re.compile(rb"  \|(?:.{1,16}|(?:\\u00..|\\[^u\n]|[^\\\n]){1,16})\|\r?$", re.MULTILINE)
_OFFSET = re.compile(rf"\n[ \t]*{_HEX}{{4,16}}:?[ \t]".encode())

# These read a line backwards, so that each is tried in one place only.
_ENDS_IN_BASE64 = rf"{_BASE64}{{{_NARROWEST}}}"
_ENDS_IN_PAIRS = rf"(?:\|.{{1,16}}\|)?[ :-]{{0,2}}{_HEX}{{2}}(?:[ :-]{{1,2}}{_HEX}{{2}}){{7}}"
# Fewer characters count only if their case changes as a word's does not, so that logs still flow.
_ENDS_IN_MIXED_CASE = (
    rf"(?={_BASE64}{{4}})(?=[^\r\n]{{{_NARROWEST}}})"
    rf"{_BASE64}*?(?:[A-Z][0-9]*+[a-z]|[a-z](?:[0-9]++|[A-Z][0-9]*+)[A-Z])"
)
_GOES_ON = re.compile(f"{_ENDS_IN_BASE64}|{_ENDS_IN_PAIRS}|{_ENDS_IN_MIXED_CASE}".encode())


def may_go_on(data: bytes, end: int) -> bool:
    """Whether the line that ends at `end` looks like encoded text that the next line continues."""
    return _GOES_ON.match(data[max(0, end - _LOOKED_AT) : end][::-1]) is not None


@cache
def _line_ends() -> engine.Triggers:
    # Hyperscan is several times slower beside other expressions, or if it also checks the next character.
    ends = tuple(_ENDS_IN_BASE64 + end for end in (r"\n", r"\r\n", r"\\n", r"\\r\\n"))
    return engine.Triggers([(ends, 0)], _MANY_LINES)


def may_be_wrapped(data: bytes | memoryview) -> bool:
    try:
        hits = _line_ends().hits(data)
    except ScanError:
        return True
    return bool(hits) and any(_NEXT_LINE.match(data, end) for _, end in hits)


def separated_hex(secret: bytes) -> tuple[str, ...]:
    """Triggers for two stretches of three bytes, since a line may end within one of them."""
    return tuple(part.hex(mark) for part in (secret[-6:-3], secret[-3:]) for mark in " :-")


def unwrapped(data: bytes) -> bytes:
    return data.replace(b"\\r\\n", b"").replace(b"\\n", b"").translate(None, b"\r\n ")


def unseparated(data: bytes) -> bytes:
    """Without separators, and without a dump's offsets and column of text."""
    lines = data.replace(b"\\r\\n", b"\n").replace(b"\\n", b"\n")
    return _OFFSET.sub(b"", _TEXT_COLUMN.sub(b"", lines)).translate(None, b"\r\n\t :-")
