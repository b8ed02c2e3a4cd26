"""What an undecided judged rule says to do. The benchmarks measure how often it works."""

import re

import attrs
import pytest
from judged import SPEC, built, counts, gated, record

HARSH = counts(both=132, only_people=18, only_judge=6, neither=44)


def passing(passes, total):
    return [True] * passes + [False] * (total - passes)


def decision(*arguments, **settings):
    (found,) = gated(*arguments, **settings).decisions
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
    assert size < 300
    assert decision(run, more, {"min": 0.85, "where": {"tag": "de"}}).state == "PASS"


@pytest.mark.parametrize("limit", [2.85, 3.15])
def test_a_score_judge_gets_advice_on_either_side(limit):
    spec = attrs.evolve(SPEC, score_range=(1, 5))
    labels = [record([(5, 5)] * 20 + [(1, 1)] * 20, spec=spec)]
    found = decision(built([3.0] * 600, spec=spec), labels, {"min": limit})
    assert f"it would {'PASS' if limit < 3 else 'FAIL'}" in found.advice
