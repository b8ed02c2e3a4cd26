"""One long-lived event loop, so that async clients shared between conversations keep working."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import queue
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


class _DaemonExecutor(ThreadPoolExecutor):
    """For `asyncio.to_thread`: the stock pool would cap concurrency and hold up the exit."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(fn(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future


_starting = threading.Lock()


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_DaemonExecutor())

    def spin() -> None:
        while True:
            # sys.exit() in one application task must not end the other conversations.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    threading.Thread(target=spin, name="oloproof-loop", daemon=True).start()
    return loop


class Errand:
    """Awaits things for a thread, all in one task, as `async with` and cancel scopes require."""

    def __init__(self) -> None:
        with _starting:
            self._loop = _loop()
        self._work: asyncio.Queue[Awaitable[Any] | None] = asyncio.Queue()
        self._replies: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self._task: asyncio.Task[None] | None = None
        self._busy = False

    def wait(self, awaitable: Awaitable[Any]) -> Any:
        self._loop.call_soon_threadsafe(self._accept, awaitable)
        value, error = self._replies.get()
        if error is not None:
            raise error
        return value

    def cancel(self) -> None:
        """Cancel what is being awaited. The task lives on, for the clean-up that follows."""
        self._loop.call_soon_threadsafe(lambda: self._busy and self._task and self._task.cancel())

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._work.put_nowait, None)

    def _accept(self, awaitable: Awaitable[Any]) -> None:
        self._work.put_nowait(awaitable)
        self._task = self._task or self._loop.create_task(self._serve())

    async def _serve(self) -> None:
        while (awaitable := await self._work.get()) is not None:
            self._busy = True
            try:
                self._replies.put((await awaitable, None))
            except BaseException as error:
                self._replies.put((None, error))
            self._busy = False
