"""Native rows to cases and back. Every format yields these rows, so every case is made here."""

from __future__ import annotations

import contextlib
import difflib
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs

from oloproof.files import normal_name
from oloproof.messages.fields import as_list, fields_of, spelling
from oloproof.messages.fold import history_in
from oloproof.messages.own import check_mocks_in, read_payload, with_calls_elsewhere
from oloproof.messages.parts import read_call
from oloproof.messages.read import is_message
from oloproof.messages.unread import ARGUMENT_NAMES
from oloproof.model.case import Case, Recording
from oloproof.model.conversation import Conversation, approval_in, write_conversation
from oloproof.model.errors import SystemContractError

SESSION_KEYS = ("session_id", "conversation_id", "thread_id", "chat_id", "dialogue_id", "ticket_id")
"""Rows that share the value of such a key are parts of one exchange, and so not independent."""
RECORDING_KEYS = ("conversation", "output", "recording")
# Without one of these a result changes in silence, so a misspelling of it must not pass.
_GUARDED = ("input", "expected", "metadata", "group_id", "repeat")
_KNOWN = {
    name.replace("_", ""): name
    for name in (
        *_GUARDED,
        *("id", "question_id", "turns", "messages", "conversations"),
        *("conversation", "output", "error", "recording"),
    )
}
_DETAILS: dict[str, Any] = {
    "artifacts": dict,
    "traceback": str,
    "seconds": int | float,
    "version": str,
    "state": object,
    "timed_out": bool,
    "masked": bool,
}
"""The keys of a row's "recording", with their types."""
_BLANK = Recording()
# The parts of `expected`, under the names that other tools give them.
_REFERENCES = {
    **dict.fromkeys(("expected_output", "expected_answer", "expected_response"), "answer"),
    **dict.fromkeys(("expected_tools", "reference_tool_calls", "expected_tool_use"), "tools"),
    "expected_outcome": "outcome",
    "reference_contexts": "context",
    "reference_topics": "topics",
}
_DOUBTFUL = ("reference", "target", "ground_truth", "ideal", "reference_answer", "gold_answer")
"""Names for the answer that may also mean something else, unless the row is a known tool's."""


def native_case(row: Mapping[str, Any]) -> Case:
    """The case for a native row. Its id is empty if the row has none. Raises ValueError."""
    fields = known_keys(row)
    given, script = _input(fields)
    recording = _recording(fields, script)
    case_id = read_id(fields.pop("id", None), "id")
    if case_id is None:
        case_id = read_id(fields.pop("question_id", None), "question_id")
    group_id = read_id(fields.pop("group_id", None), "group_id")
    repeat = fields.pop("repeat", None)
    expected = fields.pop("expected", None)
    rest = {key: value for key, value in fields.items() if key != "metadata"}
    if rest:
        for key in rest:
            if meant := near_miss(key, _GUARDED):
                raise ValueError(
                    f'unknown key "{key}"; did you mean "{meant}"? If not, move it into "metadata"'
                )
        if expected is None and (expected := expected_in(rest)) is None:
            _refuse_doubtful(rest)
        if recording is not None and recording.conversation is not None:
            said = with_calls_elsewhere(recording.conversation, rest, is_log=True)
            recording = attrs.evolve(recording, conversation=said)
    keep_as_metadata(fields, rest)
    return Case(
        id=case_id or "",
        input=given,
        expected=expected,
        metadata=fields["metadata"],
        group_id=group_id,
        repeat=0 if repeat is None else read_number(repeat, "repeat"),
        recording=recording,
    )


def keep_as_metadata(fields: dict[str, Any], keys: Iterable[str]) -> None:
    """Move some of a row's keys into its `metadata`, where nothing is interpreted."""
    metadata = fields.get("metadata")
    if not isinstance(metadata, dict | None):
        raise ValueError(f'"metadata" must be an object; found {metadata!r:.80}')
    fields["metadata"] = metadata = dict(metadata or ())
    for key in keys:
        value = fields.pop(key)
        if metadata.setdefault(key, value) != value:
            raise ValueError(f'"{key}" has one value in the row and another in its "metadata"')


def write_row(case: Case) -> dict[str, Any]:
    """The native row that reads back as this case."""
    row = {"id": case.id, "input": case.input}
    if case.expected is not None:
        row["expected"] = case.expected
    optional = {"metadata": case.metadata, "group_id": case.group_id, "repeat": case.repeat}
    row.update((key, value) for key, value in optional.items() if value)
    if (recording := case.recording) is None:
        return row
    if recording.conversation is not None:
        row["conversation"] = write_conversation(recording.conversation)
    if recording.output is not None or recording.conversation is None:
        row["output"] = recording.output
    if recording.error is not None:
        row["error"] = recording.error
    changed = [key for key in _DETAILS if getattr(recording, key) != getattr(_BLANK, key)]
    if changed:
        row["recording"] = {key: getattr(recording, key) for key in changed}
    return row


def with_id(case: Case) -> Case:
    """The case, named after its content if its row had no id."""
    return case if case.id else attrs.evolve(case, id=case.content_digest[:12])


@functools.lru_cache(maxsize=4096)
def _own_spelling(key: str) -> str:
    return _KNOWN.get(normal_name(key).replace("_", ""), key)


@functools.lru_cache(maxsize=4096)
def near_miss(key: str, known: tuple[str, ...]) -> str | None:
    """The known key that `key` looks like a misspelling of."""
    return next(iter(difflib.get_close_matches(normal_name(key), known, n=1, cutoff=0.8)), None)


def known_keys(row: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of the row in which our keys have our spelling: `groupId` becomes `group_id`."""
    fields = {_own_spelling(key): value for key, value in row.items()}
    if len(fields) < len(row):
        names = [_own_spelling(key) for key in row]
        twice = [key for key in row if names.count(_own_spelling(key)) > 1]
        raise ValueError(f'"{twice[0]}" and "{twice[1]}" are the same key; keep one')
    return fields


def _input(fields: dict[str, Any]) -> tuple[Any, list[Any] | None]:
    """Take the input out of a row, and check it. Returns it with its script, if it has one."""
    if "input" in fields:
        given = fields.pop("input")
        if isinstance(fields.get("turns"), list):
            raise ValueError('the row has both "input" and "turns"; move "turns" into "input"')
    elif "turns" in fields:
        given = {"turns": fields.pop("turns")}
    else:
        raise ValueError(f'a row needs "input" or "turns"; found keys {list(fields)}')
    script = None
    misplaced = ["mocks"] if isinstance(fields.get("mocks"), dict) else []
    if isinstance(given, dict):
        if "turns" not in given:
            given = {"turns" if _own_spelling(k) == "turns" else k: v for k, v in given.items()}
        script = _script(given["turns"]) if "turns" in given else None
        if script or "goal" in given:
            check_mocks_in(given)
            if "history" in given:
                _check_history(given)
            others = {key: value for key, value in given.items() if key != "mocks"} | fields
            misplaced = [
                key
                for key, value in others.items()
                if isinstance(value, dict | list) and near_miss(key, ("mocks",))
            ]
    if misplaced:  # Mocks that are not found would let the real tool run.
        advice = 'write {"input": {"turns": [...], "mocks": ...}}'
        raise ValueError(f'"{misplaced[0]}" would mock nothing; {advice}')
    return given, script


def read_id(value: Any, key: str) -> str | None:
    """An id as text, or None where it is blank."""
    if value is None:
        return None
    if isinstance(value, str):
        if not value.isascii() and any("\ud800" <= c <= "\udfff" for c in value):
            raise ValueError(f'"{key}" holds half of a surrogate pair, which is no text; remove it')
        return value.strip() or None
    if type(value) in (int, float):
        return str(int(value) if value == int(value) else value)  # pandas writes 81 as 81.0
    raise ValueError(f'"{key}" must be a string or a number; found {value!r:.80}')


def read_number(value: Any, key: str) -> int:
    """A whole number from 0, which a spreadsheet may have written as `2,00` or `2E+00`."""
    with contextlib.suppress(ValueError):
        if (number := float(str(value).replace(",", "."))).is_integer() and 0 <= number < 2**53:
            return int(number)
    raise ValueError(f'"{key}" must be a whole number, 0 or more; found {value!r:.80}')


def _check_history(given: dict[str, Any]) -> None:
    """Check a history that is a list of messages. An `@system` may mean anything by the word."""
    items = given["history"]
    if isinstance(items, list) and any(
        is_message(item) or (isinstance(item, dict) and "content" in item) for item in items
    ):
        history_in(given)


def _script(turns: Any) -> list[Any]:
    entries = turns if isinstance(turns, list) else []
    odd = [turn for turn in entries if not isinstance(turn, str) and approval_in(turn) is None]
    if odd or not entries:
        raise ValueError(
            '"turns" must be a non-empty list of strings, one for each user message; found '
            f'{turns!r:.120}. An approval is {{"approve": true}} or false, and a log of both sides '
            'goes under "messages". In YAML, put quotes around a message that holds ": "'
        )
    if not isinstance(entries[0], str):
        raise ValueError('"turns" begins with an approval, but nothing is pending before it')
    return entries


def _recording(fields: dict[str, Any], script: list[Any] | None) -> Recording | None:
    """Take the recorded answers out of a row. The same words in other shapes stay as metadata."""
    payload = fields.get("conversation")
    conversation = None
    if isinstance(payload, Conversation):
        conversation = fields.pop("conversation")
    elif isinstance(payload, dict) and ("turns" in payload or "declared_turns" in payload):
        conversation = _conversation(fields.pop("conversation"), script)
        conversation = with_calls_elsewhere(conversation, {"output": fields.get("output")})
    elif "output" not in fields:
        return None
    details = fields.get("recording")
    ours = isinstance(details, dict) and all(
        isinstance(value, _DETAILS.get(key, ())) for key, value in details.items()
    )
    error = fields.pop("error", None) or None
    if not isinstance(error, str | None):
        raise ValueError(
            f'beside recorded answers, "error" is the text of what went wrong; found '
            f'{error!r:.80}. If it means something else, move it into "metadata"'
        )
    details = fields.pop("recording") if ours else {}
    output = fields.pop("output", None)
    return Recording(output=output, conversation=conversation, error=error, **details)


def _conversation(payload: dict[str, Any], script: list[Any] | None) -> Conversation:
    declared = payload.get("declared_turns")
    if script and isinstance(declared, int) and declared > len(script):
        # Where a simulated user went on after the script, its length is no limit.
        turns = [turn for turn in as_list(payload.get("turns")) if isinstance(turn, dict)]
        if payload.get("truncated") is True or any(t.get("asked_by") == "simulator" for t in turns):
            script = None
    try:
        return read_payload(payload, script)
    except SystemContractError as breach:
        raise ValueError(str(breach)) from None


def expected_in(row: dict[str, Any], answer_keys: Sequence[str] = ()) -> dict[str, Any] | None:
    """The references among a row's keys. `answer_keys` are the doubtful names that count here."""
    expected: dict[str, Any] = {}
    for key, value in row.items():
        name = spelling(key)
        part = "answer" if name in answer_keys else _REFERENCES.get(name)
        if part is None or value is None or value == "":
            continue
        if name == "target" and isinstance(value, list) and len(value) == 1:
            value = value[0]
        if part == "tools":
            value = expected_tools(value)
        if expected.setdefault(part, value) != value:
            raise ValueError(f'"{key}" and another key give different references; keep one')
    return expected or None


def _refuse_doubtful(row: dict[str, Any]) -> None:
    """In a row with no reference, refuse a key that may be meant as one: no check sees it."""
    for key, value in row.items():
        name = spelling(key)
        # A list under "reference" is MT-Bench's note for its own judge.
        if value in (None, "", [], {}) or (name == "reference" and isinstance(value, list)):
            continue
        if name in _DOUBTFUL or name == "expectations":
            raise ValueError(
                f'"{key}" may be the reference. If it is, name it "expected"; if not, move it '
                'into "metadata"'
            )


def expected_tools(calls: Any) -> list[dict[str, Any]]:
    """The calls that a reference asks for: each `name`, with `arguments` if it gives any."""
    tools: list[dict[str, Any]] = []
    for item in as_list(calls):
        if isinstance(item, str):
            tools.append({"name": item})
            continue
        if isinstance(item, dict):
            item = {key: value for key, value in item.items() if key != "mock_tool_output"}
        call = read_call(item)
        given = call.arguments or not fields_of(item).keys().isdisjoint(ARGUMENT_NAMES)
        tools.append({"name": call.name, **({"arguments": call.arguments} if given else {})})
    return tools


def expected_by_turn(references: Sequence[dict[str, Any]]) -> dict[str, Any] | None:
    """One `expected` for each turn's own. The whole has the last answer, and all the tools."""
    if not any(references):
        return None
    expected = {"turns": [reference or None for reference in references], **references[-1]}
    if any("tools" in reference for reference in references):
        expected["tools"] = [tool for entry in references for tool in entry.get("tools", ())]
    return expected
