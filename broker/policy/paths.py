"""Path patterns. Servers disagree on how to read a path, so `allow` takes one reading and `deny` all."""

import re
from collections.abc import Iterable, Sequence
from urllib.parse import unquote

_PARAMETERS = re.compile(r";[^/]*")
_SLASHES = re.compile(r"//+")
_DOT_SEGMENT = re.compile(r"/\.\.?\s*(?:/|\Z)")
_ENDINGS = re.compile(r"[\0?#].*", re.DOTALL)
_HAS_OTHER_READINGS = re.compile(r"[%\\;]|//")
_BETWEEN_PATTERNS = re.compile(r"(?<![\s,])[\s,]++(?=/|\Z)")
INVISIBLE = re.compile(r"[\xad\u200b-\u200f\u2060\ufeff]")


def _decode(text: str) -> str:
    return unquote(text, errors="surrogateescape")


def literal_reading(path: str) -> str:
    """Escapes decoded, except that `%2F` stays inside its segment."""
    if "%" not in path:
        return path
    return "/".join(_decode(segment).replace("%", "%25").replace("/", "%2F") for segment in path.split("/"))


def all_readings(path: str) -> set[str]:
    """What some server may take the path for: decoded up to three times, cut short at a decoded
    delimiter, with `\\` as `/`, without `;parameters`, and with runs of slashes merged."""
    readings = {path}
    if _HAS_OTHER_READINGS.search(path):
        readings.add(literal_reading(path))
        for _ in range(3):
            readings |= {_decode(reading) for reading in readings}
        readings |= {_ENDINGS.sub("", reading) for reading in readings}
        readings |= {reading.replace("\\", "/") for reading in readings}
        readings |= {_PARAMETERS.sub("", reading) for reading in readings}
        readings |= {_SLASHES.sub("/", reading) for reading in readings}
    return readings


def has_dot_segment(readings: Iterable[str]) -> bool:
    return any(map(_DOT_SEGMENT.search, readings))


def check_pattern(pattern: str) -> str:
    if not pattern.startswith("/"):
        raise ValueError(f"a path starts with a slash; write /{pattern}")
    if "?" in pattern or "#" in pattern:
        raise ValueError("paths are matched without the query or fragment; leave it out")
    if any("**" in segment and segment != "**" for segment in pattern.split("/")):
        raise ValueError("** stands for whole segments; write it as in /files/**/*.json")
    if has_dot_segment([pattern]):
        raise ValueError("a path with a . or .. segment is always denied; write the path that it leads to")
    return pattern


def with_what_is_meant(patterns: Sequence[str]) -> tuple[str, ...]:
    """For a deny rule, which a stray comma or a pasted space must not turn off."""
    parts = (part for pattern in patterns for part in _BETWEEN_PATTERNS.split(INVISIBLE.sub("", pattern)))
    return tuple(dict.fromkeys([*patterns, *filter(None, parts)]))


def compile_patterns(patterns: Iterable[str], *, deny: bool) -> re.Pattern[str]:
    """One expression for `fullmatch`. A deny pattern ignores case and a final slash."""
    sources = (literal_reading(pattern) for pattern in patterns)
    if deny:
        either = "|".join(_translate(source.rstrip("/"), deny) for source in sources)
        return re.compile(f"(?:{either})/?", re.IGNORECASE)
    return re.compile("|".join(_translate(source, deny) for source in sources))


def both(one: re.Pattern[str], other: re.Pattern[str]) -> re.Pattern[str]:
    """Of two expressions for allowing."""
    return re.compile(rf"(?=(?:{one.pattern})\Z)(?:{other.pattern})")


def _translate(pattern: str, deny: bool) -> str:
    runs = [""]
    for segment in pattern.split("/")[1:]:
        if segment == "**":
            runs.append("")
        elif segment == "*" and not deny:
            runs[-1] += "/[^/]++"  # not empty: a server that merges slashes would see another path
        else:
            runs[-1] += "/" + _with_gaps([re.escape(part) for part in segment.split("*")], "[^/]", "")
    return _with_gaps(runs, "(?:/[^/]*+)", "(?![^/])")


def _with_gaps(parts: list[str], gap: str, boundary: str) -> str:
    """Inner parts commit to their earliest match, which loses no match and rules out backtracking."""
    if len(parts) == 1:
        return parts[0]
    inner = "".join(f"(?>{gap}*?{part}{boundary})" for part in parts[1:-1])
    return f"{parts[0]}{inner}{gap}*{parts[-1]}"
