"""One way in: find each row's format from its content, and gather the cases."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import attrs

from oloproof.datasets import files, messages, mlflow, native, otel
from oloproof.datasets.dataset import Dataset, LeftOut
from oloproof.datasets.table import table_cases
from oloproof.datasets.traces import Span, Traces
from oloproof.model.case import Case
from oloproof.model.codec import snapshot
from oloproof.model.errors import DatasetError, describe
from oloproof.model.files import read_text
from oloproof.model.words import some, suggest

_SHAPES = (
    'native rows ("input" or "turns"), OpenAI or Anthropic "messages", ShareGPT "conversations", '
    'MLflow traces ("info" and "data"), OpenTelemetry spans, and tables with the columns '
    "conversation_id and user. For any other shape, pass a generator of rows"
)


def read_dataset(
    source: Any,
    *,
    sessions: Iterable[str] | None = None,
    base: Path | None = None,
    on_unknown: str = "refuse",
) -> Dataset:
    """Read a file, a folder, or an iterable of paths, rows, cases or MLflow traces.

    Paths are relative to `base`, or else to the working directory. `sessions` keeps only the
    cases with these ids or group ids. Raises DatasetError.
    """
    dataset = source if isinstance(source, Dataset) else _Reader(base or Path()).read(source)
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


class _Reader:
    def __init__(self, base: Path) -> None:
        self.base = base
        self.paths: dict[Path, Path] = {}
        self.found: list[tuple[str, Case]] = []
        self.formats: dict[str, None] = {}
        self.left_out: list[LeftOut] = []
        self.traces = Traces()

    def read(self, source: Any) -> Dataset:
        if isinstance(source, str | os.PathLike | Mapping):
            source = [source]
        elif hasattr(source, "columns"):
            raise DatasetError(
                'a data frame is not a dataset; pass frame.to_dict("records"), or for MLflow, '
                'search_traces(return_type="list")'
            )
        elif not isinstance(source, Iterable) or isinstance(source, bytes):
            advice = "; call it to get its rows" if callable(source) else ""
            raise DatasetError(
                f"a dataset is a path or an iterable of rows; found {type(source).__name__}{advice}"
            )
        for number, item in enumerate(source, 1):
            if isinstance(item, str | os.PathLike):
                self.add_path(self.base / item)
            else:
                self.add_object(f"row {number}", item)
        for entry in self.traces.cases():
            if isinstance(entry, LeftOut):
                self.left_out.append(entry)
            else:
                self.found.append(entry)
        if not self.found:
            names = some(map(str, self.paths.values()))
            why = f"; left out: {some(map(str, self.left_out), 3)}" if self.left_out else ""
            raise DatasetError(f"{names}{': ' if names else ''}the dataset is empty{why}")
        return Dataset(
            cases=_identified(self.found),
            formats=tuple(self.formats),
            left_out=tuple(self.left_out),
        )

    def add_path(self, path: Path) -> None:
        if (real := Path(os.path.realpath(path))) in self.paths:
            return  # Named twice, or named beside its folder.
        self.paths[real] = path
        if os.path.isdir(path):
            for entry in files.list_folder(path):
                if isinstance(entry, LeftOut):
                    self.left_out.append(entry)
                else:
                    self.add_path(entry)
            return
        text = read_text(path, DatasetError, files.MAX_FILE_BYTES)
        if files.is_json(text):
            for where, row in files.json_rows(text, str(path)):
                self.add_row(where, row)
        elif text.strip():
            self.found += table_cases(text, str(path))
            self.formats["table"] = None

    def add_object(self, where: str, item: Any) -> None:
        """A row from Python: copied, and held to the rules for a row from a file."""
        recording = None
        if isinstance(item, Case):
            recording, item = item.recording, native.write_row(attrs.evolve(item, recording=None))
        elif hasattr(item, "info") and hasattr(item, "data") and hasattr(item, "to_dict"):
            item = item.to_dict()
        try:
            row = snapshot(item, strict=True)
            files.check_depth(row)
        except (TypeError, ValueError, RecursionError) as error:
            raise DatasetError(f"{where}: a row must be JSON data: {error}") from None
        self.add_row(where, row)
        if recording is not None:
            self.found[-1] = where, attrs.evolve(self.found[-1][1], recording=recording)

    def add_row(self, where: str, row: Any) -> None:
        try:
            self.recognise(where, row)
        except ValueError as error:
            raise DatasetError(f"{where}: {error}") from None
        except RecursionError:
            raise DatasetError(f"{where}: {files.TOO_DEEP}") from None

    def recognise(self, where: str, row: Any) -> None:
        if not isinstance(row, dict):
            raise ValueError(f"a row must be an object; found {row!r:.80}")
        fields = native.known_keys(row)
        chat = next((key for key in messages.KEYS if isinstance(fields.get(key), list)), None)
        if "input" in fields or ("turns" in fields and chat is None):
            self.formats["native"] = None
            self.found.append((where, native.native_case(fields)))
        elif chat is not None:
            self.formats["sharegpt" if chat == "conversations" else "messages"] = None
            if case := messages.chat_case(fields, chat):
                self.found.append((where, case))
            else:
                self.left_out.append(LeftOut(where=where, why="no user message"))
        elif mlflow.is_trace(row):
            self.add_spans("mlflow", mlflow.read_spans(row, where))
        elif otel.is_export(row):
            self.add_spans("opentelemetry", otel.read_spans(row, where))
        elif isinstance(row.get("traces"), list):  # What `mlflow traces search` prints.
            for number, trace in enumerate(row["traces"], 1):
                self.add_row(f"{where} (trace {number})", trace)
        else:
            raise ValueError(_unknown_shape(row))

    def add_spans(self, name: str, spans: Iterable[Span]) -> None:
        self.formats[name] = None
        try:
            for span in spans:
                self.traces.add(span)
        except (AttributeError, KeyError, TypeError) as error:
            # Programs write these files, so one message serves for every way to damage them.
            raise ValueError(
                f"not a whole {name} trace ({describe(error)}); export it again"
            ) from None


def _unknown_shape(row: dict[str, Any]) -> str:
    telling = ("input", "turns", "messages", "conversations")
    if key := next((key for key in telling if key in row), None):
        return f'"{key}" must be a list; found {row[key]!r:.80}'
    hints = [f'"{meant}" for "{key}"' for key in row if (meant := native.near_miss(key, telling))]
    hint = f" (did you mean {hints[0]}?)" if hints else ""
    keys = some((f'"{key:.40}"' for key in row), 12) or "none"
    return f"unknown shape of row, with the keys {keys}{hint}. The shapes known are {_SHAPES}"


def _identified(found: list[tuple[str, Case]]) -> tuple[Case, ...]:
    """The cases, each with an id that only its own trials share."""
    places: dict[tuple[str, int], str] = {}
    firsts: dict[str, tuple[str, Case]] = {}
    copies: dict[tuple[str, int], int] = {}
    cases = []
    for where, case in found:
        if not case.id:
            case = native.with_id(case)
            copies[case.key] = copy = copies.get(case.key, 0) + 1
            if copy > 1:
                case = attrs.evolve(case, id=f"{case.id}-{copy}")
        if case.key in places:
            raise DatasetError(
                f'{where}: duplicate id "{case.id}", first used at {places[case.key]}; give each '
                'case its own id, or each trial of one case its own "repeat"'
            )
        places[case.key] = where
        first_place, first = firsts.setdefault(case.id, (where, case))
        if first.group_id != case.group_id:
            raise DatasetError(
                f'{where}: trials of case "{case.id}" must share a group_id, but this one has '
                f"{case.group_id!r} and the one at {first_place} has {first.group_id!r}"
            )
        cases.append(case)
    return tuple(cases)
