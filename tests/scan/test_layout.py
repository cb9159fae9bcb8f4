"""Bound secrets that are laid out in lines or columns, and the ordinary lines that must not wait."""

import base64
import json
import textwrap

import pytest

from broker.scan.bound import BoundSecrets
from broker.scan.scanner import Scanner
from tests.scan.test_stream import every_split, run
from tests.support.tokens import AWKWARD, TOKEN

SECRET = TOKEN.encode()
SCANNER = Scanner([("token", SECRET), ("awkward", AWKWARD.encode())], {})
FOUND = {("bound_secret", None)}


def dump(data, line):
    return "".join(line(at, data[at : at + 16]) + "\n" for at in range(0, len(data), 16))


def canonical(at, row):
    return f"{at:08x}  {row[:8].hex(' ')}  {row[8:].hex(' ')}"


def with_text(at, row):
    return f"{canonical(at, row):58}  |{''.join(chr(byte) if 32 <= byte < 127 else '.' for byte in row)}|"


SEPARATED = {
    "spaces": lambda data: data.hex(" "),
    "colons": lambda data: data.hex(":"),
    "dashes": lambda data: data.hex("-").upper(),
    "a table": lambda data: f"| key  |{data.hex(':')}|\n",
    "hexdump": lambda data: dump(data, canonical),
    "hexdump with text": lambda data: dump(data, with_text),
    "hexdump in JSON": lambda data: json.dumps(dump(data, with_text)),
    "od": lambda data: dump(data, lambda at, row: f"{at:07o} {row.hex(' ')}"),
    "openssl": lambda data: dump(data, lambda _, row: f"    {row.hex(':')}:\r"),
}


@pytest.mark.parametrize("name", SEPARATED)
def test_hex_with_separators(name):
    spell = SEPARATED[name]
    for secret in (SECRET, AWKWARD.encode()):
        for column in range(16):
            assert run([spell(bytes(column) + secret + b"\xff").encode()], SCANNER)[0] == FOUND
        assert run([spell(secret[:-1]).encode()], SCANNER)[0] == set()
    for pieces in every_split(spell(bytes(15) + SECRET).encode()):
        assert run(pieces, SCANNER) == (FOUND, 0)


@pytest.mark.parametrize("quickly", [False, True])
def test_base64_that_begins_late_in_a_wrapped_line(quickly):
    scanner = Scanner(BoundSecrets([("token", SECRET)], quickly=quickly), {})
    for columns in range(4, 32):
        text = "." * (75 - columns) + " " + base64.b64encode(SECRET).decode()
        lines = f"{text[:76]}\n{text[76:]}\n".encode()
        assert run(lines.splitlines(keepends=True), scanner, frozenset()) == (FOUND, 0), columns


def test_ordinary_lines_do_not_wait():
    lines = """\
        2026-01-02 15:26:53 the build of the project has Finished
        GET /a/long/enough/path/to/a/file HTTP/1.1 200 in 15ms
        the layer was pulled at 2026-01-02T15:26:53Z
        the download has come to a total of 12 MiB
        the job ended on 2026-01-02 15:26:53
        short camelCase
        {"fingerprint": "67:68:70:5f:41:42:43:44:45", "name": "camelCase"}
    """
    event = "data: an event whose text happens to end in camelCase\n\n"
    for line in [*textwrap.dedent(lines).splitlines(keepends=True), event]:
        assert run([line.encode()], SCANNER) == (set(), len(line))
