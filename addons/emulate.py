"""Answers a declared token endpoint with a placeholder, for tools that insist on logging in.

Nothing of the request is read or sent on, and the real token is minted only when the placeholder is used.
"""

import time

import msgspec
from mitmproxy import http

from broker.chain import Code, Denial, review_of
from broker.chain.messages import make_response
from broker.policy.model import Credential, GitHubApp

_SECONDS = 3600  # a placeholder never expires, but clients expect a token to


class Emulate:
    name = "emulate"

    def serves(self, credential: Credential) -> bool:
        return bool(credential.emulate)

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        review = review_of(flow)
        if not (credential := review.emulated):
            return
        if not review.snapshot.slots[credential.name].is_bound:
            reason = f"credential {credential.name!r} is optional and has no value"
            raise Denial(Code.UNKNOWN_CREDENTIAL_PLACEHOLDER, reason)
        as_github = review.allowed()[0].path.endswith("/access_tokens")
        status, members = _installation_token(credential) if as_github else _access_token(credential)
        fields = [(b"Content-Type", b"application/json"), (b"Cache-Control", b"no-store")]
        flow.response = make_response(status, b"", b"HTTP/1.1", fields)
        flow.response.data.content = msgspec.json.encode(members)
        review.answered_by, review.notes["emulated"] = self.name, credential.name


def _access_token(credential: Credential) -> tuple[int, dict[str, object]]:
    """RFC 6749 5.1."""
    return 200, {"access_token": credential.shown_as, "token_type": "Bearer", "expires_in": _SECONDS}


def _installation_token(credential: Credential) -> tuple[int, dict[str, object]]:
    app = credential.provider if isinstance(credential.provider, GitHubApp) else GitHubApp("", 0)
    return 201, {
        "token": credential.shown_as,
        "expires_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + _SECONDS)),
        "permissions": app.permissions,
        "repository_selection": "selected" if app.repositories else "all",
    }
