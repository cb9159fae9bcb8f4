"""The base policy's secrets. Only the supervisor reads their sources, and tells workers of changes."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from functools import partial

from broker.codes import Denial
from broker.credentials.rotation import Reading, Rotation, Watcher
from broker.credentials.sources import Secrets, failure, read_secrets
from broker.credentials.validity import Validity
from broker.credentials.values import Value
from broker.host.grants import Base
from broker.policy.model import Credential
from broker.scan.bound import Named

_WAIT_SECONDS = 2  # for a command at a grant; a slower one's value follows when it comes
_MAX_OF_GRANTS = 32  # values that were read for one sandbox, and are searched for in later ones

log = logging.getLogger(__name__)

type Listener = Callable[[str, Reading], None]


class BaseSecrets:
    """A source that rotates is shared by all sandboxes. Any other command runs anew for each."""

    def __init__(self, base: Base, first: Secrets, earlier: "BaseSecrets | None" = None) -> None:
        self.base = base
        self._loop = asyncio.get_running_loop()
        self._validity: Validity = earlier._validity if earlier else Validity()
        self._last: dict[str, Value | None] = earlier._last if earlier else {}  # that each source gave
        self._of_grants: dict[Named, None] = earlier._of_grants if earlier else {}
        self._readings: dict[str, Reading] = {}
        self._subscriptions: set[Subscription] = set()
        self._retired = False
        for name in base.credentials:
            self._changed(name, first.credentials.get(name))
        self.rotation = Rotation()
        for name, credential in base.credentials.items():
            watcher = self.rotation.watcher(credential, partial(self.from_thread, self._changed, name))
            watcher.follow(self._readings[name])

    def from_thread(self, listener: Listener, name: str, reading: Reading) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(listener, name, reading)

    def _changed(self, name: str, reading: Reading) -> None:
        try:
            if not isinstance(reading, Denial):
                self._validity.replace(self.base.credentials[name], self._last.get(name), reading)
                self._last[name] = reading
        except Denial as denial:
            reading = denial
        self._readings[name] = reading
        if isinstance(reading, Denial):
            log.error("%s: %s, so requests that need it are denied", reading.code, reading.reason)
        for subscription in self._subscriptions:
            subscription.take(name, reading)

    def remember(self, name: str, reading: Reading) -> None:
        """A value for one sandbox. The command may give each a new one, so only the latest are kept."""
        for secret in reading.searched if isinstance(reading, Value) else ():
            self._of_grants[name, secret] = None
            if len(self._of_grants) > _MAX_OF_GRANTS:
                del self._of_grants[next(iter(self._of_grants))]

    def searched(self) -> list[Named]:
        return [*self._validity.current(), *self._of_grants]

    def available(self) -> dict[str, bool]:
        return {name: not isinstance(reading, Denial) for name, reading in self._readings.items()}

    def subscribe(self) -> "Subscription":
        self._subscriptions.add(subscription := Subscription(self, dict(self._readings)))
        return subscription

    def unsubscribe(self, subscription: "Subscription") -> None:
        self._subscriptions.discard(subscription)
        if self._retired and not self._subscriptions:
            self.rotation.stop()

    def retire(self) -> None:
        """Its sources are followed until the last sandbox that was granted under it has gone."""
        self._retired = True
        if not self._subscriptions:
            self.rotation.stop()


class Subscription:
    """One sandbox's view. Changes wait in `changes` until its worker has been told."""

    def __init__(self, secrets: BaseSecrets, readings: dict[str, Reading]) -> None:
        self._secrets, self.changes = secrets, readings
        self.changed = asyncio.Event()
        own = [each for each in secrets.base.credentials.values() if each.source.command and not each.rotates]
        self._unread = {credential.name for credential in own}
        self._watchers = list(map(self._read, own))

    def _read(self, credential: Credential) -> Watcher:
        self.changes[credential.name] = failure(credential, "its command has not answered yet")
        watcher = self._secrets.rotation.watcher(
            credential, partial(self._secrets.from_thread, self.take, credential.name)
        )
        watcher.read_soon()
        return watcher

    def take(self, name: str, reading: Reading) -> None:
        self.changes[name] = reading
        if name in self._unread:
            self._secrets.remember(name, reading)
        self._unread.discard(name)
        self.changed.set()

    async def first(self) -> tuple[Secrets, dict[str, str]]:
        """The values so far, and the reason for each that has failed."""
        parent = self._secrets.base.network.parent_proxy
        password = (await asyncio.to_thread(read_secrets, (), parent)).parent if parent else ()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_WAIT_SECONDS):
                while self._unread:
                    await self.changed.wait()
                    self.changed.clear()
        readings, self.changes = self.changes, {}
        values = {name: found for name, found in readings.items() if found and not isinstance(found, Denial)}
        failures = {name: found.reason for name, found in readings.items() if isinstance(found, Denial)}
        return Secrets(values, password, self._secrets.searched()), failures

    def close(self) -> None:
        for watcher in self._watchers:
            self._secrets.rotation.drop(watcher)
        self._secrets.unsubscribe(self)
