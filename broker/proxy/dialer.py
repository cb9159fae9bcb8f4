"""Opens a verified connection to a vetted address, directly or through the parent proxy."""

import asyncio
import os
import ssl
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from broker.chain.snapshot import Snapshot
from broker.codes import Code, Denial
from broker.policy.hosts import join_authority
from broker.proxy.link import Link
from broker.proxy.parent_tunnel import ParentTunnel
from broker.proxy.streams import Interrupted

HTTP1, HTTP2 = "http/1.1", "h2"
_NEXT_ADDRESS_SECONDS = 3


class Route(NamedTuple):
    """Requests with the same route can share a connection."""

    scheme: str
    host: str
    port: int
    protocols: tuple[str, ...]  # offered by ALPN; without TLS, the first is used
    snapshot: Snapshot  # for its trust and its parent proxy


@lru_cache(maxsize=2)
def trust(extra_roots: str | None) -> ssl.SSLContext:
    # Not ssl.create_default_context, which writes session keys to $SSLKEYLOGFILE.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.hostname_checks_common_name = False
    context.load_default_certs()
    if extra_roots:
        context.load_verify_locations(cadata=extra_roots)
    return context


def _describe(error: Exception) -> str:
    number = getattr(error, "errno", None)
    return os.strerror(number) if number and number > 0 else str(error) or "no answer"


class Dialer:
    async def dial(self, route: Route, addresses: Sequence[str]) -> tuple[Link, str]:
        """The link, and the address that it leads to."""
        link, address = await self._reach(route, addresses or [route.host])
        try:
            if route.scheme == "https":
                await _secure(link, route)
        except BaseException:
            link.abort()
            raise
        return link, address

    async def connect(self, address: str, port: int) -> Link:
        return (await asyncio.get_running_loop().create_connection(Link, address, port))[1]

    async def _reach(self, route: Route, addresses: Sequence[str]) -> tuple[Link, str]:
        failures = []
        parent = route.snapshot.policy.network.parent_proxy
        for position, address in enumerate(addresses, 1):
            try:
                async with asyncio.timeout(_NEXT_ADDRESS_SECONDS if position < len(addresses) else None):
                    if parent:
                        link = await self.connect(parent.host, parent.port)
                        await ParentTunnel(link).open(join_authority(address, route.port), route.snapshot)
                    else:
                        link = await self.connect(address, route.port)
                return link, address
            except OSError as error:
                failures.append(f"{join_authority(address, route.port)} ({_describe(error)})")
        way = " through the parent proxy" if parent else ""
        raise Denial(Code.EGRESS_FAILED, f"cannot connect{way} to {', '.join(failures)}")


async def _secure(link: Link, route: Route) -> None:
    context = trust(route.snapshot.policy.network.ca_file)
    context.set_alpn_protocols(route.protocols)  # copied when the connection is made, just below
    outcome: asyncio.Future[Exception | None] = asyncio.get_running_loop().create_future()
    link.start_tls(context, route.host, lambda error: None if outcome.done() else outcome.set_result(error))
    error = await outcome
    if isinstance(error, ssl.SSLCertVerificationError):
        reason = f"the certificate of {route.host} was refused: {error.verify_message}"
        raise Denial(Code.EGRESS_FAILED, f"{reason} (network.ca_file adds a private CA)", lasting=True)
    if error and "no application protocol" in str(error) and HTTP2 not in route.protocols:
        raise Interrupted("the upstream speaks only HTTP/2", wants_http2=True)
    if error:
        raise Denial(Code.EGRESS_FAILED, f"TLS with {route.host} failed: {error}")
