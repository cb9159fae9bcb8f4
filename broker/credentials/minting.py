"""How to ask an OAuth 2 server or GitHub for a token, and how to read the answer. No I/O."""

import base64
import math
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Annotated, NamedTuple
from urllib.parse import quote_plus, urlencode

import msgspec

from broker.credentials import values
from broker.credentials.values import Value
from broker.policy.model import GitHubApp, OAuth2
from broker.tool import retry_after

_BACKDATED, _JWT_SECONDS = 60, 540  # GitHub advises the first for clock drift, and allows 600 ahead
_MAX_DETAIL = 200


class TokenRequest(NamedTuple):
    """A POST to the provider's `token_url`."""

    fields: list[tuple[bytes, bytes]]
    body: bytes
    derived: Value | None = None  # a secret that was made for this request

    def __repr__(self) -> str:
        return "TokenRequest()"


class _AccessToken(msgspec.Struct):
    """RFC 6749 5.1. Some servers quote the number."""

    access_token: str
    token_type: str | None = None
    expires_in: Annotated[float, msgspec.Meta(le=2**40)] | None = None


class _InstallationToken(msgspec.Struct):
    token: str
    expires_at: Annotated[datetime, msgspec.Meta(tz=True)]


class _Refusal(msgspec.Struct):
    error: str = ""
    error_description: str = ""
    message: str = ""


def token_request(provider: OAuth2 | GitHubApp, root: Value, now: float) -> TokenRequest:
    return _of_client(provider, root) if isinstance(provider, OAuth2) else _of_app(provider, root, now)


def _of_client(client: OAuth2, root: Value) -> TokenRequest:
    form = {"grant_type": "client_credentials", **client.parameters}
    form |= {"scope": " ".join(client.scope)} if client.scope else {}
    fields = [(b"Accept", b"application/json"), (b"Content-Type", b"application/x-www-form-urlencoded")]
    if client.client_auth == "basic":  # RFC 6749 2.3.1
        pair = f"{quote_plus(client.client_id)}:{quote_plus(root.secret)}"
        fields.append((b"Authorization", b"Basic " + base64.b64encode(pair.encode())))
    else:
        form |= {"client_id": client.client_id, "client_secret": root.secret.decode()}
    return TokenRequest(fields, urlencode(form).encode())


def _of_app(app: GitHubApp, root: Value, now: float) -> TokenRequest:
    import jwt

    claims = {"iat": int(now) - _BACKDATED, "exp": int(now) + _JWT_SECONDS, "iss": app.app_id}
    signed = values.token("the app's JWT", jwt.encode(claims, root.secret, "RS256"), now + _JWT_SECONDS)
    fields = [
        (b"Accept", b"application/vnd.github+json"),
        (b"Content-Type", b"application/json"),
        (b"Authorization", b"Bearer " + signed.secret),
    ]
    narrowing = {"repositories": app.repositories, "permissions": app.permissions}
    return TokenRequest(fields, msgspec.json.encode({k: v for k, v in narrowing.items() if v}), signed)


def token_from(provider: OAuth2 | GitHubApp, body: bytes, asked_at: float) -> Value:
    """Raises a ValueError, which quotes nothing."""
    try:
        if isinstance(provider, OAuth2):
            access = msgspec.json.decode(body, type=_AccessToken, strict=False)
            if (access.token_type or "").lower() in ("dpop", "mac"):  # RFC 6749 7.1
                raise ValueError("its token needs a proof of possession with each request")
            text = access.access_token
            expires = math.inf if access.expires_in is None else asked_at + access.expires_in
        else:
            installation = msgspec.json.decode(body, type=_InstallationToken)
            text, expires = installation.token, installation.expires_at.timestamp()
    except (msgspec.MsgspecError, UnicodeError, RecursionError):
        raise ValueError("its answer is not JSON with a token") from None
    if expires <= asked_at:
        raise ValueError("its token has expired already; check this machine's clock")
    return values.token("its token", text.strip(), expires)


def pause_asked(fields: Mapping[bytes, bytes], now: float) -> float | None:
    """In seconds. GitHub answers a spent rate limit with 403 and the time of its reset."""
    reset = fields.get(b"x-ratelimit-reset", b"")
    wait = retry_after({"retry-after": fields.get(b"retry-after", b"").decode("latin-1")})
    if wait is None and fields.get(b"x-ratelimit-remaining") == b"0" and reset.isdigit():
        return max(0, float(reset) - now)
    return wait


def refusal_detail(body: bytes, mask: Callable[[str], str]) -> str:
    try:
        refusal = msgspec.json.decode(body, type=_Refusal)
    except (msgspec.MsgspecError, UnicodeError, RecursionError):
        return ""
    text = ": ".join(filter(None, msgspec.structs.astuple(refusal)))
    return text and f" ({' '.join(mask(text).split())[:_MAX_DETAIL]})"
