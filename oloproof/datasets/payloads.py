"""Find the user's message in a traced call's input, and the answer in its output."""

from __future__ import annotations

from typing import Any

from oloproof.datasets.messages import Message, is_message, read_messages
from oloproof.model.files import normal_name
from oloproof.model.words import some

_QUESTIONS = (
    *("user_message", "user_input", "user_query", "user_prompt", "new_message", "question"),
    *("message", "query", "input", "messages", "prompt", "text", "content"),
    *("request", "inputs", "args", "kwargs"),
)
_ANSWERS = (
    *("answer", "final_output", "response", "reply", "output", "message", "messages", "result"),
    *("content", "text"),
)
_SETTINGS = ("session", "user", "model", "self", "language", "locale")


def request_messages(inputs: Any) -> list[Message]:
    """What a call was sent, history included. Raises ValueError where that would be a guess."""
    if isinstance(inputs, str):
        return [Message("user", inputs)]
    if is_message(inputs):
        return read_messages([inputs])
    if not inputs:
        return []
    if isinstance(inputs, list):
        if any(map(is_message, inputs)):
            return read_messages(inputs)
        if len(inputs) == 1:
            return request_messages(inputs[0])
    if not isinstance(inputs, dict):
        raise ValueError(f"the input is not a user's message: {inputs!r:.60}")
    given = {
        normal_name(key): value for key, value in inputs.items() if value not in (None, [], {})
    }
    keys = [key for key in _QUESTIONS if key in given] or [
        key
        for key, value in given.items()
        if isinstance(value, str | list | dict) and key not in _SETTINGS and not key.endswith("_id")
    ]
    if len(keys) > 1 and keys[0] not in _QUESTIONS:
        raise ValueError(f"any of {some(keys)} could be the user's message; name it question")
    return request_messages(given[keys[0]]) if keys else []


def reply_messages(outputs: Any) -> list[Message] | None:
    """The assistant's messages in a call's output, or None if it is not made of messages."""
    if is_message(outputs):
        outputs = [outputs]
    if not isinstance(outputs, list) or not any(map(is_message, outputs)):
        return None
    messages = read_messages(outputs)
    # An agent's state has the whole history, and the reply is what follows the user.
    asked = [n for n, message in enumerate(messages) if message.role == "user" and message.text]
    return messages[asked[-1] + 1 :] if asked else messages


def unwrap(outputs: Any) -> Any:
    """An output without the envelope around its answer. One of no known shape is the answer."""
    while isinstance(outputs, dict) and not is_message(outputs):
        if outputs.get("error"):
            return None  # A failure that was returned and not raised is still no answer.
        choices = outputs.get("choices")
        if isinstance(choices, list) and all(isinstance(choice, dict) for choice in choices):
            outputs = choices[0] if choices else None
            continue
        present = [outputs[key] for key in _ANSWERS if key in outputs]
        if not present:
            break
        outputs = next((value for value in present if value is not None), None)
    return None if outputs in ([], {}) else outputs
