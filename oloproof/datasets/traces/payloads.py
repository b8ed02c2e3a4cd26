"""Find the user's message in a traced call's input, and the answer in its output."""

from __future__ import annotations

import re
from typing import Any

import attrs

from oloproof.datasets.traces.spans import Unclear
from oloproof.messages import Message, is_message, read_message, read_messages, read_response
from oloproof.messages.fields import spelling
from oloproof.messages.parts import is_part
from oloproof.messages.unread_calls import has_unread_calls
from oloproof.model.conversation import as_text
from oloproof.model.words import some

_QUESTIONS = (
    *("user_message", "user_input", "user_query", "user_prompt", "new_message", "question"),
    *("message", "query", "input", "messages", "contents", "prompt", "text", "content"),
    *("request", "inputs", "args", "kwargs"),
)
_ANSWERS = ("answer", "final_answer", "final_output", "final_response", "structured_response")
_OUTPUTS = (
    *_ANSWERS[:-1],
    *("response", "reply", "output", "outputs", "message", "messages", "result", "generation"),
    *("completion", "output_text", "content", "text", "update", "return_values"),
)
_VENDORS_OWN = frozenset(("choices", "candidates", "output", "usage", "tools", "tool_choice"))
_SETTINGS = (
    *("session", "user", "model", "self", "language", "locale"),
    *("system", "instructions", "tools", "config", "metadata", "tags"),
)
_REPR = re.compile(
    r"<[\w. <>]+ at 0x[0-9a-f]+>"  # An object with no repr of its own.
    r"|\[?[A-Z]\w{2,60}\(\w+=(['\"\[{]|None|[A-Z]\w+\().*\)\]?$"
    r"|content=['\"\[].* additional_kwargs=\{"
    r"|\{'\w+': .*\}$|\[\{'\w+': .*\}\]$"
    r"|RunResult(Streaming)?:\n",
    re.DOTALL,
)


@attrs.define
class Output:
    """What a call returned."""

    answer: Any = None
    """The answer, where it is not in `reply`."""
    reply: list[Message] | None = None
    """The messages that hold the answer, which in an agent's state follow the whole history."""
    record: list[Message] | None = None
    """Messages beside the answer, which say what was called on the way."""
    unread: list[tuple[str, Any]] = attrs.Factory(list)
    """The other keys beside the answer that tell of tool calls, with their values."""


def _checked(text: str, what: str) -> str:
    if text == "__REDACTED__":
        raise Unclear(f"{what} was hidden by the instrumentation; unset OPENINFERENCE_HIDE_*")
    if _REPR.match(text):
        raise Unclear(f"{what} was recorded as a Python repr, not as data: {text!r:.60}")
    return text


def _messages(items: list[Any]) -> list[Message]:
    # LangChain takes a bare string in a list of messages as the user's.
    return read_messages([("user", item) if isinstance(item, str) else item for item in items])


def request_messages(inputs: Any) -> list[Message]:
    """What a call was sent, history included. Raises Unclear where that would be a guess."""
    if isinstance(inputs, str):
        if inputs.startswith("Command(resume="):
            return [Message("tool", [])]
        return [Message("user", [_checked(inputs, "the input")])] if inputs.strip() else []
    if not inputs:
        return []
    if is_message(inputs):
        return [read_message(inputs)]
    if isinstance(inputs, list):
        if any(map(is_message, inputs)):
            return _messages(inputs)
        if all(map(is_part, inputs)):
            return [read_message({"role": "user", "content": inputs})]
        if len(inputs) == 1:
            return request_messages(inputs[0])
    if not isinstance(inputs, dict):
        raise Unclear(f"the input is not a user's message: {inputs!r:.60}")
    given = {spelling(key): value for key, value in inputs.items() if value not in (None, [], {})}
    if "resume" in given and inputs.keys() <= {"resume", "update", "goto", "graph"}:
        return [Message("tool", [])]  # LangGraph goes on with the turn that it interrupted.
    for key in _QUESTIONS:
        if key in given and (messages := request_messages(given[key])):
            return messages
    keys = [
        key
        for key, value in given.items()
        if isinstance(value, str | list | dict)
        and key not in _SETTINGS + _QUESTIONS
        and not key.endswith("_id")
    ]
    if not keys or any(key in given for key in _QUESTIONS):
        return []
    if len(keys) > 1:
        raise Unclear(f"any of {some(keys)} could be the user's message; name it question")
    return request_messages(given[keys[0]])


def read_output(outputs: Any) -> Output:
    """A call's output, out of its envelopes. Raises Unclear where it shows no answer."""
    if isinstance(outputs, str):
        return Output(_checked(outputs, "the output"))
    found = Output()
    is_answer = False
    while isinstance(outputs, dict | list) and outputs:
        if isinstance(outputs, dict) and outputs.get("error"):
            return found  # A failure that was returned and not raised is still no answer.
        if (reply := _reply(outputs)) is not None:
            for message in reply:
                if message.role == "assistant" and (text := message.text):
                    _checked(text, "the model's output")
            found.reply = reply
            if isinstance(outputs, dict) and not is_message(outputs):
                # An application may add keys of its own to a vendor's response.
                beside = [pair for pair in outputs.items() if pair[0] not in _VENDORS_OWN]
                found.unread += [pair for pair in beside if has_unread_calls(*pair)]
            return found
        key = _inner_key(outputs)
        if key is None and is_answer:
            found.answer = outputs  # The application answers with a structure.
            return found
        if key is None:
            shape = f"the keys {some(outputs)}" if isinstance(outputs, dict) else "a list"
            raise Unclear(
                f"no answer is found in the output, which has {shape}; return it as "
                f'{{"answer": ...}}. It begins {as_text(outputs):.60}'
            )
        if isinstance(outputs, dict):
            _read_beside(outputs, key, found)
        is_answer = is_answer or key in _ANSWERS
        outputs = outputs[key]
    if isinstance(outputs, str):
        found.answer = _checked(outputs, "the output")
    elif not isinstance(outputs, dict | list):
        found.answer = outputs
    return found


def _reply(outputs: dict[str, Any] | list[Any]) -> list[Message] | None:
    if isinstance(outputs, dict):
        message = read_response(outputs)
        return None if message is None else [message]
    if any(map(is_message, outputs)):
        return _messages(outputs)
    if all(map(is_part, outputs)):
        return [read_message({"role": "assistant", "content": outputs})]
    return None


def _inner_key(outputs: dict[str, Any] | list[Any]) -> Any:
    """The key or index that leads toward the answer, or None."""
    if isinstance(outputs, list):
        return 0 if len(outputs) == 1 and isinstance(outputs[0], dict | list) else None
    present = [key for key in (*_OUTPUTS, "generations", "choices") if key in outputs]
    if present:
        # A graph's state may have an empty answer beside the messages that hold the real one.
        filled = (key for key in present if outputs[key] not in (None, "", []))
        blank = next((key for key in present if outputs[key] is not None), present[0])
        if outputs[blank] == "" and "messages" not in present:
            return blank
        return next(filled, blank)
    if len(outputs) == 1:
        ((key, value),) = outputs.items()
        if isinstance(value, dict) and "messages" in value:
            return key  # A streamed graph's last update, under the name of its node.
    return None


def _read_beside(outputs: dict[str, Any], answer_key: str, found: Output) -> None:
    for key, value in outputs.items():
        if key == answer_key or not value or not isinstance(value, dict | list):
            continue
        if key == "messages" and isinstance(value, list) and any(map(is_message, value)):
            found.record = (found.record or []) + _messages(value)
        elif spelling(key) in ("tool_calls", "tools_called"):
            calls = read_message({"role": "assistant", "tool_calls": value})
            found.record = [*(found.record or ()), calls]
        elif has_unread_calls(key, value):
            found.unread.append((key, value))
