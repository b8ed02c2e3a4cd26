"""What the xdist controller loads in any run: a channel to each worker, and our scheduler.

The controller collects nothing, and learns that there is a suite only when a worker says so.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pytest
from xdist.scheduler import LoadScheduling

from pytest_oloproof import _compat

if TYPE_CHECKING:
    from pytest_oloproof.xdist.link import Distributor


class Channels:
    def __init__(
        self,
        config: pytest.Config,
        activate: Callable[[pytest.Config], object],
        used_store: Callable[[pytest.Config], object],
    ) -> None:
        """`activate` loads the rest of the plugin, and `used_store` says if there are runs."""
        self.distributor: Distributor | None = None
        self._config = config
        self._activate = activate
        self._used_store = used_store
        self._channels: dict[Any, Any] = {}
        self._manifests: dict[Any, str] = {}

    def connect(self, node: Any) -> None:
        channel = node.gateway.newchannel()
        self._channels[node] = channel
        node.workerinput["oloproof"] = channel
        channel.setcallback(lambda message: self._receive(node, *message))
        if self._config.pluginmanager.has_plugin("oloproof-controller"):
            node.workerinput["oloproof_request"] = self._start().sent_request

    def _receive(self, node: Any, kind: str, data: Any) -> None:
        """execnet calls this on its own thread, ahead of whatever the worker tells xdist next."""
        if kind == "manifest":
            self._manifests[node] = data
        elif self.distributor is not None:
            self.distributor.handle(node, kind, data)

    def _start(self) -> Distributor:
        if self.distributor is None:
            self._activate(self._config)
            from pytest_oloproof.xdist.link import Distributor

            self.distributor = Distributor(self._config, self._channels)
            self._config.pluginmanager.register(self.distributor, "oloproof-distributor")
        return self.distributor

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> object:
        widths = [
            getattr(config.option, name) or _compat.ini_value(config, name)
            for name in ("oloproof_concurrency", "oloproof_judge_concurrency")
        ]
        stops_early = self.distributor and self.distributor.controller.request.stops_early
        if config.option.dist != "load" or (set(widths) <= {"", "1"} and not stops_early):
            return None
        return ChunkScheduling(config, log, self)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, node: Any) -> None:
        if node in self._manifests or self._config.option.oloproof_policy:
            self._start().brief(node, self._manifests.pop(node, None))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        # A worker that keeps a failed collection as a run has not sent its manifest yet.
        if report.failed and self.distributor is None and self._used_store(self._config):
            self._start().controller.pytest_collectreport(report)


class ChunkScheduling(LoadScheduling):  # type: ignore[misc]
    """Hands each worker whole chunks, and tells it which, so that it can play them at once.

    In a run with no suite, this is xdist's own scheduling.
    """

    collection: Any

    def __init__(self, config: pytest.Config, log: Any, channels: Channels) -> None:
        super().__init__(config, log)
        self._channels = channels

    def schedule(self) -> None:
        if self._channels.distributor is None:
            super().schedule()
            return
        if self.collection is None:
            if not _compat.have_same_collection(self):
                return
            self.collection = next(iter(self.node2collection.values()))
            self.pending[:] = range(len(self.collection))
        for node in self.nodes:
            self.check_schedule(node)

    def check_schedule(self, node: Any, duration: float = 0) -> None:
        if (distributor := self._channels.distributor) is None:
            super().check_schedule(node, duration)
            return
        if node.shutting_down or node not in self.node2collection:
            return
        held = self.node2pending[node]
        everything = len(self.pending) + sum(map(len, self.node2pending.values()))
        share = math.ceil(everything / len(self.node2pending))
        wanted = max(2, min(distributor.chunk_size, share)) - len(held)
        if chunk := self.pending[: max(wanted, 0)]:
            del self.pending[: len(chunk)]
            held.extend(chunk)
            distributor.send(node, "items", chunk)
            node.send_runtest_some(chunk)
        if not self.pending:
            node.shutdown()

    def remove_node(self, node: Any) -> str | None:
        """Any conversation that a crashed worker held may have run, so none is played again."""
        distributor = self._channels.distributor
        held = self.node2pending[node]
        if distributor and (manifest := distributor.controller.manifest):
            held[1:] = [i for i in held[1:] if self.collection[i] not in manifest.selected]
        crashed: str | None = super().remove_node(node)
        return crashed
