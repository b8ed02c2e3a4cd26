"""An xdist worker's side. It shares no file with the controller, and stores nothing."""

from __future__ import annotations

import collections
import json
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from oloproof.model.case import Event, Trial
from oloproof.model.codec import from_data, to_json

if TYPE_CHECKING:
    from pytest_oloproof.runner import Runner


class Worker:
    def __init__(self, config: pytest.Config) -> None:
        given = config.workerinput  # type: ignore[attr-defined]
        self._channel = given["oloproof"]
        trials = from_data(json.loads(given.get("oloproof_earlier", "[]")), tuple[Trial, ...])
        self.earlier = {trial.key: trial for trial in trials}
        self._outbox: collections.deque[Event] = collections.deque()
        self._items: list[pytest.Item] = []
        self._reported_problem = False

    def attach(self, runner: Runner) -> None:
        self._runner, runner.worker = runner, self
        runner.expect(self._items)

    def add(self, entry: Event) -> None:
        """For any thread. Only the main one may write to a socket gateway."""
        self._outbox.append(entry)

    def flush(self) -> None:
        if entries := [to_json(self._outbox.popleft()) for _ in range(len(self._outbox))]:
            self._channel.send(("entries", entries))
        if self._runner.problem and not self._reported_problem:
            self._reported_problem = True
            self._channel.send(("problem", to_json(self._runner.problem)))

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        def hear(message: tuple[str, Any]) -> None:
            kind, data = message
            if kind == "strict":
                self._runner.outcomes.strict = set(map(tuple, data))
            elif kind == "items":
                self._items.extend(session.items[index] for index in data)
            else:
                self._runner.halt()

        self._channel.setcallback(hear)
        self._channel.send(("manifest", to_json(self._runner.suites.manifest(session))))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when != "setup" or not report.passed:
            self.flush()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self) -> Generator[None]:
        tally = self._runner.close()
        try:
            self.flush()
            self._channel.send(("tally", to_json(tally)))
        except OSError:  # The controller has gone, after an interrupt or an error of its own.
            pass
        return (yield)
