"""The messages of Pydantic AI and of Vercel's AI SDK, as JSON data.

Unlike a vendor's, one of theirs may hold several sides of a conversation: a system prompt, a
tool's result and the user's words, or a call together with the user's approval of it.
"""

from __future__ import annotations

from typing import Any

import attrs

from oloproof.messages.fields import as_list, fields_of, take, take_id
from oloproof.messages.parts import read_arguments, read_call, read_parts, read_status
from oloproof.messages.records import Message, Part, ToolResult, UnknownShape
from oloproof.messages.unread import check_rest
from oloproof.messages.usage import usage_of
from oloproof.model.conversation import NO_RESULT, CallStatus, ToolCall

OUTPUT_TOOL = "final_result"
"""How the name begins of the tool that Pydantic AI makes up for a structured output."""

# These parts of a request are addressed to the model, and say nothing of the conversation.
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
    "text": "ok",
    "json": "ok",
    "content": "ok",
    "error-text": "error",
    "error-json": "error",
    "execution-denied": "denied",
}


def is_pydantic_step(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    return item.get("kind") in ("request", "response") and isinstance(item.get("parts"), list)


def read_pydantic_step(
    step: dict[str, Any], previous: Any = None, *, is_last: bool = False
) -> list[Message]:
    """A request to the model, or its response. `previous` is the step before it in a log."""
    parts = step["parts"]
    if not all(isinstance(part, dict) and "part_kind" in part for part in parts):
        raise UnknownShape('each part of a Pydantic AI message needs "part_kind"')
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
    if item.get("kind") == "cache-point":
        return None
    if item.get("kind") == "text-content":
        return item["content"]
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
    return "toolInvocations" in item or any(
        "state" in part or str(part.get("type")).startswith(own)
        for part in as_list(parts)
        if isinstance(part, dict)
    )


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
        elif isinstance(approved := _users_answer(part), bool):
            call = read_vercel_call(part)
            messages[-1].parts.append(ToolCall(call.name, call.arguments, call.id, "pending"))
            answered = answered or [Message("user", [], approval=approved), Message(role, [])]
            answered[1].parts.append(ToolResult(call.result, call.id, status=call.status))
        else:
            messages[-1].parts += _vercel_part(part, kind)
            if part.get("state") == "streaming":  # It was saved after the user pressed stop.
                messages[-1].finish_reason = "incomplete"
    return messages + answered


def _users_answer(part: dict[str, Any]) -> Any:
    approval = part.get("approval")
    return approval.get("approved") if isinstance(approval, dict) else None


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
    if status == "pending" and _users_answer(part) is False:
        status = "denied"
    name = part.get("tool_name") or str(part.get("type")).removeprefix("tool-")
    call = _toolkit_call(part, name, status)
    if state in ("output-available", "result"):
        return attrs.evolve(call, result=take(part, "output", "result"))
    return attrs.evolve(call, result=part.get("error_text", NO_RESULT))


def _vercel_result(part: dict[str, Any]) -> ToolResult:
    output = take(part, "output", "result")
    status: CallStatus = "error" if part.get("is_error") else "ok"
    if isinstance(output, dict) and str(output.get("type")) in _VERCEL_OUTPUTS:
        status = _VERCEL_OUTPUTS[output["type"]]
        output = output.get("value", output.get("reason", NO_RESULT))
    return _toolkit_result(part, output, status)
