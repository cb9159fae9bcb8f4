"""The audit log's hash chain: sealing records, and checking a log's seals.

A record ends with `"seq":N,"prev":"…","hash":"…"}`.
Its hash covers the line up to `,"hash"`, and so the previous hash too.
"""

import hashlib
import hmac
import os
import re
from collections.abc import Callable

from msgspec import Struct, field

KEY_VARIABLE = "EGRESS_BROKER_AUDIT_KEY"
START = b"0" * 64
SEAL = re.compile(rb',"seq":(\d{1,18}),"prev":"([0-9a-f]{64})"(,"hash":"([0-9a-f]{64})"\})\s*\Z')

_WINDOW = 100_000  # how far back a record may link, when several brokers append to one file
_MAX_PROBLEMS = 100


def hasher() -> Callable[[bytes], bytes]:
    """With a key in the environment, nobody who lacks it can seal a record."""
    key = os.environ.get(KEY_VARIABLE, "").strip().encode()
    blank = hmac.new(key, digestmod="sha256") if key else hashlib.sha256()

    def hash_of(data: bytes) -> bytes:
        state = blank.copy()  # which spares OpenSSL looking up the algorithm
        state.update(data)
        return state.hexdigest().encode()

    return hash_of


def seal(record: bytes, seq: int, previous: bytes, hash_of: Callable[[bytes], bytes]) -> tuple[bytes, bytes]:
    """The line, and its hash."""
    body = b'%b,"seq":%d,"prev":"%b"' % (record[:-1], seq, previous)
    digest = hash_of(body)
    return b'%b,"hash":"%b"}\n' % (body, digest), digest


class Verification(Struct):
    """`partial` accepts a log whose start is missing or unsealed, and `shared` one with several writers."""

    partial: bool = False
    shared: bool = False
    wanted: str = ""  # a hash that must be there
    records: int = 0  # sealed ones
    unsealed: int = 0
    chains: int = 0
    head: str = ""
    problems: list[tuple[str, str]] = field(default_factory=list)  # the first few, with their places
    _recent: dict[bytes, None] = field(default_factory=dict)
    _older: dict[bytes, None] = field(default_factory=dict)
    _hash_of: Callable[[bytes], bytes] = field(default_factory=hasher)

    def complain(self, place: str, text: str) -> None:
        if len(self.problems) < _MAX_PROBLEMS:
            self.problems.append((place, text))

    def _knows(self, digest: bytes) -> bool:
        return digest in self._recent or digest in self._older

    def add(self, line: bytes, place: Callable[[], str]) -> None:
        if not (match := SEAL.search(line, max(0, len(line) - 256))):
            self.unsealed += 1
            if self.head or not self.partial:
                self.complain(place(), "this record has no seal")
            return
        self.records += 1
        previous, digest = match[2], match[4]
        if not hmac.compare_digest(self._hash_of(line[: match.start(3)]), digest):
            self.complain(place(), f"this record has been edited, or ${KEY_VARIABLE} is not what sealed it")
        elif self._knows(digest):
            self.complain(place(), "this record is a repeat")
        elif previous == START:
            self.chains += 1
        elif not self.head:
            self.chains += 1
            if not self.partial:
                self.complain(
                    place(),
                    f"the log starts at record {int(match[1])}; give the earlier files first, or --partial",
                )
        elif not self._knows(previous):
            self.complain(
                place(), f"record {int(match[1]) - 1}, which came before this one, has been removed or moved"
            )
        elif previous.decode() != self.head and not self.shared:
            self.complain(
                place(),
                "the record before this one is out of place; for a log of several writers, give --shared",
            )
        if len(self._recent) >= _WINDOW:
            self._older, self._recent = self._recent, {}
        self._recent[digest], self.head = None, digest.decode()
        self.wanted = "" if self.head == self.wanted else self.wanted

    def add_unreadable(self, line: bytes, place: Callable[[], str]) -> None:
        if b',"hash":"' in line and line.rstrip().endswith(b"}"):  # unlike a torn one
            self.complain(place(), "this record has been edited, and cannot be read")

    def finish(self) -> None:
        if not self.records and not self.problems:
            self.complain("the end", "no record has a seal")
        if self.wanted and self.wanted != START.decode():
            self.complain(
                "the end", f"no record has the hash {self.wanted}, so the log is cut short or rewritten"
            )
