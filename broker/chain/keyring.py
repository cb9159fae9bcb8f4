"""Each credential's value just now, and the earlier ones that are still searched for.

Invariant: a value is searched for before any request can be given it, and until it cannot be valid.
"""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Iterable

from broker.codes import Code, Denial
from broker.credentials.rotation import Reading
from broker.credentials.validity import Validity
from broker.credentials.values import Value
from broker.policy.model import Credential
from broker.scan.bound import BoundSecrets, Named

_AHEAD_SECONDS, _MARGIN_SECONDS = 300, 30
_UNSTATED_LIFE = 3600

log = logging.getLogger(__name__)


class Keyring:
    def __init__(self, searched: Iterable[Named], *, quickly: bool = False) -> None:
        self.secrets = BoundSecrets(searched, quickly=quickly)
        self._validity = Validity()
        self._lock = threading.Lock()

    def replace(self, credential: Credential, old: Value | None, new: Value | None) -> None:
        """Safe from any thread, and too slow for the event loop's."""
        with self._lock:
            self.secrets.change(*self._validity.replace(credential, old, new))


class Slot:
    """One credential. `root` is what its source gave, and `token` what was minted with that."""

    failure: Denial | None = None
    token: Value | None = None
    renew_at = usable_until = doubt_after = 0.0

    # For whoever mints.
    minting: asyncio.Task[None] | None = None
    mint_failure: Denial | None = None
    retry_at = 0.0
    failures = 0
    doubts = 0  # tokens in a row that got a 401
    doubted = False

    def __init__(self, keyring: Keyring, credential: Credential, root: Value | None) -> None:
        """`root` is searched for already."""
        self.keyring, self.credential, self.root = keyring, credential, root
        self.is_minted = credential.is_minted
        self.keeps_last = False

    @property
    def is_bound(self) -> bool:
        return self.root is not None or self.failure is not None

    def give(self, reading: Reading) -> None:
        """Takes what its source gives now. Too slow for the event loop's thread."""
        try:
            if isinstance(reading, Denial):
                raise reading
            if reading != self.root:
                self.keyring.replace(self.credential, self.root, reading)
                self.root, self.renew_at, self.retry_at = reading, 0, 0
            self.failure = None
        except Denial as denial:
            kept = self.keeps_last and self.root is not None
            self.failure = None if kept else Denial(denial.code, denial.reason)
            outcome = "its last value stays" if kept else "requests that need it are denied"
            log.error("%s: %s, so %s", denial.code, denial.reason, outcome)

    def take_token(self, token: Value, asked_at: float) -> None:
        """Too slow for the event loop's thread."""
        self.keyring.replace(self.credential, self.token, token)
        life = token.expires - asked_at if token.expires < math.inf else _UNSTATED_LIFE
        margin = min(_MARGIN_SECONDS, life / 10)
        self.doubts = min(self.doubts + 1, 20) if self.doubted else 0
        self.doubt_after = asked_at + margin * 2**self.doubts
        self.token, self.usable_until = token, asked_at + life - margin
        self.renew_at = asked_at + life - min(_AHEAD_SECONDS, life / 4)

    def value(self) -> Value:
        """For a slot that is bound."""
        root, problem = self.root, self.failure
        if problem or root is None:
            raise Denial(Code.CONTEXT_INVALID, problem.reason if problem else f"{self._name} lost its value")
        if not self.is_minted:
            if root.expires < math.inf and root.expires <= time.time():
                raise Denial(
                    Code.CONTEXT_INVALID, f"{self._name}: the keys that its source gave have expired"
                )
            return root
        if self.token and time.time() < self.usable_until:
            return self.token
        if problem := None if self.minting else self.mint_failure:
            wait = None if problem.lasting else max(0, self.retry_at - time.time())
            raise Denial(Code.CONTEXT_INVALID, problem.reason, lasting=problem.lasting, retry_after=wait)
        raise Denial(Code.CONTEXT_INVALID, f"{self._name}: no token has been minted in time")

    @property
    def _name(self) -> str:
        return f"credential {self.credential.name!r}"
