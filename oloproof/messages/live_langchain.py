"""LangChain's messages, known by their attributes."""

from __future__ import annotations

from typing import Any

from oloproof.messages.live_reply import dumped, usage_of
from oloproof.messages.parts import read_arguments
from oloproof.messages.read import read_message, role_of
from oloproof.messages.records import Message, ToolResult
from oloproof.model.codec import snapshot

_FIELDS = ("content", "tool_calls", "invalid_tool_calls", "tool_call_id", "name", "status")
# The rest of `additional_kwargs` is the application's own notes, which no user sees.
_VENDOR_FIELDS = ("tool_calls", "function_call", "refusal", "audio", "tool_outputs")


def is_langchain_message(value: Any) -> bool:
    return (
        isinstance(getattr(value, "type", None), str)
        and hasattr(value, "content")
        and (hasattr(value, "additional_kwargs") or hasattr(value, "response_metadata"))
    )


def role_in(message: Any) -> str | None:
    if is_langchain_message(message):
        return role_of(getattr(message, "role", message.type))
    return "user" if isinstance(message, str) else read_any_message(message).role


def read_any_message(message: Any) -> Message:
    """A LangChain message, or any other form of message that a graph's state may hold."""
    if not is_langchain_message(message):
        return read_message(dumped(message))
    notes = getattr(message, "additional_kwargs", {})
    fields = {name: getattr(message, name, None) for name in _FIELDS}
    fields["role"] = role_in(message) or message.type
    fields["additional_kwargs"] = {name: notes[name] for name in _VENDOR_FIELDS if name in notes}
    read = read_message(snapshot(fields))
    for part in read.parts:
        # LangChain turns what a tool returned into JSON text.
        if isinstance(part, ToolResult) and str(part.outcome["result"]).startswith(("{", "[")):
            part.outcome["result"] = read_arguments(part.outcome["result"])
    read.usage = langchain_usage(message)
    return read


def langchain_usage(message: Any) -> dict[str, Any] | None:
    details = details_of(message)
    usage = getattr(message, "usage_metadata", None) or details.get("token_usage")
    return usage_of(usage, details.get("model_name") or details.get("model"))


def details_of(message: Any) -> dict[str, Any]:
    return getattr(message, "response_metadata", None) or {}
