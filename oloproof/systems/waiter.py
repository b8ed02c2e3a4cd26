"""Call sync and async code alike, without loading asyncio for sync code."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from oloproof.systems.loop import LoopTask


class Waiter:
    """`wait(value)` gives the value, or what it gives when awaited."""

    def __init__(self, name: str = "an evaluator", loop: AbstractEventLoop | None = None) -> None:
        """`name` is how a message blames this for blocking the loop. `loop` is a fixture's."""
        self.name = name
        self._loop = loop
        self.task: LoopTask | None = None

    def __call__(self, value: Any) -> Any:
        if not hasattr(type(value), "__await__"):
            return value
        if self.task is None:
            from oloproof.systems.loop import LoopTask

            self.task = LoopTask(self.name, self._loop)
        return self.task.wait(value)

    def cancel(self) -> None:
        if self.task is not None:
            self.task.cancel()

    def close(self) -> None:
        if self.task is not None:
            self.task.close()
            self.task = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is not None:
            self.cancel()
        self.close()
