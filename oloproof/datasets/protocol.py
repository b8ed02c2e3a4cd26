"""What a dataset format is, and what passes between it and the reader.

The reader turns every source into rows, asks each format whether it claims a row, and gives each
format the rows that it claimed. The format yields native rows. Ours and a plugin's are alike.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import attrs

from oloproof.messages.fields import embedded_json, spelling
from oloproof.messages.read import is_message

OWN_KEYS = ("input", "turns", "messages", "conversations")
_LISTS = ("cases", "tests", "goldens", "samples", "scripts", "conversations", "data", "runs")
"""Keys under which a file may keep its rows, with nothing beside them but the keys below."""
_ABOUT_A_LIST = {"name", "title", "description", "version"}
_ABOUT_A_PAGE = {"meta", "next_page_token", "cursors", "total", "limit", "offset", "errors"}


class Row(dict[str, Any]):
    """One object of a JSON or YAML file, or one line of a table, which knows where it stands."""

    __slots__ = ("array", "is_text", "names", "where")

    def __init__(self, where: str, fields: Any, *, is_text: bool = False, array: int = 0) -> None:
        super().__init__(fields)
        self.where = where
        """Its file and line, which begin every message about it."""
        self.is_text = is_text
        """Whether it is from a CSV file or a sheet, where every value is text."""
        self.array = array
        """Which of its file's JSON arrays it is in, counting from 1, or 0 if it is in none."""
        self.names = _names(tuple(self))
        """The keys that it was made with, spelt alike: `traceId` and `Trace ID` are `trace_id`."""

    @property
    def has_own_keys(self) -> bool:
        """Whether it has a key of a native row or a chat log, so that its others are metadata."""
        return not self.names.isdisjoint(OWN_KEYS)

    def decoded(self) -> Row:
        """A line of a table as a JSON file would have it: no empty cells, and JSON as data."""
        if not self.is_text:
            return self
        for name, cell in self.items():
            if cell.startswith(("[{'", "{'")):
                raise ValueError(f'"{name}" holds a Python repr, not JSON; save it as JSON Lines')
        filled = {name: cell for name, cell in self.items() if cell}
        data = {name: embedded_json(cell) for name, cell in filled.items() if cell[0] in '[{"'}
        return Row(self.where, filled | data)


@functools.lru_cache(maxsize=1024)
def _names(keys: tuple[str, ...]) -> frozenset[str]:
    return frozenset(map(spelling, keys))


class NativeRow(Row):
    """A native row that a format built from JSON data, with the place that it came from.

    A plain mapping does as well, but is copied and checked first. Here `conversation` may be a
    `Conversation`, which saves writing it out only to read it again.
    """

    __slots__ = ()


@attrs.frozen(kw_only=True)
class LeftOut:
    """A row, trace or file that gives no case: it holds no conversation, or the user waived it."""

    where: str
    why: str

    def __str__(self) -> str:
        return f"{self.where} ({self.why})"


class Refusal(Exception):
    """A conversation that cannot be read. A format yields one, so that it can go on to the next."""

    def __init__(self, where: str, error: ValueError) -> None:
        super().__init__(where, error)
        self.where = where
        self.error = error


Outcome = NativeRow | LeftOut | Refusal


class DatasetFormat(Protocol):
    """A way to read rows of one shape."""

    @property
    def name(self) -> str:
        """What `format=` and `oloproof dataset` call it."""

    def claims(self, row: Row) -> bool:
        """Whether the row has keys that only this format has. It must not change the row."""

    def read(self, rows: Sequence[Row]) -> Iterable[Any]:
        """Yield native rows for the rows of one file that this format claimed.

        A format whose `across_files` is true gets the rows of all the files at once.
        """


def outcome_of(where: str, convert: Callable[..., dict[str, Any] | None], *given: Any) -> Outcome:
    """What to yield for one conversation. `convert` gives None if the user never spoke."""
    try:
        native = convert(*given)
    except Refusal as refusal:
        return refusal
    except ValueError as error:
        return Refusal(where, error)
    if native is None:
        return LeftOut(where=where, why="no user message")
    return NativeRow(where, native)


class RowFormat:
    """The base of the formats in which one row is one case."""

    def read(self, rows: Sequence[Row]) -> Iterator[Outcome]:
        for row in rows:
            yield outcome_of(row.where, lambda one: self.convert(one.decoded()), row)

    def convert(self, row: Row) -> dict[str, Any] | None:
        """The native row, or None if the user never spoke. Raises ValueError."""
        raise NotImplementedError


def listed_rows(row: dict[str, Any]) -> list[Any] | None:
    """The rows in an object that only lists them, such as a page of an API's results."""
    names = _names(tuple(row))
    if names.isdisjoint((*_LISTS, "eval_cases", "traces")) or "input" in names or "turns" in names:
        return None
    lists = {spelling(key): value for key, value in row.items() if isinstance(value, list)}
    if "eval_cases" in lists:  # An eval set of Google ADK's.
        return lists["eval_cases"]
    if "traces" in lists and names.isdisjoint(OWN_KEYS):
        return lists["traces"]  # What `mlflow traces search` prints, or a session of Langfuse's.
    keys = names - _ABOUT_A_LIST - _ABOUT_A_PAGE
    items = lists.get(min(keys)) if len(keys) == 1 else None
    if not items or not isinstance(items[0], dict) or is_message(items[0]):
        return None
    if "conversations" in keys and {"from", "value"} & _names(tuple(items[0])):
        return None  # These are ShareGPT's messages, even if they are malformed.
    return items
