"""A subject as a judge reads it: named blocks of JSON values."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from oloproof.evaluators.base import CUT_OFF
from oloproof.evaluators.checks.base import require_calls_seen
from oloproof.model.case import Subject
from oloproof.model.conversation import ToolCall, Turn
from oloproof.model.errors import Unavailable

Blocks = dict[str, list[Any]]

# These go beside a call, and not in the system message, which validations and the cache depend on.
_OUTCOMES = {
    "error": "the call failed",
    "pending": "the call has not run: it waits for the user's approval",
    "denied": "the call did not run: approval was refused",
}


def conversation(subject: Subject) -> Blocks:
    """Every turn, then how it ended unless the script simply ran out."""
    recorded = subject.conversation
    if recorded is None:
        raise Unavailable("no conversation was recorded, so there is none to judge")
    require_calls_seen(recorded.turns)
    if recorded.cut_off and recorded.calls_reported:
        raise Unavailable(CUT_OFF)
    blocks = _history(subject) | {"conversation": _messages(recorded.turns)}
    ending: dict[str, Any] = {"reason": recorded.ended} if recorded.ended else {}
    if recorded.truncated:
        taken = len(recorded.turns)
        ending["truncated"] = f"stopped after {taken} of {recorded.declared_turns} turns"
        script = subject.input.get("turns") if isinstance(subject.input, Mapping) else None
        if isinstance(script, list) and script[taken:]:
            ending["user_messages_never_answered"] = script[taken:]
    return blocks | ({"ending": [ending]} if ending else {})


def exchange(subject: Subject) -> Blocks:
    """One input and its output: a turn after those before it, or else the whole case."""
    turn = subject.turn
    output = subject.output
    if turn is None:
        if isinstance(output, Mapping):  # Token counts are no evidence, and would defeat the cache.
            output = {key: value for key, value in output.items() if key != "usage"}
        context = conversation(subject) if subject.conversation else {}
        return context | {"inputs": [subject.input], "outputs": [output]}
    require_calls_seen([turn])
    earlier = _messages(
        subject.conversation.turns[: turn.index - 1] if subject.conversation else ()
    )
    asked, *answered = _messages([turn])
    blocks = _history(subject)
    if earlier:
        blocks["earlier_turns"] = earlier
    return blocks | {"inputs": [asked], "outputs": answered}


def reference(subject: Subject) -> Blocks:
    """What the dataset expects, where it expects anything. 0 and false are expectations."""
    return {} if subject.reference in (None, "", [], {}) else {"expectations": [subject.reference]}


def _history(subject: Subject) -> Blocks:
    """What was said before the first turn, which is therefore numbered 0."""
    history = subject.conversation.history if subject.conversation else ()
    messages = [
        _message(0, message["role"], message.get("tool_calls") or [], message["content"])
        for message in history
    ]
    return {"history": messages} if messages else {}


def _messages(turns: Iterable[Turn]) -> list[Any]:
    """A key such as `refusal` is there only where it applies, so other evidence never changes."""
    messages: list[Any] = []
    for turn in turns:
        messages.append(_message(turn.index, "user", [], turn.asked))
        if turn.approval is not None:
            messages[-1]["approves_pending_calls"] = turn.approval
        for calls, text in turn.in_order():
            messages.append(_message(turn.index, "assistant", calls, text))
        if turn.refusal is not None:
            messages[-1]["refusal"] = turn.refusal
        if turn.cut_short:
            messages[-1]["cut_short"] = True
    return messages


def _message(turn: int, role: str, calls: list[Any], content: Any) -> dict[str, Any]:
    message: dict[str, Any] = {"turn": turn, "role": role}
    if calls:
        message["tool_calls"] = [_call(call) for call in calls]
    message["content"] = content
    return message


def _call(call: Mapping[str, Any]) -> dict[str, Any]:
    # A call's id is new on every run, which would defeat the cache.
    shown = {key: value for key, value in call.items() if key != "id"}
    if (status := ToolCall.from_data(call).status) != "ok":
        shown |= {"status": status, "outcome": _OUTCOMES[status]}
    return shown
