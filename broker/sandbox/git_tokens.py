"""Takes out of git's settings the tokens that a CI checkout leaves there."""

import base64
import re
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import unquote_to_bytes

from broker.credentials.placeholders import basic_credentials
from broker.policy.hosts import parse_url
from broker.policy.model import PLACEHOLDER_PREFIX, Policy

_SECTION = re.compile(rb'\s*\[\s*([\w.-]+)(?:\s+"((?:[^"\\]|\\.)*)")?')
_HEADER = re.compile(rb'(?i)(\bextraheader\s*=\s*)"?\s*([\w-]+)\s*:\s*([^"#;\r\n]*?)\s*(?:["#;].*)?\s*\Z')
_SECRET_HEADER = re.compile(rb"(?i)auth|token|cookie|key")
_URL = re.compile(rb'(?i)(https?://)([^\s/"]+)@([^\s/"\]]+)')
_PATH = re.compile(rb'(?i)\bpath\s*=\s*"?([^"\r\n]+?)"?\s*\Z')
_SHORTEST_TOKEN = 20  # a name alone before the @ is taken for a token if it is this long
_SEARCHABLE = re.compile(rb"[!-~]{20,4096}")  # a shorter one may be a word, which ordinary traffic holds


class GitTokens:
    """A token gives way to the placeholder of the same secret, or else of a credential for its host."""

    def __init__(self, policy: Policy, secrets: Mapping[str, bytes]) -> None:
        self._bound = [(policy.credentials[name], secret) for name, secret in secrets.items()]
        self.found: set[bytes] = set()

    def _placeholder(self, token: bytes, url: bytes, placement: str) -> bytes | None:
        if PLACEHOLDER_PREFIX.encode() in token:
            return token
        if _SEARCHABLE.fullmatch(token):
            self.found.add(token)
        try:
            target = parse_url(url.decode())[0]
        except ValueError:
            target = None
        fitting = [
            (secret != token, credential.placeholder)
            for credential, secret in self._bound
            if secret == token
            or (
                target
                and placement in credential.auth
                and any(host.matches(target) for host in credential.hosts)
            )
        ]
        return min(fitting)[1].encode() if fitting else None

    def _pair(self, pair: bytes, url: bytes) -> bytes | None:
        user, colon, password = pair.partition(b":")
        if len(user) >= _SHORTEST_TOKEN and len(password) < _SHORTEST_TOKEN:  # as in TOKEN:x-oauth-basic
            placeholder = self._placeholder(unquote_to_bytes(user), url, "basic")
            return placeholder and placeholder + colon + password
        if not password:
            return pair
        placeholder = self._placeholder(unquote_to_bytes(password), url, "basic")
        return placeholder and user + colon + placeholder

    def _header(self, name: bytes, value: bytes, url: bytes) -> bytes | None:
        if pair := basic_credentials(value):
            new = self._pair(pair, url)
            return new and b"basic " + base64.b64encode(new)
        scheme, space, token = value.rpartition(b" ")
        placement = "bearer" if name.lower() == b"authorization" else f"header:{name.decode().lower()}"
        placeholder = self._placeholder(token, url, placement)
        return placeholder and scheme + space + placeholder

    def _in_url(self, match: re.Match[bytes]) -> bytes:
        pair = self._pair(match[2], match[1] + match[3])
        return match[1] + (pair + b"@" if pair else b"") + match[3]

    def rewrite(self, text: bytes, *, only_tokens: bool = False) -> bytes:
        """With `only_tokens`, all that is left is the settings that held one."""
        lines, url, heading, in_changed = [], b"", b"", False
        for line in text.splitlines(keepends=True):
            new = _URL.sub(self._in_url, line)
            if section := _SECTION.match(line):
                url, heading, in_changed = section[2] or b"", new, new != line
            if (header := _HEADER.search(new)) and _SECRET_HEADER.search(header[2]):
                value = self._header(header[2], header[3], url)
                setting = header[1] + header[2] + b": " + value if value else b""
                new = new if value == header[3] else new[: header.start()] + setting + b"\n"
            if not only_tokens:
                lines.append(new)
            elif (new != line or in_changed) and not section:
                lines += [heading, new]
        return b"".join(lines)


def included_files(config: Path, text: bytes) -> list[Path]:
    files, including = [], False
    for line in text.splitlines():
        if section := _SECTION.match(line):
            including = section[1].lower() in (b"include", b"includeif")
        if including and (path := _PATH.search(line)) and b"\0" not in path[1]:
            files.append(config.parent / path[1].decode(errors="surrogateescape"))
    return files
