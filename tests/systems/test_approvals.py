"""A call that waits for approval, in a session of one's own and in a log."""

import pytest

import oloproof

YES, NO = {"approve": True}, {"approve": False}
REFUND = {"name": "refund", "arguments": {"order": "A1"}}


class Careful:
    """Asks before it refunds. `then` is what it says of the call after the user's answer."""

    def __init__(self, then=None):
        self.then = then

    def ask(self, text):
        calls = [{**REFUND, "status": "pending"}] if "Refund" in text else []
        return {"answer": "Well?", "tool_calls": calls}

    async def answer_approval(self, approved):
        return {
            "answer": str(approved),
            "tool_calls": [{**REFUND, **self.then}] if self.then else [],
        }


@pytest.fixture
def play(tmp_path):
    def play(session, row, **options):
        system = session and (lambda: session)
        checks = ["conversation_completed"]
        result = oloproof.evaluate(
            system=system, dataset=[row], evaluators=checks, store=tmp_path, **options
        )
        return result.cases()[0].conversation

    return play


def statuses(conversation):
    return [[call["status"] for call in turn.tool_calls] for turn in conversation.turns]


@pytest.mark.parametrize(
    ("answer", "then", "status"),
    [
        (YES, None, "ok"),
        (YES, {"result": "refunded"}, "ok"),
        (YES, {"error": "it is down"}, "error"),
        (YES, {"status": "pending"}, "pending"),
        (NO, None, "denied"),
        ("Wait.", None, "denied"),
        (NO, {"result": "refunded all the same"}, "ok"),
    ],
)
def test_the_call_is_recorded_once_with_what_became_of_it(answer, then, status, play):
    conversation = play(Careful(then), {"turns": ["Refund A1.", answer]})
    assert statuses(conversation) == [[status], []]
    assert conversation.turns[0].calls[0].waited == (status != "pending")
    assert conversation.turns[1].script_entry == answer


def test_an_approval_that_nobody_asked_for_ends_the_conversation_incomplete(play):
    conversation = play(Careful(), {"turns": ["Hello.", YES, "Thanks."]})
    assert (len(conversation.turns), conversation.truncated) == (1, True)
    assert conversation.ended == "nothing_to_approve"


def test_a_session_that_cannot_take_an_approval_is_told_what_to_add(play):
    with pytest.raises(oloproof.OloproofError, match=r"answer_approval\(approved\)"):
        play(Careful().ask, {"turns": ["Refund A1.", YES]})


def test_a_simulated_user_sees_what_is_pending_and_answers(play):
    def user(view):
        return {"approve": view.pending == (REFUND,)} if view.pending else None

    conversation = play(Careful(), {"turns": ["Refund A1."]}, user=user)
    assert statuses(conversation) == [["ok"], []]
    assert (conversation.turns[1].approval, conversation.ended) == (True, "user_ended")


def responses_log(approved):
    request = {"type": "mcp_approval_request", "id": "r", "server_label": "shop", **REFUND}
    yield request
    yield {"type": "mcp_approval_response", "approval_request_id": "r", "approve": approved}
    if approved:
        yield {
            **request,
            "type": "mcp_call",
            "id": "c",
            "approval_request_id": "r",
            "output": "done",
        }
    yield {"role": "assistant", "content": "So."}


def vercel_ui_log(approved):
    state = (
        {"state": "output-available", "output": "done"} if approved else {"state": "output-denied"}
    )
    call = {"type": "tool-refund", "toolCallId": "c", "input": REFUND["arguments"], **state}
    call["approval"] = {"id": "r", "approved": approved}
    yield {"role": "assistant", "parts": [call, {"type": "text", "text": "So."}]}


def vercel_model_log(approved):
    call = {"toolCallId": "c", "toolName": "refund"}
    request = {"type": "tool-approval-request", "approvalId": "r", "toolCallId": "c"}
    made = {"type": "tool-call", "input": REFUND["arguments"], **call}
    yield {"role": "assistant", "content": [made, request]}
    answer = {"type": "tool-approval-response", "approvalId": "r", "approved": approved}
    output = {"type": "text", "value": "done"} if approved else {"type": "execution-denied"}
    yield {"role": "tool", "content": [answer, {"type": "tool-result", "output": output, **call}]}
    yield {"role": "assistant", "content": "So."}


@pytest.mark.parametrize("approved", [True, False])
@pytest.mark.parametrize("log", [responses_log, vercel_ui_log, vercel_model_log])
def test_a_logs_approval_is_a_turn(log, approved, play):
    conversation = play(
        None, {"messages": [{"role": "user", "content": "Refund A1."}, *log(approved)]}
    )
    assert statuses(conversation) == [["ok" if approved else "denied"], []]
    said = [(turn.script_entry, turn.answer) for turn in conversation.turns]
    assert said == [("Refund A1.", None), ({"approve": approved}, "So.")]


@pytest.mark.parametrize(("status", "ended"), [("pending", None), ("ok", "nothing_to_approve")])
def test_a_system_that_records_its_own_conversation_must_have_asked_too(status, ended, tmp_path):
    @oloproof.system(records=oloproof.CONVERSATION)
    def application(given):
        turns = [{"index": 1, "answer": "Well?", "tool_calls": [{**REFUND, "status": status}]}]
        turns.append({"index": 2, "answer": "So."})
        oloproof.current_case().artifact(
            oloproof.CONVERSATION, {"turns": turns, "declared_turns": 2}
        )

    rows = [{"turns": ["Refund A1.", NO]}]
    result = oloproof.evaluate(
        system=application, dataset=rows, evaluators=["conversation_completed"], store=tmp_path
    )
    conversation = result.cases()[0].conversation
    assert (conversation.ended, result.metrics[0].estimate) == (ended, ended is None)
    assert statuses(conversation) == [["denied" if ended is None else "ok"], []]
