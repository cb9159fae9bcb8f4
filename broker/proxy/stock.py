"""Hosts the chain in stock mitmdump or mitmweb, with bodies buffered.

mitmproxy handles only the sandbox's side. The request goes upstream through the broker's own
exchange, and mitmproxy is refused every connection. So a hook that fails sends nothing, addresses
are pinned, and no flow that mitmproxy shows, saves or logs ever holds a secret.
"""

import asyncio
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from mitmproxy import connection, ctx, http
from mitmproxy.addonmanager import Loader
from mitmproxy.exceptions import OptionsError
from mitmproxy.net.http.http1 import assemble_response
from mitmproxy.proxy import layer, server_hooks
from mitmproxy.proxy.context import Context

from broker.chain import messages
from broker.chain.messages import Fields
from broker.chain.review import Tunnel
from broker.chain.runner import Chain
from broker.codes import Code, Denial
from broker.observe.masking import startup_failure
from broker.policy.addresses import all_loopback
from broker.policy.hosts import join_authority, listen_address
from broker.proxy import stock_layers, stock_options
from broker.proxy.access import Access
from broker.proxy.admin import Admin
from broker.proxy.exchange import Exchange
from broker.proxy.gateway import Gateway
from broker.proxy.link import Link
from broker.proxy.own_ports import OwnPorts

_OPTIONS: tuple[tuple[str, Any, object, str], ...] = (
    ("egress_policy", str, "", "The policy file."),
    ("egress_audit", str, "", "The audit log. Default: standard output."),
    ("egress_addons", Sequence[str], [], "Addon scripts to run inside the chain."),
    ("egress_admin", str, "", "HOST:PORT for /metrics, /healthz and /readyz."),
    ("egress_keep_last_policy", bool, False, "Keep the last good policy when a reload fails."),
)


class _Buffer:
    """A `ClientStream` that collects the response."""

    congested = False

    def __init__(self, request: http.Request) -> None:
        self.result: asyncio.Future[http.Response | None] = asyncio.get_running_loop().create_future()
        self._request = request
        self._pieces: list[bytes] = []

    def respond(
        self, response: http.Response, data: bytes, end: bool, trailers: Fields | None = None
    ) -> None:
        self._head = response.data
        self.send(data, end, trailers)

    def send(self, data: bytes, end: bool = False, trailers: Fields | None = None) -> None:
        self._pieces.append(data)
        if not end or self.result.done():
            return
        head, content, fields = self._head, b"", self._head.headers.fields
        if messages.has_body(self._request.data.method, head.status_code):
            content = b"".join(self._pieces)
        kept = tuple(trailers) if trailers and self._request.is_http2 else None
        began = head.timestamp_start
        self.result.set_result(
            http.Response(b"HTTP/1.1", head.status_code, head.reason, fields, content, kept, began, None)
        )

    def cut(self) -> None:
        self.result.set_result(None)

    def inform(self, response: http.Response) -> None:
        """mitmproxy cannot send interim responses."""

    def pause(self, paused: bool) -> None:
        """The request is all here already."""

    def take_over(self) -> Link:
        raise RuntimeError("upgrades are refused before they are sent")


class StockHost:
    name = "egress_broker"

    def __init__(self, assemble: Callable[..., Chain]) -> None:
        self._assemble = assemble
        self._own_ports = OwnPorts()
        self._gateway: Gateway | None = None
        self._tunnels: dict[str, Tunnel] = {}

    def load(self, loader: Loader) -> None:
        for option in _OPTIONS:
            loader.add_option(*option)

    def configure(self, updated: set[str]) -> None:
        if self._gateway:
            stock_options.check(ctx.options)
            if any(name.startswith(("egress_", "listen_")) for name in updated):
                raise OptionsError("restart mitmproxy to change that option")
        elif "egress_policy" in updated and "scripts" in updated:  # the first call lists every option
            try:
                self._start()
            except (Denial, OptionsError, OSError, ValueError) as error:
                text = startup_failure(error) if isinstance(error, Denial) else error
                _exit(f"cannot start: {text}")

    def _start(self) -> None:
        options = ctx.options
        stock_options.make_safe(options)
        stock_options.check(options)
        # mitmproxy turns debug messages on, which mitmweb keeps, and those of botocore quote each signature.
        logging.getLogger("botocore").setLevel(logging.INFO)
        if os.environ.get("SSLKEYLOGFILE") or os.environ.get("MITMPROXY_SSLKEYLOGFILE"):
            raise OptionsError("unset SSLKEYLOGFILE, or mitmproxy writes the sandbox's session keys to it")
        if os.environ.get("EGRESS_BROKER_TOKEN"):
            raise OptionsError("this host cannot check EGRESS_BROKER_TOKEN; use `egress-broker serve`")
        if not options.egress_policy:
            raise OptionsError("name the policy with --set egress_policy=FILE")
        chain = self._assemble(
            Path(options.egress_policy),
            self._own_ports,
            audit=Path(options.egress_audit) if options.egress_audit else None,
            addon_files=[Path(file) for file in options.egress_addons],
            keep_last_policy=options.egress_keep_last_policy,
        )
        gateway = Gateway(chain)
        if options.egress_admin:
            host, port = listen_address(options.egress_admin)
            admin = Admin(host, port, gateway.chain.metrics, gateway.not_ready).socket.getsockname()[:2]
            self._own_ports.add(*admin)
            _say(f"metrics and health on http://{join_authority(*admin)}")
        if "web_port" in options:
            for everywhere in ("0.0.0.0", "::"):
                self._own_ports.add(everywhere, options.web_port)
        chain.start()
        gateway.loop.add_signal_handler(signal.SIGHUP, chain.refresh)
        self._gateway = gateway

    async def running(self) -> None:
        # mitmproxy binds its port before it loads scripts, by default on every interface.
        server = ctx.master.addons.get("proxyserver")
        if any(not all_loopback([address[0]]) for address in server.listen_addrs()):
            await server.servers.update([])
            await server.setup_servers()
        for host, port, *_ in server.listen_addrs():
            self._own_ports.add(host, port)
            _say(f"listening on {join_authority(host, port)}")

    def done(self) -> None:
        if self._gateway:
            self._gateway.close()
            self._gateway.chain.stop()
        if not ctx.master.should_exit.is_set():
            _exit("stopping, since mitmproxy is unloading the chain and would go on as an open proxy")

    def client_connected(self, client: connection.Client) -> None:
        if not self._gateway or not all_loopback([client.peername[0]]):
            client.error = "the egress broker serves loopback only"

    def client_disconnected(self, client: connection.Client) -> None:
        self._tunnels.pop(client.id, None)
        for exchange in list(self._gateway.active if self._gateway else ()):
            if exchange.review.flow.client_conn is client:
                exchange.fail(Denial(Code.EGRESS_CANCELLED, "the client closed the connection"))

    def server_connect(self, data: server_hooks.ServerConnectionHookData) -> None:
        data.server.error = "only the egress broker's chain may open connections"

    def next_layer(self, choice: layer.NextLayer) -> None:
        ctx.master.addons.get("nextlayer").next_layer(choice)
        stock_layers.police(choice, self._refuse_unreadable)

    def http_connect(self, flow: http.HTTPFlow) -> None:
        request = flow.request.copy()
        Access().admit(request, "")
        self._tunnels[flow.client_conn.id] = Tunnel(request.data.authority, request.headers.fields)

    async def request(self, flow: http.HTTPFlow) -> None:
        if flow.error or not flow.live:
            return
        exchange, buffer = self._exchange(flow)
        try:
            if "websocket" in flow.request.headers.get("upgrade", "").lower():
                raise Denial(
                    Code.EGRESS_PROTOCOL_INVALID, "stock mitmproxy cannot police WebSocket; use `serve`"
                )
            exchange.start()
            if content := flow.request.raw_content:
                exchange.on_data(content)
            exchange.on_end(flow.request.trailers.fields if flow.request.trailers else None)
        except Exception as error:
            exchange.fail(error)
        flow.response = await buffer.result
        if flow.response is None and flow.killable:
            flow.kill()

    def _exchange(self, shown: http.HTTPFlow) -> tuple[Exchange, _Buffer]:
        """The chain works on a flow of its own, which mitmproxy never sees."""
        assert self._gateway
        data, client = shown.request.data, shown.client_conn
        tunnel = self._tunnels.get(client.id)
        scheme, authority = data.scheme, join_authority(data.host, data.port).encode()
        if tunnel:
            tunnel = tunnel._replace(tls=scheme == b"https", sni=client.sni)
            authority = data.authority
        flow = http.HTTPFlow(client, shown.server_conn, live=True)
        flow.id = shown.id
        flow.request = messages.make_request(
            data.method, scheme, authority, data.path, data.http_version, data.headers.fields
        )
        if not tunnel:
            Access().admit(flow.request, "")
        buffer = _Buffer(flow.request)
        return Exchange(self._gateway, buffer, flow, tunnel, buffered=True), buffer

    def _refuse_unreadable(self, context: Context, denial: Denial) -> bytes:
        flow = http.HTTPFlow(context.client, context.server)
        flow.request = messages.make_request(b"", b"", b"", b"", b"HTTP/1.1", ())
        exchange, buffer = self._exchange(flow)
        exchange.fail(denial)
        response = buffer.result.result()
        assert response
        response.headers["Connection"] = "close"
        return bytes(assemble_response(response))


def _say(message: str) -> None:
    print(f"egress-broker: {message}", file=sys.stderr, flush=True)


def _exit(message: str) -> None:
    # At once: mitmproxy catches exceptions from scripts, and serves on while it shuts down.
    _say(message)
    os._exit(2)
