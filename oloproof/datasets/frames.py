"""Rows from Parquet files and data frames, where a value that is absent is written as null."""

from __future__ import annotations

import contextlib
import decimal
import io
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from oloproof.files import tables
from oloproof.files.text import check_unpacked
from oloproof.messages.fields import embedded_json
from oloproof.model.errors import DatasetError, describe

_BATCH = 1024
_CONVERSATIONS = {"messages", "conversations", "turns", "contents"}


def is_missing(value: Any) -> bool:
    """Whether this is one of the values with which pandas marks an empty cell."""
    if isinstance(value, float):
        return math.isnan(value)
    return type(value).__name__ in ("NAType", "NaTType")


def is_blank(row: Any) -> bool:
    """Whether a row has nothing but spaces. Such a row is skipped, as in any other table."""
    if not isinstance(row, dict):
        return False
    return all(isinstance(cell, str) and not cell.strip() for cell in row.values())


def without_missing(row: Any) -> Any:
    """One of a data frame's records, without its empty cells."""
    if not isinstance(row, Mapping) or is_missing(row.get("input")):
        return row
    return {key: value for key, value in row.items() if not is_missing(value)}


def frame_rows(frame: Any) -> list[Any] | None:
    """The rows of a pandas or Polars data frame or an Arrow table, or None for anything else."""
    if hasattr(frame, "to_pylist"):
        return [_row(row) for row in frame.to_pylist()]
    if hasattr(frame, "to_dicts"):
        return [_row(row) for row in frame.to_dicts()]
    if not hasattr(frame, "columns"):
        return None
    if not hasattr(frame, "reset_index"):
        raise DatasetError("this kind of data frame is not read; pass its rows as mappings")
    if frame.columns.has_duplicates:
        twice = frame.columns[frame.columns.duplicated()][0]
        raise DatasetError(f'two columns of the data frame are named "{twice}"; rename one')
    if named := [name for name in frame.index.names if name and name not in frame.columns]:
        frame = frame.reset_index(named)
    if {"trace", "trace_id"} <= set(frame.columns):  # What mlflow.search_traces returns.
        return [embedded_json(trace) for trace in frame["trace"]]
    return [_decoded(_filled(row)) for row in frame.to_dict("records")]


def _row(cells: dict[str, Any]) -> dict[str, Any]:
    return _decoded(_present(cells))


def _filled(row: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in row.items() if value is not None and not is_missing(value)}


def _decoded(row: dict[str, Any]) -> dict[str, Any]:
    """The row with its conversation as data, where a column has that as JSON text."""
    if "input" in row:
        return row  # Beside an input, such text is metadata.
    for key in row.keys() & _CONVERSATIONS:
        if isinstance(row[key], str) and row[key].startswith("["):
            with contextlib.suppress(ValueError):  # The row is refused later, with its place.
                row[key] = embedded_json(row[key])
    return row


def _present(value: Any) -> Any:
    """A value without its nulls, since Arrow gives each structure the keys of all the others."""
    if isinstance(value, dict):
        return {key: _present(item) for key, item in _filled(value).items()}
    if isinstance(value, list) and value and isinstance(value[0], tuple):
        return _present(dict(value))  # Arrow gives a map as a list of pairs.
    if isinstance(value, list):
        return [_present(item) for item in value]
    return float(value) if isinstance(value, decimal.Decimal) else value


def parquet_rows(path: Path, data: bytes) -> Iterator[Any]:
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
        batches = file.iter_batches(_BATCH, columns=columns, use_threads=False)
        for number, batch in enumerate(batches):
            _check_rows(path, batch, number * _BATCH)
            yield from map(_row, batch.to_pylist())
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise DatasetError(f"{path}: the Parquet file is damaged ({describe(error)})") from None


def _check_rows(path: Path, batch: Any, before: int) -> None:
    """Refuse a long row while it is still packed, since Python's objects take many times more."""
    if batch.nbytes <= tables.MAX_ROW_CHARACTERS:
        return
    for number in range(batch.num_rows):
        if batch.slice(number, 1).nbytes > tables.MAX_ROW_CHARACTERS:
            raise DatasetError(f"{path} (row {before + number + 1}): {tables.row_too_long()}")


def _check_size(path: Path, data: bytes, file: Any) -> None:
    """Parquet stores a repeated value once, so its size is counted before any is written out."""
    import pyarrow.parquet

    groups = [file.metadata.row_group(n) for n in range(file.metadata.num_row_groups)]
    chunks = [group.column(n) for group in groups for n in range(group.num_columns)]
    check_unpacked(path, sum(chunk.total_uncompressed_size for chunk in chunks))
    size = sum(8 * chunk.num_values for chunk in chunks)
    check_unpacked(path, size)
    texts = {chunk.path_in_schema for chunk in chunks if chunk.physical_type == "BYTE_ARRAY"}
    packed = pyarrow.parquet.ParquetFile(io.BytesIO(data), read_dictionary=sorted(texts))
    for number in range(len(groups)):
        for column in packed.read_row_group(number, use_threads=False).columns:
            size += sum(map(_text_bytes, column.chunks))
            check_unpacked(path, size)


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
