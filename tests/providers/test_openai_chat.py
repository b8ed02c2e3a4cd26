import pytest
from model_server import chat, error

from oloproof.model.errors import ProviderRefusedError, SetupError, Unavailable
from oloproof.systems.openai_chat import OpenAIChat


def said(sent):
    return [(message["role"], message["content"]) for message in sent.json["messages"]]


def test_each_session_has_its_own_history(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "not for this server")
    reply = chat("ok")
    reply.headers["Set-Cookie"] = "session=1"
    server.script(reply)
    for _ in range(2):
        with OpenAIChat(model="m", base_url=server.url, system_prompt="Be brief.") as session:
            usage = {"input_tokens": 100, "output_tokens": 10, "model": "m"}
            assert session.ask("one") == {"answer": "ok", "usage": usage}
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
    assert [session.ask(text) for text in "abc"] == [
        {"answer": None, "tool_calls": [{"id": "1", "name": "f", "arguments": {"a": 1}}]},
        {"answer": "No."},
        {"answer": "It is", "finish_reason": "length"},
    ]
    assert (server.requests[0].json["max_tokens"], server.requests[0].json["tools"]) == (2, [])


def test_sessions_back_off_together_and_a_failure_leaves_no_history(server):
    server.script(error(429, headers={"Retry-After": "0.2"}), chat("ok"))
    one, two = (OpenAIChat(model="m", base_url=server.url, max_retries=0) for _ in "12")
    with pytest.raises(Unavailable, match="429"):
        one.ask("lost")
    two.ask("other")
    one.ask("again")
    assert server.requests[1].at - server.requests[0].at >= 0.2
    assert said(server.requests[2]) == [("user", "again")]


def test_a_refused_key_is_not_held_against_a_later_run(server, monkeypatch):
    monkeypatch.setenv("BOT_KEY", "0123456789")
    server.script(error(401), chat("ok"))
    settings = {"model": "m", "base_url": server.url, "api_key_env": "BOT_KEY"}
    with pytest.raises(ProviderRefusedError, match="Check the key in BOT_KEY"):
        OpenAIChat(**settings).ask("a")
    assert OpenAIChat(**settings).ask("a")["answer"] == "ok"
    assert server.requests[1].headers["Authorization"] == "Bearer 0123456789"


@pytest.mark.parametrize(
    "mistake",
    [{"model": None}, {"system_promt": "x"}, {"provider": "anthropic"}, {"model": "anthropic:/m"}],
)
def test_mistakes(server, mistake):
    with pytest.raises(SetupError, match="OpenAIChat"):
        OpenAIChat(**{"model": "m", "base_url": server.url, **mistake})
