"""The xdist controller's own channel to each worker. Loaded in unrelated runs too, so it is small.

The controller collects nothing, and learns that there is a suite only when a worker says so.
"""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from pytest_oloproof.distributor import Distributor


class Lines:
    def __init__(self, config: pytest.Config, activate: Callable[[pytest.Config], object]) -> None:
        self._config, self._activate = config, activate
        self._channels: dict[Any, Any] = {}
        self._inbox: collections.deque[tuple[Any, str, Any]] = collections.deque()
        self._distributor: Distributor | None = None

    @classmethod
    def of(cls, config: pytest.Config, activate: Callable[[pytest.Config], object]) -> Lines:
        if not config.pluginmanager.has_plugin("oloproof-lines"):
            config.pluginmanager.register(cls(config, activate), "oloproof-lines")
        lines: Lines = config.pluginmanager.get_plugin("oloproof-lines")  # type: ignore[assignment]
        return lines

    def connect(self, node: Any) -> None:
        channel = self._channels[node] = node.workerinput["oloproof"] = node.gateway.newchannel()
        # execnet calls this on its own thread, ahead of whatever the worker tells xdist next.
        channel.setcallback(lambda message: self._inbox.append((node, *message)))
        if self._config.option.oloproof_resume:
            node.workerinput["oloproof_earlier"] = self._start().earlier()

    def _start(self) -> Distributor:
        if self._distributor is None:
            from pytest_oloproof.distributor import Distributor

            self._activate(self._config)
            self._distributor = Distributor(self._config, self._channels)
        return self._distributor

    def receive(self) -> None:
        while self._inbox:
            self._start().handle(*self._inbox.popleft())

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> object:
        wanted = config.option.oloproof_concurrency or config.getini("oloproof_concurrency")
        if str(wanted) in ("", "1") or config.option.dist != "load":
            return None
        from pytest_oloproof.scheduler import ChunkScheduling

        return ChunkScheduling(config, log, lambda: self._distributor)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, node: Any) -> None:
        self.receive()
        if self._distributor or self._config.option.oloproof_policy:
            self._start().brief(node)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self) -> None:
        self.receive()

    def pytest_runtest_logfinish(self) -> None:
        if self._distributor:
            self._distributor.pass_on_stop()
