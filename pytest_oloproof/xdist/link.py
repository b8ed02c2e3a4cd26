"""The two ends of the channel between the xdist controller and a worker.

A worker shares no file with the controller, and stores nothing. Each message is a kind and its
data: `Distributor._handle` reads those that a worker sends, and `Worker._receive` the others.
"""

from __future__ import annotations

import contextlib
import json
import queue
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import pytest

from oloproof.engine.coordinator import Briefing
from oloproof.engine.journal import Batch, Outbox
from oloproof.engine.resume import difference
from oloproof.engine.settings import RunRequest
from oloproof.engine.threads import Halted, Stop
from oloproof.model.case import TrialKey
from oloproof.model.codec import from_json, to_json
from oloproof.model.entries import Entry, read_entry
from oloproof.model.errors import OloproofError
from oloproof.model.words import some
from oloproof.privacy import mask_keys
from pytest_oloproof import _compat
from pytest_oloproof.collect import Manifest, Problem, result_hooks
from pytest_oloproof.controller import STOPPED, Controller, Orders
from pytest_oloproof.options import Options


def _send(channel: Any, kind: str, data: object = None) -> None:
    # The other side may have gone, after a crash, an interrupt or an error, which xdist reports.
    with contextlib.suppress(OSError):
        channel.send((kind, data))


class Distributor:
    """The controller's end: it takes in what workers send, and answers what they ask."""

    def __init__(self, config: pytest.Config, channels: Mapping[Any, Any]) -> None:
        self.controller: Controller = config.pluginmanager.get_plugin("oloproof-controller")  # type: ignore[assignment]
        request = self.controller.request
        self.sent_request = to_json(request)
        width = request.settings.width
        self.chunk_size = width + 1 if request.stops_early else 8 * width
        """Enough that one slow conversation does not idle a worker, unless few may be needed."""
        self._config = config
        self._channels = channels
        self._orders: Orders | None = None
        self._playing: set[Any] = set()
        """The workers that may still have items."""
        self._last: Any = None
        """The worker that does the work after the plan."""
        self._leaving = threading.Lock()
        self._stop_was_sent = False

    def send(self, node: Any, kind: str, data: object = None) -> None:
        _send(self._channels[node], kind, data)

    def brief(self, node: Any, sent: str | None) -> None:
        """A worker has collected. Nothing is scheduled until this returns."""
        if self._config.option.dist == "each":
            raise pytest.UsageError("--dist=each would play every case on every worker; use load")
        if sent is None:
            raise pytest.UsageError(f"worker {node.gateway.id} does not have pytest-oloproof")
        _compat.allow_sending_from_threads(self._channels[node])
        manifest = from_json(sent, Manifest)
        controller = self.controller
        if controller.manifest is None or manifest.problem:
            self._orders = controller.start(manifest)
            if manifest.collection_failed and self._config.option.oloproof_policy:
                raise pytest.Session.Interrupted("error during collection")
            controller.finish(self._warnings(manifest))
        elif problem := difference(controller.manifest.suites, manifest.suites, of_workers=True):
            differs = f"worker {node.gateway.id} differs from the first: {problem}"
            controller.stop.fail(OloproofError(differs))
            raise pytest.Session.Interrupted(STOPPED)
        if self._orders is not None:
            self._playing.add(node)
            self.send(node, "orders", to_json(self._orders))
            self._orders = attrs.evolve(self._orders, prepares=False)

    def _warnings(self, manifest: Manifest) -> Iterator[str]:
        if unloaded := set(manifest.result_hooks) - set(result_hooks(self._config)):
            yield (
                f"pytest_oloproof_result was not called in {some(sorted(unloaded))}: under xdist "
                "it must be in a plugin or the root conftest.py"
            )
        mode = self._config.option.dist
        if self.controller.request.settings.concurrency > 1 and mode != "load":
            yield f"each worker ran serially, because --dist is {mode} and not load"

    def handle(self, node: Any, kind: str, data: Any) -> None:
        """Runs on execnet's thread for that worker, so that nothing waits for an item's report."""
        with self.controller.stop.on_error():
            self._handle(node, kind, data)
        self._pass_on_stop()

    def _handle(self, node: Any, kind: str, data: Any) -> None:
        controller = self.controller
        match kind:
            case "entries":
                for text in data:
                    controller.add(read_entry(json.loads(text)))
                controller.flush()
            case "admit":
                self.send(node, "reply", controller.admit(*data))
            case "briefing":
                self.send(node, "reply", to_json(controller.briefing()))
            case "prepared":
                controller.prepared()
            case "done":
                with self._leaving:
                    self._playing.discard(node)
                    self._last = self._last if self._playing else node
                    self.send(node, "reply", not self._playing)
            case "problem":
                controller.stop.fail(Problem(*json.loads(data)).as_error())
            case "finish":
                controller.finish(*json.loads(data))

    def _pass_on_stop(self, *, regardless: bool = False) -> None:
        """xdist lets workers finish the items they hold, which here would cost money."""
        session: Any = self._config.pluginmanager.get_plugin("dsession")
        if self.controller.stop.error is not None:
            session.shouldstop = session.shouldstop or STOPPED
        if (session.shouldstop or regardless) and not self._stop_was_sent:
            self._stop_was_sent = True
            for node in list(self._channels):
                self.send(node, "stop")

    def pytest_runtest_logfinish(self) -> None:
        self._pass_on_stop()

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        self._playing.discard(node)
        if error and node is self._last:
            crash = f"worker {node.gateway.id} crashed in the replays and judging after the plan"
            self.controller.stop.fail(OloproofError(crash))

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self._pass_on_stop(regardless=True)  # A worker may still be waiting for a reply.


class Worker:
    """A worker's end. Any thread may add entries. Only the main one asks, and waits for replies."""

    def __init__(self, options: Options, stop: Stop) -> None:
        given = options.config.workerinput  # type: ignore[attr-defined]
        self.request = RunRequest(settings=options.settings)
        if "oloproof_request" in given:
            self.request = from_json(given["oloproof_request"], RunRequest)
        self.stop = stop
        self.orders: Orders | None = None
        self.items: list[pytest.Item] = []
        """The items that this worker has been handed, in order."""
        self._collected: list[pytest.Item] = []
        self._channel = given["oloproof"]
        _compat.allow_sending_from_threads(self._channel)
        self._outbox = Outbox(self._deliver, options.project.root, stop)
        self._outbox.open()
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._is_dismissed = False
        self._problem_was_sent = False
        self._channel.setcallback(self._receive, endmarker=("stop", None))

    def _deliver(self, batch: Batch) -> None:
        _send(self._channel, "entries", [text for _, text in batch])

    def _receive(self, message: tuple[str, Any]) -> None:
        """execnet calls this on its own thread."""
        kind, data = message
        if kind == "items":
            self.items.extend(self._collected[index] for index in data)
        elif kind == "orders":
            self.orders = from_json(data, Orders)
        elif kind == "reply":
            self._replies.put(data)
        else:
            self._is_dismissed = True
            self.stop.halt()
            self._replies.put(None)

    def _ask(self, kind: str, data: object = None) -> Any:
        """The controller's reply, or None once it has stopped the run."""
        if self._is_dismissed:
            return None
        self.flush()
        _send(self._channel, kind, data)
        return self._replies.get()

    def add(self, entry: Entry) -> None:
        self._outbox.add(entry)

    def flush(self) -> None:
        self._outbox.flush()

    def announce(self, manifest: Manifest, collected: list[pytest.Item]) -> None:
        self._collected = collected
        _send(self._channel, "manifest", to_json(manifest))

    def admit(self, key: TrialKey | None, plays: bool, needed: bool = True) -> bool:
        return bool(self._ask("admit", (key, plays, needed)))

    def briefing(self) -> Briefing:
        if (reply := self._ask("briefing")) is None:
            raise Halted
        return from_json(reply, Briefing)

    def prepared(self) -> None:
        self.flush()
        _send(self._channel, "prepared")

    def is_last_to_finish(self) -> bool:
        return bool(self._ask("done"))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # The next item may crash this process, so a finished one leaves nothing behind.
        if report.when == "teardown":
            self.flush()
            self._send_problem()

    def _send_problem(self) -> None:
        error = self.stop.error
        if not (error is None or isinstance(error, KeyboardInterrupt) or self._problem_was_sent):
            self._problem_was_sent = True
            code = int(getattr(error, "exit_code", OloproofError.exit_code))
            _send(self._channel, "problem", to_json([mask_keys(self.stop.reason or ""), code]))

    def finish(self, notes: tuple[str, ...], waited: float) -> None:
        self._outbox.close()
        self._send_problem()
        _send(self._channel, "finish", to_json([notes, waited]))
