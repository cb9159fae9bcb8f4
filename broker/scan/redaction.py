"""Takes findings out of a stream of text, where that leaves the text well formed.

A finding that cannot be replaced stays, and whoever scans the output will meet it again.
"""

import re
from collections.abc import Callable

from broker.scan.escapes import LONGEST_OPEN, OPEN_JSON, OPEN_PERCENT
from broker.scan.findings import Edit, Finding, marker
from broker.scan.stream import StreamScanner

_REST_OF_KEY = re.compile(rb'[^"\\]{0,200}"\s{0,40}:')
_NOT_IN_TEXT = bytes([*range(9), *range(14, 27)])

# JSON inside a string. Each level of nesting doubles the backslashes before a quote, and adds one.
_BEHIND = 1024  # how far back the last quote is looked for
_OPEN_INNER_ESCAPE = re.compile(rb"\\u[0-9A-Fa-f]{0,3}\Z")
_SPACE = rb"(?: |\\++[nrt])"
_NUMBER = re.compile(rb"-?\d+(?:\.\d+)?(?:[eE][+-]?\d+)?")
_BEFORE_VALUE = re.compile(
    rb"%b*+(?=[\[\]},:])(?:%b|[\[\]{},:0-9.eE+-]|true|false|null)*(?<![^\[,:])%b*+(?P<start>[0-9.eE+-]*)"
    % (_SPACE, _SPACE, _SPACE)
)
_AFTER_VALUE = re.compile(
    rb'(?P<end>[0-9.eE+-]*)%b*+(?:[\]}]|,%b*+(?:\\++"|[\[{0-9-]|true|false|null))' % (_SPACE, _SPACE)
)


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
        self._recent = b""  # the end of the output, as it is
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
                if text := self._replacement(bytes(self._held[:size]), marker(finding.detector)):
                    del self._held[:size]
                    self._position, self._ending = finding.end, b""
                    self._remember(text)
                    self.edits.append(Edit(start, finding.end, text))
                    self.replaced.append(finding)
                    output.append(text)
        return b"".join([*output, self._take(max(until, self._position))])

    def _take(self, until: int) -> bytes:
        data = bytes(self._held[: until - self._position])
        del self._held[: len(data)]
        self._position = until
        plain = _without_escaped_quotes(self._ending + data)
        self._in_string ^= bool((plain.count(b'"') - self._ending.count(b'"')) % 2)
        self._ending = plain[-LONGEST_OPEN:]
        self._remember(data)
        return data

    def _remember(self, output: bytes) -> None:
        self._recent = (self._recent + output[-_BEHIND:])[-_BEHIND:]

    def _replacement(self, text: bytes, mark: bytes) -> bytes | None:
        """A number in JSON that is itself inside a string becomes a string there."""
        if not self._fits(text):
            return None
        if self._syntax != "json" or not _NUMBER.fullmatch(text):
            return mark
        earlier, quote, since = self._recent.rpartition(b'"')
        before = _BEFORE_VALUE.fullmatch(since) if quote else None
        after = _AFTER_VALUE.match(self._held, len(text), len(text) + _BEHIND)
        if not before or not after:
            return mark
        if before["start"] or after["end"]:  # only a part of the number
            return None
        run = len(earlier) - len(earlier.rstrip(b"\\"))
        backslashes = run & ~(run + 1)  # the quote's own; any others end the string before it
        if before[0].partition(b"[")[0].strip(b" \\nrt") == b"":  # the quote opens the string with the array
            backslashes = 2 * backslashes + 1
        inner_quote = b"\\" * backslashes + b'"'
        return inner_quote + mark + inner_quote if backslashes else mark

    def _fits(self, text: bytes) -> bool:
        if self._syntax == "json":
            plain = _without_escaped_quotes(text)
            split = OPEN_JSON.search(self._ending) or OPEN_JSON.search(plain[-LONGEST_OPEN:])
            split = split or _OPEN_INNER_ESCAPE.search(self._recent[-LONGEST_OPEN:])
            return (
                self._in_string
                and b'"' not in plain
                and not split
                and not _REST_OF_KEY.match(self._held, len(text))
            )
        if self._syntax == "form":
            split = OPEN_PERCENT.search(self._ending) or OPEN_PERCENT.search(text[-2:])
            return b"&" not in text and b"+" not in text and not split
        return True


def _without_escaped_quotes(text: bytes) -> bytes:
    return text.replace(b"\\\\", b"..").replace(b'\\"', b"..")
