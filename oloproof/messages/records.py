"""A message as every vendor's shape comes out of the tables."""

from __future__ import annotations

from typing import Any

import attrs


class UnknownShape(ValueError):
    """A role, part or key that is in no table, and that could hold text or a tool call."""


@attrs.frozen
class ToolCall:
    name: str
    arguments: Any
    id: str | None = None
    outcome: dict[str, Any] = attrs.Factory(dict)
    """`result` and `error`, where the call itself carries them."""


@attrs.frozen
class ToolResult:
    outcome: dict[str, Any]
    """`result` and, where the tool failed, `error`."""
    id: str | None = None
    """The id of the call that this answers."""
    name: str | None = None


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

    @property
    def text(self) -> str | None:
        texts = [part for part in self.parts if isinstance(part, str)]
        return "\n\n".join(filter(None, texts)) if texts else None

    @property
    def calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]
