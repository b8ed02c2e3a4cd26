"""The limits on a file and a row, and the JSON rows of a file."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from oloproof.model.errors import DatasetError

MAX_FILE_BYTES = 2**30
MAX_ROW_CHARACTERS = 20_000_000
MAX_YAML_CHARACTERS = 20_000_000
MAX_DEPTH = 100

_EXPORTS = ("resourceSpans", "resource_spans", "batches", "traces", "data", "eval_cases")
"""Keys of one object that holds many conversations, which the limit on a row would not fit."""
TOO_DEEP = f"the row is nested more than {MAX_DEPTH} levels deep, which is the limit"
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
        twice = next(
            key for (key, _), kept in zip(pairs, [*found, None], strict=False) if key != kept
        )
        raise ValueError(f'duplicate key "{twice}"; keep one')
    return found


def _finite(text: str) -> float:
    if math.isfinite(number := float(text)):
        return number
    raise ValueError(f"{text:.40} is not a JSON number; write null for a value that is absent")


_decode = json.JSONDecoder(
    object_pairs_hook=_object, parse_float=_finite, parse_constant=_finite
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


def check_depth(value: Any) -> None:
    """Refuse data that the code which stores and shows it could not recurse into."""
    level = [value]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for parent in level
            if isinstance(parent, dict | list)
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
        if not level:
            return
    raise ValueError(TOO_DEEP)


_decode_leniently = json.JSONDecoder(parse_float=_finite, parse_constant=lambda _: None).decode


def embedded_json(value: Any) -> Any:
    """The data in a string of JSON, which logs use for nested values. Anything else, as it is."""
    if not isinstance(value, str):
        return value
    try:
        data = _decode_leniently(value)
    except ValueError:
        return value
    if value.count("{") + value.count("[") > MAX_DEPTH:
        check_depth(data)
    return data
