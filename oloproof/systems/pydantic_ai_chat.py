"""A ready session for Pydantic AI, which is imported only once there is an agent."""

from __future__ import annotations

import importlib
from typing import Any

from oloproof.messages.live import read_live_reply
from oloproof.messages.live_runs import read_pydantic_run
from oloproof.model.conversation import UNSEEN_CALLS
from oloproof.model.errors import SetupError
from oloproof.systems.chat import Chat
from oloproof.systems.replies import understanding
from oloproof.systems.watch_pydantic_ai import PydanticWatcher


class PydanticAIChat(Chat):
    """One conversation with an agent. `options`, such as `deps`, go to `run` with each turn."""

    def __init__(self, agent: Any, *, greeting: str | None = None, **options: Any) -> None:
        super().__init__(greeting)
        if not hasattr(agent, "run_sync"):
            raise SetupError(
                f"PydanticAIChat takes a pydantic_ai.Agent; found {type(agent).__name__}"
            )
        for name in ("message_history", "conversation"):
            if name in options:
                raise SetupError(f"PydanticAIChat keeps the history itself; remove {name}=")
        self._agent = agent
        self._options = options
        self._messages: list[Any] = []
        self._lacks_system_prompt = False

    def _remember(self, messages: list[dict[str, Any]]) -> None:
        kinds = importlib.import_module("pydantic_ai.messages")
        tools = {}
        for message in messages:
            content = message["content"]
            if message["role"] == "assistant":
                parts = [] if content is None else [kinds.TextPart(content)]
                for call in message.get("tool_calls", ()):
                    name = call["function"]["name"]
                    tools[call["id"]] = name
                    parts.append(
                        kinds.ToolCallPart(name, call["function"]["arguments"], call["id"])
                    )
                self._messages.append(kinds.ModelResponse(parts))
                continue
            if message["role"] == "tool":
                call_id = message["tool_call_id"]
                part = kinds.ToolReturnPart(tools[call_id], content, call_id)
            elif message["role"] == "system":
                part = kinds.SystemPromptPart(content)
            else:
                part = kinds.UserPromptPart(content)
            self._messages.append(kinds.ModelRequest([part]))
        self._lacks_system_prompt = True

    async def ask(self, text: str) -> dict[str, Any]:
        watcher = PydanticWatcher()
        with watcher.watching():
            history = [*await self._system_prompt(text), *self._messages]
            result = await self._agent.run(text, message_history=history, **self._options)
        with understanding("PydanticAIChat"):
            turn = read_pydantic_run(result, watcher.inner_runs(result))
            if reason := watcher.why_unseen(result):
                turn.extra[UNSEEN_CALLS] = reason
            reply: dict[str, Any] = read_live_reply(turn.mapping(), text)
        self._messages = result.all_messages()
        self._lacks_system_prompt = False
        return reply

    async def _system_prompt(self, text: str) -> list[Any]:
        """Given any history, an agent assumes that its system prompt is in there already."""
        if not self._lacks_system_prompt:
            return []
        given = {name: self._options[name] for name in ("deps", "model") if name in self._options}
        parts = await self._agent.system_prompt_parts(prompt=text, **given)
        request = importlib.import_module("pydantic_ai.messages").ModelRequest
        return [request(parts)] if parts else []
