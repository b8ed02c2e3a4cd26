"""Watch every run of the Agents SDK within one turn, since its result has only the outer one."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import importlib
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from oloproof.messages.live_inner import InnerRuns
from oloproof.messages.live_reply import dumped, tool_result, usage_of
from oloproof.messages.live_runs import model_of_agent
from oloproof.messages.read import read_message
from oloproof.messages.records import Message, ToolResult

_WATCHER: contextvars.ContextVar[AgentsWatcher] = contextvars.ContextVar("oloproof_agents")


@attrs.frozen
class _Response:
    run: int
    response: Any
    model: Any


@attrs.frozen
class _Returned:
    run: int
    result: ToolResult


class AgentsWatcher:
    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._events: list[_Response | _Returned] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """The first run to start in here is the outer one."""
        _wrap_runner()
        token = _WATCHER.set(self)
        try:
            yield
        finally:
            _WATCHER.reset(token)

    def hooks_around(self, given: Any) -> Any:
        """Hooks for a run that is about to start, which also call the application's own."""
        run = next(self._numbers)
        hooks = importlib.import_module("agents").RunHooks()
        own = type(hooks)() if given is None else given
        if not isinstance(own, type(hooks)):
            return given  # The SDK says what is wrong with them.

        async def on_llm_end(context: Any, agent: Any, response: Any) -> None:
            self._events.append(_Response(run, response, model_of_agent(agent)))
            await own.on_llm_end(context, agent, response)

        async def on_tool_end(context: Any, agent: Any, tool: Any, result: Any) -> None:
            if call_id := getattr(context, "tool_call_id", None):
                outcome = {"result": tool_result(result)}
                self._events.append(_Returned(run, ToolResult(outcome, call_id, tool.name)))
            await own.on_tool_end(context, agent, tool, result)

        for name in dir(hooks):
            if name.startswith("on_"):
                setattr(hooks, name, getattr(own, name))
        hooks.on_llm_end = on_llm_end
        hooks.on_tool_end = on_tool_end
        return hooks

    def inner_runs(self) -> InnerRuns:
        inner = InnerRuns()
        for event in self._events:
            if isinstance(event, _Returned):
                inner.add(event.run, Message("tool", [event.result]))
                continue
            for output in event.response.output:
                inner.add(event.run, read_message(dumped(output)))
            if event.run:
                inner.usages.append(usage_of(event.response.usage, event.model))
        return inner


@functools.cache
def _wrap_runner() -> None:
    """The SDK passes no hooks on to a run that a tool starts, so `Runner` itself has to.

    Outside a watched turn, the wrappers change nothing.
    """
    runner = importlib.import_module("agents").Runner
    for name in ("run", "run_sync", "run_streamed"):
        setattr(runner, name, staticmethod(_with_hooks(getattr(runner, name))))


def _with_hooks(start: Callable[..., Any]) -> Callable[..., Any]:
    def watched(options: dict[str, Any]) -> dict[str, Any]:
        if (watcher := _WATCHER.get(None)) is None:
            return options
        return options | {"hooks": watcher.hooks_around(options.get("hooks"))}

    @functools.wraps(start)
    async def start_async(*arguments: Any, **options: Any) -> Any:
        return await start(*arguments, **watched(options))

    @functools.wraps(start)
    def start_sync(*arguments: Any, **options: Any) -> Any:
        return start(*arguments, **watched(options))

    return start_async if inspect.iscoroutinefunction(start) else start_sync
