"""The agents that ran inside another agent's turn, as one of its tools for example."""

from __future__ import annotations

import collections
from typing import Any

import attrs

from oloproof.messages.records import Message, Part


class InnerRuns:
    """Their tool calls and tokens. What they said went to the outer agent, not to the user."""

    def __init__(self) -> None:
        self.usages: list[dict[str, Any] | None] = []
        self._outer_calls = 0
        self._messages: dict[int, list[Message]] = collections.defaultdict(list)
        """By how many calls the outer agent had asked for by then."""

    def add(self, run: int, message: Message) -> None:
        """Take the messages of all the runs in the order of time. The outer run is number 0."""
        if run == 0:
            self._outer_calls += len(message.calls)
            return
        # Some models number their calls, so two runs may use one id.
        parts: list[Part] = [
            attrs.evolve(part, id=part.id and f"{run}/{part.id}")
            for part in message.parts
            if not isinstance(part, str)
        ]
        self._messages[self._outer_calls].append(Message(message.role, parts))

    def merged_into(self, outer: list[Message]) -> list[Message]:
        """The outer run's messages, with each inner call after the calls that led to it."""
        waiting = dict(self._messages)
        merged = list(waiting.pop(0, ()))
        calls = 0
        for message in outer:
            merged.append(message)
            calls += len(message.calls)
            for place in [place for place in waiting if place <= calls]:
                merged += waiting.pop(place)
        return merged + [message for messages in waiting.values() for message in messages]
