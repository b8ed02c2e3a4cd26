"""What the ready sessions have in common."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import attrs

from oloproof.messages import Message, Reply, as_history, read_messages
from oloproof.messages.usage import usage_of
from oloproof.model.codec import as_data
from oloproof.model.conversation import as_text
from oloproof.model.errors import DatasetError, SetupError

STEPS_BEFORE = "_oloproof_steps"
"""The attribute under which `keep_steps` leaves a reply on an exception."""
_NO_RESULT = "(the result was not recorded)"
# These say why a session that watches its framework may still have missed tool calls.
NOT_WATCHED = "the agent did not run through its framework's own runner, where it can be watched"
STILL_RUNNING = "another agent that was started in the turn was still running when the turn ended"
UNWATCHED_AGENT = "another agent ran inside this one, and a run's result does not list its calls"


class Chat:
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

    def _remember(self, messages: list[dict[str, Any]]) -> None:
        """Put messages, in the form of OpenAI's Chat Completions, before the first turn."""
        raise NotImplementedError

    def tool_functions(self) -> Mapping[str, Any]:
        """The functions behind the assistant's tools, by name, as far as they can be found."""
        return {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """There is nothing to release."""


def keep_steps(error: Exception, read: Callable[[], Reply]) -> None:
    """Note on an agent's exception what the agent did before it, for a run that `stops_on` it."""
    # The agent's own exception says more than any that comes of reading an unfinished run.
    with contextlib.suppress(Exception):
        vars(error)[STEPS_BEFORE] = attrs.evolve(read(), cut_short=True)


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
            function = {"name": call["name"], "arguments": _arguments(call["arguments"])}
            made = {"id": call_id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(made)
            result = as_text(call.get("result", _NO_RESULT))
            messages.append({"role": "tool", "tool_call_id": call_id, "content": result})
    return messages


def _arguments(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
