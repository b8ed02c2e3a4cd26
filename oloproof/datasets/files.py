"""The limits on a file and a row, and the JSON rows of a file."""

from __future__ import annotations

import collections
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from oloproof.messages.fields import MAX_DEPTH, TOO_DEEP, check_depth, finite
from oloproof.model.errors import DatasetError

MAX_FILE_BYTES = 2**30
MAX_ROW_CHARACTERS = 20_000_000
MAX_YAML_CHARACTERS = 20_000_000

_EXPORTS = ("resourceSpans", "resource_spans", "batches", "traces", "data", "eval_cases")
"""Keys of one object that holds many conversations, which the limit on a row would not fit."""
_GAP = r"(?:[\s,\ufeff]+|(?:#|//|```)[^\r\n]*)*+"
"""What may stand between rows: commas, comments, and the BOM of a file that was appended."""
_gap = re.compile(_GAP).match


def check_unpacked(path: Path, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise DatasetError(
            f"{path}: once unpacked, the file is over the limit of {MAX_FILE_BYTES:,} bytes"
        )


def is_json(text: str) -> bool:
    """Whether to read the text as JSON. A table's title may begin `[Draft]`."""
    return re.match(_GAP + r"(\{|\[(?![^\W\d]))", text) is not None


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


def json_rows(text: str, name: str) -> Iterator[tuple[str, Any]]:
    """Each row, with its place, from JSON Lines, indented objects or arrays of them.

    An array is decoded a row at a time, so that errors have a line and the rows that are done
    with can be freed.
    """
    line = 1
    counted = 0  # How far the lines have been counted.
    end = 0
    opened = 0  # The line of the bracket, while inside an array.
    number = 0
    newline = "\n" if "\n" in text else "\r"
    while (start := _gap(text, end).end()) < len(text):  # type: ignore[union-attr]
        previous = line
        line += text.count(newline, counted, start)
        counted = start
        if text[start] == ("]" if opened else "["):
            opened = 0 if opened else line
            end = start + 1
            continue
        number += 1
        shared_line = line == previous and (opened or number > 1)
        where = f"{name}:{line} (row {number})" if shared_line else f"{name}:{line}"
        try:
            row, end = _decode(text, start)
            if end - start > MAX_ROW_CHARACTERS and not _is_export(row):
                check_size(end - start)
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
        yield where, row
    if opened:
        raise DatasetError(f'{name}:{opened}: this "[" is never closed; was the file cut short?')


def _is_export(row: Any) -> bool:
    keys = row.keys() if isinstance(row, dict) else set()
    return not keys.isdisjoint(_EXPORTS) and keys.isdisjoint(("input", "turns", "messages", "info"))


def check_size(characters: int) -> None:
    if characters > MAX_ROW_CHARACTERS:
        raise ValueError(
            f"the row has {characters:,} characters and the limit is {MAX_ROW_CHARACTERS:,}"
        )
