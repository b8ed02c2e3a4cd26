"""The sheets of an Excel workbook, with each cell as the text that it shows."""

from __future__ import annotations

import bisect
import datetime
import functools
import io
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from oloproof.datasets.formats.tables import HEADERS, SPOKEN, cell_text
from oloproof.files import check_row, check_unpacked, normal_name
from oloproof.model.errors import DatasetError, describe

Rows = list[tuple[int, list[str]]]
_HOLDS_CELLS = re.compile(r"worksheets/|sharedStrings")
_ROW_END = re.compile(rb"[/:](row|si)>")
_MERGED_DOWN = re.compile(rb'mergeCell ref="([A-Z]+)(\d+):\1(\d+)"')
_NUMBER_FORMAT = re.compile(r'"?([$€£¥]?)"?(#,##)?(0+)(?:\.(0+))?(%?)')


def read_sheets(path: Path, data: bytes) -> list[tuple[str, Rows | None]]:
    """Each sheet's name, with its numbered rows that are not blank, or None if it is hidden."""
    try:
        import openpyxl
    except ImportError:
        advice = 'install the extra: pip install "pytest-oloproof[xlsx]"'
        raise DatasetError(f"{path}: this is an Excel workbook; to read it, {advice}") from None
    try:
        _check_size(path, data)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # About styles, which are unused.
            shown = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
            typed = openpyxl.load_workbook(io.BytesIO(data), read_only=True)
            return list(_sheets(path, shown, typed))
    except DatasetError:
        raise
    except Exception as error:  # A damaged workbook raises whatever its parser meets.
        raise DatasetError(f"{path}: the workbook is damaged ({describe(error)})") from None


def _check_size(path: Path, data: bytes) -> None:
    """Refuse a file, a row or a shared string that is over its limit, before openpyxl parses it."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        # zipfile never gives more of a member than the size that it declares.
        check_unpacked(path, sum(member.file_size for member in archive.infolist()))
        for name in filter(_HOLDS_CELLS.search, archive.namelist()):
            unclosed = 0
            with archive.open(name) as xml:
                while chunk := xml.read(2**16):
                    unclosed = 0 if _ROW_END.search(chunk) else unclosed + len(chunk)
                    check_row(f"{path}[{name}]", unclosed)


def _sheets(path: Path, shown: Any, typed: Any) -> Iterator[tuple[str, Rows | None]]:
    size = 0
    for sheet in shown.worksheets:
        if sheet.sheet_state != "visible":
            yield sheet.title, None
            continue
        # Few sheets have a cell for which the formulas must be read.
        formulas = functools.cache(functools.partial(_formulas, typed[sheet.title]))
        sheet.reset_dimensions()  # Some programs declare a size that leaves rows out.
        rows = []
        for number, row in enumerate(sheet.iter_rows(), 1):
            where = f"{path}[{sheet.title}]:{number}"
            cells = [_text(cell, formulas, where) for cell in row]
            # One shared string may fill any number of cells, and a gap any number of empty ones.
            characters = sum(map(len, cells))
            check_row(where, characters)
            size += characters + 8 * len(cells) + 100
            check_unpacked(path, size)
            if any(cells):
                rows.append((number, cells))
        for cells, column, text in _merged_cells(sheet, rows):
            size += len(text) + 8 * column + 8
            check_unpacked(path, size)
            cells += [""] * (column + 1 - len(cells))
            cells[column] = text
        yield sheet.title, rows


def _merged_cells(sheet: Any, rows: Rows) -> Iterator[tuple[list[str], int, str]]:
    """Each row and column that a cell above is merged into, with that cell's text.

    People merge an id over its conversation's rows. What was said is never repeated that way.
    """
    from openpyxl.utils import column_index_from_string

    # A sheet that is read as a stream does not offer its merged cells.
    with sheet._get_source() as source:
        ranges = _MERGED_DOWN.findall(source.read())
    numbers = [number for number, _ in rows]
    first_rows = ([normal_name(cell) for cell in cells] for _, cells in rows[:50])
    header = next(filter(HEADERS.accepts, first_rows), [])
    spoken = {column for column, name in enumerate(header) if name in SPOKEN}
    for letters, top, bottom in ranges:
        column = column_index_from_string(letters.decode()) - 1
        start = bisect.bisect_left(numbers, int(top))
        if column in spoken or numbers[start : start + 1] != [int(top)]:
            continue
        text = "".join(rows[start][1][column : column + 1])
        for _, cells in rows[start + 1 : bisect.bisect_right(numbers, int(bottom))]:
            yield cells, column, text


def _formulas(sheet: Any) -> set[str]:
    sheet.reset_dimensions()
    return {cell.coordinate for row in sheet.iter_rows() for cell in row if cell.data_type == "f"}


def _text(cell: Any, formulas: Callable[[], set[str]], where: str) -> str:
    value = cell.value
    may_be_formula = value is None and cell.data_type == "n" and hasattr(cell, "coordinate")
    if may_be_formula and cell.coordinate in formulas():
        raise DatasetError(
            f"{where}: cell {cell.coordinate} is a formula with no saved value; open the workbook "
            "and save it, or make the cell text"
        )
    if cell.data_type == "e" and value is not None:
        raise DatasetError(
            f"{where}: cell {cell.coordinate} shows the error {value}; begin text such as =, + or "
            "- with '"
        )
    if isinstance(value, str):
        # Excel writes a carriage return as this code.
        return cell_text(value.replace("_x000D_", "\r"))
    if type(value) in (int, float):
        return _number(value, cell.number_format)
    if isinstance(value, datetime.datetime) and "h" not in cell.number_format.lower():
        value = value.date()
    if isinstance(value, datetime.time) and "s" not in cell.number_format.lower():
        return value.isoformat("minutes")
    return cell_text(value)


def _number(value: float, style: str) -> str:
    """A number as it is shown, so that `12%`, `$9.50` and `007` stay what was typed."""
    parts = _NUMBER_FORMAT.fullmatch(style)
    if parts is None or value < 0:
        return cell_text(float(f"{value:.15g}") if isinstance(value, float) else value)
    currency, grouped, digits, decimals, percent = parts.groups("")
    width = len(digits) + len(decimals) + bool(decimals)
    layout = f"0{width}{',' if grouped else ''}.{len(decimals)}f"
    return currency + format(value * 100 if percent else value, layout) + percent
