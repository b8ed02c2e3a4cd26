import random

import attrs
import pytest
from staged import (
    JUDGE,
    SPEC,
    arm_of,
    beside,
    bounds,
    gate,
    n_played,
    play,
    policy_of,
    regate,
    said,
    turn_arm_of,
    validation,
)

from oloproof import stats
from oloproof.gate.stopping import play_order
from oloproof.model.run import Stopping

OPEN = "INSUFFICIENT_EVIDENCE"
MARGIN = {"kind": "non_inferiority", "margin": 0.05}


def early(*rules, **settings):
    return policy_of(*rules, stop_early=True, **settings)


def drawn(n, rate, seed=0, trials=1):
    draw = random.Random(seed).random
    return ["".join("PF"[draw() >= rate] for _ in range(trials)) for _ in range(n)]


def tagged(tags):
    return {f"c{n}": {"metadata": {"tag": tag}} for n, tag in enumerate(tags)}


@pytest.mark.parametrize(
    ("letter", "rule", "stop", "state"),
    [
        ("P", {"min": 0.8}, 28, "PASS"),
        ("P", {"min": 0.9}, 60, "PASS"),
        ("F", {"min": 0.8}, 4, "FAIL"),
        ("F", {"max": 0.2}, 28, "PASS"),
        ("P", {"max": 0.2}, 4, "FAIL"),
    ],
)
def test_reference_stopping_points(letter, rule, stop, state):
    result = play(arm_of(letter * 200), early(rule))
    (decision,) = result.decisions
    assert (n_played(result), decision.state) == (stop, state)
    assert (decision.measured.n_observed, decision.measured.n_missing) == (stop, 0)
    assert len(result.not_reached) == 200 - stop
    assert f"That saved {200 - stop} " in result.notes[0]


@pytest.mark.parametrize("baseline", ["live", "stored", "stored with three trials"])
def test_pairs_that_do_not_differ_settle_a_margin_at_the_reference_point(baseline):
    new = arm_of("P" * 200)
    if baseline == "live":
        result = play([new, beside(new, "P" * 200)], early(MARGIN))
    else:
        result = play(new, early(MARGIN), arm_of(["PPP" if "three" in baseline else "P"] * 200))
    assert (result.run.stopping.reached, result.gate.exit_code) == ({"s": 124}, 0)
    assert (result.differences[0].n_observed, result.differences[0].n_missing) == (124, 0)
    assert [metric.n_missing for metric in result.metrics] == [0] * len(result.metrics)


@pytest.mark.parametrize(
    ("units", "largest", "expected"),
    [
        ({(1.0, 1.0, 1): 57, (0.0, 0.0, 1): 3}, 1, (0.805, 0.998)),
        ({(1.0, 1.0, 2): 24, (2.0, 2.0, 2): 12}, 2, (0.534, 0.803)),
    ],
)
def test_reference_intervals(units, largest, expected):
    sample = stats.Sample(units=units, value_range=(0, 1), largest=largest)
    found = stats.anytime(sample, 0.0125)
    assert found == pytest.approx(expected, abs=6e-4)
    assert stats.anytime_probability(sample, found[0], "lower") == pytest.approx(0.0125)
    assert stats.anytime_probability(sample, found[1], "upper") == pytest.approx(0.0125)


def test_a_run_that_did_not_stop_has_half_of_the_error_left():
    result = play(arm_of("P" * 36 + "F" * 4), early({"min": 0.9}))
    assert (result.run.stopping.reached, result.notes) == ({}, ())
    assert bounds(result.metrics[0]) == pytest.approx(stats.clopper_pearson(36, 40, 0.975))


def test_a_stop_at_the_last_unit_is_no_stop():
    assert play(arm_of("P" * 28), early({"min": 0.8})).run.status == "complete"


def random_setting(seed):
    """A run and a rule of any kind that can stop, with clusters, slices and missing values."""
    chance = random.Random(seed)
    rate = chance.choice([0.4, 0.8, 0.97])
    trials = chance.choice([1, 1, 3])

    def results(trials):
        letters = chance.choices("PFXN", [rate, 1 - rate, 0.01, 0.02], k=150 * trials)
        return ["".join(letters[n::150]) for n in range(150)]

    rows = {
        f"c{n}": {"metadata": {"tag": chance.choice("ab")}, "group_id": chance.choice([None, "g"])}
        for n in range(150)
    }
    for n, row in enumerate(rows.values()):
        row["group_id"] = f"g{n // 3}" if row["group_id"] else None
    rule = chance.choice(
        [
            {"min": 0.6},
            {"max": 0.7},
            {"min": 0.5, "metric": "m.pass^2" if trials > 1 else "m"},
            {"kind": "non_inferiority", "margin": 0.4},
            {"kind": "equivalence", "margin": 0.5},
            {"kind": "non_inferiority", "margin": 0.4, "direction": "lower"},
        ]
    )
    rule |= chance.choice([{}, {"by": "tag"}, {"where": {"tag": "a"}}, {"population": "dataset"}])
    stored = arm_of(results(chance.choice([trials, 4])), rows=rows) if "kind" in rule else None
    return arm_of(results(trials), rows=rows), early(rule), stored


@pytest.mark.parametrize("seed", range(12))
def test_a_run_stops_at_the_first_unit_at_which_its_gate_is_settled(seed):
    arm, policy, stored = random_setting(seed)

    def settled(result):
        states = {decision.state for decision in result.decisions}
        return states == {"PASS"} or "FAIL" in states

    result = play(arm, policy, stored, seed=seed)
    stopping = result.run.stopping
    units = stopping.reached.get("s", len(play_order(arm.suite, stopping)))
    assert settled(result) or not stopping.reached
    earlier = attrs.evolve(stopping, reached={"s": units - 1})
    assert not settled(gate(arm, policy, stored, stopping=earlier))


def test_one_seed_gives_one_decision_however_the_trials_finish():
    arm = arm_of(drawn(300, 0.9))
    policy = early({"min": 0.75})
    serial = play(arm, policy)
    crowded = play(arm, policy, width=40, slow=lambda trial: trial.failed)
    assert n_played(crowded) > n_played(serial)
    assert (crowded.gate, crowded.metrics) == (serial.gate, serial.metrics)
    assert play(arm, policy, seed=1).metrics != serial.metrics


def test_putting_the_passing_cases_first_in_the_file_changes_nothing():
    results = dict(enumerate(drawn(300, 0.6)))
    in_order = {f"c{n}": letter for n, letter in results.items()}
    passing_first = dict(sorted(in_order.items(), key=lambda item: item[1] == "F"))
    first, second = (play(arm_of(one), early({"min": 0.8})) for one in (in_order, passing_first))
    assert (first.gate, first.gate.exit_code) == (second.gate, 1)


def test_deselected_failures_are_missing_and_never_let_the_rest_pass():
    results = [letter.replace("F", "-") for letter in drawn(200, 0.6)]
    result = play(arm_of(results), early({"min": 0.8}))
    assert (result.gate.exit_code, result.metrics[0].n_missing) == (3, results.count("-"))
    lenient = play(arm_of(results), early({"min": 0.8}, warn_on=[OPEN]))
    assert lenient.gate.exit_code == 3
    assert lenient.decisions[0].advice.startswith("run the whole suite")


def test_removing_the_cases_that_regressed_cannot_be_hidden_by_stopping():
    kept = arm_of({f"c{n}": "P" for n in range(160)})
    result = play(kept, early(MARGIN), arm_of("P" * 200))
    assert (result.gate.exit_code, result.differences[0].n_missing) == (3, 40)


def test_a_budget_leaves_cases_unreached_and_cannot_turn_a_fail_into_a_warning():
    policy = early({"min": 0.8}, warn_on=[OPEN])
    result = play(arm_of("F" * 100), policy, budget=3)
    (decision,) = result.decisions
    assert (decision.state, result.gate.exit_code, decision.measured.n_missing) == (OPEN, 3, 0)
    assert "resume" in decision.advice
    assert result.gate.blockers == ("the budget left cases unplayed: 3 conversations",)


def test_must_pass_cases_are_played_wherever_the_run_stops():
    rows = tagged(["must"] * 5 + ["other"] * 195)
    policy = early({"min": 0.6}, {"max_failures": 0, "where": {"tag": "must"}})
    good = play(arm_of("P" * 200, rows=rows), policy)
    assert (good.gate.exit_code, good.decisions[1].measured.n_observed) == (0, 5)
    assert n_played(good) < 20
    assert not any(key[2] in {"c0", "c1", "c2", "c3", "c4"} for key in good.not_reached)
    bad = play(arm_of("F" + "P" * 199, rows=rows), policy)
    assert (bad.gate.exit_code, bad.decisions[1].state) == (1, "FAIL")
    failing = play(arm_of("P" * 5 + "F" * 195, rows=rows), policy)
    assert [decision.state for decision in failing.decisions] == ["FAIL", "PASS"]


def test_a_rule_that_counts_every_case_leaves_nothing_to_save():
    result = play(arm_of("P" * 60), early({"min": 0.6}, {"max_failures": 0}))
    assert (result.run.status, result.metrics[0].n_observed) == ("complete", 60)


def test_a_blocking_fail_stops_other_suites_but_not_one_with_no_rule():
    arms = [
        arm_of("F" * 50, name="first"),
        arm_of("P" * 50, name="second"),
        arm_of("P" * 50, name="third", has_asserts=True),
    ]
    result = play(arms, early({"min": 0.8, "suite": "first"}, {"min": 0.8, "suite": "second"}))
    assert [len(arm.trials) for arm in result.arms] == [4, 0, 50]
    assert (result.gate.exit_code, result.gate.blockers) == (1, ())


def test_a_must_pass_suite_that_fails_is_finished_and_spares_the_others():
    arms = [arm_of("PFPP", name="must"), arm_of("P" * 50)]
    policy = early({"max_failures": 0, "suite": "must"}, {"min": 0.8, "suite": "s"})
    result = play(arms, policy)
    assert ([len(arm.trials) for arm in result.arms], result.gate.exit_code) == ([4, 0], 1)


def test_a_fail_that_only_warns_stops_nothing():
    assert n_played(play(arm_of("F" * 30), early({"min": 0.8}, warn_on=["FAIL"]))) == 30


@pytest.mark.parametrize(
    ("unnamed", "name"),
    [({"has_asserts": True}, "s"), ({"specs": (SPEC, attrs.evolve(SPEC, criterion="x"))}, "x")],
)
def test_a_suite_with_a_check_that_no_rule_names_is_played_to_its_end(unnamed, name):
    arm = arm_of("P" * 100, **unnamed)
    result = play(arm, early({"min": 0.8}))
    assert (result.gate.exit_code, n_played(result)) == (0, 100)
    assert result.notes[0].startswith(f"s cannot stop early, since no rule names {name}")
    for policy in (
        early({"min": 0.8}, report_only=[name]),
        early({"min": 0.8}, {"min": 0.5, "metric": name}),
    ):
        stopped = play(arm, policy)
        assert (stopped.gate.exit_code, n_played(stopped)) == (0, 28)
        assert regate(stopped, early({"min": 0.8})).gate.exit_code == 3


def test_a_star_stops_early_as_the_rules_that_it_stands_for_would():
    arm = arm_of(["P" * 10] * 25, specs=(SPEC, attrs.evolve(SPEC, criterion="x")))
    result = play(arm, early({"metric": "*", "min": 0.9}, population="dataset"))
    assert (n_played(result), [d.state for d in result.decisions]) == (75, ["PASS"] * 2)


def test_an_early_fail_divides_its_error_among_the_slices():
    arm = arm_of("FPPP" * 50, rows=tagged("abcd" * 50))
    alone = play(arm, early({"min": 0.5, "where": {"tag": "a"}})).decisions[0]
    among = play(arm, early({"min": 0.5, "by": "tag"})).decisions[0]
    assert (alone.state, among.state) == ("FAIL", "FAIL")
    assert (alone.measured.n_observed, among.measured.n_observed) == (9, 12)


def test_a_rare_slice_must_be_reached_before_the_rule_passes():
    result = play(
        arm_of("P" * 99 + "F", rows=tagged("a" * 99 + "b")), early({"min": 0.3, "by": "tag"})
    )
    assert (n_played(result), result.gate.exit_code) == (100, 3)


def test_the_largest_planned_cluster_sets_the_stakes_before_it_is_reached():
    rows = {f"c{n}": {"group_id": "large"} for n in range(4)}
    result = play(arm_of("P" * 400, rows=rows), early({"min": 0.8}), seed=2)
    assert ("s", "candidate", "c0", 0) in result.not_reached
    assert result.run.stopping.reached["s"] > 3 * 28


def test_turns_are_clustered_by_conversation():
    (decision,) = play(turn_arm_of([["PPP"]] * 60), early({"min": 0.8})).decisions
    measured = decision.measured
    assert (decision.state, measured.n_clusters, measured.n_observed) == ("PASS", 28, 84)


def test_a_turn_metric_with_no_script_stops_no_run():
    arm = turn_arm_of([["PPP"]] * 40)
    unscripted = tuple(attrs.evolve(case, input=case.id) for case in arm.suite.cases)
    arm = attrs.evolve(arm, suite=attrs.evolve(arm.suite, cases=unscripted))
    assert n_played(play(arm, early({"min": 0.8}))) == 40


def test_a_pairwise_judge_stops_no_run():
    judge = attrs.evolve(SPEC, scope="pair", score_range=(-1.0, 1.0))
    new = arm_of("P" * 20, specs=(), pairwise=(judge,))
    policy = early({"kind": "superiority"}, warn_on=[OPEN])
    assert n_played(play(new, policy, arm_of("P" * 20, specs=()))) == 20


@pytest.mark.parametrize(("last", "stops"), [("PPPP", True), ("PPP", False), ("PPPPP", False)])
def test_rounds_stop_only_against_a_baseline_with_equal_trials(last, stops):
    policy = early(MARGIN | {"margin": 0.3}, population="dataset")
    result = play(arm_of(["PPPP"] * 20), policy, arm_of(["PPPP"] * 19 + [last]))
    assert (n_played(result) < 80) == stops


def test_a_rule_that_a_person_decides_is_shown_every_case():
    policy = early({"min": 0.8, "requires_manual_review": True})
    assert [n_played(play(arm_of(letter * 60), policy)) for letter in "PF"] == [60, 60]


def test_cases_that_did_not_regress_are_no_failures_to_stop_on():
    rows = tagged(["must"] * 30 + ["other"] * 70)
    policy = early({"min": 0.8}, {"max_regressions": 0, "where": {"tag": "must"}})
    result = play(arm_of("P" * 100, rows=rows), policy, arm_of("P" * 100, rows=rows))
    assert (result.gate.exit_code, result.run.stopping.reached) == (0, {"s": 28})


@pytest.mark.parametrize(
    "rule", [{"min": 0.5}, {"metric": "m.pass^2", "min": 0.5, "population": "dataset"}]
)
def test_a_round_is_no_fair_draw_for_traffic_or_for_a_pass_power(rule):
    policy = early({"min": 0.5, "population": "dataset"}, rule, warn_on=[OPEN])
    result = play(arm_of(["PPPP"] * 25), policy)
    assert (n_played(result), result.gate.release_action) == (100, "ALLOW")


def test_only_a_run_that_could_stop_is_told_why_it_did_not():
    arm = arm_of("P" * 30, has_asserts=True)
    assert len(play(arm, early({"min": 0.8})).notes) == 1
    assert gate(arm, early({"min": 0.8})).notes == ()


def test_too_many_missing_values_keep_a_run_going():
    arm = arm_of("PPPX" * 20)
    assert n_played(play(arm, early({"min": 0.3}))) < 40
    assert n_played(play(arm, early({"min": 0.3, "max_missing_fraction": 0}), seed=3)) == 80


def test_a_dataset_rule_looks_only_after_whole_rounds():
    result = play(arm_of(["P" * 10] * 25), early({"min": 0.9}, population="dataset"))
    assert (result.run.stopping.reached, n_played(result)) == ({"s": 3}, 75)
    assert said(result) == [("PASS", "lower_bound_meets_minimum")]
    assert said(regate(result, policy_of({"min": 0.9})))[0][0] == OPEN


def test_unequal_trials_make_one_round():
    arm = arm_of(["P" * 10] * 40 + ["F" * 30])
    assert len(play_order(arm.suite, Stopping(seed=0, by_round=("s",)))) == 1


def test_a_stopped_run_keeps_its_intervals_under_any_policy():
    result = play(arm_of("P" * 200), early({"min": 0.8}), width=100)
    again = regate(result, policy_of({"min": 0.85}, {"max_failures": 0}, warn_on=[OPEN]))
    assert again.metrics == result.metrics
    assert again.metrics[0].method == "betting"
    assert [(d.state, d.blocks) for d in again.decisions] == [(OPEN, True)] * 2
    assert "run again" in again.decisions[0].advice
    assert again.decisions[1].measured.n_missing == 200 - n_played(result)


@pytest.mark.parametrize(
    ("judge_errors", "rate", "rule", "state"),
    [
        ("corrected", 0.95, {"min": 0.7}, "PASS"),
        ("bounded", 0.4, {"min": 0.8}, "FAIL"),
        ("bounded", 1, MARGIN | {"margin": 0.2}, "PASS"),
    ],
)
def test_a_judged_rule_stops_when_it_is_settled_for_people(judge_errors, rate, rule, state):
    arm = arm_of(drawn(300, rate), specs=(JUDGE,))
    stored = arm if "kind" in rule else None
    policy = early(rule, judge_errors=judge_errors)
    result = play(arm, policy, stored, [validation()])
    at_its_word = play(arm, early(rule, require_validated_evaluators=False), stored)
    assert (result.decisions[0].state, result.decisions[0].adjusted.basis) == (state, judge_errors)
    assert n_played(at_its_word) < n_played(result) < 300
    earlier = attrs.evolve(result.run.stopping, reached={"s": n_played(result) - 2})
    assert said(gate(arm, policy, stored, [validation()], stopping=earlier))[0][0] == OPEN


@pytest.mark.parametrize(("errors", "records"), [("bounded", []), ("audited", [validation()])])
def test_neither_an_unvalidated_judge_nor_an_audit_stops_a_run(errors, records):
    arm = arm_of("P" * 60, specs=(JUDGE,))
    assert n_played(play(arm, early({"min": 0.3}, judge_errors=errors), None, records)) == 60
