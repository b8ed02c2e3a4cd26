"""OpenTelemetry spans: OTLP JSON, or a flat list."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from oloproof.datasets.native import read_id
from oloproof.datasets.traces.attributes import fill_in
from oloproof.datasets.traces.spans import Span, first, nanoseconds

_ENVELOPES = ("resourceSpans", "resource_spans", "batches")
_SCOPES = ("scopeSpans", "scope_spans", "instrumentationLibrarySpans")
_SESSIONS = (
    *("gen_ai.conversation.id", "session.id", "traceloop.association.properties.session_id"),
    *("gcp.vertex.agent.session_id", "langfuse.session.id"),
)


def is_export(row: dict[str, Any]) -> bool:
    """Whether the row is an OTLP envelope, or one span."""
    if any(isinstance(row.get(key), list) for key in _ENVELOPES):
        return True
    return "attributes" in row and any(key in row for key in ("span_id", "spanId", "context"))


def read_spans(row: dict[str, Any], where: str) -> Iterator[Span]:
    if "attributes" in row:
        yield _span(row, {}, where)
    for batch in first(row, *_ENVELOPES) or ():
        resource = _attributes(batch.get("resource") or {})
        for scope in first(batch, *_SCOPES) or ():
            yield from (_span(span, resource, where) for span in scope.get("spans") or ())


def _span(span: dict[str, Any], resource: dict[str, Any], where: str) -> Span:
    found = _attributes(span)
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
        session=read_id(first(found, *_SESSIONS) or first(resource, *_SESSIONS), "session id"),
        start=nanoseconds(start),
        end=None if end is None else nanoseconds(end),
        error=_error(span, found),
    )
    names = [str(first(event, "name", "event_name")) for event in events]
    fill_in(read, str(span.get("name")), found, names)
    return read


def _error(span: dict[str, Any], found: dict[str, Any]) -> str | None:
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
