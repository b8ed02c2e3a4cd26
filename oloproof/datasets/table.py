"""Tables with one row for each turn, or for each message."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import attrs

from oloproof.datasets.columns import Columns, Row, columns_of, has_messages, has_turns, role_column
from oloproof.datasets.files import check_size
from oloproof.datasets.findings import Findings, Refusal
from oloproof.datasets.native import read_number
from oloproof.datasets.references import expected_by_turn, expected_tools
from oloproof.datasets.row_order import in_order
from oloproof.datasets.transcript import (
    context,
    key_with_unread_calls,
    mark_unseen_calls,
    transcribe,
)
from oloproof.messages import Message, UnknownShape, read_dialogue, read_message
from oloproof.messages.fields import as_list, embedded_json
from oloproof.messages.parts import read_call
from oloproof.messages.read import role_of
from oloproof.model.case import Case, Recording
from oloproof.model.conversation import Turn
from oloproof.model.errors import DatasetError

T = TypeVar("T")
_ABOUT_CALLS = re.compile(r"(^|_)(tool|function)s?(_|$)|^actions?$")
_BESIDE_THE_TEXT = ("tool_calls", "tool_name", "tool_arguments", "tool_result", "retrieval_context")
_is_list_of_parts = re.compile(r'\[\s*\{\s*"').match


def add_table(rows: Iterable[Row], findings: Findings) -> None:
    """Add each conversation. All the rows have the same columns."""
    rows = list(rows)
    if not rows:
        return
    try:
        columns = columns_of(tuple(rows[0][1]), _is_by_message(rows))
    except ValueError as error:
        raise DatasetError(f"{rows[0][0]}: {error}") from None
    findings.formats["table"] = None
    conversations = _conversations(rows, columns)
    _check_metadata(rows, columns, len(conversations), findings)
    del rows  # Each conversation's rows are freed once it is a case.
    for key in list(conversations):
        rows = in_order(conversations.pop(key), columns)
        try:
            if case := _case(key[0], key[1], rows, columns):
                findings.add(rows[0][0], case)
            else:
                findings.leave_out(rows[0][0], "no user message")
        except Refusal as refusal:
            findings.refuse(refusal)


def _is_by_message(rows: list[Row]) -> bool:
    names = rows[0][1]
    if not has_messages(names) or not has_turns(names):
        return has_messages(names)
    column = str(role_column(names))
    roles = {row[column].lower() for _, row in rows}
    return roles == {"user"} or {"user", "assistant"} <= set(map(role_of, roles))


def _conversations(rows: list[Row], columns: Columns) -> dict[tuple[str, int, int], list[Row]]:
    """The rows by conversation and repeat. Where there are no ids, each row is a conversation."""
    of = columns.of
    needed = [of[name] for name in ("conversation_id", "user", "role") if name in of]
    unit = "message" if columns.by_message else "turn"
    conversations: dict[tuple[str, int, int], list[Row]] = {}
    for number, (where, row) in enumerate(rows):
        try:
            check_size(sum(map(len, row.values())))
            for column in needed:
                if not row[column]:
                    raise ValueError(f'"{column}" is empty; every row is one {unit} and needs one')
            if "turn" in of:
                read_number(row[of["turn"]], of["turn"])
            repeat = read_number(row["repeat"], "repeat") if row.get("repeat") else 0
        except ValueError as error:
            raise DatasetError(f"{where}: {error}") from None
        if "conversation_id" in of:
            key = (row[of["conversation_id"]], repeat, 0)
        else:
            key = ("", repeat, number)
        conversations.setdefault(key, []).append((where, row))
    if columns.by_message and of["conversation_id"] == "id" and len(conversations) == len(rows) > 1:
        raise DatasetError(
            f'{rows[0][0]}: each message has an "id" of its own; name the column that says which '
            'belong together "conversation_id"'
        )
    return conversations


def _check_metadata(rows: list[Row], columns: Columns, cases: int, findings: Findings) -> None:
    """Say so where a column that is only kept as metadata may have been meant as more."""
    of = columns.of
    by_row = of.get("conversation_id") in (None, "id") and cases == len(rows)
    is_ungrouped = by_row and "group_id" not in of
    for name in columns.metadata:
        filled = [(where, row[name]) for where, row in rows if row[name]]
        if not filled or name in of.values():
            continue
        where = filled[0][0]
        if name in ("reference", "target") and "expected" not in of:
            findings.note_reference(where, name)
        elif is_ungrouped and name.endswith("_id") and len({v for _, v in filled}) < len(filled):
            findings.note_session(where, name)
    if of.get("assistant") == "answer" and "expected" not in of:
        findings.note(
            rows[0][0], '"answer" is read as what was answered; name it "expected" for references'
        )


def _case(case_id: str, repeat: int, rows: list[Row], columns: Columns) -> Case | None:
    of = columns.of
    metadata: dict[str, Any] = {}
    history: list[dict[str, Any]] = []
    if columns.by_message:
        messages = [_read(_message, row, of) for row in rows]
        try:
            dialogue = read_dialogue(messages)
        except ValueError as error:
            raise Refusal(rows[0][0], error) from None
        turns = dialogue.turns
        metadata = context(dialogue)
        history = dialogue.opening
        has_answers = any(message.role == "assistant" for message in messages)
        if not turns:
            return None
        if not has_answers:  # Only the user's side was written down, so it is a script.
            turns = [Turn(index=0, asked=m.text) for m in messages if m.role == "user"]
        owners = _turn_numbers(messages, has_answers)
    else:
        turns = [_read(_turn, row, of, index) for index, row in enumerate(rows, 1)]
        has_answers = "assistant" in of or "tool_calls" in of
        owners = list(range(len(rows)))
    if name := _column_with_unread_calls(rows, columns, turns):
        advice = 'put calls in "tool_calls" as JSON, or in "tool_name" and "tool_arguments"'
        mark_unseen_calls(turns, f'the column "{name}" could hold calls; {advice}')
    given, conversation = transcribe(turns, history=history)
    references: list[dict[str, Any]] = [{} for _ in turns]
    if "expected" in of or "expected_tools" in of:
        for owner, row in zip(owners, rows, strict=True):
            references[owner] |= _read(_reference, row, of)
    return Case(
        id=case_id,
        input=given,
        expected=expected_by_turn(references),
        metadata=metadata | _metadata(rows, columns),
        group_id=_group(case_id, rows) if "group_id" in of else None,
        repeat=repeat,
        recording=Recording(conversation=conversation) if has_answers else None,
    )


def _column_with_unread_calls(rows: list[Row], columns: Columns, turns: list[Turn]) -> str | None:
    unread = [name for name in columns.metadata if name not in columns.of.values()]
    cells = [(name, row[name]) for name in unread for _, row in rows if row[name]]
    if not cells:
        return None
    named = next((name for name, _ in cells if _ABOUT_CALLS.search(name)), None)
    return named or key_with_unread_calls(turns, cells)


def _read(reader: Callable[..., T], row: Row, *more: Any) -> T:
    """What `reader` makes of a row's cells, with the row's place on any error."""
    try:
        return reader(row[1], *more)
    except ValueError as error:
        raise Refusal(row[0], error) from None


def _turn_numbers(messages: list[Message], has_answers: bool) -> list[int]:
    """For each message, the number of its turn from 0."""
    numbers = []
    number = -1
    before = None
    for message in messages:
        if message.role == "user" and (before != "user" or not has_answers):
            number += 1
        if message.role != "system":
            before = message.role
        numbers.append(max(number, 0))
    return numbers


def _cell(row: dict[str, Any], of: dict[str, str], meaning: str) -> Any:
    return (row[of[meaning]] or None) if meaning in of else None


def _listed(row: dict[str, Any], of: dict[str, str], meaning: str) -> Any:
    """The calls in a cell, which has them as JSON."""
    value = embedded_json(_cell(row, of, meaning))
    if isinstance(value, str):
        raise UnknownShape(
            f'"{of[meaning]}" must hold a list of calls as JSON; found {value!r:.80}'
        )
    return value


def _calls(row: dict[str, Any], of: dict[str, str]) -> list[Any]:
    """The calls in a row's list, and the one that is spread over its other columns."""
    listed = as_list(_listed(row, of, "tool_calls") or [])
    name = _cell(row, of, "tool_name")
    arguments = _cell(row, of, "tool_arguments")
    result = _cell(row, of, "tool_result")
    if name is None:
        if not listed and (arguments or result):
            raise UnknownShape('the row has part of a tool call, but no "tool_name"')
        return listed
    if any(read_call(call).name == name for call in listed):
        return listed
    call_id = _cell(row, of, "tool_call_id")
    return [*listed, {"name": name, "arguments": arguments, "id": call_id, "result": result}]


def _spoken(row: dict[str, Any], of: dict[str, str], role: str, content: Any) -> Message:
    message = {"role": role, "content": content}
    if not of.keys().isdisjoint(_BESIDE_THE_TEXT):
        message["tool_calls"] = _calls(row, of)
        message["retrieval_context"] = embedded_json(_cell(row, of, "retrieval_context"))
    return read_message(message)


def _message(row: dict[str, Any], of: dict[str, str]) -> Message:
    role = role_of(row[of["role"]])
    content = _cell(row, of, "content")
    if role == "tool":
        return _tool_message(row, of, content or _cell(row, of, "tool_result"))
    if role == "call":
        return read_message({"role": row[of["role"]], "content": content})
    if role == "user" and content is None:
        raise ValueError(f'"{of["content"]}" is empty; a user\'s message needs text')
    if content and role in ("user", "assistant") and _is_list_of_parts(content):
        content = embedded_json(content)
    return _spoken(row, of, row[of["role"]], content)


def _tool_message(row: dict[str, Any], of: dict[str, str], result: str | None) -> Message:
    if _cell(row, of, "tool_arguments") or _listed(row, of, "tool_calls"):
        # The row is the call as well as its result.
        calls = [read_call(call) for call in _calls(row, of)]
        if len(calls) > 1:
            raise UnknownShape(
                "a tool's row has one result, but several calls; list them in the assistant's row"
            )
        outcome = calls[0].outcome if result is None else calls[0].outcome | {"result": result}
        return Message("assistant", [attrs.evolve(calls[0], outcome=outcome)])
    name = _cell(row, of, "tool_name") or row.get("name") or None
    call_id = _cell(row, of, "tool_call_id")
    return read_message({"role": "tool", "content": result, "name": name, "tool_call_id": call_id})


def _turn(row: dict[str, Any], of: dict[str, str], index: int) -> Turn:
    asked = row[of["user"]]
    answer = _cell(row, of, "assistant")
    if of.keys().isdisjoint(_BESIDE_THE_TEXT):
        return Turn(index=index, asked=asked, answer=answer)
    reply = _spoken(row, of, "assistant", None)
    (turn,) = read_dialogue([Message("user", [asked]), reply]).turns
    return attrs.evolve(turn, index=index, answer=answer)


def _reference(row: dict[str, Any], of: dict[str, str]) -> dict[str, Any]:
    reference = {}
    if answer := _cell(row, of, "expected"):
        reference["answer"] = answer
    if (tools := _listed(row, of, "expected_tools")) is not None:
        reference["tools"] = expected_tools(tools)
    return reference


def _group(case_id: str, rows: list[Row]) -> str | None:
    groups: list[str] = sorted({row["group_id"] for _, row in rows} - {""})
    if len(groups) > 1:
        raise DatasetError(
            f'{rows[0][0]}: conversation "{case_id}" is in the groups "{groups[0]}" and '
            f'"{groups[1]}"; give all its rows one group_id'
        )
    return groups[0] if groups else None


def _metadata(rows: list[Row], columns: Columns) -> dict[str, Any]:
    metadata: dict[str, Any] = {}
    for column in columns.metadata:
        cells = [row[column] or None for _, row in rows]
        if values := [*filter(None, cells)]:
            # `EN` on one row and `en` on the next is one value, typed twice.
            distinct = {unicodedata.normalize("NFKC", value).casefold() for value in values}
            metadata[column] = values[0] if len(distinct) == 1 else cells
    return metadata
