"""OpenTelemetry spans with GenAI or OpenInference attributes: OTLP JSON, or a flat list."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from oloproof.datasets.files import embedded_json
from oloproof.datasets.native import read_id
from oloproof.datasets.traces import Span, nanoseconds

_ENVELOPES = ("resourceSpans", "resource_spans", "batches")
_SCOPES = ("scopeSpans", "scope_spans", "instrumentationLibrarySpans")
_SESSIONS = ("gen_ai.conversation.id", "session.id", "traceloop.association.properties.session_id")
_ASIDES = (
    "retriever",
    "retrieval",
    "embedding",
    "embeddings",
    "reranker",
    "guardrail",
    "evaluator",
)


def is_export(row: dict[str, Any]) -> bool:
    """Whether the row is an OTLP envelope, or one span."""
    if any(isinstance(row.get(key), list) for key in _ENVELOPES):
        return True
    return "attributes" in row and any(key in row for key in ("span_id", "spanId", "context"))


def read_spans(row: dict[str, Any], where: str) -> Iterator[Span]:
    if "attributes" in row:
        yield _span(row, {}, where)
    for batch in _first(row, *_ENVELOPES) or ():
        resource = _attributes(batch.get("resource") or {})
        for scope in _first(batch, *_SCOPES) or ():
            yield from (_span(span, resource, where) for span in scope.get("spans") or ())


def _first(data: dict[str, Any], *keys: str) -> Any:
    for key in keys:
        if (value := data.get(key)) is not None and value != "":
            return value
    return None


def _span(span: dict[str, Any], resource: dict[str, Any], where: str) -> Span:
    found = _attributes(span)
    for event in _first(span, "events", "span_events") or ():
        found = _attributes(event) | found  # The messages may be on an event instead.
    ids = {**(span.get("context") or {}), **span}
    trace_id, span_id = _first(ids, "traceId", "trace_id"), _first(ids, "spanId", "span_id")
    start = _first(span, "startTimeUnixNano", "start_time_unix_nano", "start_time")
    if trace_id is None or span_id is None or start is None:
        raise ValueError(
            f"a span needs a trace id, its own id and a start; found keys {list(span)}"
        )
    end = _first(span, "endTimeUnixNano", "end_time_unix_nano", "end_time")
    parent = _first(span, "parentSpanId", "parent_span_id", "parent_id")
    kind = str(_first(found, "openinference.span.kind", "gen_ai.operation.name")).lower()
    tool = None
    if kind in ("tool", "execute_tool"):
        tool = str(_first(found, "gen_ai.tool.name", "tool.name") or span.get("name"))
        inputs = embedded_json(_first(found, "gen_ai.tool.call.arguments", "input.value"))
        outputs = _first(found, "gen_ai.tool.call.result", "output.value")
    else:
        inputs = _side(found, "input", "gen_ai.prompt.")
        outputs = _side(found, "output", "gen_ai.completion.")
    return Span(
        where=where,
        trace_id=str(trace_id),
        id=str(span_id),
        parent=None if parent is None else str(parent),
        session=read_id(_first(found, *_SESSIONS) or _first(resource, *_SESSIONS), "session id"),
        start=nanoseconds(start),
        end=None if end is None else nanoseconds(end),
        inputs=inputs,
        outputs=outputs,
        error=_error(span, found),
        tool=tool,
        call_id=read_id(_first(found, "gen_ai.tool.call.id", "tool_call.id"), "tool call id"),
        is_aside=kind in _ASIDES,
    )


def _error(span: dict[str, Any], found: dict[str, Any]) -> str | None:
    status = span.get("status")
    status = status if isinstance(status, dict) else {"code": status or span.get("status_code")}
    code = str(_first(status, "code", "status_code")).upper()
    if code != "2" and not code.endswith("ERROR") and "error.type" not in found:
        return None
    why = _first(status, "message", "description")
    return str(why or _first(found, "exception.message", "error.type") or "error")


def _side(found: dict[str, Any], side: str, older: str) -> Any:
    """A span's input or output, from whichever convention it follows."""
    if messages := found.get(f"gen_ai.{side}.messages"):
        if isinstance(messages := embedded_json(messages), str):
            raise ValueError(
                f"gen_ai.{side}.messages is not valid JSON; if it was cut short, raise "
                "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT where it is recorded"
            )
        return messages
    if flat := _numbered(found, f"llm.{side}_messages.") or _numbered(found, older):
        return [_message(item, "user" if side == "input" else "assistant") for item in flat]
    value = found.get(f"{side}.value")
    is_text = found.get(f"{side}.mime_type") == "text/plain"
    data = value if is_text else embedded_json(value)
    return data if isinstance(data, dict | list | str) else value  # "42" is what someone typed.


def _numbered(flat: dict[str, Any], prefix: str) -> list[dict[str, Any]]:
    """The list that was flattened to `prefix.0.key`, `prefix.1.key` and so on."""
    items: dict[int, dict[str, Any]] = {}
    for key, value in flat.items():
        if key.startswith(prefix):
            number, _, rest = key.removeprefix(prefix).partition(".")
            if number.isdecimal():
                for wrapper in ("message.", "message_content.", "tool_call.", "function."):
                    rest = rest.removeprefix(wrapper)
                items.setdefault(int(number), {})[rest] = value
    return [items[number] for number in sorted(items)]


def _message(flat: dict[str, Any], role: str) -> dict[str, Any]:
    return {
        "role": flat.get("role", role),
        "content": flat.get("content") or _numbered(flat, "contents.") or None,
        "tool_calls": _numbered(flat, "tool_calls."),
        "tool_call_id": flat.get("tool_call_id"),
    }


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
