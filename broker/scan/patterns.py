"""Detectors that are one regular expression: those that policy authors write, and the opt-in ones."""

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator

from broker.scan import engine
from broker.scan.findings import Finding, ScanError, fingerprint

MAX_SOURCE = 2000
MAX_UNROLLED = 250_000
_LOOKAHEAD = 8  # the most that an expression with a `reach` may look past its match
TIMEOUT = 0.25  # seconds for one window of data; an ordinary pattern needs a hundredth of that

# Syntax that Hyperscan accepts but reads differently from `regex`. A NUL ends its expression.
_READ_DIFFERENTLY = re.compile(r"\{(?!\d+,?\d*\})|\\[vNZ0-9]|\[:|\(\?[a-zA-Z]*[xLuaV]|\x00")


class Pattern:
    """If the expression has a group called `secret`, that is the finding and the rest is context.

    Hyperscan runs `gate` first, so that the expression runs only where it might match. With `reach`,
    that is within so many bytes of where the gate matched; without, it is all of the data.
    """

    def __init__(
        self,
        name: str,
        expression: str,
        gate: str | None,
        valid: Callable[[str], bool] | None = None,
        *,
        guessable: bool = True,
        reach: int = 0,
    ) -> None:
        import regex  # slow to import, and the default detectors do without

        self.name = name
        self.expression = regex.compile(expression.encode())
        self._group = "secret" if "secret" in self.expression.groupindex else 0
        self._valid = valid
        self._guessable = guessable
        self._reach = reach
        self._gate = None
        if gate:
            with contextlib.suppress(ValueError):  # beyond Hyperscan, so it goes without
                self._gate = engine.Triggers([(gate, engine.APPROXIMATE | engine.ONCE * (not reach))], 2**20)

    def find(self, data: bytes) -> Iterator[Finding]:
        try:
            for start, end in self._stretches(data):
                # Listed first, so that validating them does not count against the timeout.
                for match in list(self.expression.finditer(data, start, end, timeout=TIMEOUT)):
                    group = self._group if match[self._group] is not None else 0
                    value, cut_off = match[group], end < len(data) and match.end() > end - _LOOKAHEAD
                    if value and not cut_off and (self._valid is None or self._valid(value.decode())):
                        mark = None if self._guessable else fingerprint(self.name, value)
                        yield Finding(self.name, *match.span(group), mark)
        except TimeoutError:
            raise ScanError(f"the pattern {self.name!r} ran out of time") from None
        except MemoryError:
            raise ScanError(f"the pattern {self.name!r} ran out of memory") from None

    def _stretches(self, data: bytes) -> list[list[int]]:
        hits = self._gate.hits(data) if self._gate else None
        if hits is None or (hits and not self._reach):
            return [[0, len(data)]]
        stretches: list[list[int]] = []
        for _, end in hits:
            if not stretches or end - self._reach > stretches[-1][1]:
                stretches.append([max(0, end - self._reach), 0])
            stretches[-1][1] = end + self._reach + _LOOKAHEAD
        return stretches


def author_pattern(name: str, source: str) -> Pattern:
    import regex

    if len(source) > MAX_SOURCE:
        raise ValueError(f"a pattern may have up to {MAX_SOURCE} characters; split it into several")
    if _unrolled(source) > MAX_UNROLLED:
        raise ValueError(f"its counts in braces multiply to more than {MAX_UNROLLED}; make them smaller")
    if "\b" in source:
        raise ValueError(r"inside double quotes, YAML reads \b as a backspace; use single quotes")
    if regex.search(r"\[[^\]]*[^\x00-\x7f]|[^\x00-\x7f][?*+{]|\\[pP]\{", source):
        raise ValueError("patterns match UTF-8 bytes; write non-ASCII letters as a group, as in (ä|ö)+")
    try:
        pattern = Pattern(name, source, source if _is_common_syntax(source) else None)
    except (regex.error, RecursionError, OverflowError) as error:
        raise ValueError(
            f"this is not a regular expression: {error}; escape any literal mark with \\"
        ) from None
    try:
        matches_empty = pattern.expression.match(b"", timeout=TIMEOUT)
    except (TimeoutError, MemoryError):
        raise ValueError("this pattern never finishes; have it match something before it recurses") from None
    if matches_empty:
        raise ValueError("this pattern matches empty text, so it would match everything; use + in place of *")
    return pattern


def _unrolled(source: str) -> int:
    """About how many items `regex` makes of it, since that writes out the least count of each repeat."""
    groups, last = [0], 0
    for token, count in re.findall(r"(?s)(\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\{(\d+),?\d*\}|.)", source):
        if token == "(":
            groups.append(0)
        elif count:
            groups[-1] += last * max(0, int(count) - 1)
        else:
            last = groups.pop() if token == ")" and len(groups) > 1 else 1
            groups[-1] += last
    return sum(groups)


def _is_common_syntax(source: str) -> bool:
    try:
        with warnings.catch_warnings(action="error"):
            re.compile(source.encode())
    except (re.error, Warning):
        return False
    return not _READ_DIFFERENTLY.search(source)
