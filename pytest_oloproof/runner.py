"""Each item's turn: play its conversation, run its body, and say what came of it."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import pytest

from oloproof.engine.job import Job
from oloproof.model.case import Recording
from oloproof.model.errors import OloproofError, SetupError
from oloproof.providers import Models
from oloproof.systems.function import System
from pytest_oloproof import internals
from pytest_oloproof.ahead import Ahead, adapter_is_used, obstacle, per_item
from pytest_oloproof.manifest import Problem, Tally
from pytest_oloproof.options import Options
from pytest_oloproof.outcomes import Outcomes
from pytest_oloproof.suites import JOB, Suites

if TYPE_CHECKING:
    from pytest_oloproof.worker import Worker

_STAND_IN = object()
"""The `adapter` fixture's value where the real one is opened elsewhere, or not needed."""
_STOPPED = "oloproof stopped the run"
_PARTS = {"conversation": "conversation", "output": "final_output"}


class Runner:
    def __init__(self, options: Options, models: Models, suites: Suites) -> None:
        self.suites = suites
        self.outcomes = Outcomes(options)
        self.problem: Problem | None = None
        self.worker: Worker | None = None
        self._options, self._models = options, models
        self._ahead: Ahead | None = None
        if options.concurrency > 1 or options.timeout is not None:
            self._ahead = Ahead(options, self._runs_ahead, self._waiting)
        self._obstacles: dict[str, str | None] = {}
        self._notes: dict[str, None] = {}
        self._item: pytest.Function | None = None
        self._adapter_error: BaseException | None = None
        self._last_session: object = None
        self._halted = False
        self._seconds = 0.0

    def expect(self, items: Sequence[pytest.Item]) -> None:
        """The items that this process will run, in order."""
        if self._ahead:
            self._ahead.queue = items

    def halt(self) -> None:
        """Start no more conversations. Any thread may call this."""
        self._halted = True
        if self._ahead:
            self._ahead.pool.halt()

    def close(self) -> Tally:
        """Write off what is under way."""
        if self._ahead:
            self._ahead.pool.close()
        self._models.close()
        return Tally(self._models.usage, (*self._notes, *self._models.notes), self._seconds)

    def _waiting(self) -> None:
        if self.worker:
            self.worker.flush()

    def _runs_ahead(self, item: pytest.Function) -> bool:
        if self._ahead is None:
            return False
        if (suite := item.stash[JOB].plan.suite.name) not in self._obstacles:
            reason = self._obstacles[suite] = obstacle(item)
            if reason and self._options.concurrency > 1:
                self._notes[f'suite "{suite}" ran serially, because {reason}'] = None
        return self._obstacles[suite] is None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        if self._ahead is None:
            return (yield)
        with internals.steady_environment():
            return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Function) -> Generator[None]:
        if JOB not in item.stash or self._options.dry:
            return (yield)
        if self._halted:
            self._stop(item, None)
        self._item = item
        try:
            yield
        except (KeyboardInterrupt, pytest.skip.Exception):
            raise
        except BaseException as error:
            if error is not self._adapter_error:
                raise
            if isinstance(error, OloproofError):
                self._stop(item, error)
            if (job := item.stash[JOB]).trial is None:
                self._guarded(item, job.answered, job.start().lost(error))
            elif job.trial.recording.error is None:
                raise
        finally:
            self._item = None
        self.play(item, internals.fixture_getter(item))
        return None

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: pytest.FixtureRequest) -> object:
        if part := _part_given_by(fixturedef):
            if (recording := self.play(request.node, request.getfixturevalue)) is None:
                return None
            internals.give_fixture_value(fixturedef, request, getattr(recording, part))
            return recording
        item = self._item
        if fixturedef.argname != "adapter" or item is None or not per_item(fixturedef, item):
            return None
        job = item.stash[JOB]
        if job.plan.recordings is not None or (job.versions - {None} and job.trial):
            return None
        if self._runs_ahead(item) or (job.trial and not adapter_is_used(item)):
            internals.give_fixture_value(fixturedef, request, _STAND_IN)
            return _STAND_IN
        return None

    @pytest.hookimpl(wrapper=True, specname="pytest_fixture_setup")
    def pytest_fixture_setup_watch(
        self, fixturedef: Any, request: Any
    ) -> Generator[None, Any, Any]:
        try:
            return (yield)
        except BaseException as error:
            if fixturedef.argname == "adapter":
                self._adapter_error = error
            if fixturedef.argname == "adapter" or _part_given_by(fixturedef):
                internals.settle_failed_fixture(fixturedef, request, error)
            raise

    def play(self, item: pytest.Function, value_of: Callable[[str], Any]) -> Recording | None:
        """Play and evaluate the item's conversation, once. None if it has none."""
        if (job := item.stash.get(JOB, None)) is None:
            return None
        if self._options.dry:
            return Recording()
        if not job.reported and not (job.trial and job.trial.recording.error):
            started = time.perf_counter()
            self._guarded(item, self._finish, item, job, value_of)
            self._seconds += time.perf_counter() - started
            job.reported = True
        if job.trial is None:
            self._stop(item, None)
        if job.trial.recording.error is not None:
            self.outcomes.raise_missing(item, job)
        return job.trial.recording

    def _finish(self, item: pytest.Function, job: Job, value_of: Callable[[str], Any]) -> None:
        adapter = _STAND_IN if job.plan.recordings is not None else value_of("adapter")
        if adapter is not _STAND_IN:
            self._check_fresh(item, adapter)
            job.check(adapter)
        if self._ahead and self._runs_ahead(item):
            self._ahead.run(item)
        elif self._ahead and self._options.timeout and not item.config.option.usepdb:
            self._ahead.run_alone(job, adapter)
        else:
            if job.needs_adapter:
                job.answered(job.start().run(adapter))
            job.evaluate()
        if self._ahead and self._ahead.pool.error:
            raise self._ahead.pool.error
        if job.play and (error := job.play.teardown_error):
            item.addfinalizer(lambda: _throw(error))

    def _check_fresh(self, item: pytest.Function, adapter: object) -> None:
        if isinstance(adapter, System):
            return
        definition = internals.fixture_definitions(item)["adapter"][-1]
        if not per_item(definition, item):
            raise SetupError(
                f'the "adapter" fixture has {definition.scope} scope, so one session would carry '
                "history from each conversation into the next; give it function scope (and put "
                "what is shared in a wider fixture), or make it give an @system function"
            )
        if adapter is self._last_session and hasattr(adapter, "ask"):
            note = "the adapter gave the same session twice; unless it is reset, history leaks"
            self._notes[note] = None
        self._last_session = adapter

    def _guarded(self, item: pytest.Item, step: Callable[..., None], *arguments: object) -> None:
        __tracebackhide__ = True
        try:
            step(*arguments)
        except OloproofError as error:
            self._stop(item, error)

    def _stop(self, item: pytest.Item, error: OloproofError | None) -> NoReturn:
        """The error is said once, at the end, and not by each item that it reaches."""
        if error is not None and self.problem is None:
            self.problem = Problem(str(error), error.exit_code)
        self.halt()
        item.session.shouldstop = item.session.shouldstop or _STOPPED
        self.outcomes.stopping = True
        pytest.skip(_STOPPED)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Function) -> Generator[None]:
        if (job := item.stash.get(JOB, None)) is None:
            return (yield)
        try:
            yield
        except (KeyboardInterrupt, pytest.exit.Exception):
            raise
        except BaseException as error:
            self._guarded(item, self.outcomes.after_body, item, job, error)
        else:
            self._guarded(item, self.outcomes.after_body, item, job, None)
        return None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        if item.session.shouldfail or item.session.shouldstop:
            self.halt()
            nextitem = None
        if self._ahead:
            self._ahead.leave(item, nextitem)
        elif JOB in item.stash:
            item.stash[JOB].play = None
        self._waiting()


def _part_given_by(fixturedef: Any) -> str | None:
    """For our own fixtures, which ask for no `request`: pytest is slow to make one."""
    part = _PARTS.get(fixturedef.argname)
    return part if part and fixturedef.func.__module__ == "pytest_oloproof.plugin" else None


def _throw(error: BaseException) -> NoReturn:
    raise error
