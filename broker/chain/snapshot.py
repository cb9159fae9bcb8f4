"""A policy with its credentials, built whole and then swapped in."""

import base64
from collections.abc import Mapping

from msgspec import Struct

from broker.chain.keyring import Keyring, Slot
from broker.codes import Denial
from broker.credentials.placeholders import Finder
from broker.credentials.rotation import Rotation, Watcher
from broker.credentials.sources import Secrets
from broker.policy.bindings import Bindings
from broker.policy.judge import Judge
from broker.policy.model import Policy
from broker.scan.scanner import Scanner


class Snapshot(Struct, frozen=True, eq=False):
    policy: Policy
    judge: Judge
    bindings: Bindings
    finder: Finder
    scanner: Scanner
    keyring: Keyring
    slots: Mapping[str, Slot]
    parent_authorization: bytes | None

    def __repr__(self) -> str:
        return "Snapshot()"


def make_snapshot(
    policy: Policy,
    secrets: Secrets,
    *,
    report_only: bool = False,
    quickly: bool = False,
) -> Snapshot:
    keyring = Keyring(secrets.searched(), quickly=quickly)
    slots = {
        name: Slot(keyring, credential, secrets.credentials.get(name))
        for name, credential in policy.credentials.items()
    }
    return snapshot_of(policy, keyring, slots, secrets.parent, report_only)


def snapshot_of(
    policy: Policy, keyring: Keyring, slots: Mapping[str, Slot], parent: tuple[bytes, ...], report_only: bool
) -> Snapshot:
    return Snapshot(
        policy,
        Judge(policy, report_only=report_only),
        Bindings(policy.credentials),
        Finder({each.alias: name for name, each in policy.credentials.items() if each.alias}),
        Scanner(keyring.secrets, policy.patterns),
        keyring,
        slots,
        b"Basic " + base64.b64encode(parent[0]) if parent else None,
    )


class Store:
    """Holds a policy that never changes. `state` is the snapshot, and any denial to give instead.

    With a `rotation`, its credentials follow their sources.
    """

    def __init__(self, snapshot: Snapshot, rotation: Rotation | None = None) -> None:
        self.state: tuple[Snapshot, Denial | None] = (snapshot, None)
        self._rotation = rotation
        self._watchers: dict[Slot, Watcher] = {}

    def mask(self, text: str) -> str:
        return self.state[0].scanner.mask(text)

    def watch(self) -> None:
        for slot in self.state[0].slots.values() if self._rotation else ():
            self._watcher_of(slot).follow(slot.root)

    def _watcher_of(self, slot: Slot) -> Watcher:
        assert self._rotation
        if slot not in self._watchers:
            self._watchers[slot] = self._rotation.watcher(slot.credential, slot.give)
        return self._watchers[slot]

    def reload_soon(self) -> None:
        pass

    def stop(self) -> None:
        if self._rotation:
            self._rotation.stop()
