"""MLflow's traces, as `Trace.to_dict()` gives them. Needs no MLflow."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from oloproof.datasets.files import embedded_json
from oloproof.datasets.native import read_id
from oloproof.datasets.traces import Span, nanoseconds

_ASIDES = ("RETRIEVER", "EMBEDDING", "RERANKER", "PARSER", "MEMORY", "GUARDRAIL", "EVALUATOR")


def is_trace(row: dict[str, Any]) -> bool:
    info = row.get("info")
    return isinstance(info, dict) and "data" in row and ("trace_id" in info or "request_id" in info)


def read_spans(trace: dict[str, Any], where: str) -> Iterator[Span]:
    """Where a key has two spellings, the second is MLflow 2's."""
    info = trace["info"]
    trace_id = str(info.get("trace_id") or info["request_id"])
    labels = {**(info.get("trace_metadata") or info.get("request_metadata") or {})}
    labels.update(info.get("tags") or {})
    state = info.get("state") or info.get("status")
    spans = (trace["data"] or {}).get("spans")
    if not spans:
        # The previews in "info" are cut short, so they cannot stand in.
        raise ValueError(f"trace {trace_id} has no spans; export it with include_spans=True")
    starts = [nanoseconds(s.get("start_time_unix_nano", s.get("start_time"))) for s in spans]
    # The request's time orders the traces. Within its millisecond, the spans' clock does.
    sent = nanoseconds(info["request_time"]) if "request_time" in info else min(starts)
    shift = sent - min(starts) if abs(sent - min(starts)) >= 10**6 else 0
    for span, start in zip(spans, starts, strict=True):
        attributes = span.get("attributes") or {}
        kind = embedded_json(attributes.get("mlflow.spanType"))
        parent = span.get("parent_span_id") or span.get("parent_id")
        end = span.get("end_time_unix_nano", span.get("end_time"))
        status = span.get("status") or {}
        error = None
        if "ERROR" in str(status.get("code", span.get("status_code"))):
            error = status.get("message") or span.get("status_message") or "error"
        elif not parent and state in ("ERROR", "IN_PROGRESS"):
            error = f"the trace's state is {state}"
        yield Span(
            where=where,
            trace_id=trace_id,
            id=str(span.get("span_id") or span["context"]["span_id"]),
            parent=str(parent) if parent else None,
            session=read_id(labels.get("mlflow.trace.session"), "mlflow.trace.session"),
            start=start + shift,
            end=nanoseconds(end) + shift if end else None,
            inputs=embedded_json(attributes.get("mlflow.spanInputs")),
            outputs=embedded_json(attributes.get("mlflow.spanOutputs")),
            error=error,
            tool=str(span["name"]) if kind == "TOOL" else None,
            is_aside=bool(parent) and kind in _ASIDES,
            metadata={k: v for k, v in labels.items() if not k.startswith("mlflow.")} or None,
            is_mlflow=True,
        )
