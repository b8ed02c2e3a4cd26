import json

import pytest
from model_server import (
    Reply,
    cause_of,
    chat,
    error,
    played,
    refused,
    response,
    responses_only,
    sse,
)

from oloproof.messages.usage import cost_of
from oloproof.model.calls import Price
from oloproof.systems import OpenAIChat


def said(sent):
    return [(message["role"], message["content"]) for message in sent.json["messages"]]


def test_each_session_has_its_own_history(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "not for this server")
    reply = chat("ok")
    reply.headers["Set-Cookie"] = "session=1"
    server.script(reply)
    for _ in range(2):
        session = OpenAIChat(model="m", base_url=server.url, system_prompt="Be brief.")
        usage = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110, "model": "m"}
        assert session.ask("one") == {"answer": "ok", "usage": usage, "tool_calls": []}
        session.ask("two")
    first = [("system", "Be brief."), ("user", "one")]
    second = [*first, ("assistant", "ok"), ("user", "two")]
    assert [said(sent) for sent in server.requests] == [first, second] * 2
    for sent in server.requests:
        assert sent.json.keys() == {"model", "messages"}
        assert not {"Cookie", "Authorization"} & {*sent.headers}


def test_tool_calls_refusals_and_cut_answers(server):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    server.script(
        chat(None, "tool_calls", {}, tool_calls=[call]),
        chat(None, usage={}, refusal="No."),
        chat("It is", "length", {}),
    )
    session = OpenAIChat(model="m", base_url=server.url, max_tokens=2, parameters={"tools": []})
    calling, refusing, cut = played(session, *"abc").conversation.turns
    assert [(call.name, call.arguments) for call in calling.calls] == [("f", {"a": 1})]
    assert (refusing.answer, refusing.refusal) == ("No.", "No.")
    assert (cut.answer, cut.cut_short) == ("It is", True)
    assert (server.requests[0].json["max_tokens"], server.requests[0].json["tools"]) == (2, [])


def test_sessions_back_off_together_and_a_failure_leaves_no_history(server):
    server.script(error(429, headers={"Retry-After": "0.2"}), chat("ok"))
    one, two = (OpenAIChat(model="m", base_url=server.url, max_retries=0) for _ in "12")
    assert "429" in cause_of(one)
    two.ask("other")
    one.ask("again")
    assert server.requests[1].at - server.requests[0].at >= 0.2
    assert said(server.requests[2]) == [("user", "again")]


def test_a_refused_key_is_not_held_against_a_later_run(server, monkeypatch):
    monkeypatch.setenv("BOT_KEY", "0123456789")
    server.script(error(401), chat("ok"))
    settings = {"model": "m", "base_url": server.url, "api_key_env": "BOT_KEY"}
    with refused("Check the key in BOT_KEY", exit_code=2):
        OpenAIChat(**settings).ask("a")
    assert OpenAIChat(**settings).ask("a")["answer"] == "ok"
    assert server.requests[1].headers["Authorization"] == "Bearer 0123456789"


def streamed(*chunks):
    events = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
    return Reply(f": waiting\n\n{events}data: [DONE]\n\n".encode())


def delta(reason=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": reason}]}


def test_a_streamed_reply_is_the_same_as_a_whole_one(server):
    call = {"id": "1", "function": {"name": "f", "arguments": '{"a": 1}'}}
    usage = {"prompt_tokens": 100, "completion_tokens": 10}
    whole = chat("It is", "length", tool_calls=[call])
    chunks = [delta(content="It"), delta("length", content=" is", tool_calls=[call])]
    server.script(error(503), streamed(*chunks, {"choices": [], "usage": usage}), whole)
    streaming = OpenAIChat(model="m", base_url=server.url, stream=True)
    reply = streaming.ask("a")
    assert reply == streaming.ask("b") == OpenAIChat(model="m", base_url=server.url).ask("a")
    assert reply.reply.first_token_at > server.requests[1].at
    assert server.requests[1].json["stream_options"] == {"include_usage": True}
    assert said(server.requests[2]) == [("user", "a"), ("assistant", "It is"), ("user", "b")]
    assert cost_of(reply, {"m": Price(input=1e4, output=1e5)}) == 2


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (chat("Refunded", "error"), 'finish_reason "error"'),
        (streamed(delta("error", content="Refunded")), 'finish_reason "error"'),
        (streamed(delta(content="Refunded")), "cut off"),
        (streamed(delta(content="Refunded"), {"error": {"message": "overloaded"}}), "overloaded"),
        (Reply(b"<html>\n\n"), "sent no"),
        (streamed(*[delta(content="and")] * 11), "had not ended after 10 events"),
        (Reply(b"data: <html>\n\n"), "sent no"),
    ],
)
def test_a_failure_part_of_the_way_through_is_no_answer(server, monkeypatch, reply, cause):
    monkeypatch.setattr("oloproof.providers.transport._MOST_EVENTS", 10)
    server.script(reply)
    session = OpenAIChat(model="m", base_url=server.url, stream=isinstance(reply.body, bytes))
    assert cause in played(session, "a").error
    assert len(server.requests) == 1


@pytest.mark.parametrize("stream", [False, True])
def test_headers_and_a_token_that_expires(server, stream):
    tokens = iter(["first-token", "second-token"])
    server.script(error(401), chat("ok"))
    settings = {"headers": {"X-Team": "shop"}, "api_key": lambda: next(tokens), "stream": stream}
    assert OpenAIChat(model="m", base_url=server.url, **settings).ask("a")["answer"] == "ok"
    assert [
        (sent.headers["X-Team"], sent.headers["Authorization"]) for sent in server.requests
    ] == [
        ("shop", "Bearer first-token"),
        ("shop", "Bearer second-token"),
    ]


def test_a_history_comes_after_the_system_prompt_with_a_result_for_each_call(server):
    calls = [{"name": "f", "arguments": {"a": 1}, "result": [1]}, {"name": "g", "arguments": {}}]
    history = [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": calls}]
    session = OpenAIChat(model="m", base_url=server.url, system_prompt="Be brief.", greeting="Hi.")
    assert session.start_conversation(history) is None
    session.ask("b")
    (sent,) = server.requests
    assert said(sent) == [
        ("system", "Be brief."),
        ("user", "a"),
        ("assistant", None),
        ("tool", "[1]"),
        ("tool", "(the result was not recorded)"),
        ("user", "b"),
    ]
    _, _, calling, *results, _ = sent.json["messages"]
    assert [call["id"] for call in calling["tool_calls"]] == [r["tool_call_id"] for r in results]


@pytest.mark.parametrize(
    "mistake",
    [
        {"model": None},
        {"system_promt": "x"},
        {"provider": "anthropic"},
        {"model": "anthropic:/m"},
        {"stream": "no"},
        {"greeting": ["Hi."]},
    ],
)
def test_mistakes(server, mistake):
    with refused("OpenAIChat"):
        OpenAIChat(**{"model": "m", "base_url": server.url, **mistake})


def test_a_stream_is_retried_until_it_begins_and_no_longer(server):
    whole = streamed(delta("stop", content="ok"))
    cut = Reply(whole.body, fault="cut body")
    server.script(error(200, code=429), error(400, "Unknown field stream_options"), whole, cut)
    session = OpenAIChat(model="m", base_url=server.url, stream=True)
    assert session.ask("a")["answer"] == "ok"
    assert "cut off" in cause_of(session)
    asked_for_usage = ["stream_options" in sent.json for sent in server.requests]
    assert asked_for_usage == [True, True, False, False]


@pytest.mark.parametrize("stream", [False, True])
def test_a_model_that_only_the_responses_api_serves(server, stream):
    whole = response("ok")
    events = sse({"type": "response.completed", "response": whole.body})
    server.script(responses_only(events if stream else whole))
    session = OpenAIChat(model="pro", base_url=server.url, stream=stream)
    assert [session.ask(text)["answer"] for text in "ab"] == ["ok", "ok"]
    assert [item["content"] for item in server.requests[-1].json["input"]] == ["a", "ok", "b"]
    assert len(server.requests) == 3


def test_the_responses_api_gets_tools_and_a_history_of_calls_in_its_own_form(server):
    server.script(response("ok"))
    tools = [{"type": "function", "function": {"name": "f"}}]
    session = OpenAIChat(model="m", base_url=f"{server.url}/responses", parameters={"tools": tools})
    call = {"name": "f", "arguments": {}, "result": "found"}
    session.start_conversation([{"role": "assistant", "tool_calls": [call]}])
    session.ask("b")
    (sent,) = server.requests
    calling, result, _ = sent.json["input"]
    assert sent.json["tools"] == [{"type": "function", "name": "f"}]
    assert (calling["type"], calling["name"]) == ("function_call", "f")
    assert (result["call_id"], result["output"]) == (calling["call_id"], "found")
