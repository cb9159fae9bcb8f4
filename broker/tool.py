"""For tool authors. Every tool can `import egress_tool`, which is this file. It needs only Python 3.9."""

from __future__ import annotations

import contextlib
import json
import math
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import Any

_CODE_MEMBERS = ("code", "type", "status", "error_code", "errorCode", "__type")


class Failure(Exception):
    """Raise it to fail a call. The caller learns all but `message`, which goes to the audit log."""

    def __init__(
        self,
        message: str,
        status: int | None = None,
        code: str | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.retry_after = status, code, retry_after


def retry_after(headers: Mapping[str, str]) -> float | None:
    """Seconds, from `retry-after-ms`, or from `retry-after` as a number or a date (RFC 9110 10.2.3)."""
    values = {name.lower(): value for name, value in headers.items()}
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with contextlib.suppress(KeyError, ValueError):
            if 0 <= (seconds := float(values[name]) * unit) < math.inf:
                return seconds
    with contextlib.suppress(ValueError, OverflowError):
        if date := parsedate_tz(values.get("retry-after", "")):
            return max(0, mktime_tz(date) - time.time())
    return None


def _code_in(body: bytes) -> str | None:
    """Where Stripe, OpenAI, Anthropic, Google, Slack, OAuth, GraphQL and AWS each put theirs."""
    try:
        top = json.loads(body)
        error = top.get("error") or (top.get("errors") or [None])[0]
    except (ValueError, AttributeError, LookupError, TypeError, RecursionError):
        return None
    if isinstance(error, str) and " " not in error:
        return error
    places = [place for place in (error, top) if isinstance(place, dict)]
    codes = (place.get(member) for place in places for member in _CODE_MEMBERS)
    return next(
        (code.rpartition("#")[2] for code in codes if isinstance(code, str) and not code.isdigit()), None
    )


def failure_from(response: Any) -> Failure:
    """Of a provider's failed response: urllib's `HTTPError`, or a response of requests or httpx."""
    whole = hasattr(response, "status_code")
    status, body = (response.status_code, response.content) if whole else (response.status, response.read())
    text = body[:2000].decode(errors="replace")
    return Failure(
        f"the provider answered {status}: {text}", status, _code_in(body), retry_after(response.headers)
    )


def serve(tool: Callable[[Any], Any]) -> None:
    """Gives `tool` the call's input, and reports what it returns or raises. What it prints is logged."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            result = json.dumps(
                {"success": True, "output": tool(json.load(sys.stdin.buffer))}, allow_nan=False
            )
    except Exception as error:
        if not isinstance(error, Failure):
            traceback.print_exc()
        failure = error if isinstance(error, Failure) else Failure(repr(error))
        details = {"status": failure.status, "code": failure.code, "retryAfter": failure.retry_after}
        result = json.dumps({"success": False, "error": {"message": str(failure), **details}})
    print(result)
