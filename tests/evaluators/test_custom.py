"""Evaluators of the user's own, those that extend ours, and EveryTurn around them."""

import dataclasses
import sys

import numpy
import pytest

import oloproof
from oloproof.evaluators import (
    NOT_APPLICABLE,
    Contains,
    ConversationCompleted,
    Evaluator,
    EveryTurn,
    Regex,
    ToolCalled,
    Verdict,
    evaluator,
)


def fails():
    raise AssertionError("too long")


@pytest.mark.parametrize(
    ("give", "score_range", "word"),
    [
        (lambda: numpy.bool_(True), None, "pass"),
        (lambda: Verdict(False, rationale="no"), None, "fail"),
        (lambda: Verdict(None), None, "missing"),
        (fails, None, "fail"),
        (fails, (0, 1), "0"),
        (fails, (1, 5), "missing"),
        (lambda: 1, None, "missing"),
        (lambda: [True], None, "missing"),
        (lambda: numpy.float32(2.5), (1, 5), "2.5"),
        (lambda: float("inf"), (1, 5), "missing"),
        (lambda: "3", (1, 5), "missing"),
        (sys.exit, None, "missing"),
        (pytest.skip, None, "missing"),
    ],
)
def test_what_an_evaluator_may_return(judge, give, score_range, word):
    assert judge(evaluator("c", score_range=score_range)(lambda subject: give()), "a").word == word


def test_a_forgotten_return_is_named(judge):
    assert "is a `return` missing?" in judge(evaluator("c")(lambda subject: None), "a").error


def test_the_decorator_without_its_brackets_says_how_to_write_it():
    with pytest.raises(oloproof.OloproofError, match=r'@evaluator\(criterion="polite"\)'):
        evaluator(len)


@dataclasses.dataclass
class Says(Contains):
    word: str = "a"

    def __post_init__(self):
        super().__init__(criterion="says", text=self.word)


@dataclasses.dataclass
class Finished(ConversationCompleted):
    def __post_init__(self):
        super().__init__(criterion="finished")


class Named(Contains):
    criterion = "named"

    def __init__(self, criterion=None, scope=None):
        super().__init__(criterion=criterion, scope=scope, text="a")


class WholeMatch(Regex):
    def evaluate(self, subject):
        return self.pattern.fullmatch(subject.output["answer"]) is not None


class Unconditional(ToolCalled):
    type_name = "unconditional"

    def evaluate(self, subject):
        return self.arguments == {}


@pytest.mark.parametrize(
    ("make", "criterion"),
    [
        (Says, "says"),
        (Finished, "finished"),
        (Named, "named"),
        (lambda: WholeMatch(criterion="whole", pattern="a+"), "whole"),
        (lambda: Unconditional(name="refund", criterion=""), "unconditional"),
    ],
)
def test_a_built_in_check_can_be_extended(judge, make, criterion):
    found = judge(make(), "aa")
    assert (found.criterion, found.word) == (criterion, "pass")


class Tone(Evaluator):
    criterion = "tone"
    labels = ("warm", "rude")

    def __init__(self, *, passing):
        self.passing = passing

    def evaluate(self, subject):
        return subject.output["answer"]


def test_only_a_declared_label_is_a_value(judge):
    assert judge(Tone(passing=["warm"]), "warm").passed
    assert "not one of warm, rude" in judge(Tone(passing=["warm"]), "kind").error


def test_every_turn(judge):
    @evaluator("a", scope="turn")
    async def starts_with_a(subject):
        return NOT_APPLICABLE if subject.turn.answer == "-" else subject.turn.answer[0] == "a"

    check = EveryTurn(starts_with_a)
    assert judge(check, "a", "-", "ab", "-").word == "pass"
    assert judge(check, "a", "").error.startswith("turn 2: IndexError")
    assert judge(check, "a", "", "b").word == "fail"
    assert judge(check, "a", truncated=True).error == "turn 2: the turn was not answered"
    assert judge(check, "-").word == "not applicable"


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


@pytest.mark.parametrize(
    "make",
    [
        lambda: Tone(passing=["kind"]),
        lambda: evaluator("c", scope="turns")(len),
        lambda: evaluator("c", score_range=(5, 1))(len),
        lambda: evaluator("c.pass^2")(len),
        lambda: EveryTurn(evaluator("c", score_range=(0, 1))(len)),
    ],
)
def test_bad_arguments(judge, make):
    with pytest.raises(oloproof.OloproofError):
        judge(make(), "a")
