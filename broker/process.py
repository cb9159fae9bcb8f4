"""What every process that holds secrets or serves requests does for itself."""

import asyncio
import contextlib
import gc
import resource
from collections.abc import Iterator

from broker.codes import Code, Denial

_COLLECT_AFTER = (2000, 10, 10)  # new objects; the command line sets it higher while it starts
_SHRINK_SECONDS = 1


@contextlib.contextmanager
def starting(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise Denial(Code.EGRESS_UNAVAILABLE, f"cannot {what}: {error}") from None


def prepare_process() -> None:
    # A request can take a descriptor for each side and each body.
    with contextlib.suppress(ValueError):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core file would hold the secrets
    gc.freeze()
    gc.set_threshold(*_COLLECT_AFTER)


class Shrinker:
    """glibc keeps what large bodies have used, for the next ones. Other C libraries need no asking."""

    _timer: asyncio.TimerHandle | None = None

    def soon(self, _record: object = None, _denial: object = None) -> None:
        """For a chain's `on_record`, so that an idle process never wakes for this."""
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_SHRINK_SECONDS, self._shrink)

    def _shrink(self) -> None:
        import ctypes

        self._timer = None
        if trim := getattr(ctypes.pythonapi, "malloc_trim", None):
            trim(0)
