"""Stand-ins for secrets, and the notation that tests and `explain` use for them: `<secret:NAME>`."""

import base64
import gzip
import hashlib
import re
from collections.abc import Iterable, Mapping

from broker.authoring.samples import sample
from broker.credentials.placeholders import basic_credentials
from broker.credentials.values import Value
from broker.policy.model import Aws, Credential
from broker.policy.readers import suggest
from broker.scan.patterns import Pattern

_MARKS = re.compile(r"(<(?:secret|sample|base64|gzip):|>)")
_MISSPELT = re.compile(r"(?i)<\s*(?:secrets?|samples?|b(?:ase)?64|gzip)\s*:")
_PARTS = (".source", ".replaced", ".session_token")
_KEY_ID = "STANDIN"


class StandIns:
    def __init__(self, credentials: Iterable[str], patterns: Mapping[str, Pattern] | None) -> None:
        """`patterns` is None if they are not known. Samples are then left empty."""
        self._patterns = patterns
        self.values = {
            name + part: b"standin" + hashlib.sha256((name + part).encode()).hexdigest()[:25].encode()
            for name in credentials
            for part in ("", *_PARTS)
        }

    def secrets(self, credential: Credential) -> tuple[Value, Value | None, list[bytes]]:
        """What its source gives, what is minted with that, and earlier values that are still searched for."""
        own, source, replaced, session = (self.values[credential.name + part] for part in ("", *_PARTS))
        earlier = [replaced] if credential.rotates or credential.is_minted else []
        if isinstance(credential.provider, Aws):
            return Value(own, (own, session), key_id=_KEY_ID, session_token=session.decode()), None, earlier
        if credential.is_minted:
            return Value(source, (source,)), Value(own, (own,)), earlier
        return Value(own, (own,)), None, earlier

    def expand(self, text: str) -> bytes:
        """Raises a ValueError for a name that the policy does not have."""
        if "<" not in text:
            return _bytes(text)
        if wrong := [mark for mark in _MISSPELT.findall(text) if not _MARKS.fullmatch(mark)]:
            raise ValueError(f"{wrong[0]!r} stands for nothing; write <secret:, <sample:, <base64: or <gzip:")
        opened: list[list[bytes]] = [[b""]]  # each is its opening mark, then its content so far
        for position, part in enumerate(_MARKS.split(text)):
            if position % 2 and part != ">":
                opened.append([part.encode()])
            elif position % 2 and len(opened) > 1:
                mark, *content = opened.pop()
                opened[-1].append(self._value(mark, b"".join(content)))
            else:
                opened[-1].append(_bytes(part))
        return b"".join(part for parts in opened for part in parts)

    def _value(self, mark: bytes, content: bytes) -> bytes:
        if mark == b"<base64:":
            return base64.b64encode(content)
        if mark == b"<gzip:":
            return gzip.compress(content, mtime=0)
        name = content.decode(errors="replace").strip()
        if mark == b"<sample:":
            return b"" if self._patterns is None else sample(name, self._patterns.get(name))
        if name not in self.values:
            known = [each for each in self.values if ("." in each) == ("." in name)]
            hint = suggest(name, known) if known else "define it under `credentials`"
            raise ValueError(f"the policy has no credential {name!r}; {hint}")
        return self.values[name]

    def show(self, data: bytes) -> str:
        """The reverse of `expand`, for secrets and for Basic credentials that hold one."""
        if (pair := basic_credentials(data)) and b"standin" in pair:
            return f"{data[:6].decode()}<base64:{self.show(pair)}>"
        if b"standin" in data:
            for name, value in self.values.items():
                data = data.replace(value, b"<secret:%s>" % name.encode())
        return data.decode(errors="replace")


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
