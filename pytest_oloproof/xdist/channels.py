"""The xdist controller's own channel to each worker. Loaded in unrelated runs too, so it is small.

The controller collects nothing, and learns that there is a suite only when a worker says so.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from pytest_oloproof.xdist.controller import Distributor


class Channels:
    def __init__(
        self,
        config: pytest.Config,
        activate: Callable[[pytest.Config], object],
        used_store: Callable[[pytest.Config], object],
    ) -> None:
        """`activate` loads the rest of the plugin, and `used_store` says if there are runs."""
        self._config = config
        self._activate = activate
        self._used_store = used_store
        self._channels: dict[Any, Any] = {}
        self._manifests: dict[Any, str] = {}
        self._distributor: Distributor | None = None

    def connect(self, node: Any) -> None:
        channel = node.gateway.newchannel()
        self._channels[node] = channel
        node.workerinput["oloproof"] = channel
        channel.setcallback(lambda message: self._receive(node, *message))
        if self._config.pluginmanager.has_plugin("oloproof-controller"):
            node.workerinput["oloproof_request"] = self._start().request()

    def _receive(self, node: Any, kind: str, data: Any) -> None:
        """execnet calls this on its own thread, ahead of whatever the worker tells xdist next."""
        if kind == "manifest":
            self._manifests[node] = data
        elif self._distributor is not None:
            self._distributor.handle(node, kind, data)

    def _start(self) -> Distributor:
        if self._distributor is None:
            self._activate(self._config)
            from pytest_oloproof.xdist.controller import Distributor

            self._distributor = Distributor(self._config, self._channels)
            self._config.pluginmanager.register(self._distributor, "oloproof-distributor")
        return self._distributor

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> object:
        from pytest_oloproof._compat import ini_value

        widths = [
            getattr(config.option, name) or ini_value(config, name)
            for name in ("oloproof_concurrency", "oloproof_judge_concurrency")
        ]
        stops_early = self._distributor is not None and self._distributor.stops_early
        if config.option.dist != "load" or (set(widths) <= {"", "1"} and not stops_early):
            return None
        from pytest_oloproof.xdist.scheduler import ChunkScheduling

        return ChunkScheduling(config, log, lambda: self._distributor)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, node: Any) -> None:
        if node in self._manifests or self._config.option.oloproof_policy:
            self._start().brief(node, self._manifests.pop(node, None))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        # A worker that keeps a failed collection as a run has not sent its manifest yet.
        if report.failed and self._distributor is None and self._used_store(self._config):
            self._start().controller.pytest_collectreport(report)
