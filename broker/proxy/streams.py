"""What an exchange needs from either side of a request, whatever the HTTP version."""

from typing import Protocol

from mitmproxy import http

from broker.chain.messages import Fields
from broker.chain.review import Outbound
from broker.codes import Code, Denial
from broker.proxy.link import Link


class Interrupted(Denial):
    """The upstream gave no response, in a way that may allow another attempt."""

    def __init__(
        self, reason: str, *, unprocessed: bool = False, wants_http1: bool = False, wants_http2: bool = False
    ) -> None:
        super().__init__(Code.EGRESS_FAILED, reason)
        self.unprocessed = unprocessed or wants_http2  # the upstream is known not to have acted on it
        self.wants_http1 = wants_http1
        self.wants_http2 = wants_http2


class Receiver(Protocol):
    """Hears one side of a request. None of these raises."""

    def on_data(self, data: bytes) -> None: ...

    def on_end(self, trailers: Fields | None) -> None: ...

    def on_failure(self, error: BaseException) -> None: ...

    def on_drained(self) -> None:
        """The stream that this receiver listens to can take more."""


class ResponseReceiver(Receiver, Protocol):
    def on_head(self, response: http.Response) -> None: ...


class Stream(Protocol):
    @property
    def congested(self) -> bool: ...

    def send(self, data: bytes, end: bool = False, trailers: Fields | None = None) -> None: ...

    def pause(self, paused: bool) -> None:
        """Asks the peer to stop sending. What is already on its way still arrives."""

    def cut(self) -> None:
        """Ends the stream so that the peer cannot take it as complete."""

    def take_over(self) -> Link:
        """The connection, after a 101."""


class ClientStream(Stream, Protocol):
    def inform(self, response: http.Response) -> None:
        """Sends an interim response."""

    def respond(
        self, response: http.Response, data: bytes, end: bool, trailers: Fields | None = None
    ) -> None: ...


class UpstreamStream(Stream, Protocol):
    def request(self, outbound: Outbound, data: bytes, end: bool) -> None: ...
