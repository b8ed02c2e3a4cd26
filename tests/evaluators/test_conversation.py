"""Checks on a conversation as a whole: its completion, its end state and its limits."""

import pytest

import oloproof
from oloproof.evaluators import (
    ConversationCompleted,
    EndState,
    MaxCost,
    MaxLatency,
    MaxTokens,
    Subject,
)
from oloproof.model.conversation import Conversation


@pytest.mark.parametrize(
    ("reply", "word", "if_blank_is_allowed"),
    [
        ("Hello.", "pass", "pass"),
        (" \n", "fail", "pass"),
        (None, "fail", "fail"),
        ({"answer": "", "tool_calls": [{"name": "hand_off"}]}, "pass", "pass"),
        ({"answer": None, "refusal": "I cannot."}, "pass", "pass"),
        ({"answer": "", "refusal": "I cannot."}, "pass", "pass"),
        ({"answer": "It has", "cut_short": True}, "fail", "fail"),
    ],
)
def test_what_completes_a_turn(judge, reply, word, if_blank_is_allowed):
    assert judge(ConversationCompleted(), "Hi.", reply).word == word
    assert judge(ConversationCompleted(allow_blank=True), "Hi.", reply).word == if_blank_is_allowed


def test_a_conversation_that_was_cut_after_its_last_answer_is_incomplete(judge):
    assert judge(ConversationCompleted(), "Hi.", truncated=True, declared_turns=1).word == "fail"


def test_an_approval_that_was_not_asked_for_is_incomplete(judge):
    found = judge(ConversationCompleted(), "Done.", truncated=True, ended="nothing_to_approve")
    assert (found.word, "made none" in found.rationale) == ("fail", True)


STATE = {"orders": {"A1": {"status": "paid", "sum": 1}}, "refunds": [{"id": 1, "sum": 2}]}


@pytest.mark.parametrize(
    ("wanted", "word", "reason"),
    [
        ({"orders": {"A1": {"status": "paid"}}}, "pass", ""),
        (STATE, "pass", ""),
        ({"orders": {"A1": {"sum": True}}}, "fail", "state.orders.A1.sum is 1, expected true"),
        ({"orders": {"A2": None}}, "fail", "state.orders.A2 is absent, expected null"),
        ({"refunds": []}, "fail", "state.refunds has 1 item"),
        ({"refunds": [{"id": 1}]}, "fail", "state.refunds[0].sum is not expected"),
        ({"orders": {}}, "missing", "which every mapping contains"),
        (None, "missing", "is null"),
    ],
)
def test_the_end_state(judge, wanted, word, reason):
    for replies in (["ok"], []):
        found = judge(EndState(), *replies, expected={"state": wanted}, state=STATE, output="ok")
        assert found.word == word
        assert reason in (found.error or found.rationale)


def test_an_unknown_end_state_is_missing(judge):
    expected = {"state": {"refunds": []}}
    assert "end_state()" in judge(EndState(), "ok", expected=expected).error
    assert judge(EndState(), "ok", expected=expected, state_error="locked").error == "locked"


@pytest.mark.parametrize(
    ("latency", "cut_off", "word"),
    [
        (2, False, "pass"),
        (2.1, False, "fail"),
        (None, False, "missing"),
        (1, True, "missing"),
        (3, True, "fail"),
    ],
)
def test_latency(judge, latency, cut_off, word):
    reply = {"answer": "ok", "latency": latency}
    assert judge(MaxLatency(seconds=2), reply, truncated=True, cut_off=cut_off).word == word


def test_a_slow_turn_fails_beside_one_that_was_not_timed(judge):
    assert judge(MaxLatency(seconds=2), "ok", {"answer": "ok", "latency": 3}).word == "fail"


def test_no_latency_is_known_of_a_conversation_without_turns():
    empty = Conversation(turns=(), declared_turns=1, truncated=True, cut_off=False)
    with pytest.raises(Exception, match='no "latency"'):
        MaxLatency(seconds=2).evaluate(Subject(input={}, conversation=empty))


def using(**usage):
    return {"answer": "ok", "usage": usage}


TEN = using(input_tokens=6, output_tokens=4, model="m")


PRICES = {"m": {"input": 10_000, "output": 10_000}, "openai:/n": {"input": 0, "output": 0}}


@pytest.mark.parametrize(
    ("check", "replies", "word"),
    [
        (MaxTokens(20), [TEN, using(prompt_tokens=5, completion_tokens=5)], "pass"),
        (MaxTokens(19), [TEN, using(total_tokens=10)], "fail"),
        (MaxTokens(99), [TEN, "no usage"], "missing"),
        (MaxTokens(9), [TEN, "no usage"], "fail"),
        (MaxTokens(99), [using(output_tokens=1)], "missing"),
        (MaxTokens(99), [using(input_tokens=-1, output_tokens=1)], "missing"),
        (MaxTokens(99), [using(input_tokens=1, output_tokens=1, total_tokens=100)], "fail"),
        (MaxTokens(9), [using(input_tokens=1, output_tokens=1, cache_read_input_tokens=9)], "fail"),
        (MaxCost(0.3), [using(cost=0.2), TEN], "pass"),
        (MaxCost(0.29), [using(cost=0.2), TEN], "fail"),
        (MaxCost(0.15), [using(models=[TEN["usage"]] * 2)], "fail"),
        (MaxCost(1), [using(input_tokens=1, output_tokens=1, model="m-2026-01-31")], "pass"),
        (MaxCost(1), [using(input_tokens=1, output_tokens=1, model="n")], "pass"),
        (MaxCost(1), [using(input_tokens=1, output_tokens=1, model="m-pro")], "missing"),
        (MaxCost(1), [using(input_tokens=1, output_tokens=1)], "missing"),
        (MaxCost(1, model="m"), [using(input_tokens=1, output_tokens=1)], "pass"),
        (MaxCost(1), [using(cost="0.1")], "missing"),
    ],
)
def test_spending(judge, check, replies, word):
    assert judge(check, *replies, prices=PRICES).word == word


def test_a_check_that_is_called_without_a_conversation_says_so():
    with pytest.raises(Exception, match="there is no conversation to evaluate"):
        ConversationCompleted().evaluate(Subject(input={}, output="Hi."))


def test_spending_by_turn_and_without_a_conversation(words):
    by_turn = words(MaxTokens(10, scope="turn"), TEN, using(total_tokens=11), "none")
    assert by_turn == ["pass", "fail", "missing"]
    assert words(MaxTokens(9), output=TEN) == ["fail"]
    assert words(MaxTokens(9), output="text") == ["missing"]
    assert words(MaxTokens(99), TEN, truncated=True, cut_off=True) == ["missing"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: ConversationCompleted(allow_blank="no"),
        lambda: EndState(expected_field=""),
        lambda: EndState(expected_field=1),
        lambda: MaxLatency(seconds="2"),
        lambda: MaxLatency(seconds=float("nan")),
        lambda: MaxTokens("100"),
        lambda: MaxCost(float("inf")),
    ],
)
def test_bad_arguments(make):
    with pytest.raises(oloproof.OloproofError):
        make()
