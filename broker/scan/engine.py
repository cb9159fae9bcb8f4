"""Hyperscan, which says in one pass where many short expressions end."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import hyperscan

from broker.scan.findings import ScanError
from broker.scan.mending import may_overflow, mend

ONCE = hyperscan.HS_FLAG_SINGLEMATCH
ANY_CASE = hyperscan.HS_FLAG_CASELESS
APPROXIMATE = hyperscan.HS_FLAG_PREFILTER  # matches all that the expression does, and perhaps more
# For one expression of fixed length that is not plain text. Asking where it starts rules out Hyperscan's
# special engine for very short data, which takes longer to build than all the rest and saves nothing here.
SHORT_BUILD = hyperscan.HS_FLAG_SOM_LEFTMOST

_SCRATCH = threading.Lock()  # a database has one scratch space, and any thread may log


class Triggers:
    def __init__(self, expressions: Sequence[tuple[str | tuple[str, ...], int]], most: int) -> None:
        """Each expression comes with its flags. More than `most` hits in one scan is an error.

        A tuple holds alternatives, which Hyperscan builds and runs faster apart than joined by `|`.
        """
        rows = [
            (text.encode(), index, flags)
            for index, (texts, flags) in enumerate(expressions)
            for text in ((texts,) if isinstance(texts, str) else texts)
        ]
        self._most = most
        database = hyperscan.Database()
        try:
            texts, ids, flags = map(list, zip(*rows, strict=True))
            database.compile(texts, ids=ids, flags=flags)
        except hyperscan.error as error:
            raise ValueError(str(error)) from None
        serialized = hyperscan.dumpb(database)
        self.lead = b"\0" * may_overflow(serialized)  # goes before all data, and ends that copy at once
        if mended := mend(serialized):
            database = hyperscan.loadb(mended, hyperscan.HS_MODE_BLOCK)
            database.scratch = hyperscan.Scratch(database)
        self._scan: Callable[..., object] = database.scan  # any buffer will do, despite its type

    def hits(self, data: bytes | memoryview) -> list[tuple[int, int]]:
        """(the expression's index, where it ends). Hyperscan promises no order."""
        hits: list[tuple[int, int]] = []
        try:
            with _SCRATCH:
                self._scan(self.lead + data if self.lead else data, self._collect, 0, hits)
        except hyperscan.ScanTerminated:
            raise ScanError("too much of the data resembles the start of a secret") from None
        return hits

    def _collect(self, index: int, _start: int, end: int, _flags: int, hits: Any) -> bool:
        hits.append((index, end - len(self.lead)))
        return len(hits) > self._most
