"""The traces of MLflow, LangSmith and Langfuse, each of which has a shape of its own.

None of their packages is needed to read them.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from oloproof.datasets.protocol import Row
from oloproof.datasets.traces import TraceFormat
from oloproof.datasets.traces.spans import (
    KINDS,
    Kind,
    Span,
    find_pause,
    nanoseconds,
    parsed_if_json,
)
from oloproof.messages.fields import embedded_json, fields_of, first, inside, spelling
from oloproof.messages.usage import read_usage

_LANGSMITH_KINDS = {**KINDS, "prompt": Kind.ASIDE}
_THREADS = ("thread_id", "session_id", "conversation_id")
"""The keys of a LangSmith run's metadata that name its thread. Its own `session_id` does not."""
_BY_TRACING = ("ls_", "lc_", "langgraph_", "LANGSMITH_", "LANGCHAIN_", "checkpoint_", "revision")
"""How the keys begin that LangSmith and LangChain add to a run's metadata."""

_LANGFUSE_KINDS = {
    **{word.upper(): kind for word, kind in KINDS.items()},
    "GENERATION": Kind.MODEL,
    "EVENT": Kind.ASIDE,
    **dict.fromkeys(("SPAN", "AGENT", "CHAIN"), Kind.OTHER),
}
_OF_A_CASE = {"expected", "turns", "messages", "conversation", "group_id", "repeat"}
_OF_A_SCORE = {"trace_id", "name", "source", "data_type"}
_NOT_METADATA = {"id", "input", "output", "metadata", "observations"}
_NO_OBSERVATIONS = (
    "Langfuse's observations are not in the export, or have no input and output, as in some "
    "downloads; export them from its Observations table or its API"
)


class Mlflow(TraceFormat):
    """A trace as `Trace.to_dict()` gives it. Of a key's two spellings, the last is MLflow 2's."""

    name = "mlflow"

    def claims(self, row: Row) -> bool:
        info = row.get("info")
        if not isinstance(info, dict) or "data" not in row or row.has_own_keys:
            return False
        return "trace_id" in info or "request_id" in info

    def spans(self, row: Row) -> Iterator[Span]:
        info = row["info"]
        trace_id = info.get("trace_id") or info["request_id"]
        labels = {**(first(info, "trace_metadata", "request_metadata") or {})}
        labels.update(info.get("tags") or {})
        about = {
            "where": row.where,
            "trace_id": trace_id,
            "session": labels.get("mlflow.trace.session"),
            "metadata": {key: labels[key] for key in labels if not key.startswith("mlflow.")},
        }
        state = first(info, "state", "status")
        spans = [_mlflow_span(one, state, about) for one in (row["data"] or {}).get("spans") or ()]
        if not spans:
            # The previews in "info" are cut short, so they cannot stand in.
            raise ValueError(f"trace {trace_id} has no spans; export it with include_spans=True")
        # The request's time orders the traces. Within its millisecond, the spans' clock does.
        start = min(span.start for span in spans)
        shift = nanoseconds(info.get("request_time", start)) - start
        for span in spans if abs(shift) >= 10**6 else ():
            span.start += shift
            span.end = span.end and span.end + shift
        yield from spans


def _mlflow_span(data: dict[str, Any], state: Any, about: dict[str, Any]) -> Span:
    """`state` is the trace's, and `about` has the fields that all its spans share."""
    attributes = data.get("attributes") or {}

    def value(key: str) -> Any:
        return embedded_json(attributes.get(key))

    parent = first(data, "parent_span_id", "parent_id")
    status = data.get("status") or {}
    error = None
    if "ERROR" in str(status.get("code", data.get("status_code"))):
        error = status.get("message") or data.get("status_message") or "error"
    elif not parent and state in ("ERROR", "IN_PROGRESS"):
        error = f"the trace's state is {state}"
    span = Span(
        id=data.get("span_id") or data["context"]["span_id"],
        parent=parent,
        start=first(data, "start_time_unix_nano", "start_time"),
        end=first(data, "end_time_unix_nano", "end_time") or None,
        kind=KINDS.get(str(value("mlflow.spanType")).lower(), Kind.OTHER),
        name=data.get("name"),
        inputs=value("mlflow.spanInputs"),
        outputs=value("mlflow.spanOutputs"),
        has_outputs="mlflow.spanOutputs" in attributes,
        error=error,
        call_id=value("tool_call_id"),
        offered=value("mlflow.chat.tools"),
        id_key="trace_id",
        **about,
    )
    if span.kind is not Kind.TOOL and span.name == "Handoff" and "to_agent" in str(span.outputs):
        span.hand_off(span.outputs["to_agent"])
    elif span.kind is Kind.MODEL or "mlflow.chat.tokenUsage" in attributes:
        tokens = value("mlflow.chat.tokenUsage") or {}
        counts = {key: tokens.get(key) for key in ("input_tokens", "output_tokens", "total_tokens")}
        counts["cost"] = (value("mlflow.llm.cost") or {}).get("total_cost")
        span.usage = read_usage(counts, value("mlflow.llm.model") or value("model"))
    return span


class LangSmith(TraceFormat):
    """A run from the client, the API or a bulk export. Its children are inside it, or are rows."""

    name = "langsmith"

    def claims(self, row: Row) -> bool:
        return {"run_type", "start_time"} <= row.names and not row.has_own_keys

    def spans(self, row: Row) -> Iterator[Span]:
        waiting = [fields_of(row)]
        while waiting:
            run = waiting.pop()
            span = _langsmith_span(run, row.where)
            yield span
            place = {"parent_run_id": span.id, "trace_id": span.trace_id}
            waiting += (fields_of(child) | place for child in run.get("child_runs", ()))


def _langsmith_span(run: dict[str, Any], where: str) -> Span:
    def value(*keys: str) -> Any:
        return embedded_json(first(run, *keys))  # A bulk export has objects and numbers as text.

    run_id = first(run, "id", "run_id") or run["id"]
    if first(run, "parent_run_id") and not first(run, "trace_id"):
        raise ValueError(f'run {run_id} has a parent but no "trace_id"; export that field too')
    extra = value("extra") or {}
    labels = extra.get("metadata") or value("metadata", "custom_metadata") or {}
    settings = extra.get("invocation_params") or {}
    kind = _LANGSMITH_KINDS.get(str(run["run_type"]).lower(), Kind.OTHER)
    inputs = value("inputs")
    outputs = value("outputs")
    # The server's totals count, or else the counts that the client sent.
    counts = {key: value(key) for key in ("prompt_tokens", "completion_tokens", "total_tokens")}
    if not any(counts.values()):
        counts = inside(outputs, "usage_metadata") or labels.get("usage_metadata") or {}
    model = first(labels, "ls_model_name") or first(settings, "model", "model_name")
    counts = {**counts, "cost": value("total_cost") or None}
    if kind is Kind.TOOL and isinstance(outputs, dict) and outputs.keys() == {"output"}:
        outputs = outputs["output"]  # What is no object is recorded inside one.
    if (error := first(run, "error")) is not None:
        error = str(error).partition("Traceback (most")[0].strip() or "error"
    elif run.get("status") in ("error", "pending"):
        error = f"the run's status is {run['status']}"
    own = {key: label for key, label in labels.items() if not key.startswith(_BY_TRACING)}
    own |= {"tags": tags} if (tags := value("tags")) else {}
    return Span(
        where=where,
        trace_id=first(run, "trace_id") or run_id,
        id=run_id,
        parent=first(run, "parent_run_id"),
        children=value("child_run_ids") or (),
        session=first({"thread_id": run.get("thread_id"), **labels}, *_THREADS),
        start=run["start_time"],
        end=run.get("end_time") or None,
        kind=kind,
        name=run["name"] if kind is Kind.TOOL else "",
        inputs=inputs,
        outputs=outputs,
        has_outputs=outputs is not None,
        error=error,
        call_id=extra.get("tool_call_id"),
        usage=read_usage(counts, model or inside(inputs, "model")),
        offered=settings.get("tools"),
        metadata={key: label for key, label in own.items() if key not in _THREADS},
        id_key="langsmith_trace_id",
    )


class Langfuse(TraceFormat):
    """A trace, an observation, or several of them: from the API, a download or a bulk export."""

    name = "langfuse"

    def claims(self, row: Row) -> bool:
        if row.names.isdisjoint(("timestamp", "start_time", "observations", "traces")):
            return False
        if row.names >= _OF_A_SCORE:  # A bulk export always has these. They hold no conversation.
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
                session = {} if "session_id" in map(spelling, trace) else {"sessionId": row["id"]}
                yield from _trace(trace | session, row.where)
        elif isinstance(row.get("trace"), dict):
            listed = row["observations"] or row["trace"].get("observations")
            yield from _trace({**row["trace"], "observations": listed}, row.where)
        elif _is_download(row):
            yield from (_observation(item, row.where, row.where) for item in row["observations"])

    def finish(self, spans: list[Span]) -> None:
        """Decode what was encoded twice, and mark the traces whose observations say nothing."""
        is_twice = _is_encoded_twice(spans)
        observed = {s.trace_id for s in spans if s.parent and (s.inputs or s.has_outputs)}
        for span in spans:
            if is_twice:
                span.inputs = parsed_if_json(span.inputs)
                span.outputs = parsed_if_json(span.outputs)
            if span.kind is Kind.MODEL and isinstance(span.inputs, list):
                offered = [item["content"] for item in span.inputs if _is_definition(item)]
                span.inputs = [item for item in span.inputs if not _is_definition(item)]
                span.offered = offered or span.offered
            if span.trace_id not in observed:
                span.unseen = _NO_OBSERVATIONS
                span.gap = _NO_OBSERVATIONS if span.kind is Kind.MODEL else None


def _is_trace(row: Row) -> bool:
    names = row.names
    if not {"id", "timestamp"} <= names or not names.isdisjoint(_OF_A_CASE) or "trace_id" in names:
        return False
    if not names.isdisjoint(("observations", "html_path", "bookmarked")):
        return True
    return "session_id" in names and ("project_id" in names or {"input", "tags"} <= names)


def _is_observation(row: Row) -> bool:
    if not {"id", "start_time"} <= row.names or str(row.get("type")) not in _LANGFUSE_KINDS:
        return False
    return "trace_id" in row.names or "parent_observation_id" in row.names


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


def _trace(row: dict[str, Any], where: str) -> list[Span]:
    """A span for the trace itself, and one for each observation that is inside it."""
    fields = fields_of(row)
    if "project_id" in row:  # A bulk export writes "" for what is not set.
        fields = {key: value for key, value in fields.items() if value != ""}
    trace_id = fields["id"]
    listed = embedded_json(fields.get("observations")) or []
    below = [_observation(item, where, trace_id) for item in listed if not isinstance(item, str)]
    root = _langfuse_span(
        fields,
        where=where,
        trace_id=trace_id,
        id=f"trace {trace_id}",
        start=fields["timestamp"],
        end=max((span.end for span in below if span.end is not None), default=None),
        usage=read_usage({"cost": fields.get("total_cost") or None}),
        children=[item for item in listed if isinstance(item, str)],
    )
    labels = embedded_json(fields.get("metadata"))
    metadata = dict(labels) if isinstance(labels, dict) else {}
    metadata |= {key: value for key, value in row.items() if spelling(key) not in _NOT_METADATA}
    for span in (root, *below):
        span.metadata = metadata
    return [root, *below]


def _observation(row: dict[str, Any], where: str, trace_id: str) -> Span:
    """`trace_id` serves where the observation has none of its own."""
    # An export writes "" for what is not set.
    fields = {spelling(key): value for key, value in row.items() if value not in (None, "")}
    trace_id = fields.get("trace_id", trace_id)
    kind = _LANGFUSE_KINDS.get(fields.get("type", "SPAN"), Kind.OTHER)
    why = str(fields.get("status_message", "error"))
    return _langfuse_span(
        fields,
        where=where,
        trace_id=trace_id,
        id=fields["id"],
        parent=fields.get("parent_observation_id") or f"trace {trace_id}",
        start=fields["start_time"],
        end=fields.get("end_time"),
        kind=kind,
        name=fields["name"] if kind is Kind.TOOL else "",
        error=why if fields.get("level") == "ERROR" or find_pause(why) else None,
        usage=_langfuse_usage(fields) if kind is Kind.MODEL else None,
        # An export has the tools by name, each with its description and parameters.
        offered=[
            {"name": name, "parameters": inside(about, "parameters")}
            for name, about in _values(fields.get("tool_definitions")).items()
        ],
    )


def _langfuse_span(fields: dict[str, Any], **known: Any) -> Span:
    return Span(
        session=fields.get("session_id"),
        inputs=parsed_if_json(fields.get("input")),
        outputs=parsed_if_json(fields.get("output")),
        has_outputs="output" in fields,
        id_key="langfuse_trace_id",
        **known,
    )


def _is_encoded_twice(spans: list[Span]) -> bool:
    """Whether the inputs are still JSON after one decoding, as they are in some exports.

    A user may type JSON or quotes too, so one message proves nothing. A model's input does.
    """
    given = [span for span in spans if span.inputs is not None]
    twice = [span for span in given if parsed_if_json(span.inputs) is not span.inputs]
    if any(s.kind is Kind.MODEL and not isinstance(parsed_if_json(s.inputs), str) for s in twice):
        return True
    return bool(twice) and len(twice) == len(given)


def _is_definition(message: Any) -> bool:
    """Whether a message is a tool on offer, which Langfuse's LangChain handler lists as one."""
    if inside(message, "role") != "tool" or len(message) != 2:
        return False
    content = message.get("content")
    return isinstance(content, dict) and ("function" in content or "input_schema" in content)


def _langfuse_usage(fields: dict[str, Any]) -> dict[str, Any] | None:
    """A generation's tokens and cost. Langfuse writes 0 for either where it does not know."""
    counts = _values(fields.get("usage_details") or fields.get("usage"))
    # Cached and reasoning tokens are counted apart, under names that begin with their side.
    for side in ("input", "output"):
        kinds = [key for key in counts if key.startswith(f"{side}_") and "cost" not in key]
        if "usage_details" in fields and isinstance(counts.get(side), int | float):
            counts[side] += sum(n for n in map(counts.pop, kinds) if isinstance(n, int | float))
    cost = _values(fields.get("cost_details")).get("total")
    cost = cost or embedded_json(first(fields, "calculated_total_cost", "total_cost"))
    counts["cost"] = cost or None
    usage = read_usage(counts, first(fields, "model", "provided_model_name"))
    return usage if usage and usage.get("total_tokens") else None


def _values(details: Any) -> dict[str, Any]:
    """An object as data. An export may write it, and each of its values, as text."""
    data = embedded_json(details)
    return {k: embedded_json(v) for k, v in data.items()} if isinstance(data, dict) else {}
