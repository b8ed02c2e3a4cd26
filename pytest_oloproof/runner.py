"""Puts the plugin's parts together, and runs items: their conversations, bodies and teardowns.

Items run in pytest's order. Serially, pytest sets the fixtures up and the conversation is played
on the main thread. With concurrency, a thread has done both ahead of time, and pytest is handed
the values that it made. `RunLoop` surrounds all the items, `Runner` sets each up and tears it down,
`Outcomes` runs its body and says how it shows as a test, and `_Lookahead` plays the coming ones.
"""

from __future__ import annotations

import contextlib
import contextvars
import queue
import time
import warnings
from collections.abc import Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import attrs
import pytest

from oloproof.engine.followups import after_the_plan, before_the_plan
from oloproof.engine.interpreter import switching_rarely
from oloproof.engine.job import Job, Session
from oloproof.engine.player import Player
from oloproof.engine.threads import Stop
from oloproof.model.case import Judgment, Recording
from oloproof.model.entries import Finished
from oloproof.model.errors import OloproofError, describe
from oloproof.model.run import Fault
from oloproof.reports.terminal import transcript
from oloproof.reports.wording import printable, trouble
from pytest_oloproof import _compat
from pytest_oloproof.capture import PRINTED, MaskedReports, capture_threads, report_printed
from pytest_oloproof.collect import FIXTURES, JOB, Collection, stretch_of
from pytest_oloproof.controller import (
    ACCOUNTED,
    FAILING,
    MISSING,
    STOPPED,
    Controller,
    stopping_on_error,
)
from pytest_oloproof.fixtures import Ahead, ValueOf, is_async, is_our_fixture, per_item
from pytest_oloproof.options import Options, clear_reports
from pytest_oloproof.xdist.link import Worker

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_AHEAD = pytest.StashKey[Ahead]()

_NOT_OURS = object()
_STAND_IN = object()
"""A fixture's value where the real one was not needed, or its conversation was lost."""

_PHASES = {"setup": "set-up", "call": "body", "teardown": "teardown"}


def register_parts(config: pytest.Config) -> Collection:
    """A plain run has every part. Under xdist the controller decides, and the workers play."""
    is_worker = hasattr(config, "workerinput")
    if not is_worker:
        clear_reports(config, config.option)
    options = Options(config)
    link = Worker(options, Stop()) if is_worker else Controller(options, Stop())
    player = Player(
        options.project,
        link.request,
        link,
        link.stop,
        judge=options.judge,
        cache=not config.option.oloproof_no_cache,
        check_keys=not options.dry,
    )
    _compat.until_the_end(config, player.listening())
    collection = Collection(options, player)
    runner = Runner(options, player)
    # The last to be registered is the outermost, so playing has ended before the run is decided.
    parts = {
        "collection": collection,
        "runner": runner,
        "outcomes": runner.outcomes,
        "masked-reports": runner.outcomes.masked,
        "controller": link,
        "loop": RunLoop(options, player, link, collection, runner),
    }
    for name, part in parts.items():
        config.pluginmanager.register(part, f"oloproof-{name}")
    return collection


@attrs.define(eq=False)
class RunLoop:
    """Around pytest's loop over the items: opens the run, and does the work outside the plan."""

    _options: Options
    _player: Player
    _link: Controller | Worker
    _collection: Collection
    _runner: Runner
    _has_begun: bool = False
    _is_open: bool = False
    _last_reported: pytest.Item | None = None
    """The item that is blamed if a wider fixture fails in its teardown."""
    _last_replayed: pytest.Item | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        # A worker's manifest must reach the controller before xdist's list of items does.
        if isinstance(self._link, Worker):
            self._link.announce(self._collection.manifest(session), session.items)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        if session.config.pluginmanager.has_plugin("dsession"):
            return (yield)
        stop = self._player.stop
        with self._playing(session):
            if isinstance(self._link, Controller):
                self._begin(session)
            with pytest.MonkeyPatch.context() as patch:
                # A session's fixture may not survive being set up twice, so it waits for replays.
                if self._player.request.may_replay and not self._options.dry:
                    _compat.keep_wider_fixtures(session, patch)
                result = yield
            self._begin(session)
            if self._is_open and not stop.halted and self._link.is_last_to_finish():
                with stopping_on_error(stop):
                    after_the_plan(self._player, self._play_again)
            self._tear_down()
            return result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._begin(item.session)
        if JOB not in item.stash or item.stash[JOB].is_planned:
            self._last_reported = item
        return (yield)

    def _begin(self, session: pytest.Session) -> None:
        """A worker has its orders only once it is handed an item, or is told to shut down."""
        if self._has_begun:
            return
        self._has_begun = True
        if isinstance(self._link, Worker):
            orders, items = self._link.orders, self._link.items
        else:
            orders, items = self._link.start(self._collection.manifest(session)), session.items
        if orders is None:
            return
        self._is_open = True
        self._runner.outcomes.strict = set(orders.strict)
        with stopping_on_error(self._player.stop):
            self._player.load_replies()
            if orders.prepares:
                before_the_plan(self._player, self._play_again)
        self._tear_down(keep=session)
        self._runner.lookahead = _Lookahead(self._player, items)

    @contextlib.contextmanager
    def _playing(self, session: pytest.Session) -> Iterator[None]:
        """Whatever this changes in the process is put back when the loop ends."""
        config = session.config
        alarm = self._player.schedule.alarm
        with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as changes:
            _compat.remember_hook_proxies(session, patch)
            if self._options.is_concurrent:
                _compat.steady_environment(patch)
                capture_threads(config, patch)
                changes.enter_context(switching_rarely(self._options.settings.concurrency))
            if self._options.settings.timeout is not None:
                if alarm.is_possible() and not config.option.usepdb:
                    changes.enter_context(alarm.installed(self._player.stop))
                elif not self._options.is_concurrent or config.option.usepdb:
                    why = "that takes signals on the main thread, and no debugger"
                    self._player.note(f"the timeout cannot be applied to a serial run here: {why}")
            try:
                yield
            except KeyboardInterrupt:
                self._player.stop.interrupt()
                raise

    def _play_again(self, jobs: list[Job]) -> Iterator[Job]:
        """Run planned items again for jobs outside the plan, with fresh fixtures and no report.

        Each job is given back once its item has run. Its case may have another script.
        """
        items = [self._collection.items[job.key] for job in jobs]
        if not items:
            return
        self._last_replayed = items[-1]
        self._tear_down(keep=items[0].parent)
        plugins = self._options.config.pluginmanager
        with contextlib.ExitStack() as undo:
            plugins.register(unreported := _Unreported(), "oloproof-unreported")
            undo.callback(plugins.unregister, unreported)
            for item, job in zip(items, jobs, strict=True):
                job.node_id = item.nodeid
                job.has_teardown = item.stash[FIXTURES].has_teardown
                undo.callback(_assign, item, item.stash[JOB])
                _assign(item, job)
            self._runner.lookahead = _Lookahead(self._player, items)
            # The wider fixtures stay up from one call to the next, until `_tear_down`.
            for item, following in zip(items, [*items[1:], items[-1].parent], strict=True):
                # Going through the hook holds a replay to pytest-timeout and to warning filters.
                item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
                yield item.stash[JOB]

    def _tear_down(self, keep: object = None) -> None:
        """Close the wider fixtures that are still up, but those of the collector `keep`."""
        item = self._last_replayed
        if self._last_reported:
            _tear_down_and_report(self._last_reported, keep)
        elif item and (failure := _compat.tear_down_to(item, keep).excinfo):
            self._link.add(Fault(f"a fixture's teardown raised {describe(failure.value)}"))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self) -> Generator[None]:
        self._link.finish(self._player.close(), self._runner.seconds)
        return (yield)


def _assign(item: pytest.Function, job: Job) -> None:
    item.stash[JOB] = job
    item.callspec.params["case"] = job.case
    _compat.prepare_again(item)


class _Unreported:
    """Runs items with no report. It also stands in for `subtests`, which would make some."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        _compat.run_unreported(item, nextitem)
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


class Runner:
    """Sets each item of ours up and tears it down. Its conversation is part of the set-up."""

    def __init__(self, options: Options, player: Player) -> None:
        self.outcomes = Outcomes(options, player.stop)
        self.lookahead = _Lookahead(player, ())
        self.seconds = 0.0
        """Spent waiting for conversations and their judges."""
        self._options = options
        self._player = player
        self._schedule = player.schedule
        self._stop = player.stop
        self._setting_up: pytest.Function | None = None
        self._adapter_error: BaseException | None = None
        self._set_up_seconds = 0.0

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
            self._player.note(f'suite "{suite}" ran serially, because {obstacle}')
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
                job.secure()
            elif job.trial.recording.error is None:
                raise
        finally:
            self._setting_up = None
        value_of = _compat.fixture_getter(item)
        self._play(item, value_of)
        for name in item.stash[FIXTURES].handed_over:
            item.funcargs[name] = self._our_value(name, item, value_of)
        return None

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: pytest.FixtureRequest) -> object:
        """Give the fixtures whose values are ours to give. None leaves one to pytest."""
        value = _NOT_OURS
        item = self._setting_up
        if is_our_fixture(fixturedef) and JOB in request.node.stash:
            value = self._our_value(fixturedef.argname, request.node, request.getfixturevalue)
        elif item and fixturedef.argname in item.stash[FIXTURES].on_thread:
            value = self._users_value(item, fixturedef, request)
        if value is _NOT_OURS:
            return None
        _compat.give_fixture_value(fixturedef, request, value)
        return True

    def _our_value(self, name: str, item: pytest.Function, value_of: ValueOf) -> Any:
        """Our fixtures ask for no `request` themselves, since pytest is slow to make one."""
        if name == "case":
            return item.callspec.params["case"]
        recording = self._play(item, value_of)
        return recording.conversation if name == "conversation" else recording.final_output

    def _users_value(self, item: pytest.Function, definition: Any, request: Any) -> Any:
        if not per_item(definition, item):
            return _NOT_OURS
        name = definition.argname
        if self._plays_ahead(item):
            self._wait_for(item, _compat.fixture_getter(item))
            ahead = item.stash[_AHEAD]
            if name in ahead.errors:
                raise ahead.errors[name]
            return ahead.values.get(name, _STAND_IN)
        if name != "adapter":
            return _NOT_OURS
        job = item.stash[JOB]
        fixtures = item.stash[FIXTURES]
        if job.trial and not fixtures.adapter_is_used:
            return _STAND_IN
        # An async adapter goes on its fixtures' loop, unless a plugin's test is to use it.
        plugin_has_it = fixtures.adapter_is_used and not is_async(definition.func)
        if not fixtures.adapter_is_async or plugin_has_it:
            return _NOT_OURS
        job.loop = fixtures.loop()
        request.addfinalizer(lambda: self._close_here(job))
        return fixtures.call("adapter", item, request.getfixturevalue, job.open())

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
            with self._timing_set_up(request):
                return (yield)
        except BaseException as error:
            if is_adapter:
                self._adapter_error = error
            _compat.settle_failed_fixture(fixturedef, request, error)
            raise

    def _play(self, item: pytest.Function, value_of: ValueOf) -> Recording:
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

    def _wait_for(self, item: pytest.Function, value_of: ValueOf) -> None:
        __tracebackhide__ = True
        job = item.stash[JOB]
        started = time.perf_counter()
        try:
            if self._plays_ahead(item):
                self.lookahead.play(item, value_of)
                report_printed(item, item.stash[_AHEAD].printed, "setup")
            elif not job.evaluated:
                self._play_here(item, value_of)
        except OloproofError as error:
            self._halt(item, error)
        except pytest.fail.Exception as error:
            # pytest-timeout ended the wait. Serially it would have ended the turn, so do the same.
            if not self._schedule.give_up(job, describe(error)):
                raise
        self.seconds += time.perf_counter() - started
        if self._stop.interrupted.is_set():
            raise KeyboardInterrupt

    def _play_here(self, item: pytest.Function, value_of: ValueOf) -> None:
        """Play on the main thread, with the fixtures that pytest has set up there."""
        job = item.stash[JOB]
        adapter = None
        if job.needs_adapter:
            fixtures = item.stash[FIXTURES]
            adapter = value_of("adapter")
            fixtures.check_scope(adapter)
            job.loop = fixtures.loop()
            item.addfinalizer(lambda: self._close_here(job))
        used_seconds = self._set_up_seconds
        self._set_up_seconds = 0.0
        self._schedule.play_here(job, lambda _: adapter, used_seconds)

    @contextlib.contextmanager
    def _timing_set_up(self, request: pytest.FixtureRequest) -> Iterator[None]:
        """The timeout covers the adapter's set-up with the turns, and its teardown apart."""
        alarm = self._schedule.alarm
        started = time.monotonic()
        request.addfinalizer(alarm.clear)  # Finalizers run in reverse.
        with alarm.running():
            yield
        # pytest goes on to the other teardowns only after an ordinary exception.
        request.addfinalizer(lambda: alarm.set(kind=TimeoutError))
        self._set_up_seconds = time.monotonic() - started

    def _close_here(self, job: Job) -> None:
        if job.session is not None and job.session.has_teardown:
            with self._schedule.alarm.running():
                job.close()
        job.close()
        _raise_teardown_error(job)

    def _halt(self, item: pytest.Item, error: OloproofError | None = None) -> NoReturn:
        """The error is said once, at the end, and not by each item that it reaches."""
        if error is not None:
            self._stop.fail(error)
        self._stop.halt()
        if item.stash[JOB].is_planned:
            item.session.shouldstop = item.session.shouldstop or STOPPED
        pytest.skip(STOPPED)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        if item.session.shouldfail or item.session.shouldstop:
            self._stop.halt()
            nextitem = None
        if JOB in item.stash:
            # The item's other fixtures are torn down first, as they are in a serial run.
            _compat.finalize_last(item, lambda: self._finish(item, nextitem))

    def _finish(self, item: pytest.Item, following: pytest.Item | None) -> None:
        job = item.stash[JOB]
        if job.submitted:
            self._schedule.release(job)
            self._schedule.wait(job, until_closed=True)
            ahead = item.stash[_AHEAD]
            report_printed(item, ahead.printed, "teardown")
            ahead.values.clear()  # A large run must not keep every session.
        self.outcomes.discard_if_skipped(job)
        if self._player.request.stops_early:
            job.sink.add(Finished(job.key))
        self.lookahead.leave(following)
        _raise_teardown_error(job)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> object:
        """Pass over an item that early stopping or a cap has made unwanted."""
        job = item.stash.get(JOB, None)
        if job is None or self._stop.halted or not self._player.request.is_limited:
            return None
        if self._options.dry or _compat.will_not_run(item) or self._player.admit(job):
            return None
        self._schedule.drop(job)
        item.config.hook.pytest_deselected(items=[item])
        self.lookahead.leave(nextitem)
        # The item before this one left up the wider fixtures that this one would have used.
        if nextitem is None or nextitem.parent is not item.parent:
            _tear_down_and_report(item, nextitem)
        return True


def _raise_teardown_error(job: Job) -> None:
    """Let pytest report it, once."""
    if (error := job.teardown_error) is not None:
        job.teardown_error = None
        raise error


def _tear_down_and_report(item: pytest.Item, following: object) -> None:
    """Tear down the wider fixtures that `following` does not use, and blame the item for errors."""
    call = _compat.tear_down_to(item, following)
    if call.excinfo is not None:
        report = item.ihook.pytest_runtest_makereport(item=item, call=call)
        item.ihook.pytest_runtest_logreport(report=report)


class Outcomes:
    """Runs the body, and says how an item shows: failed as a test, or measured for the gate.

    Every failed report of an item of ours ends up on the run's record, as the verdict of its body
    or as a fault. So one that another plugin failed counts just as a plain assert does.
    """

    def __init__(self, options: Options, stop: Stop) -> None:
        self.strict: set[tuple[str, str]] = set()
        """The suites and systems whose failed asserts are ordinary failures under a policy."""
        self.masked = MaskedReports(options)
        self._measuring = options.measuring
        self._stop = stop
        self._kind: str | None = None
        """What the phase that has just run showed."""
        self._raised: BaseException | None = None
        """What we raised in that phase. A report that failed by anything else is not our doing."""
        self._in_body: pytest.Item | None = None
        self._subtest_error: BaseException | None = None
        self._last_body: Job | None = None
        self._skipped: Job | None = None

    def _raise(self, error: BaseException, kind: str) -> NoReturn:
        __tracebackhide__ = True
        self._kind = kind
        self._raised = error
        raise error

    def raise_missing(self, item: pytest.Item, job: Job) -> NoReturn:
        if isinstance(job.exception, pytest.skip.Exception):
            raise job.exception
        error: BaseException = pytest.fail.Exception(_details(job), pytrace=False)
        error.__suppress_context__ = True
        if isinstance(job.exception, Exception) and item.config.option.usepdb:
            error = job.exception
        self._raise(error, MISSING if self._measuring else ACCOUNTED)

    def _is_measured(self, job: Job) -> bool:
        return self._measuring and (job.plan.suite.name, job.system) not in self.strict

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Function) -> Generator[None]:
        if (job := item.stash.get(JOB, None)) is None:
            return (yield)
        # A failed subtest does not raise, but is reported while the body is still running.
        self._in_body = item
        self._subtest_error = error = None
        if job.plan.suite.has_asserts:
            # pytest only warns of `return a == b`, which can never fail. It undoes this filter.
            warnings.filterwarnings("error", "Test functions should return None|Expected None, but")
        try:
            yield
        except (KeyboardInterrupt, pytest.exit.Exception):
            raise
        except BaseException as raised:
            error = raised
        self._in_body = None
        if _AHEAD in item.stash:
            report_printed(item, item.stash[_AHEAD].printed, "call")
        return self._after_body(item, job, error)

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> object:
        item = pyfuncitem
        if (job := item.stash.get(JOB, None)) is None:
            return None
        if job is not self._last_body and _body_verdict(job) is not None:
            return True  # The verdict is from before this resume, and its session is gone.
        if job.errands is None or job.closed or not item.stash[FIXTURES].body_needs_thread:
            return None
        _call_on_its_thread(item)
        return True

    def _after_body(self, item: pytest.Item, job: Job, error: BaseException | None) -> None:
        """Record a failed body, and raise if the item is to fail. A pass waits for the report."""
        __tracebackhide__ = True
        if isinstance(error, pytest.skip.Exception):
            raise error
        error = error or self._subtest_error
        verdict = _body_verdict(job)
        self._last_body = job
        if verdict is None:
            if error is not None:
                job.add([_failed_body(item, job, error)])
        elif verdict.passed and error is not None:
            raise error
        elif not verdict.passed and error is None:  # A rerun never replaces a measurement.
            error = pytest.fail.Exception(f"at first: {verdict.error or verdict.rationale}", False)
        assert job.trial is not None
        if not (job.trial.failed or job.trial.missing):
            return
        if self._is_measured(job) or (self._measuring and error is None):
            self._kind = FAILING if job.trial.failed else MISSING
            return
        if error is None:
            error = pytest.fail.Exception(_details(job), pytrace=False)
        else:
            item.add_report_section("call", "conversation", _details(job))
        self._raise(error, ACCOUNTED)

    def discard_if_skipped(self, job: Job) -> None:
        """Call this once the job is over, so that no later verdict can take a skip's place."""
        if job is self._skipped:
            job.discard("the test was skipped")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        report = yield
        kind, raised = self._kind, self._raised
        self._kind = self._raised = None
        if (job := item.stash.get(JOB, None)) is None:
            return report
        self.masked.item = item
        if item is self._in_body:
            self._after_subtest(job, call, report)
            return report
        is_our_doing = call.excinfo is not None and call.excinfo.value is raised
        if report.skipped and not hasattr(report, "wasxfail"):
            self._skipped = self._skipped if self._stop.halted else job
        elif call.when == "call":
            kind = self._settle_body(item, job, report, kind, is_our_doing)
        elif report.failed and not is_our_doing:
            kind = None
        if kind in (FAILING, MISSING):
            # The form of an expected failure, which every plugin knows not to count or rerun.
            assert job.trial is not None
            report.outcome = "skipped"
            report.longrepr = _details(job)
            report.wasxfail = printable(trouble(job.trial))
        elif kind is None and report.failed and _is_lasting(job, call):
            job.fault(f"failed in its {_PHASES[call.when]}")
            kind = ACCOUNTED
        if kind is not None:
            report.oloproof = kind
            job.secure()
        return report

    def _after_subtest(self, job: Job, call: pytest.CallInfo[None], report: Any) -> None:
        if not report.failed:
            return
        error = call.excinfo.value if call.excinfo else AssertionError(report.longreprtext)
        self._subtest_error = self._subtest_error or error
        report.oloproof = ACCOUNTED
        if self._is_measured(job):
            report.outcome = "skipped"
            report.wasxfail = "a rule measures this test"

    def _settle_body(
        self, item: pytest.Item, job: Job, report: Any, kind: str | None, is_our_doing: bool
    ) -> str | None:
        """Give the body its verdict, now that other plugins have had their say. Gives the kind."""
        # A strict xfail would have been met, had we not kept a measured failure from raising.
        is_unraised = kind is not None and str(report.longrepr).startswith("[XPASS(strict)]")
        is_disputed = not (report.passed or is_our_doing or is_unraised)
        verdict = _body_verdict(job)
        if verdict is None:
            verdict = Judgment(criterion=job.plan.suite.name, passed=not is_disputed)
            if is_disputed:
                outcome = {"outcome": "failed" if report.failed else "xfailed"}
                verdict = attrs.evolve(verdict, rationale=report.longreprtext, metadata=outcome)
            job.add([verdict])
        if job.trial is not None and item.config.option.xmlpath:
            for one in job.trial.judgments:
                turn = "" if one.turn is None else f".turn{one.turn}"
                item.user_properties.append((f"oloproof.{one.criterion}{turn}", one.word))
        if not is_disputed:
            return kind
        if verdict.passed or job.trial is None:
            return None
        return FAILING if self._is_measured(job) else ACCOUNTED


def _call_on_its_thread(item: pytest.Function) -> None:
    """Run a test's body on the thread that holds its session open, and wait for it."""
    errands = item.stash[JOB].errands
    assert errands is not None
    arguments = {name: item.funcargs[name] for name in _compat.test_arguments(item)}
    outcome: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def body() -> None:
        try:
            if (returned := item.obj(**arguments)) is not None:
                raise TypeError(f"the test returned {returned!r:.80}; use assert, and not return")
        except BaseException as error:
            outcome.put(error)
        else:
            outcome.put(None)

    errands.put(body)
    if (error := outcome.get()) is not None:
        raise error


def _is_lasting(job: Job, call: pytest.CallInfo[None]) -> bool:
    """A set-up that failed before any answer is an ordinary error, which a resume retries."""
    return job.trial is not None or call.when != "setup" or not job.is_planned


def _details(job: Job) -> str:
    assert job.trial is not None
    trial = job.trial
    if trial.recording.error is None and _body_verdict(job) is None:
        trial = trial.judged([Judgment(criterion=job.plan.suite.name, passed=True)])
    return f"{printable(trouble(trial))}\n\n{transcript(job.plan.suite, job.case, trial)}"


def _body_verdict(job: Job) -> Judgment | None:
    for judgment in job.trial.judgments if job.trial else ():
        if judgment.criterion == job.plan.suite.name:
            return judgment
    return None


def _failed_body(item: pytest.Item, job: Job, error: BaseException) -> Judgment:
    name = job.plan.suite.name
    expected = isinstance(error, pytest.xfail.Exception) or _compat.expects_failure(item)
    metadata = {"outcome": "xfailed" if expected else "failed"}
    if isinstance(error, AssertionError | pytest.fail.Exception):
        return Judgment(criterion=name, passed=False, rationale=str(error), metadata=metadata)
    return Judgment(criterion=name, error=describe(error), metadata=metadata)


@attrs.frozen
class _Shared:
    """What a suite's conversations take from the wider fixtures, while those last."""

    values: dict[str, Any]
    loop: AbstractEventLoop | None
    context: contextvars.Context


class _Lookahead:
    """Plays coming items' conversations, while pytest takes the items one at a time.

    Jobs are submitted strictly in the items' order. Sessions that wait for their test bodies can
    then never fill the pool ahead of the item that pytest is waiting for. Only the main thread
    uses this.
    """

    def __init__(self, player: Player, items: Sequence[pytest.Item]) -> None:
        """`items` are this process's, in order. Under xdist the list grows as chunks arrive."""
        self._player = player
        self._schedule = player.schedule
        self._items = items
        self._position = 0
        self._front = 0
        """The first item that has not been considered."""
        self._shared: dict[str, _Shared] = {}
        self._stretch: object = None

    def play(self, item: pytest.Function, value_of: ValueOf) -> None:
        """Wait for this item's job, and keep the schedule supplied with those that follow it."""
        job = item.stash[JOB]
        if job.plan.suite.name not in self._shared:
            fixtures = item.stash[FIXTURES]
            context = contextvars.copy_context()
            values = fixtures.shared_values(value_of) if job.plan.recordings is None else {}
            self._shared[job.plan.suite.name] = _Shared(values, fixtures.loop(), context)
            self._stretch = stretch_of(item)
        try:
            self._position = self._items.index(item, self._position)
            is_known = True
        except ValueError:  # Another plugin chooses the order, so nothing is known to be next.
            is_known = False
        if not job.submitted:
            self._submit(item, urgent=self._front > self._position + is_known)
        if is_known:
            self._supply(item)
        self._schedule.wait(job)

    def _supply(self, item: pytest.Function) -> None:
        # Under --maxfail, whatever is played ahead of the last failure is money wasted.
        window = self._schedule.window(
            self._position,
            stops_early=self._player.request.stops_early,
            stops_at_failure=bool(item.config.option.maxfail),
        )
        self._front = max(self._front, self._position + 1)
        while self._front < min(len(self._items), self._position + window):
            coming: Any = self._items[self._front]
            if stretch_of(coming) != self._stretch:
                return
            job = coming.stash[JOB]
            if job.plan.suite.name not in self._shared or self._schedule.stop.halted:
                return
            if not _compat.will_not_run(coming) and self._player.admit(job):
                self._submit(coming)
            self._front += 1

    def _submit(self, item: pytest.Function, *, urgent: bool = False) -> None:
        job = item.stash[JOB]
        fixtures = item.stash[FIXTURES]
        shared = self._shared[job.plan.suite.name]
        ahead = item.stash[_AHEAD] = Ahead()
        job.loop = shared.loop
        if job.plan.suite.has_asserts or fixtures.has_followers:
            job.errands = queue.SimpleQueue()

        def opener(session: Session) -> Any:
            # A wider fixture's context variables reach a serial conversation, so they do here.
            for variable, value in shared.context.items():
                variable.set(value)
            PRINTED.set(ahead.printed)
            return fixtures.open(item, shared.values, ahead, session)

        self._schedule.submit(job, opener, urgent=urgent)

    def leave(self, following: Any) -> None:
        """Before a teardown: let nothing run on while a wider fixture that it uses goes."""
        if self._shared and stretch_of(following) != self._stretch:
            self._schedule.drain()
            self._shared.clear()
