"""Which format a row is in, and for a row that is in none, what it seems to be."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from oloproof.datasets.formats.chats import Messages, PydanticAi, ShareGpt, Vercel
from oloproof.datasets.formats.tables import Table
from oloproof.datasets.formats.tau_bench import Tau2, TauBench
from oloproof.datasets.formats.test_sets import Adk, Alpaca, DeepEval, Inspect, Ragas
from oloproof.datasets.native import near_miss
from oloproof.datasets.protocol import OWN_KEYS, DatasetFormat, NativeRow, Row
from oloproof.datasets.traces.langfuse import Langfuse
from oloproof.datasets.traces.langsmith import LangSmith
from oloproof.datasets.traces.mlflow import Mlflow
from oloproof.datasets.traces.otel import Jaeger, OpenTelemetry
from oloproof.messages import is_message
from oloproof.model.errors import DatasetError, SetupError, describe
from oloproof.model.words import some, suggest

_AS_ROWS = 'yield {"turns": [the question], "expected": ...} for each, from a generator'
_AS_SPANS = "export them as OTLP JSON, or write a format for them"
_AS_ALPACA = 'rename "response" to "output"'
_INSTRUMENTED = "save each run's to_input_list(), or trace it with OpenInference or MLflow"
_AS_MESSAGES = 'put the messages of each conversation in one row, as {"messages": [...]}'

# Shapes that are met often and are not read: the keys that tell one, what it is, and what to do.
_NOT_READ = [
    ("span_id root_span_id", "a span of Braintrust's", _AS_SPANS),
    ("op_name trace_id", "a call of Weave's", _AS_SPANS),
    ("context_span_id", "a span of Phoenix's, from a data frame", _AS_SPANS),
    ("trace_id local_endpoint", "a span of Zipkin's", _AS_SPANS),
    ("span_data trace_id", "a span of the OpenAI Agents SDK's own tracing", _INSTRUMENTED),
    ("object workflow_name", "a trace of the OpenAI Agents SDK's own tracing", _INSTRUMENTED),
    ("schema_version current_turn", "a run's state, from the OpenAI Agents SDK", _INSTRUMENTED),
    ("trace_id start_time", "a span of a tracing tool", _AS_SPANS),
    ("input type start_time", "a span of a tracing tool", _AS_SPANS),
    ("span_id parent_span_id", "a span of a tracing tool", _AS_SPANS),
    ("input output start_time project_id", "a trace of a tracing tool", _AS_SPANS),
    ("input output start_time end_time name", "a trace of a tracing tool", _AS_SPANS),
    ("instruction input response", "Alpaca's row, with another name for its answer", _AS_ALPACA),
    ("inputs expectations", "an evaluation record of MLflow's", _AS_ROWS),
    ("inputs outputs", "an example from a dataset of LangSmith's or MLflow's", _AS_ROWS),
    ("inputs dataset_id", "an example from a dataset of LangSmith's", _AS_ROWS),
    ("vars assert", "a test of promptfoo's", _AS_ROWS),
    ("query expected_tool_use", "a test in ADK's oldest format", "convert it to an eval set"),
    ("query reference", "a test in ADK's oldest format", "convert it to an eval set"),
    ("user_scenario", "a task of tau2-bench's", 'yield {"input": {"goal": ...}} for each'),
    ("custom_id body", "a request of a batch", 'yield its "body", which has the messages'),
    ("custom_id response", "a response of a batch", "join it to its request's messages"),
    ("model input instructions", "a request to the Responses API", _AS_MESSAGES),
    ("model input previous_response_id", "a request to the Responses API", _AS_MESSAGES),
    ("input output object", "a response of the Responses API", _AS_MESSAGES),
    ("request response", "a request to a model, with its response", _AS_MESSAGES),
    ("message session_id uuid", "one message of Claude Code's or its SDK's", _AS_MESSAGES),
    ("mapping current_node", "an export from ChatGPT", _AS_MESSAGES),
    ("chat_messages uuid", "an export from Claude", _AS_MESSAGES),
    ("chosen rejected", "a pair of preferences", _AS_MESSAGES),
    ("role parts", "one message", _AS_MESSAGES),
    ("type content", "one message", _AS_MESSAGES),
]


class Native:
    """Our own rows, which need no converting."""

    name = "native"

    def claims(self, row: Row) -> bool:
        names = row.names
        if "turns" in names:
            return True
        if "input" not in names:
            return False
        # Many tools have a key named "input", and mean something else by the rest.
        is_script = isinstance(row.get("input"), dict) and "turns" in row["input"]
        return is_script or "expected" in names or _seems_to_be(row) is None

    def read(self, rows: Sequence[Row]) -> Iterable[Any]:
        return (NativeRow(row.where, row.decoded()) for row in rows)


_BY_SIGNATURE: tuple[DatasetFormat, ...] = (
    *(Messages(), ShareGpt(), PydanticAi(), Vercel(), TauBench(), Tau2()),
    *(DeepEval(), Ragas(), Inspect(), Adk(), Alpaca()),
    *(Mlflow(), OpenTelemetry(), Jaeger(), Langfuse(), LangSmith()),
)
_LAST_RESORTS: tuple[DatasetFormat, ...] = (Table(), Native())
"""Their keys are everyday words, so they get only the rows that no other format claims."""


class Detector:
    """Finds each row's format among ours and the plugins', unless the user has `chosen` one."""

    def __init__(
        self, plugins: Iterable[DatasetFormat], chosen: str | DatasetFormat | None
    ) -> None:
        self._formats = list(_BY_SIGNATURE)
        named = {format.name: format for format in (*_BY_SIGNATURE, *_LAST_RESORTS)}
        for plugin in map(_checked, plugins):
            if plugin.name not in named:
                self._formats.append(plugin)
            if named.setdefault(plugin.name, plugin) is not plugin:
                raise SetupError(f'two dataset formats are named "{plugin.name}"; rename one')
        if isinstance(chosen, str):
            name = chosen if chosen in named else chosen.strip().lower().replace("_", "-")
            if name not in named:
                raise SetupError(f'no dataset format is named "{chosen}"; {suggest(name, named)}')
            chosen = named[name]
        self.chosen = None if chosen is None else _checked(chosen)

    def claimant(self, row: Row) -> DatasetFormat | None:
        """The one format that knows the row by its signature. Raises DatasetError if two do."""
        asked = self._formats if self.chosen is None else [self.chosen]
        found = []
        for format in asked:
            try:
                if format.claims(row):
                    found.append(format)
            except Exception as error:
                raise DatasetError(
                    f'{row.where}: the format "{format.name}" failed when asked whether it claims '
                    f"this row: {describe(error)}"
                ) from None
        if len(found) > 1:
            first, second = (format.name for format in found[:2])
            raise DatasetError(
                f'{row.where}: both "{first}" and "{second}" claim this row; say which format it '
                f'is, as in format="{second}" or --format {second}'
            )
        return found[0] if found else None

    def last_resort(self, row: Row) -> DatasetFormat:
        """The format of a row that none claims. Raises DatasetError if it is not ours either."""
        if self.chosen is not None:
            return self.chosen
        for format in _LAST_RESORTS:
            if format.claims(row):
                return format
        raise DatasetError(f"{row.where}: {self._unknown(row)}")

    def knows(self, row: Row) -> bool:
        """Whether the row would be read at all."""
        if self.chosen is not None or self.claimant(row) is not None:
            return True
        return any(format.claims(row) for format in _LAST_RESORTS)

    def _unknown(self, row: Row) -> str:
        if seems := _seems_to_be(row):
            is_ours = '. If it is a native row, pass format="native"' if "input" in row else ""
            return seems + is_ours
        if key := next((key for key in OWN_KEYS if key in row), None):
            return f'"{key}" must be a list; found {row[key]!r:.80}'
        hints = [f'"{meant}" for "{key}"' for key in row if (meant := near_miss(key, OWN_KEYS))]
        hint = f" (did you mean {hints[0]}?)" if hints and len(row) < 8 else ""
        keys = some((f'"{key:.40}"' for key in row), 12) or "none"
        return (
            f"unknown shape of row, with the keys {keys}{hint}. A native row has "
            '"input" or "turns", a chat log has "messages", and a table has conversation_id and '
            f"user. The other formats are {', '.join(f.name for f in self._formats[1:])}. For any "
            "other shape, pass a generator of rows, or write a format"
        )


def _seems_to_be(row: Row) -> str | None:
    """What a row is that looks like another tool's, and what to do with it."""
    if known := _known_shape(row.names):
        return known
    given = row.get("input")
    if "model" in row and isinstance(given, list) and any(map(is_message, given)):
        return f"this seems to be a request to a model, which is not read; {_AS_MESSAGES}"
    if row.get("input", "absent") in ("", None):
        # The question is then under some other key, which would only be metadata.
        for key, value in row.items():
            if isinstance(value, str) and " " in value and key != "id":
                return f'"input" is empty, and "{key}" has text; put the question in "input"'
    return None


@functools.lru_cache(maxsize=1024)
def _known_shape(names: frozenset[str]) -> str | None:
    for keys, what, advice in _NOT_READ:
        # Beside an input, the keys of a shape that has none are a native row's metadata.
        may_have_input = advice is _AS_SPANS or "input" in keys.split()
        if names.issuperset(keys.split()) and (may_have_input or "input" not in names):
            return f"this seems to be {what}, which is not read; {advice}"
    return None


def _checked(format: Any) -> DatasetFormat:
    """The object, if it has all that a format needs."""
    lacks = [name for name in ("claims", "read") if not callable(getattr(format, name, None))]
    if not isinstance(getattr(format, "name", None), str):
        lacks.insert(0, "name")
    if lacks:
        raise SetupError(
            "a dataset format is an object with name, claims(row) and read(rows); "
            f"{format!r:.80} has no {lacks[0]}"
        )
    checked: DatasetFormat = format
    return checked
