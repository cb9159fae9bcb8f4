"""The bodies of the control API. Its OpenAPI document is made from these."""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from broker.host.grants import Budgets

type State = Literal["waiting", "ready", "cancelled", "crashed", "destroying"]

LINE = r"^[^\x00-\x1f\x7f]*$(?!\n)"
_FILE = r"^/[^\x00-\x1f\x7f]*[^\x00-\x1f\x7f/.]$(?!\n)"


def timestamp(epoch: float | None = None) -> str:
    moment = datetime.now(UTC) if epoch is None else datetime.fromtimestamp(epoch, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


class Body(Struct, rename="camel", forbid_unknown_fields=True):
    pass


class NewSandbox(Body):
    listen: Annotated[
        str, Meta(description="unix:PATH, vsock:CID:PORT, or IP:PORT. Port 0 picks a free one.")
    ]
    allow_client: Annotated[
        list[str],
        Meta(description="Ranges that may connect by TCP. With none, a listener off loopback gets a token."),
    ] = []
    proxy_url: Annotated[
        str,
        Meta(
            pattern=LINE,
            description="The broker as the guest sees it. Default: the TCP address, or the relay's.",
        ),
    ] = ""
    ca_path: Annotated[str, Meta(pattern=_FILE, description="Where the guest will keep caPem.")] = (
        "/etc/egress-broker/ca.pem"
    )


class NewGrant(Body):
    policy: Annotated[
        str, Meta(description="YAML text. It has no `network` and no `from`, and includes only presets.")
    ] = ""
    artifact: Annotated[
        str,
        Meta(pattern="^([0-9a-f]{64})?$", description="In place of `policy`: the extension that it is for."),
    ] = ""
    secrets: Annotated[dict[str, str], Meta(description="Values by credential name.")] = {}
    expires_in: Annotated[
        float, Meta(gt=0, le=86400, description="Seconds within which it must be installed.")
    ] = 60
    execution_id: Annotated[
        str, Meta(pattern=LINE, max_length=200, description="For records. Default: random.")
    ] = ""
    budgets: Budgets = field(default_factory=Budgets)


class Installation(Body):
    grant: Annotated[str, Meta(max_length=200, description="The grant's id.")]


class IssuedGrant(Struct, rename="camel"):
    id: Annotated[str, Meta(description="Whoever holds it can redeem the grant.")]
    execution_id: str
    expires_at: str


class Usage(Struct, rename="camel", kw_only=True):
    id: str
    pid: int
    execution_id: str | None
    created_at: str
    requests: Annotated[int, Meta(description="Those that have ended, denied ones included.")]
    request_bytes: int
    response_bytes: int
    denials: Annotated[dict[str, int], Meta(description="Counts by code.")]


class SandboxState(Usage, kw_only=True):
    state: State
    listen: Annotated[str, Meta(description="The address as bound.")]
    env: Annotated[dict[str, str], Meta(description="For the guest. Placeholders join it with the grant.")]


class CreatedSandbox(SandboxState, kw_only=True):
    ca_pem: Annotated[str, Meta(description="The certificate that the guest must trust.")]
    ca_p12: Annotated[bytes, Meta(description="The same as a Java trust store, to put beside it as ca.p12.")]


class Receipt(Usage, kw_only=True):
    """Given only once the worker, its socket and its grants are shown to be gone."""

    state: Literal["destroyed"]
    crashed: bool
    complete: Annotated[
        bool, Meta(description="False if the worker had to be killed, so requests may be missing.")
    ]
    destroyed_at: str
    audit_head: Annotated[
        str, Meta(description="The hash of the audit log's last record, for `audit verify --head`.")
    ]


class Sandboxes(Struct):
    sandboxes: list[SandboxState]


class Revoked(Struct):
    revoked: Literal[True]


class FailureDetails(Struct, rename="camel"):
    retryable: bool
    reason: Annotated[str, Meta(description="For the operator. Do not show it to a sandbox.")]


class Failure(Struct):
    success: Literal[False]
    output: dict[str, Any]
    error: str
    message: str
    metadata: FailureDetails
