"""Find each row's format from its content, and hand it to the module that reads it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from oloproof.datasets import chats, columns, native, other_tools, references
from oloproof.datasets.columns import Row
from oloproof.datasets.dataset import LeftOut
from oloproof.datasets.findings import Findings, Refusal
from oloproof.datasets.table import add_table
from oloproof.datasets.traces import langfuse, mlflow, otel
from oloproof.datasets.traces.sessions import Traces
from oloproof.datasets.traces.spans import Span
from oloproof.datasets.transcript import key_with_unread_calls, mark_unseen_calls
from oloproof.messages import is_message
from oloproof.messages.fields import TOO_DEEP, spelling
from oloproof.model.case import Case
from oloproof.model.errors import DatasetError, describe
from oloproof.model.words import some

_SHAPES = (
    'native rows ("input" or "turns"), "messages" of any vendor, ShareGPT "conversations", traces '
    "of MLflow, OpenTelemetry and Langfuse, test sets of DeepEval, Ragas, Inspect and ADK, and "
    "tables with conversation_id and user, or role and content. For any other shape, pass a "
    "generator of rows"
)
_FORMATS = {"conversations": "sharegpt"}
_LISTS = ("traces", "data", "cases", "tests", "goldens", "samples", "scripts", "conversations")
"""Keys under which a file may keep its rows."""
_ABOUT_A_LIST = {"name", "title", "description", "version", "meta", "next_page_token", *_LISTS}
_OWN_KEYS = ("input", "turns", "messages", "conversations")
_ROW_KEYS = {
    *_OWN_KEYS,
    *("conversation", "contents", "role", "user_input", "scenario", "eval_cases"),
    *("conversation_id", "id", "question"),
}
_PLAIN_KEYS = {"id", "input", "expected", "metadata", "group_id", "repeat"}
_SESSION_KEYS = {"session_id", "conversation_id", "thread_id", "chat_id", "dialogue_id"}
_ANSWER_KEYS = {"response", "completion", "answer", "reply", "output"}


class RowReader:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._traces = Traces()
        self._langfuse = langfuse.Langfuse()
        self._table: list[Row] = []
        self._sessions: dict[tuple[str, str], str] = {}

    def add(self, where: str, row: Any) -> None:
        try:
            self._recognise(where, row)
        except ValueError as error:
            self._findings.refuse(Refusal(where, error))
        except RecursionError:
            raise DatasetError(f"{where}: {TOO_DEEP}") from None

    def end_source(self) -> None:
        """Read the rows that turned out to be a table's. A table does not go on in another file."""
        rows = self._table
        self._table = []
        blank = dict.fromkeys((name for _, row in rows for name in row), "")
        add_table(((where, blank | row) for where, row in rows), self._findings)

    def finish(self) -> None:
        """Read the traces, whose sessions may be spread over any number of files."""
        self.end_source()
        self._langfuse.finish()
        for entry in self._traces.cases():
            if isinstance(entry, LeftOut):
                self._findings.left_out.append(entry)
            elif isinstance(entry, Refusal):
                self._findings.refuse(entry)
            else:
                self._findings.add(*entry)

    def _recognise(self, where: str, row: Any) -> None:
        if not isinstance(row, dict):
            raise ValueError(f"a row must be an object; found {row!r:.80}")
        if "input" in row and row.keys() <= _PLAIN_KEYS:  # Most rows need no more telling apart.
            self._findings.formats["native"] = None
            return self._findings.add(where, native.native_case(row))
        if langfuse.is_trace(row):
            return self._add_spans("langfuse", self._langfuse.trace_spans(row, where))
        if langfuse.is_observation(row):
            return self._add_spans("langfuse", self._langfuse.lone_spans(row, where))
        if other_tools.is_adk_case(row):
            return self._add_adk_case(where, row)
        fields = native.known_keys(row)
        key = chats.messages_key(fields)
        if "input" not in fields and "turns" not in fields and key in (None, "conversations"):
            if key is None and mlflow.is_trace(row):
                return self._add_spans("mlflow", mlflow.read_spans(row, where))
            if key is None and otel.is_export(row):
                return self._add_spans("opentelemetry", otel.read_spans(row, where))
            if (inner := inner_rows(row)) is not None:
                noun = "trace" if "traces" in row else "item"
                for number, item in enumerate(inner, 1):
                    self.add(f"{where} ({noun} {number})", item)
                return None
            if key is None and _is_table_row(fields):
                return self._table.append((where, _cells(row)))
        return self._add_case(where, fields)

    def _add_case(self, where: str, fields: dict[str, Any]) -> None:
        tool = other_tools.convert(fields)
        key = chats.messages_key(fields)
        case: Case | None
        if "input" in fields or ("turns" in fields and key is None):
            name = "native"
            case = native.native_case(fields)
        elif key is not None:
            name = _FORMATS.get(key, "messages")
            case = chats.chat_case(fields, key)
        else:
            raise ValueError(_unknown_shape(fields))
        self._findings.formats[tool or name] = None
        if case is None:
            self._findings.leave_out(where, "no user message")
            return
        if fields:
            _mark_calls_beside(case, fields)
            self._check_metadata(where, fields, case, name)
        self._findings.add(where, case)

    def _check_metadata(self, where: str, rest: dict[str, Any], case: Case, shape: str) -> None:
        """Say so where a key of the row's that is only kept as metadata may be meant as more."""
        said = case.recording.conversation if case.recording else None
        for key, value in rest.items():
            name = spelling(key)
            if value is None or value == "":
                continue
            if name in references.KEYS:
                # A list under "reference" is MT-Bench's note for its own judge.
                if case.expected is None and not (name == "reference" and isinstance(value, list)):
                    self._findings.note_reference(where, key)
            elif name in _SESSION_KEYS and case.group_id is None:
                own = case.id or where
                if self._sessions.setdefault((name, str(value)), own) != own:
                    self._findings.note_session(where, key)
            elif name in _ANSWER_KEYS and shape != "native" and said and said.truncated:
                self._findings.note(
                    where, f'"{key}" is only metadata; if it is the reply, add it to the messages'
                )

    def _add_adk_case(self, where: str, case: dict[str, Any]) -> None:
        self._findings.formats["adk"] = None
        try:
            row = other_tools.adk_row(case)
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"not a whole ADK eval case ({describe(error)})") from None
        self._findings.add(where, native.native_case(row))

    def _add_spans(self, name: str, spans: Iterable[Span]) -> None:
        """`spans` is a generator, so that what goes wrong in reading them is caught here."""
        self._findings.formats[name] = None
        try:
            for span in spans:
                self._traces.add(span)
        except (AttributeError, KeyError, TypeError) as error:
            # Programs write these files, so one message serves for every way to damage them.
            raise ValueError(
                f"not a whole {name} trace ({describe(error)}); export it again"
            ) from None


def _mark_calls_beside(case: Case, rest: dict[str, Any]) -> None:
    if case.recording is None or case.recording.conversation is None:
        return
    turns = case.recording.conversation.turns
    if key := key_with_unread_calls(turns, rest.items()):
        advice = 'move the calls into the assistant\'s message, or into "metadata" if none was made'
        mark_unseen_calls(turns, f'"{key}" stands beside the messages; {advice}')


def inner_rows(row: dict[str, Any]) -> list[Any] | None:
    """The rows in an object that only lists them, such as a page of an API's results."""
    if (cases := other_tools.adk_cases(row)) is not None:
        return cases
    if isinstance(row.get("traces"), list) and row.keys().isdisjoint(_OWN_KEYS):
        return list(row["traces"])  # What `mlflow traces search` prints.
    lists = [value for key, value in row.items() if spelling(key) in _LISTS]
    if len(lists) != 1 or not isinstance(items := lists[0], list) or not items:
        return None
    if not _ABOUT_A_LIST.issuperset(map(spelling, row)) or other_tools.is_adk_case(row):
        return None
    first = items[0]
    if not isinstance(first, dict) or is_message(first):
        return None
    if "conversations" in map(spelling, row) and not looks_like_row(first):
        return None
    return items


def looks_like_row(row: Any) -> bool:
    """Whether something has any key by which a row is known. A file of settings has none."""
    if not isinstance(row, dict):
        return False
    return not _ROW_KEYS.isdisjoint(map(spelling, row)) or inner_rows(row) is not None


def _is_table_row(fields: dict[str, Any]) -> bool:
    names = set(map(spelling, fields))
    if columns.has_messages(names) or (is_message(fields) and "role" in names):
        return True
    if "expected_tool_use" in names:
        raise ValueError(
            "this is a test file of ADK's oldest format; wrap its list as "
            '{"name": ..., "data": [...]}'
        )
    if "user_input" in names or "ground_truth" in names:  # Ragas's, unless it has a conversation.
        return columns.has_id(names)
    identified = columns.has_id(names) or "id" in names or "question" in names
    return identified and columns.has_turns(names)


def _cells(row: dict[str, Any]) -> dict[str, Any]:
    cells = {spelling(key): columns.cell_text(value) for key, value in row.items()}
    if len(cells) < len(row):
        raise ValueError(f"two of the keys {some(row, 12)} are the same; keep one")
    columns.check_structures(row)
    return cells


def _unknown_shape(row: dict[str, Any]) -> str:
    if key := next((key for key in _OWN_KEYS if key in row), None):
        return f'"{key}" must be a list; found {row[key]!r:.80}'
    hints = [f'"{meant}" for "{key}"' for key in row if (meant := native.near_miss(key, _OWN_KEYS))]
    hint = f" (did you mean {hints[0]}?)" if hints else ""
    keys = some((f'"{key:.40}"' for key in row), 12) or "none"
    return f"unknown shape of row, with the keys {keys}{hint}. The shapes known are {_SHAPES}"
