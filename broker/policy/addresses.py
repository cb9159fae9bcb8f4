"""Which IP addresses are on the public internet.

`ipaddress.is_global` will not do: it passes multicast, and private IPv4 wrapped in NAT64.
The ranges here follow IANA's special-purpose address registries.
"""

from collections.abc import Sequence
from enum import Enum
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

type Address = IPv4Address | IPv6Address
type Network = IPv4Network | IPv6Network


class Reach(Enum):
    PUBLIC = "public"
    LOOPBACK = "loopback"
    PRIVATE = "private"
    LINK_LOCAL = "link-local or a cloud metadata service"
    NOT_A_HOST = "unspecified, multicast or broadcast"


_RANGES = {
    Reach.PUBLIC: """0.0.0.0/0 192.0.0.9/32 192.0.0.10/32 2000::/3
        2001:1::1/128 2001:1::2/128 2001:1::3/128 2001:3::/32 2001:4:112::/48 2001:20::/28 2001:30::/28""",
    Reach.LOOPBACK: "127.0.0.0/8 ::1/128",
    Reach.PRIVATE: """10.0.0.0/8 100.64.0.0/10 172.16.0.0/12 192.0.0.0/24 192.0.2.0/24 192.88.99.0/24
        192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 240.0.0.0/4
        ::/0 2001::/23 2001:db8::/32 2002::/16 3fff::/20""",
    # After the two link-local blocks: Alibaba, Azure and Oracle. In IPv6: AWS (with EKS pod identity),
    # Google, Oracle, Akamai and Scaleway.
    Reach.LINK_LOCAL: """169.254.0.0/16 fe80::/10 100.100.100.200/32 168.63.129.16/32 192.0.0.192/32
        fd00:ec2::/32 fd20:ce::254/128 fd00:c1::a9fe:a9fe/128 fd00:a9fe:a9fe::1/128 fd00:42::42/128""",
    Reach.NOT_A_HOST: "0.0.0.0/8 224.0.0.0/4 255.255.255.255/32 ::/128 ff00::/8",
}
REACH_OF_RANGE = sorted(  # the most specific first
    ((ip_network(block), reach) for reach, blocks in _RANGES.items() for block in blocks.split()),
    key=lambda row: -row[0].prefixlen,
)
_NAT64 = IPv6Network("64:ff9b::/96")
_LOCAL_NAT64 = IPv6Network("64:ff9b:1::/48")


@lru_cache(maxsize=2048)
def as_address(host: str) -> Address | None:
    try:
        return ip_address(host)
    except ValueError:
        return None


def wrapped_ipv4(address: Address) -> IPv4Address | None:
    """The IPv4 address that packets for this IPv6 address end up at, if any."""
    if isinstance(address, IPv4Address):
        return None
    if address in _NAT64 or address in _LOCAL_NAT64:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour


def reach_of(address: Address) -> Reach:
    if inner := wrapped_ipv4(address):
        reach = reach_of(inner)
        if reach in (Reach.LINK_LOCAL, Reach.NOT_A_HOST) or (reach is Reach.PUBLIC and address in _NAT64):
            return reach
        return Reach.PRIVATE
    return next(reach for network, reach in REACH_OF_RANGE if address in network)


def all_loopback(texts: Sequence[str]) -> bool:
    """False for none at all."""
    return bool(texts) and all(
        (found := as_address(text)) and reach_of(found) is Reach.LOOPBACK for text in texts
    )
