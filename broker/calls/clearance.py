"""What a turn has read decides where it may still send anything."""

from collections.abc import Sequence

from msgspec import Struct

from broker.calls.tables import Row, Table
from broker.codes import Code, Denial
from broker.policy.model import HostPattern


class Scale(Struct, frozen=True):
    """A level is its place in `levels`. A host with no rating has the lowest."""

    levels: tuple[str, ...] = ("public",)
    ratings: tuple[tuple[HostPattern, str], ...] = ()

    def within(self, host: HostPattern) -> list[int]:
        """The level of the most exact pattern that holds all of it, and that of each rated part of it."""
        holding = [pair for pair in self.ratings if pair[0].includes(host)]
        whole = max(holding, key=lambda pair: (pair[0].host[0] != "*", len(str(pair[0]))), default=None)
        parts = [level for each, level in self.ratings if host.host[0] == "*" and host.covers(each.host)]
        return list(map(self.levels.index, [whole[1] if whole else self.levels[0], *parts]))

    def check(self, level: int, hosts: Sequence[HostPattern]) -> None:
        for host in hosts:
            if (rating := min(self.within(host))) < level:
                reason = (
                    f"the turn has read {self.levels[level]} data, and {host} is rated {self.levels[rating]}"
                )
                raise Denial(Code.POLICY_BLOCKED, reason)


class Turns:
    """Each turn's classification, which only ever rises."""

    def __init__(self, table: Table, scale: Scale) -> None:
        self._table, self._levels = table, scale.levels

    async def _read(self, turn: str) -> tuple[int, Row | None]:
        row = await self._table.get(f"turn:{turn}")
        name = row.value.decode(errors="replace") if row else self._levels[0]
        if name not in self._levels:
            raise Denial(Code.GRANT_STORE_UNAVAILABLE, f"clearance.levels has no {name!r}", lasting=True)
        return self._levels.index(name), row

    async def raise_to(self, turn: str | None, level: int) -> int:
        """Returns its level afterwards."""
        try:
            while turn:
                now, row = await self._read(turn)
                if now >= level or await self._table.swap(f"turn:{turn}", row, self._levels[level].encode()):
                    return max(now, level)
        except Denial as denial:
            reason = f"the turn's classification is not available: {denial.reason}"
            raise Denial(Code.EXEC_ACTION_NOT_DISPATCHED, reason, lasting=denial.lasting) from None
        return level
