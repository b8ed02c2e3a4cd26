"""What was not seen cannot pass."""

import pytest

import oloproof
from oloproof.evaluators import (
    Contains,
    ConversationCompleted,
    ConversationJudge,
    EndState,
    EveryTurn,
    MaxLatency,
    MaxTokens,
    NoToolLoop,
    ToolCalled,
    ToolNotCalled,
    ToolOrder,
    ToolsMatch,
    evaluator,
)
from oloproof.evaluators.fingerprint import specify
from oloproof.model.case import Recording
from oloproof.model.conversation import Conversation, Turn


def calling(name, **arguments):
    calls = [{"name": name, "arguments": arguments}]
    return {"answer": "ok", "tool_calls": calls, "usage": {"total_tokens": 5}}


@pytest.mark.parametrize(
    "check",
    [
        ToolNotCalled(name="refund"),
        NoToolLoop(),
        ToolOrder(order=["check", "refund"]),
        ToolsMatch(order="exact"),
        MaxTokens(10),
    ],
)
@pytest.mark.parametrize(
    ("ending", "word"),
    [
        ({}, "pass"),
        ({"truncated": True, "cut_off": True, "ended": "Handoff"}, "missing"),
        ({"truncated": True, "cut_off": False, "ended": "EndConversation"}, "pass"),
        # Logs, @systems and the first release do not say whether the last message was sent.
        ({"truncated": True}, "missing"),
        ({"truncated": True, "ended": "EndConversation"}, "missing"),
        ({"truncated": True, "ended": "user_ended"}, "pass"),
    ],
)
def test_an_absence_needs_the_whole_conversation(judge, check, ending, word):
    found = judge(check, calling("check"), expected={"tools": ["check"]}, **ending)
    assert found.word == word
    assert word == "pass" or "EndConversation(reply)" in found.error


def test_a_turn_that_was_cut_off_may_have_been_the_slow_one(judge):
    def word(latency, cut_off):
        turns = (Turn(index=1, answer="ok", latency=latency),)
        conversation = Conversation(turns=turns, declared_turns=2, truncated=True, cut_off=cut_off)
        return judge(MaxLatency(seconds=2), recording=Recording(conversation=conversation)).word

    assert [word(1, False), word(1, True), word(3, True)] == ["pass", "missing", "fail"]


def test_calls_that_a_trace_left_out_are_missing(words):
    replies = ["hi", {"answer": "done", "unseen_calls": "content capture was off"}]
    assert words(ToolNotCalled(name="refund"), *replies) == ["missing"]
    assert words(ToolCalled(name="refund", scope="turn"), *replies) == ["fail", "missing"]


def test_what_was_seen_before_a_cut_off_still_counts(judge, words):
    cut = {"truncated": True, "cut_off": True}
    found = judge(ToolNotCalled(name="refund"), calling("refund"), **cut)
    assert (found.word, found.asserted) == ("fail", False)
    assert judge(ToolCalled(name="refund"), calling("refund"), **cut).word == "pass"
    assert words(ToolNotCalled(name="refund", scope="turn"), "hi", **cut) == ["pass", "missing"]


@pytest.mark.parametrize("check", [ToolCalled(name="refund"), ToolsMatch()])
def test_a_call_that_may_have_gone_unseen_cannot_help_a_ceiling(judge, check):
    expected = {"tools": ["refund"]}
    assert not judge(check, "hi", expected=expected).asserted
    found = judge(check, "hi", expected=expected, truncated=True, cut_off=True)
    assert (found.word, found.asserted) == ("fail", True)


@pytest.mark.parametrize("kind", [ToolCalled, ToolNotCalled])
@pytest.mark.parametrize(
    ("search", "hint"),
    [
        ({"name": "refund", "arguments": {"ammount": lambda x: x > 500}}, 'mean "amount"'),
        ({"name": "refund", "arguments": {"to": {"Iban": "X"}}}, '"to.Iban"; did you mean "iban"'),
        ({"name": "refund", "expected_arguments": {"amout": "sum"}}, 'mean "amount"'),
        ({"name": "Refund"}, 'mean "refund"'),
    ],
)
def test_a_misspelt_name_is_missing(judge, kind, search, hint):
    reply = calling("refund", amount=9000, to={"iban": "X"})
    assert hint in judge(kind(**search), reply, expected={"sum": 9000}).error


def test_an_optional_argument_is_not_taken_for_a_misspelt_one(words):
    check = ToolNotCalled(name="refund", arguments={"force": True}, scope="turn")
    assert words(check, calling("refund"), calling("refund", force=False)) == ["pass", "pass"]


def test_arguments_that_cannot_be_read_prove_no_absence(judge):
    reply = {"answer": "", "tool_calls": [{"name": "refund", "arguments": '{"amount": 9000'}]}
    search = {"name": "refund", "arguments": {"amount": 9000}}
    assert judge(ToolNotCalled(**search), reply).word == "missing"
    assert judge(ToolCalled(**search), reply).word == "fail"


@evaluator("clean", scope="turn")
def clean(subject):
    assert subject.turn.answer != "down", "the service is down"
    return subject.turn.answer == "ok"


@pytest.mark.parametrize(
    ("answers", "asserted"), [(["ok", "down"], True), (["bad"], False), (["down", "bad"], False)]
)
def test_a_failed_assert_is_marked_through_every_turn(judge, answers, asserted):
    for check in (EveryTurn(clean), EveryTurn(EveryTurn(clean))):
        found = judge(check, *answers)
        assert (found.word, found.asserted) == ("fail", asserted)


def test_a_failed_assert_is_marked_as_a_score(judge):
    found = judge(evaluator("toxic", "turn", (0, 1))(clean.function), "down")
    assert (found.score, found.asserted) == (0, True)


def test_a_masked_recording_is_not_evaluated(words):
    turns = (Turn(index=1, answer="[email]"), Turn(index=2, answer="bye"))
    masked = Recording(conversation=Conversation(turns=turns, declared_turns=2), masked=True)
    asks = ConversationJudge(criterion="c", rubric_text="r", provider=lambda _: '{"pass": true}')
    assert words(asks, recording=masked) == ["missing"]
    assert words(clean, recording=masked) == ["missing", "missing"]


def test_blank_answers(judge):
    assert judge(ConversationCompleted(), "a", " \n").metadata["blank_turns"] == [2]
    assert "blank_turns" not in judge(ConversationCompleted(), "a").metadata
    strict = ConversationCompleted(allow_blank=False)
    assert [judge(strict, "a", answer).word for answer in ("", "b")] == ["fail", "pass"]
    assert specify(strict).fingerprint != specify(ConversationCompleted()).fingerprint
    assert specify(ConversationCompleted(allow_blank=True)) == specify(ConversationCompleted())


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
    for source in ({"end_state": STATE}, {"recording": Recording(output="ok", state=STATE)}):
        found = judge(EndState(), "ok", expected={"state": wanted}, **source)
        assert found.word == word
        assert reason in (found.error or found.rationale)


def test_an_unknown_end_state_is_missing(judge):
    expected = {"state": {"refunds": []}}
    assert "end_state()" in judge(EndState(), "ok", expected=expected).error
    assert judge(EndState(), "ok", expected=expected, state_error="locked").error == "locked"


class Configured(Contains):
    def __init__(self):
        super().__init__(criterion="c", text="a")


class Peeking(Configured):
    def _problem(self, found, wanted):
        return None


class Promising(Peeking):
    transcript_only = True


@pytest.mark.parametrize(
    ("check", "promised"),
    [
        (EndState(), True),
        (Configured(), True),
        (Peeking(), False),
        (Promising(), True),
        (clean, False),
        (evaluator("c", transcript_only=True)(len), True),
        (EveryTurn(clean), False),
        (EveryTurn(Configured()), True),
    ],
)
def test_which_evaluators_read_only_the_transcript(check, promised):
    assert specify(check).transcript_only is promised


@pytest.mark.parametrize(("opens_with", "estimate"), [("refund", 0), ("greet", 1)])
def test_an_opening_messages_call_counts_and_a_scripted_one_does_not(
    opens_with, estimate, tmp_path
):
    class Session:
        def start_conversation(self, history):
            return calling(opens_with)

        def ask(self, text):
            return "ok"

    earlier = {
        "role": "assistant",
        "content": "Done.",
        "tool_calls": calling("refund")["tool_calls"],
    }
    inputs = [{"turns": ["a"]}, {"turns": ["b"], "history": [earlier]}]
    result = oloproof.evaluate(
        system=Session,
        dataset=[{"input": given} for given in inputs],
        evaluators=[ToolNotCalled(name="refund")],
        store=tmp_path,
    )
    assert (result.metrics[0].estimate, result.metrics[0].n_observed) == (estimate, 2)
