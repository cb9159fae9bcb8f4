"""How a guest reaches its worker: the listener, who may use it, and the guest's environment."""

import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import ip_network
from typing import NamedTuple

from broker.codes import Code, Denial
from broker.credentials.environment import proxy_variables, url_with_token
from broker.host.board import Board
from broker.host.messages import NewSandbox
from broker.proxy import listeners
from broker.proxy.access import Access
from broker.proxy.listeners import Address, Tcp, Unix

_RELAY = "http://127.0.0.1:3128"  # in the guest


class Attachment(NamedTuple):
    listener: socket.socket
    address: Address
    access: Access
    environment: dict[str, str]


def _canonical(address: Address) -> Address:
    """One socket has one name here. It is bound as it was spelled, since that name may be too long."""
    return Unix(address.path.parent.resolve() / address.path.name) if isinstance(address, Unix) else address


class Addresses:
    """Each is taken until its sandbox is destroyed, or a crashed one's guest would reach the next."""

    def __init__(self, board: Board) -> None:
        self._board = board
        self._taken: set[Address] = set()

    def reserve(self, address: Address) -> None:
        self._taken.add(address)
        if isinstance(address, Tcp):
            self._board.count_listener(address.port, 1)

    @contextmanager
    def attach(self, request: NewSandbox) -> Iterator[Attachment]:
        """Afterwards this process has no copy of the listener. If the body raises, the address is free."""
        try:
            asked = listeners.parse_address(request.listen)
            networks = [ip_network(text, strict=False) for text in request.allow_client]
            if isinstance(asked, Unix) and not asked.path.is_absolute():
                raise ValueError("the path of a Unix socket must be absolute")
            if networks and not isinstance(asked, Tcp):
                raise ValueError("allowClient is for TCP listeners")
            token = secrets.token_urlsafe(24) if listeners.is_exposed(asked) and not networks else ""
            url_with_token(request.proxy_url or _RELAY, "")
        except ValueError as error:
            raise Denial(Code.REQUEST_INVALID, str(error)) from None
        listener, address = self._bind(asked)
        self.reserve(address)
        try:
            with listener:
                url = request.proxy_url or (f"http://{address}" if isinstance(address, Tcp) else _RELAY)
                environment = proxy_variables(url_with_token(url, token), request.ca_path, own_loopback=True)
                yield Attachment(listener, address, Access(token.encode(), networks), environment)
        except BaseException:
            self.release(address)
            raise

    def _bind(self, asked: Address) -> tuple[socket.socket, Address]:
        try:
            if _canonical(asked) in self._taken:
                raise OSError("another sandbox has it")
            listener = listeners.bind(asked)
        except OSError as error:
            reason = f"cannot listen on {asked}: {error}"
            raise Denial(Code.EGRESS_UNAVAILABLE, reason, lasting=True) from None
        if (address := _canonical(listeners.as_bound(asked, listener))) not in self._taken:
            return listener, address
        with listener:  # the kernel picked a crashed sandbox's port; while this holds it, it picks another
            return self._bind(asked)

    def release(self, address: Address) -> None:
        """Raises an OSError if its file cannot be removed."""
        if address in self._taken:
            if isinstance(address, Unix):
                address.path.unlink(missing_ok=True)
            if isinstance(address, Tcp):
                self._board.count_listener(address.port, -1)
            self._taken.remove(address)
