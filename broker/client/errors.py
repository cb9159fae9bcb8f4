"""Everything but a tool's own failure is one of these."""

from typing import Any

from broker.codes import Code


class BrokerError(Exception):
    """`status` is 0 if no answer came. `details` are the envelope's `metadata`, and are not for a model."""

    def __init__(
        self,
        code: str,
        message: str,
        status: int = 0,
        request_id: str | None = None,
        details: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(code, message, status, request_id, details)
        self.code, self.message, self.status, self.request_id = code, message, status, request_id
        self.details = details or {}

    def __str__(self) -> str:
        return f"{self.code}: {self.details.get('reason') or self.message}"

    @property
    def retry_after(self) -> float | None:
        return self.details.get("retryAfter")


class AuthError(BrokerError):
    """The token is wrong, or the run may not do this."""


class ValidationError(BrokerError):
    pass


class NotFoundError(BrokerError):
    pass


class RateLimitError(BrokerError):
    pass


class QuotaError(BrokerError):
    """A budget is spent, and waiting will not refill it."""


class NotConnectedError(BrokerError):
    """The tool is not set up, or has no account to act as."""


class ConnectionError(BrokerError):
    """No answer came, so the request may or may not have been carried out."""


class ConfigurationError(BrokerError):
    """Of this client, or of an extension."""


class CancelledError(BrokerError):
    pass


_BY_STATUS = {401: AuthError, 403: AuthError, 404: NotFoundError, 410: NotFoundError, 429: RateLimitError}
_BY_CODE = {
    **{code.text: ConfigurationError for code in Code if code.group == Code.CLI_INVALID_INPUT.group},
    Code.ARTIFACT_HASH_MISMATCH.text: ConfigurationError,
    Code.CLI_INVALID_INPUT.text: ValidationError,
    Code.CLI_IDENTITY_NOT_CONFIGURED.text: NotConnectedError,
    Code.CAPABILITY_NOT_CONFIGURED.text: NotConnectedError,
    Code.EGRESS_BUDGET_EXHAUSTED.text: QuotaError,
    Code.CANCELLED.text: CancelledError,
}


def kind_of(code: str, status: int) -> type[BrokerError]:
    return (
        _BY_CODE.get(code)
        or _BY_STATUS.get(status)
        or (ValidationError if 400 <= status < 500 else BrokerError)
    )
