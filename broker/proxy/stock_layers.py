"""Keeps stock mitmproxy to HTTP, and puts envelopes in place of its HTML error pages."""

from collections.abc import Callable

from mitmproxy.proxy import commands, events, layer, layers
from mitmproxy.proxy.context import Context
from mitmproxy.proxy.layers.http import HTTPMode
from mitmproxy.proxy.layers.http._events import RequestProtocolError, ResponseData, ResponseHeaders
from mitmproxy.proxy.layers.http._http1 import Http1Server

from broker.chain.messages import MAX_HEAD_BYTES
from broker.codes import Code, Denial

type Refuse = Callable[[Context, Denial], bytes]


def police(choice: layer.NextLayer, refuse: Refuse) -> None:
    """Adjusts the layer that mitmproxy has chosen."""
    chosen, context = choice.layer, choice.context
    if chosen is None:
        return
    while isinstance(chosen, layers.ServerTLSLayer | layers.ClientTLSLayer):
        chosen = chosen.child_layer
    if isinstance(chosen, layer.NextLayer):
        return  # asked again once there is plain text
    if not isinstance(chosen, layers.HttpLayer):  # DNS on port 53, for one
        context.layers.remove(chosen)
        chosen = choice.layer = layers.HttpLayer(context, HTTPMode.transparent)
    if context.client.alpn != b"h2":
        chosen.connections[context.client] = _Http1(context.fork(), refuse)


class _Http1(Http1Server):
    def __init__(self, context: Context, refuse: Refuse) -> None:
        super().__init__(context)
        self._refuse = refuse
        self._failed = False

    def _handle_event(self, event: events.Event) -> layer.CommandGenerator[None]:
        if self._failed:
            return
        results: list[commands.Command] = []
        try:
            results.extend(super()._handle_event(event))  # this layer never waits for a reply
            denial = self._fault(event, results)
        except NotImplementedError:
            denial = Denial(Code.EGRESS_PROTOCOL_INVALID, "stock mitmproxy cannot read HTTP/1 trailers")
        if denial is None:
            yield from results
            return
        self._failed = True
        yield commands.SendData(self.conn, self._refuse(self.context, denial))
        yield commands.CloseConnection(self.conn)

    def _fault(self, event: events.Event, results: list[commands.Command]) -> Denial | None:
        if isinstance(event, ResponseHeaders | ResponseData | events.ConnectionClosed):
            return None
        if len(self.buf) > MAX_HEAD_BYTES and self.state == self.read_headers:
            return Denial(Code.REQUEST_TOO_LARGE, f"the head is larger than {MAX_HEAD_BYTES} bytes")
        for command in results:
            page = command.data if isinstance(command, commands.SendData) else b""
            if page.startswith(b"HTTP/1.1 413"):
                return Denial(Code.REQUEST_TOO_LARGE, "the body is over mitmproxy's body_size_limit")
            if page.startswith(b"HTTP/") or isinstance(getattr(command, "event", None), RequestProtocolError):
                return Denial(Code.EGRESS_PROTOCOL_INVALID, "mitmproxy could not read the request")
        return None
