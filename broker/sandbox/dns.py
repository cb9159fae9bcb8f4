"""The sandbox's resolver. Every name is the broker, so no question ever leaves."""

import asyncio
import contextlib
import socket
import struct
from ipaddress import IPv4Address
from typing import Any, cast

from broker.proxy.server import Server
from broker.sandbox.launcher.network import BROKER_ADDRESS

_LARGEST_QUERY = 512
_MAX_UNSENT = 64 * 1024


class StubResolver(asyncio.DatagramProtocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.DatagramTransport, transport)

    def datagram_received(self, data: bytes, sender: Any) -> None:
        from mitmproxy.dns import DNSMessage, ResourceRecord  # most commands never ask
        from mitmproxy.net.dns import types

        if len(data) > _LARGEST_QUERY or self._transport.get_write_buffer_size() > _MAX_UNSENT:  # type: ignore[attr-defined]
            return
        with contextlib.suppress(struct.error, ValueError, RecursionError):
            query = DNSMessage.unpack(data)
            if query.query and (question := query.question):
                local = f".{question.name.lower()}".endswith(".localhost")  # RFC 6761 6.3
                address = IPv4Address("127.0.0.1" if local else BROKER_ADDRESS)
                answers = [ResourceRecord.A(question.name, address)] if question.type == types.A else []
                self._transport.sendto(query.succeed(answers).packed, sender)


async def serve_socket(server: Server, made: socket.socket, position: int) -> None:
    """One of those that a launcher made, which come in order: DNS, the proxy's, and the transparent ones."""
    if position:
        await server.adopt(made, transparent=position > 1)
    else:
        await asyncio.get_running_loop().create_datagram_endpoint(StubResolver, sock=made)
