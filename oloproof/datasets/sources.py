"""Files, folders, data frames and Python objects to rows, whatever format those rows are in.

Every source is held to the same limits, and a row is measured before it is parsed or unpacked.
"""

from __future__ import annotations

import collections
import contextlib
import decimal
import functools
import gzip
import io
import itertools
import json
import math
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from oloproof import files
from oloproof.datasets.formats.tables import HEADERS, holds_json_rows
from oloproof.datasets.native import write_row
from oloproof.datasets.protocol import LeftOut, Row
from oloproof.messages.fields import MAX_DEPTH, TOO_DEEP, check_depth, embedded_json, finite
from oloproof.messages.read import is_message
from oloproof.model.case import Case
from oloproof.model.codec import snapshot
from oloproof.model.errors import DatasetError, describe

_YAML = (".yaml", ".yml")
_READ = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", *_YAML, ".xlsx", ".xlsm", ".parquet")
_NOT_DATA = (".md", ".rst", ".py", ".pyc", ".ipynb", ".sh", ".png", ".jpg", ".jpeg", ".svg")
_NOTES = ("readme", "license", "licence", "notice", "thumbs", "desktop")
"""What may lie in a folder of datasets and holds no cases. Any other file must be read."""
_COLUMNS = ("conversation_id", "user")
_ANY_HEADER = files.OtherHeaders(lambda names: len(names) > 1 and all(names), frozenset())

_NOT_READ = {
    ".zip .tar .tgz .7z .zst .bz2 .xz": "a ZIP or other archive; unpack it, or use gzip once",
    ".xls": "an old or password-protected Excel workbook; save it as .xlsx or CSV",
    ".xlsb .ods .numbers": "a spreadsheet of another kind; save it as .xlsx or CSV",
    ".sqlite .db .arrow .feather .avro .pkl .pb .eval .toml .xml": "data of another kind; save it "
    "as JSON Lines or Parquet, or load it yourself and pass its rows",
    ".html": "a web page; if it is an export, take the JSON or CSV one instead",
    ".pdf .docx": "a document; write the conversations as YAML, or as a table",
    ".lfs": "a Git LFS pointer, not the data; run git lfs pull",
}
_SIGNATURES = {
    ".zip": rb"PK\x03\x04|\x1f\x8b|BZh\d1AY|\x28\xb5\x2f\xfd|\xfd7zXZ|(?s:.{257})ustar *\x00",
    ".xls": rb"\xd0\xcf\x11\xe0",
    ".sqlite": rb"SQLite format 3",
    ".html": rb"(?i)\s*<(!doctype )?html",
    ".pdf": rb"%PDF-",
    ".lfs": rb"version https://git-lfs",
}
"""How the kinds of file begin that often have another kind's name, as a failed download does."""

_WINDOW = 2**20
"""A JSON value that ends within this many characters is parsed without being measured first."""
_EXPORT_LISTS = frozenset(
    (
        *("resourceSpans", "resource_spans", "batches", "scopeSpans", "scope_spans", "spans"),
        *("instrumentationLibrarySpans", "traces", "data", "runs", "eval_cases", "simulations"),
    )
)
"""Lists in which an export keeps many conversations. The limit on a row holds for each item."""
_OF_ONE_CASE = frozenset(("input", "turns", "messages"))
_GAP = re.compile(r"(?:[\s,\ufeff]+|(?:#|//|```)[^\r\n]*)*+")
"""What may stand between rows: commas, comments, and the BOM of a file that was appended."""
_JSON_START = re.compile(_GAP.pattern + r"(\{|\[(?![^\W\d]))")
"""A table's title may begin with a bracket too, as `[Draft]` does."""
_COLON = re.compile(r"\s*:?\s*")
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"', re.DOTALL)
_FLAT = rf'[^"\[\]{{}}]++|{_STRING.pattern}'
_SHALLOW = rf"{_FLAT}|[\[{{](?:{_FLAT}|[\[{{](?:{_FLAT})*+[\]}}])*+[\]}}]"
_TO_NEXT_BRACKET = re.compile(f"(?:{_SHALLOW})*+", re.DOTALL)
"""Passes over text, and over whole values that are at most two levels deep, at the speed of C."""

_BATCH = 1024
_CONVERSATIONS = {"messages", "conversations", "turns", "contents"}


class Sources:
    """Opens everything that one dataset names, each file once.

    `is_known` says whether a format claims a row. That tells a table's header from its title, and
    a YAML file of cases from one of settings.
    """

    def __init__(self, base: Path, is_known: Callable[[Row], bool]) -> None:
        self._base = base
        self._is_known = is_known
        self.paths: dict[Path, Path] = {}
        """Each path as it was given, by its real path."""
        self.passed_over: list[LeftOut] = []

    def open(self, source: Any) -> Iterator[tuple[Path | None, Iterator[Row]]]:
        """The rows of each file or sheet, and of each run of objects, which have no path."""
        items = _numbered_items(source)
        for are_paths, run in itertools.groupby(items, lambda item: _is_path(item[1])):
            if are_paths:
                for _, path in run:
                    yield from self._path(self._base / path, is_listed=False)
            else:
                yield None, (copied_row(f"row {number}", item) for number, item in run)

    def _path(self, path: Path, *, is_listed: bool) -> Iterator[tuple[Path, Iterator[Row]]]:
        if self.paths.setdefault(Path(os.path.realpath(path)), path) is not path:
            return  # It was named twice, or beside its folder.
        if os.path.isdir(path):
            yield from self._folder(path)
        else:
            yield from ((path, rows) for rows in self._file(path, is_listed))

    def _folder(self, folder: Path) -> Iterator[tuple[Path, Iterator[Row]]]:
        try:
            paths = sorted(folder.iterdir())
        except OSError as problem:
            raise DatasetError(f"{folder}: cannot be read: {problem.strerror}") from None
        for path in paths:
            suffix = _suffix_of(path)
            if path.name.startswith((".", "~$")):  # The second is the lock on an open workbook.
                self._pass_over(path, "hidden")
            elif suffix in _READ or os.path.isdir(path):
                yield from self._path(path, is_listed=True)
            elif suffix in _NOT_DATA or path.stem.lower() in _NOTES:
                self._pass_over(path, "notes, code or a picture")
            else:
                raise DatasetError(
                    f"{path}: this is not named as a dataset ({', '.join(_READ)}). Convert or "
                    "rename it; if it holds no cases, move it out of the folder"
                )

    def _pass_over(self, where: object, why: str) -> None:
        self.passed_over.append(LeftOut(where=str(where), why=why))

    def _file(self, path: Path, is_listed: bool) -> Iterator[Iterator[Row]]:
        data = _unpacked(path)
        suffix = _suffix_of(path)
        if data.startswith(b"PAR1"):
            rows = _filled_rows(_parquet_rows(path, data))
            yield (copied_row(f"{path} (row {number})", row) for number, row in rows)
            return
        if data.startswith(b"PK") and (b"xl/workbook.xml" in data or suffix == ".xlsx"):
            yield from self._workbook(path, data)
            return
        for kind, signature in _SIGNATURES.items():
            if re.match(signature, data):
                # Many kinds of file are ZIP archives inside, so the name may say more.
                _refuse_as(path, suffix)
                _refuse_as(path, kind)
        try:
            text = files.decode_text(data, path, DatasetError)
            del data  # A large file is then held once, and not twice.
            if suffix in _YAML:
                yield self._yaml(path, text, is_listed)
            elif _JSON_START.match(text):
                yield _json_rows(text, str(path))
            elif text and not text.isspace():
                yield self._table(str(path), functools.partial(files.read_table, text))
        except DatasetError:  # It is no text, or no table.
            _refuse_as(path, suffix)
            raise

    def _yaml(self, path: Path, text: str, is_listed: bool) -> Iterator[Row]:
        from oloproof.datasets.yaml_rows import is_settings, yaml_rows

        # The copy keeps cases from sharing what an alias names.
        rows = [copied_row(*found) for found in yaml_rows(text, str(path))]
        if len(rows) != 1 or not is_settings(rows[0]) or self._is_known(rows[0]):
            yield from rows
        elif is_listed:
            self._pass_over(path, "settings")
        else:
            raise DatasetError(
                f'{path}: this YAML holds no list of rows, each with "turns" or "messages"'
            )

    def _workbook(self, path: Path, data: bytes) -> Iterator[Iterator[Row]]:
        from oloproof.datasets.workbook import read_sheets

        for title, cells in read_sheets(path, data):
            name = f"{path}[{title}]"
            if cells is None:
                self._pass_over(name, "a hidden sheet")
            elif cells:
                advice = ". If this sheet holds no cases, hide it"
                yield self._table(name, functools.partial(files.read_sheet, cells), advice)

    def _table(
        self, name: str, read: Callable[..., files.Lines], advice: str = ""
    ) -> Iterator[Row]:
        """The rows under a header that we know, or else under one whose rows a format claims."""
        try:
            return _table_rows(name, read(name, _COLUMNS, HEADERS))
        except files.NoHeader as error:
            with contextlib.suppress(DatasetError):
                rows = _table_rows(name, read(name, _COLUMNS, _ANY_HEADER))
                if (first := next(rows, None)) and self._is_known(first):
                    return itertools.chain([first], rows)
            others = "For a row for each message, the columns are conversation_id, role, content"
            raise DatasetError(f"{error}. {others}{advice}") from None


def _table_rows(name: str, lines: files.Lines) -> Iterator[Row]:
    """A table's lines as rows. If each holds a whole case, its cells of JSON become data."""
    holds_json = None
    for line, cells in lines:
        row = Row(f"{name}:{line}", cells, is_text=True)
        if holds_json is None:
            holds_json = holds_json_rows(row)
        try:
            yield row.decoded() if holds_json else row
        except ValueError as error:
            raise DatasetError(f"{row.where}: {error}") from None


def _is_path(item: Any) -> bool:
    return isinstance(item, str | os.PathLike)


def _numbered_items(source: Any) -> Iterable[tuple[int, Any]]:
    if _is_path(source) or isinstance(source, Mapping):
        return [(1, source)]
    if (rows := _frame_rows(source)) is not None:
        return _filled_rows(rows)
    if not isinstance(source, Iterable) or isinstance(source, bytes):
        advice = "; call it to get its rows" if callable(source) else ""
        raise DatasetError(
            f"a dataset is a path or an iterable of rows; found {type(source).__name__}{advice}"
        )
    return enumerate(source, 1)


def as_row(where: str, value: Any, array: int = 0) -> Row:
    """JSON data as a row. A bare list of messages is a chat log."""
    if isinstance(value, list) and value and all(map(is_message, value)):
        value = {"messages": value}
    if not isinstance(value, dict):
        raise DatasetError(f"{where}: a row must be an object; found {value!r:.80}")
    return Row(where, value, array=array)


def copied_row(where: str, item: Any) -> Row:
    """A row from Python or a library: copied, and held to the rules for a row from a file."""
    if isinstance(item, Case):
        item = write_row(item)
    elif hasattr(item, "info") and hasattr(item, "data") and hasattr(item, "to_dict"):
        item = item.to_dict()  # One of MLflow's traces.
    elif isinstance(item, Mapping) and not _is_missing(item.get("input")):
        # It may be one of a data frame's records, which have a value for each empty cell.
        item = {key: value for key, value in item.items() if not _is_missing(value)}
    try:
        value = snapshot(item, strict=True)
        check_depth(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise DatasetError(f"{where}: a row must be JSON data: {error}") from None
    return as_row(where, value)


def _suffix_of(path: Path) -> str:
    """The suffix that says what a file holds once it is decompressed."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _unpacked(path: Path) -> bytes:
    """A file's bytes, decompressed if they are gzip's, within the limit on a file."""
    data = files.read_bytes(path, DatasetError, files.MAX_FILE_BYTES)
    if not data.startswith(b"\x1f\x8b"):
        return data
    try:
        data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(files.MAX_FILE_BYTES + 1)
    except (OSError, EOFError, zlib.error) as problem:
        raise DatasetError(f"{path}: the gzip file is damaged or cut short: {problem}") from None
    files.check_unpacked(path, len(data))
    return data


def _refuse_as(path: Path, suffix: str) -> None:
    """Say what a file is and how to convert it, if its kind is one that is not read."""
    for suffixes, what in _NOT_READ.items():
        if suffix in suffixes.split():
            raise DatasetError(f"{path}: this is {what}") from None


# A JSON file is decoded a row at a time, so that each row has a line and can be measured first.


def _json_rows(text: str, name: str) -> Iterator[Row]:
    """The rows in JSON Lines, indented objects or arrays of them."""
    decoder = _Decoder(text)
    line = 1
    counted = 0  # How far the lines have been counted.
    end = 0
    opened = 0  # The line of the bracket, while inside an array.
    arrays = 0
    number = 0
    newline = "\n" if "\n" in text else "\r"
    while (start := _after(_GAP, text, end)) < len(text):
        previous = line
        line += text.count(newline, counted, start)
        counted = start
        if text[start] == ("]" if opened else "["):
            opened = 0 if opened else line
            arrays += bool(opened)
            end = start + 1
            continue
        number += 1
        shared_line = line == previous and (opened or number > 1)
        where = f"{name}:{line} (row {number})" if shared_line else f"{name}:{line}"
        try:
            row, end = decoder.row(start)
            if text.count("{", start, end) + text.count("[", start, end) > MAX_DEPTH:
                check_depth(row)
        except json.JSONDecodeError as error:
            raise DatasetError(
                f"{where}: not valid JSON: {error.msg.removesuffix(' at')} at line {error.lineno}, "
                f"column {error.colno}, near {text[max(start, error.pos - 20) : error.pos + 20]!r}"
            ) from None
        except RecursionError:
            raise DatasetError(f"{where}: {TOO_DEEP}") from None
        except ValueError as error:
            raise DatasetError(f"{where}: {error}") from None
        yield as_row(where, row, arrays if opened else 0)
    if opened:
        raise DatasetError(f'{name}:{opened}: this "[" is never closed; was the file cut short?')


def _after(pattern: re.Pattern[str], text: str, start: int, stop: int = 2**62) -> int:
    match = pattern.match(text, start, stop)
    return match.end() if match else start


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        counts = collections.Counter(key for key, _ in pairs)
        twice = next(key for key, number in counts.items() if number > 1)
        raise ValueError(f'duplicate key "{twice}"; keep one')
    return found


_decode = json.JSONDecoder(
    object_pairs_hook=_object, parse_float=finite, parse_constant=finite
).raw_decode


class _Decoder:
    """Decodes a text's values. Parsed JSON can take 25 times its size, so length comes first."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._base = 0
        self._window = ""

    def row(self, start: int) -> tuple[Any, int]:
        """The value that begins at `start`, and where it ends. Raises ValueError."""
        limit = files.MAX_ROW_CHARACTERS
        for _ in range(2):
            try:
                value, end = _decode(self._window, start - self._base)
                if end < len(self._window):
                    return value, self._base + end
            except json.JSONDecodeError as error:
                is_cut = error.pos > len(self._window) - 10 or "Unterminated" in error.msg
                if not is_cut:  # A mistake in a large file is not to be reported as length.
                    raise json.JSONDecodeError(error.msg, self._text, self._base + error.pos)  # noqa: B904
            self._base = start
            self._window = self._text[start : start + min(_WINDOW, limit)]
        if self._fits(start, limit):
            return _decode(self._text, start)
        if self._text[start] != "{":
            raise ValueError(files.row_too_long())
        return self._export(start)

    def _fits(self, start: int, limit: int) -> bool:
        """Whether the value at `start` ends within `limit` characters."""
        text = self._text
        stop = start + limit
        if stop >= len(text):
            return True
        if text[start] not in "[{":
            return text[start] != '"' or _after(_STRING, text, start, stop) > start
        depth = 0
        place = start
        while place < stop and text[place] != '"':  # A quote here is a string that does not end.
            depth += 1 if text[place] in "[{" else -1
            if depth == 0:
                return True
            if depth > MAX_DEPTH:
                raise ValueError(TOO_DEEP)
            place = _after(_TO_NEXT_BRACKET, text, place + 1, stop)
        return False

    def _export(self, start: int) -> tuple[dict[str, Any], int]:
        """An object that is over the limit, which only the lists of an export may make it."""
        text = self._text
        room = files.MAX_ROW_CHARACTERS
        pairs: list[tuple[str, Any]] = []
        is_one_case = False
        end = start + 1
        while not text.startswith("}", place := _after(_GAP, text, end)):
            if not text.startswith('"', place):
                raise json.JSONDecodeError("Expecting a key", text, place)
            key, end = self.row(place)
            value_start = _after(_COLON, text, end)
            is_one_case = is_one_case or key in _OF_ONE_CASE
            if key in _EXPORT_LISTS and text.startswith("[", value_start) and not is_one_case:
                value, end = self._items(value_start)
            elif not is_one_case and room > 0 and self._fits(value_start, room):
                value, end = _decode(text, value_start)
                room -= end - place
            else:
                raise ValueError(files.row_too_long())
            pairs.append((key, value))
        return _object(pairs), place + 1

    def _items(self, start: int) -> tuple[list[Any], int]:
        items = []
        end = start + 1
        while not self._text.startswith("]", place := _after(_GAP, self._text, end)):
            item, end = self.row(place)
            items.append(item)
        return items, place + 1


# Parquet files and data frames write a value that is absent as null.


def _is_missing(value: Any) -> bool:
    """Whether this is one of the values with which pandas marks an empty cell."""
    if isinstance(value, float):
        return math.isnan(value)
    return type(value).__name__ in ("NAType", "NaTType")


def _frame_rows(frame: Any) -> list[Any] | None:
    """The rows of a pandas or Polars data frame or an Arrow table, or None for anything else."""
    if listing := getattr(frame, "to_pylist", None) or getattr(frame, "to_dicts", None):
        return [_present(row) for row in listing()]
    if not hasattr(frame, "columns") or not hasattr(frame, "reset_index"):
        return None
    if frame.columns.has_duplicates:
        twice = frame.columns[frame.columns.duplicated()][0]
        raise DatasetError(f'two columns of the data frame are named "{twice}"; rename one')
    if named := [name for name in frame.index.names if name and name not in frame.columns]:
        frame = frame.reset_index(named)
    if {"trace", "trace_id"} <= set(frame.columns):  # What mlflow.search_traces returns.
        return [embedded_json(trace) for trace in frame["trace"]]
    return [_filled(row) for row in frame.to_dict("records")]


def _filled(row: dict[str, Any]) -> dict[str, Any]:
    return {key: cell for key, cell in row.items() if cell is not None and not _is_missing(cell)}


def _filled_rows(rows: Iterable[Any]) -> Iterator[tuple[int, Any]]:
    """Each row that is not blank after its number, with a conversation in JSON text as data."""
    for number, row in enumerate(rows, 1):
        if isinstance(row, dict):
            if all(isinstance(cell, str) and not cell.strip() for cell in row.values()):
                continue
            for key in row.keys() & _CONVERSATIONS:
                # Beside an input, such text is metadata.
                if "input" not in row and isinstance(row[key], str) and row[key].startswith("["):
                    with contextlib.suppress(ValueError):  # The row is refused later, by its place.
                        row[key] = embedded_json(row[key])
        yield number, row


def _present(value: Any) -> Any:
    """A value without its nulls, since Arrow gives each structure the keys of all the others."""
    if isinstance(value, dict):
        return {key: _present(item) for key, item in _filled(value).items()}
    if isinstance(value, list) and value and isinstance(value[0], tuple):
        return _present(dict(value))  # Arrow gives a map as a list of pairs.
    if isinstance(value, list):
        return [_present(item) for item in value]
    return float(value) if isinstance(value, decimal.Decimal) else value


def _parquet_rows(path: Path, data: bytes) -> Iterator[Any]:
    try:
        import pyarrow.parquet
    except ImportError:
        advice = 'install the extra: pip install "pytest-oloproof[parquet]"'
        raise DatasetError(f"{path}: this is a Parquet file; to read it, {advice}") from None
    try:
        file = pyarrow.parquet.ParquetFile(io.BytesIO(data))
        _check_size(path, data, file)
        # pandas keeps an index with no name in a column of its own.
        columns = [name for name in file.schema_arrow.names if "__index_level_" not in name]
        before = 0
        for batch in file.iter_batches(_BATCH, columns=columns, use_threads=False):
            # A long row is refused while it is packed, since Python's objects take many times more.
            if batch.nbytes > files.MAX_ROW_CHARACTERS:
                for n in range(len(batch)):
                    files.check_row(f"{path} (row {before + n + 1})", batch.slice(n, 1).nbytes)
            before += len(batch)
            yield from map(_present, batch.to_pylist())
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise DatasetError(f"{path}: the Parquet file is damaged ({describe(error)})") from None


def _check_size(path: Path, data: bytes, file: Any) -> None:
    """Parquet stores a repeated value once, so its size is counted before any is written out."""
    import pyarrow.parquet

    groups = [file.metadata.row_group(n) for n in range(file.metadata.num_row_groups)]
    chunks = [group.column(n) for group in groups for n in range(group.num_columns)]
    files.check_unpacked(path, sum(chunk.total_uncompressed_size for chunk in chunks))
    size = sum(8 * chunk.num_values for chunk in chunks)
    files.check_unpacked(path, size)
    texts = {chunk.path_in_schema for chunk in chunks if chunk.physical_type == "BYTE_ARRAY"}
    packed = pyarrow.parquet.ParquetFile(io.BytesIO(data), read_dictionary=sorted(texts))
    for number in range(len(groups)):
        for column in packed.read_row_group(number, use_threads=False).columns:
            size += sum(map(_text_bytes, column.chunks))
            files.check_unpacked(path, size)


def _text_bytes(array: Any) -> int:
    import pyarrow.compute

    if pyarrow.types.is_dictionary(array.type):
        if pyarrow.types.is_primitive(array.type.value_type):
            return 0
        lengths = pyarrow.compute.binary_length(array.dictionary).take(array.indices)
        return int(pyarrow.compute.sum(lengths).as_py() or 0)
    if pyarrow.types.is_struct(array.type):
        return sum(map(_text_bytes, array.flatten()))
    return _text_bytes(array.values) if pyarrow.types.is_nested(array.type) else 0
