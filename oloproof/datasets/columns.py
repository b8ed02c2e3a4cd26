"""What a table's columns mean, under the names that people give them."""

from __future__ import annotations

import datetime
import functools
import json
import re
from collections.abc import Collection
from typing import Any

import attrs

from oloproof.datasets.native import near_miss
from oloproof.files.tables import OtherHeaders
from oloproof.messages import UnknownShape
from oloproof.messages.fields import embedded_json, spelling
from oloproof.messages.unread import holds_call

Row = tuple[str, dict[str, str]]
"""A place, and cells by their column's name."""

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
class Columns:
    """For each meaning, the column that has it."""

    of: dict[str, str]
    by_message: bool
    """Whether a row is one message, and not one turn."""
    metadata: tuple[str, ...]


def _is_header(names: Collection[str]) -> bool:
    """Whether a row with these cells is the header of a table that can be read."""
    return len(names) > 1 and (
        has_turns(names) or has_messages(names) or holds_conversations(names)
    )


HEADERS = OtherHeaders(_is_header, frozenset(name for known in _NAMES.values() for name in known))
SPOKEN = frozenset((*_NAMES["user"], *_NAMES["assistant"], *_NAMES["content"]))
"""The columns that hold what someone said."""


def _has(names: Collection[str], meaning: str) -> bool:
    return any(name in names for name in _NAMES[meaning])


def has_id(names: Collection[str]) -> bool:
    return _has(names, "conversation_id")


def has_turns(names: Collection[str]) -> bool:
    if not _has(names, "user"):
        return False
    if any(name in names for name in (*_NAMES["conversation_id"], *_ROW_IDS) if "id" in name):
        return True
    # With no column that is plainly an id, it takes an answer to know the table.
    answers = ("assistant", "expected", "expected_tools")
    may_be_one = has_id(names) or not _QUESTIONS.isdisjoint(names)
    return may_be_one and any(_has(names, meaning) for meaning in answers)


def has_messages(names: Collection[str]) -> bool:
    return _has(names, "role") and _has(names, "content")


def holds_conversations(names: Collection[str]) -> bool:
    return not _WHOLE.isdisjoint(names) and not has_turns(names) and not has_messages(names)


def holds_json_rows(cells: dict[str, str]) -> bool:
    """Whether each row of a table is a whole case, with its conversation as JSON in a cell."""
    if holds_conversations(cells):
        return True
    if "conversation_id" in cells and "user" in cells:
        return False
    asked = cells.get("user_input") or cells.get("input") or ""
    return re.match(r"""\[\s*\{\s*["']|\{\s*["']turns""", asked) is not None


def json_row(cells: dict[str, str]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for name, cell in cells.items():
        if cell:
            row[name] = embedded_json(cell) if cell.startswith(("[", "{", '"')) else cell
        if re.match(r"\[?\{'", cell) and row[name] is cell:
            raise ValueError(f'"{name}" holds a Python repr, not JSON; save the rows as JSON Lines')
    return row


def role_column(names: Collection[str]) -> str | None:
    return next((name for name in _NAMES["role"] if name in names), None)


@functools.lru_cache(maxsize=64)
def columns_of(names: tuple[str, ...], by_message: bool) -> Columns:
    """Raises ValueError where a column's meaning would be a guess."""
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
    taken = _OWN if is_own else of.values()
    return Columns(of, by_message, tuple(name for name in names if name not in taken))


def check_structures(row: dict[str, Any]) -> None:
    """Refuse a record whose structure would be taken for text, or whose calls for metadata."""
    by_message = has_messages(set(map(spelling, row)))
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
