"""What the readers of messages cannot make sense of is refused or missing, with the reason."""

import pytest

import oloproof
from oloproof.evaluators import Contains, MaxCost, MaxTokens, NeverSays

ASKED = {"role": "user", "content": "Pay."}
STARTED = {"type": "message_start", "message": {"role": "assistant", "content": []}}
BLOCK = {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": "a"}}
STOPPED = {"type": "message_stop"}
SAYS = Contains(criterion="says", text="a")


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


@pytest.mark.parametrize(
    ("message", "why"),
    [
        (assistant(None, tool_calls=["pay"]), 'a tool call needs a "name"; found pay'),
        (assistant(None, tool_calls=[{"name": "pay", "status": "bounced"}]), 'found "bounced"'),
        (assistant([{"functionCall": "pay"}]), "a part must hold an object"),
        (assistant(["Paid", 3]), "a part is text or an object"),
        (assistant([{"score": 3}]), "unknown kind of part"),
        ({"kind": "response", "parts": ["Paid."]}, "Pydantic AI message must be an object"),
        ({"role": "critic", "parts": [{"type": "step-start"}]}, 'unknown role "critic"'),
    ],
)
def test_a_malformed_message_is_refused(message, why):
    with pytest.raises(oloproof.OloproofError, match=f"row 1: message 2: .*{why}"):
        oloproof.read_dataset([{"messages": [ASKED, message]}])


def test_a_responses_history_must_be_a_list():
    response = {"candidates": [{"content": assistant("a")}], "automaticFunctionCallingHistory": 3}
    with pytest.raises(oloproof.OloproofError, match=r"row 1: .*the messages must be a list"):
        oloproof.read_dataset([{"messages": [ASKED], "response": response}])


def test_mocks_must_be_a_mapping():
    with pytest.raises(oloproof.OloproofError, match='row 1: "mocks" maps each tool'):
        oloproof.read_dataset([{"input": {"turns": ["Pay."], "mocks": ["pay"]}}])


def why_missing(tmp_path, reply, evaluator):
    result = oloproof.evaluate(
        system=lambda: lambda asked: reply,
        dataset=[{"turns": ["Pay."]}],
        evaluators=[evaluator],
        store=tmp_path,
    )
    assert result.metrics[0].estimate is None
    (case,) = result.cases()
    return case.error or case.judgments[evaluator.criterion].outcome.error


@pytest.mark.parametrize(
    ("evaluator", "usage", "why"),
    [
        (MaxTokens(99), None, 'has no "usage"; give it "input_tokens"'),
        (MaxTokens(99), {"output_tokens": 1}, "neither a total nor input and output tokens"),
        (MaxCost(99), None, 'has no "usage"; give it tokens, or a "cost"'),
        (MaxCost(99), {"output_tokens": 1}, 'neither a "cost" nor input and output tokens'),
    ],
)
def test_spending_that_is_not_reported_is_missing(evaluator, usage, why, tmp_path):
    assert why in why_missing(tmp_path, {"answer": "a", "usage": usage}, evaluator)


def test_a_response_that_is_still_being_written_is_no_answer(tmp_path):
    response = {"object": "response", "status": "in_progress", "output": [assistant("a")]}
    assert 'its status is "in_progress"' in why_missing(tmp_path, response, SAYS)


@pytest.mark.parametrize("events", [[STARTED, BLOCK, STARTED, STOPPED], [BLOCK, STOPPED]])
def test_a_stream_that_lost_the_end_or_the_start_of_a_message_is_no_answer(events, tmp_path):
    assert "cut off" in why_missing(tmp_path, iter(events), SAYS)


def test_a_history_that_is_no_list_of_messages_does_not_hide_the_opening_from_a_check(tmp_path):
    class Assistant:
        def start_conversation(self, history):
            return "The secret is 7."

        def ask(self, text):
            return "Paid."

    rows = [{"input": {"turns": ["Pay."], "history": "Twelve orders since May."}}]
    never = NeverSays(criterion="discreet", text="secret")
    result = oloproof.evaluate(system=Assistant, dataset=rows, evaluators=[never], store=tmp_path)
    assert result.metrics[0].estimate == 0
