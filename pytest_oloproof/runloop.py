"""Around pytest's loop over the items, in a process that runs them: what comes before and after."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import pytest

from oloproof.engine.followups import FollowUps
from oloproof.engine.job import Job
from oloproof.engine.terms import Terms
from oloproof.model.errors import OloproofError, describe
from oloproof.model.followups import Fault
from oloproof.providers import Models
from pytest_oloproof import _compat
from pytest_oloproof.capture import capturing_threads
from pytest_oloproof.collect import FIXTURES, JOB, Collection
from pytest_oloproof.manifest import Director, Tally
from pytest_oloproof.options import Options
from pytest_oloproof.runtest import Runner


class RunLoop:
    def __init__(
        self,
        options: Options,
        terms: Terms,
        director: Director,
        collection: Collection,
        runner: Runner,
        models: Models,
        items: Sequence[pytest.Item] | None,
    ) -> None:
        """`items` are those that xdist hands this worker. None means all of the session's."""
        self._options = options
        self._terms = terms
        self._director = director
        self._collection = collection
        self._runner = runner
        self._models = models
        self._items = items
        self._stop = runner.schedule.stop
        self._has_begun = False
        self._is_open = False
        self._replaying = False
        self._replayed: pytest.Function | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        # A worker's manifest must reach the controller before xdist's list of items does.
        if self._items is not None:
            self._director.announce(self._collection.manifest(session))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        if session.config.pluginmanager.has_plugin("dsession"):
            return (yield)
        with self._playing(session.config):
            if self._items is None:
                self._director.announce(self._collection.manifest(session))
                self._begin(session)
            result = yield
            self._begin(session)
            if self._is_open and not self._stop.halted and self._director.is_last_to_finish():
                with self._stopping_on_error():
                    self._follow_ups().after()
            self._tear_down_replays()
            return result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._begin(item.session)
        return (yield)

    def _begin(self, session: pytest.Session) -> None:
        """A worker has its orders only once it is handed an item, or is told to shut down."""
        if self._has_begun:
            return
        self._has_begun = True
        if (orders := self._director.start()) is None:
            return
        self._is_open = True
        self._runner.outcomes.strict = set(orders.strict)
        if orders.prepares:
            with self._stopping_on_error():
                self._follow_ups().before()
                self._director.prepared()
        self._runner.expect(session.items if self._items is None else self._items)

    def _follow_ups(self) -> FollowUps:
        return FollowUps(
            project=self._options.project,
            terms=self._terms,
            plans=self._collection.plans,
            models=self._models,
            schedule=self._runner.schedule,
            keeper=self._director,
            play=self._play_again,
        )

    @contextlib.contextmanager
    def _playing(self, config: pytest.Config) -> Iterator[None]:
        """Whatever this changes in the process is put back when the loop ends."""
        with contextlib.ExitStack() as changes:
            if self._options.is_concurrent:
                changes.enter_context(_compat.steady_environment())
                changes.enter_context(capturing_threads(config))
            if self._options.settings.timeout is not None:
                if self._runner.alarm.is_possible() and not config.option.usepdb:
                    changes.enter_context(self._runner.alarm.installed(self._stop))
                elif not self._options.is_concurrent or config.option.usepdb:
                    why = "that takes signals on the main thread, and no debugger"
                    note = f"the timeout cannot be applied to a serial run here: {why}"
                    self._runner.schedule.notes[note] = None
            try:
                yield
            except KeyboardInterrupt:
                self._stop.interrupt()
                raise

    @contextlib.contextmanager
    def _stopping_on_error(self) -> Iterator[None]:
        try:
            yield
        except OloproofError as error:
            self._stop.fail(error)

    def _play_again(self, jobs: list[Job]) -> Iterator[Job]:
        """Run planned items once more for these jobs, with fresh fixtures and with no report."""
        items = [self._collection.items[job.key] for job in jobs]
        with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as undo:
            patch.setattr(self, "_replaying", True)
            for item, job in zip(items, jobs, strict=True):
                undo.callback(self._restore, item, item.stash[JOB])
                job.node_id = item.nodeid
                job.has_teardown = item.stash[FIXTURES].has_teardown
                item.stash[JOB] = job
                patch.setitem(item.callspec.params, "case", job.case)
                _compat.prepare_again(item)
            self._runner.expect(items)
            for item, following in zip(items, [*items[1:], None], strict=False):
                # Session-scoped fixtures stay up between calls, until the loop has ended.
                _compat.run_unreported(item, following or item.session)
                yield item.stash[JOB]

    def _restore(self, item: pytest.Function, job: Job) -> None:
        item.stash[JOB] = job
        self._replayed = item
        _compat.prepare_again(item)

    def _tear_down_replays(self) -> None:
        if self._replayed is not None:
            failure = _compat.tear_down_to(self._replayed, None).excinfo
            self._replayed = None
            if failure is not None:
                self._director.add(Fault(f"a fixture's teardown raised {describe(failure.value)}"))

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: pytest.FixtureRequest) -> object:
        if not (self._replaying and fixturedef.argname == "subtests"):
            return None
        _compat.give_fixture_value(fixturedef, request, _Unreported())
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self) -> Generator[None]:
        schedule = self._runner.schedule
        schedule.close()
        self._models.close()
        notes = (*schedule.notes, *self._models.notes)
        self._director.finish(Tally(notes=notes, seconds=self._runner.seconds))
        return (yield)


class _Unreported:
    """Takes the place of `subtests` in a replay, where the first failure ends the body."""

    def test(self, *_: object, **__: object) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()
