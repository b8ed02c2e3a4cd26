"""What an undecided judged rule says to do. The benchmarks measure how often it works."""

import re

import attrs
import pytest
from judged import SPEC, built, counts, gated, judge, record

import oloproof

HARSH = counts(both=132, only_people=18, only_judge=6, neither=44)


def passing(passes, total):
    return [True] * passes + [False] * (total - passes)


def decision(*arguments, **settings):
    (found,) = gated(*arguments, advise=True, **{"judge_errors": "bounded", **settings}).decisions
    return found


def sample_size(found):
    return int(re.search(r"--sample (\d+)", found.advice)[1])


def test_a_harsh_judge_gets_an_audit_that_settles_it_or_a_better_judge():
    run = built(passing(827, 1000))
    found = decision(run, [record(HARSH)], {"min": 0.85})
    assert "labels on this run; at this rate it would PASS" in found.advice
    assert "fewer false alarms: this one raises them on 12%" in found.advice
    size = sample_size(found)
    assert 67 <= size <= 200
    passes = round(size * 0.827)
    answers = dict.fromkeys(range(passes), True)
    answers |= {999 - n: n % 3 > 0 for n in range(size - passes)}
    after = decision(run, [record(HARSH, run, answers)], {"min": 0.85})
    assert (after.state, after.adjusted.basis) == ("PASS", "audited")


def test_cases_are_advised_where_they_are_what_is_lacking():
    labels = [record(counts(200, 0, 0, 200))]
    found = decision(built([True] * 25), labels, {"min": 0.9})
    assert "--sample" not in found.advice
    assert 12 <= found.more_cases <= 35
    assert decision(built([True] * (25 + found.more_cases)), labels, {"min": 0.9}).state == "PASS"


def test_a_comparison_is_never_sent_to_an_audit():
    run = built(passing(290, 300), [False] * 10 + [True] * 290)
    rule = {"kind": "non_inferiority", "margin": 0.04}
    found = decision(run, [record(counts(10, 0, 0, 10))], rule)
    assert found.reasons == ("judge_error_could_change_outcome",)
    assert "more labels on any run" in found.advice
    half = sample_size(found) // 2
    assert decision(run, [record(counts(half, 0, 0, half))], rule).state == "PASS"


def test_a_rule_near_its_limit_is_asked_for_the_cases_that_settle_it_either_way():
    run = built(passing(40, 45), [False] * 3 + [True] * 42)
    rule = {"kind": "non_inferiority", "margin": 0.1}
    found = decision(run, [record(counts(146, 4, 4, 46))], rule)
    assert 300 <= found.more_cases <= 600


def test_a_judge_that_is_nearly_valid_is_told_how_many_labels_it_lacks():
    run = built([True] * 100, [True] * 100)
    rule = {"kind": "non_inferiority", "margin": 0.2}
    found = decision(run, [record(counts(8, 0, 0, 2))], rule)
    assert found.advice.startswith("add about 15 more labels and validate the judge again")
    assert decision(run, [record(counts(20, 0, 0, 5))], rule).state == "PASS"


def test_a_system_at_its_limit_is_told_so():
    run = built(passing(170, 200))
    labels = record((), run, {n: n < 170 for n in range(200)})
    assert decision(run, [labels], {"min": 0.85}).advice.startswith("improve the system")


def test_skipped_labels_come_first():
    run = built([True] * 200)
    labels = record((), run, {n: None if n < 20 else True for n in range(80)})
    assert decision(run, [labels], {"min": 0.85}).advice.startswith("label the 20 that")


def test_a_slice_asks_for_a_sample_large_enough_to_hold_its_part():
    run = built([True] * 400, tags=["de", "en", "en", "en"] * 100)
    labels = [record((), run, dict.fromkeys(range(40), True))]
    found = decision(run, labels, {"min": 0.85, "where": {"tag": "de"}})
    size = sample_size(found)
    more = [record((), run, dict.fromkeys(range(size), True))]
    assert size == 8 * 40
    assert decision(run, more, {"min": 0.85, "where": {"tag": "de"}}).state == "PASS"


@pytest.mark.parametrize("limit", [2.85, 3.15])
def test_a_score_judge_gets_advice_on_either_side(limit):
    spec = attrs.evolve(SPEC, score_range=(1, 5))
    labels = [record([(5, 5)] * 20 + [(1, 1)] * 20, spec=spec)]
    found = decision(built([3.0] * 600, spec=spec), labels, {"min": limit})
    assert ("it would PASS" if limit < 3 else "improve the system") in found.advice
    assert "FAIL" not in found.advice


def test_by_default_both_ways_on_are_named_and_the_labels_asked_for_are_enough():
    run = built([True] * 200)
    found = decision(run, [record(counts(50, 0, 0, 50))], {"min": 0.9}, judge_errors=None)
    assert "judge_errors: bounded" in found.advice
    assert "no new kind of failure" in found.advice
    size = sample_size(found)
    assert size <= 70
    labels = [record((), run, dict.fromkeys(range(size), True))]
    assert decision(run, labels, {"min": 0.9}, judge_errors=None).state == "PASS"


def test_a_judge_that_is_known_to_be_harsh_sends_nobody_to_fix_the_system():
    run = built(passing(810, 1000))
    assert decision(run, [], {"min": 0.85}, judge_errors=None).advice.startswith("improve")
    found = decision(run, [record(HARSH)], {"min": 0.85}, judge_errors=None)
    assert found.advice.startswith("label about")


def test_a_run_too_small_for_any_audit_is_told_to_grow():
    found = decision(built([True] * 25), [], {"min": 0.9}, judge_errors=None)
    assert (found.more_cases >= 11, "labels on that run" in found.advice) == (True, True)


@pytest.mark.parametrize(
    "rule",
    [
        {"min": 0.9},
        {"min": 0.55},
        {"max": 0.1},
        {"max_failures": 0},
        {"max_regressions": 0},
        {"kind": "superiority"},
        {"kind": "equivalence", "margin": 0.1},
        {"requires_manual_review": True},
    ],
)
@pytest.mark.parametrize("checked", [True, False])
def test_whatever_is_not_a_pass_has_a_short_step_that_does_not_lead_to_a_fail(rule, checked):
    run = built(passing(50, 100), [True] * 100)
    settings = {"require_validated_evaluators": checked, "judge_errors": None}
    found = decision(run, [], rule, **settings)
    assert found.state != "PASS"
    assert 1 <= len(found.advice.splitlines()) <= 6
    assert not found.advice.startswith("add about")


def test_advice_quotes_no_error_text():
    def crash(text):
        raise KeyError("ann@example.com")

    result = oloproof.evaluate(
        system=lambda: crash,
        dataset=[{"turns": [f"Question {n}", "And then?"]} for n in range(3)],
        evaluators=[judge("Does {{ outputs }} answer {{ inputs }}?")],
        policy={"rules": [{"metric": "good", "min": 0.5}]},
    )
    assert "in 3 conversations (3 x KeyError)" in result.decisions[0].advice
