"""An xdist worker's side. It shares no file with the controller, and stores nothing."""

from __future__ import annotations

import contextlib
import json
import queue
from typing import Any

import pytest

from oloproof.engine.coordinator import Briefing
from oloproof.engine.journal import Batch, Outbox
from oloproof.engine.settings import RunRequest
from oloproof.engine.threads import Halted, Stop
from oloproof.model.case import TrialKey
from oloproof.model.codec import from_data, to_json
from oloproof.model.entries import Entry
from oloproof.model.errors import OloproofError
from oloproof.privacy import mask_keys
from pytest_oloproof import _compat
from pytest_oloproof.collect import Manifest, Problem
from pytest_oloproof.controller import Orders, Tally
from pytest_oloproof.options import Options


class Worker:
    """Any thread may add entries. Only the main one asks questions, and waits for each reply."""

    def __init__(self, config: pytest.Config, options: Options, stop: Stop) -> None:
        given = config.workerinput  # type: ignore[attr-defined]
        self.request = RunRequest(settings=options.settings)
        if "oloproof_request" in given:
            self.request = from_data(json.loads(given["oloproof_request"]), RunRequest)
        self.items: list[pytest.Item] = []
        """The items that this worker has been handed, in order."""
        self._collected: list[pytest.Item] = []
        self._channel = given["oloproof"]
        _compat.allow_sending_from_threads(self._channel)
        self._stop = stop
        self._outbox = Outbox(self._deliver, options.project.root, stop)
        self._outbox.open()
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._orders: Orders | None = None
        self._is_dismissed = False
        self._problem_was_sent = False
        self._channel.setcallback(self._receive, endmarker=("stop", None))

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._collected = session.items

    def _send(self, kind: str, data: object = None) -> None:
        # The controller may have gone, after an interrupt or an error of its own.
        with contextlib.suppress(OSError):
            self._channel.send((kind, data))

    def _deliver(self, batch: Batch) -> None:
        self._send("entries", [text for _, text in batch])

    def _receive(self, message: tuple[str, Any]) -> None:
        """execnet calls this on its own thread."""
        kind, data = message
        if kind == "items":
            self.items.extend(self._collected[index] for index in data)
        elif kind == "orders":
            self._orders = from_data(json.loads(data), Orders)
        elif kind == "reply":
            self._replies.put(data)
        else:
            self._is_dismissed = True
            self._stop.halt()
            self._replies.put(None)

    def _ask(self, kind: str, data: object = None) -> Any:
        """The controller's reply, or None once it has stopped the run."""
        if self._is_dismissed:
            return None
        self.flush()
        self._send(kind, data)
        return self._replies.get()

    def add(self, entry: Entry) -> None:
        self._outbox.add(entry)

    def flush(self) -> None:
        self._outbox.flush()

    def announce(self, manifest: Manifest) -> None:
        self._send("manifest", to_json(manifest))

    def start(self) -> Orders | None:
        return self._orders

    def admit(self, key: TrialKey | None, plays: bool, needed: bool = True) -> bool:
        return bool(self._ask("admit", (key, plays, needed)))

    def briefing(self) -> Briefing:
        if (reply := self._ask("briefing")) is None:
            raise Halted
        return from_data(json.loads(reply), Briefing)

    def prepared(self) -> None:
        self.flush()
        self._send("prepared")

    def is_last_to_finish(self) -> bool:
        return bool(self._ask("done"))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # The next item may crash this process, so a finished one leaves nothing behind.
        if report.when == "teardown":
            self.flush()
            self._send_problem()

    def _send_problem(self) -> None:
        if self._stop.error is None or isinstance(self._stop.error, KeyboardInterrupt):
            return
        if not self._problem_was_sent:
            self._problem_was_sent = True
            code = getattr(self._stop.error, "exit_code", OloproofError.exit_code)
            self._send("problem", to_json(Problem(mask_keys(self._stop.reason or ""), code)))

    def finish(self, tally: Tally) -> None:
        self._outbox.close()
        self._send_problem()
        self._send("tally", to_json(tally))
