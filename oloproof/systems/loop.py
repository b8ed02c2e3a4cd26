"""One long-lived event loop, so that async clients shared between conversations keep working."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import contextvars
import queue
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from oloproof.model.errors import OloproofError

_Outcome = tuple[Any, BaseException | None]
_Step = tuple[Awaitable[Any], Callable[[_Outcome], None]]

_BLOCKED_AFTER = 0.25
"""The seconds for which a loop must ignore us before it counts as blocked."""
_lock = threading.Lock()
_shared: _Mailbox | None = None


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


class _Mailbox:
    """Calls functions on a loop from other threads, with one wake-up for all that are waiting."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.is_retired = False
        """Set once the loop was blocked. It may never come back, so later work gets a new one."""
        self._calls: collections.deque[Callable[[], object]] = collections.deque()
        self._is_waking = False

    def post(self, call: Callable[[], object]) -> None:
        self._calls.append(call)
        if not self._is_waking:
            self._is_waking = True
            self.loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._is_waking = False
        while self._calls:
            self._calls.popleft()()


def _shared_loop() -> _Mailbox:
    """The process's loop. Clients outlive a run, so the loop that they are bound to must too."""
    global _shared
    with _lock:
        if _shared is None or _shared.is_retired:
            loop = asyncio.new_event_loop()
            loop.set_default_executor(_DaemonExecutor())
            thread = threading.Thread(target=_spin, args=(loop,), name="oloproof-loop", daemon=True)
            try:
                thread.start()
            except RuntimeError as error:
                raise OloproofError(f"the event loop's thread cannot start: {error}") from None
            _shared = _Mailbox(loop)
        return _shared


def _spin(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        # sys.exit() in one application task must not end the other conversations.
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


class LoopTask:
    """Awaits things for a thread, all in one task, as `async with` and cancel scopes require.

    `borrowed` is a fixture's loop, which only the main thread runs. Without one, ours is used.
    """

    def __init__(self, name: str, borrowed: asyncio.AbstractEventLoop | None) -> None:
        self._name = name
        self._borrowed = borrowed is not None
        self._unstarted: list[_Step] = []
        """Holds the step that is waited for, until the loop takes it."""
        self._busy = False
        self._is_last_step = False
        self._context = contextvars.copy_context()
        self._use(_shared_loop() if borrowed is None else _Mailbox(borrowed))

    def _use(self, mailbox: _Mailbox) -> None:
        self._mailbox = mailbox
        self._loop = mailbox.loop
        self._wakes: asyncio.Queue[bool] = asyncio.Queue()
        self._task: asyncio.Task[None] | None = None

    def wait(self, awaitable: Awaitable[Any]) -> Any:
        if self._borrowed and threading.current_thread() is threading.main_thread():
            done: asyncio.Future[_Outcome] = self._loop.create_future()
            self._begin((awaitable, done.set_result))
            value, error = self._loop.run_until_complete(done)
        else:
            outcomes: queue.SimpleQueue[_Outcome] = queue.SimpleQueue()
            self._begin((awaitable, outcomes.put))
            value, error = outcomes.get()
        if error is not None:
            raise error
        return value

    def _begin(self, step: _Step) -> None:
        if self._mailbox.is_retired:
            self.close()
            self._use(_shared_loop())
        self._unstarted.append(step)
        wakes = self._wakes
        self._mailbox.post(lambda: self._wake(wakes))

    def _wake(self, wakes: asyncio.Queue[bool]) -> None:
        if wakes is self._wakes:  # Otherwise this task has moved to another loop.
            wakes.put_nowait(True)
            self._task = self._task or self._loop.create_task(
                self._serve(wakes), name=self._name, context=self._context.copy()
            )

    async def _serve(self, wakes: asyncio.Queue[bool]) -> None:
        while await wakes.get() and wakes is self._wakes and self._unstarted:
            awaitable, give = self._unstarted.pop(0)
            self._busy = True
            try:
                outcome: _Outcome = (await awaitable, None)
            except BaseException as error:
                outcome = (None, error)
            self._busy = False
            is_last = self._is_last_step
            give(outcome)
            if is_last:
                return

    def cancel(self) -> None:
        """Cancel what is being awaited. The task lives on, for the clean-up that follows."""
        self._call_soon(lambda: self._busy and self._task and self._task.cancel())

    def close(self) -> None:
        if self._borrowed and not (self._busy or self._loop.is_closed()):
            # A fixture's loop may never run again, so the task is ended now.
            self._is_last_step = True
            self.wait(asyncio.sleep(0))
        else:
            wakes = self._wakes
            self._call_soon(lambda: wakes.put_nowait(False))

    def _call_soon(self, call: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # A borrowed loop may have been closed by now.
            self._mailbox.post(call)

    def blocker(self) -> str | None:
        """The name of the task that keeps this one's loop from running, if any does."""
        if self._borrowed or not (self._busy or self._unstarted):
            return None
        running = asyncio.current_task(self._loop)
        if not self._mailbox.is_retired:
            alive = threading.Event()
            self._loop.call_soon_threadsafe(alive.set)
            deadline = time.monotonic() + _BLOCKED_AFTER
            while time.monotonic() < deadline:
                if alive.wait(0.01) or asyncio.current_task(self._loop) is not running:
                    return None
        if running is None:
            return None
        self._mailbox.is_retired = True
        return running.get_name()

    def move(self) -> bool:
        """Leave a blocked loop, which is possible only if it has not begun the present step."""
        try:
            step = self._unstarted.pop()
        except IndexError:
            return False
        self._begin(step)
        return True
