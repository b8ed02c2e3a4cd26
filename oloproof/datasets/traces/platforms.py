"""The traces of MLflow, LangSmith and Langfuse, each of which has a shape of its own."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from oloproof.datasets.native import read_id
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
from oloproof.messages import read_usage
from oloproof.messages.fields import embedded_json, fields_of, first, spelling

# MLflow's traces, as `Trace.to_dict()` gives them. Needs no MLflow.

_MLFLOW_KINDS = {
    "CHAT_MODEL": Kind.MODEL,
    "LLM": Kind.MODEL,
    "TOOL": Kind.TOOL,
    "RETRIEVER": Kind.RETRIEVER,
    **dict.fromkeys(("EMBEDDING", "RERANKER", "PARSER", "MEMORY"), Kind.ASIDE),
    **dict.fromkeys(("GUARDRAIL", "EVALUATOR"), Kind.ASIDE),
}


class Mlflow(TraceFormat):
    """One trace, with its `info` and its spans."""

    name = "mlflow"

    def claims(self, row: Row) -> bool:
        info = row.get("info")
        if not isinstance(info, dict) or "data" not in row or row.has_own_keys:
            return False
        return "trace_id" in info or "request_id" in info

    def spans(self, row: Row) -> Iterator[Span]:
        """A trace's spans. Where a key has two spellings, the second is MLflow 2's."""
        info = row["info"]
        trace_id = str(info.get("trace_id") or info["request_id"])
        labels = {**(info.get("trace_metadata") or info.get("request_metadata") or {})}
        labels.update(info.get("tags") or {})
        state = info.get("state") or info.get("status")
        spans = (row["data"] or {}).get("spans")
        if not spans:
            # The previews in "info" are cut short, so they cannot stand in.
            raise ValueError(f"trace {trace_id} has no spans; export it with include_spans=True")
        starts = [nanoseconds(s.get("start_time_unix_nano", s.get("start_time"))) for s in spans]
        # The request's time orders the traces. Within its millisecond, the spans' clock does.
        sent = nanoseconds(info["request_time"]) if "request_time" in info else min(starts)
        shift = sent - min(starts) if abs(sent - min(starts)) >= 10**6 else 0
        session = read_id(labels.get("mlflow.trace.session"), "mlflow.trace.session")
        metadata = {key: value for key, value in labels.items() if not key.startswith("mlflow.")}
        for span, start in zip(spans, starts, strict=True):
            attributes = span.get("attributes") or {}
            kind = _MLFLOW_KINDS.get(embedded_json(attributes.get("mlflow.spanType")), Kind.OTHER)
            parent = span.get("parent_span_id") or span.get("parent_id")
            end = span.get("end_time_unix_nano", span.get("end_time"))
            status = span.get("status") or {}
            error = None
            if "ERROR" in str(status.get("code", span.get("status_code"))):
                error = status.get("message") or span.get("status_message") or "error"
            elif not parent and state in ("ERROR", "IN_PROGRESS"):
                error = f"the trace's state is {state}"
            read = Span(
                where=row.where,
                trace_id=trace_id,
                id=str(span.get("span_id") or span["context"]["span_id"]),
                parent=str(parent) if parent else None,
                session=session,
                start=start + shift,
                end=nanoseconds(end) + shift if end else None,
                inputs=embedded_json(attributes.get("mlflow.spanInputs")),
                outputs=embedded_json(attributes.get("mlflow.spanOutputs")),
                has_outputs="mlflow.spanOutputs" in attributes,
                error=error,
                kind=kind,
                tool=str(span["name"]) if kind is Kind.TOOL else None,
                offered=embedded_json(attributes.get("mlflow.chat.tools")),
                metadata=metadata or None,
                id_key="trace_id",
            )
            if kind is Kind.TOOL:
                read.call_id = read_id(
                    embedded_json(attributes.get("tool_call_id")), "tool_call_id"
                )
            elif span.get("name") == "Handoff" and "to_agent" in str(read.outputs):
                _as_handoff(read)
            elif kind is Kind.MODEL or "mlflow.chat.tokenUsage" in attributes:
                read.usage = _mlflow_usage(attributes)
            yield read


def _as_handoff(span: Span) -> None:
    span.kind = Kind.TOOL
    span.tool = handoff_tool(str(span.outputs["to_agent"]))
    span.inputs = {}
    span.outputs = None


def _mlflow_usage(attributes: dict[str, Any]) -> dict[str, Any] | None:
    tokens = embedded_json(attributes.get("mlflow.chat.tokenUsage")) or {}
    costs = embedded_json(attributes.get("mlflow.llm.cost")) or {}
    counts = {key: tokens.get(key) for key in ("input_tokens", "output_tokens", "total_tokens")}
    model = embedded_json(attributes.get("mlflow.llm.model") or attributes.get("model"))
    return read_usage({**counts, "cost": costs.get("total_cost")}, model)


# LangSmith's runs: from its client, its API and its bulk exports.

_LANGSMITH_KINDS = {
    "llm": Kind.MODEL,
    "chat_model": Kind.MODEL,
    "tool": Kind.TOOL,
    "retriever": Kind.RETRIEVER,
    **dict.fromkeys(("embedding", "prompt", "parser"), Kind.ASIDE),
}
_THREADS = ("thread_id", "session_id", "conversation_id")
"""The keys of a run's metadata that name its thread. The run's own `session_id` is its project."""
_ADDED_BY_TRACING = (
    "ls_",
    "lc_",
    "langgraph_",
    "LANGSMITH_",
    "LANGCHAIN_",
    "checkpoint_",
    "revision",
)


class LangSmith(TraceFormat):
    """One run, whose children are inside it or are rows of their own."""

    name = "langsmith"

    def claims(self, row: Row) -> bool:
        return {"run_type", "start_time"} <= row.names and not row.has_own_keys

    def spans(self, row: Row) -> Iterator[Span]:
        waiting: list[tuple[dict[str, Any], Span | None]] = [(row, None)]
        while waiting:
            run, parent = waiting.pop()
            fields = fields_of(run)
            span = _langsmith_span(fields, row.where, parent)
            yield span
            waiting += ((child, span) for child in fields.get("child_runs", ()))


def _langsmith_span(run: dict[str, Any], where: str, outer: Span | None) -> Span:
    """`outer` is the span of the run that this one was inside. An export has objects as JSON."""
    run_id = str(first(run, "id", "run_id") or run["id"])
    parent = outer.id if outer else first(run, "parent_run_id")
    trace_id = outer.trace_id if outer else first(run, "trace_id")
    if trace_id is None and parent is not None:
        raise ValueError(f'run {run_id} has a parent but no "trace_id"; export that field too')
    extra = embedded_json(run.get("extra")) or {}
    labels = extra.get("metadata") or embedded_json(first(run, "metadata", "custom_metadata")) or {}
    settings = extra.get("invocation_params") or {}
    kind = _LANGSMITH_KINDS.get(str(run["run_type"]).lower(), Kind.OTHER)
    outputs = embedded_json(first(run, "outputs"))
    inputs = embedded_json(first(run, "inputs"))
    model = first(settings, "model", "model_name") or (
        isinstance(inputs, dict) and inputs.get("model")
    )
    usage = _langsmith_usage(run, outputs, labels, model)
    if kind is Kind.TOOL and isinstance(outputs, dict) and outputs.keys() == {"output"}:
        outputs = outputs["output"]  # What is no object is recorded inside one.
    error = first(run, "error")
    if error is None and run.get("status") in ("error", "pending"):
        error = f"the run's status is {run['status']}"
    own = {
        key: value
        for key, value in labels.items()
        if key not in _THREADS and not key.startswith(_ADDED_BY_TRACING)
    }
    return Span(
        where=where,
        trace_id=str(trace_id or run_id),
        id=run_id,
        parent=None if parent is None else str(parent),
        children=embedded_json(run.get("child_run_ids")) or (),
        session=read_id(
            first({"thread_id": run.get("thread_id"), **labels}, *_THREADS), "thread_id"
        ),
        start=nanoseconds(run["start_time"]),
        end=nanoseconds(run["end_time"]) if run.get("end_time") else None,
        kind=kind,
        inputs=inputs,
        outputs=outputs,
        has_outputs=outputs is not None,
        # The lines after the first are a traceback.
        error=None
        if error is None
        else str(error).partition("Traceback (most")[0].strip() or "error",
        tool=str(run["name"]) if kind is Kind.TOOL else None,
        call_id=read_id(extra.get("tool_call_id"), "tool_call_id"),
        usage=usage,
        offered=settings.get("tools"),
        metadata=own | ({"tags": tags} if (tags := embedded_json(run.get("tags"))) else {}),
        id_key="langsmith_trace_id",
    )


def _langsmith_usage(
    run: dict[str, Any], outputs: Any, labels: dict[str, Any], model: Any
) -> dict[str, Any] | None:
    """The server's totals, or else the counts that the client sent. A cost is a decimal's text."""
    totals = ("prompt_tokens", "completion_tokens", "total_tokens")
    counts = {key: embedded_json(run.get(key)) for key in totals}
    if not any(counts.values()):
        sent = outputs.get("usage_metadata") if isinstance(outputs, dict) else None
        counts = dict(sent or labels.get("usage_metadata") or {})
    counts["cost"] = embedded_json(run.get("total_cost")) or None
    return read_usage(counts, labels.get("ls_model_name") or model)


# Langfuse's traces and observations: from its API, its downloads and its bulk exports.

_LANGFUSE_KINDS = {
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
    if not {"id", "start_time"} <= names or str(row.get("type")) not in _LANGFUSE_KINDS:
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
    yield _langfuse_span(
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
    kind = _LANGFUSE_KINDS.get(fields.get("type", "SPAN"), Kind.OTHER)
    has_failed = fields.get("level") == "ERROR"
    why = str(fields.get("status_message", "error"))
    return _langfuse_span(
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
        usage=_langfuse_usage(fields) if kind is Kind.MODEL else None,
        offered=_offered(embedded_json(fields.get("tool_definitions"))),
    )


def _langfuse_span(fields: dict[str, Any], **known: Any) -> Span:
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


def _langfuse_usage(fields: dict[str, Any]) -> dict[str, Any] | None:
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
