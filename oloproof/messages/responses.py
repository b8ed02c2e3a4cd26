"""Finds the assistant's message in a vendor's whole response."""

from __future__ import annotations

from typing import Any

from oloproof.messages.keys import fields_of, take
from oloproof.messages.read import is_message, read_message, read_messages
from oloproof.messages.records import Message
from oloproof.messages.usage import read_usage


def read_response(response: Any) -> Message | None:
    """The assistant's message in a vendor's whole response, or None for any other shape.

    It knows OpenAI's Chat Completions and Responses, Anthropic, Gemini and Bedrock Converse.
    """
    if not isinstance(response, dict):
        return None
    if is_message(response):
        return read_message(response)
    fields = fields_of(response)
    items = _response_items(fields)
    if items is None:
        return None
    messages = read_messages(items)
    if any(message.role == "user" for message in messages):
        return None
    usage = read_usage(
        take(fields, "usage", "usage_metadata"), take(fields, "model", "model_version")
    )
    return Message("assistant", [part for message in messages for part in message.parts], usage)


def _response_items(fields: dict[str, Any]) -> list[Any] | None:
    output = fields.get("output")
    if isinstance(output, list) and (
        fields.get("object") == "response" or any(map(is_message, output))
    ):
        return output
    if isinstance(output, dict) and is_message(output.get("message")):
        return [output["message"]]
    for key, inner in (("choices", "message"), ("candidates", "content")):
        options = fields.get(key)
        if isinstance(options, list) and options and isinstance(options[0], dict):
            message = options[0].get(inner)
            if isinstance(message, dict):
                earlier = fields.get("automatic_function_calling_history") or []
                searches = _searches(fields_of(options[0]).get("grounding_metadata"))
                return [*_after_last_question(earlier), *searches, {**message, "role": "assistant"}]
    return None


def _searches(grounding: Any) -> list[Any]:
    """Gemini reports its own web search beside the message, and not as a part of it."""
    queries = fields_of(grounding).get("web_search_queries") if isinstance(grounding, dict) else []
    call = {"type": "tool_call", "name": "google_search", "arguments": {"queries": queries}}
    return [call] if queries else []


def _after_last_question(items: Any) -> list[Any]:
    """Gemini's client runs tools itself, and lists those steps with the history that it sent."""
    roles = [message.role for message in read_messages(items)]
    start = len(roles) - roles[::-1].index("user") if "user" in roles else 0
    return list(items[start:])
