"""What the ready sessions have in common, and those for agents' frameworks in particular."""

from __future__ import annotations

import abc
import contextlib
import contextvars
from collections.abc import Awaitable, Iterable, Iterator
from typing import Any, Self

import attrs

from oloproof.messages.fold import Reply, as_history
from oloproof.messages.own import understanding
from oloproof.messages.read import read_messages
from oloproof.messages.records import Message
from oloproof.messages.usage import usage_of
from oloproof.model.codec import as_data
from oloproof.model.conversation import as_text
from oloproof.model.errors import DatasetError, OloproofError, SetupError, Unavailable

STEPS_BEFORE = "_oloproof_steps"
"""The attribute of an agent's exception that has the turn so far, for a run that `stops_on` it."""
UNWATCHED_AGENT = "another agent ran inside this one, and a run's result does not list its calls"
_WATCHERS: contextvars.ContextVar[tuple[Watcher, ...]] = contextvars.ContextVar("oloproof_watchers")


class Chat(abc.ABC):
    """One conversation, with a history of its own."""

    runs_tools = False
    """Whether the assistant's tools run in this process, where a mock can stand in for them."""

    def __init__(self, greeting: str | None) -> None:
        if not isinstance(greeting, str | None):
            raise SetupError(f"{type(self).__name__}: greeting must be a string")
        self._greeting = greeting
        self._started = False

    def start_conversation(self, history: Iterable[Any] | None = None) -> str | None:
        """Take what was said before the first turn. Returns the greeting, if that is to be said.

        A conversation with a history is under way already, and gets no greeting.
        """
        # Two conversations in one history would help each other to pass.
        if self._started:
            raise SetupError(
                f"one {type(self).__name__} was given a second conversation; make a new one for "
                "each, in a function-scoped adapter fixture or in the function given as system="
            )
        self._started = True
        messages = chat_messages(history)
        greets = self._greeting and all(message["role"] == "system" for message in messages)
        if greets:
            messages.append({"role": "assistant", "content": self._greeting})
        if messages:
            self._remember(messages)
        return self._greeting if greets else None

    @abc.abstractmethod
    def _remember(self, messages: list[dict[str, Any]]) -> None:
        """Put messages, in the form of OpenAI's Chat Completions, before the first turn."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:  # noqa: B027
        """There is nothing to release."""


class AgentChat(Chat):
    """A conversation with a framework's agent, which runs in this process and may pause."""

    runs_tools = True
    _own_memory: tuple[str, ...] = ()
    """The options with which the framework would keep a history of its own."""

    def __init__(self, greeting: str | None, options: dict[str, Any]) -> None:
        super().__init__(greeting)
        for name in options.keys() & self._own_memory:
            raise SetupError(f"{type(self).__name__} keeps the history itself; remove {name}=")
        self._options = options
        self._paused: Any = None
        """What the last run stopped at, if it waits for the user."""

    async def ask(self, text: str) -> dict[str, Any]:
        """Run the agent on a message. If calls wait for approval, the message denies them."""
        if self._paused is None:
            return await self._turn(self._say(text))
        return await self._turn(self._resume(self._paused, False, text))

    async def answer_approval(self, approved: bool) -> dict[str, Any]:
        """Approve or deny every call that waits."""
        return await self._turn(self._resume(self._paused, approved, None))

    async def _turn(self, run: Awaitable[Any]) -> dict[str, Any]:
        self._paused = None
        try:
            result = await run
        except (OloproofError, Unavailable):
            raise
        except Exception as error:
            # The agent's own exception says more than any that comes of reading an unfinished run.
            with contextlib.suppress(Exception):
                reply = self._reply_before(error)
                if reply.refusal:
                    return reply.mapping()
                vars(error)[STEPS_BEFORE] = attrs.evolve(reply, cut_short=True)
            raise
        with understanding(type(self).__name__):
            return self._reply(result).mapping()

    @abc.abstractmethod
    async def _say(self, text: str) -> Any: ...

    @abc.abstractmethod
    async def _resume(self, paused: Any, approved: bool, text: str | None) -> Any: ...

    @abc.abstractmethod
    def _reply(self, result: Any) -> Reply:
        """Take what `_say` or `_resume` gave as the conversation's state, and read its turn."""

    @abc.abstractmethod
    def _reply_before(self, error: Any) -> Reply:
        """What the agent did before an exception. One that means a refusal sets `refusal`."""


class Watcher:
    """Follows the runs within a turn, since a framework's result has only the outer one."""

    def __init__(self) -> None:
        self.is_watched = False
        self._running: list[bool] = []

    @classmethod
    def current(cls) -> Self | None:
        """The watcher of this framework whose turn the calling code is part of."""
        return next((one for one in _WATCHERS.get(()) if isinstance(one, cls)), None)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Goes around a turn."""
        self.is_watched = False
        token = _WATCHERS.set((self, *_WATCHERS.get(())))
        try:
            yield
        finally:
            _WATCHERS.reset(token)

    @contextlib.contextmanager
    def following(self, is_outer: bool) -> Iterator[None]:
        """Goes around each run, which may be on any thread."""
        self.is_watched = self.is_watched or is_outer
        self._running.append(is_outer)
        try:
            yield
        finally:
            self._running.pop()

    def why_unseen(self, is_streaming: bool = False) -> str | None:
        """Why the turn may have made tool calls that were not seen."""
        if not self.is_watched:
            return "the agent did not run through its framework's own runner, where it is watched"
        if self._running or is_streaming:
            return "another agent that was started in the turn was still running when it ended"
        return None


def final_answer(output: Any, messages: list[Message]) -> Any:
    """A run's output as data, unless it is simply the last thing said.

    It differs where it is structured, is a tool's result, or was rewritten by a validator.
    """
    last = next((message.text for message in reversed(messages) if message.text), "")
    if isinstance(output, str) and "".join(output.split()) == "".join(last.split()):
        return None
    return as_data(output)


def unaccounted_usage(
    whole: Any, usages: list[dict[str, Any] | None]
) -> list[dict[str, Any] | None]:
    """The usage of inner agents that nobody watched. Only the run's total has it, with no model."""
    rest = {
        name: getattr(whole, name) - sum(usage.get(name, 0) for usage in usages if usage)
        for name in ("input_tokens", "output_tokens")
    }
    return [usage_of(rest)] if min(rest.values()) >= 0 and any(rest.values()) else []


def chat_messages(history: Iterable[Any] | None) -> list[dict[str, Any]]:
    """Any vendor's messages as those of OpenAI's Chat Completions.

    Servers refuse a tool call that has no id or no result, so each gets both. The ids are the
    same in every run, or no request with them could be given a baseline's reply.
    """
    try:
        ours = as_history(read_messages(list(history or ())))
    except ValueError as error:
        raise DatasetError(f'"history": {error}') from None
    messages = []
    for entry in ours:
        message = {"role": entry["role"], "content": entry["content"]}
        messages.append(message)
        for call in entry.get("tool_calls", ()):
            call_id = f"call_earlier_{len(messages)}"
            function = {"name": call["name"], "arguments": as_text(call["arguments"])}
            made = {"id": call_id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(made)
            result = as_text(call.get("result", "(the result was not recorded)"))
            messages.append({"role": "tool", "tool_call_id": call_id, "content": result})
    return messages
