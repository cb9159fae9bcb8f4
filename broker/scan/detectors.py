"""The built-in detectors. Each has triggers for Hyperscan, and an expression that confirms a hit."""

import re
from collections.abc import Callable, Iterator
from functools import cached_property, partial

from msgspec import Struct

from broker.scan.findings import OPAQUE, Finding, fingerprint
from broker.scan.personal import OPT_IN_GROUPS
from broker.scan.tokens import SHAPES, Shape

LONGEST_TOKEN = 8192
_RARE_PREFIX = 4
_COMMON_PREFIXES = ("npm_", "pypi-", "pul-", "dapi")  # though they are that long
_PEEK = 12  # characters of a token's body in its trigger; open-ended, it would fire on every byte

_EXAMPLE = re.compile(rb"(?i:example|placeholder|redacted|your[_-])|([A-Za-z0-9])\1{7}|xxxxxx|XXXXXX")
_WORDS = re.compile(
    rb"(?:[._/-]*+(?:[A-Z]?[a-z]{2,}+|[A-Z]{2,}+(?![a-z])|\d{1,4}+(?=[._/-]))){3,}+[._/-]*\d{0,4}"
)
_SEPARATED = re.compile(rb"(?:[^A-Za-z0-9]|\\[nrt]|%[0-9A-Fa-f]{2}|\\u00[0-9A-Fa-f]{2})\Z")
_LINE_BREAKS = re.compile(rb"\r?\n *|(?:\\r)?\\n")
_FULL_LINE = re.compile(rb"(?:[A-Za-z0-9+_-]|\\?/){56}")
_BASE64URL_RUN = re.compile(rb"[A-Za-z0-9_-]{32}\Z")
_BASE64_RUN = re.compile(rb"[A-Za-z0-9+/_-]{32}\Z")
_LAYOUT = re.compile(rb"\s|\\+[rnt]?")  # left out of fingerprints, so that escaping does not change them
_CASE_CHANGE = re.compile(rb"[a-z0-9][A-Z]|[A-Z][A-Z0-9][a-z]")


class Detector(Struct, frozen=True, dict=True):
    """Each trigger is an expression of fixed length, which says where `expression` is tried.

    The group `secret` is the finding, and whatever else matches is context. If there is a group
    `end` and it does not match, the secret may go on.
    """

    name: str
    triggers: tuple[tuple[str, int], ...]
    expression: str
    plausible: Callable[[re.Match[bytes]], bool]

    @cached_property
    def _compiled(self) -> re.Pattern[bytes]:
        return re.compile(self.expression.encode())

    def confirm(self, data: bytes, start: int) -> Finding | None:
        match = self._compiled.match(data, start)
        if match and self.plausible(match):
            mark = fingerprint(self.name, _LAYOUT.sub(b"", match["secret"]))
            whole = match.groupdict().get("end", b"") is not None
            return Finding(self.name, *match.span("secret"), mark, whole=whole)
        return None


def _is_random(body: bytes) -> bool:
    """False for what documentation prints in a token's place, and for identifiers."""
    return len(set(body)) >= 6 and not _EXAMPLE.search(body) and not _is_words(body)


def _is_words(body: bytes) -> bool:
    # A long run of random letters can be cut into "words" too, but real ones are longer and have vowels.
    return (
        bool(_WORDS.fullmatch(body))
        and len(re.findall(rb"[a-z][A-Z]|[._/-]", body)) * 4.5 < len(body)
        and (len(body.translate(None, b"aeiouyAEIOUY")) < len(body) * 0.8)
    )


def _amid_base64(match: re.Match[bytes], prefix: bytes) -> bool:
    """A few megabytes of base64 hold any short prefix by chance."""
    before = match.string[max(0, match.start() - 64) : match.start()]
    if before.endswith((b"\n", b"\\n")) and not _FULL_LINE.match(match.string, match.start()):
        return False  # it has a line to itself, too short for one of wrapped base64
    if prefix.isalnum():
        run = _BASE64_RUN.search(_LINE_BREAKS.sub(b"", before).replace(b"\\/", b"/"))
    else:
        run = _BASE64URL_RUN.search(before) if len(prefix) <= 5 and b"." not in prefix else None
    return bool(run and len(_CASE_CHANGE.findall(run[0])) >= 2 and not _is_words(run[0]))


def _is_token(shape: Shape, match: re.Match[bytes]) -> bool:
    start = match.start()
    if shape.weak and start and not _SEPARATED.search(match.string, max(0, start - 6), start):
        length = match.string[start - 1]  # as protobuf writes before a string
        if length != len(match["secret"]):
            return False
    return _is_random(match["body"][: max(shape.shortest, 32)]) and not _amid_base64(match, match["prefix"])


def _trigger(prefix: str, body: str) -> tuple[str, int]:
    """Plain text compiles far faster, so only a prefix that is common by itself takes some of the body."""
    if len(prefix) >= _RARE_PREFIX and prefix not in _COMMON_PREFIXES:
        return re.escape(prefix), len(prefix)
    return f"{re.escape(prefix)}{body}{{{_PEEK}}}", len(prefix) + _PEEK


def _token(shape: Shape) -> Detector:
    prefixes = shape.prefixes.split()
    either = "|".join(map(re.escape, prefixes))
    body = f"[{shape.alphabet}]"
    marks = "|".join(f"{ord(mark):x}" for mark in "+/=._-" if re.match(body, mark)) or "(?!)"
    goes_on = rf"{body}|(?i:(?:%|\\+u00)(?:{marks}))" + (r"|\\+/" if re.match(body, "/") else "")
    return Detector(
        shape.name,
        tuple(_trigger(prefix, body) for prefix in prefixes),
        f"(?P<secret>(?P<prefix>{either})(?P<body>{body}{{{shape.shortest},{LONGEST_TOKEN}}}+))"
        f"(?P<end>(?!{goes_on}))?",
        partial(_is_token, shape),
    )


def _is_aws_secret(match: re.Match[bytes]) -> bool:
    secret = match["secret"]
    return _is_random(secret) and secret not in (secret.lower(), secret.upper())  # unlike a commit hash


_STAND_IN = re.compile(
    rb"(?i)[a-z_-]*(?:pass|secret|change|test|dummy|sample)[a-z_-]*\d{0,4}!?|postgres\w*"
    rb"|(?-i:[A-Z]?[a-z_-]*[Pp]w[a-z_-]*|[A-Z_-]*PW[A-Z_-]*)\d{0,4}!?"  # random letters often hold these two
    rb"|.*(?:[<>{}\[\]()$*]|%[sdv(]|\.\.\.|scrydon_secret_).*"
)


def _is_password(match: re.Match[bytes]) -> bool:
    password = match["secret"]
    return password != match["user"] and not _STAND_IN.fullmatch(password) and not _EXAMPLE.search(password)


_AWS_CHAR = r"(?:[A-Za-z0-9+]|\\?/)"
_BREAK = r"(?:\s|\\{1,4}[rnt])"
_MARGIN = r"(?:\d{1,6}(?:[:|]|\xe2\x86\x92|\\+u2192|(?=\s|\\))|[-#>])"  # of a listing, a diff or a comment
_KEY_LINE = r"(?:[A-Za-z0-9+/=]|\\/)"
_DATABASES = "postgres postgresql mysql mariadb mongodb redis rediss amqp amqps mssql sqlserver clickhouse"


def _detectors() -> Iterator[Detector]:
    yield from map(_token, SHAPES)
    yield Detector(
        "openai_key",
        (("sk-[A-Za-z0-9]{20}T3BlbkFJ", 31),),
        r"(?P<secret>sk-(?P<body>[A-Za-z0-9]{48,200}))",
        lambda match: _is_random(match["body"][:48]),
    )
    # A key id is no secret (presigned URLs carry one), but it tells what the 40 characters after it are.
    key_id = (("A[KS]IA[A-Z0-9]{16}", 20),)
    names = (("(?i)secret[_ .-]access[_ .-]key", 17), ("(?i)secretaccesskey", 15), ("(?i)aws_secret_key", 14))
    yield Detector(
        "aws_secret_key",
        key_id + names,
        r"(?:A[KS]IA[A-Z0-9]{16}[,:]|(?i:secret.?access.?key|aws_secret_key)[\\\"' \t:=>,]{1,24})"
        rf"(?P<secret>{_AWS_CHAR}{{40,100}})",
        _is_aws_secret,
    )
    yield Detector(  # further off, they must be exactly 40, unlike a piece of a session token
        "aws_secret_key",
        key_id,
        r"(?s)A[KS]IA[A-Z0-9]{16}(?![A-Za-z0-9+/]).{0,80}?(?:[\s,:;=\"']|\\[nt])"
        rf"(?P<secret>{_AWS_CHAR}{{40}})(?![A-Za-z0-9+/=_-]|%2[BFbf]|%3[Dd])",
        _is_aws_secret,
    )
    yield Detector(
        "private_key",
        (("-----BEGIN ", 11),),
        r"-----BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
        rf"(?:{_BREAK}|{_MARGIN}|[\"'+,]|[A-Z][A-Za-z-]{{1,20}}: [^\n\\]{{0,100}}+){{0,100}}+"
        rf"(?P<secret>{_KEY_LINE}{{32,8192}}+(?:{_BREAK}{{1,40}}+(?:{_MARGIN}{_BREAK}{{0,40}})?{_KEY_LINE}{{1,80}}+){{0,200}}+)"
        rf"(?P<end>(?:{_BREAK}|{_MARGIN}|[:|+]|\xe2\x86\x92|u2192|\\){{0,40}}?-----END )?",
        lambda match: len(set(match["secret"])) >= 20,
    )
    yield Detector(
        "database_url",
        tuple((rf"{scheme}[:+][/a-z]", len(scheme) + 2) for scheme in _DATABASES.split()),
        r"[a-z]{4,10}(?:\+\w{1,20})?:(?:\\?/){2}(?P<user>[^\s:/@\"']{0,100}):"
        r"(?P<secret>[^\s/@\"'\\]{8,200})@[\w\[]",
        _is_password,
    )


DETECTORS = tuple(_detectors())

# The names that a policy may use: each detector by itself, and groups of them.
GROUPS = {name: frozenset({name}) for name in (*(detector.name for detector in DETECTORS), OPAQUE)}
GROUPS |= {"secrets": frozenset(GROUPS), **OPT_IN_GROUPS}
