"""Adds audit records up, by destination and by denial."""

from collections import Counter

from msgspec import Struct, field

from broker.observe.records import Record

MAX_ROWS = 10_000  # the sandbox chooses the hosts, so their number needs a bound
_OTHERS = "(others)"


class Traffic(Struct):
    destination: str
    requests: int = 0
    denied: int = 0
    request_bytes: int = 0
    response_bytes: int = 0


class Refusals(Struct):
    """With the reason and id of the first."""

    code: str
    destination: str
    reason: str
    request_id: str
    enforced: bool
    count: int = 0


class Summary(Struct):
    requests: int = 0
    denied: int = 0
    would_deny: int = 0
    first: str = ""
    last: str = ""
    credentials: Counter[str] = field(default_factory=Counter)
    _traffic: dict[str, Traffic] = field(default_factory=dict)
    _refusals: dict[tuple[str, str, bool], Refusals] = field(default_factory=dict)

    def add(self, record: Record) -> None:
        self.requests += 1
        self.first, self.last = min(self.first or record.time, record.time), max(self.last, record.time)
        if record.credentials:
            self.credentials.update(record.credentials)
        name = record.destination
        if name not in self._traffic and len(self._traffic) >= MAX_ROWS:
            name = _OTHERS
        traffic = self._traffic.get(name) or self._traffic.setdefault(name, Traffic(name))
        traffic.requests += 1
        traffic.request_bytes += record.request_bytes
        traffic.response_bytes += record.response_bytes
        if code := record.code or record.would_deny:
            enforced = record.code is not None
            traffic.denied += enforced
            self.denied += enforced
            self.would_deny += not enforced
            if (key := (code, name, enforced)) not in self._refusals:
                onward = f" to {record.redirect_target}" if record.redirect_target else ""
                reason = record.plane_reason or f"{record.method} {record.path}{onward}"
                self._refusals[key] = Refusals(code, name, reason, record.request_id, enforced)
            self._refusals[key].count += 1

    def destinations(self) -> list[Traffic]:
        return sorted(self._traffic.values(), key=lambda row: -row.requests)

    def by_code(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for row in self._refusals.values():
            counts[row.code] += row.count * row.enforced
        return +counts

    def refusals(self) -> list[Refusals]:
        return sorted(self._refusals.values(), key=lambda row: (not row.enforced, -row.count))
