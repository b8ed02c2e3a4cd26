"""A conversation's history, in the form that models' APIs take."""

from __future__ import annotations

import json
import uuid
from collections.abc import Iterable
from typing import Any

from oloproof.messages import as_history, read_messages
from oloproof.model.conversation import as_text
from oloproof.model.errors import DatasetError

NO_RESULT = "(the result was not recorded)"


def chat_messages(history: Iterable[Any] | None) -> list[dict[str, Any]]:
    """Any vendor's messages as those of OpenAI's Chat Completions.

    Servers refuse a tool call that has no id or no result, so each gets both.
    """
    try:
        ours = as_history(read_messages(list(history or ())))
    except ValueError as error:
        raise DatasetError(f'"history": {error}') from None
    messages = []
    for entry in ours:
        message = {"role": entry["role"], "content": entry["content"]}
        messages.append(message)
        for call in entry.get("tool_calls", ()):
            call_id = f"call_{uuid.uuid4().hex[:24]}"
            function = {"name": call["name"], "arguments": _arguments(call["arguments"])}
            made = {"id": call_id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(made)
            result = as_text(call.get("result", NO_RESULT))
            messages.append({"role": "tool", "tool_call_id": call_id, "content": result})
    return messages


def _arguments(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
