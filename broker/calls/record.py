"""A call's audit record. It has a request's members, so that whatever reads a log can read this too."""

import time
from typing import Any

from broker.calls.messages import Answer, Call
from broker.chain.record import FAILED, MAX_REASON
from broker.host.messages import timestamp
from broker.scan.scanner import Scanner
from broker.scan.small import SmallSearch

_KEPT = 8192  # characters, from the end of a tool's log


def call_record(
    call: Call | None, answer: Answer, request_id: str, began: float, reason: str, tool_log: bytes
) -> dict[str, Any]:
    """`call` is None for a decision that started nothing."""
    scanner = Scanner((), {})
    conceal = SmallSearch(scanner, scanner.everything).conceal
    record: dict[str, Any] = {
        "time": timestamp(began),
        "requestId": request_id,
        "executionId": request_id,
        "decision": "deny" if answer.error else "allow",
        "method": "CALL" if call else "DECISION",
        "host": call.extension if call else "",
        "path": f"/{call.name}" if call else "",
        "status": answer.status,
        "durationMs": round((time.time() - began) * 1000, 2),
    }
    optional = {
        "callId": answer.metadata.call_id,
        "user": call and call.run.user,
        "turn": call and call.run.turn,
        "pending": answer.pending and answer.pending.request,
        # Masked with plenty to spare, so that the cut cannot leave the end of a token.
        "log": tool_log and conceal(tool_log[-4 * _KEPT :].decode(errors="replace"))[-_KEPT:],
    }
    if answer.error:
        record |= {
            "message": FAILED,
            "code": answer.error,
            "childExecId": request_id,
            "executionTier": "none",
            "planeReason": conceal(reason[: 4 * _KEPT] or answer.metadata.reason or "")[:MAX_REASON],
            "sent": answer.metadata.dispatched,
        }
    return record | {name: value for name, value in optional.items() if value}
