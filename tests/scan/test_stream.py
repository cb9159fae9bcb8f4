"""Seeded properties: however a stream is cut, the scanner agrees with itself and clears no byte too soon."""

import base64
import gzip
import random
import zlib
from itertools import pairwise

import brotli
import pytest

from broker.chain.inspection import Inspection, Post
from broker.codes import Code, Denial
from broker.scan.codings import decoder_for
from broker.scan.detectors import GROUPS
from broker.scan.findings import DecodeError
from broker.scan.members import zstd
from broker.scan.patterns import author_pattern
from broker.scan.scanner import Scanner
from broker.scan.stream import HOLD, StreamScanner
from tests.scan.test_scanner import LONGEST, SCANNER, SPELLINGS
from tests.support.tokens import AWKWARD, KEY, TOKEN, all_tokens, noise

SECRETS = GROUPS["secrets"]


def run(pieces, scanner=SCANNER, detectors=SECRETS):
    """What was found, and how much had been cleared before the first finding."""
    stream, findings, cleared = StreamScanner(scanner, detectors), [], 0
    for piece in pieces:
        more, new = stream.feed(piece)
        findings += new
        cleared += 0 if findings else more
    findings += stream.finish()
    return {(finding.detector, finding.fingerprint) for finding in findings}, cleared


def whole(data):
    return SCANNER.find(data, SECRETS)


def cut(rng, data):
    cuts = sorted({0, len(data), *(rng.randrange(len(data)) for _ in range(rng.randrange(1, 30)))})
    return [data[start:end] for start, end in pairwise(cuts)]


def every_split(data):
    yield from ([data[:at], data[at:]] for at in range(len(data) + 1))
    yield [data[at : at + 1] for at in range(len(data))]


@pytest.mark.slow
def test_tokens_at_every_split():
    for _, text in all_tokens(random.Random(1)):
        data = b"first line\r\nsecond: " + text.encode() + b"\nlast"
        findings = whole(data)
        for pieces in every_split(data):
            found, cleared = run(pieces)
            assert found == {(finding.detector, finding.fingerprint) for finding in findings} != set()
            assert cleared <= findings[0].start


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_bound_secrets_at_every_split(spelling):
    for secret in (KEY, AWKWARD):
        for pieces in every_split(b"line\n" + SPELLINGS[spelling](secret) + b"\n\n"):
            assert run(pieces) in [({("bound_secret", None)}, cleared) for cleared in (0, 5)]


def test_near_misses_at_every_split():
    for text in (KEY[:-1], TOKEN[:-1], TOKEN[:30] + "EXAMPLE" + TOKEN[30:]):
        assert {frozenset(run(pieces)[0]) for pieces in every_split(f"a\n{text}\nb".encode())} == {
            frozenset()
        }


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.slow
def test_random_documents_at_random_splits(seed):
    rng = random.Random(seed)
    fillers = [
        rng.randbytes,
        bytes,
        lambda n: base64.encodebytes(rng.randbytes(n)),
        lambda n: noise(rng, n).encode(),
    ]
    before, after = (rng.choice(fillers)(rng.choice([9, HOLD, 3 * HOLD, 300_000])) + b" " for _ in range(2))
    spell = rng.choice(list(SPELLINGS.values()))
    planted = rng.choice([b"", spell(LONGEST), spell(KEY), rng.choice(all_tokens(rng))[1].encode()])
    data = before + planted + b" ." + after
    expected = {finding.detector for finding in whole(data)}
    assert bool(expected) == bool(planted)
    for _ in range(10):
        found, cleared = run(cut(rng, data))
        assert {detector for detector, _ in found} == expected
        assert len(data) - 2 * HOLD <= cleared if not planted else cleared <= len(before) + 100


def test_an_authors_pattern_may_cross_lines():
    scanner = Scanner([], {"pair": author_pattern("pair", r"name: \w+\s+pin: \d{4}")})
    for pieces in every_split(b"name: a\npin: 1234\n"):
        assert run(pieces, scanner, frozenset({"pair"}))[0] == {("pair", None)}


def test_what_is_held_is_the_same_for_any_secret():
    rng = random.Random(1)
    other = Scanner([("other", b"something else entirely")], {})
    pieces = cut(rng, b"".join(KEY[:n].encode() + rng.choice([b"\n", b" ", b"-"]) for n in range(len(KEY))))
    for count in range(len(pieces)):
        assert run(pieces[:count]) == run(pieces[:count], other)


ENCODERS = {
    b"gzip": lambda data: gzip.compress(data[:9]) + gzip.compress(data[9:]),
    b"deflate": zlib.compress,
    b"Deflate": lambda data: zlib.compress(data, wbits=-15),
    b"br": lambda data: brotli.compress(data, quality=4),
    b"zstd": lambda data: zstd.compress(data[:9]) + zstd.compress(data[9:]),
    b"gzip, identity, br": lambda data: brotli.compress(gzip.compress(data), quality=4),
    b"aws-chunked": lambda data: (
        b"%x;chunk-signature=0\r\n%b\r\n0\r\nx-amz-checksum-crc32:AA==\r\n\r\n" % (len(data), data)
    ),
}


@pytest.mark.parametrize("encoding", ENCODERS)
def test_decoders_agree_at_any_split_and_notice_a_short_end(encoding):
    rng = random.Random(1)
    for data in (b"hello, world", bytes(2**20), rng.randbytes(600_000)):
        encoded = ENCODERS[encoding](data)
        for pieces in every_split(encoded) if len(encoded) < 99 else [cut(rng, encoded) for _ in range(9)]:
            decoder = decoder_for(encoding)
            assert b"".join(out for piece in pieces for out in decoder.feed(piece)) == data
            decoder.finish()
        with pytest.raises(DecodeError):
            decoder = decoder_for(encoding)
            list(decoder.feed(encoded[:-1]))
            decoder.finish()


class Blocker:
    def __init__(self, wire):
        self.stream, self.wire = StreamScanner(SCANNER, SECRETS), wire

    def feed(self, data):
        cleared, findings = self.stream.feed(data)
        if findings or (self.wire and self.stream.peek()):
            raise Denial(Code.RESPONSE_SECRET_BLOCKED, "found")
        return cleared


TEXT = b"one\ntwo\n" + KEY.encode() + b"\nthree\n"
NAMED = gzip.compress(b"")[:3] + b"\x08" + bytes(6) + KEY.encode() + b"\0" + gzip.compress(b"")[10:]


@pytest.mark.parametrize(
    ("encoding", "body"),
    [
        (b"gzip", gzip.compress(TEXT)),
        (b"gzip", gzip.compress(TEXT, 0)),
        (b"gzip", gzip.compress(b"one\ntwo\n") + NAMED),
        (b"br", brotli.compress(TEXT)),
        (b"br", brotli.compress(TEXT, quality=0)),
    ],
    ids=range(5),
)
def test_cleared_compressed_bytes_reveal_none_of_a_secret(encoding, body):
    for pieces in every_split(body):
        inspection = Inspection({b"content-encoding": encoding}, outbound=False)
        inspection.posts += [Post("", Blocker(wire), wire) for wire in (False, True)]
        cleared = 0
        with pytest.raises(Denial):
            for piece in pieces:
                list(inspection.feed(piece))
                cleared = inspection.cleared
        assert b"one\ntwo\n".startswith(b"".join(decoder_for(encoding).feed(body[:cleared])))
        assert KEY[:2].encode() not in body[:cleared]


@pytest.mark.parametrize("filler", [b".", b"a line\n"])
@pytest.mark.parametrize("secret", [KEY.encode(), TOKEN.encode()], ids=["bound", "token"])
def test_large_pieces_hide_nothing(filler, secret):
    size, scanner = 300_000, Scanner([("key", KEY.encode())], {})
    for at in (5, size // 2, size - HOLD, *range(size - len(secret) - 2, size + 2), 2 * size - 9):
        data = (filler * size * 3)[: at - 1] + b" " + secret + b" " + (filler * size * 3)[: size * 3 - at]
        stream, cleared, findings = StreamScanner(scanner, GROUPS["secrets"]), 0, []
        for offset in range(0, len(data), size):
            more, findings = stream.feed(data[offset : offset + size])
            if findings:
                break
            cleared += more
        assert cleared <= at and {finding.start for finding in findings} == {at}
