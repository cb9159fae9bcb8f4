"""A client for the control API of `egress-broker host`."""

from broker.client.blocking import Client
from broker.client.errors import (
    AuthError,
    BrokerError,
    CancelledError,
    ConfigurationError,
    ConnectionError,
    NotConnectedError,
    NotFoundError,
    QuotaError,
    RateLimitError,
    ValidationError,
)
from broker.client.results import BatchResult, Run, ToolResult
from broker.client.routes import AsyncClient
from broker.client.views import View

__all__ = [
    "AsyncClient",
    "AuthError",
    "BatchResult",
    "BrokerError",
    "CancelledError",
    "Client",
    "ConfigurationError",
    "ConnectionError",
    "NotConnectedError",
    "NotFoundError",
    "QuotaError",
    "RateLimitError",
    "Run",
    "ToolResult",
    "ValidationError",
    "View",
]
