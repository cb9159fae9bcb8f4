"""The ways a careless server may write a secret back, as regular expressions.

Each expression matches the whole secret, never a fragment: a sandbox that could test fragments
through an echoing server would recover the secret piece by piece.
"""

import base64
import json
from collections.abc import Iterator
from typing import NamedTuple

MIN_SECRET = 8
MAX_SECRET = 4096

_ENTITIES = {"&": "amp", "<": "lt", ">": "gt", '"': "quot", "'": "apos"}


class Spelling(NamedTuple):
    pieces: list[str]  # to be joined; any tail of the list is an expression too
    ignore_case: bool
    wraps: bool = False  # a line may end anywhere in it


def _literal(data: bytes) -> str:
    return "".join(f"\\x{byte:02x}" for byte in data)


def _any_case(text: str) -> str:
    return "".join(f"[{char}{char.upper()}]" if char.isalpha() else char for char in text)


def _escapes(char: str) -> list[str]:
    """Encoders disagree on which punctuation to escape, so each mark may be in any form."""
    data = char.encode()
    units = json.dumps(char)[1:-1] if ord(char) > 0x7F else f"\\u{ord(char):04x}"
    forms = [
        _literal(data),
        "".join(f"%(?:25)?{_any_case(f'{byte:02x}')}" for byte in data),
        "".join(rf"\\{{1,2}}u{_any_case(unit)}" for unit in units.split("\\u")[1:]),
        f"&#0?{ord(char)};",
        f"&#[xX]{_any_case(f'{ord(char):x}')};",
    ]
    if char in "/\\\"'":
        forms.append(rf"\\{{1,3}}{_literal(data)}")
    if char in _ENTITIES:
        forms.append(f"&{_ENTITIES[char]};")
    if char == " ":
        forms.append(r"\+")
    return forms


def _piece(char: str, alternative: str = "") -> str:
    if char.isascii() and char.isalnum():
        return char
    return "(?:" + "|".join(_escapes(char) + ([alternative] if alternative else [])) + ")"


def spellings(secret: bytes) -> Iterator[Spelling]:
    text = secret.decode()
    yield Spelling([_piece(char) for char in text], True)  # host and header names lose their case
    yield Spelling([f"{byte:02x}" for byte in secret], True)
    yield Spelling([f"%{byte:02x}" for byte in secret], True)
    units = text.encode("utf-16-be")
    yield Spelling([rf"\\u{units[at : at + 2].hex()}" for at in range(0, len(units), 2)], True)
    # Without its first byte, big-endian UTF-16 of ASCII is also found in little-endian text.
    yield Spelling([_literal(bytes([byte])) for byte in units[1:]], False)
    if not text.isascii():
        yield Spelling([_literal(bytes([byte])) for byte in text.encode("utf-16-le")], False)
    for shift in range(3):
        # Keep the characters that depend on the secret alone, whatever is encoded around it.
        encoded = base64.b64encode(bytes(shift) + secret).decode()
        core = encoded[(shift * 8 + 5) // 6 : (shift + len(secret)) * 8 // 6]
        yield Spelling([_piece(char, "-" if char == "+" else "_") for char in core], False, True)
