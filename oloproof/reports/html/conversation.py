"""The data that the pages' scripts draw: a conversation, and what a labeller is asked about it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs

from oloproof.model.case import Case, Judgment, Recording, Subject
from oloproof.model.conversation import Conversation, ToolCall, Turn, as_text, user_side
from oloproof.model.spec import PAIR, EvaluatorSpec
from oloproof.reports import wording

Data = dict[str, Any]

_LONG_TEXT = 200
_MOST_STEPS = 10
"""Of a scale on which each whole number gets a key."""


def filled(**fields: Any) -> Data:
    """Empty fields are left out, as they would be much of a large report."""
    return {name: value for name, value in fields.items() if value or type(value) is int}


def conversation_data(case: Case, recording: Recording, verdicts: Iterable[list[Any]] = ()) -> Data:
    """What was asked and answered, as JSON data. Mask the case and the recording first.

    `verdicts` come from `verdict_data`. Without them, nothing shows what any evaluator thought.
    """
    conversation = recording.conversation
    turns = [_turn(turn) for turn in conversation.turns] if conversation else []
    # An `@system` may answer a script without recording a conversation. Its input is then data.
    is_chat = conversation is not None or (case.script is not None and recording.output is None)
    if is_chat:
        turns += _unanswered(case, recording)
    return filled(
        input=None if is_chat or case.input is None else as_text(case.input),
        about=[[label, as_text(value)] for label, value in _about(case, recording, is_chat)],
        metadata=_short_metadata(case),
        history=[_earlier(message) for message in _history(conversation)],
        turns=turns,
        ended=_ending(conversation),
        output=None if recording.output is None else as_text(recording.output),
        error=recording.error,
        traceback=recording.traceback,
        state=_end_state(recording),
        verdicts=list(verdicts),
    )


def verdict_data(judgment: Judgment, *, is_beyond: bool = False) -> list[Any]:
    """Criterion, turn (0 for the whole case), outcome, word and reason.

    A value that `is_beyond` a rule's limit is drawn as a failure.
    """
    outcome = "fail" if is_beyond else {True: "pass", False: "fail", None: ""}[judgment.passed]
    if judgment.error is not None:
        outcome = "missing"
    reason = "\n".join(filter(None, [judgment.error, judgment.rationale]))
    return [judgment.criterion, judgment.turn or 0, outcome, judgment.word, reason]


def _about(case: Case, recording: Recording, is_chat: bool) -> Iterator[tuple[str, Any]]:
    """The parts of the row that are not drawn as messages."""
    if is_chat and isinstance(case.input, dict):
        drawn = ("turns", "history") if _history(recording.conversation) else ("turns",)
        for key, value in case.input.items():
            if key not in drawn:
                yield "system prompt" if key == "system" else key, value
    elif is_chat and case.input is not None:
        yield "input", case.input
    conversation = recording.conversation
    if conversation and conversation.instructions and "system" not in case.metadata:
        yield "instructions", conversation.instructions
    if case.expected is not None:
        yield "expected", case.expected
    if metadata := _short_metadata(case):
        yield "metadata", metadata
    for key, value in case.metadata.items():
        if key not in metadata:
            yield "system prompt" if key == "system" else key, value


def _short_metadata(case: Case) -> Data:
    """A log's system prompt is among its metadata, and would bury the rest."""
    return {
        key: value
        for key, value in case.metadata.items()
        if not (isinstance(value, str) and len(value) > _LONG_TEXT)
    }


def _history(conversation: Conversation | None) -> tuple[Data, ...]:
    return conversation.history if conversation else ()


def _earlier(message: Data) -> Data:
    content = message.get("content")
    return filled(
        role=str(message.get("role")),
        text=as_text(content) if content else None,
        steps=[_tool_call(ToolCall.from_data(call)) for call in message.get("tool_calls") or ()],
    )


def _turn(turn: Turn) -> Data:
    """Its steps are what the assistant retrieved, called and said, as it happened."""
    steps = [
        ["retrieved", as_text(found["doc_id"]), as_text(found.get("text") or "")]
        for found in (turn.retrieval["candidates"] if turn.retrieval else ())
    ]
    steps += [["said", part] if isinstance(part, str) else _tool_call(part) for part in turn.parts]
    if turn.structured is not None:
        steps.append(["said", as_text(turn.structured), "data"])
    return filled(
        asked=turn.asked,
        approval=turn.approval is not None,
        simulated=turn.asked_by != "script",
        steps=steps,
        remarks=list(wording.turn_remarks(turn)),
    )


def _tool_call(call: ToolCall) -> list[Any]:
    """`tool`, its name, its arguments, its result or error where that is known, and its status."""
    outcomes = [call.result] if call.has_result else []
    if call.error is not None:
        outcomes.append(call.error)
    outcome = "\n".join(map(as_text, outcomes)) if outcomes else None
    return ["tool", call.name, as_text(call.arguments), outcome, wording.call_status(call)]


def _unanswered(case: Case, recording: Recording) -> list[Data]:
    """The rest of a script, each message with what became of it."""
    conversation = recording.conversation
    if conversation is not None and not conversation.truncated:
        return []
    played = conversation.turns if conversation else ()
    if any(turn.asked_by != "script" for turn in played):
        return []  # A simulated user had taken over from the script.
    if wording.was_recorded(recording):
        fate = "no reply"  # A log has only messages that were sent.
    elif conversation is None and recording.error is not None:
        fate = "unknown"  # An `@system` sends the messages itself, and may have sent them all.
    else:
        fate = "unsent"
    messages = [as_text(user_side(entry)["asked"]) for entry in case.script or ()]
    rest = [{"asked": message, "fate": fate} for message in messages[len(played) :]]
    if rest and conversation is not None and conversation.cut_off:
        rest[0]["fate"] = "cut off"
    elif rest and recording.error is not None:
        rest[0]["fate"] = "error"
    return rest


def _ending(conversation: Conversation | None) -> str | None:
    if conversation is None:
        return None
    words = {
        "user_ended": "the user had no more to say",
        "max_turns": "at the limit of turns",
        "nothing_to_approve": "the script answers an approval that the assistant did not ask for",
    }
    if conversation.ended:
        return words.get(conversation.ended, conversation.ended)
    return "cut short" if conversation.truncated else None


def _end_state(recording: Recording) -> str | None:
    conversation = recording.conversation
    if conversation is not None and conversation.state_error is not None:
        return f"could not be read: {conversation.state_error}"
    state = recording.state
    if state is None and conversation is not None:
        state = conversation.end_state
    return None if state is None else as_text(state)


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
