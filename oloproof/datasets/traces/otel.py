"""OpenTelemetry's spans: as OTLP JSON, as a flat list, or as Jaeger writes them.

Their attributes may follow the conventions of GenAI, OpenInference, OpenLLMetry or Google ADK.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import Any

from oloproof.datasets.native import read_id, read_number
from oloproof.datasets.protocol import Row
from oloproof.datasets.traces import TraceFormat
from oloproof.datasets.traces.spans import (
    Kind,
    Span,
    handoff_tool,
    is_no_failure,
    nanoseconds,
    parsed_if_json,
)
from oloproof.messages import ToolResult, is_message, read_messages, read_usage
from oloproof.messages.fields import as_list, embedded_json, first
from oloproof.messages.parts import is_item
from oloproof.model.words import some

_ENVELOPES = ("resourceSpans", "resource_spans", "batches")
_SPAN_IDS = ("span_id", "spanId", "context")
_SCOPES = ("scopeSpans", "scope_spans", "instrumentationLibrarySpans")
_SESSIONS = (
    *("gen_ai.conversation.id", "session.id", "traceloop.association.properties.session_id"),
    *("gcp.vertex.agent.session_id", "langfuse.session.id"),
)
_KINDS = {
    **dict.fromkeys(("llm", "chat", "text_completion", "generate_content"), Kind.MODEL),
    **dict.fromkeys(("tool", "execute_tool", "agent_handoff"), Kind.TOOL),
    **dict.fromkeys(("retriever", "retrieval", "vector_db_retrieve"), Kind.RETRIEVER),
    **dict.fromkeys(("embedding", "embeddings", "reranker", "guardrail", "evaluator"), Kind.ASIDE),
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
_FLATTENED = ("llm.input_messages.", "llm.output_messages.", "gen_ai.prompt.", "gen_ai.completion.")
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
            return not row.keys().isdisjoint(_SPAN_IDS)
        return isinstance(_batches(row), list)

    def spans(self, row: Row) -> Iterator[Span]:
        if "attributes" in row:
            yield _span(row, {}, row.where)
        for batch in _batches(row) or ():
            resource = _attributes(batch.get("resource") or {})
            for scope in first(batch, *_SCOPES) or ():
                yield from (_span(span, resource, row.where) for span in scope.get("spans") or ())


def _batches(row: dict[str, Any]) -> Any:
    """The batches of an envelope, which the APIs of Jaeger and Tempo put under one more key."""
    inner = row.get("result") or row.get("trace")
    return first(inner if isinstance(inner, dict) else row, *_ENVELOPES)


class Jaeger(TraceFormat):
    """A trace as Jaeger's UI downloads it and its HTTP API gives it, or one of its spans."""

    name = "jaeger"

    def claims(self, row: Row) -> bool:
        return "traceID" in row and ("spans" in row or "operationName" in row)

    def spans(self, row: Row) -> Iterator[Span]:
        processes = row.get("processes") or {}
        for span in row.get("spans", [row]):
            process = span.get("process") or processes.get(span.get("processID")) or {}
            yield _span(_from_jaeger(span), _tags(process.get("tags")), row.where)


def _from_jaeger(span: dict[str, Any]) -> dict[str, Any]:
    """The span as OpenTelemetry has it. Jaeger counts microseconds, and keeps a status in tags."""
    tags = _tags(span.get("tags"))
    has_failed = tags.get("error") in (True, "true") or tags.get("otel.status_code") == "ERROR"
    references = sorted(span.get("references") or (), key=lambda r: r.get("refType") != "CHILD_OF")
    parents = [one["spanID"] for one in references if one.get("traceID") == span["traceID"]]
    start = read_number(span["startTime"], "startTime") * 1000
    logs = [_tags(log.get("fields")) for log in span.get("logs") or ()]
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


def _tags(tags: list[dict[str, Any]] | None) -> dict[str, Any]:
    return {tag["key"]: tag.get("value") for tag in tags or ()}


def _span(span: dict[str, Any], resource: dict[str, Any], where: str) -> Span:
    """One span, whose session may be an attribute of its `resource`."""
    found = _attributes(span)
    if first(found, *_SESSIONS) is None:
        found = found | {key: resource[key] for key in _SESSIONS if key in resource}
    events = first(span, "events", "span_events") or ()
    for event in events:
        found = _attributes(event) | found  # The messages may be on an event instead.
    ids = {**(span.get("context") or {}), **span}
    trace_id = first(ids, "traceId", "trace_id")
    span_id = first(ids, "spanId", "span_id")
    start = first(span, "startTimeUnixNano", "start_time_unix_nano", "start_time")
    if trace_id is None or span_id is None or start is None:
        raise ValueError(
            f"a span needs a trace id, its own id and a start; found keys {list(span)}"
        )
    end = first(span, "endTimeUnixNano", "end_time_unix_nano", "end_time")
    parent = first(span, "parentSpanId", "parent_span_id", "parent_id")
    read = Span(
        where=where,
        trace_id=str(trace_id),
        id=str(span_id),
        parent=None if parent is None else str(parent),
        session=read_id(first(found, *_SESSIONS), "session id"),
        start=nanoseconds(start),
        end=None if end is None else nanoseconds(end),
        error=_error(span, found),
    )
    names = [str(first(event, "name", "event_name")) for event in events]
    _fill_in(read, str(span.get("name")), found, names)
    return read


def _error(span: dict[str, Any], found: dict[str, Any]) -> str | None:
    """What went wrong. A pause is given too, even where the span's status is OK."""
    kind = str(first(found, "exception.type", "error.type"))
    if is_no_failure(kind):
        return kind
    status = span.get("status")
    status = status if isinstance(status, dict) else {"code": status or span.get("status_code")}
    code = str(first(status, "code", "status_code")).upper()
    if code != "2" and not code.endswith("ERROR") and "error.type" not in found:
        return None
    why = first(status, "message", "description")
    return str(why or first(found, "exception.message", "error.type") or "error")


def _attributes(owner: dict[str, Any]) -> dict[str, Any]:
    found = owner.get("attributes") or {}
    return found if isinstance(found, dict) else _pairs(found)


def _pairs(pairs: list[dict[str, Any]]) -> dict[str, Any]:
    return {pair["key"]: _value(pair.get("value")) for pair in pairs}


def _value(typed: dict[str, Any] | None) -> Any:
    """OTLP's `{"stringValue": ...}` and its kin as plain data."""
    for kind, value in (typed or {}).items():
        if kind.startswith("array"):
            return [_value(item) for item in value.get("values", ())]
        if kind.startswith("kvlist"):
            return _pairs(value.get("values", ()))
        return int(value) if kind.startswith("int") else value
    return None


def _fill_in(span: Span, name: str, found: dict[str, Any], events: list[str]) -> None:
    """Give a span what its attributes say. `events` are the names of its events."""
    span.kind = _kind(found)
    if span.kind is Kind.TOOL:
        _fill_in_tool(span, name, found)
    elif span.kind is Kind.RETRIEVER:
        _fill_in_retriever(span, found)
    elif span.kind is not Kind.ASIDE:
        _fill_in_messages(span, found)
        if span.inputs is None or span.outputs is None:
            span.gap = span.gap or _gap(span, found, events)
        if span.kind is Kind.MODEL or "llm.token_count.prompt" in found:
            _fill_in_model(span, found)
        # Pydantic AI's run ends with these in place of an answer, when calls need approval.
        result = embedded_json(found.get("final_result"))
        if isinstance(result, dict) and result.keys() >= {"calls", "approvals"}:
            span.held = [ToolResult(id=call["tool_call_id"]) for call in result["approvals"]]
            span.is_paused = bool(span.held)


def _kind(found: dict[str, Any]) -> Kind:
    if (word := first(found, *_KIND_KEYS)) is not None:
        return _KINDS.get(str(word).lower(), Kind.OTHER)
    if found.get("traceloop.span.kind") == "tool" or first(found, *_TOOL_NAMES):
        return Kind.TOOL
    if first(found, *_MODEL_SIGNS, "gcp.vertex.agent.llm_request"):
        return Kind.MODEL
    return Kind.OTHER


def _fill_in_tool(span: Span, name: str, found: dict[str, Any]) -> None:
    tool = first(found, *_TOOL_NAMES, "traceloop.entity.name")
    agent = found.get("gen_ai.handoff.to_agent")
    if tool is None and name.startswith("handoff to "):
        agent = name.removeprefix("handoff to ")
    if agent is not None:
        span.tool = handoff_tool(str(agent))
        span.inputs = {}
    elif tool == "(merged tools)":  # ADK's summary of parallel calls, which have their own spans.
        span.kind = Kind.OTHER
    else:
        span.tool = str(tool or name)
        span.inputs = embedded_json(first(found, *_TOOL_INPUTS))
        span.outputs = first(found, *_TOOL_OUTPUTS)
        # The other attributes have the result inside the framework's own wrapping.
        span.is_secondary = first(found, "gen_ai.tool.call.result", "output.value") is None
        span.call_id = read_id(first(found, *_CALL_IDS), "tool call id")


def _fill_in_retriever(span: Span, found: dict[str, Any]) -> None:
    query = first(found, "gen_ai.retrieval.query.text", "input.value", "traceloop.entity.input")
    span.inputs = parsed_if_json(query)
    documents = [
        {**document, "metadata": embedded_json(document.get("metadata"))}
        for document in _numbered(found, "retrieval.documents.")
    ]
    listed = first(found, "gen_ai.retrieval.documents", "output.value", "traceloop.entity.output")
    span.outputs = documents or embedded_json(listed)


def _fill_in_messages(span: Span, found: dict[str, Any]) -> None:
    flat = {key: value for key, value in found.items() if key.startswith(_FLATTENED)}
    span.inputs = _inputs(span, found, flat)
    span.outputs = _outputs(span, found, flat)
    if span.inputs is None and span.outputs is None:
        if request := found.get("gcp.vertex.agent.llm_request"):
            span.inputs = _adk_request(embedded_json(request))
            response = embedded_json(found.get("gcp.vertex.agent.llm_response"))
            span.outputs = response.get("content") if isinstance(response, dict) else None
            span.is_secondary = True
        elif "traceloop.entity.input" in found:
            span.inputs = parsed_if_json(found["traceloop.entity.input"])
            span.outputs = embedded_json(found.get("traceloop.entity.output"))
            span.is_secondary = True
    span.has_outputs = span.outputs is not None


def _fill_in_model(span: Span, found: dict[str, Any]) -> None:
    counts = {
        "input_tokens": first(
            found,
            *("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt"),
        ),
        "output_tokens": first(
            found,
            *("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens"),
            "llm.token_count.completion",
        ),
        "total_tokens": first(found, "gen_ai.usage.total_tokens", "llm.token_count.total"),
        "cost": first(found, "llm.cost.total", "gen_ai.usage.cost", "operation.cost"),
    }
    model = first(found, "gen_ai.request.model", "llm.model_name", "gen_ai.response.model")
    span.usage = read_usage({key: embedded_json(value) for key, value in counts.items()}, model)
    in_response = span.outputs.get("id") if isinstance(span.outputs, dict) else None
    span.response_id = str(found.get("gen_ai.response.id") or in_response or "") or None
    reasons = embedded_json(first(found, "gen_ai.response.finish_reasons", "llm.finish_reason"))
    span.finish_reason = str(as_list(reasons)[0]).lower() if reasons else None
    span.offered = _offered(found)


def _offered(found: dict[str, Any]) -> Any:
    """The definitions of the tools that a model could call."""
    if listed := found.get("gen_ai.tool.definitions"):
        return embedded_json(listed)
    schemas = [
        embedded_json(tool.get("tool.json_schema")) for tool in _numbered(found, "llm.tools.")
    ]
    functions = [
        {**function, "parameters": embedded_json(function.get("parameters"))}
        for function in _numbered(found, "llm.request.functions.")
    ]
    return schemas or functions or None


def _gap(span: Span, found: dict[str, Any], events: list[str]) -> str | None:
    """What may explain that a span has no input or no output."""
    read = ("input.value", "output.value", "gen_ai.input.messages", "gen_ai.output.messages")
    unread = [
        key
        for key, value in found.items()
        if isinstance(value, str) and key not in read and _MAY_HOLD_TEXT.search(key)
        if not key.startswith(("exception.", "llm.input_messages.", "gen_ai.prompt."))
    ]
    unread += [f"the event {name}" for name in events if _MAY_HOLD_TEXT.search(name)]
    if unread:
        return f"these attributes are not read: {some(dict.fromkeys(unread))}"
    return _CAPTURE_OFF if span.kind is Kind.MODEL and span.inputs is None else None


def _whole_value(found: dict[str, Any], side: str) -> Any:
    """OpenInference's record of a whole input or output."""
    value = found.get(f"{side}.value")
    kind = found.get(f"{side}.mime_type")
    if kind == "text/plain" or value is None:
        return value
    data = parsed_if_json(value)
    if data is value and kind == "application/json" and str(value).startswith(("{", "[")):
        return _Damaged(f"{side}.value")
    return data


class _Damaged(str):
    """The name of an attribute that should hold JSON and does not."""


def _whole(span: Span, value: Any) -> Any:
    """The value, unless it is damaged. That is then noted on the span."""
    if not isinstance(value, _Damaged):
        return value
    span.gap = _CUT_SHORT.format(value)
    span.problem = span.gap if span.kind is Kind.MODEL or span.parent is None else None
    return None


def _genai(found: dict[str, Any], key: str) -> Any:
    """The messages in one of the GenAI conventions' two attributes for them."""
    messages = embedded_json(found.get(key) or None)
    if isinstance(messages, str):
        raise ValueError(_CUT_SHORT.format(key))
    for message in messages if isinstance(messages, list) else ():
        if isinstance(message, dict) and message.get("role") == "assistant":
            parts = message.get("parts")
            if isinstance(parts, list):
                message["parts"] = [_item_in(part) or part for part in parts]
    return messages


def _item_in(part: Any) -> Any:
    """OpenLLMetry writes a thought or a call that it does not know as text, in JSON."""
    if not isinstance(part, dict) or part.get("type") != "text":
        return None
    item = embedded_json(part.get("content"))
    return item if isinstance(item, dict) and is_item(item.get("type")) else None


def _holds_messages(value: Any) -> bool:
    if isinstance(value, dict):
        if "previous_response_id" in value:
            return True
        value = first(value, "messages", "input", "contents")
    while isinstance(value, list) and len(value) == 1 and not is_message(value[0]):
        value = value[0]
    return isinstance(value, list) and any(map(is_message, value))


def _inputs(span: Span, found: dict[str, Any], flattened: dict[str, Any]) -> Any:
    """What a span was sent, from whichever of its attributes has the most of that."""
    if messages := _genai(found, "gen_ai.input.messages"):
        return _with_instructions(messages, embedded_json(found.get("gen_ai.system_instructions")))
    flat = _flat_messages(flattened, "llm.input_messages.", "gen_ai.prompt.", "user")
    if not flat:
        return _whole(span, _whole_value(found, "input"))
    # The flattened list may be partial. A chain lists only its first message, and a span that has
    # reached its limit on attributes drops the earliest.
    is_whole = all(m["content"] for m in flat if m["role"] == "user") and (
        "llm.input_messages.0.message.role" in found or "gen_ai.prompt.0.role" in found
    )
    is_chained = '"previous_response_id"' in str(found.get("input.value"))
    if is_whole and span.kind is Kind.MODEL and not is_chained:
        return flat
    value = _whole_value(found, "input")
    if _holds_messages(value) and not (is_whole and span.kind is Kind.MODEL):
        return value
    if isinstance(value, dict) and "previous_response_id" in value:
        return {"messages": flat, "previous_response_id": value["previous_response_id"]}
    return flat if is_whole or value is None else _whole(span, value)


def _outputs(span: Span, found: dict[str, Any], flattened: dict[str, Any]) -> Any:
    """What a span returned, from whichever of its attributes has the most of that."""
    if messages := _genai(found, "gen_ai.output.messages"):
        return (
            messages[:1] if span.kind is Kind.MODEL and _are_choices(messages, found) else messages
        )
    value = _whole_value(found, "output")
    # The vendor's own response has everything. The list leaves out the tools that a vendor hosts.
    if isinstance(value, dict) and (
        is_message(value) or value.get("object") == "response" or "candidates" in value
    ):
        return value
    flat = _flat_messages(flattened, "llm.output_messages.", "gen_ai.completion.", "assistant")
    if not flat:
        return _whole(span, value)
    if isinstance(value, dict) and "choices" in value:
        return flat[:1]  # The others are alternatives.
    has_value = value is not None and not isinstance(value, _Damaged)
    if span.kind is not Kind.MODEL and has_value and not any(m["content"] for m in flat):
        return {"answer": value, "messages": flat}
    return flat


def _with_instructions(messages: Any, instructions: Any) -> Any:
    """The messages after the instructions that a provider takes apart from them."""
    if not instructions or not isinstance(messages, list):
        return messages
    if any(isinstance(message, dict) and message.get("role") == "system" for message in messages):
        return messages
    return [{"role": "system", "parts": as_list(instructions)}, *messages]


def _are_choices(messages: Any, found: dict[str, Any]) -> bool:
    """Whether a model's output messages are alternatives, as the conventions say that they are.

    Some instrumentation splits one reply into several messages. So where nothing says that several
    choices were asked for, messages are never dropped with a call in them.
    """
    if not isinstance(messages, list) or len(messages) < 2:
        return False
    if found.get("gen_ai.request.choice.count") not in (None, 1):
        return True
    if not all(isinstance(message, dict) and message.get("finish_reason") for message in messages):
        return False
    first_reply, *others = read_messages(messages)
    return bool(first_reply.text) and not any(reply.calls for reply in (first_reply, *others))


def _adk_request(request: Any) -> list[Any] | None:
    if not isinstance(request, dict) or not request.get("contents"):
        return None
    # ADK passes on what other agents said and did as messages in the user's name.
    return [
        content
        for content in request["contents"]
        if (content.get("parts") or [{}])[0].get("text") != "For context:"
    ]


def _numbered(flat: dict[str, Any], prefix: str) -> list[dict[str, Any]]:
    """The list that was flattened to `prefix.0.key`, `prefix.1.key` and so on."""
    items: dict[int, dict[str, Any]] = {}
    for key in [key for key in flat if key.startswith(prefix)]:
        number, _, rest = key.removeprefix(prefix).partition(".")
        if number.isdecimal():
            items.setdefault(int(number), {})[_unwrapped(rest)] = flat[key]
    return [items[number] for number in sorted(items)]


@functools.lru_cache(maxsize=4096)
def _unwrapped(key: str) -> str:
    for wrapper in ("message.", "message_content.", "tool_call.", "function.", "document."):
        key = key.removeprefix(wrapper)
    return key


def _flat_messages(found: dict[str, Any], prefix: str, older: str, role: str) -> list[Any]:
    if not found:
        return []
    return [_message(item, role) for item in _numbered(found, prefix) or _numbered(found, older)]


def _message(flat: dict[str, Any], role: str) -> dict[str, Any]:
    """Keys that are not known here are passed on, for the strict reader to judge."""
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
