"""What the chain knows about one request. Addons reach it from the flow with `review_of`."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from mitmproxy import http
from msgspec import Struct

from broker.chain.inspection import Inspection, Inspector, Post, SlowInspector
from broker.chain.messages import SAFE_METHODS, Fields
from broker.chain.snapshot import Snapshot
from broker.chain.spool import Spool
from broker.codes import Code
from broker.credentials.placeholders import Escape, Spot
from broker.policy.hosts import Target
from broker.policy.model import Credential, Limits, Policy, Terms
from broker.scan.findings import Edit

if TYPE_CHECKING:
    from broker.chain.stages import Stages


class Tunnel(NamedTuple):
    """The CONNECT request and TLS handshake that a request arrived inside."""

    authority: bytes
    fields: Fields
    tls: bool = False
    sni: str | None = None


class Outbound(Struct, frozen=True):
    """The request as it leaves, secrets included. Never log it. `fields` has no Host."""

    method: bytes
    scheme: bytes
    authority: bytes
    path: bytes
    fields: Fields
    body: Callable[[], Iterator[bytes]] | None  # each call starts over; None if empty or streamed
    trailers: Fields | None


@dataclass(slots=True, eq=False, repr=False)
class Review:
    flow: http.HTTPFlow
    tunnel: Tunnel | None
    snapshot: Snapshot
    policy: Policy
    limits: Limits
    stages: "Stages"
    body: Spool
    started: float = field(default_factory=time.monotonic)

    # Set by the host.
    websocket: bool = False
    streaming: bool = False  # the request body goes message by message, after the head has been judged
    addresses: Sequence[str] = ()  # empty if a parent proxy resolves the name
    sent: bool = False  # the request may have reached the upstream
    status: int = 0
    response_bytes: int = 0

    # Set by the runner.
    stage: str = ""  # the addon that is running, or that denied
    answered_by: str = ""  # the addon that made the response itself
    request_values: dict[bytes, bytes] = field(init=False)  # header values by lower-case name
    response_values: dict[bytes, bytes] = field(init=False)
    request_inspection: Inspection = field(init=False)
    response_inspection: Inspection = field(init=False)

    # Set by the addons.
    bodiless: bool = False  # any body is denied, so none needs inspecting
    target: Target | None = None
    terms: Terms | None = None
    rule: str = ""
    overrides: tuple[str, ...] = ()  # the methods that a POST asks to be taken for
    has_effect: bool = False  # though its method may be a safe one
    hops: int = 0  # redirects that led here
    delay: float = 0.0  # seconds to wait, under `rate`
    emulated: Credential | None = None  # the one whose token endpoint this is
    wanted: dict[str, Credential] = field(init=False)  # those whose placeholders it holds
    paid: tuple[str, ...] = ()  # those of them whose budgets it has spent from
    credentials: list[str] = field(default_factory=list)  # those whose secrets it has been given
    signer: str = ""  # the one that holds AWS keys
    signature: bytes = b""
    head_has_placeholder: bool = False
    head_is_clean: bool = False  # every detector has searched it, and none found anything
    spots: Sequence[Spot] = ()  # the placeholders in the body, or in the current message
    redactions: Sequence[Edit] = ()  # the findings to take out of it
    escape: Escape | None = None  # how a secret is written there; None if it cannot be
    outbound: Outbound | None = None
    rewrite: Callable[[bytes], bytes] | None = None  # for the response's content, once it is scanned
    outbound_message: bytes = b""
    notes: dict[str, Any] = field(default_factory=dict)  # optional members of the audit record

    def allowed(self) -> tuple[Target, Terms]:
        """The destination and its terms, for any stage after `destination`."""
        return self.target, self.terms  # type: ignore[return-value]

    @property
    def is_safe_to_repeat(self) -> bool:
        return self.flow.request.data.method in SAFE_METHODS and not self.has_effect

    def would_deny(self, code: Code) -> None:
        """Notes what enforcement would have said. As with denials, the first gives the code."""
        self.notes.setdefault("wouldDeny", code.text)

    def dismantle(self) -> None:
        """Breaks its cycles, so that it is freed without the collector. Any later inspection raises."""
        del self.flow.egress_review  # type: ignore[attr-defined]
        del self.request_inspection.posts
        if hasattr(self, "response_inspection"):
            del self.response_inspection.posts

    def inspect_request(self, inspector: Inspector | SlowInspector, *, wire: bool = False) -> None:
        """Call from `requestheaders`."""
        self.request_inspection.posts.append(Post(self.stage, inspector, wire))

    def inspect_response(self, inspector: Inspector, *, wire: bool = False) -> None:
        """Call from `responseheaders`."""
        self.response_inspection.posts.append(Post(self.stage, inspector, wire))


# An attribute, because mitmproxy copies and saves `flow.metadata`.
review_of: Callable[[http.HTTPFlow], Review] = attrgetter("egress_review")
