"""Messages to turns, with each tool's result beside its call."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import attrs

from oloproof.messages.read import read_messages
from oloproof.messages.records import Message, ToolCall, ToolResult, UnknownShape
from oloproof.messages.usage import total_usage
from oloproof.model.conversation import PARAGRAPH, Turn
from oloproof.model.conversation import ToolCall as Call

Step = str | dict[str, Any]
"""Something that the assistant said, or a call with `name`, `arguments` and maybe `result`."""


@attrs.frozen
class Dialogue:
    """A list of messages, taken apart."""

    turns: list[Turn]
    """One for each time that the user spoke, answered or not."""
    opening: list[dict[str, Any]]
    """What the assistant said and called before the user spoke, as history."""
    instructions: str | None
    """The system and developer messages."""


class _Calls:
    """The calls so far, so that each result finds its own."""

    def __init__(self) -> None:
        self._by_id: dict[str, list[dict[str, Any]]] = {}
        self._waiting: dict[Any, collections.deque[dict[str, Any]]] = {}

    def start_turn(self) -> None:
        """From here on, only an id leads to an earlier call. An approval comes in a later turn."""
        self._waiting = {}

    def add(self, call: ToolCall) -> dict[str, Any] | None:
        """The call as a turn has it, or None if it was only listed again."""
        entry = {"name": call.name, "arguments": call.arguments}
        earlier = self._by_id.get(call.id or "")
        if earlier and earlier[-1] == entry and ("id", call.id) in self._waiting:
            earlier[-1].update(call.outcome)
            return None
        entry.update(call.outcome)
        if call.id is not None:
            self._by_id.setdefault(call.id, []).append(entry)
        for key in (("id", call.id), ("name", call.name), "any"):
            self._waiting.setdefault(key, collections.deque()).append(entry)
        return entry

    def answer(self, result: ToolResult) -> dict[str, Any] | None:
        """Put a result beside its call. Returns the call if the log has only its result."""
        if call := self._find(result):
            call.update(result.outcome)
            return None
        if known := self._by_id.get(result.id or ""):
            call = known[-1]
            if "result" not in call:
                call.update(result.outcome)
            elif call["result"] != result.outcome["result"]:
                call["result"] = [call["result"], result.outcome["result"]]
            return None
        if result.name is None:
            raise UnknownShape("a tool's result answers no call, so the log has lost one")
        return {"name": result.name, "arguments": {}, **result.outcome}

    def _find(self, result: ToolResult) -> dict[str, Any] | None:
        # Logs reuse ids or have none, so a result goes to the oldest call that it can fit.
        key: Any = "any" if result.name is None else ("name", result.name)
        if result.id in self._by_id:
            key = ("id", result.id)
        elif result.id is not None and result.name is None:
            key = ("id", None)
        waiting = self._waiting.get(key)
        while waiting:
            if "result" not in (call := waiting.popleft()):
                return call
        return None


def _steps(messages: Iterable[Message], calls: _Calls) -> list[Step]:
    steps: list[Step] = []
    for message in messages:
        for part in message.parts:
            step: Step | None = None
            if isinstance(part, ToolCall):
                step = calls.add(part)
            elif isinstance(part, ToolResult):
                step = calls.answer(part)
            elif message.role == "assistant" and (part or not message.calls):
                step = part  # Beside a call, empty text is how vendors write that there is none.
            if step is not None:
                steps.append(step)
    return steps


def turn_of(steps: Sequence[Step], **known: Any) -> Turn:
    """The turn in which the assistant took these steps. `known` has its other fields."""
    parts = [step if isinstance(step, str) else Call.from_data(step) for step in steps]
    return Turn(parts=parts, calls_reported=True, **known)


def retrieval_of(query: Any, passages: Iterable[Any]) -> dict[str, Any]:
    """retrieval/v1 for some texts or documents. One with no id of its own gets its number."""
    candidates = []
    for number, passage in enumerate(passages, 1):
        if not isinstance(passage, dict):
            passage = {"text": passage}
        if passage.get("type") == "constructor" and isinstance(passage.get("kwargs"), dict):
            passage = passage["kwargs"]
        about = passage.get("metadata")
        fields = dict(about) if isinstance(about, dict) else {}
        fields |= {key: value for key, value in passage.items() if value is not None}
        doc_id = _first(fields, "doc_id", "id", "doc_uri", "source")
        candidate = {"doc_id": str(number if doc_id is None else doc_id)}
        text = _first(passage, "text", "page_content", "content", "context")
        if isinstance(text, str):
            candidate["text"] = text
        candidates.append(candidate)
    return {"query": query, "candidates": candidates}


def _first(fields: dict[str, Any], *keys: str) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def _turn(messages: Sequence[Message], calls: _Calls, **known: Any) -> Turn:
    if len(messages) == 1 and (only := messages[0]).role == "assistant" and only.passages is None:
        parts = only.parts
        if len(parts) == 1 and isinstance(parts[0], str):  # Most replies are no more than this.
            return Turn(answer=parts[0], calls_reported=True, **{"usage": only.usage, **known})
    replies = [message for message in messages if message.role == "assistant"]
    known.setdefault("usage", total_usage([reply.usage for reply in replies]))
    if found := [reply.passages for reply in replies if reply.passages is not None]:
        passages = [passage for some in found for passage in some]
        known.setdefault("retrieval", retrieval_of(known.get("asked"), passages))
    return turn_of(_steps(messages, calls), **known)


def _known(messages: Sequence[Message], index: int, asked: str) -> dict[str, Any]:
    turn = _turn([attrs.evolve(m, parts=[]) for m in messages], _Calls(), index=index, asked=asked)
    return {"index": index, "asked": asked, "usage": turn.usage, "retrieval": turn.retrieval}


def reply_turn(messages: Sequence[Message], **known: Any) -> Turn:
    """The turn in which the assistant's side is these messages. `known` has `index` at least."""
    return _turn(messages, _Calls(), **known)


def after_last_user(messages: Sequence[Message]) -> list[Message]:
    """The reply in an agent's state, which has the whole history."""
    for number in range(len(messages), 0, -1):
        if messages[number - 1].role == "user":
            return list(messages[number:])
    return list(messages)


def read_dialogue(messages: Iterable[Message]) -> Dialogue:
    """A turn runs from the user's message, or several in a row, to the next."""
    instructions = []
    asked: list[list[str]] = []
    replies: list[list[Message]] = [[]]  # The first is what came before the user spoke.
    for message in messages:
        if message.role == "system":
            instructions.append(message.text)
        elif message.role != "user":
            replies[-1].append(message)
        else:
            if results := [part for part in message.parts if isinstance(part, ToolResult)]:
                replies[-1].append(Message("tool", list(results)))
            if not asked or replies[-1]:
                asked.append([])
                replies.append([])
            asked[-1].append(message.text or "")
    calls = _Calls()
    opening = _history(replies[0], calls) if replies[0] else []
    turns = []
    for index, texts in enumerate(asked, 1):
        calls.start_turn()
        question = PARAGRAPH.join(filter(None, texts))
        turns.append((_steps(replies[index], calls), _known(replies[index], index, question)))
    made = [turn_of(steps, **known) for steps, known in turns]
    return Dialogue(made, opening, PARAGRAPH.join(filter(None, instructions)) or None)


def _history(messages: Iterable[Message], calls: _Calls) -> list[dict[str, Any]]:
    history = []
    for message in messages:
        try:
            made = [step for step in _steps([message], calls) if not isinstance(step, str)]
        except UnknownShape:
            # History is often the end of a longer one, cut between a call and its result.
            made = []
        if made:
            said = message.text if message.role == "assistant" else None
            history.append({"role": "assistant", "content": said or None, "tool_calls": made})
        if message.text is not None and not (made and message.role == "assistant"):
            role = "user" if message.role == "tool" else message.role
            history.append({"role": role, "content": message.text})
    return history


def as_history(messages: Iterable[Message]) -> list[dict[str, Any]]:
    """Messages as `Conversation.history` has them. `read_messages` reads that form too."""
    return _history(messages, _Calls())


def history_in(given: Any) -> list[dict[str, Any]]:
    """The `history` in a case's input, in any vendor's form, as ours. Raises ValueError."""
    items = given.get("history") if isinstance(given, dict) else None
    if items is None:
        return []
    try:
        return as_history(read_messages(items))
    except ValueError as error:
        kind = UnknownShape if isinstance(error, UnknownShape) else ValueError
        raise kind(f'"history": {error}') from None
