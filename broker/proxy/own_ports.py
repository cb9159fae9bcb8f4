"""The broker's own listening ports, which the sandbox must not reach through the proxy."""

import errno
import socket
from collections import defaultdict
from ipaddress import ip_address

from broker.policy.addresses import Address, wrapped_ipv4


class OwnPorts:
    def __init__(self) -> None:
        self._bound: dict[int, set[Address]] = defaultdict(set)

    def add(self, host: str, port: int) -> None:
        self._bound[port].add(ip_address(host))

    def includes(self, host: str, port: int) -> bool:
        if port not in self._bound:
            return False
        address = ip_address(host)
        address = wrapped_ipv4(address) or address
        # A connection to 0.0.0.0 or :: goes to loopback.
        return address.is_unspecified or any(
            address == bound or (bound.is_unspecified and is_local(address)) for bound in self._bound[port]
        )


def is_local(address: Address) -> bool:
    """Only this machine's addresses can be bound. Nothing is sent."""
    try:
        with socket.socket(
            socket.AF_INET if address.version == 4 else socket.AF_INET6, socket.SOCK_DGRAM
        ) as probe:
            probe.bind((str(address), 0))
    except OSError as error:
        return error.errno != errno.EADDRNOTAVAIL
    return True
