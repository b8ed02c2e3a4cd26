"""One record for the spans of every tracing tool."""

from __future__ import annotations

import datetime
import enum
import re
from collections.abc import Sequence
from typing import Any

import attrs

from oloproof.messages import ToolResult, UnknownShape
from oloproof.messages.fields import embedded_json

_NO_FAILURE = re.compile(r"\b((GraphInterrupt|ApprovalRequired|ParentCommand)\b|Interrupt\(value=)")
"""The exceptions with which LangGraph and Pydantic AI pause for a person, or hand off."""


class Kind(enum.Enum):
    MODEL = "model"
    TOOL = "tool"
    RETRIEVER = "retriever"
    ASIDE = "aside"
    """An embedding, a guardrail or the like, whose input is not what the user said."""
    OTHER = "other"
    """An agent, a chain, or a function of the application's."""


class Unclear(UnknownShape):
    """A trace that is well formed, but does not show what was said."""


@attrs.define(kw_only=True)
class Span:
    """One step of a request: a model call, a tool's run, or a function of the application's."""

    where: str
    trace_id: str
    id: str
    parent: str | None = None
    children: Sequence[str] = ()
    """The ids of the spans that it says are inside it, by which a partial export is noticed."""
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
    finish_reason: str | None = None
    """Why a model stopped, in its vendor's word."""
    offered: Any = None
    """The definitions of the tools that a model was offered, where they are not in `inputs`."""
    is_paused: bool = False
    """Whether it stopped to wait for a person, which tracing tools record as an error."""
    held: Sequence[ToolResult] = ()
    """The calls that it left waiting for approval, by id or by name, where it shows which."""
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

    def __attrs_post_init__(self) -> None:
        if self.error is not None and (signal := _NO_FAILURE.search(self.error)):
            self.is_paused = signal[0] != "ParentCommand"
            self.error = None


def is_no_failure(error: str) -> bool:
    """Whether a recorded error is only a framework's way to pause or to hand off."""
    return _NO_FAILURE.search(error) is not None


def nanoseconds(time: Any) -> int:
    """A time written as nanoseconds since 1970, or in ISO 8601."""
    if isinstance(time, int | float) or str(time).isdecimal():
        if not 0 <= int(time) < 2**64:
            raise ValueError(f"{time!s:.40} is not a time in nanoseconds")
        return int(time)
    try:
        moment = datetime.datetime.fromisoformat(str(time))
    except ValueError:
        raise ValueError(f'the time "{time!s:.40}" must be in ISO 8601, as exported') from None
    moment = moment.replace(tzinfo=moment.tzinfo or datetime.UTC)
    return round(moment.timestamp() * 1e6) * 1000


def parsed_if_json(value: Any) -> Any:
    """The data in a recorded input or output that is JSON. Other text stays as it is."""
    data = embedded_json(value)
    return data if isinstance(data, dict | list | str) else value  # "42" is what someone typed.


def handoff_tool(agent: str) -> str:
    """The name that the Agents SDK gives the tool for a handoff to this agent."""
    return "transfer_to_" + re.sub(r"\W", "_", agent, flags=re.ASCII).lower()
