"""Targets for the search through encodings, the stream scanner and the redactor."""

import base64
import hashlib
import json
import zlib
from functools import cache

from broker.scan.detectors import GROUPS
from broker.scan.findings import ScanError, UnpacksTooFar
from broker.scan.patterns import author_pattern
from broker.scan.redaction import Redactor
from broker.scan.regions import KEEP
from broker.scan.scanner import Scanner
from broker.scan.search import BLOCK, Search
from broker.scan.stream import HOLD, StreamScanner
from tests.fuzz.inputs import chance, pick, pieces
from tests.support.encodings import ENCODINGS, PADDING
from tests.support.tokens import KEY, TOKEN

_SECRETS = GROUPS["secrets"]
_KEY = KEY.encode()
_NUMBER = "9876501234"


@cache
def _scanner(secret: bytes = _KEY) -> Scanner:
    return Scanner([("key", secret)], {"number": author_pattern("number", _NUMBER)})


@cache
def _hidden_key(encoding: str) -> bytes:
    return ENCODINGS[encoding](_KEY)


def searched(parts: list[bytes]) -> set[tuple[str, tuple[str, ...]]] | None:
    """None if the search gave up, which denies the request."""
    found = set()

    def report(findings, trail):
        found.update((finding.detector, trail) for finding in findings)

    search = Search(_scanner(), _SECRETS, report, 2**20)
    try:
        for part in parts:
            list(search.feed(part))
        list(search.finish())
    except (ScanError, UnpacksTooFar):
        return None
    return found


def _pack(*objects: tuple[int, bytes, bytes]) -> bytes:
    """Each object is its kind, what names its base, and its content."""
    body = b"PACK\0\0\0\2" + len(objects).to_bytes(4)
    for kind, base, content in objects:
        size = len(content)
        header = [0x80 | kind << 4 | size & 15, 0x80 | size >> 4 & 127, size >> 11]
        body += bytes(header) + base + zlib.compress(content)
    return body + hashlib.sha1(body).digest()


def search(data: bytes) -> None:
    """The reads do not matter, and nothing that precedes an encoded secret hides it."""
    rng = chance(data)
    if not rng.randrange(8):  # across the edge of a block
        data = b" " * (BLOCK - rng.choice([0, KEEP]) - rng.randint(0, len(data))) + data
    elif not rng.randrange(8):  # as a delta, whose checksum changing bytes would spoil
        data = _pack((3, b"", PADDING), (7, hashlib.sha1(b"blob 500\0" + PADDING).digest(), data))
    body = data + b"\n\n" + _hidden_key(rng.choice(list(ENCODINGS)))
    found = searched([body])
    assert found == searched(pieces(body))
    assert found is None or {"bound_secret", "opaque_archive"} & {detector for detector, _ in found}


def search_seeds() -> list[bytes]:
    delta = b"\xf4\x03\x10\x91\x02\x0b\x05hello"
    packs = [
        _pack((3, b"", b"some text"), (kind, base, delta)) for kind, base in ((6, b"\x14"), (7, bytes(20)))
    ]
    texts = [encode(b"nothing to see/here, at some length") for encode in ENCODINGS.values()]
    return [delta, *packs, *(text[:2048] for text in texts)]


_SPELLINGS = (
    _KEY,
    _KEY.hex().encode(),
    base64.encodebytes(b"?" * 40 + _KEY),
    KEY.encode("utf-16-le"),
    _KEY.hex(":").encode(),
    # Without the space, digits before its first byte could make that a dump's offset.
    b" %b\n%b" % (_KEY[:16].hex(" ").encode(), _KEY[16:].hex(" ").encode()),
)


def _streamed(scanner: Scanner, parts: list[bytes]) -> tuple[set[tuple[str, str | None]], list[int]]:
    """What was found, and how much each read cleared until then."""
    stream, findings, cleared = StreamScanner(scanner, _SECRETS), [], []
    for part in parts:
        more, new = stream.feed(part)
        findings += new
        cleared += [] if findings else [more]
    return {(finding.detector, finding.fingerprint) for finding in findings + stream.finish()}, cleared


def stream(data: bytes) -> None:
    """The reads do not matter, no byte of a secret is cleared, and another secret would hold the same."""
    spelled, data = pick(_SPELLINGS, data)
    at = chance(data).randint(0, len(data))
    parts = pieces(data[:at] + spelled + data[at:])
    found, cleared = _streamed(_scanner(), parts)
    assert ("bound_secret", None) in found and sum(cleared) <= at
    assert found == _streamed(_scanner(), [b"".join(parts)])[0]
    assert _streamed(_scanner(b"something else"), parts)[1][: len(cleared)] == cleared


def stream_seeds() -> list[bytes]:
    text = b"one\r\ntwo %b\r%b\npostgres://me:Xk3vQ9zLm27@db/\n" % (
        TOKEN.encode(),
        base64.encodebytes(PADDING[:99]),
    )
    return [bytes([number]) + text for number in range(len(_SPELLINGS))]


def redacted(parts: list[bytes], syntax: str) -> bytes:
    scanning = StreamScanner(_scanner(), _SECRETS | {"number"}, by_line=False)
    redacting = Redactor(scanning, syntax, lambda finding: not finding.credential)
    output = b"".join(map(redacting.feed, parts)) + redacting.finish()
    edited = b"".join(parts)
    for edit in reversed(redacting.edits):
        edited = edited[: edit.start] + edit.text + edited[edit.end :]
    assert output == edited
    return output


def _is_json(text: bytes | str) -> bool:
    try:
        json.loads(text if isinstance(text, str) else text.decode())
    except (ValueError, RecursionError):
        return False
    return True


def redactor(data: bytes) -> None:
    """The reads do not matter, the edits give the output, and JSON stays JSON, in a string too."""
    syntax, data = pick(("json", "form", "text"), data)
    padding = b" " * chance(data).choice([0, 0, 0, 3 * HOLD // 2])
    output = redacted([data + padding], syntax)
    if syntax == "json":
        assert output == redacted([*pieces(data), *pieces(padding)], syntax)
        assert _is_json(output) or not _is_json(data)
        if _is_json(data) and data[:1] in b"[{" and len(data) < 200:
            inner = data.decode()
            for _ in range(2):
                inner = json.dumps(inner)
            assert _is_json(json.loads(json.loads(redacted([inner.encode()], syntax))))


def redactor_seeds() -> list[bytes]:
    values = {"a": f'\\"{TOKEN}\né{_NUMBER}', _NUMBER: [int(_NUMBER), None, {"b": int(_NUMBER)}]}
    return [
        b'\0[%b, "a\\\\", -%b]' % ((_NUMBER.encode(),) * 2),
        b"\0" + json.dumps(values).encode(),
        f"\1a=%41{_NUMBER}&b={TOKEN}+c".encode(),
        b"\2" + TOKEN.encode(),
    ]
