"""The user's side of a conversation that is not scripted."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

import attrs

DEFAULT_MAX_TURNS = 10


@attrs.frozen(kw_only=True)
class Exchange:
    asked: str
    answer: Any


@attrs.frozen(kw_only=True)
class UserView:
    """All that a user may know: never the reference, the retrieval or the tool calls."""

    goal: Any = None
    persona: Any = None
    turns: tuple[Exchange, ...] = ()
    case_id: str = ""
    repeat: int = 0
    history: tuple[dict[str, Any], ...] = ()
    """What was said before the first turn, such as a greeting. Each has `role` and `content`."""
    recorded: tuple[Exchange, ...] = ()
    """The turns of the log that the case came from, for a user who re-enacts it."""


User = Callable[[UserView], str | Awaitable[str | None] | None]
"""Returns the next message, or None to end the conversation. May have `max_turns`."""


def max_turns(user: User) -> int:
    return int(getattr(user, "max_turns", DEFAULT_MAX_TURNS))
