"""`HttpChat` on streams of AG-UI and of Vercel's AI SDK. tests/frameworks has real servers."""

import pytest
from model_server import Reply, cause_of, played, refused, server, sse  # noqa: F401

from oloproof import SystemContractError
from oloproof.systems import HttpChat

REFUND = {"name": "refund", "arguments": '{"order": "17"}'}


@pytest.fixture
def service(server):  # noqa: F811
    return server


def turns_of(session, *script):
    case = played(session, *script)
    assert case.error is None
    return case.conversation.turns


def calls_in(turn):
    return [(call.name, call.arguments, call.status) for call in turn.calls]


def run(*events, **finished):
    return sse({"type": "RUN_STARTED"}, *events, {"type": "RUN_FINISHED", **finished})


def text(delta, message="m"):
    return {"type": "TEXT_MESSAGE_CONTENT", "messageId": message, "delta": delta}


def ui(*events, **finish):
    return sse({"type": "start", "messageId": "m"}, *events, {"type": "finish", **finish}, "[DONE]")


def ui_text(delta, kind="text"):
    start = {"type": f"{kind}-start", "id": "0"}
    return [
        start,
        {**start, "type": f"{kind}-delta", "delta": delta},
        {**start, "type": f"{kind}-end"},
    ]


CALL = [
    {"type": "TOOL_CALL_START", "toolCallId": "c", "toolCallName": "refund"},
    {"type": "TOOL_CALL_ARGS", "toolCallId": "c", "delta": REFUND["arguments"]},
    {"type": "TOOL_CALL_END", "toolCallId": "c"},
]
UI_CALL = {
    "type": "tool-input-available",
    "toolCallId": "c",
    "toolName": "refund",
    "input": {"order": "17"},
}
RESULT = {"type": "TOOL_CALL_RESULT", "messageId": "r", "toolCallId": "c", "content": "ok"}
THOUGHT = {"type": "REASONING_MESSAGE_CONTENT", "messageId": "r", "delta": "Hm."}


@pytest.mark.parametrize("arguments", [None, {}, {"answer": "delta", "tool_calls": None}])
@pytest.mark.parametrize(
    ("protocol", "stream"),
    [
        ("ag-ui", run(THOUGHT, *CALL, text("All "), text("done."))),
        ("ag-ui", run(THOUGHT, *CALL, RESULT, text("All done.", "r"))),
        ("vercel", ui(*ui_text("Hm.", "reasoning"), UI_CALL, *ui_text("All done."))),
    ],
)
def test_a_protocols_stream_is_never_read_as_plain_events(service, protocol, stream, arguments):
    service.script(stream)
    arguments = {"protocol": protocol} if arguments is None else arguments
    (turn,) = turns_of(HttpChat(service.url, **arguments), "Refund 17.")
    assert (turn.answer, calls_in(turn)) == ("All done.", [("refund", {"order": "17"}, "ok")])
    assert turn.first_token is not None


@pytest.mark.parametrize(
    ("protocol", "reply", "cause"),
    [
        ("ag-ui", sse({"type": "RUN_STARTED"}, text("It"), "[DONE]"), "cut off"),
        ("ag-ui", sse(text("It"), {"type": "RUN_ERROR", "message": "no database"}), "no database"),
        ("ag-ui", run(text("It"), outcome={"type": "cancelled"}), "cancelled"),
        ("ag-ui", ui(*ui_text("It")), "RUN_FINISHED"),
        ("ag-ui", Reply({"reply": "ok"}), "sent no ag-ui stream"),
        ("vercel", sse(*ui_text("It")), "cut off"),
        ("vercel", sse(*ui_text("It")[:2], "[DONE]"), "cut off"),
        ("vercel", ui(*ui_text("It"), {"type": "error", "errorText": "no database"}), "database"),
        ("vercel", sse(*ui_text("It"), {"type": "abort"}, "[DONE]"), "aborted"),
        ("vercel", sse({"reply": "ok"}, "[DONE]"), "no event of the protocol"),
    ],
)
def test_a_run_that_did_not_complete_gives_no_answer(service, protocol, reply, cause):
    service.script(reply)
    assert cause in cause_of(HttpChat(service.url, protocol=protocol))


@pytest.mark.parametrize("other", [{"reply": "ok"}, {"step": REFUND}])
def test_a_stream_that_is_half_in_a_protocol_is_refused(service, other):
    service.script(sse(other, *CALL, "[DONE]"))
    with pytest.raises(SystemContractError, match="mixes ag-ui"):
        HttpChat(service.url).ask("x")


def test_an_unknown_event_about_a_call_makes_the_calls_unseen(service):
    service.script(run({"type": "TOOL_RUN", "toolCallId": "c"}, text("ok")), run(text("ok", "n")))
    first, second = turns_of(HttpChat(service.url, protocol="ag-ui"), "a", "b")
    assert "TOOL_RUN" in first.unseen_calls
    assert (second.unseen_calls, second.calls_reported) == (None, True)


def test_a_snapshot_adds_what_was_not_streamed_and_repeats_nothing(service):
    def answer(sent):
        number = len(sent.json["messages"])
        call = {"id": f"c{number}", "type": "function", "function": REFUND}
        messages = [
            *sent.json["messages"],
            {"id": f"a{number}", "role": "assistant", "toolCalls": [call]},
            {"id": f"t{number}", "role": "tool", "toolCallId": call["id"], "error": "down"},
            {"id": f"b{number}", "role": "assistant", "content": "Sorry."},
        ]
        return run(
            text("Sorry.", f"s{number}"), {"type": "MESSAGES_SNAPSHOT", "messages": messages}
        )

    service.script(answer)
    for turn in turns_of(HttpChat(service.url, protocol="ag-ui"), "a", "b"):
        assert (turn.answer, calls_in(turn)) == ("Sorry.", [("refund", {"order": "17"}, "error")])
    assert len(service.requests[1].json["messages"]) == 5


def test_a_call_left_for_the_client_waits_and_gets_the_decision_as_its_result(service):
    left = {"type": "success", "pendingToolCallIds": ["c"]}
    service.script(run(*CALL, outcome=left), run(text("Kept.")))
    body = {"forwardedProps": {"user": "{session}"}}
    session = HttpChat(service.url, body, protocol="ag-ui")
    first, _ = turns_of(session, "Refund 17.", {"approve": False})
    sent = service.requests[1].json
    assert calls_in(first) == [("refund", {"order": "17"}, "denied")]
    assert sent["messages"][-1]["content"] == '{"approved": false}'
    assert sent["forwardedProps"] == {"user": sent["threadId"]}


def test_an_interrupt_that_asks_a_question_is_resumed_by_text(service):
    question = {"id": "i", "reason": "input_required", "message": "Which order?"}
    service.script(run(outcome={"type": "interrupt", "interrupts": [question]}), run(text("Done.")))
    turns = turns_of(HttpChat(service.url, protocol="ag-ui"), "Refund.", "17")
    assert [turn.answer for turn in turns] == ["Which order?", "Done."]
    resume = [{"interruptId": "i", "status": "resolved", "payload": "17"}]
    assert service.requests[1].json["resume"] == resume


def test_vercels_token_limit_and_usage(service):
    metadata = {"totalUsage": {"inputTokens": 7, "outputTokens": 3}}
    service.script(ui(*ui_text("It is"), finishReason="length", messageMetadata=metadata))
    (turn,) = turns_of(HttpChat(service.url, protocol="vercel"), "x")
    assert (turn.cut_short, turn.usage["total_tokens"]) == (True, 10)


def test_a_call_that_ran_in_spite_of_a_denial_is_not_recorded_as_denied(service):
    request = {"type": "tool-approval-request", "toolCallId": "c", "approvalId": "a"}
    output = {"type": "tool-output-available", "toolCallId": "c", "output": "refunded"}
    service.script(ui(UI_CALL, request), ui(output, *ui_text("Done.")))
    first, _ = turns_of(HttpChat(service.url, protocol="vercel"), "x", {"approve": False})
    assert calls_in(first) == [("refund", {"order": "17"}, "ok")]
    (part,) = service.requests[1].json["messages"][-1]["parts"]
    assert part["approval"] == {"id": "a", "approved": False}


def test_an_approval_needs_a_protocol(service):
    with refused("only with protocol="):
        HttpChat(service.url).answer_approval(True)


@pytest.mark.parametrize(
    "stream",
    [
        run(*CALL, outcome={"type": "interrupt", "interrupts": [{"id": "i", "reason": "confirm"}]}),
        run(*CALL, {"type": "CUSTOM", "name": "on_interrupt", "value": "Refund it?"}),
    ],
)
def test_a_call_with_no_result_waits_with_an_interrupt_that_does_not_name_it(service, stream):
    service.script(stream)
    (turn,) = turns_of(HttpChat(service.url, protocol="ag-ui"), "Refund 17.")
    assert calls_in(turn) == [("refund", {"order": "17"}, "pending")]


@pytest.mark.parametrize(
    ("about", "answer", "status"),
    [
        ({"toolCallId": "c"}, {"approve": False}, "denied"),
        ({}, {"approve": False}, "denied"),
        ({}, "To my card.", "ok"),
        ({"toolCallId": "another"}, {"approve": False}, "ok"),
    ],
)
def test_a_result_is_a_denials_only_if_that_call_was_denied(service, about, answer, status):
    another = {"type": "TOOL_CALL_START", "toolCallId": "another", "toolCallName": "email"}
    paused = {"type": "interrupt", "interrupts": [{"id": "i", "reason": "confirm", **about}]}
    result = {"type": "TOOL_CALL_RESULT", "toolCallId": "c", "content": "as you wish"}
    service.script(run(*CALL, another, outcome=paused), run(*CALL, result, text("Done.")))
    first, second = turns_of(HttpChat(service.url, protocol="ag-ui"), "Refund 17.", answer)
    assert (calls_in(first)[0], second.calls) == (("refund", {"order": "17"}, status), [])


def test_an_unknown_event_about_a_call_counts_before_the_protocol_is_recognised(service):
    service.script(ui({"type": "tool-run", "toolCallId": "c"}, *ui_text("ok")))
    (turn,) = turns_of(HttpChat(service.url), "a")
    assert "tool-run" in turn.unseen_calls


EMAIL = {"type": "TOOL_CALL_START", "toolCallId": "c", "toolCallName": "email"}


def outcomes_in(turn):
    return [(call.name, call.status) for call in turn.calls]


@pytest.mark.parametrize(("approve", "status"), [(True, "ok"), (False, "denied")])
def test_a_new_call_may_have_the_id_of_one_that_waited(service, approve, status):
    paused = {"type": "interrupt", "interrupts": [{"id": "i", "toolCallId": "c"}]}
    service.script(run(*CALL, outcome=paused), run(RESULT, EMAIL, RESULT, text("Done.")))
    turns = turns_of(HttpChat(service.url, protocol="ag-ui"), "a", {"approve": approve})
    assert list(map(outcomes_in, turns)) == [[("refund", status)], [("email", "ok")]]


def test_two_calls_with_one_id_each_keep_their_outcome(service):
    service.script(run(*CALL, RESULT | {"error": "down"}, EMAIL, RESULT, text("Done.")))
    (turn,) = turns_of(HttpChat(service.url, protocol="ag-ui"), "a")
    assert outcomes_in(turn) == [("refund", "error"), ("email", "ok")]


def test_the_same_call_made_twice_under_one_id_counts_twice(service):
    service.script(run(*CALL, RESULT, *CALL, RESULT, text("Done.")))
    (turn,) = turns_of(HttpChat(service.url, protocol="ag-ui"), "a")
    assert outcomes_in(turn) == [("refund", "ok")] * 2


def test_a_call_is_seen_whatever_the_role_of_its_message(service):
    note = {"type": "TEXT_MESSAGE_START", "messageId": "n", "role": "developer"}
    service.script(run(note, text("Hm.", "n"), EMAIL | {"parentMessageId": "n"}, text("Done.")))
    (turn,) = turns_of(HttpChat(service.url, protocol="ag-ui"), "a")
    assert (turn.answer, outcomes_in(turn)) == ("Done.", [("email", "ok")])


@pytest.mark.parametrize("call_ids", ["cc", "c1"], ids=["an earlier call's", "a message's"])
def test_a_snapshots_call_is_seen_though_its_id_was_used_before(service, call_ids):
    def answer(sent):
        number = len(service.requests)
        call = {"id": call_ids[number - 1], "type": "function", "function": REFUND}
        said = {"id": str(number), "role": "assistant", "content": "Done.", "toolCalls": [call]}
        return run({"type": "MESSAGES_SNAPSHOT", "messages": [*sent.json["messages"], said]})

    service.script(answer)
    turns = turns_of(HttpChat(service.url, protocol="ag-ui"), "a", "b")
    assert list(map(outcomes_in, turns)) == [[("refund", "ok")]] * 2
