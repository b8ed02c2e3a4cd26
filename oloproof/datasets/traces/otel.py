"""OpenTelemetry's spans: as OTLP JSON, as a flat list, or as Jaeger writes them.

Their attributes may follow the conventions of GenAI, OpenInference, OpenLLMetry or Google ADK.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import Any

from oloproof.datasets.native import read_number
from oloproof.datasets.protocol import Row
from oloproof.datasets.traces import TraceFormat
from oloproof.datasets.traces.spans import KINDS, Kind, Span, find_pause, parsed_if_json
from oloproof.messages.fields import as_list, embedded_json, first, inside
from oloproof.messages.parts import is_item
from oloproof.messages.read import is_message, read_messages
from oloproof.messages.records import ToolResult, calls_in
from oloproof.messages.usage import read_usage
from oloproof.model.words import some

_Attributes = dict[str, Any]

_SCOPES = ("scopeSpans", "scope_spans", "instrumentationLibrarySpans")
_SESSIONS = (
    *("gen_ai.conversation.id", "session.id", "traceloop.association.properties.session_id"),
    *("gcp.vertex.agent.session_id", "langfuse.session.id"),
)
_KINDS = {
    **KINDS,
    **dict.fromkeys(("chat", "text_completion", "generate_content"), Kind.MODEL),
    **dict.fromkeys(("execute_tool", "agent_handoff"), Kind.TOOL),
    **dict.fromkeys(("retrieval", "vector_db_retrieve"), Kind.RETRIEVER),
    "embeddings": Kind.ASIDE,
}
_KIND_KEYS = ("openinference.span.kind", "gen_ai.operation.name", "llm.request.type")
_TOOL_NAMES = ("gen_ai.tool.name", "tool.name", "ai.toolCall.name")
_TOOL_INPUTS = (
    *("gen_ai.tool.call.arguments", "input.value", "traceloop.entity.input"),
    *("gcp.vertex.agent.tool_call_args", "ai.toolCall.args", "tool_arguments"),
)
_TOOL_OUTPUTS = (
    *("gen_ai.tool.call.result", "output.value", "traceloop.entity.output"),
    *("gcp.vertex.agent.tool_response", "ai.toolCall.result", "tool_response"),
)
_CALL_IDS = (
    *("gen_ai.tool.call.id", "tool_call.id", "tool.id", "ai.toolCall.id"),
    "traceloop.association.properties.lc_tool_call_id",
)
# The plain names of the counts are those that `read_usage` knows.
_COUNTS = {
    "input": ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt"),
    "output": (
        *("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens"),
        "llm.token_count.completion",
    ),
    "total": ("gen_ai.usage.total_tokens", "llm.token_count.total"),
    "cost": ("llm.cost.total", "gen_ai.usage.cost", "operation.cost"),
}
_SENT = ("llm.input_messages.", "gen_ai.prompt.")
_RETURNED = ("llm.output_messages.", "gen_ai.completion.")
_MODEL_SIGNS = ("gen_ai.output.messages", "gen_ai.prompt.0.role", "gen_ai.request.model")
_MAY_HOLD_TEXT = re.compile(
    r"(messages?|prompt|completion|request|response|input|output|choice|content|text)$", re.I
)
_CAPTURE_OFF = (
    "its spans hold no message text, because content capture was off; record with "
    "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=span_only and "
    "OTEL_SEMCONV_STABILITY_OPT_IN=gen_ai_latest_experimental"
)
_CUT_SHORT = (
    "{} is not valid JSON; if it was cut short, raise OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT where it "
    "is recorded"
)


class OpenTelemetry(TraceFormat):
    """An OTLP envelope, or one span with its attributes."""

    name = "opentelemetry"

    def claims(self, row: Row) -> bool:
        if row.has_own_keys:
            return False
        if "attributes" in row:
            return not row.keys().isdisjoint(("span_id", "spanId", "context"))
        return isinstance(_batches(row), list)

    def spans(self, row: Row) -> Iterator[Span]:
        if "attributes" in row:
            yield _span(row, {}, row.where)
        for batch in _batches(row) or ():
            resource = _plain((batch.get("resource") or {}).get("attributes"))
            for scope in first(batch, *_SCOPES) or ():
                yield from (_span(span, resource, row.where) for span in scope.get("spans") or ())


def _batches(row: dict[str, Any]) -> Any:
    """The batches of an envelope, which the APIs of Jaeger and Tempo put under one more key."""
    inner = row.get("result") or row.get("trace")
    envelope = inner if isinstance(inner, dict) else row
    return first(envelope, "resourceSpans", "resource_spans", "batches")


class Jaeger(TraceFormat):
    """A trace as Jaeger's UI downloads it and its HTTP API gives it, or one of its spans."""

    name = "jaeger"

    def claims(self, row: Row) -> bool:
        return "traceID" in row and ("spans" in row or "operationName" in row)

    def spans(self, row: Row) -> Iterator[Span]:
        processes = row.get("processes") or {}
        for span in row.get("spans", [row]):
            process = span.get("process") or processes.get(span.get("processID")) or {}
            yield _span(_from_jaeger(span), _plain(process.get("tags")), row.where)


def _from_jaeger(span: dict[str, Any]) -> dict[str, Any]:
    """The span as OpenTelemetry has it. Jaeger counts microseconds, and keeps a status in tags."""
    tags = _plain(span.get("tags"))
    has_failed = tags.get("error") in (True, "true") or tags.get("otel.status_code") == "ERROR"
    references = sorted(span.get("references") or (), key=lambda r: r.get("refType") != "CHILD_OF")
    parents = [one["spanID"] for one in references if one.get("traceID") == span["traceID"]]
    start = read_number(span["startTime"], "startTime") * 1000
    logs = [_plain(log.get("fields")) for log in span.get("logs") or ()]
    return {
        "trace_id": span["traceID"],
        "span_id": span["spanID"],
        "parent_span_id": parents[0] if parents else span.get("parentSpanID"),
        "name": span.get("operationName"),
        "start_time": start,
        "end_time": start + read_number(span.get("duration") or 0, "duration") * 1000,
        "status": {"code": 2 if has_failed else 0, "message": tags.get("otel.status_description")},
        "attributes": tags,
        "events": [{"name": log.pop("event", None), "attributes": log} for log in logs],
    }


def _plain(attributes: Any) -> _Attributes:
    """Attributes as a mapping, which OTLP and Jaeger write as a list of keys and values."""
    if isinstance(attributes, dict):
        return attributes
    return {pair["key"]: _value(pair.get("value")) for pair in attributes or ()}


def _value(typed: Any) -> Any:
    """OTLP's `{"stringValue": ...}` and its kin as plain data."""
    if not isinstance(typed, dict):
        return typed
    for kind, value in typed.items():
        if kind.startswith("array"):
            return [_value(item) for item in value.get("values", ())]
        if kind.startswith("kvlist"):
            return _plain(value.get("values"))
        return int(value) if kind.startswith("int") else value
    return None


def _span(data: dict[str, Any], resource: _Attributes, where: str) -> Span:
    """One span, whose session may be an attribute of its `resource`."""
    found = _plain(data.get("attributes"))
    events = first(data, "events", "span_events") or ()
    for event in events:
        found = _plain(event.get("attributes")) | found  # The messages may be on an event instead.
    ids = {**(data.get("context") or {}), **data}
    trace_id = first(ids, "traceId", "trace_id")
    span_id = first(ids, "spanId", "span_id")
    start = first(data, "startTimeUnixNano", "start_time_unix_nano", "start_time")
    if None in (trace_id, span_id, start):
        raise ValueError(f"a span needs a trace id, its own id and a start; its keys: {list(data)}")
    span = Span(
        where=where,
        trace_id=trace_id,
        id=span_id,
        parent=first(data, "parentSpanId", "parent_span_id", "parent_id"),
        session=first(found if first(found, *_SESSIONS) is not None else resource, *_SESSIONS),
        start=start,
        end=first(data, "endTimeUnixNano", "end_time_unix_nano", "end_time"),
        kind=_kind(found),
        name=data.get("name"),
        error=_error(data, found),
        call_id=first(found, *_CALL_IDS),
    )
    if span.kind is Kind.TOOL:
        _fill_in_tool(span, found)
    elif span.kind is Kind.RETRIEVER:
        _fill_in_retriever(span, found)
    elif span.kind is not Kind.ASIDE:
        _fill_in_messages(span, found)
        if span.inputs is None or span.outputs is None:
            span.gap = span.gap or _gap(span, found, events)
        if span.kind is Kind.MODEL or "llm.token_count.prompt" in found:
            _fill_in_model(span, found)
    return span


def _error(span: dict[str, Any], found: _Attributes) -> str | None:
    """What went wrong. A pause is given too, even where the span's status is OK."""
    kind = str(first(found, "exception.type", "error.type"))
    if find_pause(kind):
        return kind
    status = span.get("status")
    status = status if isinstance(status, dict) else {"code": status or span.get("status_code")}
    code = str(first(status, "code", "status_code")).upper()
    if code != "2" and not code.endswith("ERROR") and "error.type" not in found:
        return None
    why = first(status, "message", "description")
    return str(why or first(found, "exception.message", "error.type") or "error")


def _kind(found: _Attributes) -> Kind:
    if (word := first(found, *_KIND_KEYS)) is not None:
        return _KINDS.get(str(word).lower(), Kind.OTHER)
    if found.get("traceloop.span.kind") == "tool" or first(found, *_TOOL_NAMES):
        return Kind.TOOL
    return Kind.MODEL if first(found, *_MODEL_SIGNS, "gcp.vertex.agent.llm_request") else Kind.OTHER


def _fill_in_tool(span: Span, found: _Attributes) -> None:
    tool = first(found, *_TOOL_NAMES, "traceloop.entity.name")
    if tool is None and span.name.startswith("handoff to "):
        span.hand_off(span.name.removeprefix("handoff to "))
    elif "gen_ai.handoff.to_agent" in found:
        span.hand_off(found["gen_ai.handoff.to_agent"])
    elif tool == "(merged tools)":  # ADK's summary of parallel calls, which have their own spans.
        span.kind = Kind.OTHER
    else:
        span.name = str(tool or span.name)
        span.inputs = embedded_json(first(found, *_TOOL_INPUTS))
        span.outputs = first(found, *_TOOL_OUTPUTS)
        # The other attributes have the result inside the framework's own wrapping.
        span.is_secondary = first(found, "gen_ai.tool.call.result", "output.value") is None


def _fill_in_retriever(span: Span, found: _Attributes) -> None:
    query = first(found, "gen_ai.retrieval.query.text", "input.value", "traceloop.entity.input")
    span.inputs = parsed_if_json(query)
    documents = [
        {**document, "metadata": embedded_json(document.get("metadata"))}
        for document in _numbered(found, "retrieval.documents.")
    ]
    listed = first(found, "gen_ai.retrieval.documents", "output.value", "traceloop.entity.output")
    span.outputs = documents or embedded_json(listed)


def _fill_in_messages(span: Span, found: _Attributes) -> None:
    span.inputs = _inputs(span, found)
    span.outputs = _outputs(span, found)
    # A list of messages does not say which response it goes on from. The whole request does.
    whole = str(found.get("input.value"))
    if isinstance(span.inputs, list) and '"previous_response_id"' in whole:
        follows = inside(embedded_json(whole), "previous_response_id")
        span.inputs = {"messages": span.inputs, "previous_response_id": follows}
    if span.inputs is None and span.outputs is None:
        if request := found.get("gcp.vertex.agent.llm_request"):
            span.inputs = _adk_request(embedded_json(request))
            response = embedded_json(found.get("gcp.vertex.agent.llm_response"))
            span.outputs = inside(response, "content")
        else:
            span.inputs = parsed_if_json(found.get("traceloop.entity.input"))
            span.outputs = embedded_json(found.get("traceloop.entity.output"))
        span.is_secondary = True
    span.has_outputs = span.outputs is not None
    # Pydantic AI's run ends with these in place of an answer, when calls need approval.
    result = embedded_json(found.get("final_result"))
    if isinstance(result, dict) and result.keys() >= {"calls", "approvals"}:
        span.held = [ToolResult(id=call["tool_call_id"]) for call in result["approvals"]]
        span.is_paused = bool(span.held)


def _fill_in_model(span: Span, found: _Attributes) -> None:
    counts = {name: embedded_json(first(found, *keys)) for name, keys in _COUNTS.items()}
    model = first(found, "gen_ai.request.model", "llm.model_name", "gen_ai.response.model")
    span.usage = read_usage(counts, model)
    span.response_id = str(found.get("gen_ai.response.id") or inside(span.outputs, "id") or "")
    reasons = embedded_json(first(found, "gen_ai.response.finish_reasons", "llm.finish_reason"))
    span.finish_reason = str(as_list(reasons)[0]).lower() if reasons else None
    listed = _numbered(found, "llm.tools.", "llm.request.functions.")
    flat = [tool.get("tool.json_schema", tool) for tool in listed]
    span.offered = embedded_json(found.get("gen_ai.tool.definitions")) or flat


def _gap(span: Span, found: _Attributes, events: Any) -> str | None:
    """What may explain that a span has no input or no output."""
    read = ("input.value", "output.value", "gen_ai.input.messages", "gen_ai.output.messages")
    keys = [key for key, value in found.items() if isinstance(value, str)]
    unread = [key for key in keys if not key.startswith((*read, *_SENT, "exception."))]
    unread += [f"the event {first(event, 'name', 'event_name')}" for event in events]
    if with_text := dict.fromkeys(filter(_MAY_HOLD_TEXT.search, unread)):
        return f"these attributes are not read: {some(with_text)}"
    return _CAPTURE_OFF if span.kind is Kind.MODEL and span.inputs is None else None


def _inputs(span: Span, found: _Attributes) -> Any:
    """What a span was sent, from whichever of its attributes has the most of that."""
    if messages := _genai(found, "gen_ai.input.messages"):
        # A provider may take the instructions apart from the messages.
        instructions = embedded_json(found.get("gen_ai.system_instructions"))
        if instructions and isinstance(messages, list) and not _with_role(messages, "system"):
            return [{"role": "system", "parts": as_list(instructions)}, *messages]
        return messages
    flat = [_message(item, "user") for item in _numbered(found, *_SENT)]
    # The flattened list may be partial. A chain lists only its first message, and a span that has
    # reached its limit on attributes drops the earliest.
    has_start = "llm.input_messages.0.message.role" in found or "gen_ai.prompt.0.role" in found
    is_whole = has_start and all(message["content"] for message in _with_role(flat, "user"))
    if is_whole and span.kind is Kind.MODEL:
        return flat
    value = _whole_value(span, found, "input", is_needed=not is_whole)
    if not flat or span.gap or _holds_messages(value):
        return value
    return flat if is_whole or value is None else value


def _outputs(span: Span, found: _Attributes) -> Any:
    """What a span returned, from whichever of its attributes has the most of that."""
    if messages := _genai(found, "gen_ai.output.messages"):
        are_choices = span.kind is Kind.MODEL and _are_choices(messages, found)
        return messages[:1] if are_choices else messages
    flat = [_message(item, "assistant") for item in _numbered(found, *_RETURNED)]
    value = _whole_value(span, found, "output", is_needed=not flat)
    fields = value if isinstance(value, dict) else {}
    # The vendor's own response has everything. The list leaves out the tools that a vendor hosts.
    is_vendors = is_message(fields) or fields.get("object") == "response" or "candidates" in fields
    if is_vendors or not flat:
        return value
    if "choices" in fields:
        return flat[:1]  # The others are alternatives.
    if span.kind is not Kind.MODEL and value is not None and not any(m["content"] for m in flat):
        return {"answer": value, "messages": flat}
    return flat


def _whole_value(span: Span, found: _Attributes, side: str, *, is_needed: bool) -> Any:
    """OpenInference's record of a whole input or output. None if it is absent or cut short."""
    value = found.get(f"{side}.value")
    kind = found.get(f"{side}.mime_type")
    data = value if kind == "text/plain" else parsed_if_json(value)
    if data is not value or kind != "application/json" or not str(value).startswith(("{", "[")):
        return data
    if is_needed:
        span.gap = _CUT_SHORT.format(f"{side}.value")
        span.is_damaged = span.kind is Kind.MODEL or span.parent is None
    return None


def _holds_messages(value: Any) -> bool:
    if isinstance(value, dict):
        value = first(value, "messages", "input", "contents")
    while isinstance(value, list) and len(value) == 1 and not is_message(value[0]):
        value = value[0]
    return isinstance(value, list) and any(map(is_message, value))


def _with_role(messages: Any, role: str) -> list[dict[str, Any]]:
    return [one for one in as_list(messages) if inside(one, "role") == role]


def _genai(found: _Attributes, key: str) -> Any:
    """The messages in one of the GenAI conventions' two attributes for them."""
    messages = embedded_json(found.get(key) or None)
    if isinstance(messages, str):
        raise ValueError(_CUT_SHORT.format(key))
    for message in _with_role(messages, "assistant"):
        if isinstance(message.get("parts"), list):
            message["parts"] = list(map(_out_of_text, message["parts"]))
    return messages


def _out_of_text(part: Any) -> Any:
    """OpenLLMetry writes a thought or a call that it does not know as a text part, in JSON."""
    item = embedded_json(part.get("content")) if inside(part, "type") == "text" else None
    return item if is_item(inside(item, "type")) else part


def _are_choices(messages: Any, found: _Attributes) -> bool:
    """Whether a model's output messages are alternatives, as the conventions say that they are.

    Some instrumentation splits one reply into several messages. So where nothing says that several
    choices were asked for, messages are never dropped with a call in them.
    """
    if not isinstance(messages, list) or len(messages) < 2:
        return False
    if found.get("gen_ai.request.choice.count") not in (None, 1):
        return True
    if not all(inside(message, "finish_reason") for message in messages):
        return False
    replies = read_messages(messages)
    return bool(replies[0].text) and not calls_in(replies)


def _adk_request(request: Any) -> list[Any] | None:
    if not inside(request, "contents"):
        return None
    # ADK passes on what other agents said and did as messages in the user's name.
    return [
        content
        for content in request["contents"]
        if (content.get("parts") or [{}])[0].get("text") != "For context:"
    ]


def _numbered(flat: _Attributes, *prefixes: str) -> list[dict[str, Any]]:
    """The list that was flattened to `prefix.0.key` and so on, under the first prefix with one."""
    keys = [key for key in flat if key.startswith(prefixes)]
    items: dict[int, dict[str, Any]] = {}
    for prefix in prefixes:
        for key in keys:
            number, _, rest = key.removeprefix(prefix).partition(".")
            if number.isdecimal():
                items.setdefault(int(number), {})[_unwrapped(rest)] = flat[key]
        if items:
            break
    return [items[number] for number in sorted(items)]


@functools.lru_cache(maxsize=4096)
def _unwrapped(key: str) -> str:
    for wrapper in ("message.", "message_content.", "tool_call.", "function.", "document."):
        key = key.removeprefix(wrapper)
    return key


def _message(flat: dict[str, Any], role: str) -> dict[str, Any]:
    """A flattened message. Keys that are not known here are left for the strict reader to judge."""
    if flat.keys() == {"role", "content"} and not str(flat["content"]).startswith("["):
        return flat
    lists = ("contents.", "content.", "tool_calls.", "function_call", "content_filter_results")
    message = {key: value for key, value in flat.items() if not key.startswith(lists)}
    parts = [part.get("", part) for part in _numbered(flat, "content.")]
    parts += _numbered(flat, "contents.")
    content = flat.get("content")
    if parts and not content:
        content = parts
    if isinstance(content, str) and content.startswith('[{"'):
        data = embedded_json(content)  # OpenLLMetry writes a list of parts as JSON.
        if isinstance(data, list) and all(isinstance(p, dict) and "type" in p for p in data):
            content = data
    calls = _numbered(flat, "tool_calls.")
    if name := first(flat, "function_call_name", "function_call.name"):
        arguments = first(flat, "function_call_arguments_json", "function_call.arguments")
        calls.append({"name": name, "arguments": arguments})
    role = flat.get("role", role)
    if role == "user" and flat.get("tool_call_id"):
        role = "tool"
    return {**message, "role": role, "content": content, "tool_calls": calls}
