"""A call and its answer, as the control API and `egress-broker call` spell them."""

import hashlib
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field

from broker.codes import Code, Denial
from broker.host.messages import LINE, Body
from broker.observe.masking import masked_reason

MAX_BATCH = 100
MAX_DEPTH = 64
SHOWN_BYTES = 2048  # of a held request's body
MAX_ID = 200

_Text = Annotated[str, Meta(pattern=LINE, min_length=1, max_length=MAX_ID)]
_Name = Annotated[
    str, Meta(pattern=r"^[A-Za-z0-9_.-]{1,64}/[A-Za-z0-9_.-]{1,64}$(?!\n)", description="EXTENSION/NAME")
]


class Run(Body):
    tools: Annotated[list[_Text], Meta(description="What it may call: EXTENSION/NAME, with * for any text.")]
    user: _Text | None = None
    turn: _Text | None = None
    grant: Annotated[_Text, Meta(description="An execution grant, which the call spends.")] | None = None


class Call(Body, kw_only=True):
    """It names exactly one of `tool`, `cli` and `hook`."""

    id: Annotated[_Text, Meta(description="With it, the call can be repeated safely.")] | None = None
    tool: _Name | None = None
    cli: _Name | None = None
    hook: _Name | None = None
    input: Any = field(default_factory=dict)
    idempotency_key: Annotated[_Text, Meta(description="For the tool to pass on.")] | None = None
    run: Run

    def __post_init__(self) -> None:
        if sum(map(bool, (self.tool, self.cli, self.hook))) != 1:
            raise ValueError("give exactly one of `tool`, `cli` and `hook`")

    @property
    def target(self) -> str:
        return self.tool or self.cli or self.hook or ""

    @property
    def extension(self) -> str:
        return self.target.partition("/")[0]

    @property
    def name(self) -> str:
        return self.target.partition("/")[2]

    def digest(self) -> str:
        """Of all that decides its answer, or says whose that is."""
        parts = [
            self.tool,
            self.cli,
            self.hook,
            self.input,
            self.idempotency_key,
            self.run.user,
            self.run.turn,
        ]
        return hashlib.sha256(msgspec.json.encode(parts, order="sorted")).hexdigest()


class Batch(Body):
    calls: Annotated[dict[_Text, Call], Meta(max_length=MAX_BATCH, description="By node id.")]


class Decision(Body):
    approve: bool
    request: Annotated[_Text, Meta(description="That of `pending`, which is what the person was shown.")]


class Classification(Body):
    level: _Text


class Pending(Struct, rename="camel"):
    """A destructive request that waits for a person. The command chose its text."""

    request: str
    method: str
    url: str
    body: Annotated[str, Meta(description=f"Its first {SHOWN_BYTES} bytes.")]
    body_bytes: int
    headers: Annotated[dict[str, str], Meta(description="All but those that vary from one run to the next.")]


class Details(Struct, rename="camel", omit_defaults=True):
    retryable: Annotated[bool, Meta(description="If `stored`, only as a new call.")]
    dispatched: Annotated[bool, Meta(description="The tool was started.")] = False
    stored: Annotated[bool, Meta(description="The call's id gives this answer again.")] = False
    call_id: str | None = None
    request_id: Annotated[str, Meta(description="Of its audit record.")] = ""
    retry_after: int | None = None
    status: Annotated[int, Meta(description="The provider's.")] | None = None
    provider_code: str | None = None
    reason: Annotated[str, Meta(description="For the operator, if the tool had no hand in it.")] | None = None


class Answer(Struct, omit_defaults=True):
    success: bool
    output: Any
    metadata: Details
    error: str | None = None
    message: str | None = None
    pending: Pending | None = None

    @classmethod
    def refusal(cls, denial: Denial, *, dispatched: bool = False, repeatable: bool = True) -> "Answer":
        reason = None if dispatched else masked_reason(denial)[:8192]
        details = Details(
            denial.retryable(repeatable), dispatched, retry_after=denial.retry_after, reason=reason
        )
        return cls(False, {}, details, denial.code.text, denial.code.message)

    @property
    def status(self) -> int:
        return Code.parse(self.error).status if self.error else 202 if self.pending else 200


class Summary(Struct, rename="camel"):
    failed_nodes: int
    errors: Annotated[list[str], Meta(description="Each is `NODE: CODE`.")]
    results: dict[str, Answer]
    pending: Annotated[list[str], Meta(description="The nodes that wait for a person.")]


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        holders = [each for each in level if isinstance(each, dict | list)]
        level = [item for each in holders for item in (each.values() if isinstance(each, dict) else each)]
    return any(isinstance(each, dict | list) for each in level)
