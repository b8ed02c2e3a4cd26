"""What an application gives back, as a turn, an output or an opening message."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from oloproof.model.codec import as_data
from oloproof.model.conversation import Turn, read_reply
from oloproof.model.errors import SystemContractError

Wait = Callable[[Any], Any]
"""Gives a value, or what it gives when awaited."""


def receive_turn(
    reply: Any, wait: Wait, *, index: int, asked: str, asked_by: str, started: float
) -> Turn:
    """The turn for what `ask` gave. A stream is read here, so the application's errors pass."""
    latency = round(time.perf_counter() - started, 6)
    return read_reply(reply, index=index, asked=asked, asked_by=asked_by, latency=latency)


def receive_output(output: Any, wait: Wait) -> Any:
    """What an `@system` returned, as JSON data."""
    try:
        return as_data(output)
    except (TypeError, ValueError, RecursionError) as error:
        raise SystemContractError(f"the output cannot be kept as JSON: {error}") from None


def receive_opening(reply: Any, wait: Wait) -> dict[str, Any] | None:
    """What `start_conversation` gave, as a message of the history."""
    turn = read_reply(reply, index=0)
    if not turn.answered:
        return None
    calls = {"tool_calls": turn.tool_calls} if turn.tool_calls else {}
    return {"role": "assistant", "content": turn.answer, **calls}
