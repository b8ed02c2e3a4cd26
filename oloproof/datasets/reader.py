"""The one way in: find each row's format, and make cases of the native rows that it yields.

What no format claims is refused with what it seems to be, and is never taken for a native row.
"""

from __future__ import annotations

import collections
import functools
import gc
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, overload

import attrs

from oloproof.datasets.formats import chats, tables, test_sets
from oloproof.datasets.native import SESSION_KEYS, native_case, near_miss, with_id
from oloproof.datasets.protocol import (
    OWN_KEYS,
    DatasetFormat,
    LeftOut,
    NativeRow,
    Outcome,
    Refusal,
    Row,
    listed_rows,
)
from oloproof.datasets.sources import Sources, as_row, copied_row
from oloproof.datasets.traces.otel import Jaeger, OpenTelemetry
from oloproof.datasets.traces.platforms import Langfuse, LangSmith, Mlflow
from oloproof.messages.fields import spelling
from oloproof.messages.read import is_message
from oloproof.messages.records import UnknownShape
from oloproof.model.case import Case
from oloproof.model.errors import DatasetError, SetupError, describe
from oloproof.model.words import count, some, suggest

_BY_SIGNATURE: tuple[DatasetFormat, ...] = (
    *(chats.Messages(), chats.ShareGpt(), chats.PydanticAi(), chats.Vercel()),
    *(chats.TauBench(), chats.Tau2()),
    *(test_sets.DeepEval(), test_sets.Ragas(), test_sets.Inspect(), test_sets.Adk()),
    *(test_sets.Alpaca(), Mlflow(), OpenTelemetry(), Jaeger(), Langfuse(), LangSmith()),
)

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


@attrs.frozen(kw_only=True)
class Dataset(Sequence[Case]):
    """A sequence of cases, each with its own `Case.key`."""

    cases: tuple[Case, ...] = attrs.field(repr=lambda cases: count(len(cases), "case"))
    formats: tuple[str, ...] = ()
    left_out: tuple[LeftOut, ...] = ()
    passed_over: tuple[LeftOut, ...] = attrs.field(default=(), eq=False)
    """A folder's notes, code and hidden files, and a workbook's hidden sheets."""

    @overload
    def __getitem__(self, index: int) -> Case: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Case]: ...
    def __getitem__(self, index: int | slice) -> Case | Sequence[Case]:
        return self.cases[index]

    def __len__(self) -> int:
        return len(self.cases)

    def __iter__(self) -> Iterator[Case]:
        return iter(self.cases)

    @property
    def warnings(self) -> tuple[str, ...]:
        """What gave no case, to print beside the gate."""
        found = []
        if self.left_out:
            rows = count(len(self.left_out), "row")
            found.append(f"{rows} left out of the dataset: {some(map(str, self.left_out), 3)}.")
        if self.passed_over:
            names = some((entry.where for entry in self.passed_over), 10)
            found.append(f"Passed over, and not in the dataset: {names}.")
        return tuple(found)


def read_dataset(
    source: Any,
    *,
    format: str | DatasetFormat | None = None,
    plugins: Iterable[DatasetFormat] = (),
    sessions: Iterable[str] | None = None,
    base: Path | None = None,
    on_unknown: str = "refuse",
) -> Dataset:
    """Read a file, a folder, or an iterable of paths, rows, cases or MLflow traces.

    Each row's format is found among ours and the `plugins`, unless `format` gives it. Paths are
    relative to `base`, or else to the working directory. `sessions` keeps only the cases with
    these ids or group ids. `on_unknown` is `refuse` or `skip`, for a conversation that is well
    formed but cannot be understood. Raises DatasetError.
    """
    if on_unknown not in ("refuse", "skip"):
        raise DatasetError(f'on_unknown is "refuse" or "skip"; found {on_unknown!r}')
    if not isinstance(source, Dataset):
        reader = _Reader(plugins, format, skips_unknown=on_unknown == "skip")
        # Reading makes many objects and no cycles, so collections would only slow a large file.
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            source = reader.read(source, base or Path())
        finally:
            if was_enabled:
                gc.enable()
    dataset: Dataset = source
    return dataset if sessions is None else _select(dataset, sessions)


def _select(dataset: Dataset, sessions: Iterable[str]) -> Dataset:
    wanted = {sessions} if isinstance(sessions, str) else {str(session) for session in sessions}
    if not wanted:
        raise DatasetError("sessions is empty; leave it out to read every session")
    known = {name for case in dataset for name in (case.id, case.group_id) if name is not None}
    if unknown := sorted(wanted - known):
        raise DatasetError(
            f'the dataset has no session "{unknown[0]}"; {suggest(unknown[0], known)}'
        )
    cases = tuple(case for case in dataset if case.id in wanted or case.group_id in wanted)
    return attrs.evolve(dataset, cases=cases)


class _Claimed(list[Row]):
    """The rows that one format claimed. It notes which one the format has got to, for messages."""

    def __init__(self, format: DatasetFormat) -> None:
        super().__init__()
        self.format = format
        self._current: Row | None = None

    def __iter__(self) -> Iterator[Row]:
        for row in super().__iter__():
            self._current = row
            yield row
        self._current = None

    @property
    def where(self) -> str:
        """The place of that row, or of them all if the format does not take them one by one."""
        if self._current is not None:
            return self._current.where
        return self[0].where if len(self) == 1 else f"{self[0].where} to {self[-1].where}"


@attrs.define
class _Found:
    """A case, and what the checks across cases need to know of its row."""

    case: Case
    where: str
    path: Path | None
    session: str | None


class _Reader:
    """Reads one dataset, in our formats and the plugins', unless the user has `chosen` one."""

    def __init__(
        self,
        plugins: Iterable[DatasetFormat],
        chosen: str | DatasetFormat | None,
        *,
        skips_unknown: bool,
    ) -> None:
        self._asked = list(_BY_SIGNATURE)
        # Their keys are everyday words, so these get only the rows that no other format claims.
        self._last_resorts: list[DatasetFormat] = [tables.Table(), _Native()]
        named = {format.name: format for format in (*self._asked, *self._last_resorts)}
        for plugin in map(_checked, plugins):
            if plugin.name not in named:
                self._asked.append(plugin)
            if named.setdefault(plugin.name, plugin) is not plugin:
                raise SetupError(f'two dataset formats are named "{plugin.name}"; rename one')
        if isinstance(chosen, str):
            name = chosen if chosen in named else chosen.strip().lower().replace("_", "-")
            if name not in named:
                raise SetupError(f'no dataset format is named "{chosen}"; {suggest(name, named)}')
            chosen = named[name]
        self._chosen = chosen
        if chosen is not None:
            self._asked = [_checked(chosen)]
        self._skips_unknown = skips_unknown
        self._used: dict[str, None] = {}
        self._left_out: list[LeftOut] = []

    def read(self, source: Any, base: Path) -> Dataset:
        sources = Sources(base, lambda row: self._format_of(row) is not None)
        across_files: dict[str, _Claimed] = {}
        found: list[_Found] = []
        for path, rows in sources.open(source):
            found += self._read_file(path, rows, across_files)
        while across_files:
            found += self._cases(across_files.pop(next(iter(across_files))), None)
        if not found:
            names = some(map(str, sources.paths.values()))
            unread = [*self._left_out, *sources.passed_over]
            why = f"; left out: {some(map(str, unread), 3)}" if unread else ""
            raise DatasetError(f"{names}{': ' if names else ''}the dataset is empty{why}")
        if len(sources.paths) > 1:
            found = _without_twins(found)
        _identify(found)
        return Dataset(
            cases=_grouped_by_session(found),
            formats=tuple(self._used),
            left_out=tuple(self._left_out),
            passed_over=tuple(sources.passed_over),
        )

    def _read_file(
        self, path: Path | None, rows: Iterator[Row], across_files: dict[str, _Claimed]
    ) -> list[_Found]:
        """One file's cases, in the order of its rows. Rows of traces go to `across_files`."""
        own: dict[str, _Claimed] = {}
        places: dict[str, int] = {}
        for format, row in self._with_formats(self._with_lists_joined(rows)):
            claimed = own.get(format.name) or across_files.get(format.name)
            if claimed is None:
                self._used[format.name] = None
                shelf = across_files if getattr(format, "across_files", False) else own
                claimed = shelf[format.name] = _Claimed(format)
            claimed.append(row)
            places[row.where] = len(places)
        found = [one for claimed in own.values() for one in self._cases(claimed, path)]
        if len(own) > 1:
            found.sort(key=lambda one: places.get(one.where, len(places)))
        return found

    def _with_lists_joined(self, rows: Iterable[Row]) -> Iterator[Row]:
        """The rows, with one chat log in the place of each array that is a list of messages."""
        for array, run in itertools.groupby(rows, lambda row: row.array):
            first = next(run)
            if not array or not is_message(first) or self._claimant(first):
                yield first
                yield from run  # noqa: B031
            elif chats.is_one_conversation(listed := [first, *run]):  # noqa: B031
                yield Row(first.where, {"messages": list(map(dict, listed))})
            else:
                yield from listed

    def _with_formats(self, rows: Iterable[Row]) -> Iterator[tuple[DatasetFormat, Row]]:
        """Each row after its format. An object that only lists rows stands for those."""
        for row in rows:
            if (listed := listed_rows(row)) is not None and self._claimant(row) is None:
                numbered = enumerate(listed, 1)
                inner = (as_row(f"{row.where} (item {n})", item) for n, item in numbered)
                yield from self._with_formats(inner)
            elif (format := self._format_of(row)) is not None:
                yield format, row
            else:
                raise DatasetError(f"{row.where}: {_why_unknown(row, self._asked)}")

    def _format_of(self, row: Row) -> DatasetFormat | None:
        if format := self._chosen or self._claimant(row):
            return format
        for format in self._last_resorts:
            if format.claims(row):
                return format
        return None

    def _claimant(self, row: Row) -> DatasetFormat | None:
        """The one format that knows the row by its signature. Raises DatasetError if two do."""
        found = []
        for format in self._asked:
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

    def _cases(self, rows: _Claimed, path: Path | None) -> Iterator[_Found]:
        for outcome in _outcomes(rows):
            if isinstance(outcome, LeftOut):
                self._left_out.append(outcome)
                continue
            try:
                if isinstance(outcome, Refusal):
                    raise outcome.error
                yield _Found(native_case(outcome), outcome.where, path, _session(outcome))
            except UnknownShape as error:
                if not self._skips_unknown:
                    stop = "" if str(error).endswith(("?", ".")) else "."
                    raise DatasetError(
                        f"{outcome.where}: {error}{stop} To leave such conversations out, pass "
                        'on_unknown="skip" to read_dataset, or --on-unknown skip to oloproof '
                        "dataset"
                    ) from None
                self._left_out.append(LeftOut(where=outcome.where, why=str(error)))
            except ValueError as error:
                raise DatasetError(f"{outcome.where}: {error}") from None


def _outcomes(rows: _Claimed) -> Iterator[Outcome]:
    """What a format yields for its rows. Whatever it raises stops the reading, with a place."""
    name = rows.format.name
    item = None
    try:
        for item in rows.format.read(rows):
            if isinstance(item, Outcome):
                yield item
            elif chats.Messages().claims(row := copied_row(rows.where, item)):
                yield from chats.Messages().read([row])  # A log is easiest for a plugin to write.
            else:
                yield NativeRow(row.where, row)
    except Refusal as refusal:
        raise DatasetError(f"{refusal.where}: {refusal.error}") from None
    except Exception as error:
        cause = describe(error).removeprefix(f"DatasetError: {rows.where}: ")
        problem = f'the format "{name}" could not read this: {cause}'
        raise DatasetError(f"{rows.where}: {problem}") from None
    if item is None:
        yield LeftOut(where=rows.where, why=f'the format "{name}" found no conversation')


def _session(row: Row) -> str | None:
    if row.names.isdisjoint(SESSION_KEYS):
        return None
    values = (value for key, value in row.items() if spelling(key) in SESSION_KEYS)
    return next((str(value) for value in values if value not in (None, "")), None)


def _without_twins(found: list[_Found]) -> list[_Found]:
    """Count a case once that is both in a workbook and in the CSV file that was saved from it."""
    seen: dict[tuple[Any, ...], _Found] = {}
    kept = []
    for one in found:
        first = one
        if one.path is not None:
            stem = one.path.name.removesuffix(".gz").rpartition(".")[0]
            first = seen.setdefault((one.path.parent, stem, with_id(one.case).key), one)
        if first.path == one.path or first.case != one.case:
            kept.append(one)
    return kept


def _identify(found: list[_Found]) -> None:
    """Give each case an id that only its own trials share."""
    places: dict[tuple[str, int], str] = {}
    firsts: dict[str, _Found] = {}
    copies: collections.Counter[tuple[str, int]] = collections.Counter()
    for one in found:
        if not one.case.id:
            one.case = with_id(one.case)
            copies[one.case.key] += 1
            if (copy := copies[one.case.key]) > 1:
                one.case = attrs.evolve(one.case, id=f"{one.case.id}-{copy}")
        case = one.case
        if case.key in places:
            raise DatasetError(
                f'{one.where}: duplicate id "{case.id}", first used at {places[case.key]}; give '
                'each case its own id, or each trial of one case its own "repeat"'
            )
        places[case.key] = one.where
        first = firsts.setdefault(case.id, one)
        if first.case.group_id != case.group_id:
            raise DatasetError(
                f'{one.where}: trials of case "{case.id}" must share a group_id, but this one has '
                f"{case.group_id!r} and the one at {first.where} has {first.case.group_id!r}"
            )


def _grouped_by_session(found: list[_Found]) -> tuple[Case, ...]:
    """The cases, with a session's id as the `group_id` of those that share it and have none."""
    sessions = {
        one.case.id: one.session for one in found if one.session and one.case.group_id is None
    }
    sizes = collections.Counter(sessions.values())
    shared = {case_id: session for case_id, session in sessions.items() if sizes[session] > 1}
    cases = (one.case for one in found)
    return tuple(attrs.evolve(c, group_id=shared[c.id]) if c.id in shared else c for c in cases)


class _Native:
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


def _why_unknown(row: Row, formats: Sequence[DatasetFormat]) -> str:
    if seems := _seems_to_be(row):
        return seems + ('. If it is a native row, pass format="native"' if "input" in row else "")
    if key := next((key for key in OWN_KEYS if key in row), None):
        return f'"{key}" must be a list; found {row[key]!r:.80}'
    hints = [f'"{meant}" for "{key}"' for key in row if (meant := near_miss(key, OWN_KEYS))]
    hint = f" (did you mean {hints[0]}?)" if hints and len(row) < 8 else ""
    keys = some((f'"{key:.40}"' for key in row), 12) or "none"
    return (
        f"unknown shape of row, with the keys {keys}{hint}. A native row has "
        '"input" or "turns", a chat log has "messages", and a table has conversation_id and '
        f"user. The other formats are {', '.join(format.name for format in formats[1:])}. For "
        "any other shape, pass a generator of rows, or write a format"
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


def _checked(format: DatasetFormat) -> DatasetFormat:
    """The object, if it has all that a format needs."""
    for name in ("name", "claims", "read"):
        value = getattr(format, name, None)
        if not (isinstance(value, str) if name == "name" else callable(value)):
            raise SetupError(
                "a dataset format is an object with name, claims(row) and read(rows); "
                f"{format!r:.80} has no {name}"
            )
    return format
