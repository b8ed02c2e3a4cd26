"""Watch every run of the Agents SDK within one turn, since its result has only the outer one."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import importlib
import itertools
from collections.abc import Iterator
from typing import Any

import attrs

from oloproof.messages.live_inner import InnerRuns
from oloproof.messages.live_reply import dumped, tool_result, usage_of
from oloproof.messages.live_runs import model_of_agent
from oloproof.messages.read import read_message
from oloproof.messages.records import Message, ToolResult
from oloproof.systems.chat import NOT_WATCHED, STILL_RUNNING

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
    """The runs of one turn, numbered as they start. The outer one is number 0."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._unfinished: set[int] = set()
        self._streams: list[Any] = []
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

    @contextlib.contextmanager
    def following(self, options: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Goes around the call that makes a run, and gives its options with our hooks in them."""
        run = next(self._numbers)
        self._unfinished.add(run)
        try:
            yield options | {"hooks": self._hooks_around(options.get("hooks"), run)}
        finally:
            self._unfinished.remove(run)

    def follow_stream(self, result: Any) -> None:
        """A streamed run goes on after the call that made it has returned."""
        self._streams.append(result)

    def _hooks_around(self, given: Any, run: int) -> Any:
        """Hooks that note what a run does, and also call the application's own."""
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

    def why_unseen(self) -> str | None:
        """Why the turn may have had more tool calls than were seen, if it may."""
        if not self._events:
            return NOT_WATCHED
        if self._unfinished or not all(stream.is_complete for stream in self._streams):
            return STILL_RUNNING
        return None


@functools.cache
def _wrap_runner() -> None:
    """The SDK passes no hooks on to a run that a tool starts, so its runner has to.

    This wraps the class behind `Runner`, since an application may have kept hold of `Runner.run`
    before now. Its `run_sync` calls its `run`. Outside a watched turn, nothing changes.
    """
    runner_class = importlib.import_module("agents.run").AgentRunner
    run = runner_class.run
    run_streamed = runner_class.run_streamed

    @functools.wraps(run)
    async def watched_run(*arguments: Any, **options: Any) -> Any:
        if (watcher := _WATCHER.get(None)) is None:
            return await run(*arguments, **options)
        with watcher.following(options) as hooked:
            return await run(*arguments, **hooked)

    @functools.wraps(run_streamed)
    def watched_run_streamed(*arguments: Any, **options: Any) -> Any:
        if (watcher := _WATCHER.get(None)) is None:
            return run_streamed(*arguments, **options)
        with watcher.following(options) as hooked:
            result = run_streamed(*arguments, **hooked)
            watcher.follow_stream(result)
        return result

    runner_class.run = watched_run
    runner_class.run_streamed = watched_run_streamed
