"""Run planned items again for jobs outside the plan, with fresh fixtures and with no report."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator
from typing import Any

import pytest

from oloproof.engine.job import Job, Sink, Unstored
from oloproof.model.errors import describe
from oloproof.model.followups import Fault
from pytest_oloproof import _compat
from pytest_oloproof.collect import FIXTURES, JOB, Collection
from pytest_oloproof.runtest import Runner


class Replayer:
    def __init__(self, collection: Collection, runner: Runner, sink: Sink) -> None:
        self._collection = collection
        self._runner = runner
        self._sink = sink
        self._last: pytest.Function | None = None
        self._last_reported: pytest.Item | None = None

    def play(self, jobs: list[Job]) -> Iterator[Job]:
        """Give each job back once its item has run. A job's case may have another script."""
        items = [self._collection.items[job.key] for job in jobs]
        if not items:
            return
        self._last = items[-1]
        self.tear_down(keep=items[0].parent)
        plugins = self._last.config.pluginmanager
        with contextlib.ExitStack() as undo:
            plugins.register(unreported := _Unreported(), "oloproof-unreported")
            undo.callback(plugins.unregister, unreported)
            for item, job in zip(items, jobs, strict=True):
                job.node_id = item.nodeid
                job.has_teardown = item.stash[FIXTURES].has_teardown
                undo.callback(_assign, item, item.stash[JOB])
                _assign(item, job)
            self._runner.expect(items)
            # The wider fixtures stay up from one call to the next, until `tear_down`.
            for item, following in zip(items, [*items[1:], self._last.parent], strict=True):
                # Going through the hook holds a replay to pytest-timeout and to warning filters.
                item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
                yield item.stash[JOB]

    @contextlib.contextmanager
    def expecting_replays(self, session: pytest.Session) -> Iterator[None]:
        """Around the planned items. A session's fixture may not survive being set up twice."""
        session.config.pluginmanager.register(self, "oloproof-replayer")
        with _compat.keeping_wider_fixtures(session):
            yield

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        if JOB not in item.stash or not isinstance(item.stash[JOB].sink, Unstored):
            self._last_reported = item
        return (yield)

    def tear_down(self, keep: object = None) -> None:
        """Close the wider fixtures that are still up, but those of the collector `keep`."""
        if (item := self._last_reported or self._last) is None:
            return
        call = _compat.tear_down_to(item, keep)
        if call.excinfo is not None and item is self._last_reported:
            report_teardown(item, call)
        elif call.excinfo is not None:
            self._sink.add(Fault(f"a fixture's teardown raised {describe(call.excinfo.value)}"))


def report_teardown(item: pytest.Item, call: pytest.CallInfo[None]) -> None:
    report = item.ihook.pytest_runtest_makereport(item=item, call=call)
    item.ihook.pytest_runtest_logreport(report=report)


def _assign(item: pytest.Function, job: Job) -> None:
    item.stash[JOB] = job
    item.callspec.params["case"] = job.case
    _compat.prepare_again(item)


class _Unreported:
    """Runs items with no report. It also stands in for `subtests`, which would make some."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        teardown = _compat.run_unreported(item, nextitem)
        if teardown.failed:
            item.stash[JOB].teardown_error = RuntimeError(teardown.longreprtext)
        return True

    def test(self, *_: object, **__: object) -> contextlib.nullcontext[None]:
        """The first subtest that fails ends the body."""
        return contextlib.nullcontext()

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: pytest.FixtureRequest) -> object:
        if fixturedef.argname != "subtests":
            return None
        _compat.give_fixture_value(fixturedef, request, self)
        return True
