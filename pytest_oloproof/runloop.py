"""Around pytest's loop over the items, in a process that runs them: what comes before and after."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterator, Sequence

import pytest

from oloproof.engine.followups import after_the_plan, before_the_plan
from oloproof.engine.interpreter import switching_rarely
from oloproof.engine.terms import Terms
from oloproof.engine.work import Work
from oloproof.model.errors import OloproofError
from oloproof.providers import Models
from pytest_oloproof import _compat
from pytest_oloproof.capture import capturing_threads
from pytest_oloproof.collect import Collection
from pytest_oloproof.manifest import Director, Tally
from pytest_oloproof.options import Options
from pytest_oloproof.replay import Replayer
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
        self._replayer = Replayer(collection, runner, director)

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
            else:
                first_item = _BeforeItems(lambda: self._begin(session))
                session.config.pluginmanager.register(first_item, "oloproof-before-items")
            if self._terms.may_replay and not self._options.dry:
                with self._replayer.expecting_replays(session):
                    result = yield
            else:
                result = yield
            self._begin(session)
            if self._is_open and not self._stop.halted and self._director.is_last_to_finish():
                with self._stopping_on_error():
                    after_the_plan(self._work())
            self._replayer.tear_down()
            return result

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
                before_the_plan(self._work())
                self._director.prepared()
            self._replayer.tear_down(keep=session)
        self._runner.expect(session.items if self._items is None else self._items)

    def _work(self) -> Work:
        return Work(
            project=self._options.project,
            terms=self._terms,
            plans=self._collection.plans,
            models=self._models,
            schedule=self._runner.schedule,
            keeper=self._director,
            play=self._replayer.play,
        )

    @contextlib.contextmanager
    def _playing(self, config: pytest.Config) -> Iterator[None]:
        """Whatever this changes in the process is put back when the loop ends."""
        with contextlib.ExitStack() as changes:
            if self._options.is_concurrent:
                changes.enter_context(_compat.steady_environment())
                changes.enter_context(capturing_threads(config))
                changes.enter_context(switching_rarely(self._options.settings.concurrency))
            if self._options.settings.timeout is not None:
                if self._runner.serial.alarm.is_possible() and not config.option.usepdb:
                    changes.enter_context(self._runner.serial.alarm.installed(self._stop))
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

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self) -> Generator[None]:
        schedule = self._runner.schedule
        schedule.close()
        self._models.close()
        notes = (*schedule.notes, *self._models.notes)
        self._director.finish(Tally(notes=notes, seconds=self._runner.seconds))
        return (yield)


class _BeforeItems:
    def __init__(self, step: Callable[[], None]) -> None:
        self._step = step

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        self._step()
        return (yield)
