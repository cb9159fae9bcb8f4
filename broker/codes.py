"""The catalogue of error codes, the exception that carries one, and the envelope that reports it."""

import math
from enum import Enum
from typing import Any, NamedTuple

_PROXY = "At the proxy"
_SANDBOX = "Sandboxes and grants"
_CALLS = "Tool calls"
_CLIS = "Command-line tools declared by an extension"
_ACTIONS = "Agent actions"


class _Entry(NamedTuple):
    group: str
    status: int
    may_retry: bool
    message: str
    trigger: str


class Code(Enum):
    """A stable error code. Its message is fixed, because whoever reads it may be hostile or a model."""

    # fmt: off
    EGRESS_DENIED = _Entry(_PROXY, 403, False,
        "The destination is not on the approved egress list for this connection.",
        "No allow rule covers the scheme, host, port, method and path.")
    DESTINATION_DENIED = _Entry(_PROXY, 403, False,
        "This destination cannot be reached from here.",
        "A deny rule matches, the address is not public, the URL is malformed or ambiguous, "
        "or CONNECT, SNI and `Host` name different places.")
    REDIRECT_DENIED = _Entry(_PROXY, 403, False,
        "The server redirected the request somewhere it may not go.",
        "The `Location` fails the policy, leaves https for http, changes host where that is forbidden, "
        "or is one hop too many.")
    HEADER_DENIED = _Entry(_PROXY, 403, False,
        "The request has a header that may not be sent.",
        "A header or trailer is on the forbidden list, which includes `proxy-*`.")
    UNKNOWN_CREDENTIAL_PLACEHOLDER = _Entry(_PROXY, 403, False,
        "The request uses a credential placeholder that is not defined.",
        "No secret is bound to the placeholder.")
    CREDENTIAL_PLACEMENT_DENIED = _Entry(_PROXY, 403, False,
        "The credential may not be used in that place or with that destination.",
        "A placeholder is outside its credential's `auth` or `hosts`, or its secret would travel in clear.")
    DLP_BLOCKED = _Entry(_PROXY, 403, False,
        "The request holds data that may not leave this environment.",
        "A bound secret, a detector or a pattern matched the request.")
    RESPONSE_SECRET_BLOCKED = _Entry(_PROXY, 403, False,
        "The response was withheld because it may hold a secret.",
        "A bound secret, a detector or a pattern matched the response, or it could not be decoded.")
    REQUEST_INVALID = _Entry(_PROXY, 400, False,
        "The request body is not acceptable for its method or encoding.",
        "GET or HEAD has a body, or the body's encoding is unknown or corrupt.")
    EGRESS_PROTOCOL_INVALID = _Entry(_PROXY, 400, False,
        "The connection did not carry well-formed HTTP.",
        "The sandbox sent broken framing or another protocol.")
    REQUEST_TOO_LARGE = _Entry(_PROXY, 413, False,
        "The request is larger than allowed.",
        "The head, the body, a message or the unpacked content is over its limit.")
    RESULT_TOO_LARGE = _Entry(_PROXY, 403, False,
        "The result is larger than allowed.",
        "A response, a message or a tool's result is over its limit.")
    EGRESS_BUDGET_EXHAUSTED = _Entry(_PROXY, 429, False,
        "No more requests are allowed for this execution.",
        "The global request budget, or the rule's, is spent.")
    EGRESS_TIMEOUT = _Entry(_PROXY, 504, True,
        "The request took too long.",
        "One request ran out of time, which includes waiting for its turn under `rate`.")
    EGRESS_FAILED = _Entry(_PROXY, 502, True,
        "The destination could not be reached or did not answer properly.",
        "DNS, the connection, TLS or the upstream's framing failed.")
    EGRESS_CANCELLED = _Entry(_PROXY, 503, False,
        "The request was abandoned before it finished.",
        "The client went away, or the broker shut down, with the request in flight.")
    TIMEOUT = _Entry(_PROXY, 504, True,
        "The execution has run past its deadline.",
        "The whole invocation outlived `deadline`.")
    CANCELLED = _Entry(_PROXY, 409, False,
        "The execution was cancelled.",
        "The parent execution was cancelled.")
    EGRESS_POLICY_UNAVAILABLE = _Entry(_PROXY, 503, True,
        "The egress policy is not available, so nothing can be sent.",
        "The policy could not be loaded.")
    DLP_POLICY_UNAVAILABLE = _Entry(_PROXY, 503, True,
        "The data protection rules could not be applied.",
        "The policy's `dlp` section could not be loaded, or a scan could not finish.")
    CONTEXT_INVALID = _Entry(_PROXY, 503, True,
        "A credential is not available.",
        "A secret could not be read, minted or bound.")
    UNAUTHORIZED = _Entry(_PROXY, 401, False,
        "The caller has not proved that it may use this broker.",
        "The token is missing or wrong, or the client's address is not allowed. "
        "The proxy answers 407 with a challenge.")
    EXECUTION_FAILED = _Entry(_PROXY, 500, False,
        "The operation failed unexpectedly.",
        "An exception was raised, or no other code fits.")

    BROKER_NOT_READY = _Entry(_SANDBOX, 503, True,
        "The broker is not ready for requests yet.",
        "The sandbox sent a request before its grant was installed.")
    EGRESS_UNAVAILABLE = _Entry(_SANDBOX, 503, True,
        "Outbound access is not available at the moment.",
        "The broker cannot be attached to the sandbox, cannot write its audit log, or is at capacity.")
    ISOLATION_UNAVAILABLE = _Entry(_SANDBOX, 503, True,
        "An isolated environment could not be provided.",
        "Creating the sandbox failed, or there is no room for another.")
    GRANT_UNAVAILABLE = _Entry(_SANDBOX, 404, False,
        "The grant does not exist or has been used.",
        "The single-use grant is unknown or was redeemed before.")
    GRANT_INVALID = _Entry(_SANDBOX, 422, False,
        "The grant is not valid.",
        "The grant did not pass validation.")
    GRANT_EXPIRED = _Entry(_SANDBOX, 410, False,
        "The grant has expired.",
        "The grant was not used before its expiry.")
    GRANT_TIMEOUT = _Entry(_SANDBOX, 504, True,
        "The grant could not be fetched in time.",
        "The store was too slow to hand over the grant.")
    GRANT_INSTALL_FAILED = _Entry(_SANDBOX, 500, True,
        "The grant could not be installed.",
        "Installation failed for a reason with no code of its own.")
    GRANT_STORE_UNAVAILABLE = _Entry(_SANDBOX, 503, True,
        "The grant store is not available.",
        "The store did not answer.")
    ALREADY_INVOKED = _Entry(_SANDBOX, 409, False,
        "This sandbox has already been used.",
        "A single-use sandbox got a second invocation or grant.")
    CLEANUP_FAILED = _Entry(_SANDBOX, 500, False,
        "Clean-up could not be confirmed.",
        "There is no proof that the sandbox and its grants are gone.")

    NOT_SUPPORTED = _Entry(_CALLS, 404, False,
        "The extension does not provide that tool or hook.",
        "The archive lacks the tool or hook. For an optional hook, callers read this as an empty answer.")
    PROTOCOL_INVALID = _Entry(_CALLS, 400, False,
        "The tool did not follow the call protocol.",
        "A tool's request, result or log is badly framed or out of bounds.")
    ARTIFACT_HASH_MISMATCH = _Entry(_CALLS, 409, False,
        "The extension is not the one that was pinned.",
        "The archive does not hash to its pinned digest.")
    INVOCATION_BINDING_MISMATCH = _Entry(_CALLS, 409, False,
        "The grant was issued for a different extension.",
        "The invocation and its grant name different artifacts.")
    ATTESTATION_REQUIRED = _Entry(_CALLS, 503, True,
        "The environment could not prove its integrity.",
        "The launcher has no current evidence and must show some. No weaker launcher is tried.")
    MANAGED_EXECUTION_UNAVAILABLE = _Entry(_CALLS, 503, True,
        "Managed execution is not available.",
        "The same-machine tier did not answer.")
    PLATFORM_SDK_UNAVAILABLE = _Entry(_CALLS, 503, True,
        "The platform operations that this tool needs are not available.",
        "The tool declares `platformOperations` and there is no callback to give it. Nothing ran.")

    CLI_NOT_CONFIGURED = _Entry(_CLIS, 403, False,
        "The extension does not declare that command-line tool.",
        "The manifest's `clis` lacks the id.")
    CLI_INVALID_INPUT = _Entry(_CLIS, 400, False,
        "The input must be a list of arguments, with optional standard input.",
        "The input has another shape than `{args, stdin?}`.")
    CLI_ISOLATION_REQUIRED = _Entry(_CLIS, 403, False,
        "Command-line tools need stronger isolation than is available.",
        "The call reached a lower tier than CLIs require, by default a microVM.")
    CLI_IDENTITY_NOT_CONFIGURED = _Entry(_CLIS, 403, False,
        "The command-line tool needs an application identity.",
        "The CLI needs a service principal and has none.")
    CLI_NO_BINDABLE_CREDENTIAL = _Entry(_CLIS, 403, False,
        "The tool's credential cannot be bound to a destination.",
        "Only wildcard hosts could carry the credential, or `endpointEnv` has not exactly one endpoint.")
    CLI_QUERY_PARAM_CREDENTIAL = _Entry(_CLIS, 403, False,
        "A command-line tool's credential must travel in a header.",
        "The credential is set to travel in a query parameter.")
    CLI_INVALID_CREDENTIAL_HOSTS = _Entry(_CLIS, 403, False,
        "The tool's list of credential hosts is not valid.",
        "`credentialHosts` has a wildcard, a repeat, an ungranted host or a token-emulation host.")
    CLI_CREDENTIAL_HOSTS_REQUIRED = _Entry(_CLIS, 403, False,
        "The tool must say which hosts receive its credential.",
        "The extension lists several hosts of its own and no `credentialHosts`.")
    CLI_DISALLOWED_PREAMBLE_PLACEHOLDER = _Entry(_CLIS, 403, False,
        "The tool's preamble uses a placeholder that it may not.",
        "A placeholder in `bootstrap.preamble` is malformed or not in the permitted set.")

    EXEC_ACTION_CONFIRMATION_DECLINED = _Entry(_ACTIONS, 403, False,
        "A person declined this action.",
        "A destructive request was refused, so nothing was re-run or sent. A new call asks again.")
    CLI_CONFIRMATION_AFTER_WRITE = _Entry(_ACTIONS, 409, False,
        "The command had already made a change, so it cannot be re-run for approval.",
        "A destructive request came after a write by the same command. It is not sent and nobody is asked.")
    EXEC_ACTION_NOT_DISPATCHED = _Entry(_ACTIONS, 503, True,
        "The action was not sent.",
        "The turn's classification could not be read. A new call may work if the store was slow or down.")
    EXEC_ACTION_EXECUTION_GRANT_REQUIRED = _Entry(_ACTIONS, 403, False,
        "This action needs an execution grant.",
        "A classified call was made for a user in a run without an execution grant. Nothing was sent.")
    EXEC_ACTION_EFFECT_UNKNOWN = _Entry(_ACTIONS, 502, False,
        "The action may or may not have taken effect.",
        "The call may have reached the tool, and no result is on record.")
    POLICY_BLOCKED = _Entry(_ACTIONS, 403, False,
        "EGRESS_BLOCKED_BY_CLEARANCE: the destination is not cleared for what this turn has read.",
        "The endpoint is rated below the turn's classification.")
    FORBIDDEN = _Entry(_ACTIONS, 403, False,
        "This run may not do that.",
        "The run may not use the tool, or the tool's read-only check finds the resource out of reach.")
    CAPABILITY_NOT_CONFIGURED = _Entry(_ACTIONS, 403, True,
        "That capability is not set up here.",
        "The tool is not set up, or an unreviewed extension declares a CLI. "
        "Retryable only when looking up the account failed.")
    # fmt: on

    def __init__(self, group: str, status: int, may_retry: bool, message: str, trigger: str) -> None:
        self.group = group
        self.status = status
        self.may_retry = may_retry
        self.message = message
        self.trigger = trigger
        self.text = self.name if group == _ACTIONS else f"TOOL_VENDOR_{self.name}"

    def __str__(self) -> str:
        return self.text

    @classmethod
    def parse(cls, text: str) -> "Code":
        """The code spelled `text`. Anything outside the catalogue is EXECUTION_FAILED."""
        return _BY_TEXT.get(text, cls.EXECUTION_FAILED)


_BY_TEXT = {code.text: code for code in Code}


class Denial(Exception):
    """A refusal. The sandbox learns the code; only the operator sees the reason.

    `lasting` marks a cause that will not pass by itself, such as a bad certificate.
    """

    def __init__(
        self, code: Code | str, reason: str, *, lasting: bool = False, retry_after: float | None = None
    ) -> None:
        super().__init__(reason)
        self.code = code if isinstance(code, Code) else Code.parse(code)
        self.reason = str(reason)
        self.lasting = lasting
        self.retry_after = None if retry_after is None else math.ceil(retry_after)

    def retryable(self, repeatable: bool) -> bool:
        """`repeatable`: nothing was sent, or sending it again can do no harm."""
        return self.code.may_retry and repeatable and not self.lasting

    def envelope(self, repeatable: bool) -> dict[str, Any]:
        metadata: dict[str, Any] = {"retryable": self.retryable(repeatable)}
        if self.retry_after is not None:
            metadata["retryAfter"] = self.retry_after
        return {
            "success": False,
            "output": {},
            "error": self.code.text,
            "message": self.code.message,
            "metadata": metadata,
        }
