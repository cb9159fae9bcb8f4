"""Which of a credential's values may still be valid."""

import math
import time

from broker.credentials.sources import failure
from broker.credentials.values import Value
from broker.policy.model import Credential
from broker.scan.bound import Named

MAX_VALUES = 1024  # for one credential
_CLOCK_DRIFT = 600  # a server may honour a token for this long past its expiry


class Validity:
    def __init__(self) -> None:
        self._until: dict[str, dict[bytes, float]] = {}

    def replace(
        self, credential: Credential, old: Value | None, new: Value | None
    ) -> tuple[list[Named], list[Named]]:
        """Returns the values that have come, and those that have lapsed. None is dropped to make room."""
        now, name, held = time.time(), credential.name, self._until.get(credential.name, {})
        until = {secret: moment for secret, moment in held.items() if moment > now}
        if old and old.expires == math.inf:
            until |= dict.fromkeys(old.searched, now + (credential.lifetime or math.inf))
        elif old:
            until |= dict.fromkeys(old.searched, old.expires + _CLOCK_DRIFT)
        until |= dict.fromkeys(new.searched if new else (), math.inf)
        if len(until) > MAX_VALUES:
            why = f"{MAX_VALUES:,} of its values may still be valid, and no more can be searched for"
            hint = "; say how long one lasts with `lifetime`" if old and old.expires == math.inf else ""
            raise failure(credential, why + hint)
        self._until[name] = until
        return [(name, each) for each in until.keys() - held], [(name, each) for each in held.keys() - until]

    def current(self) -> list[Named]:
        now = time.time()
        return [
            (name, each) for name, held in self._until.items() for each, until in held.items() if until > now
        ]
