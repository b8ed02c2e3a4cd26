"""The xdist controller's side: take in what workers send, and answer what they ask."""

from __future__ import annotations

import contextlib
import json
import threading
from collections.abc import Mapping
from typing import Any

import attrs
import pytest

from oloproof.engine.resume import difference
from oloproof.model.codec import from_data, to_json
from oloproof.model.entries import read_entry
from oloproof.model.errors import OloproofError
from oloproof.model.words import some
from pytest_oloproof import _compat
from pytest_oloproof.collect import Manifest, Problem, plugin_name
from pytest_oloproof.controller import STOPPED, Controller, Orders, Tally


class Distributor:
    def __init__(self, config: pytest.Config, channels: Mapping[Any, Any]) -> None:
        self._config = config
        self._channels = channels
        self.controller: Controller = config.pluginmanager.get_plugin("oloproof-controller")  # type: ignore[assignment]
        self._orders: Orders | None = None
        self._playing: set[Any] = set()
        """The workers that may still have items."""
        self._last: Any = None
        """The worker that does the work after the plan."""
        self._leaving = threading.Lock()
        self._stop_was_sent = False

    @property
    def stops_early(self) -> bool:
        return self.controller.request.stops_early

    @property
    def chunk_size(self) -> int:
        """Enough that one slow conversation does not idle a worker, unless few may be needed."""
        width = self.controller.request.settings.width
        return width + 1 if self.stops_early else 8 * width

    def request(self) -> str:
        return to_json(self.controller.request)

    def send(self, node: Any, kind: str, data: object = None) -> None:
        with contextlib.suppress(OSError):  # The worker has gone, which xdist reports.
            self._channels[node].send((kind, data))

    def brief(self, node: Any, sent: str | None) -> None:
        """A worker has collected. Nothing is scheduled until this returns."""
        if self._config.option.dist == "each":
            raise pytest.UsageError("--dist=each would play every case on every worker; use load")
        if sent is None:
            raise pytest.UsageError(f"worker {node.gateway.id} does not have pytest-oloproof")
        _compat.allow_sending_from_threads(self._channels[node])
        manifest = from_data(json.loads(sent), Manifest)
        controller = self.controller
        if controller.manifest is None or manifest.problem:
            controller.announce(manifest)
            self._orders = controller.start()
            if manifest.collection_failed and self._config.option.oloproof_policy:
                raise pytest.Session.Interrupted("error during collection")
            controller.finish(Tally(notes=self._warnings(manifest)))
        elif problem := difference(controller.manifest.suites, manifest.suites, of_workers=True):
            differs = f"worker {node.gateway.id} differs from the first: {problem}"
            controller.stop.fail(OloproofError(differs))
            raise pytest.Session.Interrupted(STOPPED)
        if self._orders is not None:
            self._playing.add(node)
            self.send(node, "orders", to_json(self._orders))
            self._orders = attrs.evolve(self._orders, prepares=False)

    def _warnings(self, manifest: Manifest) -> tuple[str, ...]:
        hooks = self._config.hook.pytest_oloproof_result.get_hookimpls()
        unloaded = set(manifest.result_hooks) - {plugin_name(self._config, hook) for hook in hooks}
        warnings = []
        if unloaded:
            warnings.append(
                f"pytest_oloproof_result was not called in {some(sorted(unloaded))}: under xdist "
                "it must be in a plugin or the root conftest.py"
            )
        mode = self._config.option.dist
        if self.controller.request.settings.concurrency > 1 and mode != "load":
            warnings.append(f"each worker ran serially, because --dist is {mode} and not load")
        return tuple(warnings)

    def handle(self, node: Any, kind: str, data: Any) -> None:
        """Runs on execnet's thread for that worker, so that nothing waits for an item's report."""
        try:
            self._handle(node, kind, data)
        except Exception as error:
            self.controller.stop.fail(error)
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
                controller.stop.fail(from_data(json.loads(data), Problem).as_error())
            case "tally":
                controller.finish(from_data(json.loads(data), Tally))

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
