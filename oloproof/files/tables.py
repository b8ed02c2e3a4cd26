"""Tables as people save them: with any separator, a title above the header, and blank rows."""

from __future__ import annotations

import collections
import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

import attrs

from oloproof.files.text import normal_name
from oloproof.model.errors import DatasetError
from oloproof.model.words import some

MAX_ROW_CHARACTERS = 20_000_000
_HEADER_WITHIN = 50  # lines
_LINE = re.compile(r"([^\r\n]*+)(?:\r\n?|\n|\Z)")


def row_too_long() -> str:
    return f"the row has too many characters: the limit is {MAX_ROW_CHARACTERS:,}"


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
    lines = _Lines(text, where)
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


class _Lines:
    """A text's lines, each measured before it is copied, so that a long row is never parsed."""

    def __init__(self, text: str, where: str) -> None:
        self._matches = enumerate(_LINE.finditer(text), 1)
        self._where = where
        self._row: tuple[int, int] | None = None

    def end_row(self) -> None:
        """Say that the next line begins a row. A quoted cell may run over several lines."""
        self._row = None

    def __iter__(self) -> Iterator[str]:
        for number, line in self._matches:
            self._row = self._row or (number, line.start())
            first_line, start = self._row
            if line.end(1) - start > MAX_ROW_CHARACTERS:
                raise DatasetError(f"{self._where}:{first_line}: {row_too_long()}")
            yield line[1] + "\n"


def _csv_rows(
    lines: _Lines, delimiter: str, where: str, header_line: int
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = header_line + 1
    try:
        for cells in reader:
            yield line, cells
            lines.end_row()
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
        if cells[0] == "```" and not any(cells[1:]):
            continue  # The end of a block that was copied from a page.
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


def _splits(lines: _Lines) -> Iterator[tuple[int, str, list[str]]]:
    """Each of the first lines, split at each delimiter that it may have."""
    delimiters = ",\t;|"
    for number, line in enumerate(itertools.islice(lines, _HEADER_WITHIN), 1):
        lines.end_row()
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
