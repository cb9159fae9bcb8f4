"""The terminal that the broker shares with the command, if there is one."""

import contextlib
import os
import signal
import termios


class Terminal:
    present = False

    def __init__(self, *, shared: bool) -> None:
        if shared:
            with contextlib.suppress(OSError, termios.error):
                self._descriptor = os.open("/dev/tty", os.O_RDWR)
                self._modes = termios.tcgetattr(self._descriptor) if self.is_ours() else None
                self.present = True

    def is_ours(self) -> bool:
        return os.tcgetpgrp(self._descriptor) == os.getpgrp()

    def take_back(self, *, reset: bool) -> None:
        """A shell in the sandbox cannot hand it back, and a killed editor leaves it raw."""
        if not self.present or not self._modes:
            return
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)
        with contextlib.suppress(OSError, termios.error):
            try:
                os.killpg(os.tcgetpgrp(self._descriptor), 0)
            except ProcessLookupError:
                os.tcsetpgrp(self._descriptor, os.getpgrp())
            if reset and self.is_ours():
                termios.tcsetattr(self._descriptor, termios.TCSANOW, self._modes)
