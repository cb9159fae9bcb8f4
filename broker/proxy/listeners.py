"""The addresses that a broker can listen on."""

import contextlib
import errno
import os
import re
import socket
from ipaddress import ip_address
from pathlib import Path

from msgspec import Struct

from broker.policy.hosts import join_authority, listen_address

BACKLOG = 1024
_ANY = 2**32 - 1  # VMADDR_CID_ANY and VMADDR_PORT_ANY


class Tcp(Struct, frozen=True):
    host: str
    port: int

    def __str__(self) -> str:
        return join_authority(self.host, self.port)


class Unix(Struct, frozen=True):
    path: Path

    def __str__(self) -> str:
        return f"unix:{self.path}"


class Vsock(Struct, frozen=True):
    cid: int  # the one guest that may connect
    port: int

    def __str__(self) -> str:
        return f"vsock:{self.cid}:{self.port}"


type Address = Tcp | Unix | Vsock


def parse_address(text: str) -> Address:
    if text.startswith("unix:"):
        if not re.fullmatch(r"[^\0]+", path := text.removeprefix("unix:")):
            raise ValueError("expected unix:PATH")
        return Unix(Path(os.path.normpath(path)))
    if text.startswith("vsock:"):
        match = re.fullmatch(r"vsock:([0-9]{1,10}):([0-9]{1,10})", text)
        if not match or max(map(int, match.groups())) >= _ANY:
            raise ValueError("expected vsock:CID:PORT, with the CID of the one guest that may connect")
        return Vsock(int(match[1]), int(match[2]))
    return Tcp(*listen_address(text))


def is_exposed(address: Address) -> bool:
    """Whether other machines may be able to connect."""
    return isinstance(address, Tcp) and not ip_address(address.host).is_loopback


def bind(address: Address, mode: int = 0o660) -> socket.socket:
    """A listening socket. `mode` is for a Unix one, which replaces a dead socket but never a live one."""
    if isinstance(address, Tcp):
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        return socket.create_server((address.host, address.port), family=family, backlog=BACKLOG)
    if isinstance(address, Vsock) and not hasattr(socket, "AF_VSOCK"):
        raise OSError("this Python has no vsock")
    with contextlib.ExitStack() as on_failure:
        listener = on_failure.enter_context(
            socket.socket(socket.AF_UNIX if isinstance(address, Unix) else socket.AF_VSOCK)
        )
        if isinstance(address, Unix):
            _remove_if_dead(address.path)
            listener.bind(str(address.path))
            os.chmod(address.path, mode)  # before listening, so nobody can have connected
        else:
            listener.bind((_ANY, address.port or _ANY))
        listener.listen(BACKLOG)
        on_failure.pop_all()
    return listener


def as_bound(address: Address, listener: socket.socket) -> Address:
    """With the port that the kernel picked."""
    if isinstance(address, Unix):
        return address
    port = listener.getsockname()[1]
    return Tcp(address.host, port) if isinstance(address, Tcp) else Vsock(address.cid, port)


def _remove_if_dead(path: Path) -> None:
    if path.is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if probe.connect_ex(str(path)) == errno.ECONNREFUSED:
                path.unlink()
