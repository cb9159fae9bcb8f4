"""One socket, with TLS that can start at any point.

TLS runs on memory buffers rather than on the loop's own `start_tls`, which loses a ClientHello that
arrived with the CONNECT, and does not say whether the peer sent close_notify.
"""

import asyncio
import contextlib
import logging
import select
import socket
import ssl
import struct
from collections.abc import Callable
from functools import cache
from typing import Protocol, cast

_HIGH_WATER = 256 * 1024
_LINGER_SECONDS = 15
_GATHER = 128 * 1024
_READ = 512 * 1024

log = logging.getLogger(__name__)


class _Shared:
    """What the links of one loop have in common."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.buffer = memoryview(bytearray(_READ))  # each read is copied out of it before the next
        self.unflushed: list[Link] = []
        self.soon = loop.call_soon

    def flush(self) -> None:
        links, self.unflushed = self.unflushed, []
        for link in links:
            try:
                link._flush()
            except Exception:
                link._drop()


_shared_by = cache(_Shared)


class Handler(Protocol):
    def received(self, data: bytes) -> None: ...

    def ended(self, clean: bool) -> None:
        """No more will arrive. `clean`: the peer meant to stop, so nothing was cut off."""

    def drained(self) -> None:
        """The link is no longer congested."""


class Link(asyncio.BufferedProtocol):
    """What arrives while no handler is attached waits for the next one."""

    transport: asyncio.Transport

    def __init__(self, made: "Callable[[Link], None] | None" = None) -> None:
        self._made = made
        self.congested = self.closing = self._paused = self._socket_ended = False
        self.patience = float(_LINGER_SECONDS)  # for a peer that reads nothing of what is left after `close`
        self.tls: ssl.SSLObject | None = None
        self.alpn: str | None = None
        self._handler: Handler | None = None
        self._on_secured: Callable[[Exception | None], None] | None = None
        self._waiting = b""
        self._clean: bool | None = None  # set once the input has ended
        self._spare: socket.socket | None = None
        self._linger: asyncio.TimerHandle | None = None
        self._gathered: list[bytes] = []
        self._gathered_size = 0
        self.on_lost: Callable[[], None] | None = None

    def attach(self, handler: Handler | None, unread: bytes = b"") -> None:
        self._handler = handler
        self._waiting = unread + self._waiting
        if handler:
            data, self._waiting = self._waiting, b""
            ended = self._clean
            if data:
                self._deliver(data)
            if ended is not None and self._handler is handler:
                handler.ended(ended)

    def start_tls(
        self,
        context: ssl.SSLContext,
        server_name: str | None,
        on_secured: Callable[[Exception | None], None],
        unread: bytes = b"",
    ) -> None:
        """As the client if there is a `server_name`, else as the server."""
        self._flush()
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.tls = context.wrap_bio(self._incoming, self._outgoing, server_name is None, server_name)
        self._on_secured, self._handler = on_secured, None
        # Whatever came in clear is handshake input, and can never pass for decrypted data.
        unread, self._waiting = unread + self._waiting, b""
        self._receive(unread)
        if self._clean is not None:
            self._secured(ConnectionError("the peer closed the connection"))

    def write(self, data: bytes) -> None:
        """Small writes leave together, once the loop has served the sockets that are ready.
        That takes fewer system calls, and wakes the peers less often."""
        self._gathered.append(data)
        self._gathered_size += len(data)
        if self._gathered_size >= _GATHER:
            self._flush()
        elif len(self._gathered) == 1:
            shared = self._shared
            if not shared.unflushed:
                shared.soon(shared.flush)
            shared.unflushed.append(self)

    def _flush(self) -> None:
        data, self._gathered, self._gathered_size = b"".join(self._gathered), [], 0
        if not data or self.closing or self.transport.is_closing():
            return
        if self.tls:
            try:
                self.tls.write(data)
            except ssl.SSLError:
                self.abort()
                return
            data = self._outgoing.read()
        self.transport.write(data)

    def pause(self, paused: bool) -> None:
        if paused != self._paused and not self.transport.is_closing() and not self._socket_ended:
            self._paused = paused
            self.transport.pause_reading() if paused else self.transport.resume_reading()

    def has_unread_input(self) -> bool:
        """Asks the kernel, for what the loop has not reported yet."""
        poll = select.poll()
        poll.register(self.transport.get_extra_info("socket").fileno(), select.POLLIN)
        return bool(poll.poll(0))

    def close(self) -> None:
        """Sends what is buffered. Input is read and dropped for a while, because closing a socket
        with unread input resets it, and the peer would lose the answer (RFC 9112 9.6)."""
        self._flush()
        if self.closing or self.transport.is_closing():
            return
        self.pause(False)
        self.closing, self._handler = True, None
        if self.tls and not self._on_secured:
            with contextlib.suppress(ssl.SSLError):
                self.tls.unwrap()
            self.transport.write(self._outgoing.read())
        if self._socket_ended:
            self.transport.close()
        else:
            with contextlib.suppress(OSError):  # reset already
                self.transport.write_eof()
        self._keep_lingering(None)

    def _keep_lingering(self, unsent_before: int | None) -> None:
        unsent = self.transport.get_write_buffer_size()
        if unsent == unsent_before:
            self.abort(reset=unsent > 0)
        else:
            wait = self.patience if unsent else _LINGER_SECONDS
            self._linger = asyncio.get_running_loop().call_later(wait, self._keep_lingering, unsent)

    def expect_early_answer(self) -> None:
        """A server may answer an upload and close without reading it. The loop then drops the socket at
        the failed write, so a second descriptor is kept to read the answer with."""
        if self._spare is None and not self.transport.is_closing():
            self._spare = self.transport.get_extra_info("socket").dup()

    def abort(self, *, reset: bool = False) -> None:
        """With `reset`, the peer sees an error rather than an end of file."""
        self._flush()
        self.closing = True
        if reset and not self.transport.is_closing():
            linger = struct.pack("ii", 1, 0)
            self.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._shared = _shared_by(asyncio.get_running_loop())
        self.transport.set_write_buffer_limits(_HIGH_WATER)
        if self._made:
            self._made(self)

    def get_buffer(self, _hint: int) -> memoryview:
        return self._shared.buffer

    def buffer_updated(self, size: int) -> None:
        self._receive(self._shared.buffer[:size])

    def _receive(self, data: bytes | memoryview) -> None:
        if self.closing or self._clean is not None:
            return
        tls = self.tls
        if tls is None:
            self._deliver(bytes(data))
            return
        incoming = self._incoming
        incoming.write(data)
        if self._on_secured and not self._shake_hands(tls):
            return
        parts, clean = [], None
        try:
            while incoming.pending:
                if not (part := tls.read(16384)):  # a whole record
                    clean = True
                    break
                parts.append(part)
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError as error:
            clean = isinstance(error, ssl.SSLZeroReturnError)
        self._send_tls_messages()
        if parts:
            self._deliver(b"".join(parts))
        if clean is not None:
            self._end(clean)

    def _shake_hands(self, tls: ssl.SSLObject) -> bool:
        failure = None
        try:
            tls.do_handshake()
        except ssl.SSLWantReadError:
            self._send_tls_messages()
            return False
        except ssl.SSLError as error:
            failure = error
        self._send_tls_messages()
        self.alpn = tls.selected_alpn_protocol()
        self._secured(failure)
        return failure is None

    def _secured(self, failure: Exception | None) -> None:
        on_secured, self._on_secured = self._on_secured, None
        if on_secured:
            on_secured(failure)

    def _send_tls_messages(self) -> None:
        if self._outgoing.pending and not self.closing and not self.transport.is_closing():
            self.transport.write(self._outgoing.read())

    def _deliver(self, data: bytes) -> None:
        try:
            if self._handler:
                self._handler.received(data)
            elif not self.closing:
                self._waiting += data
        except Exception:
            self._drop()

    def _drop(self) -> None:
        """A handler that has raised is in an unknown state. Ending the link fails whatever waits on it."""
        log.exception("dropping a connection")
        self.abort(reset=True)

    def _end(self, clean: bool) -> None:
        if self._clean is None:
            self._clean = clean
            self._secured(ConnectionError("the peer closed the connection"))
            if self._handler:
                self._handler.ended(clean)

    def eof_received(self) -> bool:
        self._socket_ended = True
        self._end(self.tls is None)
        return not self.closing

    def connection_lost(self, exc: Exception | None) -> None:
        if self._spare:
            with self._spare, contextlib.suppress(OSError):
                while exc and (data := self._spare.recv(_HIGH_WATER, socket.MSG_DONTWAIT)):
                    self._receive(data)
        self.closing = True
        if self._linger:
            self._linger.cancel()
        self._end(False)
        self._handler = self.tls = None
        if self.on_lost:
            self.on_lost()
            self.on_lost = None

    def pause_writing(self) -> None:
        self.congested = True

    def resume_writing(self) -> None:
        self.congested = False
        # Not from inside the transport's own write, which may be what called this.
        self._shared.soon(self._tell_drained)

    def _tell_drained(self) -> None:
        try:
            if self._handler and not self.congested:
                self._handler.drained()
        except Exception:
            self._drop()
