"""Files, folders, data frames and Python objects to rows, whatever format those rows are in."""

from __future__ import annotations

import contextlib
import functools
import gzip
import io
import itertools
import json
import os
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from oloproof.datasets import frames
from oloproof.datasets.formats.tables import HEADERS, holds_json_rows
from oloproof.datasets.json_rows import is_json, json_rows
from oloproof.datasets.native import write_row
from oloproof.datasets.protocol import LeftOut, Row
from oloproof.files import tables
from oloproof.files.tables import NoHeader, OtherHeaders
from oloproof.files.text import MAX_FILE_BYTES, check_unpacked, decode_text, read_bytes
from oloproof.messages import is_message
from oloproof.messages.fields import check_depth
from oloproof.model.case import Case
from oloproof.model.codec import snapshot
from oloproof.model.errors import DatasetError

_YAML = (".yaml", ".yml")
_READ = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", *_YAML, ".xlsx", ".xlsm", ".parquet")
_NOT_DATA = (".md", ".rst", ".py", ".pyc", ".ipynb", ".sh", ".png", ".jpg", ".jpeg", ".svg")
_NOTES = ("readme", "license", "licence", "notice", "thumbs", "desktop")
"""What may lie in a folder of datasets and holds no cases. Any other file must be read."""
_COLUMNS = ("conversation_id", "user")
_OTHER_COLUMNS = "For a row for each message, the columns are conversation_id, role, content"
_ANY_HEADER = OtherHeaders(lambda names: len(names) > 1 and all(names), frozenset())
_GZIP = b"\x1f\x8b"

_UNPACK = "unpack it, or compress each file with gzip"
_SAVE = "save it as .xlsx or CSV"
_TYPE = "write the conversations as YAML, or as a table with a row for each message"
_BY_SUFFIX = {
    ".zip": f"a ZIP archive; {_UNPACK}",
    ".tar": f"a tar archive; {_UNPACK}",
    ".tgz": f"a tar archive; {_UNPACK}",
    ".7z": f"a 7-Zip archive; {_UNPACK}",
    ".zst": f"a Zstandard file; {_UNPACK}",
    ".bz2": f"a bzip2 file; {_UNPACK}",
    ".xz": f"an xz file; {_UNPACK}",
    ".xls": f"an old or password-protected Excel workbook; {_SAVE}",
    ".xlsb": f"a binary Excel workbook; {_SAVE}",
    ".ods": f"an OpenDocument spreadsheet; {_SAVE}",
    ".numbers": f"a Numbers spreadsheet; {_SAVE}",
    ".sqlite": "an SQLite database; pass its rows, as from pandas.read_sql",
    ".db": "a database; pass its rows, as from pandas.read_sql",
    ".arrow": "an Arrow file; load it with pyarrow and pass the table, or save it as Parquet",
    ".feather": "a Feather file; pass pandas.read_feather(path), or save it as Parquet",
    ".avro": "an Avro file; convert it to JSON Lines or Parquet",
    ".pkl": "a pickle, which can run code; if you trust it, load it yourself and pass its rows",
    ".pb": "a protobuf file; export the spans as OTLP JSON",
    ".eval": "an Inspect log; read the task's dataset, or pass the messages of its samples",
    ".toml": "a TOML file; load it with tomllib and pass its rows, or write them as YAML",
    ".xml": "an XML file; convert it to JSON Lines",
    ".html": "a web page; if it is an export, take the JSON or CSV one instead",
    ".pdf": f"a PDF document; {_TYPE}",
    ".docx": f"a Word document; {_TYPE}",
    ".txt": f"plain text; if it is JSON or CSV, name it so, and otherwise {_TYPE}",
}
_BY_START = {
    b"\xd0\xcf\x11\xe0": ".xls",
    b"<!DOCTYPE html": ".html",
    b"\x28\xb5\x2f\xfd": ".zst",
    b"BZh9": ".bz2",
    b"SQLite format 3": ".sqlite",
}
"""The kinds of file that often have another kind's name, as a failed download does."""

Lines = Iterator[tuple[int, dict[str, str]]]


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
                what = _BY_SUFFIX.get(suffix, "not named as a dataset; if it is one, rename it")
                raise DatasetError(
                    f"{path}: this is {what}. If it holds no cases, move it out of the folder, or "
                    "name the files that do"
                )

    def _pass_over(self, where: object, why: str) -> None:
        self.passed_over.append(LeftOut(where=str(where), why=why))

    def _file(self, path: Path, is_listed: bool) -> Iterator[Iterator[Row]]:
        data = _unpacked(path, read_bytes(path, DatasetError, MAX_FILE_BYTES))
        kind = _kind_of(path, data)
        if kind == "xlsx":
            yield from self._workbook(path, data)
        elif kind == "parquet":
            rows = enumerate(frames.parquet_rows(path, data), 1)
            places = ((f"{path} (row {n})", row) for n, row in rows if not frames.is_blank(row))
            yield (_measured(copied_row(*place)) for place in places)
        else:
            with _named_by_suffix(path):
                text = decode_text(data, path, DatasetError)
            del data  # A large file is then held once, and not twice.
            yield self._yaml(path, text, is_listed) if kind == "yaml" else self._text(path, text)

    def _text(self, path: Path, text: str) -> Iterator[Row]:
        if is_json(text):
            yield from (as_row(*found) for found in json_rows(text, str(path)))
        elif text and not text.isspace():
            read = functools.partial(tables.read_table, text, str(path), _COLUMNS)
            with _named_by_suffix(path):
                rows = self._table(str(path), read, _OTHER_COLUMNS)
            yield from rows

    def _yaml(self, path: Path, text: str, is_listed: bool) -> Iterator[Row]:
        from oloproof.datasets.yaml_rows import is_settings, yaml_rows

        # The copy keeps cases from sharing what an alias names.
        rows = [_measured(copied_row(*found)) for found in yaml_rows(text, str(path))]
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
                read = functools.partial(tables.read_sheet, cells, name, _COLUMNS)
                advice = f"{_OTHER_COLUMNS}. If this sheet holds no cases, hide it"
                yield self._table(name, read, advice)

    def _table(
        self, name: str, read: Callable[[OtherHeaders], Lines], advice: str
    ) -> Iterator[Row]:
        """The rows under a header that we know, or else under one whose rows a format claims."""
        try:
            return _table_rows(name, read(HEADERS))
        except NoHeader as error:
            with contextlib.suppress(DatasetError):
                if self._is_known(next(_table_rows(name, read(_ANY_HEADER)), Row(name, {}))):
                    return _table_rows(name, read(_ANY_HEADER))
            raise DatasetError(f"{error}. {advice}") from None


def _table_rows(name: str, lines: Lines) -> Iterator[Row]:
    """A table's lines as rows. If each holds a whole case, its cells of JSON become data."""
    holds_json = None
    for line, cells in lines:
        row = _measured(Row(f"{name}:{line}", cells, is_text=True))
        if holds_json is None:
            holds_json = holds_json_rows(row)
        try:
            yield row.decoded() if holds_json else row
        except ValueError as error:
            raise DatasetError(f"{row.where}: {error}") from None


@contextlib.contextmanager
def _named_by_suffix(path: Path) -> Iterator[None]:
    """Where a file turns out to be no text or table, say what its name makes it."""
    try:
        yield
    except DatasetError:
        if _suffix_of(path) in _BY_SUFFIX:
            raise _not_read(path, _suffix_of(path)) from None
        raise


def _is_path(item: Any) -> bool:
    return isinstance(item, str | os.PathLike)


def _numbered_items(source: Any) -> Iterable[tuple[int, Any]]:
    if _is_path(source) or isinstance(source, Mapping):
        return [(1, source)]
    if (rows := frames.frame_rows(source)) is not None:
        return [(number, row) for number, row in enumerate(rows, 1) if not frames.is_blank(row)]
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
    try:
        value = snapshot(frames.without_missing(item), strict=True)
        check_depth(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise DatasetError(f"{where}: a row must be JSON data: {error}") from None
    return as_row(where, value)


def _measured(row: Row) -> Row:
    """The row, unless it is over the limit once the text that its file shares is written out."""
    size = sum(map(len, row.values())) if row.is_text else len(json.dumps(row, ensure_ascii=False))
    if size > tables.MAX_ROW_CHARACTERS:
        raise DatasetError(f"{row.where}: {tables.row_too_long()}")
    return row


def _suffix_of(path: Path) -> str:
    """The suffix that says what a file holds once it is decompressed."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _unpacked(path: Path, data: bytes) -> bytes:
    """A file's bytes, decompressed if they are gzip's, within the limit on a file."""
    if not data.startswith(_GZIP):
        return data
    try:
        data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_FILE_BYTES + 1)
    except (OSError, EOFError, zlib.error) as problem:
        raise DatasetError(f"{path}: the gzip file is damaged or cut short: {problem}") from None
    check_unpacked(path, len(data))
    return data


def _kind_of(path: Path, data: bytes) -> str:
    """`xlsx`, `parquet`, `yaml` or `text`. An archive is refused with what it is."""
    if data.startswith(b"PAR1"):
        return "parquet"
    if data.startswith(b"PK\x03\x04"):
        _check_workbook(path, data)
        return "xlsx"
    if data.startswith(_GZIP):
        raise DatasetError(f"{path}: this file was compressed twice; unpack it once")
    if data.startswith(b"version https://git-lfs"):
        raise DatasetError(f"{path}: this is a Git LFS pointer, not the data; run git lfs pull")
    if data[257:263] in (b"ustar\0", b"ustar "):
        raise _not_read(path, ".tar")
    for start, suffix in _BY_START.items():
        if data.startswith(start):
            raise _not_read(path, suffix)
    return "yaml" if _suffix_of(path) in _YAML else "text"


def _check_workbook(path: Path, data: bytes) -> None:
    """Refuse a ZIP archive that is no workbook, or that is over the limit once unpacked."""
    try:
        members = zipfile.ZipFile(io.BytesIO(data)).infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as problem:
        raise DatasetError(f"{path}: the file is damaged or cut short: {problem}") from None
    if not any(member.filename == "xl/workbook.xml" for member in members):
        raise _not_read(path, _suffix_of(path) if _suffix_of(path) in _BY_SUFFIX else ".zip")
    # zipfile never gives more of a member than the size that it declares.
    check_unpacked(path, sum(member.file_size for member in members))


def _not_read(path: Path, suffix: str) -> DatasetError:
    return DatasetError(f"{path}: this is {_BY_SUFFIX[suffix]}")
