"""Spreadsheets with one row for each turn."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterator
from typing import Any

from oloproof.datasets.files import check_size
from oloproof.datasets.native import near_miss, read_number
from oloproof.datasets.transcript import Exchange, transcribe
from oloproof.model.case import Case, Recording
from oloproof.model.errors import DatasetError
from oloproof.model.files import read_table

_REQUIRED = ("conversation_id", "user")
_OPTIONAL = ("assistant", "turn", "expected", "group_id", "repeat")

_Rows = list[tuple[int, dict[str, str]]]


def table_cases(text: str, name: str) -> Iterator[tuple[str, Case]]:
    """Each conversation, with the place of its first row."""
    conversations: dict[tuple[str, int], _Rows] = {}
    for line, row in read_table(text, name, _REQUIRED):
        try:
            if not conversations:
                _check_columns(row)
            check_size(sum(map(len, row.values())))
            for column in _REQUIRED:
                if not row[column]:
                    raise ValueError(f'"{column}" is empty; every row is one turn and needs one')
            if "turn" in row:
                read_number(row["turn"], "turn")
            repeat = read_number(row["repeat"], "repeat") if row.get("repeat") else 0
        except ValueError as error:
            raise DatasetError(f"{name}:{line}: {error}") from None
        conversations.setdefault((row["conversation_id"], repeat), []).append((line, row))
    for key in list(conversations):
        rows = conversations.pop(key)
        yield f"{name}:{rows[0][0]}", _case(*key, _in_order(rows, name), name)


def _check_columns(row: dict[str, str]) -> None:
    for column in row:
        if column not in _OPTIONAL and (meant := near_miss(column, _OPTIONAL)) and meant not in row:
            raise ValueError(
                f'unknown column "{column}"; did you mean "{meant}"? If not, rename it'
            )


def _in_order(rows: _Rows, name: str) -> _Rows:
    if "turn" not in rows[0][1]:
        return rows
    numbered = sorted((read_number(row["turn"], "turn"), line, row) for line, row in rows)
    before, earlier_line = min(numbered[0][0], 1) - 1, 0
    for turn, line, row in numbered:
        subject = f'{name}:{line}: conversation "{row["conversation_id"]}"'
        if turn == before:
            raise DatasetError(
                f"{subject} already has a turn {turn}, at {name}:{earlier_line}; renumber or "
                "remove one"
            )
        if turn > before + 1:  # Closing the gap would make a conversation look complete.
            raise DatasetError(
                f"{subject} has a turn {turn} but no turn {before + 1}; add it, or remove the "
                '"turn" column to take the rows in order'
            )
        before, earlier_line = turn, line
    return [(line, row) for _, line, row in numbered]


def _case(case_id: str, repeat: int, rows: _Rows, name: str) -> Case:
    columns = {column: [row[column] or None for _, row in rows] for column in rows[0][1]}
    given, conversation = transcribe(
        [Exchange(asked=row["user"], answer=row.get("assistant") or None) for _, row in rows]
    )
    expected: dict[str, Any] | None = None
    if any(answers := columns.get("expected", [])):
        references = [{"answer": answer} if answer else None for answer in answers]
        expected = {"turns": references, **(references[-1] or {})}
    groups = sorted(filter(None, {*columns.get("group_id", [])}))
    if len(groups) > 1:
        raise DatasetError(
            f'{name}:{rows[0][0]}: conversation "{case_id}" is in the groups "{groups[0]}" and '
            f'"{groups[1]}"; give all its rows one group_id'
        )
    metadata: dict[str, Any] = {}
    for column, cells in columns.items():
        if column not in _REQUIRED + _OPTIONAL and (values := [*filter(None, cells)]):
            # `EN` on one row and `en` on the next is one value, typed twice.
            distinct = {unicodedata.normalize("NFKC", value).casefold() for value in values}
            metadata[column] = values[0] if len(distinct) == 1 else cells
    return Case(
        id=case_id,
        input=given,
        expected=expected,
        metadata=metadata,
        group_id=groups[0] if groups else None,
        repeat=repeat,
        recording=Recording(conversation=conversation) if "assistant" in columns else None,
    )
