"""A ready session for a LangGraph graph. LangGraph is imported only once there is one."""

from __future__ import annotations

import functools
import importlib
import uuid
from collections.abc import Mapping
from typing import Any

from oloproof.messages import ToolCall
from oloproof.messages.live_langchain import langchain_usage
from oloproof.messages.live_langgraph import GraphSteps
from oloproof.messages.live_reply import tool_result
from oloproof.model.codec import snapshot
from oloproof.model.errors import SetupError
from oloproof.systems.chat import Chat
from oloproof.systems.replies import understanding


class LangGraphChat(Chat):
    """One conversation with a compiled graph that has `messages` in its state.

    `state` is further input for the first turn. `config` and `options`, such as `context`, go to
    the graph with each turn. The conversation has a `thread_id` of its own.
    """

    def __init__(
        self,
        graph: Any,
        *,
        state: Mapping[str, Any] | None = None,
        config: Mapping[str, Any] | None = None,
        greeting: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(greeting)
        if not hasattr(graph, "astream"):
            fix = "call its compile() first" if hasattr(graph, "compile") else "give it one"
            raise SetupError(
                f"LangGraphChat takes a compiled graph; found {type(graph).__name__}, so {fix}"
            )
        if "messages" not in getattr(graph, "channels", ("messages",)):
            raise SetupError(
                'LangGraphChat needs "messages" in the graph\'s state; for another graph, write a '
                "session that calls it"
            )
        configurable = dict((config or {}).get("configurable", {}))
        if "thread_id" in configurable:
            raise SetupError(
                "LangGraphChat gives each conversation its own thread_id; remove it from config"
            )
        configurable["thread_id"] = str(uuid.uuid4())
        self.config = {**(config or {}), "configurable": configurable}
        """For the graph's own methods, such as `get_state`."""
        self.state: Mapping[str, Any] = {}
        """The graph's state after the last turn."""
        self._graph = graph
        self._options = options
        self._unsent = dict(state or {})
        self._paused = False

    def _remember(self, messages: list[dict[str, Any]]) -> None:
        converted = _langchain("messages").convert_to_messages(messages)
        self._unsent["messages"] = [*self._unsent.get("messages", ()), *converted]

    async def ask(self, text: str) -> dict[str, Any]:
        """Run the graph on a message. If it is paused at an `interrupt`, the message resumes it."""
        import asyncio

        given, before = self._input(text)
        steps = GraphSteps(text, before)
        watcher = _watcher_class()(steps)
        config = _langchain("runnables.config").merge_configs(self.config, {"callbacks": [watcher]})
        options = {**self._options, "stream_mode": ["updates", "values"], "subgraphs": True}
        if await self._saves_synchronously():
            chunks = self._graph.stream(given, config, **options)
            await asyncio.to_thread(lambda: [steps.add(chunk) for chunk in chunks])
        else:
            async for chunk in self._graph.astream(given, config, **options):
                steps.add(chunk)
        with understanding("LangGraphChat"):
            (reply,) = steps.finish()
            # The callbacks also see the models whose messages never reach the state.
            reply.usages = watcher.usages or reply.usages
            mapping = reply.mapping()
        self.state = {k: v for k, v in (steps.state or {}).items() if not k.startswith("__")}
        self._unsent = {}
        self._paused = bool(steps.interrupts)
        return mapping

    def _input(self, text: str) -> tuple[Any, list[Any]]:
        """What to run the graph on, and the messages that are no part of its reply."""
        earlier = list(self.state.get("messages", ()))
        has_memory = bool(getattr(self._graph, "checkpointer", None))
        if self._paused and not has_memory:
            raise SetupError(
                "the graph paused at an interrupt, and cannot resume without a checkpointer; "
                "compile it with checkpointer=InMemorySaver()"
            )
        if self._paused:
            return importlib.import_module("langgraph.types").Command(resume=text), earlier
        asked = _langchain("messages").HumanMessage(text, id=str(uuid.uuid4()))
        new = [*self._unsent.get("messages", ()), asked]
        if has_memory:
            return {**self._unsent, "messages": new}, earlier + new
        # The state is carried from turn to turn, as a checkpointer would carry it.
        return {**self.state, **self._unsent, "messages": earlier + new}, earlier + new

    async def _saves_synchronously(self) -> bool:
        """Whether the checkpointer, like `SqliteSaver`, has no async methods."""
        checkpointer: Any = getattr(self._graph, "checkpointer", None)
        if not hasattr(checkpointer, "aget_tuple"):
            return False
        try:
            await checkpointer.aget_tuple(self.config)
        except NotImplementedError:
            return True
        return False


def _langchain(module: str) -> Any:
    return importlib.import_module(f"langchain_core.{module}")


@functools.cache
def _watcher_class() -> Any:
    return type("Watcher", (_Watcher, _langchain("callbacks").BaseCallbackHandler), {})


class _Watcher:
    """LangChain's callbacks for one turn: every model's tokens, and every tool that ran."""

    run_inline = True

    def __init__(self, steps: GraphSteps) -> None:
        self.usages: list[dict[str, Any] | None] = []
        self._steps = steps
        self._outcomes: dict[Any, dict[str, Any]] = {}

    def on_llm_end(self, response: Any, **_: Any) -> None:
        for choices in response.generations:
            self.usages.append(langchain_usage(getattr(choices[0], "message", None)))

    def on_tool_start(self, serialized: Any, input_str: str, *, run_id: Any, **more: Any) -> None:
        inputs = more.get("inputs")
        arguments = {"input": input_str} if inputs is None else snapshot(inputs)
        call = ToolCall((serialized or more)["name"], arguments)
        self._outcomes[run_id] = call.outcome
        self._steps.add_run(call)

    def on_tool_end(self, output: Any, *, run_id: Any, **_: Any) -> None:
        self._outcomes[run_id]["result"] = tool_result(getattr(output, "content", output))

    def on_tool_error(self, error: BaseException, *, run_id: Any, **_: Any) -> None:
        self._outcomes[run_id] |= {"result": str(error), "error": True}
