"""What a running application returns, as a reply: any framework's result, or a record of its own.

No framework is imported. What is not known here is refused, and never read as its repr.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from oloproof.messages.live_langchain import is_langchain_message
from oloproof.messages.live_langgraph import is_state, read_state
from oloproof.messages.live_reply import (
    LiveReply,
    ReplyMapping,
    dumped,
    is_model,
    package_of,
    usage_of,
)
from oloproof.messages.live_runs import read_run
from oloproof.messages.live_vendors import read_vendor_response
from oloproof.messages.read import is_message, read_messages
from oloproof.messages.turns import after_last_user
from oloproof.messages.unread_calls import has_unread_calls
from oloproof.model.codec import as_data, fields_of
from oloproof.model.conversation import UNSEEN_CALLS

_PLAIN = (str, int, float, bool, type(None))
# The Agents SDK's `agents` is left out, since many applications have a package of that name.
_FRAMEWORKS = frozenset(
    """anthropic autogen_agentchat autogen_core cohere crewai dspy google haystack langchain
    langchain_core langgraph litellm llama_index mistralai ollama openai pydantic_ai
    semantic_kernel smolagents""".split()  # noqa: SIM905
)
# A record with one of these wraps an answer, and a check would find text in its metadata.
_ENVELOPE = frozenset(
    ("usage", "usage_metadata", "token_usage", "response_metadata", "messages", "tool_calls")
)


def read_live_reply(value: Any, asked: str | None) -> Any:
    """A session's reply as `read_reply` takes it. Raises ValueError or TypeError for any other."""
    if value is None or isinstance(value, str):
        return value
    fields = own_fields(value)
    if fields is not None and "answer" in fields:
        reply = _with_answer(fields, asked)
        if isinstance(value, ReplyMapping):
            reply.call_positions = value.call_positions
        _mark_unread_calls(reply)
        return reply
    if (result := read_framework_result(value, asked)) is not None:
        return read_live_reply(result.mapping(), asked)
    if fields is None or isinstance(value, Mapping):
        return value  # `read_reply` says what is wrong with it.
    if is_state(fields):
        return read_live_reply(fields, asked)
    _refuse_envelope(value, fields)
    return {"answer": _unwrapped(value, asked)}


def read_live_output(value: Any, asked: str | None) -> Any:
    """An `@system`'s output. Plain data stays as it is, and a framework's result is a reply."""
    if isinstance(value, _PLAIN):
        return value
    fields = own_fields(value)
    if fields is not None and "answer" in fields:
        return _with_answer(_declared(value, fields), asked)
    if _is_own(value) or (reply := read_framework_result(value, asked)) is None:
        return _unwrapped(value, asked)
    return _own_keys(value) | _with_answer(reply.mapping(), asked)


def read_framework_result(value: Any, asked: str | None) -> LiveReply | None:
    """A message, a list of them, a graph's state, a run's result or a vendor's response."""
    if (run := read_run(value)) is not None:
        return run
    if is_langchain_message(value):
        value = [value]
    if isinstance(value, list) and value and all(map(_is_any_message, value)):
        if not any(map(is_langchain_message, value)):
            messages = after_last_user(read_messages([dumped(item) for item in value]))
            usages = [one.usage for one in messages if one.role == "assistant"]
            return LiveReply(messages, usages)
        value = {"messages": value}
    if isinstance(value, list) and value and all(map(_is_anthropic_block, value)):
        value = {"role": "assistant", "content": [dumped(block) for block in value]}
    if is_state(value):
        return read_state(value, asked)
    if isinstance(value, Mapping) or is_model(value) or fields_of(value) is not None:
        return read_vendor_response(_json_or_none(value))
    return None


def own_fields(value: Any) -> dict[str, Any] | None:
    """The fields of a mapping, a pydantic model, a dataclass or a named tuple, unconverted."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return dict(value._asdict())
    if is_model(value):
        return _model_fields(value)
    return fields_of(value)


def _model_fields(model: Any) -> dict[str, Any]:
    kind = type(model)
    declared = getattr(kind, "model_fields", {})
    names = [name for name, field in declared.items() if not field.exclude]
    names += [
        *getattr(kind, "model_computed_fields", ()),
        *(getattr(model, "model_extra", None) or ()),
    ]
    return {name: getattr(model, name) for name in names} if names else dict(model.model_dump())


def plain_usage(usage: Any) -> Any:
    """A reply's `usage` as data. An object of any class will do if it has the token counts."""
    try:
        return as_data(usage)
    except TypeError as error:
        if (counted := usage_of(usage)) is None:
            raise TypeError(
                f'in "usage", {error}; give a mapping with "input_tokens" and "output_tokens"'
            ) from None
        return counted


def _with_answer(fields: dict[str, Any], asked: str | None) -> ReplyMapping:
    """A reply of the application's own, whose parts may be a framework's objects."""
    answer = fields["answer"]
    reply = ReplyMapping()
    # A graph's state may have an answer beside its messages, whose tool calls must not be lost.
    if is_state(fields) and not _is_data(fields["messages"]):
        reply |= read_state({"messages": fields["messages"]}, asked).mapping()
    inner = None if _is_own(answer) else read_framework_result(answer, asked)
    if inner is not None:
        found = inner.mapping()
        reply = ReplyMapping(found | reply, answer=found["answer"])
        if not reply.keys() - found.keys() and "tool_calls" not in fields:
            reply.call_positions = found.call_positions
    else:
        reply["answer"] = _unwrapped(answer, asked)
    for key, value in fields.items():
        if key != "answer" and (key not in reply or value):
            reply[key] = plain_usage(value) if key == "usage" else value
    return reply


def _mark_unread_calls(reply: ReplyMapping) -> None:
    """Keep checks on tools from passing on a reply that has its calls under another key."""
    if "tool_calls" in reply:
        return
    rest = {key: value for key, value in reply.items() if key not in ("answer", "retrieval")}
    for key, value in rest.items():
        if has_unread_calls(str(key), _since_last_user(value)):
            why = f'the reply\'s "{key}" holds calls; list this turn\'s under "tool_calls"'
            reply.setdefault(UNSEEN_CALLS, why)


def _since_last_user(value: Any) -> Any:
    """Of a list of messages as plain data, those of this turn. Any other value, as it is."""
    if not isinstance(value, list):
        return value
    questions = [place for place, item in enumerate(value) if _is_question(item)]
    return value[max(questions, default=-1) + 1 :]


def _is_question(item: Any) -> bool:
    """A tool's result may come in the user's name too, but as a list of parts."""
    if not isinstance(item, dict):
        return False
    return item.get("role") == "user" and isinstance(item.get("content"), str)


def _declared(value: Any, fields: dict[str, Any]) -> dict[str, Any]:
    """A model's fields as it serialises them, but for an answer that is a framework's object."""
    if not is_model(value):
        return fields
    data: dict[str, Any] = value.model_dump()
    return data if _is_data(fields["answer"]) else data | {"answer": fields["answer"]}


def _own_keys(result: Any) -> dict[str, Any]:
    """The keys under which a result has its content, for evaluators that were written for them."""
    if isinstance(result, Mapping):
        return {key: value for key, value in result.items() if not str(key).startswith("__")}
    data = dumped(result) if is_model(result) else {}
    return {key: data[key] for key in ("content", "choices", "output") if key in data}


def _unwrapped(value: Any, asked: str | None) -> Any:
    """The value, with each of a framework's objects in it replaced by what that says."""
    if _is_data(value):
        return value
    if isinstance(value, Mapping):
        return {key: _unwrapped(item, asked) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_unwrapped(item, asked) for item in value]
    if is_langchain_message(value) and value.type not in ("ai", "AIMessageChunk"):
        return value.content
    if not _is_own(value) and (reply := read_framework_result(value, asked)) is not None:
        return _unwrapped(reply.mapping()["answer"], asked)
    fields = own_fields(value)
    if fields is None:
        return value
    if package_of(value) in _FRAMEWORKS and fields.keys() & _ENVELOPE:
        _refuse_envelope(value, fields)
    # Only what had to change is laid over the record's own way of serialising itself.
    changed = {name: _unwrapped(item, asked) for name, item in fields.items()}
    changed = {name: item for name, item in changed.items() if item is not fields[name]}
    data = value.model_dump() if is_model(value) else fields
    if not isinstance(data, dict):
        return data  # A root model, such as a list.
    return data | {name: item for name, item in changed.items() if name in data}


def _refuse_envelope(value: Any, fields: dict[str, Any]) -> None:
    if fields.keys() & _ENVELOPE or package_of(value) in _FRAMEWORKS:
        raise ValueError(
            f"{type(value).__name__} is not a known kind of reply; return a string, or a mapping "
            'with the text under "answer"'
        )


def _is_own(value: Any) -> bool:
    """Whether a value is the application's own data, however much it looks like a message."""
    if isinstance(value, Mapping):
        return _is_data(value.get("messages"))
    if isinstance(value, list | tuple):
        return all(map(_is_own, value))
    if is_langchain_message(value) or package_of(value) in _FRAMEWORKS:
        return False
    return isinstance(value, _PLAIN) or hasattr(value, "role")


def _is_anthropic_block(value: Any) -> bool:
    return package_of(value) == "anthropic" and type(value).__name__.endswith("Block")


def _is_any_message(value: Any) -> bool:
    if is_langchain_message(value):
        return True
    data = _json_or_none(value) if is_model(value) else value
    if not isinstance(data, dict) or not is_message(data):
        return False
    return "role" not in data or bool(data.keys() & {"content", "parts", "tool_calls"})


def _json_or_none(value: Any) -> Any:
    try:
        return dumped(value)
    except (TypeError, ValueError):
        return None


def _is_data(value: Any) -> bool:
    """Whether a value is made of JSON's own types alone."""
    if isinstance(value, dict):
        return all(map(_is_data, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_data, value))
    return isinstance(value, _PLAIN)
