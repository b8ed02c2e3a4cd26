"""What the ready sessions have in common."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Self

from oloproof.model.errors import SetupError
from oloproof.systems.history import chat_messages

# These say why a session that watches its framework may still have missed tool calls.
NOT_WATCHED = "the agent did not run through its framework's own runner, where it can be watched"
STILL_RUNNING = "another agent that was started in the turn was still running when the turn ended"


class Chat:
    """One conversation, with a history of its own."""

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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """There is nothing to release."""
