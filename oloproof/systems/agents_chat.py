"""A ready session for the OpenAI Agents SDK, which is imported only once there is an agent."""

from __future__ import annotations

import importlib
from typing import Any

from oloproof.messages.live import read_live_reply
from oloproof.messages.live_runs import read_agents_run
from oloproof.model.conversation import UNSEEN_CALLS
from oloproof.model.errors import SetupError, Unavailable
from oloproof.systems.chat import Chat
from oloproof.systems.replies import understanding
from oloproof.systems.watch_agents import AgentsWatcher

_OWN_MEMORY = ("session", "conversation_id", "previous_response_id", "auto_previous_response_id")


class OpenAIAgentsChat(Chat):
    """One conversation with an agent. After a handoff, the next turn goes to the new agent.

    `options`, such as `context` and `max_turns`, go to `Runner.run` with each turn.
    """

    def __init__(self, agent: Any, *, greeting: str | None = None, **options: Any) -> None:
        super().__init__(greeting)
        if not hasattr(agent, "handoffs"):
            raise SetupError(
                f"OpenAIAgentsChat takes an agents.Agent; found {type(agent).__name__}"
            )
        for name in _OWN_MEMORY:
            if name in options:
                raise SetupError(f"OpenAIAgentsChat keeps the history itself; remove {name}=")
        self._agent = agent
        self._options = options
        self._items: list[Any] = []
        self._waits = False

    def _remember(self, messages: list[dict[str, Any]]) -> None:
        for message in messages:
            if message["role"] == "tool":
                output = {"call_id": message["tool_call_id"], "output": message["content"]}
                self._items.append({"type": "function_call_output", **output})
            elif message["content"] is not None:
                self._items.append({"role": message["role"], "content": message["content"]})
            for call in message.get("tool_calls", ()):
                made = {"call_id": call["id"], **call["function"]}
                self._items.append({"type": "function_call", **made})

    async def ask(self, text: str) -> dict[str, Any]:
        if self._waits:
            raise Unavailable(
                "the agent is waiting for a tool call to be approved, which a message cannot do; "
                "write a session that approves or rejects it"
            )
        runner = importlib.import_module("agents").Runner
        items = [*self._items, {"role": "user", "content": text}]
        watcher = AgentsWatcher()
        with watcher.watching():
            result = await runner.run(self._agent, items, **self._options)
        with understanding("OpenAIAgentsChat"):
            turn = read_agents_run(result, watcher.inner_runs())
            if reason := watcher.why_unseen():
                turn.extra[UNSEEN_CALLS] = reason
            reply: dict[str, Any] = read_live_reply(turn.mapping(), text)
        self._items = result.to_input_list()
        self._agent = result.last_agent
        self._waits = bool(getattr(result, "interruptions", None))
        return reply
