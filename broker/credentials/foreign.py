"""Tells a credential that the sandbox brought from one that the broker will fill in."""

import re
from collections.abc import Iterable, Sequence
from urllib.parse import unquote_to_bytes

from broker.credentials.aws import ALGORITHM
from broker.credentials.placeholders import Finder, basic_credentials
from broker.policy.aliases import LONGEST
from broker.policy.model import Credential

_SHORTEST = 16  # of a token. Less may stand beside a placeholder, or under a name that has other uses
_ALWAYS = {b"authorization", b"cookie"}
_HEADERS = re.compile(rb".*(?:key|token|secret|password|auth|authorization|jwt|art-api)")
# Such names are common for what is no credential, or belongs to the one that the broker gives.
_HARMLESS = re.compile(
    rb"idempoten|page|paging|cursor|continuation|next|sync|[cx]srf|client-token|lock|upload|encryption"
    rb"|websocket|partition|cache|routing|shard|public|object"
)
_PARAMETERS = frozenset(
    b"""access_key access_token accesstoken api_key apikey api_secret api_token auth auth_token authorization
    awsaccesskeyid client_secret googleaccessid job_token jwt key oauth_token password private_token secret
    sig subscription_key token x_amz_credential x_goog_credential""".split()
)
_IN_BODIES = _PARAMETERS - {b"key", b"sig", b"auth", b"secret"}  # these name ordinary things in forms
_EMAIL = re.compile(rb"[\w.+-]+@[\w-]+(?:\.[\w-]+)+(?:/token)?")
_IN_SUBPROTOCOL = re.compile(rb"(?i)key|token|bearer|authorization")
_FORM_FIELD = re.compile(rb"&([\w%%.-]{1,200})=([^&\s]{0,%d})" % (3 * LONGEST))
# It only looks ahead, so that a "name=" in one part's content cannot use up the next part's header.
_PART = re.compile(
    rb"[Nn][Aa][Mm][Ee]=(?<![Ff][Ii][Ll][Ee].{5})"
    rb'(?="?([\w.-]{1,64}+)"?(?:[^\r\n]{0,200}+\r?\n){1,4}?\r?\n([^\r\n]{0,%d}))' % LONGEST
)


def _parameter(name: bytes) -> bytes:
    return unquote_to_bytes(name).lower().replace(b"-", b"_")


class Foreign:
    """For the exclusive credentials of one host."""

    def __init__(self, credentials: Sequence[Credential], finder: Finder) -> None:
        placements = [each.encode().partition(b":") for credential in credentials for each in credential.auth]
        self._headers = _ALWAYS | {
            name.replace(b"_", b"-") for kind, _, name in placements if kind == b"header"
        }
        self._parameters = {_parameter(name) for kind, _, name in placements if kind == b"query"}
        self._users = {credential.user.encode() for credential in credentials if credential.user}
        self._without = finder.without
        self._stamps = {finder.without(each.stamp.encode().partition(b": ")[2]) for each in credentials}

    def _is_own(self, value: bytes, *, certain: bool) -> bool:
        """`certain`: whatever stands here is a credential, however short."""
        rest = self._without(value)
        if rest != value and rest in self._stamps:
            return False
        return len(rest) >= (1 if certain and rest == value else _SHORTEST)

    def _in_authorization(self, value: bytes) -> bool:
        if value.startswith(ALGORITHM):  # the broker writes the rest anew
            key_ids = re.findall(rb"Credential=([^/]*)", value)
            return not key_ids or any(map(self._without, key_ids))
        if (pair := basic_credentials(value)) is None:
            return self._is_own(value, certain=True)
        # Some services take the user for the token, and others the password.
        user, _, password = map(self._without, pair.partition(b":"))
        known = user in self._users or _EMAIL.fullmatch(user)
        return (
            pair == self._without(pair)
            or len(password) >= _SHORTEST
            or (len(user) >= _SHORTEST and not known)
        )

    def in_fields(self, fields: Iterable[tuple[bytes, bytes]]) -> bytes | None:
        """The name of the first that holds one."""
        for name, value in fields:
            lower = name.lower().replace(b"_", b"-")
            if lower == b"authorization":
                found = self._in_authorization(value)
            elif lower == b"sec-websocket-protocol":
                found = bool(_IN_SUBPROTOCOL.search(value)) and self._without(value) == value
            else:
                certain = lower in self._headers
                found = (
                    certain or bool(_HEADERS.fullmatch(lower) and not _HARMLESS.search(lower))
                ) and self._is_own(value, certain=certain)
            if found:
                return name
        return None

    def in_query(self, query: bytes) -> bytes | None:
        for name, _, escaped in (part.partition(b"=") for part in re.split(rb"[&;]", query)):
            lower, value = _parameter(name), escaped
            if lower == b"x_amz_credential":
                value = re.split(rb"(?i)/|%2f", escaped)[0]
            certain = lower in self._parameters or lower == b"x_amz_credential"
            if (certain or lower in _PARAMETERS) and self._is_own(value, certain=certain):
                return lower
        return None

    def in_form(self, text: bytes, until: int, *, multipart: bool) -> bytes | None:
        """Among the fields that start before `until`. The first needs a & before it."""
        for match in (_PART if multipart else _FORM_FIELD).finditer(text):
            name = _parameter(match[1])
            named = name in _IN_BODIES or name in self._parameters
            if match.start() < until and named and self._is_own(match[2], certain=False):
                return name
        return None
