"""Detectors that are one regular expression: those that policy authors write, and the opt-in ones."""

import contextlib
import importlib
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from broker.scan import engine
from broker.scan.findings import Finding, ScanError, fingerprint

MAX_SOURCE = 2000
MAX_UNROLLED = 250_000
_MAX_COPIED = 4 * MAX_UNROLLED
_LOOKAHEAD = 8  # the most that an expression with a `reach` may look past its match
TIMEOUT = 0.25  # seconds for one window of data; an ordinary pattern needs a hundredth of that

# Syntax that Hyperscan accepts but reads differently from `regex`. A NUL ends its expression, and a
# back-reference takes the flags of its group. With byte 14, a literal could pass for a record to mend.
_READ_DIFFERENTLY = re.compile(
    r"\{(?!\d+,?\d*\})|\\[vNZ0-9]|\[:|\(\?[a-zA-Z]*[xLuaV]|\(\?P=|[\0\x0e]|\\x0[eE]"
)
_IGNORES_CASE = re.compile(r"\(\?[a-zA-Z]*i[a-zA-Z]*\)(?!.*\(\?[a-zA-Z]*-)", re.DOTALL)  # from start to end
# Escapes, comments and sets are matched only so that a letter within one is passed over.
_LETTERS = re.compile(r"\\.|\(\?#[^)]*|\[\^?\]?(?:\\.|[^\]\\])*\]|[^\x00-\x7f]", re.DOTALL)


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
                triggers = engine.Triggers([(gate, engine.APPROXIMATE | engine.ONCE * (not reach))], 2**20)
                self._gate = None if triggers.lead else triggers  # `^` cannot match after a lead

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
        for _, end in sorted(hits):  # Hyperscan promises no order
            if not stretches or end - self._reach > stretches[-1][1]:
                stretches.append([max(0, end - self._reach), 0])
            stretches[-1][1] = end + self._reach + _LOOKAHEAD
        return stretches


def author_pattern(name: str, source: str) -> Pattern:
    import regex

    if len(source) > MAX_SOURCE:
        raise ValueError(f"a pattern may have up to {MAX_SOURCE} characters; split it into several")
    if "\b" in source:
        raise ValueError(r"inside double quotes, YAML reads \b as a backspace; use single quotes")
    if regex.search(r"\[[^\]]*[^\x00-\x7f]|[^\x00-\x7f][?*+{]|\\[pP]\{", source):
        raise ValueError("patterns match UTF-8 bytes; write non-ASCII letters as a group, as in (ä|ö)+")
    try:
        _check_size(source)
        source = _with_both_cases(source)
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


def _with_both_cases(source: str) -> str:
    """In bytes, (?i) knows only ASCII."""

    def either(match: re.Match[str]) -> str:
        cases = sorted({match[0], match[0].lower(), match[0].upper()})
        return f"(?:{'|'.join(cases)})" if len(cases) > 1 and len(match[0]) == 1 else match[0]

    return _LETTERS.sub(either, source) if _IGNORES_CASE.match(source) else source


def _check_size(source: str) -> None:
    counted, copied = _unrolled(_parse(source))
    if counted > MAX_UNROLLED:
        raise ValueError(f"its counts in braces multiply to more than {MAX_UNROLLED}; make them smaller")
    if copied > _MAX_COPIED:
        raise ValueError(f"its nested repeats multiply to more than {_MAX_COPIED} items; nest fewer")


def _parse(source: str) -> Any:
    """With the private parser of `regex`, since any other would disagree on comments, spaces or sets."""
    core: Any = importlib.import_module("regex._regex_core")
    flags = 0
    while True:
        text = core.Source(source.encode())
        info = core.Info(flags, text.char_type)
        info.guess_encoding = core.ASCII
        text.ignore_space = bool(info.flags & core.VERBOSE)
        text.use_unicode_space(bool(info.flags & core.VERSION1))
        try:
            return core._parse_pattern(text, info)
        except core._UnscopedFlagSet:  # it applies to what came before it too
            flags = info.global_flags


def _unrolled(node: Any) -> tuple[int, int]:
    """Its items times their least counts, and about how many nodes `regex` makes of it.

    That writes out the least count of each repeat and then one more, so even `+` doubles what it holds.
    """
    fields = (value for name, value in vars(node).items() if not name.startswith("_"))
    members = (each if isinstance(each, list | tuple) else [each] for each in fields)
    parts = [_unrolled(part) for member in members for part in member if hasattr(part, "get_firstset")]
    least, is_set = getattr(node, "min_count", 0), type(node).__name__.startswith("Set")
    counted = 1 if is_set or not parts else sum(count for count, _ in parts)
    return counted * max(1, least), 1 + sum(copies for _, copies in parts) * (least + 1)


def _is_common_syntax(source: str) -> bool:
    try:
        with warnings.catch_warnings(action="error"):
            re.compile(source.encode())
    except (re.error, Warning):
        return False
    return not _READ_DIFFERENTLY.search(source)
