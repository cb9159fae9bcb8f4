"""Searches outbound data through its encodings and archives.

Each layer scans its bytes, picks out what looks encoded, and feeds the decoded bytes to a layer
below. Layers work in blocks of a fixed size, so memory is flat and the result does not depend on how
the data arrived. The methods are generators, which yield after each block.
"""

from collections.abc import Callable, Iterator
from functools import cache

from broker.scan import engine, texts
from broker.scan.archives import FORMATS, Unpacker
from broker.scan.findings import OPAQUE, Finding, ScanError, UnpacksTooFar
from broker.scan.regions import KEEP, Found, Regions
from broker.scan.scanner import Scanner
from broker.scan.stream import StreamScanner
from broker.scan.texts import Alphabet, Escaping

BLOCK = 128 * 1024
MAX_ENCODINGS = 4  # one inside another; deeper text is not decoded
MAX_ARCHIVES = 4  # one inside another; a deeper one is opaque
_MAX_LAYERS = 512
_MAX_EFFORT = 48  # bytes read in all layers, for each byte given or unpacked

type Steps = Iterator[None]
type Report = Callable[[list[Finding], tuple[str, ...]], None]


@cache
def _gates(wide: bool, form: bool) -> tuple[tuple[Escaping, ...], engine.Triggers]:
    escapings = (texts.FORM if form else texts.PERCENT, texts.ALL_JSON if wide else texts.JSON, texts.UTF16)
    expressions = [(one.gate, engine.ONCE) for one in escapings]
    expressions += [(one.signature, engine.SHORT_BUILD * (one is FORMATS[0])) for one in FORMATS]
    return escapings, engine.Triggers(expressions, 2 * BLOCK)


def looks_encoded(scanner: Scanner, detectors: frozenset[str], data: bytes) -> bool:
    """False if a search would only scan `data` as it is."""
    wide, shortest = scanner.needs(detectors)
    return texts.run_of(texts.BASE64, shortest).occurs_in(data) or bool(_gates(wide, False)[1].hits(data))


class Search:
    """One body, message or head. `report` hears findings, and the encodings that they were inside."""

    def __init__(
        self,
        scanner: Scanner,
        detectors: frozenset[str],
        report: Report,
        most_unpacked: int,
        *,
        form: bool = False,
    ) -> None:
        self.scanner = scanner
        self.detectors = detectors
        self.report = report
        self.wide, self.shortest = scanner.needs(detectors)
        self.layers = 0
        self._unpackable = most_unpacked
        self._effort = 2**20
        self._top = _Layer(self, (), 0, form)

    def feed(self, data: bytes, *, unpacked: bool = False) -> Steps:
        self.earn(len(data), unpacked)
        return self._top.feed(data)

    def finish(self) -> Steps:
        return self._top.finish()

    def earn(self, size: int, unpacked: bool) -> None:
        self._effort += size * _MAX_EFFORT
        if unpacked:
            self._unpackable -= size
            if self._unpackable < 0:
                raise UnpacksTooFar

    def spend(self, size: int) -> None:
        self._effort -= size
        if self._effort < 0 or self.layers > _MAX_LAYERS:
            raise ScanError("the data can be decoded in too many ways")


class _Layer:
    def __init__(self, search: Search, trail: tuple[str, ...], archives: int, form: bool = False) -> None:
        search.layers += 1
        self.search = search
        self._trail = trail
        self._archives = archives
        self._escapings, self._gates = _gates(search.wide, form)
        self._pending = bytearray()
        self._tail = b""
        self._stream: StreamScanner | None = None
        self._regions: dict[str, Regions] = {}
        self._below: dict[str, _Layer] = {}
        self._runs: _Runs | None = None
        self._unpacker: Unpacker | None = None

    def beneath(self, name: str, *, archive: bool = False) -> "_Layer":
        return _Layer(self.search, (*self._trail, name), self._archives + archive)

    def _child(self, name: str, *, archive: bool = False) -> "_Layer":
        if name not in self._below:
            self._below[name] = self.beneath(name, archive=archive)
        return self._below[name]

    def feed(self, data: bytes) -> Steps:
        view = memoryview(data)
        while len(self._pending) + len(view) >= BLOCK:
            room = BLOCK - len(self._pending)
            block, view = b"".join((self._pending, view[:room])), view[room:]
            self._pending.clear()
            yield from self._process(block, False)
        self._pending += view

    def finish(self) -> Steps:
        if self._pending or self._tail:
            yield from self._process(bytes(self._pending), True)
        for layer in self._below.values():
            yield from layer.finish()
        self.search.layers -= 1

    def _process(self, block: bytes, last: bool) -> Steps:
        self.search.spend(len(block))
        self._scan(block, last)
        data = self._tail + block
        hits = self._gates.hits(data)
        if hits or self._unpacker:
            yield from self._unpack(data, hits, last)
        if len(self._trail) - self._archives < MAX_ENCODINGS:
            if hits or not last or self._regions:
                yield from self._unescape(block, {index for index, _ in hits}, last)
            self._runs = self._runs or _Runs(texts.BASE64, self.search.shortest)
            yield from self._runs.feed(self, block, last)
        # Longer than what Regions keep, so that a gate stays open until its hit has been dealt with.
        self._tail = data[-2 * KEEP :]
        yield

    def _scan(self, block: bytes, last: bool) -> None:
        search = self.search
        if last and not self._stream:
            findings = search.scanner.find(block, search.detectors)
        else:
            self._stream = self._stream or StreamScanner(search.scanner, search.detectors)
            findings = self._stream.feed(block)[1] + (self._stream.finish() if last else [])
        if findings:
            search.report(findings, self._trail)

    def _unescape(self, block: bytes, gates: set[int], last: bool) -> Steps:
        for index, escaping in enumerate(self._escapings):
            regions = self._regions.get(escaping.name) or self._regions.setdefault(
                escaping.name, Regions(escaping.shape)
            )
            if index not in gates and not regions.open:
                regions.skip(block)
                continue
            for found in regions.feed(block, last):
                decoded = escaping.decode(b"\n".join(found.parts))
                yield from self._child(escaping.name).feed(decoded + b"\n" if found.ends else decoded)

    def _unpack(self, data: bytes, hits: list[tuple[int, int]], last: bool) -> Steps:
        search, fresh, first = self.search, len(self._tail), len(self._escapings)
        signatures = sorted(
            (end - FORMATS[index - first].length, index - first)
            for index, end in hits
            if index >= first and end > fresh
        )
        if not signatures and not self._unpacker:
            return
        unpacker = self._unpacker = self._unpacker or Unpacker(search.spend)
        for name, piece in unpacker.feed(
            data, fresh, [(start, FORMATS[index]) for start, index in signatures], last
        ):
            search.earn(len(piece or b""), True)
            if piece is not None and self._archives < MAX_ARCHIVES:
                yield from self._child(name, archive=True).feed(piece)
            # zlib's two bytes of signature are too few to be sure that there is an archive.
            elif OPAQUE in search.detectors and (piece is None or (len(piece) > 1 and name != "zlib")):
                search.report([Finding(OPAQUE, 0, 0)], (*self._trail, name))
            yield


class _Runs:
    """Decodes runs of one alphabet at every alignment, since a run may begin with unrelated text."""

    def __init__(self, alphabet: Alphabet, shortest: int) -> None:
        self._alphabet = alphabet
        self._shortest = shortest
        self._regions = Regions(texts.run_of(alphabet, shortest))
        self._narrower: list[_Runs] = []
        self._short: _Layer | None = None  # for all runs that lie within a block
        self._long: list[tuple[_Layer, bytes]] = []  # for a longer one: each alignment, with its leftover
        self._only_filler = True  # so far, in the current run

    def feed(self, above: _Layer, block: bytes, last: bool) -> Steps:
        for found in self._regions.feed(block, last):
            parts = found.parts
            if found.long or max(map(len, parts)) > 512:
                parts = [self._trim(part, found) if found.long or len(part) > 512 else part for part in parts]
            text = b",".join(parts)
            if self._alphabet is texts.BASE64:
                text = texts.unwrap(text)
                self._narrower = self._narrower or [_Runs(one, self._shortest) for one in texts.WITHIN_BASE64]
                for runs in self._narrower:
                    yield from runs.feed(above, text + b"," if found.ends else text, False)
            # These decode to NUL at any alignment.
            text = text.replace(b",", self._alphabet.zero * self._alphabet.quantum)
            yield from (
                self._decode_long(above, text, found) if found.long else self._decode_short(above, text)
            )
        if last:
            for runs in self._narrower:
                yield from runs.feed(above, b"", True)
            if self._short:
                yield from self._short.finish()

    def _trim(self, text: bytes, found: Found) -> bytes:
        """Shortens filler such as "xxxx…", which fits every alphabet and may decode to more of itself.

        Only at the start of a run: further in, it could be part of an archive.
        """
        filler = len(text) - len(text.lstrip(text[:4])) if self._only_filler and text[:4].isalnum() else 0
        self._only_filler = found.ends or filler == len(text)
        return text[max(0, filler - 128) // 8 * 8 :]

    def _decode(self, text: bytes, ends: bool) -> tuple[bytes, bytes]:
        """The bytes, and the characters that are left over."""
        quantum, zero = self._alphabet.quantum, self._alphabet.zero
        if ends:
            text += zero * (quantum + -len(text) % quantum)
        whole = len(text) - len(text) % quantum
        return self._alphabet.decode(text[:whole]), text[whole:]

    def _decode_short(self, above: _Layer, text: bytes) -> Steps:
        name, quantum, zero = self._alphabet.name, self._alphabet.quantum, self._alphabet.zero
        self._short = self._short or above.beneath(name)
        return self._short.feed(
            b"".join([self._decode(zero * shift + text, True)[0] for shift in range(quantum)])
        )

    def _decode_long(self, above: _Layer, text: bytes, found: Found) -> Steps:
        name, quantum, zero = self._alphabet.name, self._alphabet.quantum, self._alphabet.zero
        alignments = self._long or [(above.beneath(name), zero * shift) for shift in range(quantum)]
        self._long = []
        for layer, leftover in alignments:
            data, leftover = self._decode(leftover + text, found.ends)
            yield from layer.feed(data)
            if found.ends:
                yield from layer.finish()
            else:
                self._long.append((layer, leftover))
