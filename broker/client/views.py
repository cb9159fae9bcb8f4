"""What hooks are shown. Only members that are known to be harmless keep their values."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

REDACTED = "[redacted]"
_HEADERS = {"content-length", "content-type", "retry-after", "x-egress-error", "x-egress-request-id"}
_OPAQUE = {"secrets", "env", "input", "output", "pending"}  # their keys are the user's, and may be anything
_TEXTS = {"tool", "cli", "hook", "tools", "turn", "error", "errors", "message", "state", "listen", "level"}
_TEXTS |= {"id", "callId", "requestId", "executionId", "artifact", "providerCode"}


@dataclass(frozen=True)
class View:
    """A copy of a request if `status` is None, and otherwise of its response."""

    method: str
    path: str
    attempt: int
    status: int | None
    headers: dict[str, str]
    body: Any


def _redact(value: Any, shown: set[str], key: str = "") -> Any:
    if key in _OPAQUE:
        return REDACTED
    if isinstance(value, Mapping):
        return {name: _redact(each, shown, name) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_redact(each, shown, key) for each in value]
    return REDACTED if isinstance(value, str) and key not in shown else value


def view_of(
    method: str, path: str, attempt: int, status: int | None, headers: Mapping[str, str], body: Any
) -> View:
    # Whoever holds a grant's id can use it.
    shown = _TEXTS - {"id"} if path.startswith("/v1/grants") else _TEXTS
    safe = {name.lower(): value if name.lower() in _HEADERS else REDACTED for name, value in headers.items()}
    return View(
        method, re.sub("(?<=^/v1/grants/).*", REDACTED, path), attempt, status, safe, _redact(body, shown)
    )
