"""A pool of daemon threads. The standard one cannot give up a thread that hangs."""

from __future__ import annotations

import contextvars
import queue
import threading
from collections.abc import Callable

from oloproof.engine.stop import Stop

Task = Callable[[], bool | None]
"""Returns True to end its thread, which has been replaced."""


class ThreadPool:
    """Up to `size` threads, started as work arrives."""

    def __init__(self, size: int, name: str, stop: Stop) -> None:
        self._size = size
        self._name = name
        self._stop = stop
        self._tasks: queue.SimpleQueue[Task] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._started = 0

    def give(self, task: Task) -> None:
        self._tasks.put(task)
        with self._lock:
            is_short = self._started < self._size
            self._started += is_short
        if is_short:
            self.replace_one()

    def replace_one(self) -> None:
        if self._stop.start_thread(self._work, self._name):
            return
        # The run has now stopped, so each queued task only reports that it is over.
        while True:
            try:
                self._tasks.get_nowait()()
            except queue.Empty:
                return

    def _work(self) -> None:
        # A new context keeps one conversation's context variables from reaching the next.
        while not contextvars.Context().run(self._tasks.get()):
            pass

    def close(self) -> None:
        for _ in range(self._started):
            self._tasks.put(lambda: True)
