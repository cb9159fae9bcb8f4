"""The supervisor's side of the template and of each worker."""

import asyncio
import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec

from broker.codes import Code, Denial
from broker.host.board import Board
from broker.host.channel import Channel
from broker.sandbox.launcher import linux

ANSWER_SECONDS = 30  # for a worker to start, or to do what it is asked
_SCRIPT = (
    "import gc, sys; gc.set_threshold(0); "  # until it has warmed up, and collects once
    "from broker.host.template import main; main(*map(int, sys.argv[1:]))"
)
_INHERITED = ("LD_LIBRARY_PATH", "PYTHONPATH", "SSL_CERT_FILE", "SSL_CERT_DIR", "TMPDIR")
_REFILL_SECONDS = 0.02  # a fork just after a sandbox is made would compete with its grant's installation


class Worker:
    """`on_records` is given whole lines. `on_exit` is called once, after the last of them."""

    pid = 0
    on_records: Callable[[list[bytes]], None] | None = None
    on_exit: Callable[[], None] | None = None
    _process = -1

    def __init__(self, channel: socket.socket, records: socket.socket) -> None:
        self._loop = asyncio.get_running_loop()
        self._channel, self._records, self._unfinished = Channel(channel), records, b""
        self._turn = asyncio.Lock()
        self.gone = asyncio.Event()
        records.setblocking(False)

    async def greet(self) -> None:
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                self.hello: dict[str, Any] = msgspec.msgpack.decode(await self._channel.receive())
            self.pid, self._process = self.hello["pid"], self._channel.take_descriptor()
        except BaseException:
            self._channel.close()
            self._records.close()
            raise
        self._loop.add_reader(self._records.fileno(), self.collect)
        self._loop.add_reader(self._process, self._exited)

    async def ask(self, seconds: float, verb: str, *arguments: object, descriptor: int | None = None) -> Any:
        """Raises the worker's own `Denial`, or an OSError. One that does not answer in time is killed."""
        try:
            async with asyncio.timeout(seconds), self._turn:
                descriptors = () if descriptor is None else (descriptor,)
                await self._channel.send(pickle.dumps((verb, *arguments)), *descriptors)
                answer = msgspec.msgpack.decode(await self._channel.receive())
        except BaseException:
            self.kill()
            raise
        if "code" in answer:
            raise Denial(answer["code"], answer["reason"])
        return answer["value"]

    def collect(self) -> bool:
        """Takes in the records that it has written so far, and says if there were any."""
        try:
            data = b"" if self.gone.is_set() else self._records.recv(2**19)
        except BlockingIOError:
            return False
        if data:
            *lines, self._unfinished = (self._unfinished + data).split(b"\n")
            if self.on_records:
                self.on_records(lines)
        elif not self.gone.is_set():
            self._loop.remove_reader(self._records.fileno())
        return bool(data)

    def kill(self) -> None:
        if not self.gone.is_set():
            with contextlib.suppress(OSError):
                linux.pidfd_send_signal(self._process, signal.SIGKILL)

    def _exited(self) -> None:
        while self.collect():
            pass
        for descriptor in (self._process, self._records.fileno()):
            self._loop.remove_reader(descriptor)
        self.gone.set()
        os.close(self._process)
        self._records.close()
        self._channel.close()
        if self.on_exit:
            self.on_exit()


class Workers:
    """Forks workers, and keeps a few spare ones that have made their keys and know nothing else."""

    def __init__(self, board: Board, extra_roots: str | None, spares: int) -> None:
        self._board, self._roots, self._wanted = board, (extra_roots or "").encode(), spares
        self._lifeline, self._held = os.pipe()
        self._spares: deque[Worker] = deque()
        self._refill: asyncio.Task[None] | None = None
        self._start_template()

    def _start_template(self) -> None:
        self._requests, theirs = socket.socketpair()
        with theirs:
            shared = [theirs.fileno(), self._lifeline, self._board.read_only]
            self._template = subprocess.Popen(
                [sys.executable, "-P", "-c", _SCRIPT, *map(str, shared)],
                env={name: os.environ[name] for name in _INHERITED if name in os.environ},
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=shared,
                start_new_session=True,  # so that Ctrl-C leaves the order of shutdown to the supervisor
            )
        self._requests.sendall(len(self._roots).to_bytes(4) + self._roots)
        self._requests.setblocking(False)

    async def _fork(self) -> Worker:
        if self._template.poll() is not None:  # its workers live on
            self._requests.close()
            self._start_template()
        (channel, their_channel), (records, their_records) = socket.socketpair(), socket.socketpair()
        with their_channel, their_records:
            while True:
                try:
                    socket.send_fds(self._requests, [b"f"], [their_channel.fileno(), their_records.fileno()])
                    break
                except BlockingIOError:
                    await asyncio.sleep(0.005)
        worker = Worker(channel, records)
        await worker.greet()
        return worker

    async def take(self) -> Worker:
        try:
            while self._spares:
                if not (spare := self._spares.popleft()).gone.is_set():
                    return spare
            return await self._fork()
        except OSError as error:
            reason = f"cannot start a worker: {str(error) or 'it gave no answer'}"
            raise Denial(Code.ISOLATION_UNAVAILABLE, reason) from None
        finally:
            if not self._refill or self._refill.done():
                self._refill = asyncio.create_task(self._fill(_REFILL_SECONDS))

    async def _fill(self, delay: float) -> None:
        await asyncio.sleep(delay)
        with contextlib.suppress(OSError):
            while len(self._spares) < self._wanted:
                self._spares.append(await self._fork())

    async def start(self) -> None:
        """Returns once workers can be had."""
        self._spares.append(first := await self.take())
        if not self._wanted:
            self._spares.clear()
            first.kill()
        assert self._refill
        await self._refill

    async def close(self) -> None:
        """Every worker that is left dies."""
        if self._refill:
            self._refill.cancel()
        os.close(self._held)
        self._template.kill()
        self._template.wait()
        self._requests.close()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                for spare in self._spares:
                    await spare.gone.wait()
