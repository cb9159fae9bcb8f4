"""Name look-ups, remembered briefly. Every answer is vetted each time that it is used."""

import asyncio
import socket
import time
from collections.abc import Sequence

from broker.codes import Code, Denial
from broker.policy.addresses import as_address
from broker.policy.hosts import normalize_host
from broker.policy.model import NetworkSettings

REMEMBERED = 1024
REMEMBERED_SECONDS = 10


class Resolver:
    def __init__(self) -> None:
        self._answers: dict[str, tuple[float, Sequence[str]]] = {}

    def known(self, host: str, network: NetworkSettings) -> Sequence[str] | None:
        """The addresses, if that takes no query. Empty if they are the parent proxy's business."""
        if fixed := network.hosts.get(host):
            return fixed
        if as_address(host):
            return (host,)
        if host == "localhost" or host.endswith(".localhost"):  # RFC 6761 6.3
            return ("127.0.0.1", "::1")
        if network.parent_proxy and network.parent_proxy.resolves:
            return ()
        expiry, addresses = self._answers.get(host, (0.0, ()))
        return addresses if expiry > time.monotonic() else None

    async def resolve(self, host: str, network: NetworkSettings) -> Sequence[str]:
        addresses = self.known(host, network)
        if addresses is None:
            try:
                addresses = tuple(dict.fromkeys(map(normalize_host, await self.query(host))))
            except (OSError, ValueError) as error:
                lasting = getattr(error, "errno", None) == socket.EAI_NONAME
                raise Denial(Code.EGRESS_FAILED, f"cannot resolve {host}: {error}", lasting=lasting) from None
            if not addresses:
                raise Denial(Code.EGRESS_FAILED, f"{host} has no address")
            if len(self._answers) >= REMEMBERED:
                self._answers.clear()
            self._answers[host] = (time.monotonic() + REMEMBERED_SECONDS, addresses)
        return addresses

    async def query(self, host: str) -> Sequence[str]:
        answers = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
        return [str(answer[4][0]).partition("%")[0] for answer in answers]
