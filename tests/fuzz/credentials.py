"""Targets for the code that finds, judges and replaces credentials."""

import base64
import re
from functools import cache
from pathlib import Path
from urllib.parse import parse_qsl

from broker.credentials import aws
from broker.credentials.foreign import Foreign
from broker.credentials.placeholders import BodySearch, Finder, splice
from broker.credentials.values import Value
from broker.policy.model import Policy
from broker.sandbox.git_tokens import GitTokens, included_files
from broker.scan.findings import Edit
from tests.fuzz.documents import policy_from
from tests.fuzz.inputs import pieces
from tests.support.tokens import KEY, TOKEN

_ALIAS = b"look_alike_2222222222"
_PLACEHOLDER = b"scrydon_secret_key"
_FINDER = Finder({_ALIAS.decode(): "key"})
_TOKEN = TOKEN.encode()


@cache
def _policy() -> Policy:
    key = b"{from: {env: KEY}, hosts: [a.test], exclusive: true, auth: [bearer, basic, 'query:k']}"
    return policy_from(b"version: 1\nallow: [a.test]\ncredentials: {key: %b}" % key)


def _head(data: bytes) -> tuple[bytes, list[tuple[bytes, bytes]]]:
    """A target, then a field to a line. Like the server, it passes only names and targets in ASCII."""
    target, *lines = data.split(b"\n")
    fields = [line.partition(b": ")[::2] for line in lines]
    named = [field for field in fields if re.fullmatch(rb"[\w!#$%&'*+.^`|~-]+", field[0])]
    return b"/" + re.sub(rb"[^!-~]", b"", target), named


def placeholders(data: bytes) -> None:
    """A body filled in pieces equals one filled whole, and a head uses just the names that it declares."""

    def lookup(name: str, placements: tuple[str, ...]) -> bytes:
        return f"<{name} in {placements}>".encode()

    search, parts = BodySearch(_FINDER), pieces(data)
    spots = [spot for part in parts for spot in search.feed(part)] + search.finish()
    edits = [Edit(spot.start, spot.end, lookup(spot.name, spot.placements)) for spot in spots]
    assert b"".join(splice(parts, edits)) == _FINDER.fill(data, ("body",), lookup)
    target, fields = _head(data)
    if not _FINDER.names_in(target, fields):
        assert _FINDER.fill_target(target, lookup) == target
        assert _FINDER.fill_headers(fields, lookup) == fields
        assert not any(_FINDER.expression.search(text) for text in (target, *sum(fields, ())))


def placeholder_seeds() -> list[bytes]:
    return [
        b"a/%b?k=%b&%b=%%2%b" % (_PLACEHOLDER, _ALIAS, _PLACEHOLDER, _ALIAS),
        b"\nAuthorization: Bearer %b\nX-Key: \\u00%b" % (_PLACEHOLDER, _PLACEHOLDER + b"x" * 120),
        b"\nAuthorization: Basic " + base64.b64encode(b"me:" + _PLACEHOLDER),
        b"\nAuthorization: AWS4-HMAC-SHA256 Credential=%b/1" % _ALIAS,
    ]


_KEYS = Value(KEY.encode(), (KEY.encode(),), float("inf"), "MADEUP", "")


def signing(data: bytes) -> None:
    """A request is refused with a ValueError, or leaves with one signature, the broker's."""
    target, fields = _head(data)
    try:
        intent = aws.intent_of(target, {name.lower(): value for name, value in fields})
        signed, signature = aws.sign(_KEYS, intent, b"GET", b"a.test", fields, lambda: "0" * 64)
    except ValueError:
        return
    path, _, query = intent.target.partition(b"?")
    assert path == target.partition(b"?")[0]
    assert "x-amz-credential" not in {name.lower() for name, _ in parse_qsl(query.decode(), True)}
    (authorization,) = (value for name, value in signed if name.lower() == b"authorization")
    assert authorization.startswith(aws.ALGORITHM + b" Credential=MADEUP/")
    assert authorization.endswith(signature) and KEY not in repr(signed)


def signing_seeds() -> list[bytes]:
    header = b"a/../b?c=%20\nAuthorization: AWS4-HMAC-SHA256 Credential=k/20260101/eu-west-1/"
    return [
        header + b"s3/aws4_request, SignedHeaders=host;a\nA: 1\nx-amz-content-sha256: UNSIGNED-PAYLOAD",
        header + b"sts/aws4_request, SignedHeaders=date\nDate: today\nX-Amz-Meta: a",
        b"?X-Amz-Algorithm=AWS4-HMAC-SHA256&X-Amz-Credential=k%2F20260101%2Fr%2Fs3%2Faws4_request&a=b",
    ]


def foreign(data: bytes) -> None:
    """Nothing that stands before or after the sandbox's own token hides it."""
    judge = Foreign(list(_policy().credentials.values()), _FINDER)
    target, fields = _head(data)
    assert judge.in_fields(fields) in (None, *(name for name, _ in fields))
    assert judge.in_fields([(b"Authorization", b"Bearer " + _TOKEN + b" " + target)])
    assert judge.in_fields([*fields, (b"X-Api-Key", target + b" " + _TOKEN)])
    assert judge.in_query(target + b"&access_token=" + _TOKEN + b"&" + target)
    form = b"&" + data + b"&access_token=" + _TOKEN
    assert judge.in_form(form, len(form), multipart=False)
    parts = data + b'\r\n--b\r\nContent-Disposition: form-data; name="token"\r\n\r\n' + _TOKEN
    assert judge.in_form(parts, len(parts), multipart=True)


def foreign_seeds() -> list[bytes]:
    return [
        b"k=%b;x-amz-credential=a%%2Fb\nCookie: a\nSec-WebSocket-Protocol: key" % _PLACEHOLDER,
        b"\nAuthorization: Basic " + base64.b64encode(b"me@mail.test:" + _PLACEHOLDER),
        b"\nAuthorization: AWS4-HMAC-SHA256 Credential=%b/1" % _ALIAS,
        b'--b\r\nContent-Disposition: form-data; name="note"\r\nContent-Type: text/plain\r\n\r\nhello',
    ]


_BASIC = base64.b64encode(b"x-access-token:" + _TOKEN)
_SETTINGS = (
    b'[http "https://a.test/"]\n\textraheader = AUTHORIZATION: basic %b\n' % _BASIC,
    b'[http]\n\textraHeader = "Authorization: Bearer %b" # note\n' % _TOKEN,
    b'[remote "origin"]\n\turl = https://me:%b@b.test/a.git\n' % _TOKEN,
    b'[url "https://%b@a.test/"]\n\tinsteadOf = git@a.test:\n' % _TOKEN,
)


def git(data: bytes) -> None:
    """A checkout's token goes whatever is around it, and settings with no URL or header stay as they are."""
    tokens = GitTokens(_policy(), {"key": KEY.encode()})
    included_files(Path("/fuzz/config"), data)
    if b"@" not in data and b"extraheader" not in data.lower():
        assert (tokens.rewrite(data), tokens.rewrite(data, only_tokens=True)) == (data, b"")
    around = data.replace(_TOKEN, b"").replace(_BASIC, b"")
    for only_tokens in (False, True):
        text = tokens.rewrite(around + b"\n" + b"".join(_SETTINGS) + around, only_tokens=only_tokens)
        assert _TOKEN not in text and _BASIC not in text and _TOKEN in tokens.found


def git_seeds() -> list[bytes]:
    other = [setting.replace(_TOKEN, b"t" * 24).replace(_BASIC, b"YTpi") for setting in _SETTINGS]
    return [*other, b'[includeIf "gitdir:/a"]\n\tpath = "../b"\n[core]\r\nbare = false']
