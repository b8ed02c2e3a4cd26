"""Langfuse's traces and observations: from its API, its downloads and its bulk exports."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from oloproof.datasets.native import read_id
from oloproof.datasets.protocol import Row
from oloproof.datasets.traces import TraceFormat
from oloproof.datasets.traces.spans import Kind, Span, is_no_failure, nanoseconds, parsed_if_json
from oloproof.messages import read_usage
from oloproof.messages.fields import embedded_json, fields_of, first, spelling

_KINDS = {
    "GENERATION": Kind.MODEL,
    "TOOL": Kind.TOOL,
    "RETRIEVER": Kind.RETRIEVER,
    **dict.fromkeys(("EMBEDDING", "GUARDRAIL", "EVALUATOR", "EVENT"), Kind.ASIDE),
    **dict.fromkeys(("SPAN", "AGENT", "CHAIN"), Kind.OTHER),
}
_OF_A_TRACE = {"observations", "html_path", "project_id"}
_OF_A_CASE = {"expected", "turns", "messages", "conversation", "group_id", "repeat"}
_OF_A_SCORE = {"trace_id", "name", "source", "data_type"}
_NOT_METADATA = {"id", "input", "output", "metadata", "observations"}
_NO_OBSERVATIONS = (
    "Langfuse's observations are not in the export, or have no input and output, as in some "
    "downloads; export them from its Observations table or its API"
)


class Langfuse(TraceFormat):
    """A trace, an observation, or a download that holds several of them."""

    name = "langfuse"

    def claims(self, row: Row) -> bool:
        names = row.names
        if names.isdisjoint(("timestamp", "start_time", "observations", "traces")):
            return False
        if names >= _OF_A_SCORE:  # A bulk export always has these. They hold no conversation.
            return True
        return _is_observation(row) or _is_trace(row) or _is_download(row) or _is_session(row)

    def spans(self, row: Row) -> Iterator[Span]:
        if _is_observation(row):
            # The download of one trace may leave its id out of the observations.
            yield _observation(row, row.where, row.where.rpartition(":")[0])
        elif _is_trace(row):
            yield from _trace(row, row.where)
        elif _is_session(row):
            for trace in row["traces"]:
                yield from _trace(_in_session(trace, row["id"]), row.where)
        elif isinstance(row.get("trace"), dict):
            listed = row["observations"] or row["trace"].get("observations")
            yield from _trace({**row["trace"], "observations": listed}, row.where)
        elif _is_download(row):
            yield from (_observation(item, row.where, row.where) for item in row["observations"])

    def finish(self, spans: list[Span]) -> None:
        """Decode what was encoded twice, and mark the traces whose observations say nothing."""
        is_twice = _is_encoded_twice(spans)
        for span in spans:
            if is_twice:
                span.inputs = parsed_if_json(span.inputs)
                span.outputs = parsed_if_json(span.outputs)
            if span.kind is Kind.MODEL and isinstance(span.inputs, list):
                offered = [item["content"] for item in span.inputs if _is_definition(item)]
                span.inputs = [item for item in span.inputs if not _is_definition(item)]
                span.offered = offered or span.offered
        observed = {s.trace_id for s in spans if s.parent and (s.inputs or s.has_outputs)}
        for span in spans:
            if span.trace_id not in observed:
                span.unseen = _NO_OBSERVATIONS
                span.gap = _NO_OBSERVATIONS if span.kind is Kind.MODEL else None


def _in_session(trace: dict[str, Any], session: Any) -> dict[str, Any]:
    return trace if "session_id" in map(spelling, trace) else {**trace, "sessionId": session}


def _is_trace(row: Row) -> bool:
    names = row.names
    if not {"id", "timestamp"} <= names or not names.isdisjoint(_OF_A_CASE) or "trace_id" in names:
        return False
    if "session_id" not in names:
        return "html_path" in names or "observations" in names or "bookmarked" in names
    has_sign = "input" in names and ("tags" in names or "bookmarked" in names)
    return has_sign or not names.isdisjoint(_OF_A_TRACE)


def _is_observation(row: Row) -> bool:
    names = row.names
    if not {"id", "start_time"} <= names or str(row.get("type")) not in _KINDS:
        return False
    return "trace_id" in names or "parent_observation_id" in names


def _is_download(row: Row) -> bool:
    """Whether the row is what the button on a trace's page saves."""
    listed = row.get("observations")
    if not isinstance(listed, list) or not row.names.isdisjoint((*_OF_A_CASE, "input")):
        return False
    return isinstance(row.get("trace"), dict) or _begins_with(listed, "start_time")


def _is_session(row: Row) -> bool:
    return "id" in row and _begins_with(row.get("traces"), "timestamp")


def _begins_with(items: Any, key: str) -> bool:
    """Whether this is a list of objects, the first of which has this key."""
    if not isinstance(items, list) or not items or not isinstance(items[0], dict):
        return False
    return key in map(spelling, items[0])


def _trace(row: dict[str, Any], where: str) -> Iterator[Span]:
    """A span for the trace itself, and one for each observation that is inside it."""
    fields = fields_of(row)
    if "project_id" in row:  # A bulk export writes "" for what is not set.
        fields = {key: value for key, value in fields.items() if value != ""}
    labels = embedded_json(fields.get("metadata"))
    metadata = dict(labels) if isinstance(labels, dict) else {}
    metadata |= {key: value for key, value in row.items() if spelling(key) not in _NOT_METADATA}
    trace_id = str(fields["id"])
    listed = embedded_json(fields.get("observations")) or []
    inside = [_observation(item, where, trace_id) for item in listed if not isinstance(item, str)]
    for span in inside:
        span.metadata = metadata
    yield _span(
        fields,
        where=where,
        trace_id=trace_id,
        id=_root_id(trace_id),
        start=nanoseconds(fields["timestamp"]),
        end=max((span.end for span in inside if span.end is not None), default=None),
        usage=read_usage({"cost": fields.get("total_cost") or None}),
        metadata=metadata,
        children=[item for item in listed if isinstance(item, str)],
    )
    yield from inside


def _observation(row: dict[str, Any], where: str, trace_id: str) -> Span:
    """`trace_id` serves where the observation has none of its own."""
    # An export writes "" for what is not set.
    fields = {spelling(key): value for key, value in row.items() if value not in (None, "")}
    trace_id = str(fields.get("trace_id", trace_id))
    kind = _KINDS.get(fields.get("type", "SPAN"), Kind.OTHER)
    has_failed = fields.get("level") == "ERROR"
    why = str(fields.get("status_message", "error"))
    return _span(
        fields,
        where=where,
        trace_id=trace_id,
        id=str(fields["id"]),
        parent=str(fields.get("parent_observation_id") or _root_id(trace_id)),
        start=nanoseconds(fields["start_time"]),
        end=nanoseconds(fields["end_time"]) if "end_time" in fields else None,
        kind=kind,
        error=why if has_failed or is_no_failure(why) else None,
        tool=str(fields["name"]) if kind is Kind.TOOL else None,
        usage=_usage(fields) if kind is Kind.MODEL else None,
        offered=_offered(embedded_json(fields.get("tool_definitions"))),
    )


def _span(fields: dict[str, Any], **known: Any) -> Span:
    return Span(
        session=read_id(fields.get("session_id"), "sessionId"),
        inputs=parsed_if_json(fields.get("input")),
        outputs=parsed_if_json(fields.get("output")),
        has_outputs="output" in fields,
        id_key="langfuse_trace_id",
        **known,
    )


def _root_id(trace_id: str) -> str:
    return f"trace {trace_id}"


def _is_encoded_twice(spans: list[Span]) -> bool:
    """Whether the inputs are still JSON after one decoding, as they are in some exports.

    A user may type JSON or quotes too, so one message proves nothing. A model's input does.
    """
    given = [span for span in spans if span.inputs is not None]
    twice = [span for span in given if parsed_if_json(span.inputs) is not span.inputs]
    if any(s.kind is Kind.MODEL and not isinstance(parsed_if_json(s.inputs), str) for s in twice):
        return True
    return bool(twice) and len(twice) == len(given)


def _offered(definitions: Any) -> list[Any] | None:
    """An export has the tools by name, each with its description and parameters as JSON."""
    if not isinstance(definitions, dict) or not definitions:
        return None
    details = {name: embedded_json(value) for name, value in definitions.items()}
    return [
        {"name": name, "parameters": embedded_json(about.get("parameters"))}
        if isinstance(about, dict)
        else {"name": name}
        for name, about in details.items()
    ]


def _is_definition(message: Any) -> bool:
    """Whether a message is a tool on offer, which Langfuse's LangChain handler lists as one."""
    if not isinstance(message, dict) or message.get("role") != "tool" or len(message) != 2:
        return False
    content = message.get("content")
    return isinstance(content, dict) and ("function" in content or "input_schema" in content)


def _usage(fields: dict[str, Any]) -> dict[str, Any] | None:
    """A generation's tokens and cost. Langfuse writes 0 for either where it does not know."""
    counts = _numbers(fields.get("usage_details") or fields.get("usage"))
    # Cached and reasoning tokens are counted apart, under names that begin with their side.
    for side in ("input", "output"):
        kinds = [key for key in counts if key.startswith(f"{side}_") and "cost" not in key]
        if "usage_details" in fields and side in counts:
            counts[side] += sum(counts.pop(key) for key in kinds)
    cost = _numbers(fields.get("cost_details")).get("total")
    cost = cost or embedded_json(first(fields, "calculated_total_cost", "total_cost"))
    usage = read_usage(
        {**counts, "cost": cost or None}, first(fields, "model", "provided_model_name")
    )
    return usage if usage and usage.get("total_tokens") else None


def _numbers(details: Any) -> dict[str, float]:
    """The numbers in an object, which an export may write as text."""
    values = {key: embedded_json(value) for key, value in (embedded_json(details) or {}).items()}
    return {key: value for key, value in values.items() if isinstance(value, int | float)}
