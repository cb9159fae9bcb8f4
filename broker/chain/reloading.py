"""A store that follows a policy file."""

import logging
import threading
import time
from pathlib import Path

from broker.chain.keyring import Slot
from broker.chain.snapshot import Snapshot, Store, make_snapshot, snapshot_of
from broker.codes import Code, Denial
from broker.credentials.rotation import RETRY_SECONDS, Rotation
from broker.credentials.sources import COMMAND_TIMEOUT, can_be_reread, failure, read_secrets
from broker.observe.metrics import Metrics
from broker.policy.files import Library
from broker.policy.load import load
from broker.policy.model import Credential, Policy

POLL_SECONDS = 0.2
_SOURCE_SECONDS = 2  # how long a new policy waits for its secrets; slower ones follow when they come

log = logging.getLogger(__name__)


def _stamp(file: Path) -> tuple[int, ...] | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _origin(credential: Credential) -> object:
    """While this stays the same, so do a credential's value and any token."""
    return (
        credential.source,
        credential.provider,
        credential.optional,
        credential.refresh,
        credential.lifetime,
    )


class ReloadingStore(Store):
    """While the file is broken, `state` keeps the last good snapshot beside the denial."""

    def __init__(self, file: Path, metrics: Metrics, *, keep_last: bool, report_only: bool) -> None:
        self._file = file
        self._metrics = metrics
        self._keep_last = keep_last
        self._report_only = report_only
        self._asked = False
        self._stopped = threading.Event()
        self._retry_at: float | None = None
        self._filled: set[Path] = set()
        policy = self._load()
        secrets = read_secrets(policy.credentials.values(), policy.network.parent_proxy)
        super().__init__(make_snapshot(policy, secrets, report_only=report_only), Rotation())
        for slot in self.state[0].slots.values():
            slot.keeps_last = keep_last

    def watch(self) -> None:
        super().watch()
        threading.Thread(target=self._watch, name="policy reload", daemon=True).start()

    def reload_soon(self) -> None:
        self._asked = True

    def stop(self) -> None:
        self._stopped.set()
        super().stop()

    def _watch(self) -> None:
        previous = self._stamps
        while not self._stopped.wait(POLL_SECONDS):
            stamps = {file: _stamp(file) for file in self._stamps}
            # A file that is still being written may lack its deny rules, so wait until it rests.
            settled, previous = stamps == previous, stamps
            due = self._retry_at is not None and time.monotonic() > self._retry_at
            if settled and (self._asked or due or stamps != self._stamps):
                self._asked = False
                self.reload()

    def reload(self) -> None:
        self._retry_at = None
        try:
            self.state = (self._build(), None)
        except Exception as error:
            denial = (
                error if isinstance(error, Denial) else Denial(Code.EGRESS_POLICY_UNAVAILABLE, repr(error))
            )
            if denial.code is Code.CONTEXT_INVALID:  # a source may recover with no change to the policy
                self._retry_at = time.monotonic() + RETRY_SECONDS
            if not self._keep_last:
                self.state = (self.state[0], denial)
            self._metrics.reload(False)
            outcome = "the last good policy stays" if self._keep_last else "requests are denied"
            log.error("%s: reload failed, so %s\n%s", denial.code, outcome, denial.reason)
        else:
            self._metrics.reload(True)
            log.info("reloaded %s", self._file)
        assert self._rotation
        for slot in self._watchers.keys() - self.state[0].slots.values():
            self._rotation.drop(self._watchers.pop(slot))

    def _load(self) -> Policy:
        self._stamps: dict[Path, tuple[int, ...] | None] = {}
        library = Library(lambda file: self._stamps.update({file: _stamp(file)}))
        policy = load(library, self._file).policy
        filled = {file for file, text in library.texts.items() if text.strip()}
        # As `generate > file` leaves it while it runs, and for good if it fails.
        if emptied := self._filled & (library.texts.keys() - filled):
            reason = f"{min(emptied)} has become empty; if that is meant, put a comment in it"
            raise Denial(Code.EGRESS_POLICY_UNAVAILABLE, reason)
        self._filled = filled
        return policy

    def _slot_for(self, credential: Credential) -> Slot:
        current = self.state[0]
        slot = current.slots.get(credential.name)
        if not slot or _origin(slot.credential) != _origin(credential):
            slot = Slot(current.keyring, credential, None)
            slot.failure, slot.keeps_last = (
                failure(credential, "its source has not answered yet"),
                self._keep_last,
            )
        return slot

    def _build(self) -> Snapshot:
        policy, keyring = self._load(), self.state[0].keyring
        slots = {name: self._slot_for(credential) for name, credential in policy.credentials.items()}
        new = {slot for slot in slots.values() if slot not in self._watchers}
        asked = [slot for slot in slots.values() if slot in new or can_be_reread(slot.credential.source)]
        for slot in asked:
            self._watcher_of(slot).read_soon()
        parent, began = read_secrets((), policy.network.parent_proxy), time.monotonic()
        keyring.secrets.change(parent.searched(), ())
        for slot in asked:  # a new one has no last value to keep, and so the last policy stays until it has
            patience = COMMAND_TIMEOUT + 1 if self._keep_last and slot in new else _SOURCE_SECONDS
            self._watchers[slot].settled.wait(max(0, began + patience - time.monotonic()))
        for slot in slots.values() if self._keep_last else ():
            if slot.failure:
                raise slot.failure
        return snapshot_of(policy, keyring, slots, parent.parent, self._report_only)
