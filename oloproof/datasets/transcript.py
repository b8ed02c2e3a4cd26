"""What every log comes down to: the user's messages, and what came back for each."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from oloproof.messages import Dialogue
from oloproof.messages.unread_calls import has_unread_calls, is_call_as_text
from oloproof.model.conversation import UNSEEN_CALLS, Conversation, Turn


def transcribe(
    turns: Sequence[Turn],
    errors: Mapping[int, str] | None = None,
    history: Sequence[dict[str, Any]] = (),
) -> tuple[dict[str, list[str]], Conversation]:
    """The input that replays the whole log, and the conversation up to its first failed turn.

    `errors` says why the turns with these indexes failed. A request that failed before the user's
    message was logged is a turn whose `asked` is None.
    """
    script = [turn.asked for turn in turns if turn.asked is not None]
    mark_calls_in_answers(turns)
    ended = None
    for turn in turns:
        error = errors.get(turn.index) if errors else None
        if error is not None or not turn.answered:
            why = "was not answered" if error is None else f"failed: {error}"
            ended = f"turn {turn.index} {why}"
            turns = turns[: turn.index - 1]
            break
    return {"turns": script}, Conversation(
        turns=tuple(turns),
        declared_turns=len(script),
        truncated=ended is not None,
        ended=ended,
        history=tuple(history),
    )


def mark_unseen_calls(turns: Sequence[Turn], why: str) -> None:
    """Keep checks on tools from passing on turns whose calls the log has somewhere else."""
    for turn in turns:
        turn.extra[UNSEEN_CALLS] = why


def mark_calls_in_answers(turns: Sequence[Turn]) -> None:
    for turn in turns:
        if isinstance(turn.answer, str) and not turn.tool_calls and is_call_as_text(turn.answer):
            why = 'an answer holds a call written as text; list it under "tool_calls"'
            turn.extra.setdefault(UNSEEN_CALLS, why)


def key_with_unread_calls(turns: Sequence[Turn], rest: Iterable[tuple[str, Any]]) -> str | None:
    """The first of the keys that were not read to tell of a tool that no turn has a call of."""
    read = {call["name"] for turn in turns for call in turn.tool_calls}
    return next((key for key, value in rest if has_unread_calls(key, value, read)), None)


def context(dialogue: Dialogue) -> dict[str, Any]:
    """The metadata for the text that is in no turn: instructions, and a greeting."""
    found = {}
    if dialogue.instructions:
        found["system"] = dialogue.instructions
    if greetings := [message["content"] for message in dialogue.opening if message["content"]]:
        found["greeting"] = "\n\n".join(greetings)
    return found
