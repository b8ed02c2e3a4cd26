"""The digest by which a label finds its transcript again, in any run."""

from __future__ import annotations

from typing import Any

from oloproof.model.case import Case, Recording, Subject
from oloproof.model.codec import digest
from oloproof.model.conversation import Turn


def identity(case: Case, recording: Recording, index: int | None) -> str:
    """What was said and expected, up to a turn, without ids, timings or token counts.

    Stored labels are matched by this, so it cannot change between releases. What earlier releases
    did not record enters only where it is present.
    """

    def said(turn: Turn) -> list[Any]:
        calls = [[call["name"], call["arguments"], call.get("result")] for call in turn.tool_calls]
        found = turn.retrieval["candidates"] if turn.retrieval else ()
        return [turn.asked, turn.answer, calls, [entry.get("text") for entry in found]]

    conversation = recording.conversation
    later: dict[str, Any] = {}
    if conversation is not None and conversation.history:
        later["history"] = [[entry["role"], entry.get("content")] for entry in conversation.history]
    state = recording.state if conversation is None else conversation.end_state
    if state is not None and index is None:
        later["state"] = state
    extra = [later] if later else []
    if conversation is None or not conversation.turns:
        output = recording.output
        if isinstance(output, dict):
            output = {key: value for key, value in output.items() if key != "usage"}
        return digest([case.input, case.expected, output, *extra])[:16]
    last = None if index is None else conversation.turns[index - 1]
    reference = Subject(input=case.input, expected=case.expected, turn=last).reference
    return digest([[said(turn) for turn in conversation.turns[:index]], reference, *extra])[:16]
