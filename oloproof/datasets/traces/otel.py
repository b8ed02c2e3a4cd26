"""OpenTelemetry's spans: as OTLP JSON, as a flat list, or as Jaeger writes them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from oloproof.datasets.native import read_id
from oloproof.datasets.protocol import Row
from oloproof.datasets.traces.attributes import fill_in
from oloproof.datasets.traces.sessions import TraceFormat
from oloproof.datasets.traces.spans import Span, first, is_no_failure, nanoseconds

_ENVELOPES = ("resourceSpans", "resource_spans", "batches")
_SPAN_IDS = ("span_id", "spanId", "context")
_SCOPES = ("scopeSpans", "scope_spans", "instrumentationLibrarySpans")
_SESSIONS = (
    *("gen_ai.conversation.id", "session.id", "traceloop.association.properties.session_id"),
    *("gcp.vertex.agent.session_id", "langfuse.session.id"),
)


class OpenTelemetry(TraceFormat):
    """An OTLP envelope, or one span with its attributes."""

    name = "opentelemetry"

    def claims(self, row: Row) -> bool:
        if "attributes" in row:
            return "input" not in row and not row.keys().isdisjoint(_SPAN_IDS)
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
    logs = [_tags(log.get("fields")) for log in span.get("logs") or ()]
    return {
        "trace_id": span["traceID"],
        "span_id": span["spanID"],
        "parent_span_id": parents[0] if parents else span.get("parentSpanID"),
        "name": span.get("operationName"),
        "start_time": int(span["startTime"]) * 1000,
        "end_time": (int(span["startTime"]) + int(span.get("duration") or 0)) * 1000,
        "status": {"code": 2 if has_failed else 0, "message": tags.get("otel.status_description")},
        "attributes": tags,
        "events": [{"name": log.pop("event", None), "attributes": log} for log in logs],
    }


def _tags(tags: list[dict[str, Any]] | None) -> dict[str, Any]:
    return {tag["key"]: tag.get("value") for tag in tags or ()}


def _span(span: dict[str, Any], resource: dict[str, Any], where: str) -> Span:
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
    fill_in(read, str(span.get("name")), found, names)
    return read


def _error(span: dict[str, Any], found: dict[str, Any]) -> str | None:
    status = span.get("status")
    status = status if isinstance(status, dict) else {"code": status or span.get("status_code")}
    code = str(first(status, "code", "status_code")).upper()
    if code != "2" and not code.endswith("ERROR") and "error.type" not in found:
        return None
    kind = str(first(found, "exception.type", "error.type"))
    if is_no_failure(kind):
        return kind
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
