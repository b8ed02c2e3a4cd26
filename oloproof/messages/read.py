"""Any vendor's message to ours: its role, its wrappers, and the keys that hold its content."""

from __future__ import annotations

import re
from typing import Any

import attrs

from oloproof.messages.fields import as_list, fields_of, first, spelling, take, take_id
from oloproof.messages.parts import (
    is_item,
    is_part,
    read_arguments,
    read_call,
    read_parts,
    read_result,
    take_outcome,
)
from oloproof.messages.records import Message, Part, ToolResult, UnknownShape, merge_calls, placed
from oloproof.messages.toolkits import (
    is_pydantic_step,
    is_vercel_message,
    read_pydantic_step,
    read_vercel_message,
)
from oloproof.messages.unread import is_bookkeeping, labels_in
from oloproof.messages.usage import read_usage
from oloproof.model.conversation import ToolCall, as_text
from oloproof.model.words import suggest

_ROLES = {
    **dict.fromkeys(("user", "human", "customer"), "user"),
    **dict.fromkeys(("assistant", "ai", "bot", "model", "agent", "chatbot"), "assistant"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "function_response"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),  # ShareGPT's message that is a call.
}
_CONTENT = ("content", "parts", "value", "text", "refusal")
_CALL_LISTS = (
    "tool_calls",
    "function_call",
    "tools_called",
    "invalid_tool_calls",
    "mcp_tools_called",
)
_SENT_BESIDE = {"images": "image", "image_url": "image", "files": "file", "attachments": "file"}
"""Ollama, the Assistants API and chat front ends list what a user attached beside the text."""
_TAGGED_CALL = re.compile(r"<tool_call>((?:(?!</?tool_call>).)*+)</tool_call>", re.DOTALL)


def role_of(name: Any) -> str | None:
    """Our role for a vendor's, or for a LangChain class such as `AIMessageChunk`."""
    if not isinstance(name, str):
        return None
    folded = name.strip().lower()
    return _ROLES.get(folded) or _ROLES.get(folded.removesuffix("chunk").removesuffix("message"))


def is_message(item: Any) -> bool:
    """Whether a value of unknown shape is meant as a chat message. It may still be refused."""
    if isinstance(item, list | tuple):
        return len(item) == 2 and role_of(item[0]) is not None
    if not isinstance(item, dict):
        return False
    if "role" in item:
        # An application's own arguments may have a role too, such as the user's in a company.
        return role_of(item["role"]) is not None or "content" in item or "parts" in item
    if is_pydantic_step(item):
        return True
    kind = item.get("type")
    if kind == "constructor":
        return role_of(_class_of(item)) is not None or _class_of(item) == "ChatMessage"
    if "value" in item and role_of(item.get("from")):
        return True
    return is_item(kind) or (role_of(kind) is not None and ("content" in item or "data" in item))


def _class_of(item: dict[str, Any]) -> Any:
    path = item.get("id")
    return path[-1] if isinstance(path, list) and path else None


def read_messages(items: Any) -> list[Message]:
    """Raises UnknownShape for what is in no table, and ValueError for what is malformed."""
    if not isinstance(items, list | tuple):
        raise ValueError(f"the messages must be a list; found {items!r:.80}")
    messages = []
    for number, item in enumerate(items, 1):
        try:
            # An item of these two toolkits may hold several of our messages.
            if is_pydantic_step(item):
                previous = items[number - 2] if number > 1 else None
                messages += read_pydantic_step(item, previous, is_last=number == len(items))
            elif is_vercel_message(item):
                messages += read_vercel_message(item)
            else:
                messages.append(read_message(item))
        except ValueError as error:
            raise placed(f"message {number}", error) from None
    return messages


def read_message(item: Any) -> Message:
    """One message of any vendor, as JSON data."""
    if type(item) is dict and len(item) == 2 and type(text := item.get("content")) is str:
        role = item.get("role")
        if role in ("user", "assistant", "system"):  # Most messages are no more than this.
            return Message(role, [text])
    if is_pydantic_step(item) or is_vercel_message(item):
        several = read_pydantic_step(item) if is_pydantic_step(item) else read_vercel_message(item)
        several = several or [Message("system", [])]
        same_side = [one for one in several if one.role in (several[-1].role, "tool")]
        return attrs.evolve(several[-1], parts=[part for one in same_side for part in one.parts])
    fields = _unwrapped(item)
    name = take(fields, "role", "from")
    if fields.get("type") == "mcp_approval_response":
        return _approval(fields)
    if is_item(fields.get("type")) and (name is None or fields.keys().isdisjoint(_CALL_LISTS)):
        parts = read_parts([fields])
        return Message("tool" if _only_results(parts) else "assistant", parts)
    name = name or take(fields, "type", "speaker", "sender", "author")
    if name is None:
        raise UnknownShape(f'a message needs a "role" or "from"; found keys {list(item)}')
    role = role_of(name)
    if role is None:
        raise UnknownShape(f'unknown role "{name!s:.40}"; {suggest(str(name), _ROLES)}')
    if role == "tool":
        message = _tool_message(fields)
    elif role == "call":
        calls = read_arguments(take(fields, *_CONTENT))
        message = Message("assistant", [read_call(call) for call in as_list(calls)])
    else:
        message = _spoken(role, fields, tagged="value" in fields)
    message.labels = labels_in(fields, "the message", ("tool_call_chunks",)) or None
    if not message.parts and isinstance(item, dict) and not _is_silent(item, role):
        raise UnknownShape(f'a message needs "content"; found keys {list(item)}')
    return message


def _approval(fields: dict[str, Any]) -> Message:
    """The Responses API's item with which a user answers a hosted MCP call."""
    approved = fields.get("approve") is True
    denial = ToolResult(id=take_id(fields, "approval_request_id"), status="denied")
    return Message("user", [] if approved else [denial], approval=approved)


def _is_silent(item: dict[str, Any], role: str) -> bool:
    """Whether a message in which nothing was found really has nothing, and no misspelt key."""
    keys = set(map(spelling, item))
    if not keys.isdisjoint((*_CONTENT, "data", "kwargs")):
        return True
    return role != "user" and all(map(is_bookkeeping, keys - {*_CALL_LISTS, "from"}))


def _unwrapped(item: Any) -> dict[str, Any]:
    """A message's keys, out of whichever of LangChain's forms it is in."""
    if isinstance(item, list | tuple) and len(item) == 2 and isinstance(item[0], str):
        return fields_of({"role": item[0], "content": item[1]})
    if not isinstance(item, dict):
        raise ValueError(f'a message is an object with "role" and "content"; found {item!r:.80}')
    fields = fields_of(item)
    if fields.get("type") == "constructor" and isinstance(fields.get("kwargs"), dict):
        inner = {"type": _class_of(fields), **fields_of(fields.pop("kwargs"))}
    elif "type" in fields and isinstance(fields.get("data"), dict) and not is_item(fields["type"]):
        inner = {"type": fields["type"], **fields_of(fields.pop("data"))}
    else:
        return fields
    fields.pop("lc", None)
    return labels_in(fields, "the message") | inner


def _only_results(parts: list[Part]) -> bool:
    return bool(parts) and all(isinstance(part, ToolResult) for part in parts)


def _tool_message(fields: dict[str, Any]) -> Message:
    has_parts = "parts" in fields
    content = take(fields, *_CONTENT, "output", "result")
    if content and isinstance(content, list) and (has_parts or all(map(_is_result, content))):
        parts = read_parts(content)
        if not all(isinstance(part, str) for part in parts):
            return Message("tool", parts)
        content = "\n".join(map(str, parts))
    outcome = take_outcome(fields, read_result(content))
    fields |= labels_in(_more_fields(fields), '"additional_kwargs"')
    call_id = take_id(fields, "tool_call_id", "call_id", "tool_use_id")
    name = take_id(fields, "name", "tool_name", "function")
    return Message("tool", [attrs.evolve(outcome, id=call_id, name=name)])


def _is_result(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    if is_item(part.get("type")):
        return str(part["type"]).endswith(("result", "response", "output"))
    return any(spelling(key) in ("function_response", "tool_result") for key in part)


def _more_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Take out what LangChain kept of the vendor's own message, but for its private notes."""
    more = fields.pop("additional_kwargs", None)
    if not more:
        return {}
    if not isinstance(more, dict):
        raise ValueError(f'"additional_kwargs" must be an object; found {more!r:.80}')
    private = ("__", "lc_")
    return fields_of({key: value for key, value in more.items() if not key.startswith(private)})


def _spoken(role: str, fields: dict[str, Any], *, tagged: bool) -> Message:
    """A message from the user, the assistant or the system."""
    more = _more_fields(fields)
    refuses = role == "assistant" and _refuses(fields | more)
    parts = _content(role, fields, more)
    if role == "user":
        parts += [f"[{kind}]" for key, kind in _SENT_BESIDE.items() if fields.pop(key, None)]
    if tagged and role == "assistant":
        parts = [piece for part in parts for piece in _split_tags(part)]
    if more or not fields.keys().isdisjoint(_CALL_LISTS):
        parts = _with_listed_calls(parts, fields, more)
    if fields.get("tool_call_chunks") and not any(isinstance(p, ToolCall) for p in parts):
        raise UnknownShape('the message has "tool_call_chunks", but no whole call')
    if role != "assistant" and any(isinstance(part, ToolCall) for part in parts):
        raise UnknownShape(f"a {role} message holds a tool call, which only the assistant can make")
    details = fields.get("response_metadata")
    details = details if isinstance(details, dict) else {}
    usage = read_usage(
        take(fields, "usage_metadata", "usage") or details.get("token_usage"),
        fields.get("model") or details.get("model_name") or details.get("model"),
    )
    passages = fields.pop("retrieval_context", None)
    if role == "user" and _only_results(parts):
        role = "tool"  # Anthropic, Bedrock and Gemini send tools' results in the user's name.
    message = Message(role, parts, usage, None if passages is None else as_list(passages))
    if role == "assistant":
        message.finish_reason = finish_reason_in(fields_of(details) | fields)
        take(fields, "error")
    message.refusal = (message.text or "refusal") if refuses else None
    return message


def finish_reason_in(fields: dict[str, Any]) -> str | None:
    """Why a reply ended, from the keys of a message or a response. A failure gives `error`."""
    status = fields.get("status")
    if status in ("failed", "error") or fields.get("error") or fields.get("is_error"):
        return "error"
    if status == "incomplete":  # The Responses API gives the reason apart.
        details = fields.get("incomplete_details")
        return str((isinstance(details, dict) and details.get("reason")) or status)
    reason = first(fields, "finish_reason", "stop_reason", "done_reason")
    return reason if isinstance(reason, str) else None


def _refuses(fields: dict[str, Any]) -> bool:
    parts = as_list(fields.get("content"))
    has_part = any(isinstance(part, dict) and part.get("type") == "refusal" for part in parts)
    return has_part or bool(fields.get("refusal"))


def _with_listed_calls(
    parts: list[Part], fields: dict[str, Any], more: dict[str, Any]
) -> list[Part]:
    """The parts with the calls that the message lists beside its content, each once.

    LangChain has a call up to three times: in the content, parsed, and as the vendor sent it.
    """
    is_summary = "tools_called" in fields or "mcp_tools_called" in fields
    in_content = len(parts)
    for source in (fields, more):
        calls = [
            _as_failed(read_call(call)) if key == "invalid_tool_calls" else read_call(call)
            for key in _CALL_LISTS
            for call in as_list(source.pop(key, None) or [])
        ]
        parts += merge_calls([parts], calls)
    added = parts[in_content:]
    if added and (is_summary or all(isinstance(p, ToolCall) and p.has_result for p in added)):
        parts = added + parts[:in_content]  # These calls have run, so the text came after them.
    if more:
        parts += read_parts(as_list(more.pop("tool_outputs", [])))
        fields |= labels_in(more, '"additional_kwargs"')
    return parts


def _as_failed(call: ToolCall) -> ToolCall:
    """LangChain never runs a call whose arguments it could not parse."""
    return attrs.evolve(call, status="error")


def _content(role: str, fields: dict[str, Any], more: dict[str, Any]) -> list[Part]:
    """Take a message's content out of its fields. `more` is LangChain's `additional_kwargs`."""
    found = [fields.pop(key) for key in ("content", "parts") if key in fields]
    if not any(found) and "value" in fields:
        found.append(fields.pop("value"))
        fields.pop("text", None)  # ShareGPT's second rendering of the same message.
    if "text" in fields and (not any(found) or fields["text"] in found):
        found.append(fields.pop("text"))
    if "refusal" in fields:
        found.append(fields.pop("refusal"))
    if "refusal" in more:
        found.append(more.pop("refusal"))
    if isinstance(audio := fields.pop("audio", None) or more.pop("audio", None), dict):
        found.append(audio.get("transcript") or "[audio]")
    parts: list[Part] = []
    for content in found:
        if isinstance(content, dict) and not is_part(content) and content.keys() != {"text"}:
            raise UnknownShape(f"the content is a structure, not text: {as_text(content):.80}")
        if isinstance(content, dict | list):
            read = read_parts(as_list(content), flowing=role == "assistant")
        else:
            read = [as_text(content)]
        # Some logs have the same text under two keys.
        parts += [part for part in read if not isinstance(part, str) or part not in parts]
    return parts


def _split_tags(part: Part) -> list[Part]:
    """ShareGPT files for open models write calls into the text, between `<tool_call>` tags."""
    if not isinstance(part, str) or "<tool_call>" not in part:
        return [part]
    found: list[Part] = []
    for number, piece in enumerate(_TAGGED_CALL.split(part)):
        if number % 2:
            found.append(read_call(read_arguments(piece.strip())))
        elif "<tool_call>" in piece:
            raise UnknownShape("a <tool_call> tag is never closed")
        elif piece.strip():
            found.append(piece.strip())
    return found
