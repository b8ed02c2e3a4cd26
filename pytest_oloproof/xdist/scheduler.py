"""Hand each xdist worker whole chunks, and tell it which, so that it can play them at once."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pytest
from xdist.scheduler import LoadScheduling

from pytest_oloproof import _compat

if TYPE_CHECKING:
    from pytest_oloproof.xdist.controller import Distributor


class ChunkScheduling(LoadScheduling):  # type: ignore[misc]
    """In a run with no suite, this is xdist's own scheduling."""

    collection: Any

    def __init__(
        self, config: pytest.Config, log: Any, distributor: Callable[[], Distributor | None]
    ) -> None:
        super().__init__(config, log)
        self._distributor = distributor

    def schedule(self) -> None:
        if self._distributor() is None:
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
        if (distributor := self._distributor()) is None:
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
        distributor = self._distributor()
        held = self.node2pending[node]
        if distributor and (manifest := distributor.controller.manifest):
            held[1:] = [i for i in held[1:] if self.collection[i] not in manifest.selected]
        crashed: str | None = super().remove_node(node)
        return crashed
