"""Keep a hung call from hanging the run: on the main thread, and when the process exits."""

from __future__ import annotations

import contextlib
import functools
import math
import signal
import sys
import threading
import time
from collections.abc import Iterator

from oloproof.engine.stop import Stop
from oloproof.model.errors import TimedOut

_AGAIN_AFTER = 0.5
"""The seconds that clean-up code gets before it, too, is interrupted."""


@functools.cache
def exit_despite_hung_threads() -> None:
    """Python waits at exit for every executor's threads, so a hung one would keep it alive.

    After a call has been given up, that wait is limited to a second. The exit status and the
    `atexit` functions are not affected.
    """
    from concurrent.futures import thread as executors

    def stop_waiting() -> None:
        def is_waited_for(thread: threading.Thread) -> bool:
            return not thread.daemon or thread in executors._threads_queues

        others = [t for t in threading.enumerate() if t is not threading.current_thread()]
        deadline = time.monotonic() + 1
        for thread in filter(is_waited_for, others):
            thread.join(max(0, deadline - time.monotonic()))
            if thread.is_alive():
                # An exception here makes Python skip the rest of its wait. It needs no report.
                sys.unraisablehook = lambda _: None
                raise SystemExit

    threading._register_atexit(stop_waiting)  # type: ignore[attr-defined]


class Alarm:
    """Raises `TimedOut` on the main thread, so that a timeout moves no code to another one."""

    def __init__(self, seconds: float | None) -> None:
        """With no `seconds`, or until it is installed, it never rings."""
        self._seconds = seconds or math.inf
        self._deadline: float | None = None
        self._kind: type[BaseException] = TimedOut
        self._closed = threading.Event()
        self._signalling = threading.Lock()
        """Keeps the signal from being sent once its handler has gone."""
        self.rang = False
        """Whether it has rung since it was set, which the application may have ignored."""

    @staticmethod
    def is_possible() -> bool:
        on_main_thread = threading.current_thread() is threading.main_thread()
        return on_main_thread and hasattr(signal, "pthread_kill")

    @property
    def error(self) -> BaseException:
        return self._kind(f"timed out after {self._seconds:g} s")

    @contextlib.contextmanager
    def installed(self, stop: Stop) -> Iterator[None]:
        # SIGALRM is left to pytest-timeout and to the application.
        earlier = signal.signal(signal.SIGVTALRM, self._ring)
        stop.start_thread(self._watch, "oloproof-timeout")
        try:
            yield
        finally:
            with self._signalling:
                self._closed.set()
            signal.signal(signal.SIGVTALRM, earlier)

    def set(self, used: float = 0.0, kind: type[BaseException] = TimedOut) -> None:
        """`used` is how many of the seconds have gone already, and `kind` is what it raises."""
        self._kind = kind
        self.rang = False
        self._deadline = time.monotonic() + self._seconds - used

    def clear(self) -> None:
        self._deadline = None

    @contextlib.contextmanager
    def running(self, used: float = 0.0) -> Iterator[None]:
        self.set(used)
        try:
            yield
        finally:
            self.clear()

    def _is_due(self) -> bool:
        deadline = self._deadline
        return deadline is not None and time.monotonic() > deadline

    def _watch(self) -> None:
        main = threading.main_thread().ident
        assert main is not None
        while not self._closed.wait(min(self._seconds / 20, 0.1)):
            with self._signalling:
                if self._is_due() and not self._closed.is_set():
                    signal.pthread_kill(main, signal.SIGVTALRM)

    def _ring(self, *_: object) -> None:
        if self._is_due():
            self.rang = True
            self._deadline = time.monotonic() + _AGAIN_AFTER
            exit_despite_hung_threads()
            raise self.error
