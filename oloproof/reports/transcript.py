"""One trial as text: the whole conversation, the output and every verdict."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from oloproof.model.case import Case, Judgment, Recording, Trial
from oloproof.model.conversation import Conversation, ToolCall, Turn, as_text, user_side
from oloproof.model.run import Suite
from oloproof.reports.wording import call_status, judged_what, one_line, printable, turn_remarks

MARGIN = 15
"""The column in which each entry's text begins, after its label."""


def _entry(label: str, value: object) -> str:
    """Further lines are indented, so that no text can pass for another entry."""
    text = printable(as_text(value)).replace("\n", "\n" + " " * MARGIN)
    return f"{label:<{MARGIN - 1}} {text}"


def _turn(turn: Turn) -> Iterator[str]:
    user = "user" if turn.asked_by == "script" else "user (sim)"
    yield _entry(f"{turn.index} {user}", "(not recorded)" if turn.asked is None else turn.asked)
    yield from _retrieved(turn)
    for part in turn.parts:
        yield _entry("  assistant", part) if isinstance(part, str) else _tool_call(part)
    if turn.structured is not None:
        yield _entry("  assistant", turn.structured)
    elif turn.answer is None and turn.refusal is None:
        yield _entry("  assistant", "(no answer)")
    yield from (_entry("  note", remark) for remark in turn_remarks(turn))


def _retrieved(turn: Turn) -> Iterator[str]:
    for found in turn.retrieval["candidates"] if turn.retrieval else ():
        yield _entry("  retrieved", f"{found['doc_id']}: {found.get('text') or ''}")


def _tool_call(call: ToolCall) -> str:
    text = f"{call.name}({as_text(call.arguments)})"
    if status := call_status(call):
        text += f" [{status}]"
    if call.has_result:
        text += f" -> {as_text(call.result)}"
    if call.error is not None:
        text += f" -> {as_text(call.error)}"
    return _entry("  tool", text)


def _history(conversation: Conversation) -> Iterator[str]:
    """What was said before the first turn, which is therefore numbered 0."""
    for message in conversation.history:
        if message["content"] is not None:
            yield _entry(f"0 {one_line(message['role'])}", message["content"])
        yield from map(_tool_call, map(ToolCall.from_data, message.get("tool_calls") or ()))


def _conversation(conversation: Conversation, script: list[Any]) -> Iterator[str]:
    yield from _history(conversation)
    for turn in conversation.turns:
        yield from _turn(turn)
    played = len(conversation.turns)
    if conversation.truncated:
        why = f": {conversation.ended}" if conversation.ended else ""
        yield _entry("truncated", f"after {played} of {conversation.declared_turns} turns{why}")
        yield from (_entry("  unanswered", user_side(entry)["asked"]) for entry in script[played:])
    elif conversation.ended:
        yield _entry("ended", conversation.ended)
    if conversation.state_error is not None:
        yield _entry("end state", f"(not read: {conversation.state_error})")
    elif conversation.end_state is not None:
        yield _entry("end state", conversation.end_state)


def _input(case: Case, conversation: Conversation | None) -> Iterator[str]:
    """The input, but for the messages that the conversation shows."""
    if conversation is None or not isinstance(case.input, dict):
        yield _entry("input", case.input)
        return
    shown = ("turns", "history") if conversation.history else ("turns",)
    rest = {key: value for key, value in case.input.items() if key not in shown}
    if rest or case.script is None:
        yield _entry("input", rest)


def evidence(case: Case, recording: Recording) -> str:
    """What was asked, answered and expected, with no verdict."""
    lines = list(_input(case, recording.conversation))
    if recording.conversation is not None:
        lines += _conversation(recording.conversation, case.script or [])
    if recording.output is not None:
        lines.append(_entry("output", recording.output))
    if recording.state is not None:
        lines.append(_entry("end state", recording.state))
    if case.expected is not None:
        lines.append(_entry("expected", case.expected))
    return "\n".join(lines)


def _verdict(judgment: Judgment, by_judge: bool) -> str:
    text = judged_what(judgment)
    if judgment.error is not None:
        text += f": {judgment.error}"
        if judgment.rationale:
            text += f"\n{judgment.rationale}"
    elif judgment.rationale:
        text += f": {judgment.rationale}"
        if by_judge:
            text += " (the judge's words, not verified)"
    return _entry(judgment.word.upper() if judgment.passed is not None else judgment.word, text)


def transcript(suite: Suite, case: Case, trial: Trial) -> str:
    judges = suite.judges
    recording = trial.recording
    verdicts = [_verdict(judgment, judgment.criterion in judges) for judgment in trial.judgments]
    if recording.masked:
        verdicts.append(_entry("masked", "personal data was replaced"))
    if recording.error is not None:
        verdicts.append(_entry("missing", recording.error))
    if recording.traceback:
        verdicts.append(_entry("", recording.traceback))
    return "\n".join([evidence(case, recording), "", *verdicts]).rstrip()
