"""Play a conversation on the main thread, with the fixtures that pytest has set up there."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import pytest

from oloproof.engine.hangs import Alarm
from oloproof.engine.job import Job
from oloproof.engine.schedule import blocked_loop
from oloproof.model.case import Recording
from oloproof.model.errors import TimedOut
from pytest_oloproof.async_fixtures import FixtureLoops, is_async
from pytest_oloproof.collect import FIXTURES, JOB


class SerialPlayer:
    def __init__(self, timeout: float | None, loops: FixtureLoops, notes: dict[str, None]) -> None:
        self.alarm = Alarm(timeout)
        self._loops = loops
        self._notes = notes
        self._set_up_seconds = 0.0

    @contextlib.contextmanager
    def setting_up(self, request: pytest.FixtureRequest) -> Iterator[None]:
        """The timeout covers the adapter's set-up with the turns, and its teardown apart."""
        started = time.monotonic()
        request.addfinalizer(self.alarm.clear)  # Finalizers run in reverse.
        with self.alarm.running():
            yield
        # pytest goes on to the other teardowns only after an ordinary exception.
        request.addfinalizer(lambda: self.alarm.set(kind=TimeoutError))
        self._set_up_seconds = time.monotonic() - started

    def awaits_adapter(self, item: pytest.Function, definition: Any) -> bool:
        """An async adapter goes on its fixtures' loop, unless a plugin's test is to use it."""
        fixtures = item.stash[FIXTURES]
        plugin_has_it = not is_async(definition.func)
        return fixtures.is_async("adapter") and not (plugin_has_it and fixtures.adapter_is_used)

    def open_async_adapter(self, item: pytest.Function, request: pytest.FixtureRequest) -> Any:
        job = item.stash[JOB]
        fixtures = item.stash[FIXTURES]
        job.loop = self._loops.loop_of(item, fixtures.behind_adapter)
        arguments = {name: request.getfixturevalue(name) for name in fixtures.arguments("adapter")}
        request.addfinalizer(lambda: self._close(job))
        return fixtures.call("adapter", item, arguments, job.open())

    def play(self, item: pytest.Function, adapter: object) -> None:
        job = item.stash[JOB]
        if job.needs_adapter:
            job.loop = self._loops.loop_of(item, item.stash[FIXTURES].behind_adapter)
            item.addfinalizer(lambda: self._close(job))
            if (recording := self._converse(job, adapter)) is None:
                return
            job.answered(recording)
        # The answer is stored before any of the user's code could end the process.
        if not all(spec.transcript_only for _, spec in job.plan.checks):
            job.sink.flush()
        job.check()
        job.sink.flush()
        job.judge()
        job.evaluated = True

    def _converse(self, job: Job, adapter: object) -> Recording | None:
        session = job.open()
        recording = None
        try:
            with contextlib.suppress(TimedOut), self.alarm.running(self._set_up_seconds):
                recording = job.converse(lambda _: adapter)
        except KeyboardInterrupt:
            job.session = None  # Its task is still busy with the turn, and stopping must be quick.
            session.play.abandon()
            raise
        finally:
            self.alarm.clear()  # It may have rung just as it was being cleared.
            self._set_up_seconds = 0.0
        if not self.alarm.rang:
            return recording
        if session.wait.task and (blocker := session.wait.task.blocker()):
            self._notes[blocked_loop(blocker)] = None
        session.play.abandon()
        return session.play.lost(self.alarm.error)

    def _close(self, job: Job) -> None:
        if job.session is not None and job.session.has_teardown:
            with self.alarm.running():
                job.close()
        job.close()
        raise_teardown_error(job)


def raise_teardown_error(job: Job) -> None:
    """Let pytest report it, once."""
    if (error := job.teardown_error) is not None:
        job.teardown_error = None
        raise error
