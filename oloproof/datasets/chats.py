"""Rows that hold a list of chat messages."""

from __future__ import annotations

from typing import Any

from oloproof.datasets.native import make_case, read_error
from oloproof.datasets.references import expected_by_turn, expected_tools
from oloproof.datasets.transcript import context, transcribe
from oloproof.messages import (
    Message,
    UnknownShape,
    is_message,
    read_dialogue,
    read_messages,
    read_response,
)
from oloproof.messages.fields import spelling
from oloproof.model.case import Case, Recording

_KEYS = ("messages", "conversations", "conversation", "contents")
_SIDES = {"system": "system", "user": "user", "assistant": "assistant", "bot": "assistant"}
_BESIDE_SIDES = ("tool_calls", "expected", "expected_tools")


def messages_key(fields: dict[str, Any]) -> str | None:
    """The key under which a row has its messages."""
    for key in _KEYS:
        if isinstance(fields.get(key), list):
            return key
    for key in ("turns", "user_input"):  # DeepEval's and Ragas's.
        items = fields.get(key)
        if isinstance(items, list) and items and all(map(_is_entry, items)):
            return key
    return None


def _is_entry(item: Any) -> bool:
    return isinstance(item, dict) and (is_message(item) or _is_typed_turn(item) or len(item) > 1)


def chat_case(fields: dict[str, Any], key: str) -> Case | None:
    """The case for a row with messages under `key`, or None if the user never spoke."""
    items = fields.pop(key)
    if items and isinstance(items[0], dict) and _is_typed_turn(items[0]):
        return _typed_case(fields, items)
    messages = read_messages(items)
    return _case(fields, messages + _reply_beside(fields, messages))


def _case(fields: dict[str, Any], messages: list[Message]) -> Case | None:
    dialogue = read_dialogue(messages)
    if not dialogue.turns:
        return None
    given, conversation = transcribe(dialogue.turns, history=dialogue.opening)
    labels = [{"message": n, **m.labels} for n, m in enumerate(messages, 1) if m.labels]
    recording = Recording(
        conversation=conversation,
        artifacts={"message_labels": labels} if labels else {},
        error=read_error(fields),
    )
    case = make_case(fields, given, recording)
    for name, text in context(dialogue).items():
        case.metadata.setdefault(name, text)
    return case


def _reply_beside(fields: dict[str, Any], messages: list[Message]) -> list[Message]:
    """A log of requests has the vendor's response beside the messages that were sent."""
    if not messages or messages[-1].role == "assistant":
        return []
    for response in (fields.get("response"), fields.get("completion"), fields.get("output")):
        if (reply := read_response(response)) is not None:
            return [reply]
    reply = read_response({key: fields.get(key) for key in ("choices", "usage", "model")})
    return [] if reply is None else [reply]


def _is_typed_turn(item: dict[str, Any]) -> bool:
    """Whether this is how people write a turn by hand: `user: Hi`, and maybe `assistant: Hello`."""
    if "role" in item or "from" in item or "content" in item:
        return False
    return any(spelling(key) in _SIDES for key in item)


def _typed_case(fields: dict[str, Any], items: list[Any]) -> Case | None:
    messages: list[Message] = []
    references: list[dict[str, Any]] = []
    for number, item in enumerate(items, 1):
        try:
            said, reference = _typed_turn(item)
        except ValueError as error:
            raise type(error)(f"turn {number}: {error}") from None
        for message in said:
            follows_user = bool(messages) and messages[-1].role == "user"
            if message.role == "user":
                if follows_user:  # Each entry is a turn, so the one before was not answered.
                    messages.append(Message("assistant", []))
                references.append({})
            messages.append(message)
        if reference and references:
            references[-1] |= reference
    if by_turn := expected_by_turn(references):
        own = fields.get("expected") or {}
        if not isinstance(own, dict) or "turns" in own:
            raise ValueError('the row and its turns both have "expected"; keep one')
        fields["expected"] = by_turn | own
    if any(message.role == "assistant" and message.parts for message in messages):
        return _case(fields, messages)
    dialogue = read_dialogue(messages)
    if not dialogue.turns:
        return None
    case = make_case(fields, {"turns": [turn.asked for turn in dialogue.turns]}, None)
    case.metadata.update(context(dialogue) | case.metadata)
    return case


def _typed_turn(item: Any) -> tuple[list[Message], dict[str, Any]]:
    if not isinstance(item, dict):
        raise ValueError(f'write every turn alike, as "user: ..."; found {item!r:.80}')
    fields = {_SIDES.get(spelling(key), spelling(key)): value for key, value in item.items()}
    if len(fields) < len(item):
        raise ValueError(f"two of the keys {list(item)} mean the same; keep one")
    for key in fields:
        if key not in _SIDES and key not in _BESIDE_SIDES:
            raise UnknownShape(
                f'unknown key "{key:.60}"; a turn has user, assistant, {", ".join(_BESIDE_SIDES)}'
            )
    if fields.get("user", "said") is None:
        raise ValueError('"user" is empty')
    said = [
        {"role": role, "content": fields[role]} for role in ("system", "user") if role in fields
    ]
    if fields.get("tool_calls"):
        said.append({"role": "assistant", "tool_calls": fields["tool_calls"]})
    if "assistant" in fields:
        said.append({"role": "assistant", "content": fields["assistant"]})
    reference = fields.get("expected")
    if not isinstance(reference, dict):
        reference = {} if reference is None else {"answer": reference}
    if fields.get("expected_tools") is not None:
        reference = {**reference, "tools": expected_tools(fields["expected_tools"])}
    return read_messages(said), reference
