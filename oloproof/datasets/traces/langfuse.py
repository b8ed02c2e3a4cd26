"""Langfuse's traces and observations, from its API or its exports."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from oloproof.datasets.native import read_id
from oloproof.datasets.traces.attributes import parsed_if_json
from oloproof.datasets.traces.spans import Kind, Span, first, nanoseconds
from oloproof.messages import read_usage
from oloproof.messages.fields import embedded_json, fields_of, spelling

_KINDS = {
    "GENERATION": Kind.MODEL,
    "TOOL": Kind.TOOL,
    "RETRIEVER": Kind.RETRIEVER,
    **dict.fromkeys(("EMBEDDING", "GUARDRAIL", "EVALUATOR", "EVENT"), Kind.ASIDE),
    **dict.fromkeys(("SPAN", "AGENT", "CHAIN"), Kind.OTHER),
}
_TRACE_SIGNS = {"tags", "html_path", "observations", "project_id", "bookmarked"}
_NOT_METADATA = {"id", "input", "output", "metadata", "observations"}


def is_trace(row: dict[str, Any]) -> bool:
    if "timestamp" not in row or "id" not in row:
        return False
    keys = set(map(spelling, row))
    if keys & {"expected", "turns", "messages", "conversation", "group_id", "repeat"}:
        return False
    if keys.isdisjoint(("input", "observations", "html_path", "project_id")):
        return False
    return "session_id" in keys and bool(keys & _TRACE_SIGNS)


def is_observation(row: dict[str, Any]) -> bool:
    kind = row.get("type")
    if not isinstance(kind, str) or kind not in _KINDS:
        return False
    return {"id", "trace_id", "start_time"} <= set(map(spelling, row))


class Langfuse:
    """Turns rows into spans, and remembers which observations the traces say they have."""

    def __init__(self) -> None:
        self._roots: dict[str, tuple[Span, list[str]]] = {}
        self._observed: dict[str, set[str]] = {}

    def trace_spans(self, row: dict[str, Any], where: str) -> Iterator[Span]:
        fields = fields_of(row)
        labels = embedded_json(fields.get("metadata"))
        metadata = dict(labels) if isinstance(labels, dict) else {}
        metadata |= {key: value for key, value in row.items() if spelling(key) not in _NOT_METADATA}
        root = _span(fields, where, str(fields["id"]), fields["timestamp"])
        root.id = _root_id(root.trace_id)
        root.metadata = metadata
        root.usage = read_usage({"cost": fields.get("total_cost") or None})
        listed = embedded_json(fields.get("observations")) or []
        self._roots[root.trace_id] = root, [item for item in listed if isinstance(item, str)]
        yield root
        for item in listed:
            if not isinstance(item, str):
                span = self._observation({**item, "trace_id": root.trace_id}, where)
                span.metadata = metadata
                if span.end is not None:
                    root.end = max(root.end or 0, span.end)
                yield span

    def lone_spans(self, row: dict[str, Any], where: str) -> Iterator[Span]:
        """The span of an observation that is a row of its own."""
        yield self._observation(row, where)

    def _observation(self, row: dict[str, Any], where: str) -> Span:
        fields = {spelling(key): value for key, value in row.items() if value is not None}
        span = _span(fields, where, str(fields["trace_id"]), fields["start_time"])
        span.parent = str(fields.get("parent_observation_id") or _root_id(span.trace_id))
        span.end = nanoseconds(fields["end_time"]) if fields.get("end_time") else None
        span.kind = _KINDS.get(fields.get("type", "SPAN"), Kind.OTHER)
        if fields.get("level") == "ERROR":
            span.error = str(fields.get("status_message") or "error")
        if span.kind is Kind.TOOL:
            span.tool = str(fields["name"])
        if span.kind is Kind.MODEL:
            span.usage = _usage(fields)
            if isinstance(span.inputs, list):
                span.inputs = [item for item in span.inputs if not _is_definition(item)]
        self._observed.setdefault(span.trace_id, set()).add(span.id)
        return span

    def finish(self) -> None:
        """Mark the traces that were exported without their observations."""
        for trace_id, (root, named) in self._roots.items():
            observed = self._observed.get(trace_id, set())
            if not observed or not observed.issuperset(named):
                root.unseen = "Langfuse's observations are not in the export; export them too"


def _is_definition(message: Any) -> bool:
    """Its LangChain integration lists the tools on offer as messages of the role `tool`."""
    if not isinstance(message, dict) or message.get("role") != "tool" or len(message) != 2:
        return False
    content = message.get("content")
    return isinstance(content, dict) and ("function" in content or "input_schema" in content)


def _root_id(trace_id: str) -> str:
    return f"trace {trace_id}"


def _span(fields: dict[str, Any], where: str, trace_id: str, start: Any) -> Span:
    return Span(
        where=where,
        trace_id=trace_id,
        id=str(fields["id"]),
        session=read_id(fields.get("session_id"), "sessionId"),
        start=nanoseconds(start),
        inputs=parsed_if_json(fields.get("input")),
        outputs=parsed_if_json(fields.get("output")),
        has_outputs="output" in fields,
        id_key="langfuse_trace_id",
    )


def _usage(fields: dict[str, Any]) -> dict[str, Any] | None:
    counts = dict(embedded_json(fields.get("usage_details")) or fields.get("usage") or {})
    # Langfuse counts cached and reasoning tokens apart, under names that begin with their side.
    for side in ("input", "output"):
        kinds = [key for key in counts if key.startswith(f"{side}_") and "cost" not in key]
        if "usage_details" in fields and side in counts:
            counts[side] += sum(counts.pop(key) or 0 for key in kinds)
    costs = embedded_json(fields.get("cost_details")) or {}
    # Langfuse writes 0 for a cost or a count that it does not know.
    counts["cost"] = costs.get("total") or first(fields, "calculated_total_cost") or None
    usage = read_usage(counts, first(fields, "model", "provided_model_name"))
    return usage if usage and usage.get("total_tokens") else None
