"""One way in: open each source, whatever its kind, and gather the cases."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

from oloproof.datasets import columns, files, frames, kinds, native
from oloproof.datasets.dataset import Dataset, LeftOut, some_left_out
from oloproof.datasets.findings import Findings
from oloproof.datasets.rows import RowReader, inner_rows, looks_like_row
from oloproof.datasets.table import add_table
from oloproof.datasets.traces import langfuse
from oloproof.files.tables import NoHeader, read_sheet, read_table
from oloproof.files.text import decode_text, read_bytes
from oloproof.messages.fields import check_depth
from oloproof.model.case import Case
from oloproof.model.codec import snapshot
from oloproof.model.errors import DatasetError
from oloproof.model.words import some, suggest

_COLUMNS = ("conversation_id", "user")
_OTHER_COLUMNS = "For a row for each message, the columns are conversation_id, role, content"


def read_dataset(
    source: Any,
    *,
    sessions: Iterable[str] | None = None,
    base: Path | None = None,
    on_unknown: str = "refuse",
) -> Dataset:
    """Read a file, a folder, or an iterable of paths, rows, cases or MLflow traces.

    Paths are relative to `base`, or else to the working directory. `sessions` keeps only the
    cases with these ids or group ids. `on_unknown` is `refuse` or `skip`, for a conversation with
    a role, part or key of unknown meaning. Raises DatasetError.
    """
    if on_unknown not in ("refuse", "skip"):
        raise DatasetError(f'on_unknown is "refuse" or "skip"; found {on_unknown!r}')
    if isinstance(source, Dataset):
        dataset = source
    else:
        dataset = _Reader(base or Path(), Findings(on_unknown == "skip")).read(source)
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
    def __init__(self, base: Path, findings: Findings) -> None:
        self.base = base
        self.findings = findings
        self.rows = RowReader(findings)
        self.paths: dict[Path, Path] = {}

    def read(self, source: Any) -> Dataset:
        for number, item in _numbered_items(source):
            if isinstance(item, str | os.PathLike):
                self.add_path(self.base / item)
            else:
                self.add_object(f"row {number}", item)
        self.rows.finish()
        found = self.findings
        if not found.cases:
            names = some(map(str, self.paths.values()))
            unread = [*found.left_out, *found.passed_over]
            why = f"; left out: {some_left_out(unread)}" if unread else ""
            where = f"{names}: " if names else ""
            raise DatasetError(f"{where}the dataset is empty{why}")
        return Dataset(
            cases=_identified(found.cases),
            formats=tuple(found.formats),
            left_out=tuple(found.left_out),
            passed_over=tuple(found.passed_over),
            notes=found.notes(),
        )

    def is_new(self, path: Path) -> bool:
        """False for a path that was named twice, or named beside its folder."""
        return self.paths.setdefault(Path(os.path.realpath(path)), path) is path

    def add_path(self, path: Path) -> None:
        if not self.is_new(path):
            return
        if os.path.isdir(path):
            self.add_folder(path)
        else:
            self.add_file(path, read_bytes(path, DatasetError, files.MAX_FILE_BYTES))

    def pass_over(self, where: object, why: str) -> None:
        self.findings.passed_over.append(LeftOut(where=str(where), why=why))

    def add_folder(self, folder: Path) -> None:
        positions: dict[Path, range] = {}  # Where each file's cases are among all the cases.
        for path in kinds.list_folder(folder):
            if os.path.isdir(path):
                self.pass_over(path, "a hidden or linked folder; name it to read it")
            elif kinds.is_read(path):
                start = len(self.findings.cases)
                if self.is_new(path):
                    self.add_listed_file(path)
                positions[path] = range(start, len(self.findings.cases))
            elif advice := kinds.advice_for(kinds.suffix_of(path)):
                self.findings.leave_out(str(path), advice)
            else:
                self.pass_over(path, "hidden, or not named as a dataset")
        self.drop_sources_of_exports(positions)

    def add_listed_file(self, path: Path) -> None:
        data = read_bytes(path, DatasetError, files.MAX_FILE_BYTES)
        try:
            kinds.check_name(path, data)
            self.add_file(path, data)
        except _NoRows as settings:
            self.pass_over(path, settings.why)
        except kinds.NotRead as refusal:
            self.findings.leave_out(str(path), refusal.why)

    def drop_sources_of_exports(self, positions: dict[Path, range]) -> None:
        """A workbook is often kept beside the CSV that was saved from it. The text file counts."""
        cases = self.findings.cases
        exports = {
            path.with_suffix(""): path for path in positions if path.suffix.lower() in kinds.TEXT
        }
        dropped: set[int] = set()
        for path, own in positions.items():
            stem = path.with_name(path.name.removesuffix(".gz")).with_suffix("")
            export = exports.get(stem, path)
            if export is path or path.suffix.lower() in kinds.TEXT:
                continue
            exported = {native.with_id(cases[number][1]).key for number in positions[export]}
            if any(native.with_id(cases[number][1]).key in exported for number in own):
                dropped.update(own)
                self.findings.leave_out(str(path), f"{export.name} has cases with the same ids")
        cases[:] = [entry for number, entry in enumerate(cases) if number not in dropped]

    def add_file(self, path: Path, data: bytes) -> None:
        self.rows.end_source()
        data = kinds.unpacked(path, data)
        kind = kinds.kind_of(path, data)
        if kind == "xlsx":
            self.add_workbook(path, data)
        elif kind == "parquet":
            for number, row in enumerate(frames.parquet_rows(path, data), 1):
                if not frames.is_blank(row):
                    self.add_object(f"{path} (row {number})", row, from_file=True)
        elif kind == "yaml":
            self.add_yaml(path, decode_text(data, path, DatasetError))
        else:
            text = decode_text(data, path, DatasetError)
            del data  # A large file is then held once, and not twice.
            self.add_text(path, text)
        self.rows.end_source()

    def add_text(self, path: Path, text: str) -> None:
        if files.is_json(text):
            for where, row in files.json_rows(text, str(path)):
                self.rows.add(where, row)
        elif text.strip():
            try:
                self.add_table(str(path), read_table(text, str(path), _COLUMNS, columns.HEADERS))
            except NoHeader as error:
                if advice := kinds.advice_for(kinds.suffix_of(path)):
                    raise kinds.NotRead(path, advice) from None
                raise DatasetError(f"{error}. {_OTHER_COLUMNS}") from None

    def add_yaml(self, path: Path, text: str) -> None:
        from oloproof.datasets.yaml_rows import yaml_rows

        rows = list(yaml_rows(text, str(path), inner_rows))
        if rows and not any(looks_like_row(row) for _, row in rows):
            raise _NoRows(path, 'this YAML holds no list of rows, each with "turns" or "messages"')
        for where, row in rows:
            # The copy that this makes keeps cases from sharing what an alias names.
            self.add_object(where, row, from_file=True)

    def add_workbook(self, path: Path, data: bytes) -> None:
        from oloproof.datasets.workbook import read_sheets

        problems = []
        sheets = [sheet for sheet in read_sheets(path, data) if sheet[1] != []]
        for title, rows in sheets:
            name = f"{path}[{title}]"
            try:
                self.add_table(name, read_sheet(rows or [], name, _COLUMNS, columns.HEADERS))
            except NoHeader as error:
                problem = str(error).removeprefix(f"{name}:")
                why = "a hidden sheet" if rows is None else f"row {problem}"
                problems.append(LeftOut(where=name, why=why))
        if sheets and len(problems) == len(sheets):
            raise kinds.NotRead(path, f"{problems[0].why}. {_OTHER_COLUMNS}")
        self.findings.passed_over += problems

    def add_table(self, name: str, lines: Iterator[tuple[int, dict[str, str]]]) -> None:
        rows = ((f"{name}:{line}", row) for line, row in lines)
        first = next(rows, None)
        if first is None:
            return
        all_rows = itertools.chain([first], rows)
        if not columns.holds_json_rows(first[1]) and not langfuse.is_trace(first[1]):
            add_table(all_rows, self.findings)
            return
        for where, cells in all_rows:
            try:
                row = columns.json_row(cells)
            except (ValueError, RecursionError) as error:
                raise DatasetError(f"{where}: {error}") from None
            self.rows.add(where, row)

    def add_object(self, where: str, item: Any, *, from_file: bool = False) -> None:
        """A row from Python or a library: copied, and held to the rules for a row from a file."""
        recording = None
        if isinstance(item, Case):
            recording = item.recording
            item = native.write_row(attrs.evolve(item, recording=None))
        elif hasattr(item, "info") and hasattr(item, "data") and hasattr(item, "to_dict"):
            item = item.to_dict()
        try:
            row = snapshot(frames.without_missing(item), strict=True)
            check_depth(row)
        except (TypeError, ValueError, RecursionError) as error:
            raise DatasetError(f"{where}: a row must be JSON data: {error}") from None
        if from_file:
            try:
                files.check_size(len(json.dumps(row, ensure_ascii=False)))
            except ValueError as error:
                raise DatasetError(f"{where}: {error}") from None
        cases = self.findings.cases
        before = len(cases)
        self.rows.add(where, row)
        if recording is not None and len(cases) > before:
            cases[-1] = where, attrs.evolve(cases[-1][1], recording=recording)


class _NoRows(kinds.NotRead):
    """A YAML file that holds something else, such as a policy."""


def _numbered_items(source: Any) -> Iterable[tuple[int, Any]]:
    if isinstance(source, str | os.PathLike | Mapping):
        return [(1, source)]
    if (rows := frames.frame_rows(source)) is not None:
        return [(number, row) for number, row in enumerate(rows, 1) if not frames.is_blank(row)]
    if not isinstance(source, Iterable) or isinstance(source, bytes):
        advice = "; call it to get its rows" if callable(source) else ""
        raise DatasetError(
            f"a dataset is a path or an iterable of rows; found {type(source).__name__}{advice}"
        )
    return enumerate(source, 1)


def _identified(found: list[tuple[str, Case]]) -> tuple[Case, ...]:
    """The cases, each with an id that only its own trials share."""
    places: dict[tuple[str, int], str] = {}
    firsts: dict[str, tuple[str, Case]] = {}
    copies: dict[tuple[str, int], int] = {}
    cases = []
    for where, case in found:
        if not case.id:
            case = native.with_id(case)
            copy = copies.get(case.key, 0) + 1
            copies[case.key] = copy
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
