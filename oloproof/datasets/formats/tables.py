"""Tables with one row for each turn, or for each message, under the names that people use."""

from __future__ import annotations

import datetime
import functools
import json
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

import attrs

from oloproof.datasets.formats.chats import log_row
from oloproof.datasets.native import (
    SESSION_KEYS,
    expected_by_turn,
    expected_tools,
    near_miss,
    read_number,
)
from oloproof.datasets.protocol import Outcome, Refusal, Row, outcome_of
from oloproof.files import OtherHeaders
from oloproof.messages import (
    Message,
    UnknownShape,
    holds_call,
    read_call,
    read_message,
    with_calls_elsewhere,
)
from oloproof.messages.fields import as_list, embedded_json, first, spelling
from oloproof.messages.read import role_of
from oloproof.model.conversation import approval_in
from oloproof.model.words import some

T = TypeVar("T")
_BESIDE_THE_TEXT = ("tool_calls", "tool_name", "tool_arguments", "tool_result", "retrieval_context")
_ENDINGS = ("finish_reason", "stop_reason", "error")
"""The columns that say whether a reply ended well. They stay in the metadata too."""
_is_list_of_parts = re.compile(r'\[\s*\{\s*"').match
_FLAGS = {
    **dict.fromkeys(("true", "yes", "1"), True),
    **dict.fromkeys(("false", "no", "0", "none", "null", "nan", "n/a", "-"), False),
}
_RANKS: dict[str | None, int] = {"system": 0, "user": 1}
_CLOCKS = ("timestamp", "created_at", "sent_at", "create_time")

# Each meaning has our own name first, which wins over the others.
_NAMES = {
    meaning: (meaning, *others.split())
    for meaning, others in {
        "conversation_id": "session_id thread_id chat_id dialogue_id dialog_id conv_id "
        "conversation session thread chat dialogue",
        "user": "user_message user_input user_query question prompt input query human customer",
        "assistant": "assistant_message assistant_response assistant_reply bot_response response "
        "answer reply bot ai output actual_output completion agent_response",
        "role": "speaker sender author from",
        "content": "message text utterance body value",
        "turn": "turn_index turn_number turn_no message_index message_number position sequence seq",
        "expected": "expected_output expected_answer expected_response ground_truth "
        "reference_answer reference target",
        "group_id": "",
        "repeat": "",
        "tool_calls": "tools_called function_call",
        "expected_tools": "reference_tool_calls expected_tool_calls",
        "retrieval_context": "retrieved_contexts contexts",
        "tool_call_id": "",
        "tool_name": "tool function_name",
        "tool_arguments": "tool_args tool_input arguments",
        "tool_result": "tool_output",
    }.items()
}
_OWN = ("conversation_id", "user", "assistant", "turn", "expected", "group_id", "repeat")
_ROW_IDS = ("id", "case_id", "question_id")
_QUESTIONS = {"question", "input", "prompt", "query", "user_input"}
"""With no id beside it, such a column holds questions that each stand alone."""
_WHOLE = {"messages", "conversations", "turns", "contents", "scenario"}
"""A column that holds a whole conversation in each cell."""
_DOUBTFUL = ("reference", "target", *_NAMES["turn"][1:])
"""Names that may mean something else, in a table that uses our own for the rest."""


@attrs.frozen
class _Columns:
    """For each meaning, the column that has it."""

    of: dict[str, str]
    by_message: bool
    """Whether a row is one message, and not one turn."""
    metadata: tuple[str, ...]


def _is_header(names: Collection[str]) -> bool:
    """Whether a row with these cells is the header of a table that can be read."""
    return len(names) > 1 and (
        _has_turns(names) or _has_messages(names) or _holds_conversations(names)
    )


HEADERS = OtherHeaders(_is_header, frozenset(name for known in _NAMES.values() for name in known))
SPOKEN = frozenset((*_NAMES["user"], *_NAMES["assistant"], *_NAMES["content"]))
"""The columns that hold what someone said."""


def _has(names: Collection[str], meaning: str) -> bool:
    return any(name in names for name in _NAMES[meaning])


def names_conversation(names: Collection[str]) -> bool:
    """Whether one of the columns says which conversation a row is in."""
    return _has(names, "conversation_id")


def _has_turns(names: Collection[str]) -> bool:
    if not _has(names, "user"):
        return False
    if any(name in names for name in (*_NAMES["conversation_id"], *_ROW_IDS) if "id" in name):
        return True
    # With no column that is plainly an id, it takes an answer to know the table.
    answers = ("assistant", "expected", "expected_tools")
    may_be_one = names_conversation(names) or not _QUESTIONS.isdisjoint(names)
    return may_be_one and any(_has(names, meaning) for meaning in answers)


def _has_messages(names: Collection[str]) -> bool:
    return _has(names, "role") and _has(names, "content")


def _holds_conversations(names: Collection[str]) -> bool:
    return not _WHOLE.isdisjoint(names) and not _has_turns(names) and not _has_messages(names)


def holds_json_rows(cells: Row) -> bool:
    """Whether each row of a table is a whole case, with its conversation as JSON in a cell."""
    if _holds_conversations(cells):
        return True
    if "conversation_id" in cells and "user" in cells:
        return False
    asked = cells.get("user_input") or cells.get("input") or ""
    return re.match(r"""\[\s*\{\s*["']|\{\s*["']turns""", asked) is not None


def _role_column(names: Collection[str]) -> str | None:
    return next((name for name in _NAMES["role"] if name in names), None)


@functools.lru_cache(maxsize=64)
def _columns_of(names: tuple[str, ...], by_message: bool) -> _Columns:
    """What each column means. Raises ValueError where that would be a guess."""
    # A table under our own names keeps every other column as metadata, even one that is read too.
    # The digests that pair its cases with stored baselines depend on that.
    is_own = "conversation_id" in names and "user" in names and not by_message
    unused = ("user", "assistant") if by_message else ("role", "content", "tool_call_id")
    of = {}
    for meaning, known in _NAMES.items():
        found = [name for name in known if name in names and not (is_own and name in _DOUBTFUL)]
        if meaning in unused or not found:
            continue
        if found[0] == meaning or len(found) == 1:
            of[meaning] = found[0]
        elif not is_own:
            raise ValueError(
                f'both "{found[0]}" and "{found[1]}" could be the column "{meaning}"; give that '
                "name to the one that is"
            )
    if not by_message and of.keys().isdisjoint(("tool_name", "tool_calls")):
        of.pop("tool_result", None)  # No column says whose result it is.
    for name in names:
        if near_miss(name, ("mocks",)):  # As metadata, it would let the real tool run.
            raise ValueError(f'the column "{name}" would mock nothing; write such cases as YAML')
        meant = None if name in of.values() else near_miss(name, _OWN[2:] if is_own else _OWN)
        if meant and meant not in of and meant not in unused:
            raise ValueError(f'unknown column "{name}"; did you mean "{meant}"? If not, rename it')
    if "conversation_id" not in of and (row_id := next((n for n in _ROW_IDS if n in names), None)):
        of["conversation_id"] = row_id
    if "conversation_id" not in of and (by_message or "turn" in of):
        raise ValueError(
            'a "conversation_id" must say which rows belong together; or write each conversation '
            'as one row, {"messages": [...]}'
        )
    if of.keys().isdisjoint(("user", "content")):
        raise ValueError("a table needs the columns conversation_id and user, or role and content")
    taken = _OWN if is_own else of.values()
    return _Columns(of, by_message, tuple(name for name in names if name not in taken))


class Table:
    """The format of CSV files and sheets, and of JSON rows that have a table's columns."""

    name = "table"

    def claims(self, row: Row) -> bool:
        names = row.names
        if row.is_text:
            return _has_turns(names) or _has_messages(names)
        if "input" in names or "turns" in names:
            return False
        if _has_messages(names):
            return True
        return _has_turns(names) and (
            names_conversation(names) or "id" in names or "question" in names
        )

    def read(self, rows: Sequence[Row]) -> Iterator[Outcome]:
        lines = []
        for row in rows:
            try:
                lines.append(row if row.is_text else _as_text(row))
            except ValueError as error:
                yield Refusal(row.where, error)
        if not lines:
            return
        blank = dict.fromkeys((name for line in lines for name in line), "")
        lines = [Row(r.where, blank | r) if len(r) < len(blank) else r for r in lines]
        by_message = _is_by_message(lines)
        columns = _read(lambda _: _columns_of(tuple(blank), by_message), lines[0])
        _refuse_doubtful(lines, columns)
        reports_calls = _reports_calls(lines, columns)
        for (case_id, repeat, _), own in _conversations(lines, columns).items():
            own = _in_order(own, columns)
            fields = {"id": case_id, "repeat": repeat}
            yield outcome_of(own[0].where, _native_row, fields, own, columns, reports_calls)


def _read(reader: Callable[..., T], row: Row, *more: Any) -> T:
    """What `reader` makes of a row, with the row's place on any error."""
    try:
        return reader(row, *more)
    except ValueError as error:
        raise Refusal(row.where, error) from None


def _refusal(row: Row, problem: str) -> Refusal:
    return Refusal(row.where, ValueError(problem))


def _as_text(row: Row) -> Row:
    """A JSON row as a CSV file would have it. A structure that would pass for text is refused."""
    cells = Row(row.where, ((spelling(key), cell_text(value)) for key, value in row.items()))
    if len(cells) < len(row):
        raise ValueError(f"two of the keys {some(row, 12)} are the same; keep one")
    by_message = _has_messages(cells)
    for key, value in row.items():
        name = spelling(key)
        if not value or not isinstance(value, dict | list):
            continue
        if name in _NAMES["content"]:
            if not isinstance(value, list) or not all(isinstance(part, dict) for part in value):
                raise UnknownShape(f'"{key}" is a structure, not text')
        elif name in _NAMES["user"] + _NAMES["assistant"] and not by_message:
            raise UnknownShape(f'"{key}" is a structure, not text')
        elif not any(name in known for known in _NAMES.values()) and holds_call(value):
            raise UnknownShape(f'the unknown key "{key}" holds a tool call')
    return cells


def cell_text(value: Any) -> str:
    """A typed cell as a CSV file would have it."""
    if isinstance(value, str):
        return value.replace("\r\n", "\n").replace("\r", "\n").strip()
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))  # pandas makes 81 into 81.0 in a column that has an empty cell.
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False)
    return str(value)


def _is_by_message(rows: list[Row]) -> bool:
    """Whether a row is one message. A table with the columns for both is told by its roles."""
    if not _has_messages(rows[0]) or not _has_turns(rows[0]):
        return _has_messages(rows[0])
    column = str(_role_column(rows[0]))
    roles = {row[column].lower() for row in rows}
    return roles == {"user"} or {"user", "assistant"} <= set(map(role_of, roles))


def _refuse_doubtful(rows: list[Row], columns: _Columns) -> None:
    """Refuse a column that may be meant as the reference, but would only be metadata."""
    for name in ("reference", "target"):
        if name in columns.metadata and "expected" not in columns.of:
            for row in rows:
                if row[name]:
                    raise _refusal(
                        row,
                        f'the column "{name}" may be the reference. If it is, name it "expected"; '
                        f'if not, give it another name, such as "{name}_code"',
                    )


def _reports_calls(rows: list[Row], columns: _Columns) -> bool:
    """Whether the table has a place for calls, so that a turn with none there made none."""
    of = columns.of
    if "tool_calls" in of or "tool_name" in of:
        return True
    return columns.by_message and any(role_of(row[of["role"]]) in ("tool", "call") for row in rows)


def _conversations(rows: list[Row], columns: _Columns) -> dict[tuple[str, int, int], list[Row]]:
    """The rows by conversation and repeat. Where there are no ids, each row is a conversation."""
    of = columns.of
    needed = [of[name] for name in ("conversation_id", "user", "role") if name in of]
    unit = "message" if columns.by_message else "turn"
    conversations: dict[tuple[str, int, int], list[Row]] = {}
    for number, row in enumerate(rows):
        for column in needed:
            if not row[column]:
                raise _refusal(row, f'"{column}" is empty; every row is one {unit} and needs one')
        repeat = _read(_number, row, "repeat") if row.get("repeat") else 0
        if "conversation_id" in of:
            key = (row[of["conversation_id"]], repeat, 0)
        else:
            key = ("", repeat, number)
        conversations.setdefault(key, []).append(row)
    if columns.by_message and of["conversation_id"] == "id" and len(conversations) == len(rows) > 1:
        raise _refusal(
            rows[0],
            'each message has an "id" of its own; name the column that says which belong together '
            '"conversation_id"',
        )
    return conversations


def _number(row: Row, column: str) -> int:
    return read_number(row[column], column)


def _in_order(rows: list[Row], columns: _Columns) -> list[Row]:
    """A conversation's rows by their numbers, or else by time, or else as they stand."""
    if "turn" not in columns.of:
        return _by_time(rows, columns) if len(rows) > 1 else rows
    column = columns.of["turn"]
    numbered = sorted(((_read(_number, row, column), row) for row in rows), key=lambda n: n[0])
    before = min(numbered[0][0], 1) - 1
    for place, (turn, row) in enumerate(numbered):
        subject = f'conversation "{row[columns.of["conversation_id"]]}"'
        if turn == before and not columns.by_message:
            other = numbered[place - 1][1].where
            raise _refusal(
                row, f"{subject} already has a turn {turn}, at {other}; renumber or remove one"
            )
        if turn > before + 1:  # Closing the gap would make a conversation look complete.
            raise _refusal(
                row,
                f"{subject} has a turn {turn} but no turn {before + 1}; add it, or remove the "
                f'"{column}" column to take the rows in order',
            )
        before = turn
    if columns.by_message:
        # A question and its answer may share a number, and then the question comes first.
        role = columns.of["role"]
        asked = [turn for turn, row in numbered if role_of(row[role]) == "user"]
        if len(asked) == len(set(asked)):
            numbered.sort(key=lambda n: (n[0], _RANKS.get(role_of(n[1][role]), 2)))
    return [row for _, row in numbered]


def _by_time(rows: list[Row], columns: _Columns) -> list[Row]:
    """The rows by time, since exports often have the newest first. Unknown times leave them."""
    clock = next((name for name in _CLOCKS if name in columns.metadata), None)
    if clock is None:
        return rows
    try:
        times = {id(row): _seconds(row[clock]) for row in rows}
    except (ValueError, OverflowError):
        return rows
    if times[id(rows[0])] > times[id(rows[-1])]:
        rows = rows[::-1]
    return sorted(rows, key=lambda row: times[id(row)])


def _seconds(time: str) -> float:
    if re.fullmatch(r"\d+(\.\d+)?", time):
        return float(time)
    moment = datetime.datetime.fromisoformat(time)
    return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()


def _native_row(
    fields: dict[str, Any], rows: list[Row], columns: _Columns, reports_calls: bool
) -> dict[str, Any] | None:
    """One conversation, whose id and repeat are in `fields`. None if the user never spoke."""
    of = columns.of
    if columns.by_message:
        messages = [_read(_message, row, of) for row in rows]
        has_answers = any(message.role == "assistant" for message in messages)
        owners = _turn_numbers(messages, has_answers)
    else:
        messages = [message for row in rows for message in _read(_exchange, row, of)]
        has_answers = "assistant" in of or "tool_calls" in of
        owners = list(range(len(rows)))
    metadata = _metadata(rows, columns)
    native = log_row(fields, messages, calls_reported=reports_calls)
    if native is None:
        return None
    if not has_answers:  # Only the user's side was written down, so it is a script.
        native["input"] = {"turns": [_script_entry(m) for m in messages if m.role == "user"]}
        del native["conversation"]
    else:
        unread = {name: cells for name, cells in metadata.items() if name not in of.values()}
        native["conversation"] = with_calls_elsewhere(native["conversation"], unread, is_log=True)
    if "expected" in of or "expected_tools" in of:
        references: list[dict[str, Any]] = [{} for _ in range(max(owners) + 1)]
        for owner, row in zip(owners, rows, strict=True):
            references[owner] |= _read(_reference, row, of)
        native["expected"] = expected_by_turn(references)
    if "group_id" in of:
        native["group_id"] = _group(rows)
    if of.get("conversation_id") in (None, *_ROW_IDS):
        # The reader makes one cluster of the cases that share such a key.
        native |= {key: metadata[key] for key in SESSION_KEYS if key in metadata}
    return native | {"metadata": native["metadata"] | metadata}


def _script_entry(message: Message) -> Any:
    return message.text if message.approval is None else {"approve": message.approval}


def _from_user(cell: str) -> Message:
    """What the user wrote, or their answer to a pending call, as a script has it in JSON."""
    approval = approval_in(embedded_json(cell)) if cell.startswith("{") else None
    return Message("user", [cell] if approval is None else [], approval=approval)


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
    if re.search(r"[,;|\[\n]", name):
        raise UnknownShape(f'"{of["tool_name"]}" names several tools; list them in "tool_calls"')
    if any(read_call(call).name == name for call in listed):
        return listed
    call_id = _cell(row, of, "tool_call_id")
    call = {"name": name, "arguments": arguments, "id": call_id, "result": result}
    return [*listed, call | _outcome(row, "tool_")]


def _outcome(row: dict[str, Any], *prefixes: str) -> dict[str, Any]:
    """What a row's columns say became of its call, as `tool_status` and `tool_error` do."""
    outcome = {}
    for key in ("status", "error", "is_error", "success"):
        if cell := first(row, *(prefix + key for prefix in prefixes)):
            outcome[key] = _FLAGS.get(cell.lower(), cell)
    return outcome


def _spoken(row: dict[str, Any], of: dict[str, str], role: str, content: Any) -> Message:
    message = {"role": role, "content": content}
    if role_of(role) == "assistant" and not row.keys().isdisjoint(_ENDINGS):
        message["finish_reason"] = first(row, "finish_reason", "stop_reason")
        message["error"] = _outcome(row, "").get("error")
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
    if role == "user" and (message := _from_user(content)).approval is not None:
        return message
    if content and role in ("user", "assistant") and _is_list_of_parts(content):
        content = embedded_json(content)
    return _spoken(row, of, row[of["role"]], content)


def _tool_message(row: dict[str, Any], of: dict[str, str], result: str | None) -> Message:
    outcome = _outcome(row, "tool_", "") | {"result": result}
    if _cell(row, of, "tool_arguments") or _listed(row, of, "tool_calls"):
        # The row is the call as well as its result.
        call, *others = map(read_call, _calls(row, of))
        if others:
            raise UnknownShape(
                "a tool's row has one result, but several calls; list them in the assistant's row"
            )
        given = {key: value for key, value in outcome.items() if value is not None}
        return Message("assistant", [read_call(call.to_data() | given)])
    name = _cell(row, of, "tool_name") or row.get("name") or None
    call_id = _cell(row, of, "tool_call_id")
    return read_message({"role": "tool", "name": name, "tool_call_id": call_id, **outcome})


def _exchange(row: dict[str, Any], of: dict[str, str]) -> list[Message]:
    """The user's message and the reply, from a row that is one turn. Its calls come first."""
    reply = Message("assistant", [])
    if not of.keys().isdisjoint(_BESIDE_THE_TEXT) or not row.keys().isdisjoint(_ENDINGS):
        reply = _spoken(row, of, "assistant", None)
    if answer := _cell(row, of, "assistant"):
        reply.parts.append(answer)
    return [_from_user(row[of["user"]]), reply]


def _reference(row: dict[str, Any], of: dict[str, str]) -> dict[str, Any]:
    reference = {}
    if answer := _cell(row, of, "expected"):
        reference["answer"] = answer
    if (tools := _listed(row, of, "expected_tools")) is not None:
        reference["tools"] = expected_tools(tools)
    return reference


def _group(rows: list[Row]) -> str | None:
    groups: list[str] = sorted({row["group_id"] for row in rows} - {""})
    if len(groups) > 1:
        raise _refusal(
            rows[0],
            f'the conversation is in the groups "{groups[0]}" and "{groups[1]}"; give all its '
            "rows one group_id",
        )
    return groups[0] if groups else None


def _metadata(rows: list[Row], columns: _Columns) -> dict[str, Any]:
    metadata: dict[str, Any] = {}
    for column in columns.metadata:
        cells = [row[column] or None for row in rows]
        if values := [*filter(None, cells)]:
            # `EN` on one row and `en` on the next is one value, typed twice.
            distinct = {unicodedata.normalize("NFKC", value).casefold() for value in values}
            metadata[column] = values[0] if len(distinct) == 1 else cells
    return metadata
