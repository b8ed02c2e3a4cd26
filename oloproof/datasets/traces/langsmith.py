"""LangSmith's runs: from its client, its API and its bulk exports."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from oloproof.datasets.native import read_id
from oloproof.datasets.protocol import Row
from oloproof.datasets.traces import TraceFormat
from oloproof.datasets.traces.spans import Kind, Span, nanoseconds
from oloproof.messages import read_usage
from oloproof.messages.fields import embedded_json, fields_of, first

_KINDS = {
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
            span = _span(fields, row.where, parent)
            yield span
            waiting += ((child, span) for child in fields.get("child_runs", ()))


def _span(run: dict[str, Any], where: str, outer: Span | None) -> Span:
    """`outer` is the span of the run that this one was inside. An export has objects as JSON."""
    run_id = str(first(run, "id", "run_id") or run["id"])
    parent = outer.id if outer else first(run, "parent_run_id")
    trace_id = outer.trace_id if outer else first(run, "trace_id")
    if trace_id is None and parent is not None:
        raise ValueError(f'run {run_id} has a parent but no "trace_id"; export that field too')
    extra = embedded_json(run.get("extra")) or {}
    labels = extra.get("metadata") or embedded_json(first(run, "metadata", "custom_metadata")) or {}
    settings = extra.get("invocation_params") or {}
    kind = _KINDS.get(str(run["run_type"]).lower(), Kind.OTHER)
    outputs = embedded_json(first(run, "outputs"))
    inputs = embedded_json(first(run, "inputs"))
    model = first(settings, "model", "model_name") or (
        isinstance(inputs, dict) and inputs.get("model")
    )
    usage = _usage(run, outputs, labels, model)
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


def _usage(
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
