"""Watches a running command from outside: signals, the deadline, its output, and its end."""

import asyncio
import contextlib
import os
import signal
import threading
from collections.abc import Callable
from typing import IO

from broker.codes import Code, Denial
from broker.sandbox.process import Launcher

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2)
_FROM_KEYBOARD = 0x80  # SI_KERNEL
_INSIST_PRESSES, _INSIST_SECONDS = 3, 2
_CLEANUP_SECONDS = 10
_ASK_SECONDS = 0.02


def hold_signals() -> list[int]:
    """Call before any thread starts. Returns those that the caller ignores, as the command then does."""
    ignored = [number for number in (*_ENDING, *_PASSED_ON) if signal.getsignal(number) is signal.SIG_IGN]
    signal.pthread_sigmask(signal.SIG_BLOCK, {*_ENDING, *_PASSED_ON} - set(ignored))
    return list(map(int, ignored))


class Supervision:
    status: int | None = None  # negative for a signal
    failure: Denial | None = None
    cancelled_by = 0
    by_keyboard = _over = False

    def __init__(self, launcher: Launcher, grace: float, result_limit: int) -> None:
        self._launcher, self._grace, self._room = launcher, grace, result_limit
        self._loop = asyncio.get_running_loop()
        self._presses: list[float] = []
        self._once_running: list[Callable[[], object]] = []
        self.output = (bytearray(), bytearray())

    async def until_gone(self, seconds: float | None) -> None:
        reader, self._writer = await asyncio.open_unix_connection(sock=self._launcher.control.dup())
        for start in self._once_running:
            start()
        process, line = self._launcher.process, b""
        pipes = {
            pipe: kept
            for pipe, kept in zip((process.stdout, process.stderr), self.output, strict=True)
            if pipe
        }
        for pipe, kept in pipes.items():
            os.set_blocking(pipe.fileno(), False)
            self._loop.add_reader(pipe.fileno(), self._read, pipe, kept)
        late = Denial(Code.TIMEOUT, "the command was still running at the deadline")
        timer = None
        if seconds is not None:
            timer = self._loop.call_later(max(0, seconds), self._stop, late, signal.SIGTERM)

        with contextlib.suppress(TimeoutError, OSError):
            async with asyncio.timeout(None) as self._patience:
                if (line := await reader.readline()).startswith(b"exit "):
                    self.status = int(line[5:])
                    self._patience.reschedule(self._loop.time() + self._grace + _CLEANUP_SECONDS)
                    line = await reader.readline()
        self._writer.close()
        self._over = True
        if timer:
            timer.cancel()
        for pipe, kept in pipes.items():
            while self._read(pipe, kept):
                pass
            self._loop.remove_reader(pipe.fileno())
            pipe.close()
        self._conclude(gone=line == b"gone\n")

    def pass_on_signals(self) -> None:
        """Those that `hold_signals` holds."""
        self._once_running.append(
            threading.Thread(target=self._listen_for_signals, name="signals", daemon=True).start
        )

    def stop_when(self, fault: Callable[[], Denial | None]) -> None:
        """Asks often, and kills the command at the first answer."""

        def ask() -> None:
            if why := fault():
                self._stop(why, signal.SIGKILL)
            elif not self._over:
                self._loop.call_later(_ASK_SECONDS, ask)

        self._once_running.append(lambda: self._loop.call_soon(ask))

    def _conclude(self, *, gone: bool) -> None:
        if not gone:
            self.failure = Denial(
                Code.CLEANUP_FAILED, "the command's processes could not be shown to be gone"
            )
        elif self.status is None:
            self.failure = self.failure or Denial(Code.EXECUTION_FAILED, "the sandbox's init was killed")
        elif self.status and self._presses and self._loop.time() - self._presses[-1] < max(self._grace, 1):
            self.failure = self.failure or Denial(Code.CANCELLED, "the command was interrupted")

    def _read(self, pipe: IO[bytes], kept: bytearray) -> bool:
        try:
            data = os.read(pipe.fileno(), 65536)
        except BlockingIOError:
            return False
        self._room -= len(data)
        if self._room < 0:
            self._stop(
                Denial(Code.RESULT_TOO_LARGE, "the command's output is over --result-limit"), signal.SIGKILL
            )
        if self._room < 0 or not data:
            self._loop.remove_reader(pipe.fileno())
            return False
        kept += data
        return True

    def _listen_for_signals(self) -> None:
        held = signal.pthread_sigmask(signal.SIG_BLOCK, ()) & {*_ENDING, *_PASSED_ON}
        with contextlib.suppress(RuntimeError):  # the loop has closed
            while True:
                if hasattr(signal, "sigwaitinfo"):
                    number, cause = signal.sigwaitinfo(held)[:2]
                    from_keyboard = cause == _FROM_KEYBOARD
                else:  # macOS does not say who sent it
                    number, terminal = signal.sigwait(held), self._launcher.terminal
                    from_keyboard = number == signal.SIGINT and terminal.present and terminal.is_ours()
                self._loop.call_soon_threadsafe(self._on_signal, signal.Signals(number), from_keyboard)

    def _on_signal(self, number: signal.Signals, from_keyboard: bool) -> None:
        if number in _PASSED_ON:
            self._send(number)
            return
        self.cancelled_by, self.by_keyboard = number, from_keyboard
        cancelled = Denial(Code.CANCELLED, f"the run was interrupted by {number.name}")
        if from_keyboard and number != signal.SIGHUP:
            # The terminal has told the command too, and a prompt takes Ctrl-C in its stride.
            now = self._loop.time()
            self._presses = [*(when for when in self._presses if now - when < _INSIST_SECONDS), now]
            if len(self._presses) >= _INSIST_PRESSES:
                self._stop(cancelled, signal.SIGKILL)
        else:
            self._stop(cancelled, number)

    def _stop(self, why: Denial, number: signal.Signals) -> None:
        if self.status is not None and why.code is not Code.RESULT_TOO_LARGE:
            return
        if not self.failure and self.status is None:
            self._loop.call_later(self._grace, self._send, signal.SIGKILL)
            with contextlib.suppress(RuntimeError):  # it is over already
                self._patience.reschedule(self._loop.time() + self._grace + _CLEANUP_SECONDS)
        self.failure = self.failure or why
        self._send(number)

    def _send(self, number: int) -> None:
        if not self._writer.is_closing():
            self._writer.write(bytes([number]))
