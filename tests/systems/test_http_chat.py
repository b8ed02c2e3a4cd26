import json
import socketserver
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st
from model_server import Reply, chat, server  # noqa: F401

from oloproof.model.errors import SetupError, SystemContractError, Unavailable
from oloproof.providers.transport import Event, Response
from oloproof.systems import HttpChat

CALL = {"name": "refund", "arguments": {"order": "A1"}}
TOKEN = "0123456789-secret"


@pytest.fixture
def service(server):  # noqa: F811
    server.script(Reply({"reply": "ok"}))
    return server


def sse(*events):
    """Each event is its data, or a pair of its name and data."""
    text = ""
    for event in events:
        name, data = event if isinstance(event, tuple) else (None, event)
        text += f"event: {name}\n" if name else ""
        text += f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n"
    return Reply(text.encode(), headers={"Content-Type": "text/event-stream; charset=utf-8"})


@pytest.mark.parametrize(
    "text",
    ['", "admin": true, "x": "', "{session} {text} {0} \\1 \\g<0>", "{messages}", "é\n\ud800"],
)
def test_the_users_text_stays_text(service, text):
    body = {"id": "{session}", "in": [{"text": "{text}"}, "Q: {text} {other words}"], "n": 1}
    session = HttpChat(service.url, body)
    assert session.ask(text) == {"answer": "ok"}
    inner = [{"text": text}, f"Q: {text} {{other words}}"]
    assert service.requests[0].json == {"id": session.session, "in": inner, "n": 1}


def test_conversations_share_no_session_cookie_or_history(service):
    service.script(
        lambda sent: Reply({"reply": "ok"}, headers={"Set-Cookie": f"s={sent.path[1:]}"})
    )
    url = service.origin + "/{session}"
    one, two = (HttpChat(url, {"m": "{messages}"}, headers={"X-Id": "{session}"}) for _ in "12")
    one.start_conversation([{"role": "assistant", "content": "Hi."}])
    for session, text in [(one, "a"), (two, "b"), (one, "c")]:
        session.ask(text)
    sent = service.requests
    assert one.session != two.session
    assert [request.headers["X-Id"] for request in sent] == [one.session, two.session, one.session]
    assert [request.headers["Cookie"] for request in sent] == [None, None, f"s={one.session}"]
    said = [[message["content"] for message in request.json["m"]] for request in sent]
    assert said == [["Hi.", "a"], ["b"], ["Hi.", "a", "ok", "c"]]


def test_a_given_cookie_goes_beside_those_of_the_service(service):
    service.script(Reply({"reply": "ok"}, headers={"Set-Cookie": "visit=2"}))
    session = HttpChat(service.url, headers={"Cookie": "login=a=; visit=1"})
    session.ask("a")
    session.ask("b")
    assert sorted(service.requests[1].headers["Cookie"].split("; ")) == ["login=a=", "visit=2"]


def test_one_session_cannot_serve_two_conversations_or_drop_a_history(service):
    session = HttpChat(service.url, greeting="Hello.")
    assert session.start_conversation([]) == "Hello."
    with pytest.raises(SetupError, match="second conversation"):
        session.start_conversation([])
    with pytest.raises(SetupError, match="no way to send"):
        HttpChat(service.url).start_conversation([{"role": "user", "content": "a"}])


def test_paths_lead_into_the_reply(service):
    usage = {"input_tokens": 1, "output_tokens": 2}
    service.script(Reply({"data": {"said": ["a", "b"], "steps": [CALL]}, "usage": usage}, 201))
    session = HttpChat(service.url, answer="data.said.-1", tool_calls="data.steps")
    assert session.ask("x") == {"answer": "b", "tool_calls": [CALL], "usage": usage}
    service.script(chat("Hi.", tool_calls=[{"id": "1", "function": CALL}]))
    reply = HttpChat(service.url).ask("x")
    assert (reply["answer"], reply["tool_calls"]) == ("Hi.", [CALL])


@pytest.mark.parametrize(
    "reply",
    [
        Reply({"reply": "ok", "steps": [CALL]}),
        Reply({"reply": "ok", "tool_calls": [], "steps": [CALL]}),
        sse({"reply": "ok"}, ("step", CALL), "[DONE]"),
        sse({"reply": "ok"}, ("steps", [CALL]), "[DONE]"),
        sse({"reply": "ok"}, ("status", {"running": CALL}), "[DONE]"),
        sse({"reply": "ok"}, ("done", [CALL])),
    ],
)
def test_a_tool_call_is_never_passed_over_unasked(service, reply):
    service.script(reply)
    with pytest.raises(SystemContractError, match="seems to report a tool call"):
        HttpChat(service.url).ask("x")
    assert HttpChat(service.url, tool_calls=None).ask("x") == {"answer": "ok"}


@pytest.mark.parametrize(
    "events",
    [
        [{"reply": "It is"}, {"reply": " done"}, "[DONE]"],
        ["It is", " ", "done", ("status", "thinking"), ("end", "")],
        ['"It is"', '" done"'],
        [("token", {"reply": "It is"}), ("done", {"reply": "It is done"})],
        [{"reply": "It is"}, {"type": "reasoning", "reply": "?"}, {"reply": " done", "done": True}],
        ["It is", " done", ("done", {"reply": "It is done"})],
        [{"reply": "It is"}, {"reply": " done"}, {"type": "final", "reply": "It is done"}],
        [{"choices": [{"delta": {"content": "It is done"}, "finish_reason": "stop"}]}, "[DONE]"],
    ],
)
def test_the_usual_shapes_of_a_stream(service, events):
    service.script(sse(*events))
    reply = HttpChat(service.url).ask("x")
    assert reply == {"answer": "It is done"}
    assert reply.first_token_at is not None


def test_a_stream_reports_each_call_once_with_its_result(service):
    whole = {"reply": "ok", "tool_calls": [CALL]}
    service.script(
        sse({"type": "tool_call", **CALL}, ("tool_result", {"output": 1}), {"reply": "ok"}),
        sse({"tool_calls": [CALL]}, {"reply": "ok"}, ("done", whole)),
    )
    session = HttpChat(service.url)
    assert session.ask("x")["tool_calls"] == [{**CALL, "result": 1}]
    assert session.ask("x") == {"answer": "ok", "tool_calls": [CALL]}


def test_tools_that_are_ignored_add_nothing_to_the_answer(service):
    call = {"type": "tool_call", "name": "price", "content": "Looking. "}
    service.script(sse(call, ("tool_result", {"content": "49. "}), {"content": "No idea."}))
    assert HttpChat(service.url, answer="content", tool_calls=None).ask("x") == {
        "answer": "No idea."
    }


LONG = "".join(f"{n}z" for n in range(200))


@pytest.mark.parametrize(
    "reply",
    [
        Reply({"error": f"bad token {LONG}"}),
        Reply({"echo": LONG}),
        Reply({"reply": "ok", "echo": LONG, "steps": [CALL]}),
        Reply(f"no session {LONG}".encode(), 403),
    ],
)
@pytest.mark.parametrize(
    ("query", "headers"),
    [
        ("", {"Authorization": f"Bearer {LONG}"}),
        ("", {"Cookie": f"theme=dark; login={LONG}"}),
        (f"?v=1&api_key={LONG}", {}),
    ],
)
def test_no_part_of_an_echoed_secret_is_quoted(service, monkeypatch, reply, query, headers):
    monkeypatch.setattr("oloproof.model.secrets._given", {})
    service.script(reply)
    with pytest.raises((Unavailable, SystemContractError)) as caught:
        HttpChat(service.url + query, headers=headers).ask("x")
    assert LONG[:12] not in str(caught.value)


def with_fault(reply, fault):
    reply.fault = fault
    return reply


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (Reply(f"bad token {TOKEN}".encode(), 401), r"HTTP 401: 'bad token \[Authorization\]"),
        (Reply(b"", 503, {"Retry-After": "0"}), "HTTP 503"),
        (Reply(b"", 307, {"Location": "/elsewhere"}), "redirect is never followed"),
        (Reply(fault="hang up"), "connection to .* failed"),
        (Reply(b"<html>", headers={"Content-Type": "text/html"}), "neither JSON nor"),
        (Reply({"replies": "ok"}), 'has no "reply".*replies'),
        (Reply({"reply": "Refunded", "error": f"{TOKEN} expired"}), "reports an error"),
        (Reply({"reply": "Refunded", "finish_reason": "error"}), "failed part of the way"),
        (with_fault(sse({"reply": "Refunded"}), "cut body"), "was cut off"),
        (Reply(b'data: a\n\ndata: {"re', headers=sse().headers), "middle of an event"),
        (sse({"reply": "Refunded"}, ("error", "no database"), "[DONE]"), "no database"),
        (sse({"token": "Refunded"}, "[DONE]"), 'has no "reply"'),
        (sse(("word", "Refunded"), "[DONE]"), 'has no "reply"'),
    ],
)
def test_a_failure_is_no_answer_and_the_turn_is_sent_once(service, reply, cause):
    service.script(reply, Reply({"reply": "the second try"}))
    session = HttpChat(f"{service.url}?key={TOKEN}", headers={"Authorization": f"Bearer {TOKEN}"})
    with pytest.raises(Unavailable, match=cause) as caught:
        session.ask("x")
    assert TOKEN not in str(caught.value)
    assert [sent.headers["Authorization"] for sent in service.requests] == [f"Bearer {TOKEN}"]


@pytest.mark.parametrize("fault", ["hang", "stall body", "drip body"])
def test_a_slow_service_times_out(service, fault):
    service.script(Reply({"reply": "a long answer"}, fault=fault))
    with pytest.raises(Unavailable, match=r"timed out after 0\.05 s"):
        HttpChat(service.url, timeout=0.05).ask("x")


def test_a_stream_needs_its_last_event_where_there_is_known_to_be_one(service):
    service.script(sse("a", "[DONE]"), sse("a"), sse("a", "[DONE]"), sse("a", "<end>"))
    session = HttpChat(service.url)
    session.ask("x")
    with pytest.raises(Unavailable, match="was cut off"):
        session.ask("x")
    with pytest.raises(Unavailable, match='such as "<end>"'):
        HttpChat(service.url, done="<end>").ask("x")
    assert HttpChat(service.url, done="<end>").ask("x") == {"answer": "a"}


def test_a_service_may_stay_connected_after_its_last_event(service):
    reply = sse("a", ("bye", ""))
    reply.headers["Content-Length"] = 1000
    service.script(reply)
    assert HttpChat(service.url, done="bye", timeout=60).ask("x") == {"answer": "a"}


@pytest.mark.parametrize(
    ("rest", "whole"),
    [
        (b"\r\ndata: a\n\nevent: done\n\ndata: b\n\n", False),
        (b"\r\ndata: a\n\n", False),
        (b"\r\ndata: a\n\ndata: [DONE]\n\n", True),
        (b"Transfer-Encoding: chunked\r\n\r\n9\r\ndata: a\n\n\r\n", False),
        (b"Transfer-Encoding: chunked\r\n\r\n9\r\ndata: a\n\n\r\n0\r\n\r\n", True),
    ],
)
def test_a_connection_that_just_closes_has_cut_the_stream_off(rest, whole):
    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            while self.rfile.read(1) not in (b"}", b""):
                pass
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n" + rest)

    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as once:
        threading.Thread(target=once.handle_request, daemon=True).start()
        session = HttpChat(f"http://127.0.0.1:{once.server_address[1]}")
        if whole:
            assert session.ask("x") == {"answer": "a"}
        else:
            with pytest.raises(Unavailable, match="was cut off"):
                session.ask("x")


@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r")), max_size=4),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.integers(1, 9),
)
def test_events_are_the_same_however_the_bytes_arrive(texts, newline, size):
    lines = ["\ufeff: a comment", ""]
    for text in texts:
        lines += ["id: 1", "event:word", *(f"data: {line}" for line in text.split("\n")), ""]
    body = "".join(line + newline for line in lines).encode()
    pieces = [body[start : start + size] for start in range(0, len(body), size)]
    assert list(Response(status=200, headers={}, pieces=iter(pieces)).events()) == [
        Event("word", text) for text in texts
    ]


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ({"url": "localhost:8000"}, "must look like"),
        ({"url": f"http://me:{TOKEN}@localhost"}, "no user name"),
        ({"url": "http://localhost/?q={text}"}, "only placeholder"),
        ({"body": {"text": "hello"}}, "never get the user's message"),
        ({"body": {"text": "{text}", "id": "s-{sesion}"}}, "unknown placeholder"),
        ({"body": {"text": "{text} {history}"}}, "value on its own"),
        ({"body": '{"text": "{text}"}'}, "must be a mapping"),
        ({"headers": {"X-Key": f"{TOKEN}\nX: 1"}}, "one line"),
        ({"answer": None}, "answer must be"),
        ({"timeout": 0}, "timeout must be"),
    ],
)
def test_mistakes(mistake, cause):
    with pytest.raises(SetupError, match=cause) as caught:
        HttpChat(**{"url": "http://localhost/chat", **mistake})
    assert TOKEN not in str(caught.value)
