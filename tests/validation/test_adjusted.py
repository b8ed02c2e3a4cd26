"""What people would have said: the intervals, and the decisions that rest on them."""

import random

import attrs
import numpy as np
import pytest
from judged import SPEC, built, counts, gated, record

from oloproof import stats
from oloproof.stats import melding

OPEN = "INSUFFICIENT_EVIDENCE"
JUDGE_MATTERS = "judge_error_could_change_outcome"
ONLY_FAIL = {"block_on": ["FAIL"]}


def passing(passes, total):
    return [True] * passes + [False] * (total - passes)


def audit(run, on_passes, on_fails, others=()):
    """People's answers on the run's first cases, which the judge passed, and on its last."""
    last = len(run.suites[0].cases) - 1
    answers = dict(enumerate(on_passes)) | {last - n: x for n, x in enumerate(on_fails)}
    return record(others, run, answers)


def decision(*arguments, **settings):
    (found,) = gated(*arguments, **{"judge_errors": "bounded", **settings}).decisions
    return found


def ends(found):
    return found.adjusted.lower, found.adjusted.upper


@pytest.mark.parametrize(
    ("judged", "labels", "basis", "expected"),
    [
        ((830, 1000), counts(132, 18, 6, 44), "corrected", (0.865, 1.0)),
        ((830, 1000), counts(132, 18, 6, 44), "bounded", (0.763, 1.0)),
        ((270, 300), counts(142, 8, 8, 42), "corrected", (0.873, 1.0)),
        ((270, 300), counts(142, 8, 8, 42), "bounded", (0.825, 1.0)),
        ((16, 40), counts(8, 0, 0, 12), "corrected", (0.112, 0.727)),
    ],
)
def test_reference_intervals_and_their_mirrors(judged, labels, basis, expected):
    verdicts = passing(*judged)
    found = decision(built(verdicts), [record(labels)], {"min": 0.5, "judge_errors": basis})
    assert ends(found) == pytest.approx(expected, abs=0.002)
    assert (found.adjusted.basis, found.adjusted.n_labels) == (basis, len(labels))
    assert found.measured.estimate == judged[0] / judged[1]
    flipped = record([(not judge, not people) for judge, people in labels])
    mirror = decision(built([not x for x in verdicts]), [flipped], {"max": 0.5}, judge_errors=basis)
    assert ends(mirror) == pytest.approx([1 - end for end in reversed(ends(found))])


@pytest.mark.parametrize(
    ("judged", "on_passes", "on_fails", "expected"),
    [
        ((249, 300), (82, 83), (11, 17), (0.857, 0.971)),
        ((291, 300), (97, 97), (1, 3), (0.932, 0.998)),
        ((16, 40), (8, 8), (0, 12), (0.201, 0.624)),
    ],
)
def test_reference_audits(judged, on_passes, on_fails, expected):
    run = built(passing(*judged))
    found = decision(run, [audit(run, passing(*on_passes), passing(*on_fails))], {"min": 0.5})
    assert found.adjusted.basis == "audited"
    assert ends(found) == pytest.approx(expected, abs=0.002)


def test_the_reference_difference_and_that_bounded_only_widens():
    run = built([True] * 950 + [False] * 50, [False] * 60 + [True] * 940)
    labels = [record(counts(142, 8, 8, 42))]
    rule = {"kind": "non_inferiority", "margin": 0.02}
    found = decision(run, labels, rule, judge_errors="corrected")
    assert (found.state, ends(found)) == ("PASS", pytest.approx((-0.015, 0.042), abs=0.002))
    better = built([True] * 200, passing(150, 200))
    bounded = decision(better, labels, {"kind": "superiority"})
    corrected = decision(better, labels, {"kind": "superiority"}, judge_errors="corrected")
    assert bounded.adjusted.lower == pytest.approx(bounded.measured.interval.lower, abs=1e-3)
    assert corrected.adjusted.lower > bounded.adjusted.lower
    assert bounded.adjusted.upper > bounded.measured.interval.upper
    never_audited = decision(better, labels, {"kind": "superiority"}, judge_errors="audited")
    assert (never_audited.adjusted, len(never_audited.notes)) == (bounded.adjusted, 2)


def test_clustered_melding_agrees_with_plain_sampling():
    """Units of up to 6 values, some missing, against 400,000 draws of the definition."""
    rng = np.random.default_rng(1)
    units = {(6, 6, 6): 9, (3, 3, 4): 7, (1, 2, 2): 4, (0, 0, 5): 2}
    fails = {(2, 2, 2): 6, (1, 1, 1): 9, (0, 0, 1): 2}

    def drawn_low(found, largest):
        totals, _, sizes = np.array([*found, (0, 0, largest)]).T
        weights = rng.gamma([*found.values(), 1], size=(400_000, len(sizes)))
        return weights @ totals / (weights @ sizes)

    missed = 1 - drawn_low(fails, 2)
    expected = np.quantile((drawn_low(units, 6) - missed) / (1 - missed), 0.025)
    caught = melding.low(stats.Sample(units=fails, value_range=(0, 1), largest=2))
    rates = melding.ClassRates(caught, caught, melding.constant(1), melding.constant(1))
    judged = melding.ends(stats.Sample(units=units, value_range=(0, 1), largest=6))
    assert melding.corrected_rate(judged, rates, 0.025)[0] == pytest.approx(expected, abs=0.002)


def test_a_harsh_judge_cannot_fail_a_good_system_but_still_blocks():
    run = built(passing(810, 1000))
    labels = [record(counts(132, 18, 6, 44))]
    found = decision(run, labels, {"min": 0.85}, **ONLY_FAIL)
    assert (found.state, found.reasons, found.blocks) == (OPEN, (JUDGE_MATTERS,), True)
    assert "it fails only if" in found.explanation
    assert not decision(run, labels, {"min": 0.85}, block_on=[]).blocks
    assert decision(built(passing(600, 1000)), labels, {"min": 0.85}).state == "FAIL"


@pytest.mark.parametrize("rule", [{"min": 0.9}, {"max": 0.1}, {"max_failures": 3}])
def test_an_unvalidated_judge_blocks_where_its_word_would_fail(rule):
    found = decision(built(passing(20, 80)), [], rule, **ONLY_FAIL)
    assert (found.reasons, found.blocks) == (("evaluator_not_validated",), True)
    fine = [False] * 80 if "max" in rule else [True] * 80
    assert not decision(built(fine), [], rule, **ONLY_FAIL).blocks


def test_an_always_pass_judge_gains_nothing():
    run = built([True] * 5000)
    labels = audit(run, passing(93, 100), [])
    lower, upper = ends(decision(run, [labels], {"min": 0.85}))
    alone = stats.clopper_pearson(93, 100, 0.95)
    assert lower <= alone[0] and upper >= alone[1]
    elsewhere = attrs.evolve(run, info=attrs.evolve(run.info, id="run_1"))
    assert decision(elsewhere, [labels], {"min": 0.85}).reasons == ("evaluator_not_validated",)


@pytest.mark.parametrize(
    ("audited", "others", "asked", "basis"),
    [
        (19, 40, "bounded", "bounded"),
        (20, 60, "bounded", "audited"),
        (20, 62, "corrected", "corrected"),
        (20, 200, "audited", "audited"),
        (19, 200, "audited", None),
    ],
)
def test_counts_alone_say_whether_an_audit_decides(audited, others, asked, basis):
    run = built(passing(90, 100))
    labels = audit(run, [True] * audited, [], counts(others // 2, 0, 0, others // 2))
    found = decision(run, [labels], {"min": 0.5}, judge_errors=asked)
    assert (found.adjusted and found.adjusted.basis) == basis
    assert ("audit_needed" in found.reasons) == (basis is None)


def test_asking_for_an_audit_holds_even_where_validation_is_off():
    rule = {"min": 0.5, "judge_errors": "audited"}
    found = decision(built([True] * 50), [], rule, require_validated_evaluators=False)
    assert found.reasons == ("audit_needed",)


def test_a_skipped_label_counts_at_its_worst_for_each_end():
    run = built(passing(90, 100))
    found = {
        x: ends(decision(run, [audit(run, [True] * 30 + [x] * 5, [False] * 3)], {"min": 0.5}))
        for x in (True, False, None)
    }
    assert found[None] == (found[False][0], found[True][1])


def test_an_audit_is_void_once_a_resume_adds_verdicts_that_it_could_not_draw():
    partial = built([True] * 50 + [None] * 50)
    labels = [audit(partial, [True] * 40, [])]
    assert decision(partial, labels, {"min": 0.3}).adjusted.basis == "audited"
    valid = [audit(partial, [False] * 40, [], counts(300, 0, 0, 300))]
    for known in labels, valid:
        found = decision(built([True] * 100), known, {"min": 0.3}, advise=True, **ONLY_FAIL)
        assert (found.reasons, found.blocks) == (("audit_needed",), True)
        assert found.explanation == "the run has gained verdicts since it was audited"
        assert "--sample" in found.advice


@pytest.mark.parametrize(
    ("answers", "state", "basis"),
    [
        ([False] * 40, "FAIL", "audited"),
        ([False] * 10, OPEN, None),
        ([None] * 30 + [True] * 10, OPEN, None),
        ([True] * 40, "PASS", "bounded"),
    ],
)
def test_an_audit_too_small_to_decide_still_cannot_be_outvoted(answers, state, basis):
    run = built([True] * 40)
    labels = [audit(run, answers, [], counts(300, 0, 0, 300))]
    found = decision(run, labels, {"min": 0.8}, **ONLY_FAIL)
    assert (found.state, found.adjusted and found.adjusted.basis) == (state, basis)
    assert found.blocks == (state != "PASS")
    explanations = {
        "PASS": "on what people would say, the whole interval meets the minimum",
        "FAIL": "on what people would say, the whole interval is under the minimum",
        OPEN: "the 10 labels on this run could fail it, and cannot yet decide",
    }
    assert found.explanation == explanations[state]


def test_each_slice_has_its_own_part_of_the_audit():
    run = built([True] * 200, tags=["de", "en"] * 100)
    labels = audit(run, [False, True] * 40, [])
    found = gated(run, [labels], {"min": 0.8, "by": "tag"}).decisions
    assert [(x.state, x.adjusted.n_labels) for x in found] == [("FAIL", 40), ("PASS", 40)]


def test_a_conflict_earns_no_credit_as_a_false_alarm():
    clean = record(counts(70, 0, 0, 50))
    second = [attrs.evolve(x, by="other", people="pass") for x in clean.labels[-10:]]
    disputed = attrs.evolve(clean, labels=(*clean.labels, *second))
    alarms = record(counts(70, 10, 0, 40))
    disputed = attrs.evolve(disputed, metrics=alarms.metrics)
    run = built(passing(240, 300))
    lows = [
        decision(run, [x], {"min": 0.5}, judge_errors="corrected").adjusted.lower
        for x in (disputed, clean, alarms)
    ]
    assert lows[0] <= lows[1] < lows[2]


def test_a_score_must_survive_the_judges_error_to_pass_and_to_fail():
    spec = attrs.evolve(SPEC, score_range=(1, 5))
    labels = [record([(5, 5)] * 20 + [(1, 1)] * 20, spec=spec)]
    run = built([3.0] * 400, spec=spec)
    rate = 0.025 ** (1 / 20)
    own = decision(run, labels, {"min": 1}).measured.interval
    widened = 5 - (5 - own.lower) / rate, 1 + (own.upper - 1) / rate
    found = [decision(run, labels, {"min": limit}) for limit in (2.5, 2.8, 3.2, 3.5)]
    assert ends(found[0]) == pytest.approx(widened)
    assert [x.state for x in found] == ["PASS", OPEN, OPEN, "FAIL"]


def test_a_difference_in_scores_is_widened_on_the_side_that_it_reaches():
    spec = attrs.evolve(SPEC, score_range=(1, 5))
    labels = [record([(5, 5)] * 20 + [(1, 1)] * 20, spec=spec)]
    run = built([4.0] * 100, [3.0] * 100, spec=spec)
    found = decision(run, labels, {"kind": "superiority"})
    own = found.measured.interval
    assert ends(found) == pytest.approx((own.lower, own.upper / (2 * 0.025 ** (1 / 20) - 1)))


def test_a_record_that_contradicts_its_labels_decides_nothing_and_blocks():
    good = record(counts(40, 0, 0, 40))
    merged = attrs.evolve(good, labels=record(counts(40, 0, 30, 40)).labels)
    found = decision(built([True] * 100), [merged], {"min": 0.5}, **ONLY_FAIL)
    assert (found.reasons, found.blocks) == (("evaluator_not_validated",), True)
    assert "contradicts" in found.explanation


@pytest.mark.parametrize("seed", range(12))
def test_nothing_worse_or_unknown_turns_a_blocking_gate_green(seed):
    rng = random.Random(seed)
    truth = [rng.random() < 0.7 for _ in range(120)]
    verdicts = [rng.random() < (0.97 if good else 0.2) for good in truth]
    run = built(verdicts)
    answers = {n: truth[n] for n in rng.sample(range(120), rng.choice([0, 60]))}
    labels = record(counts(60, 2, 8, 32), run if answers else None, answers)
    settings = {
        "judge_errors": rng.choice(["bounded", "corrected", "audited"]),
        "block_on": rng.choice([["FAIL"], ["FAIL", OPEN]]),
    }
    found = decision(run, [labels], {"min": 0.5}, **settings)
    edge = found.adjusted.upper if found.adjusted else found.measured.interval.upper
    rule = {"min": min(edge + 1e-4, 1)}
    assert gated(run, [labels], rule, **settings).gate.exit_code
    for value in False, None:
        for index in verdicts.index(True), verdicts.index(False):
            worse = built([*verdicts[:index], value, *verdicts[index + 1 :]])
            assert gated(worse, [labels], rule, **settings).gate.exit_code
    if answers:
        skipped = record(counts(60, 2, 8, 32), run, answers | {truth.index(False): None})
        assert gated(run, [skipped], rule, **settings).gate.exit_code
    if not (answers and settings["judge_errors"] == "bounded"):
        assert gated(run, [], rule, **settings).gate.exit_code


def test_an_audit_is_clustered_by_group_unless_the_claim_is_about_these_cases():
    alone = built([True] * 60)
    (suite,) = alone.suites
    cases = tuple(attrs.evolve(case, group_id=str(n % 6)) for n, case in enumerate(suite.cases))
    grouped = attrs.evolve(alone, suites=(attrs.evolve(suite, cases=cases),))
    labels = [audit(alone, [True] * 60, [])]
    rule = {"min": 0.8}
    assert decision(grouped, labels, rule).adjusted.lower == pytest.approx(0.025 ** (1 / 6))
    on_these = decision(grouped, labels, rule, population="dataset")
    assert (on_these.state, on_these.adjusted) == ("PASS", decision(alone, labels, rule).adjusted)
