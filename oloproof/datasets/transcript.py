"""What every log comes down to: the user's messages, and what came back for each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs

from oloproof.model.conversation import Conversation, Turn


@attrs.define(kw_only=True)
class Exchange:
    """A turn as logged, which may have failed."""

    asked: str | None
    """None for a request that failed before the user's message was logged."""
    answer: Any = None
    tool_calls: list[dict[str, Any]] = attrs.Factory(list)
    error: str | None = None
    extra: dict[str, Any] = attrs.Factory(dict)
    latency: float | None = None


def transcribe(exchanges: Sequence[Exchange]) -> tuple[dict[str, list[str]], Conversation]:
    """The input that replays the whole log, and the conversation up to its first failed turn."""
    script = [exchange.asked for exchange in exchanges if exchange.asked is not None]
    turns, ended = [], None
    for index, exchange in enumerate(exchanges, 1):
        turn = Turn(
            index=index,
            asked=exchange.asked,
            answer=exchange.answer,
            tool_calls=exchange.tool_calls,
            extra=exchange.extra,
            latency=exchange.latency,
        )
        if exchange.error is not None or not turn.answered:
            why = "was not answered" if exchange.error is None else f"failed: {exchange.error}"
            ended = f"turn {index} {why}"
            break
        turns.append(turn)
    return {"turns": script}, Conversation(
        turns=tuple(turns), declared_turns=len(script), truncated=ended is not None, ended=ended
    )
