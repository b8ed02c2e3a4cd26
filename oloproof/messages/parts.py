"""The table of the parts that a message's content may have, and of tool calls."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable
from typing import Any

import attrs

from oloproof.messages.fields import embedded_json, fields_of, inside, spelling, take, take_id
from oloproof.messages.records import Part, ToolResult, UnknownShape
from oloproof.messages.unread import (
    ARGUMENT_NAMES,
    check_rest,
    holds_call,
    is_bookkeeping,
    unknown_status,
)
from oloproof.model.conversation import NO_RESULT, CallStatus, ToolCall, as_text

_Fields = dict[str, Any]
_Reader = Callable[[Any], Part | None]
"""Reads one part. It gives None for a part that is not said to the user."""
_CALL_IDS = ("call_id", "tool_use_id", "tool_call_id", "id")
_RESULT_KEYS = ("content", "response", "result", "output")
_OPENAI_CALL = frozenset(("id", "type", "function"))  # The usual call, which needs no table.
_BESIDE_A_CALL = ("view", "context")  # Inspect's.
_STATUSES: dict[str, CallStatus] = {
    **dict.fromkeys(("", "ok", "success", "successful", "succeeded", "done", "finished"), "ok"),
    **dict.fromkeys(("complete", "completed", "executed", "approved"), "ok"),
    **dict.fromkeys(("in_progress", "calling", "running", "started"), "ok"),
    **dict.fromkeys(("error", "errored", "failed", "failure", "timeout", "incomplete"), "error"),
    **dict.fromkeys(("cancelled", "canceled", "interrupted", "retried", "skipped"), "error"),
    **dict.fromkeys(("fail", "timed_out", "exception", "aborted"), "error"),
    **dict.fromkeys(("pending", "pending_approval", "awaiting_approval"), "pending"),
    **dict.fromkeys(("denied", "rejected", "declined", "blocked"), "denied"),
}
# The Agents SDK's and LangChain's messages say what became of a call only in these fixed words.
_FRAMEWORKS_WORDS: dict[CallStatus, re.Pattern[str]] = {
    "denied": re.compile(r"Tool execution was not approved\.|User rejected the tool call for `"),
    "error": re.compile(
        r"An error occurred while running the tool|Error.*\n Please fix your mistakes\.$", re.DOTALL
    ),
}


# Calls and their results have much the same keys at every vendor.


def read_arguments(arguments: Any) -> Any:
    """Arguments as data. Malformed ones are the assistant's doing, and stay for evaluators."""
    if arguments is None or arguments == "":
        return {}
    return embedded_json(arguments)


def read_call(item: Any, *, keep_rest: bool = False) -> ToolCall:
    """An entry of a list of tool calls, in our form or any vendor's.

    With `keep_rest` it is an application's own, and its other keys are kept and not refused.
    """
    if not isinstance(item, dict):
        raise ValueError(f'a tool call needs a "name"; found {as_text(item):.200}')
    if not keep_rest and item.keys() == _OPENAI_CALL and type(function := item["function"]) is dict:
        name = function.get("name")
        if len(function) == 2 and isinstance(name, str) and "arguments" in function:
            return ToolCall(name, read_arguments(function["arguments"]), take_id({**item}, "id"))
    fields = fields_of(item)
    if not keep_rest:
        return _call(fields)
    # A status that we do not know stays among the other keys, where `why_unseen` finds it.
    is_known = not isinstance(word := fields.get("status"), str) or spelling(word) in _STATUSES
    unknown = {} if is_known else {"status": fields.pop("status")}
    call = _take_call(fields)
    fields |= unknown
    rest = {key: item[key] for key in item if key in _CALL_IDS or spelling(key) in fields}
    if "function" in item:
        rest.pop("type", None)  # It only said where the call's name and arguments are.
    result = None if "result" in item and not call.has_result else call.result
    return attrs.evolve(call, result=result, extra=rest)


def _call(fields: _Fields) -> ToolCall:
    names_arguments = not ARGUMENT_NAMES.isdisjoint(fields)
    call = _take_call(fields)
    owner = f'the call of "{call.name:.60}"'
    labels = check_rest(fields, owner, _BESIDE_A_CALL)
    if not (names_arguments or call.arguments) and dict in map(type, labels.values()):
        raise UnknownShape(f'{owner} has no "arguments"; found {list(labels)}')
    return call


def _take_call(fields: _Fields) -> ToolCall:
    """Take a call out of its fields, and leave in them what is no part of one."""
    for wrapper in ("function", "custom"):
        if isinstance(fields.get(wrapper), dict):
            fields |= fields_of(fields.pop(wrapper))
    name = take(fields, "tool_name", "name", "function", "tool")
    if not isinstance(name, str):
        raise ValueError(f'a tool call needs a "name"; found {as_text(fields):.200}')
    given = [fields.pop(key) for key in sorted(fields.keys() & ARGUMENT_NAMES)]
    arguments = [found for found in map(read_arguments, given) if found != {}] or [{}]
    if any(other != arguments[0] for other in arguments):
        raise UnknownShape(f'the call of "{name:.60}" has two different sets of arguments')
    # A hosted MCP call that was approved is the call that approval was asked for.
    call_id = take_id(fields, "approval_request_id", *_CALL_IDS)
    result = take(fields, "result", "output", "response")
    outcome = take_outcome(fields, NO_RESULT if result is None else result)
    waited = bool(fields.pop("waited_for_approval", False))
    return ToolCall(
        name, arguments[0], call_id, outcome.status, outcome.result, outcome.error, waited
    )


def take_outcome(fields: _Fields, result: Any) -> ToolResult:
    """Take what became of a call out of the fields beside its result."""
    error = take(fields, "error", "parse_error", "error_text") or None
    failed = take(fields, "is_error") or error or _is_flagged(fields)
    status = read_status(fields.pop("status") if isinstance(fields.get("status"), str) else "ok")
    if status == "ok" and failed:
        status = "error"
    if result is None and status != "ok":
        result = NO_RESULT  # Only a tool that worked can have returned None.
    status = _told_in(result) or status
    return ToolResult(result, status=status, error=None if error is True else error)


def _told_in(result: Any) -> CallStatus | None:
    """The status that a result states in a framework's fixed words, or as an MCP server does."""
    data = embedded_json(result) if isinstance(result, str) and '"isError"' in result else result
    if inside(data, "isError") is True:
        return "error"
    text = result if isinstance(result, str) else ""
    return next((status for status, words in _FRAMEWORKS_WORDS.items() if words.match(text)), None)


def _is_flagged(fields: _Fields) -> bool:
    """Whether an application marks a failure in its own way, as with `ok` or an HTTP status."""
    code = fields.get("status")
    is_false = any(fields.get(key) is False for key in ("success", "ok", "status"))
    return is_false or bool(fields.get("exception")) or (isinstance(code, int) and code >= 400)


def read_status(word: str) -> CallStatus:
    """A word that we do not know may mean a failure, so it is refused."""
    if spelling(word) not in _STATUSES:
        raise UnknownShape(unknown_status(word))
    return _STATUSES[spelling(word)]


def read_result(content: Any) -> Any:
    """What a tool returned: its text where it is made of text parts, and otherwise as it is."""
    parts = [content] if isinstance(content, dict) and "type" in content else content
    if not isinstance(parts, list) or not parts or not all(isinstance(p, dict) for p in parts):
        return content
    if len(parts) == 1 and parts[0].keys() == {"json"}:
        return parts[0]["json"]
    texts = [_result_text(part) for part in parts]
    return content if None in texts else "\n".join(map(str, texts))


def _result_text(part: _Fields) -> str | None:
    if part.get("type") in ("text", "input_text", "output_text") or part.keys() == {"text"}:
        key = "text" if "text" in part else "content"
        others = (name for name, value in part.items() if name != key and value is not None)
        if isinstance(part.get(key), str) and all(map(is_bookkeeping, others)):
            return str(part[key])
    return None


def take_result(fields: _Fields, content: Any, *id_keys: str) -> ToolResult:
    """Take a result's call and status out of the fields beside its content."""
    outcome = take_outcome(fields, read_result(content))
    call_id = take_id(fields, *id_keys)
    return attrs.evolve(outcome, id=call_id, name=take_id(fields, "name", "tool_name", "function"))


def _result(fields: _Fields) -> ToolResult:
    # OpenTelemetry has what a provider's own tool returned under the name of the part's type.
    content = take(fields, *_RESULT_KEYS, "tools", "server_tool_call_response")
    # Gemini puts a failure under `error`, and Anthropic gives a hosted tool's its own type.
    if isinstance(content, dict):
        is_gemini_error = content.keys() == {"error"} and content["error"]
        if is_gemini_error or str(content.get("type")).endswith("_tool_result_error"):
            fields["status"] = "error"
    result = take_result(fields, content, *_CALL_IDS)
    check_rest(fields, "a tool's result", ("acknowledged_safety_checks", "parts"))
    return result


def _server_call(fields: _Fields) -> ToolCall:
    """A call that the provider ran. OpenTelemetry has its arguments beside the tool's type."""
    if isinstance(details := fields.pop("server_tool_call", None), dict):
        arguments = {key: value for key, value in details.items() if key != "type"}
        fields.setdefault("name", details.get("type"))
        is_wrapped = arguments.keys() == {"arguments"}
        fields.setdefault("arguments", arguments["arguments"] if is_wrapped else arguments)
    return _call(fields)


def _hosted_call(fields: _Fields) -> ToolCall:
    """A tool that the Responses API has built in, which is named by the item's type."""
    name = spelling(fields.pop("type")).removesuffix("_call")
    call_id = take_id(fields, *_CALL_IDS)
    result = take(fields, "results", "outputs", "output", "result")
    if name == "image_generation" and result is not None:
        result = "[image]"
    status: CallStatus = "error" if fields.pop("status", None) in ("failed", "incomplete") else "ok"
    # Whatever else the item has says what was asked of the tool, so all of it is kept.
    action = take(fields, "action", "operation", "arguments")
    action = action if isinstance(action, dict) else {"action": action}
    fields |= {key: value for key, value in action.items() if value is not None}
    return ToolCall(name, fields, call_id, status, NO_RESULT if result is None else result)


# The other parts are text, stand for an attachment, or are not said to the user at all.


def _text(fields: _Fields) -> str:
    text = take(fields, "text", "content", "refusal")
    if isinstance(text, dict) and text.keys() <= {"value", "annotations"}:
        text = text.get("value")  # The Assistants API.
    if isinstance(text, dict | list) or (text is None and not all(map(is_bookkeeping, fields))):
        raise UnknownShape(f'a text part needs text as "text"; found {as_text(text or fields):.80}')
    check_rest(fields, "a text part", ("refusal",))
    return "" if text is None else as_text(text)


def _attachment(fields: _Fields) -> str:
    """Of an image or a file, text can hold only that there was one."""
    _unsaid(fields)
    return f"[{fields['type']}]".lower()


def _unsaid(fields: _Fields) -> None:
    """Pass over a part whose content is not said to the user, unless a call is inside it."""
    if holds_call({key: value for key, value in fields.items() if key not in ("tools", "tool")}):
        raise UnknownShape(f'a part of type "{fields["type"]}" holds a tool call')


def _readers(reader: _Reader, types: str) -> dict[str, _Reader]:
    return dict.fromkeys(types.split(), reader)


# Items that the Responses API lists beside messages, with no role of their own.
_ITEMS = {
    **_readers(_call, "function_call custom_tool_call mcp_call"),
    "mcp_approval_request": lambda fields: attrs.evolve(_call(fields), status="pending"),
    **_readers(_call, "tool_use server_tool_use mcp_tool_use"),  # Anthropic.
    "tool_call": _call,  # LangChain, OpenTelemetry, Vercel.
    "invalid_tool_call": lambda fields: _call(fields | {"is_error": True}),
    "server_tool_call": _server_call,
    **_readers(
        _hosted_call,
        """web_search_call file_search_call code_interpreter_call image_generation_call
        computer_call local_shell_call shell_call apply_patch_call tool_search_call
        clock_call video_metadata_call video_read_call program""",
    ),
    **_readers(
        _result,
        """function_call_output custom_tool_call_output computer_call_output
        local_shell_call_output shell_call_output apply_patch_call_output tool_search_output
        clock_call_output video_metadata_call_output video_read_call_output program_output
        tool_result mcp_tool_result web_search_tool_result web_fetch_tool_result
        code_execution_tool_result bash_code_execution_tool_result advisor_tool_result
        text_editor_code_execution_tool_result tool_search_tool_result
        tool_call_response server_tool_call_response server_tool_result""",
    ),
    **_readers(
        _unsaid,
        """thinking redacted_thinking reasoning reasoning_content compaction compaction_trigger
        mcp_list_tools mcp_approval_response mcp_tool_listing tool_addition tool_removal fallback
        reasoning_deadline current_time_reminder configuration_update""",
    ),
}
_ATTACHMENTS = """image image_url image_file input_image audio audio_url input_audio output_audio
    video video_url file input_file document document_url text_plain search_result container_upload
    media binary blob uri inline_data file_data"""
find_attachment = re.compile(rf"^\[({'|'.join(_ATTACHMENTS.split())})\]$", re.MULTILINE).search
"""Finds the line that stands for an image or a file in a message's text."""

_BY_TYPE = {
    **_ITEMS,
    **_readers(_text, "text input_text output_text refusal"),
    **_readers(_attachment, _ATTACHMENTS),
}


def _inner(reader: _Reader) -> _Reader:
    def read(value: Any) -> Part | None:
        if not isinstance(value, dict):
            raise ValueError(f"a part must hold an object; found {value!r:.80}")
        return reader(fields_of(value))

    return read


def _cited_text(fields: _Fields) -> str:
    return "".join(text for text in read_parts(fields.get("content", [])) if isinstance(text, str))


def _guarded_text(fields: _Fields) -> str:
    return "[image]" if "image" in fields else _text(fields_of(fields.get("text", {})))


# Gemini's and Bedrock's parts have no type. The one key that they set says what they are.
_BY_KEY: dict[str, _Reader] = {
    "text": lambda text: _text({"text": text}),
    "function_call": _inner(_call),
    "function_response": _inner(_result),
    "executable_code": _inner(lambda code: ToolCall("code_execution", code)),
    "code_execution_result": _inner(lambda found: ToolResult(found, name="code_execution")),
    "tool_call": _inner(lambda call: _call({"name": call.get("tool_type"), **call})),
    "tool_response": _inner(_result),
    "tool_use": _inner(_call),
    "tool_result": _inner(_result),
    "citations_content": _inner(_cited_text),
    "guard_content": _inner(_guarded_text),
    **_readers(lambda _: None, "reasoning_content cache_point tool_addition tool_removal"),
}
_ATTACHED = ("inline_data", "file_data", "image", "document", "video", "audio", "search_result")


def is_item(kind: Any) -> bool:
    """Whether a part of this type may stand by itself in a list of messages."""
    return isinstance(kind, str) and spelling(kind) in _ITEMS


def is_part(value: Any) -> bool:
    """Whether a value of unknown shape is one of the parts that name their type."""
    return isinstance(kind := inside(value, "type"), str) and spelling(kind) in _BY_TYPE


def _pieces(part: Any) -> list[Part | None]:
    if isinstance(part, str):
        return [part]
    if not isinstance(part, dict):
        raise UnknownShape(f"a part is text or an object; found {part!r:.80}")
    fields = fields_of(part)
    if "type" in fields:
        reader = _BY_TYPE.get(spelling(str(fields["type"])))
        if reader is None:
            raise UnknownShape(f'unknown type of part "{fields["type"]!s:.60}"')
        return [reader(fields)]
    if fields.get("thought") is True:
        fields.pop("text", None)
    known = [(key, fields.pop(key)) for key in list(fields) if key in _BY_KEY or key in _ATTACHED]
    pieces = [_BY_KEY[key](value) if key in _BY_KEY else f"[{key}]" for key, value in known]
    check_rest(fields, "a part")
    if not pieces and fields.keys() - {"thought", "thought_signature"}:
        raise UnknownShape(f"unknown kind of part, with the keys {list(fields)}")
    return pieces


def read_parts(content: list[Any], *, flowing: bool = False) -> list[Part]:
    """A message's parts, with neighbouring texts joined.

    Each text has a line to itself, unless the content is `flowing`, as a model's is. A model's
    text is split around its citations and between its words, in the middle of a sentence.
    """
    is_cited = any(
        isinstance(part, dict) and (part.get("citations") or "citationsContent" in part)
        for part in content
    )
    pieces = (piece for part in content for piece in _pieces(part) if piece is not None)
    found: list[Part] = []
    for is_text, run in itertools.groupby(pieces, lambda piece: isinstance(piece, str)):
        neighbours: list[Any] = list(run)
        found += [_joined(neighbours, flowing, is_cited)] if is_text else neighbours
    return found


def _joined(texts: list[str], flowing: bool, is_cited: bool) -> str:
    joined = texts[:1]
    for left, right in itertools.pairwise(texts):
        is_spaced = not left or not right or left[-1].isspace() or right[0].isspace()
        joined.append(right if flowing and (is_cited or is_spaced) else f"\n{right}")
    return "".join(joined)


def read_tools(definitions: Any) -> dict[str, Any] | None:
    """Any vendor's list of tools as `Conversation.tools`, or None if any of it cannot be read."""
    if isinstance(definitions, dict):
        are_schemas = all(isinstance(schema, dict | None) for schema in definitions.values())
        return dict(definitions) if are_schemas else None
    if not isinstance(definitions, list | tuple):
        return None
    tools: dict[str, Any] = {}
    for definition in definitions:
        if (found := _read_tool(embedded_json(definition))) is None:
            return None
        tools |= found
    return tools


def _read_tool(definition: Any) -> dict[str, Any] | None:
    if not isinstance(definition, dict):
        return {definition: None} if isinstance(definition, str) else None
    fields = fields_of(definition)
    if "function_declarations" in fields:
        return read_tools(fields["function_declarations"])
    if isinstance(inner := take(fields, "function", "custom", "tool_spec"), dict):
        fields = fields_of(inner)
    # A hosted tool has only a type, and its calls may go by other names, as an MCP server's do.
    if not isinstance(name := fields.get("name"), str):
        return None
    schema = embedded_json(take(fields, "parameters", "input_schema", "parameters_json_schema"))
    if isinstance(schema, dict) and schema.keys() == {"json"}:  # Bedrock's.
        schema = schema["json"]
    if not isinstance(schema, dict):
        return {name: None}
    about = {"description": fields["description"]} if fields.get("description") else {}
    return {name: schema | about}
