"""Works around two faults of Vectorscan 5.4.12, which the `hyperscan` wheels hold, in a compiled database.

No option turns either off. The layouts are those of src/nfa/accel.h and src/nfa/nfa_internal.h in
Vectorscan, and `hyperscan` is pinned for their sake.
"""

import operator
import re
from collections.abc import Sequence
from functools import partial, reduce

_SINGLE = 13
# The kind, how far to back off, padding, and then a low and a high mask for each of the two bytes.
_DOUBLE = re.compile(rb"(?s)\x0e[\x00-\x0f]\x00{14}(?=(.{16})(.{16})(.{16})(.{16}))")
_ALIGNMENT = 16
_FREE_BITS = {0xFF << used & 0xFF for used in range(1, 9)}
_MOST_PAIRS = 8 * 20  # of 8 states, in src/nfa/limex_compile.cpp; other data reads as many thousands
_CASTAGNOLI = 0x82F63B78

# An automaton's flags, length and kind, then its way of searching backwards, how far, and for what.
_REVERSE_PAIR = re.compile(rb"(?s)[\0-\3]\0{3}(?!\0{4})...[\0-\3][\0-\x1f][\x07\x08][^\0]...\0\0")
_HEADER, _CACHE_LINE = 32, 64  # an automaton starts on a cache line, counted from the header's end


def may_overflow(serialized: bytes) -> bool:
    """Whether a scan may copy the data, up to its first NUL, into 255 bytes of stack (pull request 392)."""
    starts = range(_HEADER, len(serialized), _CACHE_LINE)
    return any(map(partial(_REVERSE_PAIR.match, serialized), starts))


def mend(serialized: bytes) -> bytes | None:
    """None if it needs no mending.

    A "double shufti" skips ahead to the next pair of bytes that could begin a match. It overlooks a pair at
    the end of its stretch, and reads past the data (Vectorscan's pull requests 368 and 381). So each becomes
    a "single shufti" for the pair's first byte, which can only stop sooner.
    """
    records = list(filter(_is_record, _DOUBLE.finditer(serialized)))
    if not records:
        return None
    mended = bytearray(serialized)
    for record in records:
        kind, back_off = record[0][:2]
        # A double search stops one byte early, and its masks have 0 where a single one's have 1.
        flips = bytes([kind ^ _SINGLE, back_off ^ (back_off + 1)]).ljust(len(record[0]), b"\0") + b"\xff" * 32
        # This falls on a mask that is no longer read, and leaves the database's checksum as it was.
        flips += _crc32c(flips).to_bytes(4, "little")
        for position, bits in enumerate(flips, record.start()):
            mended[position] ^= bits
    return bytes(mended)


def _is_record(match: re.Match[bytes]) -> bool:
    """Pairs take bits from the lowest up, and each bit is clear somewhere in all four masks."""
    free, *others = {reduce(operator.and_, mask) for mask in match.groups()}
    if match.start() % _ALIGNMENT or others or free not in _FREE_BITS:
        return False
    return sum(_pairs(match.groups(), bit) for bit in range(8)) <= _MOST_PAIRS


def _pairs(masks: Sequence[bytes], bit: int) -> int:
    """How many stand behind this bit. A lone byte goes with any second one, and counts as one pair."""
    low, high, next_low, next_high = (sum(not value >> bit & 1 for value in mask) for mask in masks)
    is_lone = next_low == next_high == 16 and low * high <= 4
    return low * high * (1 if is_lone else next_low * next_high)


def _crc32c(data: bytes) -> int:
    """As Hyperscan has it, with no inversion before or after."""
    crc = 0
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ _CASTAGNOLI * (crc & 1)
    return crc
