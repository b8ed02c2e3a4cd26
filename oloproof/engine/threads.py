"""The threads of a run: one stop state for all, a pool, and ways to outlive a call that hangs.

Python can neither stop a thread nor exit while an ordinary one lasts. So ours are daemons, which
are given up and replaced, and the main thread is interrupted by a signal.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import math
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator

from oloproof.model.errors import OloproofError, TimedOut

Task = Callable[[], bool | None]
"""Returns True to end its thread, which has been replaced."""

_AGAIN_AFTER = 0.5
"""The seconds that clean-up code gets before it, too, is interrupted."""


class Halted(Exception):
    """The run stopped, for the reason in its `Stop`, before some work was done."""


class Stop:
    """Whether, and why, nothing more may start. Any thread may set or read it."""

    def __init__(self) -> None:
        self.halted = False
        """Nothing more starts. What is under way may finish."""
        self.error: BaseException | None = None
        """The first error that stopped the run."""
        self.interrupted = threading.Event()
        """Set on Ctrl-C. From then on, nothing that a conversation gives is a result."""

    def halt(self) -> None:
        self.halted = True

    def fail(self, error: BaseException) -> None:
        self.error = self.error or error
        if isinstance(error, KeyboardInterrupt):
            self.interrupted.set()
        self.halted = True

    def interrupt(self) -> None:
        self.interrupted.set()
        self.halted = True

    @contextlib.contextmanager
    def on_error(self) -> Iterator[None]:
        """Stop the run on whatever the block raises, where there is no caller to raise it to."""
        try:
            yield
        except BaseException as error:
            self.fail(error)

    @property
    def reason(self) -> str | None:
        """Why the run was cut short, in words."""
        if isinstance(self.error, OloproofError):
            return str(self.error)
        if self.error is not None and not isinstance(self.error, KeyboardInterrupt):
            return f"{type(self.error).__name__}: {self.error}"
        return "interrupted" if self.interrupted.is_set() else None

    def start_thread(self, work: Callable[[], object], name: str) -> bool:
        """Start a daemon thread. If the system refuses one, the run stops and this gives False."""
        try:
            threading.Thread(target=work, name=name, daemon=True).start()
        except (RuntimeError, MemoryError) as error:
            self.fail(
                OloproofError(
                    f"the system refused another thread after {threading.active_count()} "
                    f"({error}); lower the concurrency, or raise the limit on threads or memory"
                )
            )
            return False
        return True


class ThreadPool:
    """Up to `size` threads, started as work arrives. The standard pool cannot give one up."""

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
        with contextlib.suppress(queue.Empty):
            while True:
                self._tasks.get_nowait()()

    def _work(self) -> None:
        # A new context keeps one conversation's context variables from reaching the next.
        while not contextvars.Context().run(self._tasks.get()):
            pass

    def close(self) -> None:
        for _ in range(self._started):
            self._tasks.put(lambda: True)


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
