import contextlib
import re
import socketserver
import threading
import time

import pytest
from model_server import Reply, cause_of, chat, played, refused, server, sse  # noqa: F401

from oloproof import SystemContractError
from oloproof.systems import HttpChat

CALL = {"name": "refund", "arguments": {"order": "A1"}}
TOKEN = "0123456789-secret"


@pytest.fixture
def service(server):  # noqa: F811
    server.script(Reply({"reply": "ok"}))
    return server


def calls_in(reply):
    return [{key: call[key] for key in call if key != "status"} for call in reply["tool_calls"]]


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
    with refused("second conversation"):
        session.start_conversation([])
    with refused("no way to send"):
        HttpChat(service.url).start_conversation([{"role": "user", "content": "a"}])


def test_paths_lead_into_the_reply(service):
    usage = {"input_tokens": 1, "output_tokens": 2}
    service.script(Reply({"data": {"said": ["a", "b"], "steps": [CALL]}, "usage": usage}, 201))
    session = HttpChat(service.url, answer="data.said.-1", tool_calls="data.steps")
    reply = session.ask("x")
    assert (reply["answer"], calls_in(reply), reply["usage"]) == ("b", [CALL], usage)
    service.script(chat("Hi.", tool_calls=[{"id": "1", "function": CALL}]))
    reply = HttpChat(service.url).ask("x")
    assert (reply["answer"], calls_in(reply)) == ("Hi.", [CALL])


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
        ['"It is"', '" done"', "[DONE]"],
        [
            {"type": "token", "reply": "It is done"},
            {"type": "message", "reply": "It is done"},
            "[DONE]",
        ],
        [{"type": "start"}, {"reply": "It "}, {"reply": "is done"}, {"type": "finish"}],
        [("token", {"reply": "It is"}), ("done", {"reply": "It is done"})],
        [{"reply": "It is"}, {"type": "reasoning", "reply": "?"}, {"reply": " done", "done": True}],
        ["It is", " done", ("done", {"reply": "It is done"})],
        [{"reply": "It is"}, {"reply": " done"}, {"type": "final", "reply": "It is done"}],
        [{"choices": [{"delta": {"content": "It is done"}, "finish_reason": "stop"}]}],
    ],
)
def test_the_usual_shapes_of_a_stream(service, events):
    service.script(sse(*events))
    reply = HttpChat(service.url).ask("x")
    assert reply == {"answer": "It is done"}
    assert reply.reply.first_token_at is not None


def test_a_stream_reports_each_call_once_with_its_result(service):
    whole = {"reply": "ok", "tool_calls": [CALL]}
    service.script(
        sse(
            {"type": "tool_call", **CALL}, ("tool_result", {"output": 1}), {"reply": "ok"}, "[DONE]"
        ),
        sse(("tool_call", CALL), ("done", {"reply": "ok", "tool_calls": [{**CALL, "result": 1}]})),
        sse(("tool_call", CALL), ("tool_result", {"error": "down"}), {"reply": "no"}, "[DONE]"),
        sse({"tool_calls": [CALL]}, {"reply": "ok"}, ("done", whole)),
    )
    session = HttpChat(service.url)
    for _ in "12":
        assert calls_in(session.ask("x")) == [{**CALL, "result": 1}]
    (failed,) = played(session, "x").conversation.turns[0].calls
    assert (failed.status, failed.error) == ("error", "down")
    assert calls_in(session.ask("x")) == [CALL]


def test_tools_that_are_ignored_add_nothing_to_the_answer(service):
    call = {"type": "tool_call", "name": "price", "content": "Looking. "}
    service.script(
        sse(call, ("tool_result", {"content": "49. "}), {"content": "No idea."}, "[DONE]")
    )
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
def test_no_part_of_an_echoed_secret_is_quoted(service, reply, query, headers):
    service.script(reply)
    try:
        said = played(HttpChat(service.url + query, headers=headers), "x").error
    except SystemContractError as error:
        said = str(error)
    assert said and LONG[:12] not in said


def with_fault(reply, fault):
    reply.fault = fault
    return reply


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (Reply(f"bad token {TOKEN}".encode(), 401), r"HTTP 401: 'bad token \[\w+\]"),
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
    error = played(session, "x").error
    assert re.search(cause, error) and TOKEN not in error
    assert [sent.headers["Authorization"] for sent in service.requests] == [f"Bearer {TOKEN}"]


@pytest.mark.parametrize("fault", ["hang", "drip headers", "stall body", "drip body"])
def test_a_slow_service_times_out(service, fault):
    service.script(Reply({"reply": "a long answer"}, fault=fault))
    assert "timed out after 0.05 s" in cause_of(HttpChat(service.url, timeout=0.05))


def test_a_stream_needs_its_last_event(service):
    service.script(sse("a"), sse("a"), sse("a", "[DONE]"), sse("a", "<end>"))
    assert re.search("was cut off.*done=False", cause_of(HttpChat(service.url)))
    assert HttpChat(service.url, done=False).ask("x") == {"answer": "a"}
    assert 'such as "<end>"' in cause_of(HttpChat(service.url, done="<end>"))
    assert HttpChat(service.url, done="<end>").ask("x") == {"answer": "a"}


def test_pieces_that_happen_to_repeat_are_joined(service):
    service.script(sse({"reply": "very "}, {"reply": "very good"}, "[DONE]"))
    assert HttpChat(service.url).ask("x") == {"answer": "very very good"}


def test_a_stream_has_a_limit_in_bytes(service):
    service.script(Reply(b": " + b"x" * 2**25, headers=sse().headers))
    assert "more than 32 MiB" in cause_of(HttpChat(service.url))


@pytest.mark.parametrize(
    "reply",
    [
        Reply({"reply": "It is", "finish_reason": "length"}),
        sse({"reply": "It is"}, ("done", {"finish_reason": "length"})),
        chat("It is", "length"),
    ],
)
def test_a_reply_at_the_token_limit_is_cut_short(service, reply):
    service.script(reply)
    (turn,) = played(HttpChat(service.url), "x").conversation.turns
    assert (turn.answer, turn.cut_short) == ("It is", True)


@pytest.mark.parametrize(
    ("reply", "reported"),
    [
        (Reply({"reply": "ok"}), False),
        (Reply({"reply": "ok", "tool_calls": None}), False),
        (chat("ok"), False),
        (sse("ok", "[DONE]"), False),
        (sse({"reply": "ok"}, ("done", {"reply": "ok"})), False),
        (Reply({"reply": "ok", "tool_calls": []}), True),
        (Reply({"reply": "ok", "tool_calls": CALL}), True),
        (chat("ok", tool_calls=[]), True),
        (sse("ok", ("done", {"tool_calls": []})), True),
        (sse(("tool_call", CALL), "ok", "[DONE]"), True),
    ],
)
def test_calls_are_reported_only_where_the_service_says_so(service, reply, reported):
    service.script(reply)
    (turn,) = played(HttpChat(service.url), "x").conversation.turns
    assert (turn.answer, turn.calls_reported) == ("ok", reported)


@pytest.mark.parametrize(
    "first",
    [
        Reply({"reply": "ok", "data": {"id": 7}}),
        sse({"data": {"id": 7}}, {"reply": "ok"}, "[DONE]"),
    ],
)
def test_the_service_may_make_the_id_and_each_message_has_its_own(service, first):
    service.script(first, Reply({"reply": "ok"}))
    arguments = {
        "body": {"id": "{session}", "message": "{message_id}", "text": "{text}"},
        "headers": {"Idempotency-Key": "{message_id}", "X-Id": "{session}"},
        "session_from": "data.id",
    }
    session = HttpChat(service.url, **arguments)
    for text in "abc":
        session.ask(text)
    sent = service.requests
    assert [(one.json["id"], one.headers["X-Id"]) for one in sent] == [(None, ""), *[(7, "7")] * 2]
    assert len({one.json["message"] for one in sent}) == 3
    assert all(one.json["message"] == one.headers["Idempotency-Key"] for one in sent)
    assert 'no id at "data.id"' in cause_of(HttpChat(service.url, **arguments))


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
        (b"Transfer-Encoding: chunked\r\n\r\n9\r\ndata: a\n\n\r\n0\r\n\r\n", False),
        (b"\r\ndata: a\n\nevent: done\n\n", True),
        (b"\r\ndata: a\n\ndata: [DONE]", True),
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
            assert "was cut off" in cause_of(session)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_events_are_the_same_however_the_bytes_arrive(service, newline):
    lines = [
        "\ufeffdata: é\u2028",
        "",
        ": a comment",
        "",
        "data:a",
        "data: b",
        "",
        "event: done",
        "",
    ]
    service.script(Reply(newline.join([*lines, ""]).encode(), 200, sse().headers, "split body"))
    assert HttpChat(service.url).ask("x") == {"answer": "é\u2028a\nb"}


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
        ({"headers": {"Transfer-Encoding": "chunked"}}, "is set for each request"),
        ({"headers": [f"X-Key: {TOKEN}"]}, "headers must be a mapping"),
        ({"body": {"text": "{text}", "user": object()}}, "must be JSON data"),
        ({"protocol": "vercel", "body": {"user": "{sesion}"}}, "unknown placeholder"),
        ({"answer": None}, "answer must be"),
        ({"protocol": "agui"}, 'did you mean "ag-ui"'),
        ({"protocol": "vercel", "body": {"messages": "{messages}"}}, "remove it"),
        ({"done": True}, "done must be"),
        ({"timeout": 0}, "timeout must be"),
    ],
)
def test_mistakes(mistake, cause):
    with refused(cause) as caught:
        HttpChat(**{"url": "http://localhost/chat", **mistake})
    assert TOKEN not in str(caught.value)


@pytest.mark.parametrize(
    ("said", "status"),
    [
        ({"status": "cancelled"}, "error"),
        ({"isError": True}, "error"),
        ({"status": "rejected"}, "denied"),
        ({"status": "completed"}, "ok"),
    ],
)
def test_a_result_event_says_what_became_of_its_call_as_a_log_does(service, said, status):
    result = {"type": "tool_result", "name": "refund", "result": "text", **said}
    service.script(sse({"type": "tool_call", **CALL}, result, {"reply": "ok"}, "[DONE]"))
    (call,) = HttpChat(service.url).ask("Refund A1.")["tool_calls"]
    assert call["status"] == status


def test_a_ready_session_is_a_context_manager(service):
    with HttpChat(service.url) as session:
        assert session.ask("x") == {"answer": "ok"}


def test_a_misspelt_session_is_an_ordinary_import_error():
    with pytest.raises(ImportError, match="HTTPChat"):
        from oloproof.systems import HTTPChat  # noqa: F401


def test_a_service_that_never_stops_sending_is_hung_up_on():
    stopped = threading.Event()

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            with contextlib.suppress(OSError):
                self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n")
                # The headers end only once the session has given up, so it has nothing to close.
                given_up.wait(60)
                self.wfile.write(b"\r\n")
                for _ in range(500):
                    self.wfile.write(b": more\n\n")
                    time.sleep(0.01)
                return
            stopped.set()

    given_up = threading.Event()
    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as once:
        serving = threading.Thread(target=once.handle_request, daemon=True)
        serving.start()
        session = HttpChat(f"http://127.0.0.1:{once.server_address[1]}", timeout=0.2)
        assert "timed out" in cause_of(session)
        given_up.set()
        serving.join(60)
    assert stopped.is_set()
