"""A call that a log tells of is read, or else checks on tools are missing."""

import json

import pytest

from oloproof import OloproofError, evaluate, read_dataset
from oloproof.evaluators import ToolCalled, ToolNotCalled

ASK = {"role": "user", "content": "Hi"}
REPLY = {"role": "assistant", "content": "Ho"}
LOOK = {"name": "look", "arguments": {}}
PAY = {"name": "pay", "arguments": {"n": 1}}
LOOKED = {**REPLY, "tool_calls": [LOOK]}
BLOCKS = [{"type": "tool_use", "id": "1", "name": "pay", "input": {}}]
TURN = {"conversation_id": "c", "user": "Hi", "assistant": "Ho"}
SCHEMA = {"name": "pay", "parameters": {"type": "object", "properties": {"name": {}, "input": {}}}}


def traced(output, **more):
    attributes = {"input.value": "Hi", "output.value": json.dumps(output), **more}
    return {"trace_id": "t", "span_id": "a", "start_time": 1, "attributes": attributes}


def only_turn(*rows):
    (case,) = read_dataset(rows)
    (turn,) = case.recording.conversation.turns
    return turn


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASK, REPLY], "steps": [PAY]},
        {"messages": [ASK, REPLY], "toolsUsed": ["pay"]},
        {"messages": [ASK, LOOKED], "tool_calls": [LOOK, PAY]},
        {"messages": [ASK, {**REPLY, "content": f"<tool_call>{json.dumps(PAY)}</tool_call>"}]},
        {"messages": [ASK, {**REPLY, "content": json.dumps(BLOCKS)}]},
        {"messages": [ASK, {**LOOKED, "content": f"<functioncall> {json.dumps(PAY)}"}]},
        {"messages": [ASK, {**REPLY, "content": "[TOOL_CALLS]pay[ARGS]"}]},
        {"messages": [ASK, {**REPLY, "finish_reason": "tool_calls"}]},
        {"messages": [ASK, REPLY], "tool_call_history": ["pay"]},
        {"input": "Hi", "actual_output": "Ho", "tool_calls": [PAY]},
        {"user_input": "Hi", "response": "Ho", "tool_calls": [PAY]},
        {"user_input": "Hi", "response": repr(BLOCKS)},
        {**TURN, "assistant": repr(BLOCKS)},
        {**TURN, "steps": json.dumps([PAY])},
        traced({"answer": "Ho", "tools_used": ["pay"]}),
        traced({"output": [LOOKED], "tool_calls": [PAY]}),
        traced({"choices": [{"message": REPLY}], "custom_outputs": {"steps": [PAY]}}),
        traced("Wait.", **{"openinference.span.kind": "LLM", "llm.finish_reason": "tool_calls"}),
    ],
)
def test_a_call_that_is_not_read_is_marked(row):
    assert "unseen_calls" in only_turn(row).extra


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASK, LOOKED], "tools_used": ["look"], "steps": [LOOK]},
        {"messages": [ASK, REPLY], "tools": [{"type": "function", "function": SCHEMA}]},
        {"messages": [ASK, REPLY], "functions": [SCHEMA], "function_call": "auto"},
        {"messages": [ASK, REPLY], "tool_calls": [], "expected_actions": [PAY]},
        {"messages": [ASK, REPLY], "metadata": {"steps": [PAY]}},
        {"messages": [ASK, {**REPLY, "content": f"Send this:\n```\n{json.dumps(BLOCKS)}\n```"}]},
        {"messages": [ASK, {**LOOKED, "content": f"<tool_call>{json.dumps(LOOK)}</tool_call>"}]},
        traced({"answer": "Ho", "chat_history": [LOOKED]}),
    ],
)
def test_what_is_no_further_call_is_not_marked(row):
    assert "unseen_calls" not in only_turn(row).extra


@pytest.mark.parametrize(
    ("row", "can_pass"),
    [
        ({"messages": [ASK, REPLY]}, True),
        (TURN, False),
        ({**TURN, "tool_result": "paid"}, False),
        ({**TURN, "tool_calls": ""}, True),
        ({"turns": [{"user": "Hi", "assistant": "Ho"}]}, False),
        ({"turns": [{"user": "Hi", "assistant": "Ho", "tool_calls": []}]}, True),
        ({"input": "Hi", "actual_output": "Ho"}, False),
        ({"input": "Hi", "actual_output": "Ho", "tools_called": []}, True),
        ({"turns": [ASK, REPLY]}, False),
        ({"turns": [ASK, {**REPLY, "tools_called": []}]}, True),
        ({"user_input": "Hi", "response": "Ho"}, False),
        ({"instruction": "Hi", "output": "Ho"}, False),
        (traced({"answer": "Ho"}), False),
        (traced({"answer": "Ho", "tool_calls": []}), True),
        (traced({"messages": [ASK, REPLY]}), True),
        (traced("Ho", **{"openinference.span.kind": "LLM"}), True),
    ],
)
def test_a_tool_is_only_known_not_to_be_called_where_the_format_would_show_it(row, can_pass):
    result = evaluate(system=None, dataset=[row], evaluators=[ToolNotCalled(name="refund")])
    assert result.metrics[0].estimate == (1 if can_pass else None)


def test_a_table_row_with_a_list_and_a_named_call_has_both():
    turn = only_turn({**TURN, "tool_calls": [LOOK], "tool_name": "pay"})
    assert [call["name"] for call in turn.tool_calls] == ["look", "pay"]


def test_the_calls_in_a_tools_row_are_read_or_refused():
    asked = {"chat_id": "c", **ASK}
    result = {"chat_id": "c", "role": "tool", "content": "ok"}
    assert only_turn(asked, {**result, "tool_calls": [PAY]}).tool_calls == [{**PAY, "result": "ok"}]
    with pytest.raises(OloproofError, match="one result, but several calls"):
        only_turn(asked, {**result, "tool_calls": [LOOK, PAY]})


def test_an_applications_unknown_status_is_kept_and_makes_checks_on_tools_missing():
    reply = {"answer": "Ho", "tool_calls": [{**PAY, "status": "queued"}]}
    checks = [ToolCalled(name="pay")]
    result = evaluate(
        system=lambda: lambda _: reply, dataset=[{"turns": ["Hi"]}], evaluators=checks
    )
    (case,) = result.cases()
    assert case.conversation.turns[0].tool_calls == reply["tool_calls"]
    assert 'found "queued"' in case.judgments["tool_called"].outcome.error


def test_an_applications_call_in_openais_form_keeps_its_id():
    call = {"id": "c", "type": "function", "function": {"name": "pay", "arguments": '{"n": 1}'}}
    said = {"turns": [{"index": 1, "answer": "Ho", "tool_calls": [call]}], "declared_turns": 1}
    assert only_turn({"turns": ["Hi"], "conversation": said}).tool_calls == [{**PAY, "id": "c"}]
