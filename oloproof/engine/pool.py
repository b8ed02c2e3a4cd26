"""Run many jobs at once: a thread for each conversation, and other threads for the judges.

The threads are daemons, and one that outlives the timeout is written off and replaced, since
Python can neither stop a hung call nor, otherwise, exit while one lasts.
"""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable

from oloproof.engine.job import Job, Opener
from oloproof.model.errors import Unavailable

_Task = Callable[[], bool | None]
"""Returns True if its thread has been replaced."""


class _Crew:
    """Up to `size` threads, started as work arrives."""

    def __init__(self, size: int, name: str) -> None:
        self._size, self._name, self._hired = size, name, 0
        self._tasks: queue.SimpleQueue[_Task] = queue.SimpleQueue()
        self._lock = threading.Lock()

    def give(self, task: _Task) -> None:
        self._tasks.put(task)
        with self._lock:
            short, self._hired = self._hired < self._size, min(self._hired + 1, self._size)
        if short:
            self.hire()

    def hire(self) -> None:
        threading.Thread(target=self._work, name=self._name, daemon=True).start()

    def _work(self) -> None:
        while not self._tasks.get()():
            pass

    def dismiss(self) -> None:
        for _ in range(self._hired):
            self._tasks.put(lambda: True)


class Pool:
    def __init__(self, concurrency: int, judges: int | None, timeout: float | None) -> None:
        self.error: BaseException | None = None
        """The first error that stops the run."""
        self._players = _Crew(concurrency, "oloproof-conversation")
        self._judges = _Crew(judges or concurrency, "oloproof-judge")
        self._playing: dict[Job, float] = {}
        self._finished: queue.SimpleQueue[Job] = queue.SimpleQueue()
        self._halted = False
        self._closed = threading.Event()
        if timeout is not None:
            threading.Thread(target=self._watch, args=(timeout,), daemon=True).start()

    def submit(self, job: Job, opener: Opener) -> None:
        if job.needs_adapter:
            self._players.give(lambda: self._converse(job, opener))
        else:
            self._judges.give(lambda: self._finish(job, None if self._halted else job.evaluate))

    def next_finished(self, seconds: float = 0.2) -> Job | None:
        """Each submitted job comes back once, with no trial if it never started."""
        try:
            return self._finished.get(timeout=seconds)
        except queue.Empty:
            return None

    def halt(self) -> None:
        """Start nothing more. What is under way may finish."""
        self._halted = True

    def close(self) -> None:
        """Halt, and write off what is under way without waiting for it."""
        self.halt()
        self._closed.set()
        for job in list(self._playing):
            if self._playing.pop(job, None) is not None and job.play is not None:
                job.play.abandon()
        self._players.dismiss()
        self._judges.dismiss()

    def _converse(self, job: Job, opener: Opener) -> bool:
        if self._halted:
            self._finish(job)
            return False
        job.start()
        self._playing[job] = time.monotonic()
        try:
            recording = job.converse(opener)
        except BaseException as error:
            if self._playing.pop(job, None) is None:
                return True
            self._fail(error)
            self._finish(job)
            return False
        # Whoever pops the job, this thread or the watcher, is the one to give its result.
        if self._playing.pop(job, None) is None:
            return True
        if self._attempt(lambda: job.answered(recording)) and not job.plan.has_judges:
            self._finish(job, job.evaluate)
        else:
            self._queue_for_judging(job)
        return False

    def _queue_for_judging(self, job: Job) -> None:
        self._judges.give(lambda: self._finish(job, None if self.error else job.evaluate))

    def _finish(self, job: Job, last_step: Callable[[], None] | None = None) -> None:
        if last_step is not None and not self._closed.is_set():
            self._attempt(last_step)
        job.done = True
        self._finished.put(job)

    def _attempt(self, step: Callable[[], None]) -> bool:
        try:
            step()
        except BaseException as error:
            self._fail(error)
            return False
        return True

    def _fail(self, error: BaseException) -> None:
        self.error = self.error or error
        self.halt()

    def _watch(self, timeout: float) -> None:
        while not self._closed.wait(min(timeout / 20, 0.1)):
            for job, started in self._playing.copy().items():
                if time.monotonic() - started > timeout and self._playing.pop(job, 0):
                    self._time_out(job, timeout)

    def _time_out(self, job: Job, timeout: float) -> None:
        play, late = job.start(), f"timed out after {timeout:g} s"
        if (recording := play.recording) is None:
            recording = play.lost(Unavailable(late))
        else:
            play.teardown_error = TimeoutError(f"the adapter's teardown {late}")
        play.abandon()
        self._players.hire()
        self._attempt(lambda: job.answered(recording))
        self._queue_for_judging(job)
