"""Watch every run of Pydantic AI within one turn, since its result has only the outer one."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import importlib
import threading
from collections.abc import AsyncIterator, Iterator
from typing import Any

from oloproof.messages.live_inner import InnerRuns
from oloproof.messages.live_reply import usage_of
from oloproof.messages.live_runs import output_tool_of, read_pydantic_step

_WATCHER: contextvars.ContextVar[PydanticWatcher] = contextvars.ContextVar("oloproof_pydantic_ai")


class PydanticWatcher:
    def __init__(self) -> None:
        self._runs: list[Any] = []
        self._steps: dict[int, tuple[int, Any]] = {}
        """Every run's requests and responses, each with its run's number, by their identity."""
        self._lock = threading.Lock()  # A sync tool runs its agent on another thread.

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """The first run to start in here is the outer one."""
        _wrap_agent()
        token = _WATCHER.set(self)
        try:
            yield
        finally:
            _WATCHER.reset(token)

    @contextlib.contextmanager
    def following(self, run: Any) -> Iterator[None]:
        """Looking at every run when any starts or ends puts their steps in the order of time."""
        self._take_new_steps()
        with self._lock:
            self._runs.append(run)
        try:
            yield
        finally:
            self._take_new_steps()

    def _take_new_steps(self) -> None:
        with self._lock:
            for number, run in enumerate(self._runs):
                for step in run.new_messages():
                    self._steps.setdefault(id(step), (number, step))

    def inner_runs(self) -> InnerRuns:
        inner = InnerRuns()
        for number, step in self._steps.values():
            inner.add(number, read_pydantic_step(step, output_tool_of(self._runs[number].result)))
            if number and step.kind == "response":
                inner.usages.append(usage_of(step.usage, step.model_name))
        return inner


@functools.cache
def _wrap_agent() -> None:
    """Every way to run an agent goes through `iter`. Outside a watched turn, it is unchanged."""
    agent_class = importlib.import_module("pydantic_ai").Agent
    iterate = agent_class.iter

    @functools.wraps(iterate)
    @contextlib.asynccontextmanager
    async def watched(*arguments: Any, **options: Any) -> AsyncIterator[Any]:
        watcher = _WATCHER.get(None)
        async with iterate(*arguments, **options) as run:
            with watcher.following(run) if watcher else contextlib.nullcontext():
                yield run

    agent_class.iter = watched
