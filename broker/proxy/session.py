"""One connection from the sandbox: the hop to the broker itself, then a tunnel and its TLS.

A CONNECT is accepted without any decision or traffic, since clients discard the body of a refused
one. Each request inside is judged, and can be told why it failed.

A client that knows of no proxy starts as if inside a tunnel. That leads to the port which it connected to, on
the host that SNI names, or without SNI, on the one that each request names.
"""

import asyncio
import re
import ssl
from typing import Protocol

from mitmproxy import connection, http

from broker.chain.messages import by_name, make_flow, make_request
from broker.chain.review import Tunnel
from broker.codes import Code, Denial
from broker.policy.hosts import split_authority
from broker.proxy.access import Access
from broker.proxy.authority import Authority
from broker.proxy.exchange import Exchange
from broker.proxy.gateway import Gateway
from broker.proxy.http1_server import Http1Server
from broker.proxy.link import Handler, Link
from broker.proxy.streams import ClientStream

_TURN_AWAY_SECONDS = 2
_TLS_RECORD = b"\x16"
_HTTP2_PREFACE = b"PRI * "
_NO_NAME = "no-server-name.invalid"  # for the certificate, until SNI asks for another
_NO_SERVER = connection.Server(address=None)  # upstream connections are pooled, and belong to no flow


class _Codec(Handler, Protocol):
    @property
    def busy(self) -> bool: ...

    def expire(self) -> None: ...

    def close(self) -> None: ...


class Session:
    def __init__(
        self, gateway: Gateway, authority: Authority, access: Access, link: Link, port: int | None = None
    ) -> None:
        """`port` is given for a client that knows of no proxy."""
        self._port = port
        self.link = link
        self._gateway = gateway
        self._authority = authority
        self._access = access
        self.tunnel: Tunnel | None = None
        self._codec: _Codec | None = None
        self._unwelcome: Denial | None = None
        self._opening, self._exchanges = b"", 0
        peer, own = (link.transport.get_extra_info(name) for name in ("peername", "sockname"))
        self._client = connection.Client(
            peername=peer[:2] if isinstance(peer, tuple) else ("", 0),
            sockname=own[:2] if isinstance(own, tuple) else ("", 0),
        )
        self._idle_since = gateway.loop.time()
        self._timer: asyncio.TimerHandle | None = None
        self._check_idle()
        if port is None:
            self._speak(http2=False)
        else:
            self.tunnel, self._host = Tunnel(b"", ()), _NO_NAME
            link.attach(self)

    @property
    def closing(self) -> bool:
        return self._gateway.closing or self._unwelcome is not None

    @property
    def busy(self) -> bool:
        return bool(self._exchanges) or (
            self._codec is not None and self._codec.busy and not self.link.closing
        )

    def close(self) -> None:
        (self._codec or self.link).close()

    def lost(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._codec = None

    def _check_idle(self) -> None:
        """The time runs from the last response, so a head sent byte by byte does not renew it."""
        loop = self._gateway.loop
        limits = self._gateway.chain.store.state[0].policy.limits
        # The end of a response may still be waiting for a slow reader.
        timeout = limits.request_timeout if self.busy else limits.idle_timeout
        wait = timeout if self._exchanges else self._idle_since + timeout - loop.time()
        self.link.patience = limits.request_timeout
        if wait > 0:
            self._timer = loop.call_later(min(wait, limits.idle_timeout) + 0.001, self._check_idle)
        elif self._codec:
            self._codec.expire()
        else:
            self.link.abort()

    def turn_away(self, denial: Denial) -> None:
        """Answers the first request with `denial`, if one comes soon."""
        self._unwelcome = denial
        self._gateway.loop.call_later(_TURN_AWAY_SECONDS, self.link.abort)

    def _admit(self, request: http.Request) -> Denial | None:
        return self._access.admit(request, self._client.peername[0]) or self._unwelcome

    def exchange(self, stream: ClientStream, request: http.Request) -> Exchange:
        self._refusal = self._admit(request) if not self.tunnel else self._unwelcome
        flow = make_flow(self._client, _NO_SERVER, request)
        exchange = Exchange(self._gateway, stream, flow, self._tunnel_for(request))
        exchange.on_done = self._one_done
        self._exchanges += 1
        return exchange

    def _tunnel_for(self, request: http.Request) -> Tunnel | None:
        if not self.tunnel or self.tunnel.authority:
            return self.tunnel
        named = request.data.authority or by_name(request.data.headers.fields).get(b"host", b"")
        return self.tunnel._replace(authority=b"%s:%d" % (re.sub(rb":\d*\Z", b"", named), self._port or 0))

    def start(self, exchange: Exchange, *, websocket: bool = False) -> None:
        if self._refusal:
            exchange.fail(self._refusal)
        else:
            exchange.start(websocket=websocket)

    def _one_done(self) -> None:
        self._exchanges -= 1
        self.touch()

    def touch(self) -> None:
        self._idle_since = self._gateway.loop.time()

    def refuse(self, stream: ClientStream, request: http.Request, denial: Denial) -> None:
        self.exchange(stream, request).fail(denial)

    def record(self, denial: Denial) -> None:
        """For a failure that leaves nobody to answer."""
        chain = self._gateway.chain
        flow = make_flow(self._client, _NO_SERVER, make_request(b"CONNECT", b"", b"", b"", b"HTTP/1.1", ()))
        chain.close(chain.open(flow, self.tunnel), denial)

    def connect(self, stream: Http1Server, request: http.Request) -> bool:
        """Opens a tunnel, or refuses and returns False."""
        denial = self._admit(request)
        try:
            self._host, port = split_authority(request.data.authority.decode())
            if port is None:
                raise ValueError("it has no port")
        except ValueError as error:
            denial = denial or Denial(Code.DESTINATION_DENIED, f"the target of CONNECT is unclear: {error}")
        if denial:
            self.refuse(stream, request, denial)
            return False
        self.tunnel = Tunnel(request.data.authority, request.data.headers.fields)
        self._codec = None
        self.link.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
        stream.take_over().attach(self)
        return True

    def received(self, data: bytes) -> None:
        """The first bytes in a tunnel, which tell its protocol."""
        data, self._opening = self._opening + data, b""
        if data[:1] == _TLS_RECORD:
            self.link.start_tls(self._authority.context(self._host), None, self._secured, data)
        elif len(data) < len(_HTTP2_PREFACE) and _HTTP2_PREFACE.startswith(data):
            self._opening = data
        else:
            self._speak(http2=data.startswith(_HTTP2_PREFACE), unread=data)

    def ended(self, clean: bool) -> None:
        self.link.close()

    def drained(self) -> None:
        pass

    def _secured(self, failure: Exception | None) -> None:
        assert self.tunnel
        name = self._authority.server_name(self.link.tls) if self.link.tls else None
        if self._port and name:
            self.tunnel = self.tunnel._replace(authority=f"{name}:{self._port}".encode())
        if isinstance(failure, ssl.SSLError):  # as opposed to a spare connection that the client gave up
            reason = f"TLS failed ({failure.reason}); does the client trust the CA?"
            self.record(Denial(Code.EGRESS_PROTOCOL_INVALID, reason))
        if failure:
            self.link.close()
            return
        self._client.tls, self._client.sni = True, name
        self.tunnel = self.tunnel._replace(tls=True, sni=name)
        self._speak(http2=self.link.alpn == "h2")

    def _speak(self, *, http2: bool, unread: bytes = b"") -> None:
        codec: _Codec
        if http2:
            from broker.proxy.http2_server import Http2Server  # h2 is slow to import

            codec = Http2Server(self, self.link)
        else:
            codec = Http1Server(self, self.link)
        self._codec = codec
        self.link.attach(codec, unread)
