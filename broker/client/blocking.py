"""The same client for code that is not async. Its requests run on a thread of its own."""

import asyncio
import copy
import functools
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, Self

from broker.client.errors import CancelledError, ConfigurationError
from broker.client.routes import AsyncClient
from broker.codes import Code

_LOOK_SECONDS = 0.02


def _blocking[**P, T](
    method: Callable[Concatenate[AsyncClient, P], Coroutine[Any, Any, T]],
) -> "Callable[Concatenate[Client, P], T]":
    @functools.wraps(method)
    def wait(client: "Client", /, *arguments: P.args, **options: P.kwargs) -> T:
        return client._wait(lambda: method(client._client, *arguments, **options))

    return wait


class Client:
    """It takes what `AsyncClient` takes, and may be shared between threads."""

    _cancel: threading.Event | None = None

    def __init__(self, address: str, **options: Any) -> None:
        self._client, self._loop = AsyncClient(address, **options), asyncio.new_event_loop()
        self._closed, self._closing = threading.Event(), threading.Lock()  # shared with those of `until`
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="egress-broker client", daemon=True
        )
        self._thread.start()

    def until(self, cancel: threading.Event) -> Self:
        """The same client, but once `cancel` is set its requests stop and raise `CancelledError`."""
        view = copy.copy(self)
        view._cancel = cancel
        return view

    def _wait[T](self, start: Callable[[], Coroutine[Any, Any, T]]) -> T:
        ended, tasks = threading.Event(), list[asyncio.Task[T]]()

        async def work() -> T:  # so that a wrong argument is raised to the caller too
            return await start()

        def begin() -> None:
            tasks.append(task := self._loop.create_task(work()))
            task.add_done_callback(lambda _: ended.set())

        if not (self._cancel and self._cancel.is_set()):
            with self._closing:  # or it could be handed to a loop that has stopped
                if self._closed.is_set():
                    raise ConfigurationError(Code.REQUEST_INVALID.text, "the client is closed")
                self._loop.call_soon_threadsafe(begin)
            try:
                while not ended.wait(_LOOK_SECONDS if self._cancel else None):
                    if self._cancel and self._cancel.is_set():
                        break
            finally:  # also on Ctrl-C
                if not ended.is_set():
                    self._loop.call_soon_threadsafe(lambda: tasks[0].cancel())
                    ended.wait()
        if not tasks or tasks[0].cancelled():
            raise CancelledError(Code.CANCELLED.text, Code.CANCELLED.message)
        return tasks[0].result()

    def close(self) -> None:
        """Requests that other threads still wait for are cancelled."""

        async def close() -> None:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
            await self._client.close()

        with self._closing:
            if self._closed.is_set():
                return
            self._closed.set()
        asyncio.run_coroutine_threadsafe(close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    create_sandbox = _blocking(AsyncClient.create_sandbox)
    sandboxes = _blocking(AsyncClient.sandboxes)
    sandbox = _blocking(AsyncClient.sandbox)
    install_grant = _blocking(AsyncClient.install_grant)
    cancel_sandbox = _blocking(AsyncClient.cancel_sandbox)
    destroy_sandbox = _blocking(AsyncClient.destroy_sandbox)
    issue_grant = _blocking(AsyncClient.issue_grant)
    revoke_grant = _blocking(AsyncClient.revoke_grant)
    call = _blocking(AsyncClient.call)
    cli = _blocking(AsyncClient.cli)
    hook = _blocking(AsyncClient.hook)
    batch = _blocking(AsyncClient.batch)
    result = _blocking(AsyncClient.result)
    decide = _blocking(AsyncClient.decide)
    cancel_call = _blocking(AsyncClient.cancel_call)
    classify = _blocking(AsyncClient.classify)
