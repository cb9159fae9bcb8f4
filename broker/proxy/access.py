"""Who may use the proxy, and the headers that are addressed to the broker itself."""

import hmac
from collections.abc import Sequence
from dataclasses import dataclass, field

from mitmproxy import http

from broker.chain.messages import without
from broker.codes import Code, Denial
from broker.credentials.placeholders import basic_credentials
from broker.policy.addresses import Network, as_address


@dataclass(frozen=True)
class Access:
    """With both a token and networks, a client needs both."""

    token: bytes = field(default=b"", repr=False)
    networks: Sequence[Network] = ()

    def admit(self, request: http.Request, peer: str) -> Denial | None:
        """Takes the broker's own headers off a CONNECT or absolute-form request, and judges the client."""
        headers = request.data.headers
        offered = [value for name, value in headers.fields if name.lower() == b"proxy-authorization"]
        own = (b"proxy-connection", b"proxy-authorization") if self.token else (b"proxy-connection",)
        headers.fields = tuple(without(headers.fields, own))
        if self.networks and (address := as_address(peer)):
            mapped = getattr(address, "ipv4_mapped", None)
            if not any((mapped or address) in network for network in self.networks):
                return Denial(Code.UNAUTHORIZED, f"the client {peer} is not in --allow-client")
        if self.token and not (len(offered) == 1 and hmac.compare_digest(_token_in(offered[0]), self.token)):
            return Denial(Code.UNAUTHORIZED, f"the proxy token is {'wrong' if offered else 'missing'}")
        return None


def _token_in(authorization: bytes) -> bytes:
    if authorization[:7].lower() == b"bearer ":
        return authorization[7:].strip()
    return (basic_credentials(authorization) or b"").partition(b":")[2]
