"""A log's messages to a native row: a script to replay, and the recording of the answers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from oloproof.datasets.native import RECORDING_KEYS, keep_as_metadata
from oloproof.messages import Dialogue, Message, UnknownShape, read_dialogue, read_tools
from oloproof.messages.fields import embedded_json
from oloproof.model.conversation import Conversation, Turn


def log_row(
    fields: dict[str, Any], messages: Sequence[Message], *, calls_reported: bool = True
) -> dict[str, Any] | None:
    """The native row for some messages and the other keys of their row, which this takes over.

    `calls_reported` says whether the log's format would show a call if one had been made. Returns
    None if the user never spoke.
    """
    dialogue = read_dialogue(messages, calls_reported=calls_reported)
    if not dialogue.turns:
        if any(message.calls for message in messages):
            raise UnknownShape("the assistant calls tools, but the log has no user message")
        return None
    system = fields.get("system")
    row = recorded_row(
        dialogue.turns,
        dialogue.errors,
        history=dialogue.opening,
        instructions=dialogue.instructions or (system if isinstance(system, str) else None),
        tools=read_tools(embedded_json(fields.get("tools") or fields.get("functions"))),
    )
    keep_as_metadata(fields, [key for key in ("turns", *RECORDING_KEYS) if key in fields])
    if labels := [{"message": n, **m.labels} for n, m in enumerate(messages, 1) if m.labels]:
        row["recording"] = {"artifacts": {"message_labels": labels}}
    row = fields | row
    # The text that is in no turn becomes metadata, unless the row has its own under that name.
    context = {name: text for name, text in context_of(dialogue).items() if name not in row}
    return row | {"metadata": context | row["metadata"]}


def recorded_row(
    turns: Sequence[Turn],
    errors: Mapping[int, str],
    *,
    history: Sequence[dict[str, Any]] = (),
    instructions: str | None = None,
    tools: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """The `input` that replays the whole log, and the `conversation` up to its first failed turn.

    `errors` says why the turns with these indexes failed. A request that failed before the user's
    message was logged is a turn whose `asked` is None.
    """
    script = [turn.script_entry for turn in turns if turn.asked is not None]
    if tools is not None and not _is_whole(tools, turns):
        tools = None
    ended = None
    for turn in turns:
        error = errors.get(turn.index)
        if error is not None or not turn.answered:
            why = "was not answered" if error is None else f"failed: {error}"
            ended = f"turn {turn.index} {why}"
            turns = turns[: turn.index - 1]
            break
    conversation = Conversation(
        turns=tuple(turns),
        declared_turns=len(script),
        truncated=ended is not None,
        ended=ended,
        history=tuple(history),
        instructions=instructions,
        tools=tools,
    )
    return {"input": {"turns": script}, "conversation": conversation}


def _is_whole(tools: dict[str, Any], turns: Sequence[Turn]) -> bool:
    """Whether these can be all the tools. An agent that can hand off has colleagues with more."""
    if any(name.startswith("transfer_to_") and "human" not in name for name in tools):
        return False
    return all(call.name in tools for turn in turns for call in turn.calls)


def cut_short(row: dict[str, Any], why: str) -> None:
    """Mark a recording as incomplete for a reason that its messages do not show."""
    if not row["conversation"].truncated:
        row["conversation"] = attrs.evolve(row["conversation"], truncated=True, ended=why)


def context_of(dialogue: Dialogue) -> dict[str, Any]:
    """The instructions as `system`, and what the assistant said before the user as `greeting`."""
    found = {}
    if dialogue.instructions:
        found["system"] = dialogue.instructions
    if greetings := [message["content"] for message in dialogue.opening if message["content"]]:
        found["greeting"] = "\n\n".join(greetings)
    return found
