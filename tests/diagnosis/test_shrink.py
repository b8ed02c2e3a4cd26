import collections
import itertools
import random

import pytest

from oloproof.diagnosis.shrink import shrink
from oloproof.model.case import Case, Judgment, Recording, Trial
from oloproof.model.conversation import Conversation, Turn
from oloproof.model.diagnosis import FailureGroup, FailureKind


def script(length):
    numbers = range(1, length + 1)
    return Case(
        id="long",
        input={"turns": [f"m{n}" for n in numbers], "locale": "de"},
        expected={"turns": [f"r{n}" for n in numbers], "tool": "refund"},
    )


class Application:
    """`judge(messages)` gives the judgments of a script, or the error that ends it."""

    def __init__(self, judge):
        self.judge = judge
        self.played = collections.Counter()

    def __call__(self, case):
        self.played[tuple(case.script)] += 1
        found = self.judge(case.script)
        recording = found if isinstance(found, Recording) else Recording()
        judgments = () if found is recording else tuple(found)
        return Trial(
            suite="s", system="new", case_id=case.id, recording=recording, judgments=judgments
        )


def verdict(passed, turn=None, reason="forgot the order", criterion="good"):
    return Judgment(criterion=criterion, turn=turn, passed=passed, rationale=reason)


def needing(*needed):
    return lambda messages: [verdict(not {f"m{n}" for n in needed} <= set(messages))]


def on_turn_9_after_3(messages):
    for position, message in enumerate(messages, 1):
        yield verdict(message != "m9" or "m3" not in messages, position)


def shrunk(judge, baseline=None, *, length=12, turn=None, first=None, **group):
    case, candidate = script(length), Application(judge)
    before = baseline and Application(baseline)
    fields = {"criterion": "good", "cause": "forgot the order", **group}
    group = FailureGroup(suite="s", system="new", turn=turn, trials=(), **fields)
    found = shrink(case, Application(first or judge)(case), group, candidate, before)
    plays = candidate.played.total() + (before.played.total() if before else 0)
    assert plays <= 50
    assert found is None or found.plays == plays
    return found


def test_turns_3_and_9_of_12_are_found_with_their_own_references():
    found = shrunk(on_turn_9_after_3, needing(99), turn=9)
    assert (found.turn_numbers, found.note) == ((3, 9), "")
    assert found.case.input == {"turns": ["m3", "m9"], "locale": "de"}
    assert found.case.expected == {"turns": ["r3", "r9"], "tool": "refund"}
    assert found.plays <= 40


def test_any_two_of_12_turns_are_found_in_40_plays():
    for pair in itertools.combinations(range(1, 13), 2):
        found = shrunk(needing(*pair), needing(99))
        assert found.turn_numbers == pair
        assert found.plays <= 40


def test_without_a_baseline_it_says_what_may_be_lost():
    assert "may no longer ask for what is expected" in shrunk(needing(3, 9)).note


def test_a_script_that_the_baseline_fails_too_does_not_count():
    def needs_turn_5(messages):
        return [verdict(True), verdict("m5" in messages, criterion="refunded")]

    assert shrunk(needing(3, 9), needs_turn_5).turn_numbers == (3, 5, 9)
    assert shrunk(needing(3, 9), needing()) is None
    assert shrunk(needing(3, 9), lambda _: [Judgment(criterion="good", excluded=True)]) is None


def test_a_failure_for_another_reason_does_not_count():
    def judge(messages):
        if "m1" not in messages:
            return [verdict(False, reason="the user is not signed in")]
        return needing(9)(messages)

    assert shrunk(judge).turn_numbers == (1, 9)


@pytest.mark.parametrize("lucky_plays", [1, 2])
def test_a_lucky_play_shrinks_nothing(lucky_plays):
    seen = collections.Counter()

    def judge(messages):
        seen[tuple(messages)] += 1
        return [verdict(seen[tuple(messages)] > lucky_plays)]

    assert shrunk(judge, first=needing()) is None


def test_a_failure_that_comes_by_chance_is_seldom_reported():
    rng = random.Random(0)
    found = [shrunk(lambda _: [verdict(rng.random() > 0.2)], first=needing()) for _ in range(100)]
    assert sum(map(bool, found)) <= 15


def test_a_search_that_runs_out_of_plays_gives_its_best_and_says_so():
    needed = range(1, 200, 20)
    found = shrunk(needing(*needed), needing(999), length=200)
    assert set(needed) <= set(found.turn_numbers)
    assert "A shorter one may exist" in found.note


def test_a_crash_is_shrunk_to_the_turn_that_raised_and_what_it_needs():
    def judge(messages):
        if not {"m2", "m7"} <= set(messages):
            return []
        turns = (Turn(index=1, answer="ok"),) * messages.index("m7")
        conversation = Conversation(turns=turns, declared_turns=len(messages), truncated=True)
        return Recording(error=f"KeyError: {len(messages)}", conversation=conversation)

    found = shrunk(judge, lambda _: [], turn=7, criterion=None, kind=FailureKind.CRASHED)
    assert (found.turn_numbers, found.criterion) == ((2, 7), None)
