"""A span as every exporter's comes out."""

from __future__ import annotations

import datetime
import enum
from typing import Any

import attrs


class Kind(enum.Enum):
    MODEL = "model"
    TOOL = "tool"
    RETRIEVER = "retriever"
    ASIDE = "aside"
    """An embedding, a guardrail or the like, whose input is not what the user said."""
    OTHER = "other"
    """An agent, a chain, or a function of the application's."""


class Unclear(ValueError):
    """A trace that is well formed, but does not show what was said. Its session is left out."""


@attrs.define(kw_only=True)
class Span:
    where: str
    trace_id: str
    id: str
    parent: str | None = None
    session: str | None = None
    start: int
    """Nanoseconds since 1970, like `end`."""
    end: int | None = None
    kind: Kind = Kind.OTHER
    inputs: Any = None
    outputs: Any = None
    has_outputs: bool = True
    """False where none were recorded, which is not the same as a recorded None."""
    error: str | None = None
    tool: str | None = None
    """The tool's name, in a tool's span."""
    call_id: str | None = None
    usage: dict[str, Any] | None = None
    response_id: str | None = None
    called_tools: bool = False
    """Whether a model's finish reason says that it did."""
    is_secondary: bool = False
    """Whether the messages of model calls are the better source, where they hold the same."""
    gap: str | None = None
    """What could explain that the span has no messages, and what to do about it."""
    problem: str | None = None
    """Why the trace cannot be read at all."""
    unseen: str | None = None
    """Why the trace may have tool calls that are not in the export."""
    metadata: dict[str, Any] | None = None
    id_key: str = "otel_trace_id"
    """The key of `Turn.extra` for the trace's id. Verdicts go back to MLflow by `trace_id`."""


def nanoseconds(time: Any) -> int:
    """A time written as nanoseconds since 1970, or in ISO 8601."""
    if isinstance(time, int | float) or str(time).isdecimal():
        if not 0 <= int(time) < 2**64:
            raise ValueError(f"{time!s:.40} is not a time in nanoseconds")
        return int(time)
    moment = datetime.datetime.fromisoformat(str(time))
    moment = moment.replace(tzinfo=moment.tzinfo or datetime.UTC)
    return round(moment.timestamp() * 1e6) * 1000


def first(data: dict[str, Any], *keys: str) -> Any:
    """The value of the first of these keys that has one."""
    for key in keys:
        if (value := data.get(key)) is not None and value != "":
            return value
    return None
