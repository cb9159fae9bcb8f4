"""AWS keys, and Signature Version 4. The sandbox's own signature says only what to sign, and for whom."""

import importlib
import math
import os
import re
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import cache
from typing import Annotated, Any, NamedTuple
from urllib.parse import parse_qsl, quote, unquote_to_bytes

import msgspec

from broker.credentials.values import Value, one_line
from broker.policy.model import Aws, Source

type Fields = Sequence[tuple[bytes, bytes]]

ALGORITHM = b"AWS4-HMAC-SHA256"
SECRET_KEY_STAND_IN = "placeholder".ljust(40, "0")  # for the sandbox, which must sign with something
_KEY_ID = r"^[\w.-]{1,128}$(?!\n)"
_SCOPE = re.compile(rb"[^/]+/\d{8}/([a-z0-9-]{1,64})/([a-z0-9-]{1,64})/aws4_request")
_PARAMETER = re.compile(rb"\b(Credential|SignedHeaders)=([^\s,]*)")
_PRESIGNING = {
    b"x-amz-" + name
    for name in b"algorithm credential date expires signedheaders signature security-token".split()
}
_REPLACED = {b"authorization", b"x-amz-date", b"x-amz-security-token", b"x-amz-content-sha256"}
_UNSIGNED = (b"UNSIGNED-PAYLOAD", b"STREAMING-UNSIGNED-PAYLOAD-TRAILER")
_LIKE_S3 = ("s3", "s3-outposts", "s3-object-lambda", "s3express")


class _Keys(msgspec.Struct, rename="pascal"):
    """As a `credential_process` prints them."""

    access_key_id: Annotated[str, msgspec.Meta(pattern=_KEY_ID)]
    secret_access_key: str
    session_token: str | None = None
    expiration: Annotated[datetime, msgspec.Meta(tz=True)] | None = None
    token: str | None = None  # a container's endpoint calls the session token so


def require_botocore() -> None:
    try:
        importlib.import_module("botocore.auth")
    except ImportError:
        raise ValueError("`aws` needs the extra of that name: pip install 'egress-broker[aws]'") from None


def keys(origin: str, text: str, settings: Aws, source: Source) -> Value:
    require_botocore()
    if text.startswith("{"):
        try:
            given = msgspec.json.decode(text)
            members = given.get("Credentials") or given.get("AccessKey") or given  # STS and IAM wrap them
            found = msgspec.convert(members, _Keys)
            found.session_token = found.session_token or found.token
        except (msgspec.MsgspecError, RecursionError):
            raise ValueError(
                f"{origin} is not JSON with AccessKeyId and SecretAccessKey in AWS's form"
            ) from None
    elif settings.key_id:
        found = _Keys(settings.key_id, text)
    elif source.env and re.match(_KEY_ID, key_id := os.environ.get("AWS_ACCESS_KEY_ID", "").strip()):
        found = _Keys(key_id, text, os.environ.get("AWS_SESSION_TOKEN", "").strip())
    else:
        other = "set $AWS_ACCESS_KEY_ID" if source.env else "have it give JSON, as a credential_process does"
        raise ValueError(f"{origin} gives no key id; add `key_id` under `aws`, or {other}")
    secret = one_line(origin, found.secret_access_key)
    token = (one_line("the session token", found.session_token),) if found.session_token else ()
    expires = found.expiration.timestamp() if found.expiration else math.inf
    return Value(secret, (secret, *token), expires, found.access_key_id, found.session_token or "")


class Intent(NamedTuple):
    region: str
    service: str
    headers: frozenset[bytes]  # those that the sandbox signed
    target: bytes  # the path and query, less any presigning
    payload: bytes  # the word that stands for the body's hash; empty if it is to be hashed


def intent_of(target: bytes, values: dict[bytes, bytes]) -> Intent:
    """Of a request signed in its header, or presigned. Raises a ValueError if it cannot be signed again."""
    path, _, query = target.partition(b"?")
    pairs = [(unquote_to_bytes(part.partition(b"=")[0]).lower(), part) for part in query.split(b"&")]
    presigned = {
        name: unquote_to_bytes(part.partition(b"=")[2]) for name, part in pairs if name in _PRESIGNING
    }
    payload = values.get(b"x-amz-content-sha256", b"")
    if b"x-amz-credential" in presigned:
        if b"authorization" in values or presigned.get(b"x-amz-algorithm") != ALGORITHM:
            raise ValueError("a presigned request needs Signature Version 4, and no Authorization")
        scope, headers = presigned[b"x-amz-credential"], presigned.get(b"x-amz-signedheaders", b"")
        query = b"&".join(part for name, part in pairs if name not in _PRESIGNING)
        target = path + (b"?" + query if query else b"")
    else:
        given = dict(_PARAMETER.findall(values.get(b"authorization", b"")))
        scope, headers = given.get(b"Credential", b""), given.get(b"SignedHeaders", b"")
    if not (match := _SCOPE.fullmatch(scope)):
        raise ValueError("its scope is not KEY/DATE/REGION/SERVICE/aws4_request")
    if payload.startswith(b"STREAMING-") and payload not in _UNSIGNED:
        raise ValueError("each chunk of its body is signed; turn off payload signing in the SDK")
    names = frozenset(headers.lower().split(b";"))
    return Intent(
        match[1].decode(), match[2].decode(), names, target, payload if payload in _UNSIGNED else b""
    )


@cache
def _signer() -> Any:
    from botocore.auth import SigV4Auth

    class Signer(SigV4Auth):  # type: ignore[misc]
        def __init__(self, keys: object, intent: Intent, digest: Callable[[], str]) -> None:
            super().__init__(keys, intent.service, intent.region)
            self._intent, self._digest = intent, digest

        def payload(self, _request: object) -> str:
            return self._digest()

        def _normalize_url_path(self, path: str) -> str:
            if self._intent.service not in _LIKE_S3:
                return str(super()._normalize_url_path(path))
            # S3 escapes the path afresh. An SDK has sent it that way, but curl leaves = and ( as they are.
            return "/".join(quote(unquote_to_bytes(segment), safe="") for segment in path.split("/"))

    return Signer


def sign(
    value: Value, intent: Intent, method: bytes, authority: bytes, fields: Fields, digest: Callable[[], str]
) -> tuple[Fields, bytes]:
    """The fields to send, and the signature among them. `digest` gives the body's SHA-256."""
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import ReadOnlyCredentials

    kept = [field for field in fields if field[0].lower() not in _REPLACED]
    path, _, query = intent.target.decode().partition("?")
    # As parameters, botocore puts the query in canonical form, however the SDK escaped it.
    parameters = parse_qsl(query, keep_blank_values=True, errors="strict")
    request = AWSRequest(method.decode(), f"https://{authority.decode()}{path}", params=parameters)
    request.headers["host"] = authority.decode()
    for name, text in kept:
        lower = name.lower()
        if lower != b"date" and (lower in intent.headers or lower.startswith(b"x-amz-")):
            request.headers[lower.decode()] = text.decode()  # which adds to any of the same name
    if intent.service in _LIKE_S3 or any(name.lower() == b"x-amz-content-sha256" for name, _ in fields):
        request.headers["X-Amz-Content-SHA256"] = intent.payload.decode() or digest()
    secrets = ReadOnlyCredentials(value.key_id, value.secret.decode(), value.session_token or None)
    _signer()(secrets, intent, digest).add_auth(request)
    added = [(name.encode(), text.encode()) for name, text in request.headers.items()]
    signature = request.headers["Authorization"][-64:].encode()
    return [*kept, *(field for field in added if field[0].lower() in _REPLACED)], signature
