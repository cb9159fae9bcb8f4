"""Regular expressions written by policy authors."""

from collections.abc import Iterator

import regex

from broker.scan.findings import Finding, ScanError

MAX_SOURCE = 2000
# Seconds for one window of data. An ordinary pattern needs a hundredth of this.
TIMEOUT = 0.25


class AuthorPattern:
    def __init__(self, name: str, source: str) -> None:
        if len(source) > MAX_SOURCE:
            raise ValueError(f"a pattern may have up to {MAX_SOURCE} characters")
        if "\b" in source:
            raise ValueError(r"inside double quotes, YAML reads \b as a backspace; use single quotes")
        if regex.search(r"\[[^\]]*[^\x00-\x7f]|[^\x00-\x7f][?*+{]|\\[pP]\{", source):
            raise ValueError("patterns match UTF-8 bytes; write non-ASCII letters as a group, as in (ä|ö)+")
        try:
            self._expression = regex.compile(source.encode())
        except (regex.error, RecursionError, OverflowError) as error:
            raise ValueError(f"this is not a regular expression: {error}") from None
        if self._expression.match(b""):
            raise ValueError("this pattern matches empty text, so it would match everything")
        self.name = name

    def find(self, data: bytes) -> Iterator[Finding]:
        """Findings have no fingerprint, since what an author describes may be guessable."""
        try:
            for match in self._expression.finditer(data, timeout=TIMEOUT):
                yield Finding(self.name, *match.span())
        except TimeoutError:
            raise ScanError(f"the pattern {self.name!r} ran out of time") from None
