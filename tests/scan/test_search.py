"""Outbound DLP sees through encodings and archives, in every place, within bounds."""

import base64
import gzip
import json
import lzma
import random
import subprocess
import zipfile

import pytest

from broker.scan.members import zstd
from broker.scan.regions import KEEP
from broker.scan.search import BLOCK
from tests.support import encodings
from tests.support.encodings import ENCODINGS, IN_BODY, IN_HEAD, INLINE, zipped
from tests.support.offline import Offline
from tests.support.tokens import ALNUM, TOKEN, all_tokens, noise

SHORT_SECRET = "tr0ub4dor"
token = TOKEN.encode()


@pytest.fixture
def chain_with(tmp_path):
    (tmp_path / "key").write_text(SHORT_SECRET)
    credentials = {"key": {"from": {"file": "key"}, "hosts": ["api.test"]}}
    return lambda **sections: Offline(tmp_path, credentials=credentials, **sections)


@pytest.fixture
def chain(chain_with):
    return chain_with()


@pytest.mark.parametrize("name", ENCODINGS)
def test_every_token_in_every_encoding(chain, name):
    for detector, text in [*all_tokens(random.Random(name)), ("bound_secret", SHORT_SECRET)]:
        assert detector in chain.finds(body=ENCODINGS[name](text.encode())), text
    assert chain.send(body=ENCODINGS[name](b"nothing to see here, at some length"))["decision"] == "allow"


@pytest.mark.parametrize("place", IN_BODY | IN_HEAD)
def test_every_place_and_nothing_in_the_record(chain, place):
    for name in ("plain", "base64url", "base32, lower case", "hex"):
        hidden = ENCODINGS[name](token)
        record = chain.send(**(IN_BODY | IN_HEAD)[place](hidden))
        assert (record["code"], record["findings"][0]["detector"]) == (
            "TOOL_VENDOR_DLP_BLOCKED",
            "github_token",
        )
        assert hidden[8:30].decode().lower() not in json.dumps(record).lower()


def test_nested_three_deep(chain_with):
    chain, rng = chain_with(dlp={"patterns": {"code": r"Müller ORION-\d{6}"}}), random.Random(1)
    for _ in range(600):
        names = encodings.nested(rng)
        assert "github_token" in chain.finds(body=encodings.encode(names, token)), names
    for names in (["form"], ["base64", "hex"], ["zip", "base64", "form"]):
        assert chain.finds(body=encodings.encode(names, "Müller ORION-123456".encode())) == {"code"}
    assert chain.finds(body=json.dumps("Müller ORION-123456").encode()) == {"code"}


def test_the_record_says_what_a_finding_was_inside(chain):
    record = chain.send(body=encodings.encode(["hex", "zip", "base64"], token))
    assert record["planeReason"] == "found github_token in the request body (base64 > zip > hex)"


@pytest.mark.parametrize("name", ENCODINGS)
@pytest.mark.slow
def test_across_the_boundaries_of_blocks(chain, name):
    hidden = ENCODINGS[name](token)
    for edge in (BLOCK, BLOCK - KEEP):
        for before in {*range(edge - min(len(hidden), 300), edge + 2, 7), *range(edge - 33, edge + 1)}:
            body = b". " * (before // 2) + b" " * (before % 2) + hidden + b" ." * 5000
            assert chain.finds(body=body) == {"github_token"}, before


@pytest.mark.parametrize("name", [*INLINE, *encodings.WRAPPED, *encodings.TEXTUAL])
@pytest.mark.slow
def test_anywhere_in_a_long_encoded_stretch(chain, name):
    rng = random.Random(name)
    letters = (ALNUM.replace("c", "") + " /+").encode()
    for _ in range(12):
        text = rng.randbytes(300_000).translate(letters * 4)
        at = rng.choice([rng.randrange(len(text)), len(text), 0])
        assert "github_token" in chain.finds(
            body=ENCODINGS[name](text[:at] + b" " + token + b" " + text[at:])
        )
    if name not in encodings.TEXTUAL:  # a single wrong byte on the way would spoil this
        archive = gzip.compress(rng.randbytes(700_000) + encodings.PADDING * 50 + token + encodings.PADDING)
        assert token not in archive
        assert chain.finds(body=ENCODINGS[name](archive)) == {"github_token"}


@pytest.mark.parametrize("filler", [b"x", b"3", b"V", b"A", b"ab", b"%41", b"\\/", b"a\0"])
@pytest.mark.slow
def test_filler_passes_and_hides_nothing(chain, filler):
    for body in (filler * 1_000_000, b"start" + filler * 1_000_000):
        assert chain.send(body=body)["decision"] == "allow"
        assert chain.finds(body=body + base64.b64encode(b" " + token)) == {"github_token"}


def test_unpacking_is_bounded(chain_with):
    chain = chain_with(limits={"scan_bytes": "4MiB"})
    bomb = zstd.compress(bytes(100_000_000))
    for request in (
        {"body": zipped(bytes(5_000_000))},
        {"body": gzip.compress(bytes(3_000_000)) * 2},
        {"body": base64.b64encode(gzip.compress(bomb))},
        {"headers": {"X-Note": base64.b64encode(bomb)}},
    ):
        assert chain.send(**request)["code"] == "TOOL_VENDOR_REQUEST_TOO_LARGE"
    assert chain.send(body=zipped(bytes(3_000_000)))["decision"] == "allow"


def test_a_head_that_is_slow_to_search_is_denied_and_not_recorded(chain_with):
    chain = chain_with(dlp={"patterns": {"slow": r"(a|aa)+\1b"}})
    segment = base64.urlsafe_b64encode(b" " + b"a" * 60 + b" aab").decode()
    for host, code in (("api.test", "DLP_POLICY_UNAVAILABLE"), ("unlisted.invalid", "EGRESS_DENIED")):
        record = chain.send(host, f"/{segment}." * 60)
        assert (record["code"], record["path"]) == (f"TOOL_VENDOR_{code}", "[unscannable]")


def test_no_part_of_a_finding_is_recorded(chain):
    tail = noise(random.Random(1), 50)
    for request in ({"host": f"{TOKEN[:20]}.{TOKEN[20:]}.test"}, {"path": f"/ABSK{TOKEN[4:] * 2}%2B{tail}"}):
        text = json.dumps(record := chain.send(**request)).lower()
        assert (record["decision"], TOKEN[20:].lower() in text, tail.lower() in text) == (
            "deny",
            False,
            False,
        )


@pytest.mark.parametrize(
    "body", [b"x\x9c\xda" * 50_000, b"x\x01\0\0" * 50_000, b"AKIAQWERTYUIOPASDFGH\n" * 30_000], ids=range(3)
)
def test_data_full_of_near_misses_passes(chain, body):
    assert chain.send(body=body)["decision"] == "allow"


@pytest.mark.parametrize("separator", [b"\r", b"\n\t", b"&#13;\n", b"\\n\\t", b"\\\\n", b"\\" * 8 + b"n"])
def test_other_ways_of_wrapping(chain, separator):
    body = base64.encodebytes(b"." * 40 + token).replace(b"\n", separator)
    assert chain.finds(body=body) == {"github_token"}


def test_gzip_with_a_spoilt_end(chain):
    whole = gzip.compress(encodings.PADDING + token)
    for body in (whole[:-8] + bytes(8), base64.b64encode(whole[:-8]), encodings.multipart(whole[:-8])):
        assert chain.finds(body=body) == {"github_token"}


def test_an_archive_that_cannot_be_read_is_a_finding(chain, chain_with):
    encrypted = bytearray(zipped(b"data"))
    encrypted[6] |= 1
    for body in (bytes(encrypted), zipped(b"data", zipfile.ZIP_LZMA), encodings.encode(["zip"] * 5, b"data")):
        assert chain.finds(body=body) == {"opaque_archive"}
    assert chain.finds(body=encodings.encode(["zip"] * 4, token)) == {"github_token"}
    skipping = chain_with(allow=[{"host": "api.test", "dlp": {"skip": ["opaque_archive"]}}])
    assert skipping.send(body=bytes(encrypted))["decision"] == "allow"


def test_zstd_with_a_window_too_large_to_read(chain):
    def packed(window_log):
        stream = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: window_log})
        return stream.compress(noise(random.Random(1), 9999).encode() + b" " + token) + stream.flush()

    assert chain.finds(body=packed(27)) == {"github_token"}
    one_segment = b"\x28\xb5\x2f\xfd\xa4" + (2**28).to_bytes(4, "little")
    for body in (packed(28), packed(31), one_segment + bytes(20)):
        assert chain.finds(body=body) == {"opaque_archive"}


def test_lzma(chain):
    assert chain.finds(body=lzma.compress(encodings.PADDING + token, lzma.FORMAT_ALONE)) == {"github_token"}


def test_broken_archives_hide_nothing_that_follows(chain):
    rng = random.Random(1)
    for name in encodings.ARCHIVES:
        whole = ENCODINGS[name](noise(rng, 999).encode())
        assert chain.send(body=whole[:40] + rng.randbytes(99))["decision"] == "allow", name
        for at in (4, 12, 40):
            body = whole[:at] + bytes(99) + ENCODINGS["gzip"](token)
            assert chain.finds(body=body) == {"github_token"}, (name, at)


@pytest.mark.parametrize(
    ("names", "options"),
    [("sha1", []), ("sha256", []), ("sha1", ["--delta-base-offset"]), ("sha1", ["--thin"])],
    ids=str,
)
def test_git_deltas(chain, tmp_path, program, names, options):
    def git(*arguments, **more):
        command = [program("git"), "-c", "user.name=n", "-c", "user.email=n@test", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, **more)

    rng = random.Random(1)
    lines = "".join(f"setting {noise(rng, 9)} = {n}\n" for n in range(400))
    git("init", "-q", f"--object-format={names}")
    for inserted in range(80, 130, 10):  # so that the 127-byte runs of a delta cut the token
        # The longer file becomes the base, and the other copies the token's prefix from it, or has it all.
        old = f"{lines}the token is ghp_{'x' * 36}\n{lines}{lines[:999]}"
        prefix = "the token is" if "--thin" not in options and inserted == 80 else noise(rng, inserted, "ab ")
        for text in (old, f"{lines}{prefix} {TOKEN}\n{lines}"):
            (tmp_path / "file").write_text(text)
            git("add", "file")
            git("commit", "-qm", "change")
        revisions = b"HEAD\n^HEAD~\n" if "--thin" in options else b"HEAD\n"
        pack = git("pack-objects", "-q", "--revs", "--stdout", *options, input=revisions)
        assert "(git pack)" in chain.send(body=b"0000" + pack)["planeReason"]
        git("update-ref", "-d", "HEAD")


@pytest.mark.parametrize("name", ["hex", "base64url", "base32, lower case"])
def test_a_token_anywhere_in_a_series_of_hashes(chain, name):
    rng = random.Random(name)
    hashes = [rng.randbytes(20).hex().encode() for _ in range(BLOCK // 40)]
    edge = (BLOCK - KEEP) // 41
    for at in (0, 1, edge - 1, edge, edge + 1, len(hashes)):
        body = b",".join([*hashes[:at], ENCODINGS[name](token), *hashes[at:]])
        assert "github_token" in chain.finds(body=body), at
