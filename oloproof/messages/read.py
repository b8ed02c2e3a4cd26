"""Any vendor's message to ours: its role, its wrappers, and the keys that hold its content."""

from __future__ import annotations

import itertools
import re
from typing import Any

import attrs

from oloproof.messages.fields import as_list, fields_of, first, inside, spelling, take, take_id
from oloproof.messages.parts import (
    is_item,
    is_part,
    read_arguments,
    read_call,
    read_parts,
    read_status,
    take_result,
)
from oloproof.messages.records import Message, Part, ToolResult, UnknownShape, merge_calls, placed
from oloproof.messages.unread import check_rest, is_bookkeeping, labels_in
from oloproof.messages.usage import read_usage, usage_of
from oloproof.model.conversation import NO_RESULT, CallStatus, ToolCall, as_text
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

OUTPUT_TOOL = "final_result"
"""How the name begins of the tool that Pydantic AI makes up for a structured output."""

# These parts of Pydantic AI's requests are for the model, and say nothing of the conversation.
_FOR_THE_MODEL = ("retry-feedback", "retry-prompt", "instruction", "capability", "model-settings")
_VERCEL_UNSAID = ("step-start", "source", "data-", "reasoning")
_VERCEL_CALLS = ("tool-", "dynamic-tool")
_VERCEL_STATES: dict[str | None, CallStatus] = {
    **dict.fromkeys((None, "call", "input-available", "result", "output-available"), "ok"),
    # A call that was still being written when the message was saved never ran.
    **dict.fromkeys(("output-error", "input-streaming", "partial-call"), "error"),
    **dict.fromkeys(("approval-requested", "approval-responded"), "pending"),
    "output-denied": "denied",
}
_VERCEL_OUTPUTS: dict[str, CallStatus] = {
    **dict.fromkeys(("text", "json", "content"), "ok"),
    **dict.fromkeys(("error-text", "error-json"), "error"),
    "execution-denied": "denied",
}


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
    """One message of any vendor, as JSON data. Those of the two toolkits need `read_messages`."""
    if type(item) is dict and len(item) == 2 and type(text := item.get("content")) is str:
        role = item.get("role")
        if role in ("user", "assistant", "system"):  # Most messages are no more than this.
            return Message(role, [text])
    fields = _unwrapped(item)
    name = take(fields, "role", "from")
    if fields.get("type") == "mcp_approval_response":  # The user answers a hosted MCP call.
        approved = fields.get("approve") is True
        denial = ToolResult(id=take_id(fields, "approval_request_id"), status="denied")
        return Message("user", [] if approved else [denial], approval=approved)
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
        message = _spoken(role, fields)
    message.labels = labels_in(fields, "the message", ("tool_call_chunks",)) or None
    if not message.parts and isinstance(item, dict) and not _is_silent(item, role):
        raise UnknownShape(f'a message needs "content"; found keys {list(item)}')
    return message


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
    result = take_result(fields, content, "tool_call_id", "call_id", "tool_use_id")
    fields |= labels_in(_more_fields(fields), '"additional_kwargs"')
    return Message("tool", [result])


def _is_result(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    if is_item(part.get("type")):
        return _type_of(part).endswith(("result", "response", "output"))
    return any(spelling(key) in ("function_response", "tool_result") for key in part)


def _more_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Take out what LangChain kept of the vendor's own message, but for its private notes."""
    more = fields.pop("additional_kwargs", None) or {}
    if not isinstance(more, dict):
        raise ValueError(f'"additional_kwargs" must be an object; found {more!r:.80}')
    return fields_of({key: more[key] for key in more if not key.startswith(("__", "lc_"))})


def _spoken(role: str, fields: dict[str, Any]) -> Message:
    """A message from the user, the assistant or the system."""
    more = _more_fields(fields)
    for key in more.keys() & {"refusal", "audio"}:
        fields.setdefault(key, more.pop(key))
    content = as_list(fields.get("content"))
    refuses = fields.get("refusal") or any(_type_of(part) == "refusal" for part in content)
    is_sharegpt = "value" in fields
    parts = _content(role, fields)
    if role == "user":
        parts += [f"[{kind}]" for key, kind in _SENT_BESIDE.items() if fields.pop(key, None)]
    if is_sharegpt and role == "assistant":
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
        message.refusal = (message.text or "refusal") if refuses else None
        take(fields, "error")
    return message


def finish_reason_in(fields: dict[str, Any]) -> str | None:
    """Why a reply ended, from the keys of a message or a response. A failure gives `error`."""
    status = fields.get("status")
    if status in ("failed", "error") or fields.get("error") or fields.get("is_error"):
        return "error"
    if status == "incomplete":  # The Responses API gives the reason apart.
        return str(inside(fields.get("incomplete_details"), "reason") or status)
    reason = first(fields, "finish_reason", "stop_reason", "done_reason")
    return reason if isinstance(reason, str) else None


def _type_of(part: Any) -> str:
    return str(inside(part, "type"))


def _with_listed_calls(
    parts: list[Part], fields: dict[str, Any], more: dict[str, Any]
) -> list[Part]:
    """The parts with the calls that the message lists beside its content, each once.

    LangChain has a call up to three times: in the content, parsed, and as the vendor sent it.
    """
    is_summary = "tools_called" in fields or "mcp_tools_called" in fields
    in_content = len(parts)
    for source in (fields, more):
        listed = {key: map(read_call, as_list(source.pop(key, None) or [])) for key in _CALL_LISTS}
        # LangChain never runs a call whose arguments it could not parse.
        failed = [attrs.evolve(call, status="error") for call in listed.pop("invalid_tool_calls")]
        parts += merge_calls([parts], [*itertools.chain(*listed.values()), *failed])
    added = parts[in_content:]
    if added and (is_summary or all(isinstance(p, ToolCall) and p.has_result for p in added)):
        parts = added + parts[:in_content]  # These calls have run, so the text came after them.
    if more:
        parts += read_parts(as_list(more.pop("tool_outputs", [])))
        fields |= labels_in(more, '"additional_kwargs"')
    return parts


def _content(role: str, fields: dict[str, Any]) -> list[Part]:
    """Take a message's content out of its fields."""
    found = [fields.pop(key) for key in ("content", "parts") if key in fields]
    if not any(found) and "value" in fields:
        found.append(fields.pop("value"))
        fields.pop("text", None)  # ShareGPT's second rendering of the same message.
    if "text" in fields and (not any(found) or fields["text"] in found):
        found.append(fields.pop("text"))
    if "refusal" in fields:
        found.append(fields.pop("refusal"))
    if isinstance(audio := fields.pop("audio", None), dict):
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


# A message of Pydantic AI's or of Vercel's AI SDK may hold several sides of a conversation: a
# system prompt, a tool's result and the user's words, or a call and the user's approval of it.


def is_pydantic_step(item: Any) -> bool:
    return inside(item, "kind") in ("request", "response") and isinstance(item.get("parts"), list)


def read_pydantic_step(
    step: dict[str, Any], previous: Any = None, *, is_last: bool = False
) -> list[Message]:
    """A request to the model, or its response. `previous` is the step before it in a log."""
    parts = step["parts"]
    if not all(isinstance(part, dict) for part in parts):
        raise UnknownShape("each part of a Pydantic AI message must be an object")
    try:
        if step["kind"] == "response":
            return [_pydantic_response(step, is_last)]
        messages = [message for part in parts if (message := _pydantic_request(part))]
    except KeyError as error:
        raise UnknownShape(f"a part of a Pydantic AI message lacks {error}") from None
    if previous is None and step.get("instructions"):
        messages.insert(0, Message("system", [str(step["instructions"])]))
    # A run that begins with results and no words goes on from one that stopped for approval.
    is_new_run = is_pydantic_step(previous) and previous.get("run_id") != step.get("run_id")
    if is_new_run and messages and all(message.role == "tool" for message in messages):
        denied = any(part.get("outcome") == "denied" for part in parts)
        messages.insert(0, Message("user", [], approval=not denied))
    return messages


def _is_output(part: dict[str, Any]) -> bool:
    """A tool for an output that was given a name of its own may act, so it stays a call."""
    is_unnamed = str(part.get("tool_name")).startswith(OUTPUT_TOOL)
    return is_unnamed and part.get("tool_kind", "output") == "output"


def _pydantic_request(part: dict[str, Any]) -> Message | None:
    kind = str(part["part_kind"])
    if part.get("tool_name"):
        return None if _is_output(part) else Message("tool", [_pydantic_result(part)])
    if kind == "system-prompt":
        return Message("system", [str(part["content"])])
    if kind == "user-prompt":
        content = [_pydantic_content(item) for item in as_list(part["content"])]
        return Message("user", read_parts(list(filter(None, content))))
    if kind == "speech":
        return Message("user", [part.get("transcript") or "[audio]"])
    if kind.startswith(_FOR_THE_MODEL) or kind.endswith("-delta"):
        return None
    raise UnknownShape(f'Pydantic AI\'s request has the unknown part "{kind:.60}"')


def _pydantic_content(item: Any) -> Any:
    """One item of the user's prompt, as a part that has a type."""
    if not isinstance(item, dict):
        return item
    if item.get("kind") in ("text-content", "cache-point"):
        return item.get("content")
    return {"type": "image" if "image" in f"{item.get('kind')}{item.get('media_type')}" else "file"}


def _pydantic_response(step: dict[str, Any], is_last: bool) -> Message:
    message = Message("assistant", [], usage_of(step.get("usage"), step.get("model_name")))
    is_whole = step.get("state") not in ("incomplete", "interrupted")
    message.finish_reason = take_id({**step}, "finish_reason") if is_whole else "incomplete"
    for part in step["parts"]:
        kind = part["part_kind"]
        if kind == "text":
            message.parts.append(str(part["content"]))
        elif kind == "tool-call" and _is_output(part):
            message.structured = read_arguments(part.get("args"))
        elif kind in ("tool-call", "builtin-tool-call"):
            # A log has a return for every call that ran, so one at its very end still waits.
            status: CallStatus = "pending" if is_last and kind == "tool-call" else "ok"
            message.parts.append(_toolkit_call(part, part["tool_name"], status))
        elif kind == "builtin-tool-return":
            message.parts.append(_pydantic_result(part))
        elif kind == "speech":
            message.parts.append(part.get("transcript") or "[audio]")
        elif kind == "file":
            message.parts.append("[file]")
        elif kind not in ("thinking", "compaction"):
            raise UnknownShape(f'Pydantic AI\'s response has the unknown part "{kind!s:.60}"')
    return message


def _pydantic_result(part: dict[str, Any]) -> ToolResult:
    outcome = "retried" if part["part_kind"] == "retry-prompt" else part.get("outcome")
    return _toolkit_result(part, part.get("content"), read_status(str(outcome or "success")))


def _toolkit_call(part: dict[str, Any], name: Any, status: CallStatus = "ok") -> ToolCall:
    """A call out of a part of either toolkit. The part's other keys are the toolkit's own notes."""
    arguments = take(fields_of(part), "args", "input", "raw_input")
    call = read_call({"name": name, "arguments": arguments, "id": part.get("tool_call_id")})
    return attrs.evolve(call, status=status)


def _toolkit_result(part: dict[str, Any], result: Any, status: CallStatus) -> ToolResult:
    fields = {**part}
    return ToolResult(result, take_id(fields, "tool_call_id"), take_id(fields, "tool_name"), status)


def is_vercel_message(item: Any) -> bool:
    """Whether a message has a part that only the AI SDK writes. Others are like a vendor's."""
    if not isinstance(item, dict) or "role" not in item:
        return False
    parts = item.get("parts") or item.get("content")
    own = (*_VERCEL_CALLS, "step-start", "source-", "data-")
    objects = [part for part in as_list(parts) if isinstance(part, dict)]
    has_own = any("state" in part or _type_of(part).startswith(own) for part in objects)
    return has_own or "toolInvocations" in item


def read_vercel_message(item: dict[str, Any]) -> list[Message]:
    """A `UIMessage` or a `ModelMessage`, cut in two at each approval that it records."""
    fields = fields_of(item)
    role = fields.pop("role", None)
    if role not in ("user", "assistant", "system", "tool"):
        raise UnknownShape(f'unknown role "{role!s:.40}"')
    # Version 4 has the text and the calls a second time, beside the parts.
    content = as_list(fields.pop("content", []))
    listed = as_list(fields.pop("tool_invocations", []))
    invocations = [{"type": "tool-invocation", "toolInvocation": one} for one in listed]
    parts = as_list(fields.pop("parts", None) or invocations + content)
    parts += [{"type": "file"} for _ in fields.pop("experimental_attachments", ())]
    check_rest(fields, "the message")
    messages = [Message(role, [])]
    answered: list[Message] = []
    """The user's approval and the results after it, which wait for the end of the model's step."""
    for part in parts:
        part = fields_of(part if isinstance(part, dict) else {"type": "text", "text": part})
        kind = str(part.get("type"))
        if answered and not kind.startswith(_VERCEL_CALLS):
            messages += answered
            answered = []
        if kind == "tool-approval-response":
            messages += [Message("user", [], approval=part.get("approved") is True)]
            messages += [Message(role, [])]
        elif isinstance(approved := inside(part.get("approval"), "approved"), bool):
            call = read_vercel_call(part)
            messages[-1].parts.append(ToolCall(call.name, call.arguments, call.id, "pending"))
            answered = answered or [Message("user", [], approval=approved), Message(role, [])]
            answered[1].parts.append(ToolResult(call.result, call.id, status=call.status))
        else:
            messages[-1].parts += _vercel_part(part, kind)
            if part.get("state") == "streaming":  # It was saved after the user pressed stop.
                messages[-1].finish_reason = "incomplete"
    return messages + answered


def _vercel_part(part: dict[str, Any], kind: str) -> list[Part]:
    if kind.startswith(_VERCEL_UNSAID):
        return []
    if kind == "tool-approval-request":
        return [_toolkit_result(part, NO_RESULT, "pending")]
    if kind == "tool-result" and "state" not in part:
        return [_vercel_result(part)]
    if kind.startswith(_VERCEL_CALLS):
        return [read_vercel_call(part)]
    return read_parts([{"type": kind, "text": part.get("text")} if kind == "text" else part])


def read_vercel_call(part: dict[str, Any]) -> ToolCall:
    """A call, which in a `UIMessage` also has its state and its result."""
    part = fields_of(part.get("tool_invocation") or part)
    state = take_id(part, "state")
    if state not in _VERCEL_STATES:
        raise UnknownShape(f'a tool\'s part has the unknown state "{state!s:.40}"')
    status = _VERCEL_STATES[state]
    if status == "pending" and inside(part.get("approval"), "approved") is False:
        status = "denied"
    name = part.get("tool_name") or str(part.get("type")).removeprefix("tool-")
    call = _toolkit_call(part, name, status)
    if state in ("output-available", "result"):
        return attrs.evolve(call, result=take(part, "output", "result"))
    return attrs.evolve(call, result=part.get("error_text", NO_RESULT))


def _vercel_result(part: dict[str, Any]) -> ToolResult:
    output = take(part, "output", "result")
    status: CallStatus = "error" if part.get("is_error") else "ok"
    if _type_of(output) in _VERCEL_OUTPUTS:
        status = _VERCEL_OUTPUTS[output["type"]]
        output = output.get("value", output.get("reason", NO_RESULT))
    return _toolkit_result(part, output, status)
