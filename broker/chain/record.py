"""The audit record of a finished request."""

import re
import time
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from broker.chain.review import Review
from broker.codes import Denial
from broker.scan.small import SmallSearch

FAILED = "Governed vendor tool execution failed"
MAX_REASON = 512
MAX_PATH = 2048

type Mask = Callable[[str], str]


@lru_cache(maxsize=1)
def _second(epoch: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(epoch))


def _host_as_sent(review: Review) -> str:
    data = review.flow.request.data
    sent = (
        review.tunnel.authority
        if review.tunnel
        else data.authority or review.request_values.get(b"host", b"")
    )
    return sent.decode(errors="replace")


def _masked(review: Review, mask: Mask, method: str, host: str, path: str, reason: str) -> tuple[str, ...]:
    sent_host = _host_as_sent(review)  # in lower case, a token has lost its shape
    if mask(together := f"{method} {sent_host} {path}") != together:
        method, path = mask(method), mask(path)
        if (masked := mask(sent_host)) != sent_host:
            reason = reason.replace(host, host := re.sub(r":\d+$", "", masked).lower())
    return method, host, path, reason and mask(reason)


def audit_record(review: Review, denial: Denial | None, execution_id: str) -> dict[str, Any]:
    data, notes = review.flow.request.data, review.notes
    scheme, host, port, _ = review.target or (None, _host_as_sent(review), None, None)
    method = data.method.decode(errors="replace")
    path = data.path.partition(b"?")[0].decode(errors="replace")
    # An allowed request with no findings has been searched through its encodings already.
    searched = not (denial or review.answered_by or (notes and notes.keys() != {"stamped"}))
    if not (searched and review.head_is_clean):
        scanner = review.snapshot.scanner
        mask = scanner.mask if searched else SmallSearch(scanner, scanner.everything).conceal
        method, host, path, reason = _masked(
            review, mask, method, host, path, denial.reason if denial else ""
        )
    began = data.timestamp_start
    record = {
        "time": f"{_second(int(began))}.{int(began % 1 * 1000):03d}Z",
        "requestId": review.flow.id,
        "executionId": execution_id,
        "decision": "deny" if denial else "allow",
        "rule": review.rule or None,
        "method": method[:32],
        "scheme": scheme,
        "host": host[:255],
        "port": port,
        "path": path[:MAX_PATH],
        "status": review.status,
        "requestBytes": review.request_inspection.size,
        "responseBytes": review.response_bytes,
        "durationMs": int((time.monotonic() - review.started) * 100_000) / 100,
        "credentials": review.credentials,
        **notes,
    }
    if review.overrides:
        record["overrides"] = list(review.overrides)
    if review.answered_by:
        record["answeredBy"] = review.answered_by
    if denial:
        record |= {
            "message": FAILED,
            "code": denial.code.text,
            "childExecId": review.flow.id,
            "executionTier": "proxy",
            "planeReason": reason[:MAX_REASON],
            "sent": review.sent,
        }
    return record
