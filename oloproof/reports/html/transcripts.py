"""One trial as data for the page's script, which draws only those in view."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from oloproof.model.case import Case, Judgment, Recording, Trial
from oloproof.model.conversation import Conversation, Turn, as_text

Data = dict[str, Any]

_LONG_TEXT = 200


def filled(**fields: Any) -> Data:
    """Empty fields are left out, as they would be much of a large report."""
    return {name: value for name, value in fields.items() if value or type(value) is int}


class Shared:
    """Keeps each value once and numbers it, since a page opens in proportion to its size.

    A system prompt is the same in every conversation, and most lists of verdicts are alike.
    """

    def __init__(self) -> None:
        self.values: list[Any] = []
        self._numbers: dict[str, int] = {}

    def number(self, value: Any) -> int:
        number = self._numbers.setdefault(repr(value), len(self.values))
        if number == len(self.values):
            self.values.append(value)
        return number

    def text(self, value: Any) -> int:
        return self.number(as_text(value))


def transcript(case: Case, trial: Trial | None, shared: Shared) -> Data:
    """What was asked, answered and judged. A trial that did not run still has its script."""
    recording = trial.recording if trial else Recording()
    conversation = recording.conversation
    turns = [_turn(turn) for turn in conversation.turns] if conversation else []
    # An `@system` may answer a script without recording a conversation. Its input is then data.
    is_chat = conversation is not None or (case.script is not None and recording.output is None)
    if is_chat:
        turns += _unanswered(case, recording)
    return filled(
        input=None if is_chat or case.input is None else as_text(case.input),
        about=[[label, shared.text(value)] for label, value in _about(case, recording, is_chat)],
        metadata=shared.text(_short_metadata(case)) if case.metadata else None,
        history=[_earlier(message, shared) for message in _history(conversation)],
        turns=[shared.number(turn) for turn in turns],
        ended=_ending(conversation),
        output=None if recording.output is None else as_text(recording.output),
        error=recording.error,
        traceback=recording.traceback,
        state=_end_state(recording),
        verdicts=shared.number(list(map(_verdict, trial.judgments))) if trial else None,
    )


def _verdict(judgment: Judgment) -> list[Any]:
    """Criterion, turn (0 for the whole case), outcome, word and reason."""
    outcome = {True: "pass", False: "fail", None: ""}[judgment.passed]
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


def _earlier(message: Data, shared: Shared) -> Data:
    content = message.get("content")
    return filled(
        role=str(message.get("role")),
        text=shared.text(content) if content else None,
        steps=[_tool_call(call) for call in message.get("tool_calls") or ()],
    )


def _turn(turn: Turn) -> Data:
    """Its steps are what the assistant retrieved, called and said, as it happened."""
    steps = [
        ["retrieved", as_text(found["doc_id"]), as_text(found.get("text") or "")]
        for found in (turn.retrieval["candidates"] if turn.retrieval else ())
    ]
    for calls, text in turn.in_order():
        steps += [_tool_call(call) for call in calls]
        if text is not None:
            steps.append(["said", as_text(text)])
    return filled(asked=turn.asked, simulated=turn.asked_by != "script", steps=steps)


def _tool_call(call: Data) -> list[str]:
    """`tool`, its name, its arguments and, where it is known, its result."""
    step = ["tool", as_text(call.get("name")), as_text(call.get("arguments", {}))]
    return [*step, as_text(call["result"])] if "result" in call else step


def _unanswered(case: Case, recording: Recording) -> list[Data]:
    """The rest of a script, each message with what became of it."""
    conversation = recording.conversation
    if conversation is not None and not conversation.truncated:
        return []
    played = conversation.turns if conversation else ()
    if any(turn.asked_by != "script" for turn in played):
        return []  # A simulated user had taken over from the script.
    # An `@system` sends the messages itself, and may have sent them all before it failed.
    fate = "unknown" if conversation is None and recording.error is not None else "unsent"
    rest = [{"asked": as_text(text), "fate": fate} for text in case.script or ()]
    rest = rest[len(played) :]
    if rest and conversation is not None and conversation.cut_off:
        rest[0]["fate"] = "cut off"
    elif rest and recording.error is not None:
        rest[0]["fate"] = "error"
    return rest


def _ending(conversation: Conversation | None) -> str | None:
    if conversation is None:
        return None
    words = {"user_ended": "the user had no more to say", "max_turns": "at the limit of turns"}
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
