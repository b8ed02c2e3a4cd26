"""The xdist controller's side: take in what workers send, and tell them what they need."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from typing import Any

import pytest

from oloproof.engine.ledger import difference
from oloproof.model.case import Fault
from oloproof.model.codec import from_data, to_json
from oloproof.model.errors import OloproofError
from oloproof.model.usage import Usage
from oloproof.model.words import some
from oloproof.store.runs import read_entry
from pytest_oloproof.assembly import CONTROLLER
from pytest_oloproof.extensions import plugin_name
from pytest_oloproof.manifest import Manifest, Problem, Tally
from pytest_oloproof.options import read_options


class Distributor:
    def __init__(self, config: pytest.Config, channels: Mapping[Any, Any]) -> None:
        self._config, self._channels = config, channels
        self.controller = config.stash[CONTROLLER]
        self.concurrency = read_options(config).concurrency
        self._manifests: dict[Any, Manifest] = {}
        self._stopping = False

    def earlier(self) -> str:
        return to_json(self.controller.earlier.trials if self.controller.earlier else ())

    def send(self, node: Any, kind: str, data: object = None) -> None:
        with contextlib.suppress(OSError):  # The worker has gone, which xdist reports.
            self._channels[node].send((kind, data))

    def handle(self, node: Any, kind: str, data: Any) -> None:
        controller = self.controller
        if kind == "manifest":
            self._manifests[node] = from_data(json.loads(data), Manifest)
        elif kind == "tally":
            controller.tallies.append(from_data(json.loads(data), Tally))
        elif kind == "problem":
            controller.problem = controller.problem or from_data(json.loads(data), Problem)
        else:
            try:
                for event in map(json.loads, data):
                    controller.add(Fault(**event) if "fault" in event else read_entry(event))
            except OloproofError as error:
                controller.stop(error)
        if controller.problem:
            self._session().shouldstop = "oloproof stopped the run"
            self.pass_on_stop()

    def brief(self, node: Any) -> None:
        """A worker has collected. Nothing is scheduled until this returns."""
        controller = self.controller
        manifest = self._manifests.pop(node, None)
        if self._config.option.dist == "each":
            raise pytest.UsageError("--dist=each would play every case on every worker; use load")
        if manifest is None:
            raise pytest.UsageError(f"worker {node.gateway.id} does not have pytest-oloproof")
        if controller.manifest is None or manifest.problem:
            controller.start(manifest)
            if manifest.collection_failed and self._config.option.oloproof_policy:
                raise pytest.Session.Interrupted("error during collection")
            controller.tallies.append(Tally(Usage(), self._warnings(manifest), 0))
        elif problem := difference(controller.manifest.suites, manifest.suites):
            controller.stop(
                OloproofError(f"worker {node.gateway.id} differs from the first: {problem}")
            )
            raise pytest.Session.Interrupted("oloproof stopped the run")
        self.send(node, "strict", sorted(controller.strict))

    def _warnings(self, manifest: Manifest) -> tuple[str, ...]:
        hooks = self._config.hook.pytest_oloproof_result.get_hookimpls()
        unloaded = set(manifest.result_hooks) - {plugin_name(self._config, hook) for hook in hooks}
        warnings = []
        if unloaded:
            warnings.append(
                f"pytest_oloproof_result was not called in {some(sorted(unloaded))}: under xdist "
                "it must be in a plugin or the root conftest.py"
            )
        if self.concurrency > 1 and (mode := self._config.option.dist) != "load":
            warnings.append(f"each worker ran serially, because --dist is {mode} and not load")
        return tuple(warnings)

    def _session(self) -> Any:
        return self._config.pluginmanager.get_plugin("dsession")

    def pass_on_stop(self) -> None:
        """xdist lets workers finish the items they hold, which here would cost money."""
        if self._session().shouldstop and not self._stopping:
            self._stopping = True
            for node in self._channels:
                self.send(node, "stop")
