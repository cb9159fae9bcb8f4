"""Work that may hang."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future


async def apart[*A, T](function: Callable[[*A], T], *arguments: *A) -> T:
    """On a thread of its own. The loop's pool has only a few, and all else would wait for them."""
    result: Future[T] = Future()

    def work() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(function(*arguments))
            except BaseException as error:
                result.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return await asyncio.wrap_future(result)
