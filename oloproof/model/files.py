"""Files as people save them: text in any Unicode encoding, and spreadsheets' tables."""

from __future__ import annotations

import csv
import io
import itertools
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from oloproof.model.errors import DatasetError, OloproofError
from oloproof.model.words import some

_HEADER_WITHIN = 50  # lines


def read_text(path: str | Path, error: type[OloproofError], limit: int | None = None) -> str:
    """A file's text. Raises `error` if it cannot be read or has more than `limit` bytes."""
    try:
        with open(path, "rb") as file:
            if limit is not None and (size := os.fstat(file.fileno()).st_size) > limit:
                raise error(f"{path}: the file has {size:,} bytes and the limit is {limit:,}")
            data = file.read()
        return data.decode(json.detect_encoding(data))
    except FileNotFoundError:
        raise error(f"{path}: no such file") from None
    except IsADirectoryError:
        raise error(f"{path}: this is a folder; name a file") from None
    except OSError as problem:
        raise error(f"{path}: cannot be read: {problem.strerror}") from None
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


def read_table(
    text: str, where: str, required: Sequence[str]
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's first line number, and its trimmed cells by `normal_name` of their column.

    The header is the first line that has every `required` column. Raises DatasetError.
    """
    # The limit is global, so it is only ever raised. No cell is longer than the text.
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = io.StringIO(text, newline=None)
    header_line, delimiter, names = _header(lines, where, required)
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise DatasetError(f'{where}:{header_line}: two columns are named "{twice[0]}"; rename one')
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line, probe = header_line + 1, names.index(required[0])
    try:
        for raw in reader:
            cells = [cell.strip() for cell in raw] + [""] * (len(names) - len(raw))
            # Files that were joined end to end repeat their header.
            is_header = normal_name(cells[probe]) == required[0] and _names(cells) == names
            if any(cells) and not is_header:
                if any(cells[len(names) :]):
                    raise DatasetError(
                        f"{where}:{line}: the row has {len(cells)} cells and the header "
                        f"{len(names)}; put double quotes around text that contains {delimiter!r}"
                    )
                yield line, {name: cell for name, cell in zip(names, cells, strict=False) if name}
            line = header_line + reader.line_num + 1
    except csv.Error as problem:
        raise DatasetError(
            f"{where}:{line}: unbalanced quotes ({problem}); put double quotes around the whole "
            "cell, and write each one inside it twice"
        ) from None


def _names(cells: Sequence[str]) -> list[str]:
    names = [normal_name(cell) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _header(
    lines: Iterator[str], where: str, required: Sequence[str]
) -> tuple[int, str, list[str]]:
    """Consume the lines up to the header: its number, its delimiter and its names."""
    delimiters = ",\t;|"
    nearest: tuple[tuple[int, int], int, list[str]] = (0, 0), 1, []
    for number, line in enumerate(itertools.islice(lines, _HEADER_WITHIN), 1):
        if declared := re.match(r'"?sep=(.)', line, re.IGNORECASE):
            delimiters = declared[1] + delimiters
            continue
        for delimiter in delimiters:
            names = _names(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
            matches = len({*required} & {*names})
            if matches == len(required):
                return number, delimiter, names
            if (rank := (matches, min(len(names), 2))) > nearest[0]:
                nearest = rank, number, names
    _, number, names = nearest
    raise DatasetError(
        f"{where}:{number}: a table needs a header row with the columns {', '.join(required)}; "
        f"found {some((name[:40] for name in names), 12) or 'no text'}"
    )
