"""The order of a conversation's rows in a table: by number, by time, or as they stand."""

from __future__ import annotations

import datetime
import re

from oloproof.datasets.columns import Columns, Row
from oloproof.datasets.native import read_number
from oloproof.messages.read import role_of
from oloproof.model.errors import DatasetError

_RANKS: dict[str | None, int] = {"system": 0, "user": 1}
_CLOCKS = ("timestamp", "created_at", "sent_at", "create_time")


def in_order(rows: list[Row], columns: Columns) -> list[Row]:
    if "turn" not in columns.of:
        return _by_time(rows, columns) if len(rows) > 1 else rows
    column = columns.of["turn"]
    numbers = {id(row): read_number(row[column], column) for _, row in rows}
    rows = sorted(rows, key=lambda row: numbers[id(row[1])])
    before = min(numbers[id(rows[0][1])], 1) - 1
    for place, (where, row) in enumerate(rows):
        turn = numbers[id(row)]
        subject = f'{where}: conversation "{row[columns.of["conversation_id"]]}"'
        if turn == before and not columns.by_message:
            raise DatasetError(
                f"{subject} already has a turn {turn}, at {rows[place - 1][0]}; renumber or "
                "remove one"
            )
        if turn > before + 1:  # Closing the gap would make a conversation look complete.
            raise DatasetError(
                f"{subject} has a turn {turn} but no turn {before + 1}; add it, or remove the "
                f'"{column}" column to take the rows in order'
            )
        before = turn
    if not columns.by_message:
        return rows
    # A question and its answer may share a number.
    ranks = {id(row): _RANKS.get(role_of(row[columns.of["role"]]), 2) for _, row in rows}
    asked = [numbers[key] for key, rank in ranks.items() if rank == _RANKS["user"]]
    if len(asked) == len(set(asked)):
        rows.sort(key=lambda row: (numbers[id(row[1])], ranks[id(row[1])]))
    return rows


def _by_time(rows: list[Row], columns: Columns) -> list[Row]:
    """Exports often have the newest row first. Times of an unknown format leave the order alone."""
    clock = next((name for name in _CLOCKS if name in columns.metadata), None)
    if clock is None:
        return rows
    try:
        times = {id(row): _seconds(row[clock]) for _, row in rows}
    except (ValueError, OverflowError):
        return rows
    if times[id(rows[0][1])] > times[id(rows[-1][1])]:
        rows = rows[::-1]
    return sorted(rows, key=lambda row: times[id(row[1])])


def _seconds(time: str) -> float:
    if re.fullmatch(r"\d+(\.\d+)?", time):
        return float(time)
    moment = datetime.datetime.fromisoformat(time)
    return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()
