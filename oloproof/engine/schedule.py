"""The driver of jobs: what plays next, on which thread, and for how long.

A job is played on the main thread, or ahead on a thread of its own while others judge. A thread
that outlives the timeout is given up and replaced.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from oloproof.engine.job import Job, Opener, UsedSessions
from oloproof.engine.settings import Settings
from oloproof.engine.threads import Alarm, Halted, Stop, ThreadPool, exit_despite_hung_threads
from oloproof.model.case import Recording
from oloproof.model.errors import TimedOut

T = TypeVar("T")
R = TypeVar("R")

_INTERRUPT_DELAY = 0.25
"""The seconds in which Ctrl-C is expected to reach us, if it is what killed a child process."""
_CLOSING_TIME = 1.0
_BLOCKED_LOOP = (
    "blocked the event loop that async sessions share; look for a sync call inside an "
    "`async def`, and await asyncio.to_thread(...) for it, or make the session sync"
)


class Schedule:
    """The main thread submits jobs in order, and waits for each in its turn."""

    def __init__(self, settings: Settings, stop: Stop) -> None:
        self.stop = stop
        self.notes: dict[str, None] = {}
        """What the run's summary is to say, each thing once."""
        self.alarm = Alarm(settings.timeout)
        """The timeout on the main thread. It rings only once it is installed."""
        self._settings = settings
        self._used = UsedSessions()
        self._players = ThreadPool(settings.concurrency, "oloproof-conversation", stop)
        self._judges = ThreadPool(
            settings.judge_concurrency or settings.concurrency, "oloproof-judge", stop
        )
        self._open: set[Job] = set()
        self._clocks: dict[Job, float] = {}
        """When each conversation or teardown began. Whoever removes a job gives its result."""
        self._awaited: Job | None = None
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._watching = False
        self._closed = threading.Event()

    def window(self, position: int, *, stops_early: bool, stops_at_failure: bool = False) -> int:
        """How many jobs, from the one being waited for, may have been submitted."""
        width = self._settings.width
        if self._settings.is_capped:
            return width
        if stops_early:
            # After the first wave, at most a third of what was started can turn out unneeded.
            return min(2 * width - 1, max(width - position, position // 2, 1))
        if stops_at_failure:
            return 2 * width
        return max(1024, 4 * width)

    def play_here(self, job: Job, opener: Opener, used_seconds: float) -> None:
        """Play and evaluate a job on the main thread. The caller runs its body and closes it.

        `used_seconds` is how much of the timeout its set-up has taken already.
        """
        if job.needs_adapter:
            if (recording := self._converse_here(job, opener, used_seconds)) is None:
                return
            job.answered(recording)
        job.check()
        job.secure()
        job.judge()
        job.evaluated = True

    def _converse_here(self, job: Job, opener: Opener, used_seconds: float) -> Recording | None:
        session = job.open()
        recording = None
        try:
            with contextlib.suppress(TimedOut), self.alarm.running(used_seconds):
                recording = job.converse(opener, self._used)
        except KeyboardInterrupt:
            job.session = None  # Its task is still busy with the turn, and stopping must be quick.
            session.play.abandon()
            raise
        finally:
            self.alarm.clear()  # It may have rung just as it was being cleared.
        if not self.alarm.rang:
            return recording
        if session.wait.task and (blocker := session.wait.task.blocker()):
            self.notes[f"{blocker} {_BLOCKED_LOOP}"] = None
        session.play.abandon()
        return session.play.lost(self.alarm.error)

    def submit(self, job: Job, opener: Opener, *, urgent: bool = False) -> None:
        """An `urgent` job gets a thread even if later jobs' open sessions hold all the others."""
        job.submitted = True
        self._open.add(job)
        if self._settings.timeout is not None and not self._watching:
            self._watching = self.stop.start_thread(self._watch, "oloproof-timeout")
        if not job.needs_adapter:
            self._judges.give(lambda: self._evaluate_stored(job))
        elif not urgent:
            self._players.give(lambda: self._play(job, opener))
        elif not self.stop.start_thread(lambda: self._play(job, opener), "oloproof-conversation"):
            self._mark(job, evaluated=True, closed=True)

    def wait(self, job: Job, *, until_closed: bool = False) -> None:
        """Wait until the job is evaluated, and perhaps torn down. Only the main thread may."""
        self._awaited = job
        while not (job.evaluated and (job.closed or not until_closed)):
            if self.stop.interrupted.is_set():
                raise KeyboardInterrupt
            if job.loop is None:
                with contextlib.suppress(queue.Empty):
                    self._wakes.get(timeout=0.2)
            else:
                import asyncio

                # A fixture's loop runs only while the main thread runs it.
                job.loop.run_until_complete(asyncio.sleep(0.002))

    def release(self, job: Job) -> None:
        """Let a session that was kept open for its test be torn down."""
        if job.errands is not None:
            job.errands.put(None)

    def drop(self, job: Job) -> None:
        """Ask no further turn of a job whose result is no longer wanted. It is still torn down."""
        job.dropped = True
        self.release(job)
        if (session := job.session) is not None and job.trial is None:
            session.play.abandon()

    def give_up(self, job: Job, cause: str) -> bool:
        """Treat a conversation that is under way as timed out. False if it is not under way."""
        started = self._clocks.get(job)
        return started is not None and job.trial is None and self._abandon(job, started, cause)

    def drain(self) -> None:
        """Wait until every session is closed."""
        jobs = list(self._open)
        for job in jobs:
            self.release(job)
        for job in jobs:
            self.wait(job, until_closed=True)

    def close(self) -> None:
        """Stop at once. Turns under way are given up. Teardowns and judges get a moment to end."""
        self._closed.set()
        if self._clocks:
            exit_despite_hung_threads()
        for job in list(self._open):
            self.drop(job)
        deadline = time.monotonic() + _CLOSING_TIME
        while time.monotonic() < deadline and any(job.trial for job in list(self._open)):
            time.sleep(0.01)
        self._players.close()
        self._judges.close()

    def play(
        self,
        jobs: Iterable[tuple[Job, Opener]],
        admit: Callable[[Job], bool],
        *,
        stops_early: bool = False,
    ) -> Iterator[Job]:
        """Play jobs that have no test body, and give each back in order once it is closed."""
        coming = iter(jobs)
        waiting: collections.deque[Job] = collections.deque()
        for position in itertools.count():
            window = self.window(position, stops_early=stops_early)
            while len(waiting) < window and not self.stop.halted and (pair := next(coming, None)):
                if admit(pair[0]):
                    self.submit(*pair)
                    waiting.append(pair[0])
            if not waiting:
                break
            job = waiting.popleft()
            if stops_early and not admit(job):
                self.drop(job)
                continue
            self.wait(job, until_closed=True)
            yield job
        self.drain()

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Apply a function on the judges' threads. Raises whatever stops the run meanwhile."""
        results: dict[int, R] = {}
        ended: queue.SimpleQueue[None] = queue.SimpleQueue()

        def task(index: int) -> None:
            with self.stop.on_error():
                if not self.stop.halted:
                    results[index] = function(items[index])
            ended.put(None)

        for index in range(len(items)):
            self._judges.give(functools.partial(task, index))
        for _ in items:
            ended.get()
        if self.stop.halted:
            raise Halted
        return [results[index] for index in range(len(items))]

    # The rest runs on the pools' threads.

    def _play(self, job: Job, opener: Opener) -> bool:
        """Take a job through its lifecycle. Gives True if this thread has been replaced."""
        if self.stop.halted or job.dropped:
            self._mark(job, evaluated=True, closed=True)
            return False
        recording = None
        job.open()
        self._clocks[job] = started = time.monotonic()
        with self.stop.on_error():
            recording = job.converse(opener, self._used)
        if self._clocks.pop(job, None) is None:
            # It timed out. Its result is in, and nobody waits for its teardown.
            with contextlib.suppress(BaseException):
                job.close()
            return True
        if recording is not None and recording.error is not None:
            self.stop.interrupted.wait(min(time.monotonic() - started, _INTERRUPT_DELAY))
        if recording is not None and not (job.dropped or self.stop.interrupted.is_set()):
            with self.stop.on_error():
                job.answered(recording)
                job.check()
        is_kept_open = self._keep_open(job)
        self._clocks[job] = time.monotonic()
        with self.stop.on_error():
            job.close(interrupted=self.stop.interrupted.is_set())
        if self._clocks.pop(job, None) is None:
            return True
        self._mark(job, closed=True, evaluated=not (is_kept_open or job.plan.judges))
        return False

    def _keep_open(self, job: Job) -> bool:
        """Start the judges, and serve the test body if it may look at this session."""
        if job.plan.judges:
            self._judges.give(lambda: self._judge(job))
        # One at a time, the next set-up may undo this conversation as surely as a teardown.
        is_alone = self._settings.concurrency == 1
        if job.errands is None or not (is_alone or job.has_teardown or job.open().has_teardown):
            return False
        self._mark(job, evaluated=not job.plan.judges)
        while (errand := job.errands.get()) is not None:
            errand()
        return True

    def _judge(self, job: Job) -> None:
        with self.stop.on_error():
            if not (job.dropped or self.stop.error):
                job.judge()
        self._mark(job, evaluated=True)

    def _evaluate_stored(self, job: Job) -> None:
        if not (self.stop.halted or job.dropped):
            with self.stop.on_error():
                job.check()
                job.judge()
        self._mark(job, evaluated=True, closed=True)

    def _mark(self, job: Job, *, evaluated: bool = False, closed: bool = False) -> None:
        if evaluated:
            job.evaluated = True
        if closed:
            job.closed = True
        if job.evaluated and job.closed:
            self._open.discard(job)
        if job is self._awaited:
            self._wakes.put(None)

    # The rest runs on the timeout's thread.

    def _watch(self) -> None:
        timeout = self._settings.timeout
        assert timeout is not None
        while not self._closed.wait(min(timeout / 20, 0.1)):
            for job, started in self._clocks.copy().items():
                if time.monotonic() - started > timeout:
                    with self.stop.on_error():
                        self._time_out(job, started, f"timed out after {timeout:g} s")

    def _time_out(self, job: Job, started: float, cause: str) -> None:
        if (session := job.session) and (task := session.wait.task) and (blocker := task.blocker()):
            self.notes[f"{blocker} {_BLOCKED_LOOP}"] = None
            if blocker != session.wait.name and task.move():
                if job in self._clocks:
                    self._clocks[job] = time.monotonic()
                return
            cause += f", while {blocker} blocked the event loop"
        self._abandon(job, started, cause)

    def _abandon(self, job: Job, started: float, cause: str) -> bool:
        session = job.session
        if self._clocks.get(job) != started or self._clocks.pop(job, None) is None:
            return False
        exit_despite_hung_threads()
        self._players.replace_one()
        if session is None:
            job.teardown_failed(TimeoutError(f"the adapter's teardown {cause}"))
            self._mark(job, closed=True, evaluated=not job.plan.judges)
            return True
        if not job.dropped:
            job.answered(session.play.lost(TimedOut(cause)))
        session.play.abandon()
        self._mark(job, evaluated=True, closed=True)
        return True
