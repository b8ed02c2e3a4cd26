"""Each item's turn: play its conversation, run its body, and tear it down.

Serially, pytest sets the fixtures up and the conversation is played on the main thread. With
concurrency, a thread has done both ahead of time, and pytest is handed the values that it made.
"""

from __future__ import annotations

import contextvars
import time
from collections.abc import Callable, Generator, Sequence
from typing import Any, NoReturn

import pytest

from oloproof.engine.job import Job, Unstored
from oloproof.engine.schedule import Schedule
from oloproof.engine.stop import Stop
from oloproof.engine.terms import Terms
from oloproof.model.case import Recording
from oloproof.model.entries import Finished
from oloproof.model.errors import OloproofError, describe
from pytest_oloproof import _compat
from pytest_oloproof.adapter import per_item
from pytest_oloproof.async_fixtures import FixtureLoops
from pytest_oloproof.capture import report_printed
from pytest_oloproof.collect import FIXTURES, JOB, is_our_fixture
from pytest_oloproof.lookahead import AHEAD, Lookahead, Shared, call_on_its_thread
from pytest_oloproof.manifest import STOPPED, Director
from pytest_oloproof.options import Options
from pytest_oloproof.outcomes import Outcomes
from pytest_oloproof.serial import SerialPlayer, raise_teardown_error

_NOT_OURS = object()
_STAND_IN = object()
"""A fixture's value where the real one was not needed, or its conversation was lost."""


class Runner:
    def __init__(
        self,
        options: Options,
        terms: Terms,
        director: Director,
        outcomes: Outcomes,
        loops: FixtureLoops,
        stop: Stop,
    ) -> None:
        self.outcomes = outcomes
        self.schedule = Schedule(options.settings, stop)
        self.serial = SerialPlayer(options.settings.timeout, loops, self.schedule.notes)
        self.seconds = 0.0
        """Spent waiting for conversations and their judges."""
        self._options = options
        self._terms = terms
        self._director = director
        self._loops = loops
        self._stop = stop
        self.lookahead = self._look_ahead_in(())
        self._setting_up: pytest.Function | None = None
        self._adapter_error: BaseException | None = None
        self._last_session: object = None

    def _look_ahead_in(self, items: Sequence[pytest.Item]) -> Lookahead:
        return Lookahead(self.schedule, items, self.admit, stops_early=self._terms.stops_early)

    def expect(self, items: Sequence[pytest.Item]) -> None:
        """The items that this process will run next, in order."""
        self.lookahead = self._look_ahead_in(items)

    def admit(self, job: Job) -> bool:
        if not self._terms.is_limited or isinstance(job.sink, Unstored):
            return True
        return self._director.admit(job.key, job.needs_adapter)

    def _plays_ahead(self, item: pytest.Function) -> bool:
        if not self._options.is_concurrent or self._options.dry:
            return False
        if self._options.settings.concurrency == 1 and not item.stash[JOB].plan.suite.judges:
            return False
        obstacle = item.stash[FIXTURES].obstacle
        if item.config.option.usepdb or getattr(item.config.option, "trace", False):
            obstacle = "the debugger is on"
        if obstacle is not None:
            suite = item.stash[JOB].plan.suite.name
            self.schedule.notes[f'suite "{suite}" ran serially, because {obstacle}'] = None
        return obstacle is None

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Function) -> Generator[None]:
        if JOB not in item.stash or self._options.dry:
            return (yield)
        job = item.stash[JOB]
        if self._stop.halted and not job.submitted:
            self._halt(item)
        self._setting_up = item
        try:
            yield
        except (KeyboardInterrupt, pytest.skip.Exception):
            raise
        except BaseException as error:
            if error is not self._adapter_error:
                raise
            if isinstance(error, OloproofError):
                self._halt(item, error)
            if job.trial is None:
                job.answered(job.open().play.lost(error))
                job.sink.flush()
            elif job.trial.recording.error is None:
                raise
        finally:
            self._setting_up = None
        self._play(item, _compat.fixture_getter(item))
        return None

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: pytest.FixtureRequest) -> object:
        """Give the fixtures whose values are ours to give. None leaves one to pytest."""
        value = _NOT_OURS
        item = self._setting_up
        if is_our_fixture(fixturedef) and JOB in request.node.stash:
            value = self._our_value(fixturedef.argname, request)
        elif item and fixturedef.argname in item.stash[FIXTURES].on_thread:
            value = self._users_value(item, fixturedef, request)
        if value is _NOT_OURS:
            return None
        _compat.give_fixture_value(fixturedef, request, value)
        return True

    def _our_value(self, name: str, request: pytest.FixtureRequest) -> Any:
        """Our fixtures ask for no `request` themselves, since pytest is slow to make one."""
        if name == "case":
            return request.param
        recording = self._play(request.node, request.getfixturevalue)
        return recording.conversation if name == "conversation" else recording.final_output

    def _users_value(self, item: pytest.Function, definition: Any, request: Any) -> Any:
        if not per_item(definition, item):
            return _NOT_OURS
        if self._plays_ahead(item):
            return self._made_ahead(item, definition.argname)
        if definition.argname != "adapter":
            return _NOT_OURS
        if item.stash[JOB].trial and not item.stash[FIXTURES].adapter_is_used:
            return _STAND_IN
        if self.serial.awaits_adapter(item, definition):
            return self.serial.open_async_adapter(item, request)
        return _NOT_OURS

    @pytest.hookimpl(wrapper=True, specname="pytest_fixture_setup")
    def pytest_fixture_setup_watch(
        self, fixturedef: Any, request: Any
    ) -> Generator[None, Any, Any]:
        item = self._setting_up
        if item is None:
            return (yield)
        is_adapter = fixturedef.argname == "adapter"
        try:
            is_timed = is_adapter and self._options.settings.timeout is not None
            if not (is_timed and per_item(fixturedef, item)) or self._plays_ahead(item):
                return (yield)
            with self.serial.setting_up(request):
                return (yield)
        except BaseException as error:
            if is_adapter:
                self._adapter_error = error
            _compat.settle_failed_fixture(fixturedef, request, error)
            raise

    def _made_ahead(self, item: pytest.Function, name: str) -> Any:
        self._wait_for(item, _compat.fixture_getter(item))
        opened = item.stash[AHEAD].opened
        if name in opened.errors:
            raise opened.errors[name]
        return opened.values.get(name, _STAND_IN)

    def _play(self, item: pytest.Function, value_of: Callable[[str], Any]) -> Recording:
        """Have the item's conversation played and evaluated, once."""
        if self._options.dry:
            return Recording()
        job = item.stash[JOB]
        is_done = job.evaluated and not job.submitted
        if not is_done and (job.trial is None or job.trial.recording.error is None):
            for name in item.stash[FIXTURES].before_playing:
                value_of(name)
            self._wait_for(item, value_of)
        if job.only_version and job.trial is None and not self._stop.halted:
            pytest.skip("only its version was wanted")
        if job.trial is None or self._stop.error is not None:
            self._halt(item)
        if job.trial.recording.error is not None:
            self.outcomes.raise_missing(item, job)
        return job.trial.recording

    def _wait_for(self, item: pytest.Function, value_of: Callable[[str], Any]) -> None:
        __tracebackhide__ = True
        job = item.stash[JOB]
        started = time.perf_counter()
        try:
            if self._plays_ahead(item):
                self.lookahead.play(item, lambda: self._share(item, value_of))
                report_printed(item, item.stash[AHEAD].printed, "setup")
            elif not job.evaluated:
                self._play_here(item, value_of)
        except OloproofError as error:
            self._halt(item, error)
        except pytest.fail.Exception as error:
            # pytest-timeout ended the wait. Serially it would have ended the turn, so do the same.
            if not self.schedule.give_up(job, describe(error)):
                raise
        self.seconds += time.perf_counter() - started
        if self._stop.interrupted.is_set():
            raise KeyboardInterrupt

    def _share(self, item: pytest.Function, value_of: Callable[[str], Any]) -> Shared:
        context = contextvars.copy_context()
        if item.stash[JOB].plan.recordings is not None:
            return Shared({}, None, context, self._note_reuse)
        fixtures = item.stash[FIXTURES]
        values = fixtures.shared_values(value_of)
        fixtures.check_scope(values.get("adapter"))
        loop = self._loops.loop_of(item, fixtures.behind_adapter)
        return Shared(values, loop, context, self._note_reuse)

    def _play_here(self, item: pytest.Function, value_of: Callable[[str], Any]) -> None:
        adapter = None
        if item.stash[JOB].needs_adapter:
            adapter = value_of("adapter")
            item.stash[FIXTURES].check_scope(adapter)
            self._note_reuse(adapter)
        self.serial.play(item, adapter)

    def _note_reuse(self, adapter: object) -> None:
        if adapter is self._last_session and hasattr(adapter, "ask"):
            note = "the adapter gave the same session twice; unless it is reset, history leaks"
            self.schedule.notes[note] = None
        self._last_session = adapter

    def _halt(self, item: pytest.Item, error: OloproofError | None = None) -> NoReturn:
        """The error is said once, at the end, and not by each item that it reaches."""
        if error is not None:
            self._stop.fail(error)
        self._stop.halt()
        if not isinstance(item.stash[JOB].sink, Unstored):
            item.session.shouldstop = item.session.shouldstop or STOPPED
        pytest.skip(STOPPED)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Function) -> Generator[None]:
        if (job := item.stash.get(JOB, None)) is None:
            return (yield)
        error = None
        try:
            with self.outcomes.watching_subtests(item):
                yield
        except (KeyboardInterrupt, pytest.exit.Exception):
            raise
        except BaseException as raised:
            error = raised
        if AHEAD in item.stash:
            report_printed(item, item.stash[AHEAD].printed, "call")
        self.outcomes.after_body(item, job, error)
        return None

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> object:
        item = pyfuncitem
        if (job := item.stash.get(JOB, None)) is None:
            return None
        if self.outcomes.has_earlier_verdict(job):
            return True  # The session that it looked at is gone, so the body is not run again.
        if job.errands is None or job.closed or not item.stash[FIXTURES].body_needs_thread:
            return None
        call_on_its_thread(item)
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        if item.session.shouldfail or item.session.shouldstop:
            self._stop.halt()
            nextitem = None
        if JOB not in item.stash:
            return

        def finish() -> None:
            self._finish(item, nextitem)

        # The item's other fixtures are torn down first, as they are in a serial run.
        if not _compat.finalize_last(item, finish):
            finish()

    def _finish(self, item: pytest.Item, following: pytest.Item | None) -> None:
        job = item.stash[JOB]
        if job.submitted:
            self.schedule.release(job)
            self.schedule.wait(job, until_closed=True)
            ahead = item.stash[AHEAD]
            report_printed(item, ahead.printed, "teardown")
            ahead.opened.values.clear()  # A large run must not keep every session.
        self.outcomes.discard_if_skipped(job)
        if self._terms.stops_early:
            job.sink.add(Finished(job.key))
        self.lookahead.leave(following)
        raise_teardown_error(job)
