"""Which requests get the baseline's replies, and which go live."""

import asyncio
import contextvars
import gzip
import itertools
import json
import threading
import uuid
from pathlib import Path

import httpx2
import pytest
import requests
from model_server import Reply, chat, error, refused, sse
from reusing import CLIENT, TOOLS, Savings, model, said, savings, with_httpx2, with_requests

import oloproof
from oloproof.systems import HttpChat, OpenAIChat

both_clients = pytest.mark.parametrize("send", [with_httpx2, with_requests])


@both_clients
@pytest.mark.parametrize("stream", [False, True])
def test_an_unchanged_agent_makes_no_call_and_says_the_same(desk, send, stream):
    agent = desk.agent(send=send, stream=stream)
    before = desk.record(agent, concurrency=16)
    assert desk.sent == 32
    assert "Recorded 32 model calls in 8 conversations." in str(before)
    after = desk.reuse(agent, concurrency=16)
    assert desk.sent == 0
    assert said(after) == said(before)
    assert savings(after) == Savings(reused_calls=32, live_calls=0, untouched=8)
    assert after.gate.exit_code == 0


def test_a_changed_tool_goes_live_from_its_result_on_and_the_summary_names_it(desk):
    before = said(desk.record())
    after = desk.reuse(desk.agent(refund="refunded in full"))
    assert [sent.json["messages"][-1]["content"] for sent in desk.server.requests] == [
        "refunded in full"
    ] * 2
    assert savings(after) == Savings(reused_calls=30, live_calls=2, untouched=6)
    assert [key for key, turns in said(after).items() if turns != before[key]] == [
        ("c0", 0),
        ("c4", 0),
    ]
    assert "Reused 30 of 32 model calls (93%); 6 of 8 conversations untouched." in str(after)
    assert "first differed at: the result of `refund`, 2 conversations." in str(after)


def schema(*names):
    properties = {name: {} for name in names}
    return [{"type": "function", "function": {"name": "lookup", "parameters": properties}}]


@pytest.mark.parametrize(
    ("before", "after", "place"),
    [
        ({}, {"prompt": "You handle refunds. "}, "the system prompt"),
        ({}, {"model": "another"}, "the model"),
        ({"temperature": 0}, {"temperature": 0.1}, "the parameter `temperature`"),
        ({"seed": 1}, {}, "the list of parameters"),
        ({}, {"tools": TOOLS[:1]}, "the list of tools"),
        ({"tools": schema("a", "b")}, {"tools": schema("b", "a")}, "the definition of `lookup`"),
        ({}, {"headers": lambda: {"anthropic-beta": "new"}}, "the headers"),
        ({}, {"headers": lambda: {"x-portkey-config": "other-model"}}, "the headers"),
    ],
)
def test_any_change_to_the_request_goes_live(desk, before, after, place):
    desk.record(desk.agent(**before))
    result = desk.reuse(desk.agent(**after))
    assert savings(result) == Savings(reused_calls=0, live_calls=32, untouched=0)
    assert f"first differed at: {place}, 8 conversations." in str(result)


def test_the_address_counts_but_for_a_loopback_port_and_a_key(desk):
    desk.record(desk.agent(url=f"{desk.url}?api-version=1&key=first-key"))
    with type(desk.server)() as moved:
        desk.reuse(desk.agent(url=f"{moved.url}/chat/completions?api-version=1&key=other-key"))
        assert moved.requests == []
    desk.server.script(chat("Done"))
    result = desk.reuse(desk.agent(url=f"{desk.url}?api-version=2"))
    assert "first differed at: the address, 8 conversations." in str(result)


def test_credentials_and_what_varies_by_itself_do_not_count(desk):
    names = ("Authorization", "x-api-key", "traceparent", "X-Request-Id", "Idempotency-Key")

    def agent():
        headers = {name: uuid.uuid4().hex for name in (*names, "x-stainless-retry-count")}
        return desk.agent(headers=lambda: headers, prompt_cache_key=uuid.uuid4().hex)()

    desk.record(agent)
    assert desk.reuse(agent).reuse.untouched == 8


def test_no_reply_crosses_between_cases_or_trials_and_each_is_used_once(desk):
    def asks_twice(times):
        body = {"model": "m", "messages": [{"role": "user", "content": "same"}]}
        return lambda: (
            lambda _: " ".join(with_httpx2(desk.url, body, {})["content"] for _ in range(times))
        )

    desk.dataset = [{"id": name, "turns": ["same"]} for name in "abc"]
    before = said(desk.record(asks_twice(2), repeats=2))
    assert len({tuple(turns) for turns in before.values()}) == 6
    assert said(desk.reuse(asks_twice(2), repeats=2)) == before

    desk.dataset.append({"id": "new", "turns": ["same"]})
    result = desk.reuse(asks_twice(3), repeats=3)
    assert savings(result) == Savings(reused_calls=12, live_calls=24, untouched=0)
    assert all(said(result)[key][0].startswith(before[key][0]) for key in before)
    assert "a call that the baseline did not make, 6 conversations" in str(result)
    assert "a trial that the baseline does not have, 6 conversations" in str(result)


def test_ignore_is_fixed_by_the_recording(desk):
    Path("oloproof.yaml").write_text("reuse: {ignore: ['Today is .*']}")
    desk.record(desk.agent(prompt="Today is Monday.\nBe kind."))
    assert desk.reuse(desk.agent(prompt="Today is Friday.\nBe kind.")).reuse.untouched == 8
    Path("oloproof.yaml").write_text("reuse: {ignore: ['Today is .*', 'Be \\w+']}")
    result = desk.reuse(desk.agent(prompt="Today is Friday.\nBe rude."))
    assert result.reuse.reused_calls == 0
    assert "record the baseline again to change it" in str(result)


@pytest.mark.parametrize(
    ("change", "reused_calls"),
    [
        (lambda day, _: {"model": f"m-{day}"}, 0),
        (lambda day, url: {"url": f"{url}?api-version={day}"}, 0),
        (lambda day, _: {"headers": lambda: {"anthropic-beta": f"tools-{day}"}}, 0),
        (lambda day, _: {"headers": lambda: {"X-Run": day}}, 4),
        (lambda day, _: {"metadata": {"day": day}}, 4),
    ],
)
def test_a_date_that_is_ignored_still_counts_as_a_version(desk, change, reused_calls):
    Path("oloproof.yaml").write_text(r"reuse: {ignore: ['\d{4}-\d\d-\d\d', 'x-run: .*']}")
    desk.dataset = desk.dataset[:1]
    desk.record(desk.agent(**change("2026-01-01", desk.url)))
    result = desk.reuse(desk.agent(**change("2026-06-30", desk.url)))
    assert result.reuse.reused_calls == reused_calls


@pytest.mark.parametrize("setting", ["{ignore: ['(']}", "{ignore: ['.*']}", "{ignored: [a]}", "on"])
def test_a_bad_ignore_is_refused_with_its_line(desk, setting):
    Path("oloproof.yaml").write_text(f"\nreuse: {setting}")
    with refused(r"oloproof\.yaml:2: "):
        desk.record()


@pytest.mark.parametrize(
    "hosted",
    [
        {"tools": [{"type": "web_search"}]},
        {"tools": [{"googleSearch": {}}]},
        {"tools": ["web_search"]},
        {"mcp_servers": [1]},
    ],
)
def test_a_hosted_tool_makes_the_conversation_live(desk, hosted):
    desk.record(desk.agent(**hosted))
    result = desk.reuse(desk.agent(**hosted))
    assert result.reuse.live_calls == desk.sent == 32
    assert "a tool that the provider runs, 8 conversations" in str(result)


def test_state_that_the_provider_keeps_makes_even_the_first_call_live(desk):
    def session():
        body = {"model": "m"}

        def ask(text):
            reply = CLIENT.post(f"{desk.server.url}/responses", json=body | {"input": text}).json()
            body["previous_response_id"] = reply["id"]
            return "Done"

        return ask

    desk.server.script(lambda _: Reply({"id": uuid.uuid4().hex}))
    assert "played live, for: state that the provider keeps" in str(desk.record(session))
    assert savings(desk.reuse(session)) == Savings(reused_calls=0, live_calls=16, untouched=0)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("messages", {"json": {"messages": [{"role": "", "content": ""}]}}),
        ("messages", {"data": "model=m"}),
        ("orders", {"json": {"model": "m"}}),
    ],
)
def test_a_tools_own_requests_really_run(desk, path, body):
    def after(text):
        requests.post(f"{desk.server.url}/{path}", **body)
        return text

    desk.server.script(lambda sent: Reply() if sent.path.endswith(path) else model(sent))
    desk.dataset = desk.dataset[:2]
    desk.record(desk.agent(after=after))
    result = desk.reuse(desk.agent(after=after), offline=True)
    assert [sent.path for sent in desk.server.requests] == [f"/v1/{path}"] * 4
    assert result.reuse.untouched == 2


@pytest.mark.parametrize(
    ("reply", "read"),
    [
        (Reply(status=307, headers={"Location": "/"}), lambda response: response.text),
        (chat("Done"), lambda response: None),
        (sse("one"), lambda response: response.raw.read()),
    ],
)
def test_a_reply_that_could_not_be_played_back_goes_live(desk, reply, read):
    def ask(text):
        options = {"json": {"messages": [text]}, "stream": True, "allow_redirects": False}
        with requests.post(desk.url, **options) as response:
            return f"Done {read(response)}"

    desk.dataset = [{"turns": ["hello"]}]
    desk.server.script(reply)
    before = desk.record(lambda: ask)
    assert (said(desk.reuse(lambda: ask)), desk.sent) == (said(before), 1)


def retrying(send):
    def send_twice(*request):
        try:
            return send(*request)
        except (httpx2.HTTPError, requests.RequestException):
            return send(*request)

    return send_twice


@both_clients
@pytest.mark.parametrize("failure", [error(500), Reply(fault="hang up")])
def test_an_error_that_a_retry_mended_is_left_out(desk, send, failure):
    desk.server.script(failure, model)
    before = desk.record(desk.agent(send=retrying(send)), concurrency=1)
    assert said(desk.reuse(desk.agent(send=send))) == said(before)
    assert desk.sent == 0


@both_clients
@pytest.mark.parametrize(
    "failure", [error(500), Reply(fault="hang up"), Reply(b"x" * 99, fault="cut body")]
)
def test_an_error_that_no_retry_mended_is_replayed(desk, send, failure):
    desk.server.script(failure, failure, model)
    agent = desk.agent(send=retrying(send))
    before = desk.record(agent, concurrency=1)
    after = desk.reuse(agent, policy=None)
    assert desk.sent == 0
    kinds = [(result.cases()[0].error or "").partition(":")[0] for result in (before, after)]
    assert kinds[0] == kinds[1] != ""


@both_clients
def test_a_compressed_reply_is_passed_on_and_replayed(desk, send):
    def compressed(received):
        body = gzip.compress(json.dumps(model(received).body).encode())
        return Reply(body, headers={"Content-Encoding": "gzip"})

    desk.server.script(compressed)
    before = desk.record(desk.agent(send=send))
    assert said(desk.reuse(desk.agent(send=send))) == said(before)
    assert desk.sent == 0


def test_a_stream_comes_event_by_event_and_never_past_what_was_recorded(desk):
    def reading(events):
        def ask(text):
            with CLIENT.stream("POST", desk.url, json={"messages": [text]}) as response:
                try:
                    return f"Done {list(itertools.islice(response.iter_bytes(), events))}"
                except httpx2.ReadError:
                    return "Done, with less"

        return lambda: ask

    desk.dataset = [{"turns": ["hello"]}]
    desk.server.script(sse("one", "two"))
    desk.record(reading(9))
    assert desk.reuse(reading(1)).cases()[0].output["answer"] == r"Done [b'data: one\n\n']"

    stalled = sse("one", "two")
    stalled.fault = "stall body"
    desk.server.script(stalled)
    desk.record(reading(1))
    assert desk.reuse(reading(1)).gate.exit_code == 0
    result = desk.reuse(reading(9))
    assert "read more of a stream than the baseline did" in result.cases()[0].error
    assert result.gate.exit_code == 3


def test_reading_the_raw_reply_does_not_get_past_what_was_recorded_either(desk):
    def reading(read):
        def ask(text):
            with requests.post(desk.url, json={"messages": [text]}, stream=True) as response:
                return f"Done {read(response)}"

        return lambda: ask

    desk.dataset = [{"turns": ["hello"]}]
    stalled = sse("one", "two")
    stalled.fault = "stall body"
    desk.server.script(stalled)
    desk.record(reading(lambda response: next(response.iter_content(None))))
    result = desk.reuse(reading(lambda response: response.raw.read()))
    assert "read more of a stream than the baseline did" in result.cases()[0].error


def test_a_stream_that_our_timeout_cut_off_goes_live(desk):
    def ask(text):
        return f"Done {CLIENT.post(desk.url, json={'messages': [text]}).text}"

    desk.dataset = [{"turns": ["hello"]}]
    stalled = sse("one", "two")
    stalled.fault = "stall body"
    desk.server.script(stalled, sse("one", "two"))
    assert desk.record(lambda: ask, timeout=1).cases()[0].error
    assert desk.reuse(lambda: ask).gate.exit_code == 0


def test_async_sessions_and_their_tasks_and_threads_are_heard(desk):
    client = httpx2.AsyncClient(trust_env=False)

    async def call(text):
        body = {"messages": [{"role": "user", "content": text}], "stream": True}
        return (await client.post(desk.url, json=body)).text

    async def ask(text):
        inner = desk.agent(send=with_requests)().ask
        parts = await asyncio.gather(call("a"), call("b"), asyncio.to_thread(inner, text))
        return str(parts)

    before = desk.record(lambda: ask, concurrency=16)
    assert said(desk.reuse(lambda: ask, concurrency=16)) == said(before)
    assert desk.sent == 0


def on_a_thread(desk, *, knows):
    """An agent that also calls the model from a thread, and carries on if that fails."""

    def call():
        try:
            with_httpx2(desk.url, {"messages": [{"role": "user", "content": "aside"}]}, {})
        except Exception:
            return

    def after(text):
        run = contextvars.copy_context().run if knows else contextvars.Context().run
        thread = threading.Thread(target=run, args=(call,))
        thread.start()
        thread.join()
        return text

    return desk.agent(after=after)


def test_a_call_of_no_conversation_is_counted_and_goes_live(desk):
    desk.record(on_a_thread(desk, knows=True))
    assert desk.reuse(on_a_thread(desk, knows=True)).reuse.untouched == 8
    result = desk.reuse(on_a_thread(desk, knows=False))
    assert savings(result) == Savings(reused_calls=32, live_calls=16, untouched=0)
    assert desk.sent == 16
    assert "16 model calls belonged to no conversation and went live" in str(result)

    result = desk.reuse(on_a_thread(desk, knows=False), offline=True)
    assert desk.sent == 0
    assert result.gate.exit_code == 1
    assert "a model was called outside any conversation" in str(result)


def test_a_conversation_with_no_call_that_was_seen_is_not_untouched(desk):
    def session():
        agent = desk.agent()()
        return lambda text: "Done" if text == "canned" else agent.ask(text)

    desk.dataset.append({"turns": ["canned"]})
    desk.record(session)
    result = desk.reuse(session)
    assert result.reuse.untouched == 8
    assert "No model call was seen in 1 conversation. Calls through boto3" in str(result)


def test_a_system_with_no_call_that_can_be_seen_is_refused(desk):
    with refused("makes no model call that can be recorded"):
        desk.record(lambda: HttpChat(desk.url))
    assert desk.sent == 0
    with refused("makes no model call that can be recorded"):
        desk.record(lambda: lambda text: "Done")
    with refused("makes no model call that can be recorded"):
        desk.run(baseline="latest", reuse=True)


def test_a_service_behind_a_session_is_never_taken_for_a_model(desk):
    desk.server.script(Reply({"reply": "Done"}))
    body = {"model": "our-service", "messages": "{messages}"}
    with refused("makes no model call that can be recorded"):
        desk.record(lambda: HttpChat(desk.url, body).ask)


@pytest.mark.parametrize("stream", [False, True])
def test_openai_chat_is_heard(desk, stream):
    def session():
        return OpenAIChat(model="m", base_url=desk.server.url, stream=stream)

    desk.dataset = [{"turns": ["hello", "again"]}]
    before = desk.record(session)
    assert said(desk.reuse(session, offline=True)) == said(before)


def test_a_whole_case_system_is_heard(desk):
    @oloproof.system(name="whole")
    def whole(given):
        return desk.agent()().ask(given["turns"][0])

    before = desk.record(whole)
    after = desk.reuse(whole)
    assert [case.output for case in after.cases()] == [case.output for case in before.cases()]
    assert after.reuse.untouched == 8
    assert after.costs[-1].latency_median is None


def methods():
    owners = (httpx2.HTTPTransport, httpx2.AsyncHTTPTransport, httpx2.Client, httpx2.AsyncClient)
    return [dict(vars(owner)) for owner in (*owners, requests.adapters.HTTPAdapter)]


def test_the_transports_are_as_we_found_them_afterwards(desk):
    found = methods()
    during = []
    desk.run(desk.agent(after=lambda text: during.append(methods() == found)))
    desk.record(desk.agent(after=lambda text: during.append(methods() == found)))
    assert during == [True] * 16 + [False] * 16
    with refused():
        desk.run(offline=True)
    assert methods() == found
