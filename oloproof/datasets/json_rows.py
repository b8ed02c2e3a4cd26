"""The rows of a JSON file, each with its line, and each measured before it is parsed."""

from __future__ import annotations

import collections
import json
import re
from collections.abc import Iterator
from typing import Any

from oloproof.files import tables
from oloproof.messages.fields import MAX_DEPTH, TOO_DEEP, check_depth, finite
from oloproof.model.errors import DatasetError

_WINDOW = 2**20
"""A value that ends within this many characters is parsed without being measured first."""
_EXPORT_LISTS = frozenset(
    (
        *("resourceSpans", "resource_spans", "batches", "scopeSpans", "scope_spans", "spans"),
        *("instrumentationLibrarySpans", "traces", "data", "runs", "eval_cases", "simulations"),
    )
)
"""Lists in which an export keeps many conversations. The limit on a row holds for each item."""
_OF_ONE_CASE = frozenset(("input", "turns", "messages"))

_GAP = r"(?:[\s,\ufeff]+|(?:#|//|```)[^\r\n]*)*+"
"""What may stand between rows: commas, comments, and the BOM of a file that was appended."""
_STRING = r'"(?:[^"\\]++|\\.)*+"'
_FLAT = rf'[^"\[\]{{}}]++|{_STRING}'
_SHALLOW = rf"{_FLAT}|[\[{{](?:{_FLAT}|[\[{{](?:{_FLAT})*+[\]}}])*+[\]}}]"
_gap = re.compile(_GAP)
_string = re.compile(_STRING, re.DOTALL)
_colon = re.compile(r"\s*:?\s*")
_to_next_bracket = re.compile(f"(?:{_SHALLOW})*+", re.DOTALL)
"""Passes over text, and over whole values that are at most two levels deep, at the speed of C."""


def is_json(text: str) -> bool:
    """Whether to read the text as JSON. A table's title may begin `[Draft]`."""
    return re.match(_GAP + r"(\{|\[(?![^\W\d]))", text) is not None


def json_rows(text: str, name: str) -> Iterator[tuple[str, Any, int]]:
    """Each row after its place, from JSON Lines, indented objects or arrays of them.

    The third value numbers the array that the row is in. An array is decoded a row at a time, so
    that an error has a line.
    """
    decoder = _Decoder(text)
    line = 1
    counted = 0  # How far the lines have been counted.
    end = 0
    opened = 0  # The line of the bracket, while inside an array.
    arrays = 0
    number = 0
    newline = "\n" if "\n" in text else "\r"
    while (start := _after(_gap, text, end)) < len(text):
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
        yield where, row, arrays if opened else 0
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
        limit = tables.MAX_ROW_CHARACTERS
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
            raise ValueError(tables.row_too_long())
        return self._export(start)

    def _fits(self, start: int, limit: int) -> bool:
        """Whether the value at `start` ends within `limit` characters."""
        text = self._text
        stop = start + limit
        if stop >= len(text):
            return True
        if text[start] not in "[{":
            return text[start] != '"' or _after(_string, text, start, stop) > start
        depth = 0
        place = start
        while place < stop and text[place] != '"':  # A quote here is a string that does not end.
            depth += 1 if text[place] in "[{" else -1
            if depth == 0:
                return True
            if depth > MAX_DEPTH:
                raise ValueError(TOO_DEEP)
            place = _after(_to_next_bracket, text, place + 1, stop)
        return False

    def _export(self, start: int) -> tuple[dict[str, Any], int]:
        """An object that is over the limit, which only the lists of an export may make it."""
        text = self._text
        room = tables.MAX_ROW_CHARACTERS
        pairs: list[tuple[str, Any]] = []
        is_one_case = False
        end = start + 1
        while not text.startswith("}", place := _after(_gap, text, end)):
            if not text.startswith('"', place):
                raise json.JSONDecodeError("Expecting a key", text, place)
            key, end = self.row(place)
            value_start = _after(_colon, text, end)
            is_one_case = is_one_case or key in _OF_ONE_CASE
            if key in _EXPORT_LISTS and text.startswith("[", value_start) and not is_one_case:
                value, end = self._items(value_start)
            elif not is_one_case and room > 0 and self._fits(value_start, room):
                value, end = _decode(text, value_start)
                room -= end - place
            else:
                raise ValueError(tables.row_too_long())
            pairs.append((key, value))
        return _object(pairs), place + 1

    def _items(self, start: int) -> tuple[list[Any], int]:
        items = []
        end = start + 1
        while not self._text.startswith("]", place := _after(_gap, self._text, end)):
            item, end = self.row(place)
            items.append(item)
        return items, place + 1
