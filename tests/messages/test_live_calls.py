"""No call is lost from a running application's reply or stream."""

from types import SimpleNamespace

import pytest

from oloproof.messages.live import read_live_reply
from oloproof.messages.live_langgraph import GraphSteps
from oloproof.messages.live_vendors import AnthropicEvents, CompletionChunks

ASK = {"role": "user", "content": "Hi"}
PAY = {"name": "pay", "arguments": {}}
PAID = {"role": "assistant", "content": "Paid.", "tool_calls": [PAY]}


def streamed(reader, chunks):
    for chunk in chunks:
        reader.add(chunk)
    (reply,) = reader.finish()
    return reply.mapping()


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
    reply = streamed(CompletionChunks(), [*chunks, chunk({}, "tool_calls")])
    assert [(call["name"], call["arguments"]) for call in reply["tool_calls"]] == calls


def test_a_streamed_call_under_an_unknown_key_is_refused():
    with pytest.raises(ValueError, match="executed_tools"):
        streamed(CompletionChunks(), [chunk({"content": "Ho", "executed_tools": [PAY]}, "stop")])


def test_a_call_in_anthropics_first_event_is_kept():
    message = {"content": [{"type": "tool_use", "id": "1", "name": "pay", "input": {}}]}
    events = [{"type": "message_start", "message": message}, {"type": "message_stop"}]
    assert streamed(AnthropicEvents(), events)["tool_calls"] == [PAY]


def test_a_subgraphs_state_gives_the_calls_since_its_task():
    def message(kind, text, *names):
        calls = [{"id": name, "name": name, "args": {}} for name in names]
        return SimpleNamespace(type=kind, content=text, tool_calls=calls, additional_kwargs={})

    inner = [message("ai", "", "old"), message("human", "Task"), message("ai", "Mine.", "pay")]
    outer = [message("human", "Hi"), message("ai", "Done.")]
    chunks = [(("node:1",), {"messages": inner}), ((), {"messages": outer})]
    assert streamed(GraphSteps("Hi"), chunks) == {"answer": "Done.", "tool_calls": [PAY]}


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
    assert ("unseen_calls" in read_live_reply({"answer": "Ho", **more}, "Hi")) == is_marked


def test_gemini_and_bedrock_say_why_they_stopped():
    content = {"role": "model", "parts": [{"text": "Ho"}]}
    gemini = {"candidates": [{"content": content, "finishReason": "SAFETY"}], "usageMetadata": {}}
    bedrock = {"output": {"message": PAID}, "stopReason": "max_tokens"}
    assert read_live_reply(gemini, "Hi")["finish_reason"] == "SAFETY"
    assert read_live_reply(bedrock, "Hi")["finish_reason"] == "max_tokens"
