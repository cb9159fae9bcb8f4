"""A vsock listener for one guest. Any guest can reach a host's port, so each peer is checked."""

import asyncio
import contextlib
import socket
from collections.abc import Callable

_PAUSE_SECONDS = 0.1


class GuestListener:
    def __init__(
        self, listener: socket.socket, cid: int, protocol: Callable[[], asyncio.BaseProtocol]
    ) -> None:
        self._listener, self._cid, self._protocol = listener, cid, protocol
        self._loop = asyncio.get_running_loop()
        self._connecting: set[asyncio.Task[None]] = set()
        listener.setblocking(False)
        self._resume()

    def _resume(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            connection, (cid, _) = self._listener.accept()
        except BlockingIOError:
            return
        except OSError:  # out of descriptors, most likely
            self._loop.remove_reader(self._listener.fileno())
            self._loop.call_later(_PAUSE_SECONDS, self._resume)
            return
        if cid != self._cid:
            connection.close()
            return
        task = self._loop.create_task(self._serve(connection))
        self._connecting.add(task)
        task.add_done_callback(self._connecting.discard)

    async def _serve(self, connection: socket.socket) -> None:
        # uvloop takes only TCP and Unix sockets. It treats the latter as any stream, which a vsock is.
        stream = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, connection.detach())
        with contextlib.suppress(OSError):
            await self._loop.connect_accepted_socket(self._protocol, stream)

    def close(self) -> None:
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()
