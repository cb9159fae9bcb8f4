"""Detectors that are one regular expression: those that policy authors write, and the opt-in ones."""

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator

import regex

from broker.scan import engine
from broker.scan.findings import Finding, ScanError, fingerprint

MAX_SOURCE = 2000
TIMEOUT = 0.25  # seconds for one window of data; an ordinary pattern needs a hundredth of that

# Syntax that Hyperscan accepts but reads differently from `regex`.
_READ_DIFFERENTLY = re.compile(r"\{(?!\d+,?\d*\})|\\[vNZ0-9]|\[:|\(\?[a-zA-Z]*[xLuaV]")


class Pattern:
    """If the expression has a group called `secret`, that is the finding and the rest is context.

    Hyperscan runs `gate` first, so that the expression runs only where it might match.
    """

    def __init__(
        self,
        name: str,
        expression: str,
        gate: str | None,
        valid: Callable[[str], bool] | None = None,
        *,
        guessable: bool = True,
    ) -> None:
        self.name = name
        self.expression = regex.compile(expression.encode())
        self._group = "secret" if "secret" in self.expression.groupindex else 0
        self._valid = valid
        self._guessable = guessable
        self._gate = None
        if gate:
            with contextlib.suppress(ValueError):  # beyond Hyperscan, so it goes without
                self._gate = engine.Triggers([(gate, engine.ONCE | engine.APPROXIMATE)], 1)

    def find(self, data: bytes) -> Iterator[Finding]:
        if self._gate and not self._gate.hits(data):
            return
        try:
            for match in self.expression.finditer(data, timeout=TIMEOUT):
                group = self._group if match[self._group] is not None else 0
                value = match[group]
                if value and (self._valid is None or self._valid(value.decode())):
                    mark = None if self._guessable else fingerprint(self.name, value)
                    yield Finding(self.name, *match.span(group), mark)
        except TimeoutError:
            raise ScanError(f"the pattern {self.name!r} ran out of time") from None


def author_pattern(name: str, source: str) -> Pattern:
    if len(source) > MAX_SOURCE:
        raise ValueError(f"a pattern may have up to {MAX_SOURCE} characters")
    if "\b" in source:
        raise ValueError(r"inside double quotes, YAML reads \b as a backspace; use single quotes")
    if regex.search(r"\[[^\]]*[^\x00-\x7f]|[^\x00-\x7f][?*+{]|\\[pP]\{", source):
        raise ValueError("patterns match UTF-8 bytes; write non-ASCII letters as a group, as in (ä|ö)+")
    try:
        pattern = Pattern(name, source, source if _is_common_syntax(source) else None)
    except (regex.error, RecursionError, OverflowError) as error:
        raise ValueError(f"this is not a regular expression: {error}") from None
    if pattern.expression.match(b""):
        raise ValueError("this pattern matches empty text, so it would match everything")
    return pattern


def _is_common_syntax(source: str) -> bool:
    try:
        with warnings.catch_warnings(action="error"):
            re.compile(source.encode())
    except (re.error, Warning):
        return False
    return not _READ_DIFFERENTLY.search(source)
