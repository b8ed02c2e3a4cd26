"""MLflow's traces, as `Trace.to_dict()` gives them. Needs no MLflow."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from oloproof.datasets.native import read_id
from oloproof.datasets.protocol import Row
from oloproof.datasets.traces import TraceFormat
from oloproof.datasets.traces.spans import Kind, Span, handoff_tool, nanoseconds
from oloproof.messages import read_usage
from oloproof.messages.fields import embedded_json

_KINDS = {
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
            kind = _KINDS.get(embedded_json(attributes.get("mlflow.spanType")), Kind.OTHER)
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
                read.usage = _usage(attributes)
            yield read


def _as_handoff(span: Span) -> None:
    span.kind = Kind.TOOL
    span.tool = handoff_tool(str(span.outputs["to_agent"]))
    span.inputs = {}
    span.outputs = None


def _usage(attributes: dict[str, Any]) -> dict[str, Any] | None:
    tokens = embedded_json(attributes.get("mlflow.chat.tokenUsage")) or {}
    costs = embedded_json(attributes.get("mlflow.llm.cost")) or {}
    counts = {key: tokens.get(key) for key in ("input_tokens", "output_tokens", "total_tokens")}
    model = embedded_json(attributes.get("mlflow.llm.model") or attributes.get("model"))
    return read_usage({**counts, "cost": costs.get("total_cost")}, model)
