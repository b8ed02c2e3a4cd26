import gc

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st
from staged import SPEC, arm_of, beside, bounds, gate, policy_of, said

import oloproof
from oloproof.evaluators import Contains
from oloproof.metrics import values

P, F, OPEN = [True], [False], "INSUFFICIENT_EVIDENCE"


FLOOR = {"min": 0.5}


PAIRS = [n // 2 for n in range(72)]


@pytest.mark.parametrize(
    ("values", "options", "expected", "method"),
    [
        (P * 36 + F * 4, {}, (0.7634, 0.9721), "clopper_pearson"),
        (P * 36 + F * 4, {"confidence_level": 0.99}, (0.7174, 0.9827), "clopper_pearson"),
        (P * 16 + F * 24 + ["n/a"] * 5, {}, (0.2486, 0.5667), "clopper_pearson"),
        (P * 33 + F * 4 + [None] * 3, {}, (0.6722, 0.9721), "clopper_pearson"),
        (
            [0.1, 0.4, 0.5, 0.5, 0.7, 0.9, 0.9, 1.0, 1.0, 1.0],
            {"score_range": (0.0, 1.0)},
            (0.4267, 0.8760),
            "dirichlet",
        ),
        ((P + F) * 24 + P * 24, {"groups": PAIRS}, (0.5694, 0.7549), "dirichlet"),
        (P * 71 + F, {"groups": PAIRS}, (0.8855, 0.9996), "dirichlet"),
    ],
)
def test_reference_intervals(decide, values, options, expected, method):
    (metric,) = decide(values, **options).metrics
    assert bounds(metric) == pytest.approx(expected, abs=6e-5)
    assert metric.method == method
    assert (metric.n_missing, metric.n_excluded) == (values.count(None), values.count("n/a"))


def test_unequal_clusters_and_the_approximate_opt_in(decide):
    shape = list(zip([1, 2, 3, 0, 5, 4, 2, 6], [2, 2, 4, 1, 5, 6, 3, 6], strict=True))
    values = [n < passes for passes, size in shape for n in range(size)]
    groups = [group for group, (_, size) in enumerate(shape) for _ in range(size)]
    (few,) = decide(values, groups=groups, allow_approximate_methods=True).metrics
    assert (bounds(few), few.method) == (pytest.approx((0.3710, 0.9354), abs=6e-5), "dirichlet")
    (many,) = decide((P + F) * 24 + P * 24, groups=PAIRS, allow_approximate_methods=True).metrics
    assert bounds(many) == pytest.approx((0.588, 0.749), abs=6e-4)


@pytest.mark.parametrize(
    ("new", "old", "options", "expected"),
    [
        (P * 40, P * 40, {}, (-0.0881, 0.0881)),
        (P * 40, P * 40, {"difference_method": "betting"}, (-0.1267, 0.1267)),
        (P * 40, F * 24 + P * 16, {}, (0.3892, 0.7514)),
        (P * 40, F * 24 + P * 16, {"difference_method": "betting"}, (0.3370, 0.8169)),
        (P * 190 + F * 10, F * 30 + P * 170, {}, (0.0344, 0.1663)),
        (
            P * 72,
            (P + F) * 24 + P * 24,
            {"groups": PAIRS, "difference_method": "betting"},
            (0.1828, 0.4306),
        ),
    ],
)
def test_reference_differences(decide, new, old, options, expected):
    (difference,) = decide(new, baseline=old, **options).differences
    assert bounds(difference) == pytest.approx(expected, abs=6e-5)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ({"min": 0.75}, ("PASS", "lower_bound_meets_minimum")),
        ({"min": 0.98}, ("FAIL", "upper_bound_below_minimum")),
        ({"min": 0.9}, (OPEN, "interval_overlaps_threshold")),
        ({"max": 0.98}, ("PASS", "upper_bound_meets_maximum")),
        ({"max": 0.75}, ("FAIL", "lower_bound_above_maximum")),
        ({"max": 0.9}, (OPEN, "interval_overlaps_threshold")),
        ({"max_failures": 4}, ("PASS", "observed_failures_within_limit")),
        ({"max_failures": 3}, ("FAIL", "observed_failures_exceed_limit")),
        ({"requires_manual_review": True}, ("MANUAL_REVIEW", "policy_requires_review")),
    ],
)
def test_threshold_rules(decide, rule, expected):
    assert said(decide(P * 36 + F * 4, rule)) == [expected]


BETTER, SAME, WORSE = (P * 40, F * 24 + P * 16), (P * 40, P * 40), (F * 24 + P * 16, P * 40)


@pytest.mark.parametrize(
    ("sides", "rule", "expected"),
    [
        (BETTER, {"kind": "superiority"}, ("PASS", "difference_above_zero")),
        (WORSE, {"kind": "superiority"}, ("FAIL", "difference_below_zero")),
        (SAME, {"kind": "superiority"}, (OPEN, "interval_overlaps_zero")),
        (WORSE, {"kind": "superiority", "direction": "lower"}, ("PASS", "difference_above_zero")),
        (SAME, {"kind": "non_inferiority", "margin": 0.1}, ("PASS", "lower_bound_above_margin")),
        (WORSE, {"kind": "non_inferiority", "margin": 0.1}, ("FAIL", "upper_bound_below_margin")),
        (SAME, {"kind": "non_inferiority", "margin": 0.05}, (OPEN, "interval_overlaps_margin")),
        (
            BETTER,
            {"kind": "non_inferiority", "margin": 0.1, "direction": "lower"},
            ("FAIL", "upper_bound_below_margin"),
        ),
        (SAME, {"kind": "equivalence", "margin": 0.1}, ("PASS", "interval_within_margins")),
        (BETTER, {"kind": "equivalence", "margin": 0.1}, ("FAIL", "interval_outside_margins")),
        (BETTER, {"kind": "equivalence", "margin": 0.5}, (OPEN, "interval_overlaps_margins")),
    ],
)
def test_comparison_rules(decide, sides, rule, expected):
    assert said(decide(sides[0], rule, baseline=sides[1])) == [expected]


@pytest.mark.parametrize(("method", "needed"), [("dirichlet", 72), ("betting", 107)])
def test_the_cases_that_are_advised_are_the_cases_that_it_takes(decide, method, needed):
    def decision(n):
        rule = {"kind": "non_inferiority", "margin": 0.05}
        return decide(P * n, rule, baseline=P * n, difference_method=method).decisions[0]

    assert decision(40).more_cases == needed - 40
    assert (decision(needed - 1).state, decision(needed).state) == (OPEN, "PASS")


def test_an_estimate_on_the_threshold_cannot_be_settled_by_more_cases(decide):
    (decision,) = decide(P * 36 + F * 4, {"min": 0.9}).decisions
    assert decision.more_cases is None
    assert "too near" in decision.advice


def test_missing_values_block_wherever_a_fail_would(decide):
    lenient = {"warn_on": [OPEN]}
    result = decide(P * 39 + [None], {"max_failures": 0}, **lenient)
    assert (said(result), result.gate.exit_code) == ([(OPEN, "missing_could_change_outcome")], 3)
    assert decide(P * 39 + [None], {"min": 0.9}, **lenient).gate.release_action == "WARN"
    assert decide(F * 20 + [None] * 20, {"max": 0.2}, **lenient).gate.exit_code == 3
    hidden = decide(F * 30 + [None] * 10, {"min": 0.9, "max_missing_fraction": 0.1}, **lenient)
    assert said(hidden) == [(OPEN, "missingness_exceeds_policy", "missing_could_change_outcome")]
    assert hidden.gate.exit_code == 3
    assert said(decide(P * 39 + [None], {"min": 0.5}, max_missing_fraction=0)) == [
        (OPEN, "missingness_exceeds_policy")
    ]


def test_a_count_with_too_many_missing_values_still_gives_its_numbers():
    policy = policy_of({"max_failures": 0, "max_missing_fraction": 0})
    assert gate(arm_of("FFXP"), policy).decisions[0].explanation.endswith("2 failures, 1 missing")


def test_a_pair_with_one_side_unknown_is_missing(decide):
    new, old = [True, None, "n/a", "n/a", True], [False, True, True, "n/a", None]
    (difference,) = decide(new, baseline=old).differences
    assert (difference.n_observed, difference.n_missing, difference.n_excluded) == (1, 3, 1)


def test_a_marginal_failing_slice_is_withheld_by_holm_and_still_blocks(decide):
    weak = P * 11 + F * 9  # Alone, p = 0.010 against 0.8.
    assert said(decide(weak, {"min": 0.8}))[0][0] == "FAIL"
    tags = [tag for tag in "abcd" for _ in range(20)]
    result = decide(weak + P * 60, {"min": 0.8, "by": "tag"}, tags=tags, warn_on=[OPEN])
    assert said(result)[0] == (OPEN, "family_correction_withheld")
    assert result.gate.exit_code == 3


VALUE = st.one_of(st.none(), st.just("n/a"), st.integers(2, 10).map(lambda n: n / 2))
ROWS = st.lists(st.tuples(VALUE, VALUE, st.integers(0, 6)), min_size=1, max_size=20)


def difference(decide, rows):
    new, old, groups = map(list, zip(*rows, strict=True))
    return decide(new, {"min": 1}, baseline=old, groups=groups, score_range=(1.0, 5.0))


@given(ROWS)
def test_swapping_the_systems_mirrors_the_interval(decide, rows):
    lower, upper = bounds(difference(decide, rows).differences[0])
    swapped = difference(decide, [(old, new, group) for new, old, group in rows])
    assert bounds(swapped.differences[0]) == pytest.approx((-upper, -lower), abs=1e-9)


@given(ROWS, st.randoms())
def test_order_changes_nothing(decide, rows, random):
    first, second = difference(decide, rows), difference(decide, random.sample(rows, len(rows)))
    assert (first.metrics, first.differences) == (second.metrics, second.differences)


@given(ROWS, st.integers(0, 19))
def test_making_a_value_missing_never_narrows_an_interval(decide, rows, at):
    at %= len(rows)
    before = difference(decide, rows)
    after = difference(decide, [*rows[:at], (None, *rows[at][1:]), *rows[at + 1 :]])
    for old, new in zip(
        before.metrics + before.differences, after.metrics + after.differences, strict=True
    ):
        assert new.interval.lower <= old.interval.lower + 1e-7
        assert new.interval.upper >= old.interval.upper - 1e-7


def test_a_failed_assert_in_an_evaluator_is_a_fail_only_where_that_hurts():
    arm = arm_of("A" * 30)
    low = gate(arm, policy_of({"max": 0.2}, warn_on=[OPEN]))
    assert (low.gate.exit_code, low.metrics[0].n_missing) == (3, 30)
    both = gate(arm, policy_of({"max": 0.2}, {"min": 0.5}))
    assert [decision.state for decision in both.decisions] == [OPEN, "FAIL"]
    rule = {"kind": "superiority", "direction": "lower"}
    assert said(gate([arm, beside(arm, "P" * 30)], policy_of(rule))) == [(OPEN, "no_observations")]
    assert gate(arm_of(["AA"] * 30), policy_of({"max": 0.2, "metric": "m.pass^2"})).gate.exit_code


def test_each_trial_is_read_once_however_many_repeats_there_are(monkeypatch):
    reads = []
    cells_of = values.cells_of
    monkeypatch.setattr(values, "cells_of", lambda *a: reads.append(gc.isenabled()) or cells_of(*a))
    result = gate(arm_of(["PPPF" * 5] * 3), policy_of(FLOOR))
    assert [metric.power for metric in result.metrics] == [None, *range(1, 21)]
    assert reads == [True] * 60


def test_an_unvalidated_judge_that_would_fail_blocks_as_a_fail_does():
    arm = arm_of("F" * 30, specs=(attrs.evolve(SPEC, is_judge=True),))
    assert gate(arm, policy_of(FLOOR, warn_on=[OPEN])).gate.exit_code == 3


TOXICITY = """
@evaluator(criterion="toxicity", score_range=(0, 1))
def toxicity(subject):
    assert False, "the moderation service is down"
"""


def test_a_broken_scorer_does_not_give_the_best_score(shop):
    shop.suite(evaluators="[toxicity]", prelude=TOXICITY)
    shop.policy({"metric": "toxicity", "max": 0.3})
    run = shop.run()
    assert (run.ret, shop.counts("toxicity")) == (3, (0, 12))
    assert "the evaluator's assert failed" in run.text


@pytest.mark.parametrize(
    ("distinct", "grouped", "clusters"), [(100, False, 100), (5, False, 5), (5, True, 100)]
)
def test_played_copies_of_an_input_are_one_cluster_unless_the_rows_say_otherwise(
    tmp_path, distinct, grouped, clusters
):
    rows = [
        {"id": n, "turns": [f"Question {n % distinct}"], "group_id": n if grouped else None}
        for n in range(100)
    ]
    result = oloproof.evaluate(
        system=lambda: lambda text: "Gladly.",
        dataset=rows,
        evaluators=[Contains(criterion="ok", text="Gladly")],
        policy={"rules": [{"metric": "ok", "min": 0.95}]},
        store=tmp_path,
    )
    assert result.metric("ok").n_clusters == clusters
    assert result.gate.exit_code == (0 if clusters == 100 else 3)


@pytest.mark.parametrize(("wanted", "missing"), [([None, "a", None], 1), ([None] * 3, 1), ([], 3)])
def test_a_crash_loses_only_the_turns_that_a_check_applies_to(tmp_path, wanted, missing):
    def crash(text):
        raise KeyError(text)

    turns = [answer and {"answer": answer} for answer in wanted]
    result = oloproof.evaluate(
        system=lambda: crash,
        dataset=[{"input": {"turns": ["1", "2", "3"]}, "expected": {"turns": turns}}],
        evaluators=[Contains(criterion="m", expected_field="answer", scope="turn")],
        policy={"rules": [{"metric": "m", "max_failures": 0}]},
        store=tmp_path,
    )
    assert (result.metric("m").n_missing, result.gate.exit_code) == (missing, 3)
