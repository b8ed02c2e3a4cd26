"""Lists of chat messages: OpenAI's, Anthropic's, ShareGPT's, and those inside traces."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import attrs

from oloproof.datasets.files import embedded_json
from oloproof.datasets.native import make_case, read_error
from oloproof.datasets.transcript import Exchange, transcribe
from oloproof.model.case import Case, Recording
from oloproof.model.conversation import as_text, read_tool_call
from oloproof.model.words import suggest

KEYS = ("messages", "conversations", "conversation")
"""Where a row keeps its messages."""

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "ai", "bot", "model"), "assistant"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "function_response"), "tool"),
    "function_call": "call",
}
_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use", "tool_call", "function_call")
_RESULTS = ("tool_result", "tool_call_response", "function_call_output")
_SILENT = {"role", "name", "tool_calls", "tool_call_id", "function_call", "finish_reason"}
"""The keys of a message that says nothing. Any other may be a misspelling of `content`."""
_UNSAID = ("thinking", "redacted_thinking", "reasoning")


@attrs.define
class Message:
    role: str
    text: str | None = None
    calls: list[tuple[Any, dict[str, Any]]] = attrs.Factory(list)
    """Tool calls, each after its id."""
    results: list[tuple[Any, dict[str, Any]]] = attrs.Factory(list)
    """What to add to the call with each id."""


def chat_case(fields: dict[str, Any], key: str) -> Case | None:
    """The case for a row with messages under `key`, or None if the user never spoke."""
    messages = read_messages(fields.pop(key))
    exchanges = read_exchanges(messages)
    if not exchanges:
        return None
    given, conversation = transcribe(exchanges)
    case = make_case(fields, given, Recording(conversation=conversation, error=read_error(fields)))
    for name, text in context(messages).items():
        case.metadata.setdefault(name, text)
    return case


def read_messages(items: Any) -> list[Message]:
    if not isinstance(items, list):
        raise ValueError(f"the messages must be a list; found {items!r:.80}")
    messages = []
    for number, item in enumerate(items, 1):
        try:
            messages.append(_message(item))
        except ValueError as error:
            raise ValueError(f"message {number}: {error}") from None
    return messages


def read_exchanges(messages: Iterable[Message]) -> list[Exchange]:
    """One exchange for each user message, with all that the assistant then said and did."""
    exchanges: list[Exchange] = []
    said: list[list[str]] = []
    waiting: dict[Any, list[dict[str, Any]]] = {}
    for message in messages:
        for call_id, result in message.results:
            # Logs reuse ids or have none, so a result goes to the oldest call that it can fit.
            fits = waiting.get(call_id) or (
                call_id is None and next(filter(None, waiting.values()), None)
            )
            if fits:
                fits.pop(0).update(result)
        if message.role == "user" and (message.text is not None or not message.results):
            exchanges.append(Exchange(asked=message.text or ""))
            said.append([])
            waiting = {}
        elif message.role == "assistant" and exchanges:
            if message.text or (message.text == "" and not message.calls):
                said[-1].append(message.text)
            for call_id, call in message.calls:
                exchanges[-1].tool_calls.append(call)
                waiting.setdefault(call_id, []).append(call)
    for exchange, texts in zip(exchanges, said, strict=True):
        exchange.answer = "\n\n".join(filter(None, texts)) if texts else None
    return exchanges


def context(messages: Iterable[Message]) -> dict[str, str]:
    """The text that is in no turn: instructions, and what the assistant said first."""
    found: dict[str, list[str]] = {}
    started = False
    for message in messages:
        started = started or message.role == "user"
        if message.text and (message.role == "system" or not started):
            name = "system" if message.role == "system" else "greeting"
            found.setdefault(name, []).append(message.text)
    return {name: "\n\n".join(texts) for name, texts in found.items()}


def is_message(item: Any) -> bool:
    """Whether a value of unknown shape is a chat message."""
    if not isinstance(item, dict):
        return False
    kind = item.get("type")
    return (
        "role" in item
        or kind in _CALLS + _RESULTS + _UNSAID
        or ("content" in item and str(kind) in _ROLES)
    )


def _message(item: Any) -> Message:
    if not isinstance(item, dict):
        raise ValueError(f'a message is an object with "role" and "content"; found {item!r:.80}')
    item = {key.lower(): value for key, value in item.items()}
    name = item.get("role") or item.get("from")
    if name is None and item.get("type") in _CALLS + _RESULTS + _UNSAID:
        return _with_parts(Message("assistant"), [item])  # The Responses API's bare items.
    if (name := name or item.get("type")) is None:
        raise ValueError(f'a message needs a "role" or "from"; found keys {list(item)}')
    if (role := _ROLES.get(str(name).strip().lower())) is None:
        raise ValueError(f'unknown role "{name!s:.40}"; {suggest(str(name), _ROLES)}')
    keys = [key for key in ("content", "parts", "value", "text", "refusal") if key in item]
    content = next((item[key] for key in keys if item[key] is not None), None)
    calls = item.get("tool_calls") or item.get("function_call")
    if role == "call":
        role, calls, content = "assistant", embedded_json(content), None
    elif not keys and not calls and (role == "user" or item.keys() - _SILENT):
        raise ValueError(f'a message needs "content"; found keys {list(item)}')
    is_parts = isinstance(content, list) and (role != "tool" or all(map(_is_part, content)))
    message = Message(role)
    if is_parts:
        _with_parts(message, content or [])
    elif content is not None:
        message.text = _part_text(content) if _is_part(content) else as_text(content)
    if calls:
        message.calls += map(_call, calls if isinstance(calls, list) else [calls])
    if role == "tool" and not message.results:
        result = message.text if is_parts and content else content
        message.results.append((_id(item, "tool_call_id"), {"result": result}))
    return message


def _is_part(value: Any) -> bool:
    kinds = ("text", "input_text", "output_text", *_RESULTS)
    return isinstance(value, dict) and value.get("type") in kinds


def _with_parts(message: Message, parts: list[Any]) -> Message:
    texts = []
    for part in parts:
        kind = str(part.get("type")) if isinstance(part, dict) else "text"
        if kind in _CALLS:
            message.calls.append(_call(part))
        elif kind.endswith(_RESULTS):
            keys = ("content", "response", "result", "output")
            value = next((part[key] for key in keys if key in part), None)
            if value and isinstance(value, list) and all(map(_is_part, value)):
                value = "\n".join(map(_part_text, value))
            result = {"result": value, **({"error": True} if part.get("is_error") else {})}
            message.results.append((_id(part, "tool_use_id", "call_id", "id"), result))
        elif kind not in _UNSAID:
            texts.append(_part_text(part))
    message.text = "\n".join(texts) if texts else None
    return message


def _part_text(part: Any) -> str:
    if not isinstance(part, dict):
        return as_text(part)
    part = {key.lower(): value for key, value in part.items()}
    kind = str(part.get("type", "text")).lower()
    if not kind.endswith(("text", "refusal")):
        return f"[{kind}]"  # An image or a file: that there was one is all that text can hold.
    return as_text(next((part[k] for k in ("text", "content", "refusal") if k in part), part))


def _call(item: Any) -> tuple[Any, dict[str, Any]]:
    call = read_tool_call(item)
    # Decoded again, because arguments that came as text have not been through the row's checks.
    arguments = embedded_json(as_text(call.get("arguments", call.get("input", call.get("args")))))
    known = {"result": call["result"]} if "result" in call else {}
    return _id(call, "call_id", "id"), {"name": call["name"], "arguments": arguments, **known}


def _id(item: dict[str, Any], *keys: str) -> str | None:
    return next((str(item[key]) for key in keys if item.get(key) is not None), None)
