"""What the scanner finds, and what it leaves alone."""

import base64
import hashlib
import html
import json
import random
from urllib.parse import quote, quote_plus

import pytest

from broker.scan.detectors import GROUPS
from broker.scan.findings import ScanError
from broker.scan.scanner import Scanner
from broker.scan.spellings import MAX_SECRET
from tests.support.tokens import ALNUM, AWKWARD, KEY, TOKEN, all_tokens, noise, private_key

SECRETS = GROUPS["secrets"]
LONGEST = noise(random.Random(1), MAX_SECRET, ALNUM + "+/")
SCANNER = Scanner([("key", KEY.encode()), ("awkward", AWKWARD.encode()), ("longest", LONGEST.encode())], {})

SPELLINGS = {
    "raw": str.encode,
    "lower case": lambda s: s.lower().encode(),
    "hex": lambda s: s.encode().hex().encode(),
    "HEX": lambda s: s.encode().hex().upper().encode(),
    "percent": lambda s: quote(s).encode(),
    "form": lambda s: quote_plus(s).encode(),
    "percent twice": lambda s: quote(quote(s, safe="")).encode(),
    "all percent": lambda s: b"".join(b"%%%02X" % byte for byte in s.encode()),
    "JSON": lambda s: json.dumps(s).encode(),
    "JSON in JSON": lambda s: json.dumps(json.dumps(s)).encode(),
    "PHP's JSON": lambda s: json.dumps(s).replace("/", "\\/").encode(),
    "Go's JSON": lambda s: (
        json.dumps(s, ensure_ascii=False).replace("&", "\\u0026").replace("<", "\\u003c").encode()
    ),
    "all JSON escapes": lambda s: "".join(f"\\u{ord(char):04x}" for char in s).encode(),
    "HTML": lambda s: html.escape(s).encode(),
    "UTF-16LE": lambda s: s.encode("utf-16-le"),
    "UTF-16BE": lambda s: s.encode("utf-16-be"),
    **{
        f"{name} {shift}": lambda s, encode=encode, shift=shift: encode(
            b"?" * (50 + shift) + s.encode() + b"!"
        )
        for shift in range(3)
        for name, encode in {
            "base64": base64.b64encode,
            "base64url": base64.urlsafe_b64encode,
            "base64 in a URL": lambda data: quote(base64.b64encode(data), safe="").encode(),
            "wrapped": base64.encodebytes,
            "wrapped with CRLF": lambda data: base64.encodebytes(data).replace(b"\n", b"\r\n"),
            "wrapped in JSON": lambda data: json.dumps(base64.encodebytes(data).decode()).encode(),
            "wrapped in YAML": lambda data: base64.encodebytes(data).replace(b"\n", b"\n    "),
        }.items()
    },
}


def found(data):
    return {finding.detector for finding in SCANNER.find(data, SECRETS)}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_bound_secrets_in_every_spelling(spelling):
    for name, secret in (("key", KEY), ("awkward", AWKWARD), ("longest", LONGEST)):
        spelled = SPELLINGS[spelling]
        assert {finding.credential for finding in SCANNER.find(spelled(secret), frozenset())} == {name}
        assert found(spelled(secret[:-2] + "~~")) == found(spelled("~~" + secret[2:])) == set()


@pytest.mark.parametrize("around", ["{}", 'k="{}",', "line\\n{}\\n", "a%3D{}%26", "\0{}\0", "x {} x"])
def test_every_vendors_tokens(around):
    rng = random.Random(around)
    tokens = [pair for _ in range(30) for pair in all_tokens(rng)]
    assert {detector for detector, _ in tokens} == SECRETS - {"opaque_archive"}
    assert [
        (detector, text) for detector, text in tokens if detector not in found(around.format(text).encode())
    ] == []


ORDINARY = [
    "ghp_" + "x" * 36,
    "ghp_" + "0" * 36,
    "sk-ant-api03-your-api-key-goes-here-and-it-is-rather-long",
    "glpat-put-the-real-token-here",
    "pk_live_" + noise(random.Random(2), 24),
    "hf_downloadTheModelFromTheHubAndCacheItLocally",
    "scipy/_highs_options.cpython-311-x86_64-linux-gnu.so",
    "task-proj-" + noise(random.Random(2), 30),
    "aws_secret_access_key = wJalrXUtnFEMI/K7MDENG/bPxRfiCY" + "EXAMPLE" + "KEY",
    "postgres://user:password@localhost/db",
    "postgres://app:${DB_PASSWORD}@db/main",
    "postgres://app:scrydon_secret_db@db/main",
    "-----BEGIN " + "PRIVATE KEY-----\n...\n-----END PRIVATE KEY-----",
    "-----BEGIN CERTIFICATE-----\n" + noise(random.Random(2), 64),
    f"?X-Amz-Credential=AKIA{noise(random.Random(2), 16).upper()}%2F20260101&X-Amz-Signature={'3f' * 32}",
    ".".join(
        base64.urlsafe_b64encode(part).decode().rstrip("=")
        for part in (b'{"alg":"HS256"}', b'{"a":1}', bytes(32))
    ),
]


@pytest.mark.parametrize("text", ORDINARY, ids=range(len(ORDINARY)))
def test_examples_and_public_values_are_not_findings(text):
    assert found(text.encode()) == set()


@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes, bytes])
@pytest.mark.slow
def test_noise_is_not_a_finding(encode):
    assert found(encode(random.Random(3).randbytes(40_000_000))) == set()


def test_a_token_among_hashes_is_found():
    lines = [base64.b64encode(hashlib.sha512(b"%d" % n).digest()) for n in range(2000)]
    lines += [hashlib.sha256(line).hexdigest().encode() for line in lines]
    assert found(b"\n".join(lines)) == set()
    for at in (1000, 3000):
        assert found(b"\n".join([*lines[:at], TOKEN.encode(), *lines[at:]])) == {"github_token"}
    assert found(b"x" * 99 + TOKEN.encode() + b"x" * 99) == {"github_token"}


@pytest.mark.parametrize("word", [b"npm_config", b"pypi-mirror", b"pul-ling", b"dapi"])
def test_a_common_word_is_no_flood(word):
    assert not Scanner((), {}).find(b"%b," % word * 60_000, GROUPS["secrets"])


def test_a_flood_of_candidates_fails_closed():
    with pytest.raises(ScanError):
        found(b"AKIA" * 50_000)


@pytest.mark.parametrize("margin", ["{:6}\t", "{:6}→", "{}: ", "-", "+", "# ", "> ", "\t"])
def test_a_private_key_in_a_listing_or_diff(margin):
    lines = private_key(random.Random(1)).splitlines()
    text = "\n".join(margin.format(number) + line for number, line in enumerate(lines, 1))
    for _ in range(4):
        (finding,) = SCANNER.find(text.encode(), SECRETS)
        assert (finding.whole, lines[-2].encode() in text.encode()[: finding.end]) == (True, True)
        text = json.dumps(text)


def test_weak_prefixes_after_a_random_line_or_a_length_byte():
    rng = random.Random(1)
    assert found(f"{noise(rng, 64)}\nAIza{noise(rng, 35)}\n".encode()) == {"google_api_key"}
    assert found(f"\n{chr(69)}SG.{noise(rng, 22)}.{noise(rng, 43)}".encode()) == {"sendgrid_key"}
