"""A message, as every vendor's shape comes out of the readers."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import attrs

from oloproof.model.codec import digest
from oloproof.model.conversation import NO_RESULT, CallStatus, ToolCall, text_of

NOT_RECORDED = "(not recorded)"
"""The arguments of a call that is known only to have run. `{}` would say that it had none."""


class UnknownShape(ValueError):
    """A role, part or key that is in no table, and that could hold text or a tool call."""


def placed(place: str, error: ValueError) -> ValueError:
    """The error with its place before it. An UnknownShape stays one, since it may be skipped."""
    kind = UnknownShape if isinstance(error, UnknownShape) else ValueError
    return kind(f"{place}: {error}")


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
        return text_of(self.parts)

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


def content_of(call: ToolCall) -> str:
    """What two mentions of one call share, whatever ids they give it."""
    return digest([call.name, call.arguments])


def merge_calls(known: Sequence[list[Part]], listed: Sequence[Part]) -> list[Part]:
    """Merge the calls that are listed a second time into the `known` parts. Returns the new parts.

    Each known call matches once: by its id and name, or else by its name and arguments.
    """
    places = collections.defaultdict(list)
    unmatched = {}
    for outer, parts in enumerate(known if listed else ()):
        for inner, part in enumerate(parts):
            if isinstance(part, ToolCall):
                unmatched[outer, inner] = part
                for key in _keys_of(part):
                    places[key].append((outer, inner))
    # Each place is then looked at once, however many calls are alike.
    untried = {key: iter(found) for key, found in places.items()}
    new: list[Part] = []
    for part in listed:
        keys = _keys_of(part) if unmatched and isinstance(part, ToolCall) else ()
        place = next((p for key in keys for p in untried.get(key, ()) if p in unmatched), None)
        if place is None or not isinstance(part, ToolCall):
            new.append(part)
            continue
        earlier = unmatched.pop(place)
        # A block that was streamed has no arguments, and a call that was only asked for no outcome.
        has_outcome = part.has_result or part.status != "ok" or part.extra
        merged = part if has_outcome or earlier.arguments == {} else earlier
        known[place[0]][place[1]] = attrs.evolve(merged, id=earlier.id or part.id)
    return new


def _keys_of(call: ToolCall) -> list[Any]:
    return [(call.id, call.name), content_of(call)] if call.id else [content_of(call)]
