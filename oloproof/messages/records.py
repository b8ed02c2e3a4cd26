"""A message, as every vendor's shape comes out of the readers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import attrs

from oloproof.model.conversation import NO_RESULT, PARAGRAPH, CallStatus, ToolCall

NOT_RECORDED = "(not recorded)"
"""The arguments of a call that is known only to have run. `{}` would say that it had none."""


class UnknownShape(ValueError):
    """A role, part or key that is in no table, and that could hold text or a tool call."""


@attrs.frozen
class ToolResult:
    """What became of a call, which may be one of an earlier turn.

    Without a result it only sets the call's status, as when the call is held for approval.
    """

    result: Any = NO_RESULT
    id: str | None = None
    """The id of the call that this answers."""
    name: str | None = None
    status: CallStatus = "ok"
    error: Any = None


Part = str | ToolCall | ToolResult


@attrs.define
class Message:
    role: str
    """`user`, `assistant`, `system` or `tool`. Only what a person said has the role `user`."""
    parts: list[Part]
    """What was said, called and returned, in order. Each string is a paragraph or more."""
    usage: dict[str, Any] | None = None
    passages: list[Any] | None = None
    """What was retrieved for this message."""
    labels: dict[str, Any] | None = None
    """Keys that are in no table, but hold no more than a word or numbers."""
    finish_reason: str | None = None
    """Why the model stopped, in the vendor's word."""
    refusal: str | None = None
    approval: bool | None = None
    """Set where the user did not write, but answered the calls that waited for approval."""
    structured: Any = None
    """The assistant's answer, where the message gives it as data."""

    @property
    def text(self) -> str | None:
        if len(self.parts) == 1 and isinstance(self.parts[0], str):
            return self.parts[0]
        texts = [part for part in self.parts if isinstance(part, str)]
        return PARAGRAPH.join(filter(None, texts)) if texts else None

    @property
    def calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]

    def without_text(self) -> Message:
        """Only the calls and results, for a message whose words never reached the user."""
        return Message(self.role, [part for part in self.parts if not isinstance(part, str)])


def calls_in(messages: Iterable[Message]) -> list[ToolCall]:
    return [call for message in messages for call in message.calls]


def results_in(messages: Iterable[Message]) -> list[ToolResult]:
    parts = (part for message in messages for part in message.parts)
    return [part for part in parts if isinstance(part, ToolResult)]
