"""No call is lost from a running application's reply or stream."""

from types import SimpleNamespace

import pytest
from systems.test_replies import turn_for

from oloproof import SystemContractError

ASK = {"role": "user", "content": "Hi"}
PAY = {"name": "pay", "arguments": {}}
PAID = {"role": "assistant", "content": "Paid.", "tool_calls": [PAY]}


def streamed(chunks):
    return turn_for(iter(chunks)).reply


def chunk(delta, reason=None):
    return {"choices": [{"delta": delta, "finish_reason": reason}]}


@pytest.mark.parametrize(
    ("pieces", "calls"),
    [
        ([("look", "{}"), ("pay", "{}")], [("look", {}), ("pay", {})]),
        ([("pay", '{"n": 1}'), ("pay", '{"n": 2}')], [("pay", {"n": 1}), ("pay", {"n": 2})]),
        ([("pay", '{"n": {}'), ("pay", "}"), ("pay", "")], [("pay", {"n": {}})]),
    ],
)
def test_streamed_calls_with_no_ids_are_told_apart(pieces, calls):
    functions = [{"name": name, "arguments": arguments} for name, arguments in pieces]
    chunks = [chunk({"tool_calls": [{"id": "", "function": one}]}) for one in functions]
    reply = streamed([*chunks, chunk({}, "tool_calls")])
    assert [(call["name"], call["arguments"]) for call in reply["tool_calls"]] == calls


BEGUN = {"type": "message_start", "message": {"content": [{"type": "text", "text": ""}]}}
ODD_DELTA = {"type": "content_block_delta", "index": 0, "delta": {"type": "new_delta"}}


@pytest.mark.parametrize(
    ("chunks", "problem"),
    [
        ([chunk({"content": "Ho", "executed_tools": [PAY]}, "stop")], "executed_tools"),
        ([BEGUN, ODD_DELTA], 'unknown delta "new_delta"'),
        ([BEGUN, ODD_DELTA | {"index": 1}], "not in the shape that it seemed to be"),
        ([{"type": "response.completed", "response": {"output": [ASK]}}], "no assistant's reply"),
        ([{"tool_calls": PAY}], "must be a list"),
        ([{"tool_calls": [PAY | {"arguments": object()}]}], 'in "tool_calls", object is not'),
        ([{"retrieval": object()}], 'in "retrieval", object is not'),
    ],
)
def test_a_chunk_that_cannot_be_read_whole_is_refused(chunks, problem):
    with pytest.raises(SystemContractError, match=problem):
        streamed(chunks)


def test_a_call_in_anthropics_first_event_is_kept():
    message = {"content": [{"type": "tool_use", "id": "1", "name": "pay", "input": {}}]}
    events = [{"type": "message_start", "message": message}, {"type": "message_stop"}]
    assert streamed(events)["tool_calls"] == [PAY]


def test_a_subgraphs_state_gives_the_calls_since_its_task():
    def message(kind, text, *names):
        calls = [{"id": name, "name": name, "args": {}} for name in names]
        return SimpleNamespace(type=kind, content=text, tool_calls=calls, additional_kwargs={})

    inner = [message("ai", "", "old"), message("human", "Task"), message("ai", "Mine.", "pay")]
    outer = [message("human", "Hi"), message("ai", "Done.")]
    chunks = [(("node:1",), {"messages": inner}), ((), {"messages": outer})]
    assert streamed(chunks) == {"answer": "Done.", "tool_calls": [PAY]}


@pytest.mark.parametrize(
    ("more", "is_marked"),
    [
        ({"messages": [ASK, PAID]}, True),
        ({"tools_called": ["pay"]}, True),
        ({"messages": [ASK, PAID, ASK]}, False),
        ({"messages": [ASK, PAID], "tool_calls": [PAY]}, False),
    ],
)
def test_a_reply_with_its_calls_under_another_key_is_marked(more, is_marked):
    assert ("unseen_calls" in turn_for({"answer": "Ho", **more}).reply) == is_marked


def test_gemini_and_bedrock_say_why_they_stopped():
    content = {"role": "model", "parts": [{"text": "Ho"}]}
    gemini = {"candidates": [{"content": content, "finishReason": "SAFETY"}], "usageMetadata": {}}
    bedrock = {"output": {"message": PAID}, "stopReason": "max_tokens"}
    assert turn_for(gemini).reply["finish_reason"] == "SAFETY"
    assert turn_for(bedrock).reply["finish_reason"] == "max_tokens"
