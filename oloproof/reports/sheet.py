"""Rows as a CSV file that any spreadsheet opens as text."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Mapping, Sequence

from oloproof.reports.wording import printable

_CELL = 30_000
"""Excel holds 32,767 characters in a cell, and spills the rest over the following rows."""

# A spreadsheet that expects another separator starts cells after semicolons, tabs and newlines.
_FORMULA = re.compile(r'(\A\s*|[;\t\n]"*)(?=[=+\-@\uff1d\uff0b\uff0d\uff20])')


def sheet(rows: Sequence[Mapping[str, str]]) -> bytes:
    """A text too long for one cell goes on in columns named `NAME_2`, `NAME_3`."""
    cells = [
        {
            f"{name}_{start // _CELL + 1}" if start else name: _inert(text[start : start + _CELL])
            for name, text in row.items()
            for start in range(0, len(text) or 1, _CELL)
        }
        for row in rows
    ]
    file = io.StringIO()
    writer = csv.DictWriter(file, list(dict.fromkeys(name for row in cells for name in row)))
    writer.writeheader()
    writer.writerows(cells)
    return file.getvalue().encode("utf-8-sig")  # Without the mark, Excel guesses the encoding.


def _inert(text: str) -> str:
    return _FORMULA.sub(r"\1'", printable(text))
