"""Tables with one row for each turn, or for each message, under the names that people use."""

from __future__ import annotations

import datetime
import json
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from oloproof.datasets.formats.chats import Entry, written_row
from oloproof.datasets.native import SESSION_KEYS, expected_tools, near_miss, read_number
from oloproof.datasets.protocol import Outcome, Refusal, Row, outcome_of
from oloproof.files import OtherHeaders
from oloproof.messages.fields import as_list, embedded_json, first, spelling
from oloproof.messages.own import with_calls_elsewhere
from oloproof.messages.parts import read_call
from oloproof.messages.read import read_message, role_of
from oloproof.messages.records import Message, UnknownShape
from oloproof.messages.unread import holds_call
from oloproof.model.conversation import approval_in
from oloproof.model.words import some

_Cells = dict[str, str]
"""A row's cells that are not empty, by what their columns mean."""

_ENDINGS = ("finish_reason", "stop_reason", "error")
_BESIDE_THE_TEXT = frozenset(
    ("tool_calls", "tool_name", "tool_arguments", "tool_result", "retrieval_context", *_ENDINGS)
)
_OUTCOMES = ("status", "error", "is_error", "success")
_ALSO_READ = {"name", *_ENDINGS, *_OUTCOMES, *(f"tool_{name}" for name in _OUTCOMES)}
"""The columns that say how a reply or a call ended. They stay in the metadata too."""
_LIST_OF_PARTS = re.compile(r'\[\s*\{\s*"')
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
        lines = [row if row.is_text else _as_text(row) for row in rows]
        blank = dict.fromkeys((name for line in lines for name in line), "")
        lines = [Row(r.where, blank | r) if len(r) < len(blank) else r for r in lines]
        layout = _Layout(lines)
        for (case_id, repeat, _), own in layout.conversations(lines).items():
            own = layout.in_order(own)
            yield outcome_of(own[0].where, layout.native_row, case_id, repeat, own)


def _refusal(row: Row, problem: str) -> Refusal:
    return Refusal(row.where, ValueError(problem))


def _as_text(row: Row) -> Row:
    """A JSON row as a CSV file would have it. A structure that would pass for text is refused."""
    cells = Row(row.where, ((spelling(key), cell_text(value)) for key, value in row.items()))
    if len(cells) < len(row):
        raise _refusal(row, f"two of the keys {some(row, 12)} are the same; keep one")
    for key, value in row.items():
        if not value or not isinstance(value, dict | list):
            continue
        name = spelling(key)
        if name in _NAMES["content"]:
            is_misread = not isinstance(value, list) or not all(isinstance(v, dict) for v in value)
        else:
            is_misread = name in SPOKEN and not _has_messages(cells)
        if is_misread:
            raise _refusal(row, f'"{key}" is a structure, not text')
        if name not in HEADERS.names and holds_call(value):
            raise _refusal(row, f'the unknown key "{key}" holds a tool call')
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


class _Layout:
    """What the columns of one table mean. Raises Refusal where that would be a guess."""

    def __init__(self, rows: list[Row]) -> None:
        names = rows[0]
        column = next((name for name in _NAMES["role"] if name in names), None)
        senders = {row[column].lower() for row in rows} if column else set()
        roles = set(map(role_of, senders))
        # A table that has the columns for both messages and turns is told by its roles.
        self._by_message = _has_messages(names) and (
            not _has_turns(names) or senders == {"user"} or {"user", "assistant"} <= roles
        )
        # A table under our own names keeps every other column as metadata, even one that is read
        # too. The digests that pair its cases with stored baselines depend on that.
        is_own = "conversation_id" in names and "user" in names and not self._by_message
        self._of = _columns_of(names, self._by_message, is_own)
        self._metadata = [n for n in names if n not in (_OWN if is_own else self._of.values())]
        self._read = self._of | {name: name for name in names if name in _ALSO_READ}
        # Where the table has a place for calls, a turn with none there made none.
        has_tool_rows = self._by_message and not roles.isdisjoint(("tool", "call"))
        self._reports_calls = has_tool_rows or "tool_calls" in self._of or "tool_name" in self._of

    def conversations(self, rows: list[Row]) -> dict[tuple[str, int, int], list[Row]]:
        """The rows by conversation and repeat. Where there are no ids, each is a conversation."""
        of = self._of
        needed = [of[name] for name in ("conversation_id", "user", "role") if name in of]
        unit = "message" if self._by_message else "turn"
        doubtful = [] if "expected" in of else [n for n in ("reference", "target") if n in rows[0]]
        found: dict[tuple[str, int, int], list[Row]] = {}
        for number, row in enumerate(rows):
            for name in needed:
                if not row[name]:
                    raise _refusal(row, f'"{name}" is empty; every row is one {unit} and needs one')
            for name in filter(row.get, doubtful):  # As metadata, no check would see it.
                advice = 'If it is, name it "expected"; if not, give it another name'
                raise _refusal(row, f'the column "{name}" may be the reference. {advice}')
            repeat = _number(row, "repeat") if row.get("repeat") else 0
            case_id = row[of["conversation_id"]] if "conversation_id" in of else ""
            found.setdefault((case_id, repeat, 0 if case_id else number), []).append(row)
        if self._by_message and of["conversation_id"] == "id" and len(found) == len(rows) > 1:
            advice = 'name the column that says which belong together "conversation_id"'
            raise _refusal(rows[0], f'each message has an "id" of its own; {advice}')
        return found

    def in_order(self, rows: list[Row]) -> list[Row]:
        """A conversation's rows by their numbers, or else by time, or else as they stand."""
        if "turn" not in self._of:
            return _by_time(rows)
        column = self._of["turn"]
        subject = f'conversation "{rows[0][self._of["conversation_id"]]}"'
        numbered = sorted(((_number(row, column), row) for row in rows), key=lambda n: n[0])
        before = min(numbered[0][0], 1) - 1
        for place, (turn, row) in enumerate(numbered):
            if turn == before and not self._by_message:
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
        if self._by_message:
            # A question and its answer may share a number, and then the question comes first.
            role = self._of["role"]
            asked = [turn for turn, row in numbered if role_of(row[role]) == "user"]
            if len(asked) == len(set(asked)):
                numbered.sort(key=lambda n: (n[0], _RANKS.get(role_of(n[1][role]), 2)))
        return [row for _, row in numbered]

    def native_row(self, case_id: str, repeat: int, rows: list[Row]) -> dict[str, Any] | None:
        """One conversation, or None if the user never spoke."""
        of = self._of
        groups = sorted({row["group_id"] for row in rows} - {""}) if "group_id" in of else []
        if len(groups) > 1:
            raise ValueError(
                f'the conversation is in the groups "{groups[0]}" and "{groups[1]}"; give all its '
                "rows one group_id"
            )
        entries = [self._entry(row) for row in rows]
        if self._by_message:
            has_answers = any(said[0].role == "assistant" for said, _ in entries)
        else:
            has_answers = "assistant" in of or "tool_calls" in of
        native = written_row(
            {"id": case_id, "repeat": repeat, "group_id": min(groups, default=None)},
            entries,
            has_answers=has_answers,
            calls_reported=self._reports_calls,
            joins=has_answers,
        )
        if native is None:
            return None
        metadata = _metadata(rows, self._metadata)
        if has_answers:
            said = native["conversation"]
            unread = {name: cells for name, cells in metadata.items() if name not in of.values()}
            native["conversation"] = with_calls_elsewhere(said, unread, is_log=True)
        if of.get("conversation_id") in (None, *_ROW_IDS):
            # The reader makes one cluster of the cases that share such a key.
            native |= {key: metadata[key] for key in SESSION_KEYS if key in metadata}
        return native | {"metadata": native["metadata"] | metadata}

    def _entry(self, row: Row) -> Entry:
        cells = {meaning: row[column] for meaning, column in self._read.items() if row[column]}
        reference: dict[str, Any] = {"answer": cells["expected"]} if "expected" in cells else {}
        try:
            tools = _listed(cells, "expected_tools") if "expected_tools" in cells else None
            if tools is not None:
                reference["tools"] = expected_tools(tools)
            return [_message(cells)] if self._by_message else _exchange(cells), reference
        except ValueError as error:
            raise Refusal(row.where, error) from None


def _columns_of(names: Row, by_message: bool, is_own: bool) -> dict[str, str]:
    """For each meaning, the column that has it."""
    unused = ("user", "assistant") if by_message else ("role", "content", "tool_call_id")
    of = {}
    for meaning, known in _NAMES.items():
        found = [name for name in known if name in names and not (is_own and name in _DOUBTFUL)]
        if meaning in unused or not found:
            continue
        if found[0] == meaning or len(found) == 1:
            of[meaning] = found[0]
        elif not is_own:
            problem = f'both "{found[0]}" and "{found[1]}" could be the column "{meaning}"'
            raise _refusal(names, f"{problem}; give that name to the one that is")
    if not by_message and of.keys().isdisjoint(("tool_name", "tool_calls")):
        of.pop("tool_result", None)  # No column says whose result it is.
    for name in names:
        if near_miss(name, ("mocks",)):  # As metadata, it would let the real tool run.
            raise _refusal(names, f'the column "{name}" would mock nothing; use YAML for mocks')
        meant = None if name in of.values() else near_miss(name, _OWN[2:] if is_own else _OWN)
        if meant and meant not in of and meant not in unused:
            problem = f'unknown column "{name}"; did you mean "{meant}"? If not, rename it'
            raise _refusal(names, problem)
    if "conversation_id" not in of and (row_id := next((n for n in _ROW_IDS if n in names), None)):
        of["conversation_id"] = row_id
    if "conversation_id" not in of and (by_message or "turn" in of):
        advice = 'or write each conversation as one row, {"messages": [...]}'
        raise _refusal(names, f'a "conversation_id" must say which rows belong together; {advice}')
    if of.keys().isdisjoint(("user", "content")):
        raise _refusal(names, "a table needs conversation_id and user, or role and content")
    return of


def _number(row: Row, column: str) -> int:
    try:
        return read_number(row[column], column)
    except ValueError as error:
        raise Refusal(row.where, error) from None


def _by_time(rows: list[Row]) -> list[Row]:
    """The rows by time, since exports often have the newest first. Unknown times leave them."""
    clock = next((name for name in _CLOCKS if name in rows[0]), None)
    if clock is None:
        return rows
    try:
        is_reversed = _seconds(rows[0][clock]) > _seconds(rows[-1][clock])
        return sorted(rows[::-1] if is_reversed else rows, key=lambda row: _seconds(row[clock]))
    except (ValueError, OverflowError):
        return rows


def _seconds(time: str) -> float:
    if re.fullmatch(r"\d+(\.\d+)?", time):
        return float(time)
    moment = datetime.datetime.fromisoformat(time)
    return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()


def _metadata(rows: list[Row], columns: list[str]) -> dict[str, Any]:
    metadata: dict[str, Any] = {}
    for column in columns:
        cells = [row[column] or None for row in rows]
        if values := [*filter(None, cells)]:
            # `EN` on one row and `en` on the next is one value, typed twice.
            distinct = {unicodedata.normalize("NFKC", value).casefold() for value in values}
            metadata[column] = values[0] if len(distinct) == 1 else cells
    return metadata


def _exchange(cells: _Cells) -> list[Message]:
    """The user's message and the reply, from a row that is one turn. Its calls come first."""
    is_plain = _BESIDE_THE_TEXT.isdisjoint(cells)
    reply = Message("assistant", []) if is_plain else _spoken(cells, "assistant", None)
    if "assistant" in cells:
        reply.parts.append(cells["assistant"])
    return [_from_user(cells["user"]), reply]


def _message(cells: _Cells) -> Message:
    role = role_of(cells["role"])
    content: Any = cells.get("content")
    if role == "tool":
        return _tool_message(cells)
    if role == "call":
        return read_message({"role": cells["role"], "content": content})
    if role == "user" and content is None:
        raise ValueError('"content" is empty; a user\'s message needs text')
    if role == "user" and (message := _from_user(content)).approval is not None:
        return message
    if content and role in ("user", "assistant") and _LIST_OF_PARTS.match(content):
        content = embedded_json(content)
    return _spoken(cells, cells["role"], content)


def _from_user(cell: str) -> Message:
    """What the user wrote, or their answer to a pending call, as a script has it in JSON."""
    approval = approval_in(embedded_json(cell)) if cell.startswith("{") else None
    return Message("user", [cell] if approval is None else [], approval=approval)


def _spoken(cells: _Cells, role: str, content: Any) -> Message:
    message = {"role": role, "content": content}
    if not _BESIDE_THE_TEXT.isdisjoint(cells):
        message["tool_calls"] = _calls(cells)
        message["retrieval_context"] = embedded_json(cells.get("retrieval_context"))
        if role_of(role) == "assistant":
            message["finish_reason"] = first(cells, "finish_reason", "stop_reason")
            message["error"] = _outcome(cells, "").get("error")
    return read_message(message)


def _tool_message(cells: _Cells) -> Message:
    outcome = _outcome(cells, "tool_", "") | {"result": first(cells, "content", "tool_result")}
    if "tool_arguments" in cells or _listed(cells, "tool_calls"):
        # The row is the call as well as its result.
        call, *others = map(read_call, _calls(cells))
        if others:
            raise UnknownShape(
                "a tool's row has one result, but several calls; list them in the assistant's row"
            )
        given = {key: value for key, value in outcome.items() if value is not None}
        return Message("assistant", [read_call(call.to_data() | given)])
    call_id = cells.get("tool_call_id")
    name = first(cells, "tool_name", "name")
    return read_message({"role": "tool", "name": name, "tool_call_id": call_id, **outcome})


def _calls(cells: _Cells) -> list[Any]:
    """The calls in a row's list, and the one that is spread over its other columns."""
    listed = as_list(_listed(cells, "tool_calls") or [])
    call = {key: cells.get(f"tool_{key}") for key in ("name", "arguments", "result")}
    if call["name"] is None:
        if not listed and any(call.values()):
            raise UnknownShape('the row has part of a tool call, but no "tool_name"')
        return listed
    if re.search(r"[,;|\[\n]", call["name"]):
        raise UnknownShape(f'"{call["name"]:.60}" names several tools; list them in "tool_calls"')
    if any(read_call(other).name == call["name"] for other in listed):
        return listed
    return [*listed, {**call, "id": cells.get("tool_call_id"), **_outcome(cells, "tool_")}]


def _listed(cells: _Cells, meaning: str) -> Any:
    """The calls in a cell, which has them as JSON."""
    if isinstance(value := embedded_json(cells.get(meaning)), str):
        raise UnknownShape(f'"{meaning}" must hold a list of calls as JSON; found {value!r:.80}')
    return value


def _outcome(cells: _Cells, *prefixes: str) -> dict[str, Any]:
    """What a row's columns say became of its call, as `tool_status` and `tool_error` do."""
    outcome = {}
    for key in _OUTCOMES:
        if cell := first(cells, *(prefix + key for prefix in prefixes)):
            outcome[key] = _FLAGS.get(cell.lower(), cell)
    return outcome
