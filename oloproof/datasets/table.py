"""Tables with one row for each turn, or for each message."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import attrs

from oloproof.datasets import columns as naming
from oloproof.datasets.columns import Columns, Row
from oloproof.datasets.files import check_size
from oloproof.datasets.findings import Findings, Refusal
from oloproof.datasets.native import read_number
from oloproof.datasets.references import expected_by_turn, expected_tools
from oloproof.datasets.row_order import in_order
from oloproof.datasets.transcript import context, mark_unseen_calls, transcribe
from oloproof.messages import Message, UnknownShape, read_dialogue, read_message
from oloproof.messages.embedded import embedded_json
from oloproof.messages.read import role_of
from oloproof.model.case import Case, Recording
from oloproof.model.conversation import Turn
from oloproof.model.errors import DatasetError

T = TypeVar("T")
_ABOUT_CALLS = re.compile(r"(^|_)(tool|function)s?(_|$)|^actions?$")


def add_table(rows: Iterable[Row], findings: Findings) -> None:
    """Add each conversation. All the rows have the same columns."""
    rows = list(rows)
    if not rows:
        return
    try:
        columns = naming.columns_of(tuple(rows[0][1]), _is_by_message(rows))
    except ValueError as error:
        raise DatasetError(f"{rows[0][0]}: {error}") from None
    findings.formats["table"] = None
    conversations = _conversations(rows, columns)
    _check_metadata(rows, columns, len(conversations), findings)
    del rows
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
    if not naming.has_messages(names) or not naming.has_turns(names):
        return naming.has_messages(names)
    column = str(naming.role_column(names))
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
        key = (row[of["conversation_id"]], repeat, 0) if "conversation_id" in of else None
        conversations.setdefault(key or ("", repeat, number), []).append((where, row))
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
    for name in columns.metadata:
        if _ABOUT_CALLS.search(name) and name not in of.values() and any(r[name] for _, r in rows):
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


def _assistant(row: dict[str, Any], of: dict[str, str], role: str, content: Any) -> dict[str, Any]:
    calls = _listed(row, of, "tool_calls") or []
    calls = calls if isinstance(calls, list) else [calls]
    if name := _cell(row, of, "tool_name"):
        call = {"name": name, "arguments": _cell(row, of, "tool_arguments")}
        call |= {"id": _cell(row, of, "tool_call_id"), "result": _cell(row, of, "tool_result")}
        calls = calls or [call]
    elif not calls and (_cell(row, of, "tool_arguments") or _cell(row, of, "tool_result")):
        raise UnknownShape('the row has part of a tool call, but no "tool_name"')
    passages = embedded_json(_cell(row, of, "retrieval_context"))
    return {"role": role, "content": content, "tool_calls": calls, "retrieval_context": passages}


def _message(row: dict[str, Any], of: dict[str, str]) -> Message:
    role = row[of["role"]]
    content = _cell(row, of, "content")
    if content and role_of(role) in ("user", "assistant") and re.match(r'\[\s*\{\s*"', content):
        content = embedded_json(content)
    if role_of(role) == "tool":
        result = content or _cell(row, of, "tool_result")
        if _cell(row, of, "tool_arguments"):  # The row is the call as well as its result.
            call = _assistant(row, of, "assistant", None)["tool_calls"][0] | {"result": result}
            return read_message({"role": "assistant", "tool_calls": [call]})
        name = _cell(row, of, "tool_name") or row.get("name") or None
        call_id = _cell(row, of, "tool_call_id")
        return read_message(
            {"role": role, "content": result, "name": name, "tool_call_id": call_id}
        )
    if content is None and role_of(role) == "user":
        raise ValueError(f'"{of["content"]}" is empty; a user\'s message needs text')
    if len(of) == 3 or role_of(role) == "call":
        return read_message({"role": role, "content": content})
    return read_message(_assistant(row, of, role, content))


def _turn(row: dict[str, Any], of: dict[str, str], index: int) -> Turn:
    asked = row[of["user"]]
    answer = _cell(row, of, "assistant")
    if of.keys().isdisjoint(("tool_calls", "tool_name", "tool_arguments", "retrieval_context")):
        return Turn(index=index, asked=asked, answer=answer)
    reply = read_message(_assistant(row, of, "assistant", None))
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
