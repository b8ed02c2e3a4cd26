"""The test sets of DeepEval, Ragas, Inspect and Google ADK, and Alpaca's rows.

A key that becomes part of `expected` or of the recording also stays in the row, and so in the
case's metadata, which its digest covers.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from oloproof.datasets.formats.chats import log_row
from oloproof.datasets.formats.tables import names_conversation
from oloproof.datasets.native import expected_by_turn, expected_in, expected_tools, known_keys
from oloproof.datasets.protocol import Row, RowFormat
from oloproof.messages.fields import as_list, fields_of, spelling, take
from oloproof.messages.fold import as_history, read_dialogue
from oloproof.messages.read import is_message, read_message, read_messages
from oloproof.messages.records import Message, UnknownShape
from oloproof.messages.unread import check_rest
from oloproof.model.conversation import PARAGRAPH, Conversation, as_text

_OF_A_GOLDEN = frozenset(("actual_output", "expected_output", "expected_tools", "expected_outcome"))
_OF_A_SCENARIO = frozenset(
    (
        *("scenario", "user_description", "persona", "expected_outcome", "expected_tools", "turns"),
        *("context", "additional_metadata", "comments", "name", "custom_column_key_values"),
        *("multimodal", "id", "expected", "metadata", "group_id", "repeat"),
    )
)
_CALL_KEYS = ("tools_called", "mcp_tools_called")
_NOT_ALPACA = frozenset(("turns", "messages", "conversations", "expected", "target", *_OF_A_GOLDEN))


def _is_message_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_message, value))


def _given(row: dict[str, Any]) -> dict[str, Any]:
    """The keys that have a value, in one spelling. These tools write every other as null."""
    return {spelling(key): value for key, value in row.items() if value is not None}


def _one_turn(asked: str, reply: dict[str, Any]) -> Conversation:
    """The recording of one question and its reply, which reports calls if it has a key for them."""
    messages = [Message("user", [asked]), read_message({"role": "assistant", **reply})]
    lists_calls = any(reply.get(key) is not None for key in _CALL_KEYS)
    turns = read_dialogue(messages, calls_reported=lists_calls).turns
    return Conversation(turns=tuple(turns), declared_turns=1)


class DeepEval(RowFormat):
    """Goldens and test cases, with one turn or with several."""

    name = "deepeval"

    def claims(self, row: Row) -> bool:
        names = row.names
        if row.is_text or (names.isdisjoint(("turns", "scenario")) and not names & _OF_A_GOLDEN):
            return False
        given = _given(row)
        if "input" in given:
            return not _OF_A_GOLDEN.isdisjoint(given) and not Inspect().claims(row)
        if "messages" in given or "conversations" in given:
            return False
        if given.get("turns"):
            return _is_message_list(given["turns"])
        is_plain = given.keys() <= _OF_A_SCENARIO
        has_more = "expected_outcome" in given or "user_description" in given
        return isinstance(given.get("scenario"), str) and (is_plain or has_more)

    def convert(self, row: Row) -> dict[str, Any] | None:
        fields = known_keys(row)
        given = _given(row)
        if "input" in given:
            return self._single_turn(fields, given)
        fields.pop("input", None)
        if turns := fields.pop("turns", None):
            lists_calls = any(
                isinstance(turn, dict)
                and not _given(turn).keys().isdisjoint((*_CALL_KEYS, "tool_calls"))
                for turn in turns
            )
            return log_row(fields, read_messages(turns), calls_reported=lists_calls)
        fields["input"] = {"goal": given["scenario"]}
        persona = given.get("user_description") or given.get("persona")
        if isinstance(persona, dict):
            persona = persona.get("characteristics")
        if persona:
            fields["input"]["persona"] = persona
        return fields

    def _single_turn(self, fields: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
        answer = given.get("actual_output")
        is_recorded = "output" in fields or "conversation" in fields
        if answer is None or is_recorded or not isinstance(given["input"], str):
            return fields
        if isinstance(answer, dict | list):
            return fields | {"output": answer}
        reply = {key: given.get(key) for key in (*_CALL_KEYS, "retrieval_context")}
        return fields | {"conversation": _one_turn(given["input"], {**reply, "content": answer})}


class Ragas(RowFormat):
    """Samples with one turn or with several."""

    name = "ragas"

    def claims(self, row: Row) -> bool:
        names = row.names
        if row.is_text or row.has_own_keys:
            return False
        if "user_input" not in names and not {"question", "ground_truth"} <= names:
            return False
        # Rows that name their conversation are the turns of a table.
        return not names_conversation(names) or isinstance(_given(row).get("user_input"), list)

    def convert(self, row: Row) -> dict[str, Any] | None:
        fields = known_keys(row)
        given = _given(row)
        if fields.get("expected") is None:
            fields["expected"] = expected_in(fields, ("reference", "ground_truth"))
        asked = fields.pop(next(k for k in fields if spelling(k) in ("user_input", "question")))
        if not isinstance(asked, str):
            return log_row(fields, read_messages(asked))
        fields["input"] = {"turns": [asked]}
        if (answer := take(given, "response", "answer")) is not None:
            reply = {"retrieval_context": take(given, "retrieved_contexts", "contexts")}
            fields["conversation"] = _one_turn(asked, {**reply, "content": answer})
            return {k: v for k, v in fields.items() if spelling(k) not in ("response", "answer")}
        return fields


class Inspect(RowFormat):
    """Samples, whose `target` is the reference for the last message of `input`."""

    name = "inspect"

    def claims(self, row: Row) -> bool:
        if row.is_text or not {"input", "target"} <= row.names:
            return False
        given = _given(row)
        # In a row with a reference of ours, "target" means something else.
        if "target" not in given or "expected" in given:
            return False
        return isinstance(given.get("input"), str) or _is_message_list(given.get("input"))

    def convert(self, row: Row) -> dict[str, Any] | None:
        fields = known_keys(row)
        fields["expected"] = expected_in(fields, ("target",))
        if isinstance(fields["input"], str):
            return fields
        messages = read_messages(fields["input"])
        spoken = [message for message in messages if message.role != "system"]
        asked: list[str] = []
        while spoken and spoken[-1].role == "user":
            asked.insert(0, spoken.pop().text or "")
        if not asked:
            raise UnknownShape(
                '"input" must end with a message from the user, which "target" answers'
            )
        fields["input"] = {"turns": [PARAGRAPH.join(asked)]}
        if spoken:
            fields["input"]["history"] = as_history(spoken)
        if instructions := read_dialogue(messages).instructions:
            fields.setdefault("system", instructions)
        return fields


class Alpaca(RowFormat):
    """An `instruction`, with what it is about in `input`, and the answer in `output`."""

    name = "alpaca"

    def claims(self, row: Row) -> bool:
        names = row.names
        if "instruction" not in names or names & _NOT_ALPACA or names_conversation(names):
            return False
        given = _given(row)
        if not isinstance(given.get("instruction"), str) or isinstance(given.get("input"), dict):
            return False
        return "output" in names or given.get("input") == ""

    def convert(self, row: Row) -> dict[str, Any] | None:
        fields = known_keys(row)
        instruction = take(fields, *(key for key in row if spelling(key) == "instruction"))
        about = fields.pop("input", None)
        asked = PARAGRAPH.join(filter(None, (instruction, "" if about is None else as_text(about))))
        if not asked.strip():
            raise ValueError('"instruction" and "input" are both empty')
        # LLaMA-Factory adds the earlier turns, as pairs of a question and an answer.
        history = as_list(fields.pop("history", None) or [])
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise ValueError('"history" must be a list of pairs, each a question and its answer')
        pairs = [*history, (asked, fields.pop("output", None))]
        if len(pairs) == 1 and "output" not in row.names:
            return fields | {"turns": [asked]}
        messages = [
            {"role": role, "content": text}
            for pair in pairs
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
        return log_row(fields, read_messages(messages), calls_reported=False)


class Adk(RowFormat):
    """The cases of an eval set. What its agent said and called is the reference."""

    name = "adk"

    def claims(self, row: Row) -> bool:
        names = row.names
        return "eval_id" in names and not names.isdisjoint(
            ("conversation", "conversation_scenario")
        )

    def convert(self, row: Row) -> dict[str, Any] | None:
        fields = fields_of(row)
        native = {"id": take(fields, "eval_id")}
        if steps := take(fields, "conversation"):
            turns = [_adk_turn(step) for step in steps]
            native["input"] = {"turns": [asked for asked, _ in turns]}
            native["expected"] = expected_by_turn([reference for _, reference in turns])
        else:
            native["input"] = _adk_scenario(fields_of(fields.pop("conversation_scenario")))
        if state := fields.pop("final_session_state", None):
            native["expected"] = {**(native.get("expected") or {}), "state": state}
        return {**native, "metadata": fields}


def _adk_scenario(scenario: dict[str, Any]) -> dict[str, Any]:
    """The input that briefs a simulated user."""
    given = {"turns": [scenario["starting_prompt"]], "goal": scenario["conversation_plan"]}
    persona = scenario.get("user_persona")
    if isinstance(persona, dict):
        persona = persona.get("description")
    return given | {"persona": persona} if persona else given


def _adk_turn(step: Any) -> tuple[str, dict[str, Any]]:
    """The user's message in one invocation, and the reference for it."""
    fields = fields_of(step)
    reference: dict[str, Any] = {}
    asked = read_message({**fields.pop("user_content"), "role": "user"}).text
    final = read_message({**fields.pop("final_response", {}), "role": "assistant"})
    if final.text:
        reference["answer"] = final.text
    if "intermediate_data" in fields or final.calls:
        calls = [*_adk_calls(fields_of(fields.pop("intermediate_data", {}))), *_named(final)]
        reference["tools"] = expected_tools(calls)
    if rubrics := fields.pop("rubrics", None):
        reference["rubrics"] = rubrics
    check_rest(fields, "a turn", ("app_details", "expected_intermediate_agent_responses"))
    if not asked:
        raise UnknownShape("a turn has no text from the user")
    return asked, reference


def _adk_calls(data: dict[str, Any]) -> Iterator[Any]:
    yield from data.pop("tool_uses", ())
    for event in data.pop("invocation_events", ()):
        yield from _named(read_message({**(event.get("content") or {}), "role": "assistant"}))
    check_rest(data, '"intermediate_data"', ("tool_responses", "intermediate_responses"))


def _named(message: Message) -> list[dict[str, Any]]:
    return [{"name": call.name, "arguments": call.arguments} for call in message.calls]
