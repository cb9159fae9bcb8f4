"""Takes findings out of a stream of text, where that leaves the text well formed.

A finding that cannot be replaced stays, and whoever scans the output will meet it again.
"""

import re
from collections.abc import Callable

from broker.scan.findings import Edit, Finding, marker
from broker.scan.stream import StreamScanner

# Text that ends in the middle of an escape.
_OPEN_JSON_ESCAPE = re.compile(rb"\\(?:u[0-9A-Fa-f]{0,3})?\Z")
_OPEN_PERCENT_ESCAPE = re.compile(rb"%[0-9A-Fa-f]?\Z")
_REST_OF_KEY = re.compile(rb'[^"\\]{0,200}"\s{0,40}:')
_NOT_IN_TEXT = bytes([*range(9), *range(14, 27)])


class Redactor:
    """`syntax` is "json", "form" or "text". `wanted` says whether to replace a finding, and may raise."""

    def __init__(self, stream: StreamScanner, syntax: str, wanted: Callable[[Finding], bool]) -> None:
        self._stream = stream
        self._syntax = syntax
        self._wanted = wanted
        self._held = bytearray()
        self._position = 0  # of the held bytes, in the stream
        self._cleared = 0
        self._ending = b""  # of the output so far, without its complete escapes
        self._in_string = False
        self.binary = False
        self.edits: list[Edit] = []
        self.replaced: list[Finding] = []

    def feed(self, data: bytes) -> bytes:
        self.binary = self.binary or len(data.translate(None, _NOT_IN_TEXT)) < len(data)
        if (
            not self._position
            and not self._held
            and data[:64].lstrip()[:2].rstrip() in (b"{", b'{"', b"[", b"[{", b'["')
        ):
            self._syntax = "json"  # whatever the content type says: curl calls it a form
        self._held += data
        cleared, findings = self._stream.feed(data)
        self._cleared += cleared
        return self._apply(findings, self._cleared)

    def finish(self) -> bytes:
        return self._apply(self._stream.finish(), self._position + len(self._held))

    def _apply(self, findings: list[Finding], until: int) -> bytes:
        output = []
        for finding in sorted(filter(self._wanted, findings), key=lambda found: (found.start, -found.end)):
            if finding.end > self._position and finding.whole:
                start = max(finding.start, self._position)  # it may overlap the last one
                output.append(self._take(start))
                size = finding.end - start
                if self._fits(bytes(self._held[:size])):
                    del self._held[:size]
                    self._position, self._ending = finding.end, b""
                    self.edits.append(Edit(start, finding.end, marker(finding.detector)))
                    self.replaced.append(finding)
                    output.append(marker(finding.detector))
        return b"".join([*output, self._take(max(until, self._position))])

    def _take(self, until: int) -> bytes:
        data = bytes(self._held[: until - self._position])
        del self._held[: len(data)]
        self._position = until
        plain = _without_escaped_quotes(self._ending + data)
        self._in_string ^= bool((plain.count(b'"') - self._ending.count(b'"')) % 2)
        self._ending = plain[-5:]
        return data

    def _fits(self, text: bytes) -> bool:
        if self._syntax == "json":
            plain = _without_escaped_quotes(text)
            split = _OPEN_JSON_ESCAPE.search(self._ending) or _OPEN_JSON_ESCAPE.search(plain[-5:])
            return (
                self._in_string
                and b'"' not in plain
                and not split
                and not _REST_OF_KEY.match(self._held, len(text))
            )
        if self._syntax == "form":
            split = _OPEN_PERCENT_ESCAPE.search(self._ending) or _OPEN_PERCENT_ESCAPE.search(text[-2:])
            return b"&" not in text and b"+" not in text and not split
        return True


def _without_escaped_quotes(text: bytes) -> bytes:
    return text.replace(b"\\\\", b"..").replace(b'\\"', b"..")
