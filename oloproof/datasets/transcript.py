"""What every log comes down to: the user's messages, and what came back for each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from oloproof.messages import Dialogue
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


def context(dialogue: Dialogue) -> dict[str, Any]:
    """The metadata for the text that is in no turn: instructions, and a greeting."""
    found = {}
    if dialogue.instructions:
        found["system"] = dialogue.instructions
    if greetings := [message["content"] for message in dialogue.opening if message["content"]]:
        found["greeting"] = "\n\n".join(greetings)
    return found
