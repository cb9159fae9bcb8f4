"""What a source's text means for each kind of credential. No error here quotes a value."""

import math
import re
from typing import NamedTuple
from urllib.parse import quote_plus

from broker.policy.model import PLACEHOLDER_PREFIX
from broker.scan.spellings import MAX_SECRET, MIN_SECRET

MAX_TEXT = 4 * MAX_SECRET
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")
_SIGNED = re.compile(r"[\w-]+\.[\w-]+\.([\w-]{32,4096})", re.ASCII)  # as a JSON Web Token is


class Missing(ValueError):
    """There is no value, which an optional credential tolerates."""


class Value(NamedTuple):
    secret: bytes
    searched: tuple[bytes, ...]  # it, or its parts, and whatever else would give it away
    expires: float = math.inf  # in seconds since the epoch
    key_id: str = ""
    session_token: str = ""

    def __repr__(self) -> str:
        return "Value()"


def as_text(origin: str, raw: bytes) -> str:
    if len(raw) > MAX_TEXT:
        raise ValueError(f"{origin} is longer than {MAX_SECRET} bytes")
    try:
        # Servers trim header values, so a secret with a space around it would come back unrecognised.
        text = raw.decode("utf-8-sig").strip()
    except UnicodeDecodeError:
        raise ValueError(f"{origin} is not UTF-8 text") from None
    if not text:
        raise Missing(f"{origin} is empty or not set")
    if PLACEHOLDER_PREFIX in text:
        raise ValueError(f"{origin} holds a placeholder; the broker needs the secret itself")
    return text


def one_line(origin: str, text: str, shortest: int = MIN_SECRET) -> bytes:
    if len(secret := text.encode()) > MAX_SECRET:
        raise ValueError(f"{origin} is longer than {MAX_SECRET} bytes")
    if _CONTROL.search(text):
        raise ValueError(f"{origin} has several lines or a control character; a secret is one line")
    if len(secret) < shortest:
        raise ValueError(f"{origin} is shorter than {shortest} bytes, too short to search for")
    return secret


def token(origin: str, text: str, expires: float = math.inf) -> Value:
    """All of a signed token but its signature can be guessed, so that is searched for by itself too."""
    signed = _SIGNED.fullmatch(text)
    whole = () if signed and MAX_SECRET < len(text) <= MAX_TEXT else (one_line(origin, text),)
    return Value(text.encode(), whole + ((signed[1].encode(),) if signed else ()), expires)


def client_secret(origin: str, text: str) -> Value:
    """In Basic it is form-encoded first (RFC 6749 2.3.1), and base64 of that is another spelling."""
    secret = one_line(origin, text)
    return Value(secret, tuple({secret, quote_plus(text).encode()[:MAX_SECRET]}))


def private_key(origin: str, text: str) -> Value:
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
    from cryptography.hazmat.primitives.serialization import (
        Encoding,
        NoEncryption,
        PrivateFormat,
        load_pem_private_key,
    )

    pem = text.replace("\\n", "\n").encode()  # as CI systems hold one in a variable
    try:
        key = load_pem_private_key(pem, None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, RSAPrivateKey):
        raise ValueError(f"{origin} is not an RSA private key in PEM, with no passphrase")
    form = PrivateFormat.TraditionalOpenSSL if b"BEGIN RSA" in pem else PrivateFormat.PKCS8
    pem = key.private_bytes(Encoding.PEM, form, NoEncryption())
    lines = [line for line in pem.splitlines() if len(line) == 64]
    return Value(pem, tuple(lines[len(lines) // 3 :]))  # the first lines hold the public key
