"""Files as people save them: text in any Unicode encoding, and spreadsheets' tables."""

from __future__ import annotations

import collections
import csv
import io
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import attrs

from oloproof.model.errors import DatasetError, OloproofError
from oloproof.model.words import some

_HEADER_WITHIN = 50  # lines


def read_text(path: str | Path, error: type[OloproofError], limit: int | None = None) -> str:
    """A file's text. Raises `error` if it cannot be read or has more than `limit` bytes."""
    return decode_text(read_bytes(path, error, limit), path, error)


def read_bytes(path: str | Path, error: type[OloproofError], limit: int | None = None) -> bytes:
    try:
        with open(path, "rb") as file:
            if limit is not None and (size := os.fstat(file.fileno()).st_size) > limit:
                raise error(f"{path}: the file has {size:,} bytes and the limit is {limit:,}")
            return file.read()
    except FileNotFoundError:
        raise error(f"{path}: no such file") from None
    except IsADirectoryError:
        raise error(f"{path}: this is a folder; name a file") from None
    except OSError as problem:
        raise error(f"{path}: cannot be read: {problem.strerror}") from None


def decode_text(data: bytes, path: str | Path, error: type[OloproofError]) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as problem:
        line = problem.object.count(b"\n", 0, problem.start) + 1
        raise error(
            f"{path}:{line}: not {problem.encoding.upper()} text (byte "
            f"0x{problem.object[problem.start]:02x}); save the file in the UTF-8 encoding "
            '(from a spreadsheet, as "CSV UTF-8")'
        ) from None


def normal_name(name: str) -> str:
    """`Group ID`, `groupId` and `group-id` are all `group_id`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).casefold()
    return re.sub(r"[\W_]+", "_", words).strip("_")


class NoHeader(DatasetError):
    """A text or a sheet in which no line is the header of the table that was looked for."""


@attrs.frozen
class OtherHeaders:
    """The headers that will do besides one with the required columns."""

    accepts: Callable[[list[str]], bool]
    names: frozenset[str]
    """The columns that they may have, by which a message picks the line that came nearest."""


def read_table(
    text: str, where: str, required: Sequence[str], others: OtherHeaders | None = None
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's first line number, and its trimmed cells by `normal_name` of their column.

    The header is the first line that has every `required` column, or is one of the `others`.
    Raises DatasetError.
    """
    # The limit is global, so it is only ever raised. No cell is longer than the text.
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = io.StringIO(text, newline=None)
    header_line, delimiter, names = _header(_splits(lines), where, required, others)
    advice = f"put double quotes around text that contains {delimiter!r}"
    rows = _csv_rows(lines, delimiter, where, header_line)
    return _named(rows, names, where, header_line, advice)


def read_sheet(
    rows: Iterable[tuple[int, list[str]]], where: str, required: Sequence[str], others: OtherHeaders
) -> Iterator[tuple[int, dict[str, str]]]:
    """Like `read_table`, for numbered rows that are in cells already."""
    rows = iter(rows)
    first_rows = ((number, "", cells) for number, cells in itertools.islice(rows, _HEADER_WITHIN))
    header_line, _, names = _header(first_rows, where, required, others)
    return _named(rows, names, where, header_line, "give every column a name")


def _csv_rows(
    lines: Iterator[str], delimiter: str, where: str, header_line: int
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = header_line + 1
    try:
        for cells in reader:
            yield line, cells
            line = header_line + reader.line_num + 1
    except csv.Error as problem:
        raise DatasetError(
            f"{where}:{line}: unbalanced quotes ({problem}); put double quotes around the whole "
            "cell, and write each one inside it twice"
        ) from None


def _named(
    rows: Iterator[tuple[int, list[str]]],
    names: list[str],
    where: str,
    header_line: int,
    advice: str,
) -> Iterator[tuple[int, dict[str, str]]]:
    if twice := [name for name, n in collections.Counter(names).items() if name and n > 1]:
        raise DatasetError(f'{where}:{header_line}: two columns are named "{twice[0]}"; rename one')
    last = len(names) - 1
    for line, raw in rows:
        cells = [cell.strip() for cell in raw]
        cells += [""] * (len(names) - len(raw))
        # Files that were joined end to end repeat their header.
        may_be_header = len(cells[last]) < 2 * len(names[last]) + 2
        if not any(cells) or (may_be_header and _is_repeat(cells, names)):
            continue
        if any(cells[len(names) :]):
            raise DatasetError(
                f"{where}:{line}: the row has {len(cells)} cells and the "
                f"header {len(names)}; {advice}"
            )
        yield line, {name: cell for name, cell in zip(names, cells, strict=False) if name}


def _is_repeat(cells: list[str], names: list[str]) -> bool:
    return normal_name(cells[len(names) - 1]) == names[-1] and _names(cells) == names


def _names(cells: Sequence[str]) -> list[str]:
    names = [normal_name(cell) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _splits(lines: Iterator[str]) -> Iterator[tuple[int, str, list[str]]]:
    """Each of the first lines, split at each delimiter that it may have."""
    delimiters = ",\t;|"
    for number, line in enumerate(itertools.islice(lines, _HEADER_WITHIN), 1):
        if declared := re.match(r'"?sep=(.)', line, re.IGNORECASE):
            delimiters = declared[1] + delimiters
            continue
        for delimiter in delimiters:
            reader = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
            yield number, delimiter, next(reader)


def _header(
    candidates: Iterator[tuple[int, str, list[str]]],
    where: str,
    required: Sequence[str],
    others: OtherHeaders | None,
) -> tuple[int, str, list[str]]:
    """Consume the lines up to the header: its number, its delimiter and its names."""
    nearest: tuple[tuple[int, int], int, list[str]] = (0, 0), 1, []
    for number, delimiter, cells in candidates:
        names = _names(cells)
        matches = len({*required} & {*names})
        if matches == len(required) or (others is not None and others.accepts(names)):
            return number, delimiter, names
        if others is not None:
            matches = len(others.names.intersection(names))
        if (rank := (matches, min(len(names), 2))) > nearest[0]:
            nearest = rank, number, names
    _, number, names = nearest
    raise NoHeader(
        f"{where}:{number}: a table needs a header row with the columns {', '.join(required)}; "
        f"found {some((name[:40] for name in names), 12) or 'no text'}"
    )
