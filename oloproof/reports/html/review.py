"""The data that scripts/review.js draws on the page where people label conversations."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs

from oloproof.model.case import Case, Recording, Subject
from oloproof.model.conversation import as_text
from oloproof.model.spec import PAIR, EvaluatorSpec
from oloproof.reports.html.conversation import Data, conversation_data, filled

_MOST_STEPS = 10
"""Of a scale on which each whole number gets a key."""


def task_data(judge: EvaluatorSpec, *, rubric: str, context: str) -> Data:
    """What the person is asked of every conversation. Mask the rubric and the context first."""
    return filled(
        criterion=judge.criterion,
        scope=judge.scope,
        rubric=rubric,
        context=context,
        choices=list(_choices(judge)),
        range=None if judge.scope == PAIR else judge.score_range,
    )


def _choices(judge: EvaluatorSpec) -> Iterator[Data]:
    """Each answer, with its text, its colour and the key that gives it."""
    if judge.scope == PAIR:
        for label, text in ("A", "A is better"), ("tie", "Tie"), ("B", "B is better"):
            yield {"label": label, "text": text, "tone": "plain", "key": label[0].lower()}
    elif judge.score_range:
        low, high = judge.score_range
        is_whole = low % 1 == high % 1 == 0 and 1 < high - low <= _MOST_STEPS
        steps = int(high - low) if is_whole else 4
        for step in range(steps + 1):
            score = f"{low + (high - low) * step / steps:.12g}"
            key = score if is_whole and 0 <= low < high <= 10 else str(step + 1)
            if key == "10" and low > 0:
                key = "0"
            yield {"label": score, "text": score, "tone": "plain", "key": key * (len(key) == 1)}
    else:
        labels = judge.labels or ("pass", "fail")
        passing = judge.passing if judge.labels else ("pass",)
        by_letter = {*labels} in ({"pass", "fail"}, {"good", "bad"})
        for number, label in enumerate(labels, 1):
            tone = "pass" if label in passing else "fail"
            yield {
                "label": label,
                "text": label.replace("_", " "),
                "tone": tone if passing else "plain",
                "key": label[0] if by_letter else str(number) * (number < 10),
            }


def question_data(case: Case, recordings: Sequence[Recording], turn: int | None) -> Data:
    """One conversation, or the two of a pair, as far as the `turn` in question. Mask them first.

    The row's metadata is left out, since it may hold a reward or someone's rating. So are the
    instructions of a pair where they differ, since they would tell which system is which.
    """
    instructions = {_instructions(case, recording) for recording in recordings}
    conversation = recordings[0].conversation
    last = conversation.turns[turn - 1] if conversation and turn else None
    reference = Subject(input=case.input, expected=case.expected, turn=last).reference
    return filled(
        case=case.id,
        turn=turn,
        plays=[_play(case, recording, turn) for recording in recordings],
        instructions=instructions.pop() if len(instructions) == 1 else None,
        expected=None if reference is None else as_text(reference),
    )


def _instructions(case: Case, recording: Recording) -> str | None:
    own = recording.conversation.instructions if recording.conversation else None
    given = own or case.metadata.get("system")
    return given if isinstance(given, str) else None


def _play(case: Case, recording: Recording, turn: int | None) -> Data:
    """The conversation alone, without what the page shows beside it."""
    conversation = recording.conversation
    if conversation is not None:
        conversation = attrs.evolve(conversation, instructions=None)
    play = conversation_data(
        attrs.evolve(case, expected=None, metadata={}),
        attrs.evolve(recording, conversation=conversation),
    )
    if turn is None:
        return play
    before = {part: play[part] for part in ("about", "history") if part in play}
    return before | {"turns": play["turns"][:turn]}
