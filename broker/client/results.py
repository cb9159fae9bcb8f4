"""What goes into a call, and what comes out."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Run:
    tools: Sequence[str]
    user: str | None = None
    turn: str | None = None
    grant: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class ToolResult:
    """A result, a tool's failure, or a request that is `pending` a person's decision."""

    output: Any
    code: str | None = None
    message: str | None = None
    pending: dict[str, Any] | None = None
    details: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, answer: dict[str, Any]) -> "ToolResult":
        error, message, pending = map(answer.get, ("error", "message", "pending"))
        return cls(answer["output"], error, message, pending, answer["metadata"])

    @property
    def is_error(self) -> bool:
        return self.code is not None

    @property
    def call_id(self) -> str | None:
        return self.details.get("callId")

    @property
    def retry_after(self) -> float | None:
        return self.details.get("retryAfter")

    @property
    def text(self) -> str:
        """For the model. It has nothing that is meant only for the operator."""
        if self.pending:
            return "The action has not been carried out. It is waiting for a person's approval."
        output = self.output if isinstance(self.output, str) else json.dumps(self.output, ensure_ascii=False)
        if not self.code:
            return output
        parts = [f"{self.code}: {self.message}"]
        if said := [str(self.details[key]) for key in ("status", "providerCode") if key in self.details]:
            parts.append(f"The provider answered {' '.join(said)}.")
        if self.retry_after is not None:
            parts.append(f"Wait {self.retry_after} seconds before another try.")
        return " ".join([*parts, output] if self.output else parts)


@dataclass(frozen=True)
class BatchResult:
    """Here every failure is data, so that one node's does not hide the others' results."""

    failed_nodes: int
    errors: list[str]
    results: dict[str, ToolResult]
    pending: list[str]  # the nodes that wait for a person
