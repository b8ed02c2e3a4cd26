"""Test sets of DeepEval, Ragas, Inspect and Google ADK, as rows of our own shapes.

A key that becomes part of `expected` or of the recording also stays in the row, and so in the
case's metadata.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from oloproof.datasets import references
from oloproof.datasets.references import expected_by_turn, expected_in, expected_tools
from oloproof.datasets.transcript import mark_calls_in_answers
from oloproof.messages import (
    Message,
    UnknownShape,
    as_history,
    is_message,
    read_dialogue,
    read_message,
    read_messages,
)
from oloproof.messages.fields import fields_of, spelling, take
from oloproof.messages.unread import check_rest
from oloproof.model.conversation import PARAGRAPH, Conversation, write_conversation

_DEEPEVAL = frozenset(
    ("actual_output", "expected_output", "expected_tools", "expected_outcome", "scenario")
)
_TELLING = _DEEPEVAL | references.KEYS | {"user_input"}
_ANSWER_KEYS: dict[str | None, tuple[str, ...]] = {
    "ragas": ("reference", "ground_truth"),
    "inspect": ("target",),
}


def convert(fields: dict[str, Any]) -> str | None:
    """Rewrite another tool's row in place. Returns the tool's name, or None for any other row."""
    if _TELLING.isdisjoint(map(spelling, fields)) and not _is_message_list(fields.get("input")):
        return None
    given = {spelling(key): value for key, value in fields.items() if value is not None}
    tool = _tool(given)
    try:
        expected = expected_in(fields, _ANSWER_KEYS.get(tool, ()))
    except ValueError:
        if tool == "ragas":
            raise
        expected = None  # The keys may be the user's own. They stay in metadata, with a warning.
    if expected and fields.get("expected") is None:
        fields["expected"] = expected
    elif tool == "inspect" and fields.get("expected") is not None:
        return None  # The row has a reference of ours, so its "target" means something else.
    if tool == "inspect":
        _inspect(fields)
    elif tool == "ragas":
        _ragas(fields, given)
    elif tool == "deepeval":
        _deepeval(fields, given)
    return tool


def _is_message_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_message, value))


def _tool(given: dict[str, Any]) -> str | None:
    ours = not given.keys().isdisjoint(("input", "turns", "messages", "conversations"))
    if not ours and ("user_input" in given or {"question", "ground_truth"} <= given.keys()):
        return "ragas"
    sample = given.get("input")
    if "target" in given and (isinstance(sample, str) or _is_message_list(sample)):
        return "inspect"
    if "scenario" in given and not ours:
        return "deepeval"
    if _is_message_list(given.get("turns")) or not (_DEEPEVAL - {"scenario"}).isdisjoint(given):
        return "deepeval"
    return None


def _inspect(fields: dict[str, Any]) -> None:
    """The target is for the last message. Those before it are history, and are not played again."""
    if isinstance(fields["input"], str):
        return
    messages = read_messages(fields["input"])
    spoken = [message for message in messages if message.role != "system"]
    asked: list[str] = []
    while spoken and spoken[-1].role == "user":
        asked.insert(0, spoken.pop().text or "")
    if not asked:
        raise UnknownShape('"input" must end with a message from the user, which "target" answers')
    fields["input"] = {"turns": [PARAGRAPH.join(asked)]}
    if spoken:
        fields["input"]["history"] = as_history(spoken)
    if instructions := read_dialogue(messages).instructions:
        fields.setdefault("system", instructions)


def _ragas(fields: dict[str, Any], given: dict[str, Any]) -> None:
    key = next(key for key in fields if spelling(key) in ("user_input", "question"))
    asked = fields.pop(key)
    if not isinstance(asked, str):
        fields["messages"] = asked
        return
    fields["input"] = {"turns": [asked]}
    answer = take(given, "response", "answer")
    if answer is not None:
        passages = take(given, "retrieved_contexts", "contexts")
        _record(fields, asked, {"content": answer, "retrieval_context": passages})
        for key in [key for key in fields if spelling(key) in ("response", "answer")]:
            del fields[key]


def _deepeval(fields: dict[str, Any], given: dict[str, Any]) -> None:
    if "scenario" in given and "input" not in given and not given.get("turns"):
        if given.keys().isdisjoint(("messages", "conversations")):
            fields.pop("turns", None)
            fields["input"] = {"goal": given["scenario"]}
            persona = given.get("user_description") or given.get("persona")
            if isinstance(persona, dict):
                persona = persona.get("characteristics")
            if persona:
                fields["input"]["persona"] = persona
        return
    asked = given.get("input")
    recorded = "output" in fields or "conversation" in fields
    if "actual_output" in given and isinstance(asked, str) and not recorded:
        if isinstance(given["actual_output"], dict | list):
            fields["output"] = given["actual_output"]
            return
        beside = ("tools_called", "mcp_tools_called", "retrieval_context")
        reply = {key: given.get(key) for key in beside}
        _record(fields, asked, {**reply, "content": given["actual_output"]})


def _record(fields: dict[str, Any], asked: str, reply: dict[str, Any]) -> None:
    messages = [Message("user", [asked]), read_message({"role": "assistant", **reply})]
    turns = tuple(read_dialogue(messages).turns)
    mark_calls_in_answers(turns)
    fields["conversation"] = write_conversation(Conversation(turns=turns, declared_turns=1))


def adk_cases(row: dict[str, Any]) -> list[Any] | None:
    """The cases of an ADK eval set, or None for any other row."""
    cases = row.get("eval_cases", row.get("evalCases"))
    return cases if isinstance(cases, list) else None


def is_adk_case(row: dict[str, Any]) -> bool:
    if "eval_id" in row or "evalId" in row:
        steps = row.get("conversation")
        if isinstance(steps, list):
            return any(isinstance(s, dict) and "user_content" in fields_of(s) for s in steps)
        return "conversation_scenario" in fields_of(row)
    steps = row.get("data")
    return "name" in row and isinstance(steps, list) and bool(steps) and _is_old_step(steps[0])


def _is_old_step(step: Any) -> bool:
    return isinstance(step, dict) and "query" in step


def adk_row(case: dict[str, Any]) -> dict[str, Any]:
    """An eval case as a native row. What its agent said and called is the reference."""
    fields = fields_of(case)
    row = {"id": take(fields, "eval_id", "name")}
    steps = take(fields, "conversation", "data")
    if steps:
        turns = [_adk_turn(step) for step in steps]
        row["input"] = {"turns": [asked for asked, _ in turns]}
        row["expected"] = expected_by_turn([reference for _, reference in turns])
    else:
        scenario = fields_of(fields.pop("conversation_scenario"))
        row["input"] = {
            "turns": [scenario["starting_prompt"]],
            "goal": scenario["conversation_plan"],
        }
        persona = scenario.get("user_persona")
        if isinstance(persona, dict):
            persona = persona.get("description")
        if persona:
            row["input"]["persona"] = persona
    if state := fields.pop("final_session_state", None):
        row["expected"] = {**(row.get("expected") or {}), "state": state}
    return {**row, "metadata": fields}


def _adk_turn(step: Any) -> tuple[str, dict[str, Any]]:
    fields = fields_of(step)
    reference: dict[str, Any] = {}
    if _is_old_step(step):
        asked = fields.pop("query")
        reference = expected_in(fields, ("reference",)) or {}
        take(fields, "reference")
        take(fields, "expected_tool_use")
    else:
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
