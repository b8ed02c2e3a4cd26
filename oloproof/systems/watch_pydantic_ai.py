"""Watch every run of Pydantic AI within one turn, since its result has only the outer one."""

from __future__ import annotations

import collections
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
from oloproof.systems.chat import NOT_WATCHED, STILL_RUNNING

_WATCHER: contextvars.ContextVar[PydanticWatcher] = contextvars.ContextVar("oloproof_pydantic_ai")
_DROPPED = "an agent ran more tools than its messages show, as when its history is shortened"


class PydanticWatcher:
    """The runs of one turn. The outer one need not be the first, since a hook may run another."""

    def __init__(self) -> None:
        self._runs: list[Any] = []
        self._unfinished = 0
        self._steps: dict[int, tuple[int, Any]] = {}
        """Every run's requests and responses by their identity, each with its run's number."""
        self._usages: dict[int, tuple[Any, int]] = {}
        """Each usage by its identity, since runs may share one, with its tool calls at first."""
        self._lock = threading.Lock()  # A sync tool runs its agent on another thread.

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        _wrap_agent()
        token = _WATCHER.set(self)
        try:
            yield
        finally:
            _WATCHER.reset(token)

    @contextlib.contextmanager
    def following(self, run: Any) -> Iterator[None]:
        """Looking at every run when any starts or ends puts their steps in the order of time."""
        usage = run.ctx.state.usage
        with self._lock:
            self._take_new_steps()
            self._runs.append(run)
            self._unfinished += 1
            self._usages.setdefault(id(usage), (usage, usage.tool_calls))
        try:
            yield
        finally:
            with self._lock:
                self._take_new_steps()
                self._unfinished -= 1

    def _take_new_steps(self) -> None:
        for number, run in enumerate(self._runs, 1):
            for step in run.new_messages():
                self._steps.setdefault(id(step), (number, step))

    def inner_runs(self, result: Any) -> InnerRuns:
        """Every run but the one that gave `result`."""
        inner = InnerRuns()
        with self._lock:
            outer = self._number_of(result)
            for number, step in self._steps.values():
                message = read_pydantic_step(step, self._output_tool(number))
                inner.add(0 if number == outer else number, message)
                if number != outer and step.kind == "response":
                    inner.usages.append(usage_of(step.usage, step.model_name))
        return inner

    def why_unseen(self, result: Any) -> str | None:
        """Why the turn may have had more tool calls than were seen, if it may."""
        with self._lock:
            if self._number_of(result) is None:
                return NOT_WATCHED
            if self._unfinished:
                return STILL_RUNNING
            ran = sum(usage.tool_calls - before for usage, before in self._usages.values())
            return _DROPPED if ran > self._tools_seen_to_run() else None

    def _number_of(self, result: Any) -> int | None:
        for step in reversed(result.new_messages()):
            if id(step) in self._steps:
                return self._steps[id(step)][0]
        return None

    def _output_tool(self, number: int) -> str | None:
        return output_tool_of(self._runs[number - 1].result)

    def _tools_seen_to_run(self) -> int:
        """At most how many of the tool calls that the usages count are in the steps."""
        parts: dict[int, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        for number, step in self._steps.values():
            for part in step.parts:
                if getattr(part, "tool_name", None) not in (None, self._output_tool(number)):
                    parts[number][part.part_kind] += 1
        # A run that failed has calls with no result, and one that resumed has results with no call.
        return sum(
            max(kinds["tool-call"] - kinds["retry-prompt"], kinds["tool-return"])
            for kinds in parts.values()
        )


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
