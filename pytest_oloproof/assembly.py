"""Put the parts together, for a plain run, an xdist controller or an xdist worker."""

from __future__ import annotations

import gc
from collections.abc import Generator

import pytest

from oloproof.model.errors import OloproofError, SetupError
from oloproof.providers import Models
from pytest_oloproof.closing import Closing
from pytest_oloproof.controller import Controller
from pytest_oloproof.options import read_options
from pytest_oloproof.runner import Runner
from pytest_oloproof.suites import Suites

CONTROLLER = pytest.StashKey[Controller]()
_MANY = 1_000


def assemble(config: pytest.Config) -> Runner:
    try:
        options = read_options(config)
        cache = options.project.store if options.cache else None
        models = Models(options.judge, cache, check_keys=not options.dry)
        if hasattr(config, "workerinput"):
            from pytest_oloproof.worker import Worker

            worker = Worker(config)
            runner = Runner(
                options, models, Suites(config, options, models, worker.add, worker.earlier)
            )
            worker.attach(runner)
            session: object = worker
        else:
            controller = config.stash[CONTROLLER] = Controller(config, options)
            earlier = {t.key: t for t in controller.earlier.trials} if controller.earlier else {}
            runner = Runner(
                options, models, Suites(config, options, models, controller.add, earlier)
            )
            session = _Session(controller, runner, Closing(config, options, controller))
    except OloproofError as error:
        if isinstance(error, SetupError):
            raise pytest.UsageError(str(error)) from None
        pytest.exit(f"oloproof: {error}", error.exit_code)
    for plugin in (
        runner.suites,
        runner,
        runner.outcomes,
        config.stash.get(CONTROLLER, None),
        session,
    ):
        if plugin is not None:
            config.pluginmanager.register(
                plugin, f"oloproof-{type(plugin).__name__.strip('_').lower()}"
            )
    return runner


class _Session:
    """The start and the end of the session, in the process that decides."""

    def __init__(self, controller: Controller, runner: Runner, closing: Closing) -> None:
        self._controller, self._runner, self._closing = controller, runner, closing
        self._session: pytest.Session | None = None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        if not session.config.pluginmanager.has_plugin("dsession"):
            self._controller.start(self._runner.suites.manifest(session))
            self._runner.outcomes.strict = self._controller.strict
            self._runner.expect(session.items)
            # Once in a process, so that the sessions of repeated `pytest.main` cannot pile up.
            if len(session.items) >= _MANY and not gc.get_freeze_count():
                session.config.pluginmanager.register(_Sparing(), "oloproof-sparing")
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        """Outermost, so that the result is there for every other plugin."""
        controller = self._controller
        controller.tallies.append(self._runner.close())
        controller.problem = controller.problem or self._runner.problem
        if lines := session.config.pluginmanager.get_plugin("oloproof-lines"):
            lines.receive()
        self._closing.decide(session)
        try:
            return (yield)
        finally:
            self._closing.settle(session)  # Again, in case another plugin changed the status.
            self._session = session

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        if self._session is not None:
            self._closing.last_line(self._session)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self) -> Generator[None]:
        yield  # After pytest's list of failures, so that the summary is what stays on the screen.
        self._closing.summary()


class _Sparing:
    """Keeps the garbage collector from searching items and results again and again.

    They last as long as the session, and in a large one the searches take a sixth of the time.
    """

    def __init__(self) -> None:
        self._finished = 0
        gc.freeze()

    def pytest_runtest_logfinish(self) -> None:
        self._finished += 1
        if self._finished % _MANY == 0:
            gc.collect()
            gc.freeze()
