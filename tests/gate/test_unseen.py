"""What was not seen cannot pass."""

import gc

import attrs
import pytest
from staged import INFO, SPEC, arm_of, beside, gate, policy_of, said

from oloproof.gate.conclude import conclude
from oloproof.gate.pairing import within_run
from oloproof.metrics import values
from oloproof.model.case import Judgment, Recording
from oloproof.model.codec import from_data, to_data
from oloproof.model.conversation import Conversation, Turn
from oloproof.model.errors import SetupError
from oloproof.model.run import Status
from oloproof.model.usage import Price

OPEN = "INSUFFICIENT_EVIDENCE"
FLOOR = {"min": 0.5}


def with_metadata(results, *metadata, **suite):
    rows = {f"c{n}": {"metadata": one} for n, one in enumerate(metadata)}
    return arm_of(results, rows=rows, **suite)


@pytest.mark.parametrize("lost", "X-")
@pytest.mark.parametrize(("has_asserts", "code"), [(True, 3), (False, 0)])
def test_a_missing_conversation_blocks_where_its_asserts_would(lost, has_asserts, code):
    safety = arm_of("PP" + lost, name="safety", specs=(), has_asserts=has_asserts)
    result = gate([arm_of("P" * 30), safety], policy_of(FLOOR, block_on=[]))
    assert result.gate.exit_code == code
    assert result.gate.blockers == (
        ("the asserts of safety never ran on 1 missing conversation",) if code else ()
    )


@pytest.mark.parametrize(
    ("rule", "code"),
    [
        (FLOOR, 0),
        ({"min": 0.5, "metric": "s"}, 0),
        ({"max_failures": 1}, 0),
        ({"min": 0.01, "by": "tag"}, 0),
        ({"min": 0.01, "where": {"tag": "lost"}}, 0),
        ({"min": 0.5, "where": {"tag": "other"}}, 3),
        ({"min": 0.5, "requires_manual_review": True}, 3),
    ],
)
def test_unless_a_rule_bounds_that_conversation(rule, code):
    tags = [{"tag": "lost"}] * 5 + [{"tag": "other"}] * 25
    arm = with_metadata("X" + "P" * 29, *tags, has_asserts=True)
    assert gate(arm, policy_of(rule, warn_on="MANUAL_REVIEW")).gate.exit_code == code


def test_a_comparison_does_not_bound_a_new_case():
    policy = policy_of({"max_regressions": 0})
    old = arm_of("PF", has_asserts=True)
    assert gate(arm_of("PX", has_asserts=True), policy, old).gate.exit_code == 0
    assert gate(arm_of("PFX", has_asserts=True), policy, old).gate.exit_code == 3


def test_a_failed_assert_in_an_evaluator_is_a_fail_only_where_that_hurts():
    arm = arm_of("A" * 30)
    low = gate(arm, policy_of({"max": 0.2}, warn_on=[OPEN]))
    assert (low.gate.exit_code, low.metrics[0].n_missing) == (3, 30)
    both = gate(arm, policy_of({"max": 0.2}, {"min": 0.5}))
    assert [decision.state for decision in both.decisions] == [OPEN, "FAIL"]
    rule = {"kind": "superiority", "direction": "lower"}
    assert said(gate([arm, beside(arm, "P" * 30)], policy_of(rule))) == [(OPEN, "no_observations")]
    assert gate(arm_of(["AA"] * 30), policy_of({"max": 0.2, "metric": "m.pass^2"})).gate.exit_code


def test_where_and_by_find_a_value_in_a_list():
    arm = with_metadata("PFP", {"kind": "safety"}, {"kind": ["safety", "pii"]}, {"kind": []})
    rules = {"max_failures": 0, "where": {"kind": "safety"}}, {"max_failures": 0, "by": "kind"}
    decisions = gate(arm, policy_of(*rules)).decisions
    assert [(d.measured.slice, d.measured.case_ids, d.state) for d in decisions] == [
        ("kind=safety", ("c0", "c1"), "FAIL"),
        ("kind=(none)", ("c2",), "PASS"),
        ("kind=pii", ("c1",), "FAIL"),
        ("kind=safety", ("c0", "c1"), "FAIL"),
    ]


@pytest.mark.parametrize("part", [{"where": {"kind": "safety"}}, {"by": "kind"}])
@pytest.mark.parametrize(
    "slip", [{"Kind": "safety"}, {"kind": "Safety"}, {"kind": ["SAFETY"]}, {"kind": "safety "}]
)
def test_a_key_or_value_that_differs_only_by_case_is_refused(part, slip):
    with pytest.raises(SetupError, match=r'case "c1".*spell them alike'):
        gate(with_metadata("PF", {"kind": "safety"}, slip), policy_of({"max_failures": 0, **part}))


def test_both_spellings_may_be_listed():
    policy = policy_of({"max_failures": 0, "where": {"kind": ["it", "IT"]}})
    assert gate(with_metadata("PF", {"kind": "it"}, {"kind": "IT"}), policy).gate.exit_code == 1


def test_a_run_with_no_suites_blocks_and_says_why():
    info = attrs.evolve(INFO, status=Status.INCOMPLETE, fault="collection failed")
    found = conclude(info, within_run([], "baseline"), policy_of(FLOOR, block_on=[])).gate
    assert (found.exit_code, found.blockers) == (2, ("the run has no suites: collection failed",))


def test_under_a_budget_the_rules_decide_with_the_rest_missing():
    def capped(results):
        return gate(arm_of(results), policy_of(FLOOR), status=Status.INCOMPLETE, capped="30 played")

    assert capped("P" * 30 + "-" * 5).gate.exit_code == 0
    assert capped("P" * 30 + "-" * 5).warnings == ("the budget left cases unplayed: 30 played",)
    assert capped("P" * 30 + "-" * 30).gate.exit_code == 3


def test_each_trial_is_read_once_however_many_repeats_there_are(monkeypatch):
    reads = []
    cells_of = values.cells_of
    monkeypatch.setattr(values, "cells_of", lambda *a: reads.append(gc.isenabled()) or cells_of(*a))
    result = gate(arm_of(["PPPF" * 5] * 3), policy_of(FLOOR))
    assert [metric.power for metric in result.metrics] == [None, *range(1, 21)]
    assert reads == [True] * 60


def test_a_policy_survives_its_journey_to_a_worker():
    rule = {"max_regressions": 1, "where": {"a": [1.0, None, True]}, "population": "dataset"}
    policy = policy_of(rule, stop_early=True, max_changed_fraction=0.1, warn_on="FAIL")
    assert from_data(to_data(policy), type(policy)) == policy


def recorded(*recordings, metadata=None):
    arm = arm_of("P" * len(recordings))
    judgments = (Judgment(criterion="m", passed=True, metadata=metadata or {}),)
    for (key, trial), recording in zip(arm.trials.items(), recordings, strict=True):
        arm.trials[key] = attrs.evolve(trial, recording=recording, judgments=judgments)
    return arm


def talk(*turns):
    turns = tuple(Turn(index=n, answer="", **turn) for n, turn in enumerate(turns, 1))
    return Conversation(turns=turns, declared_turns=2)


def test_blank_answers_that_passed_get_a_warning():
    arm = recorded(Recording(), Recording(), metadata={"blank_turns": [1]})
    (warning,) = gate(arm, policy_of(FLOOR)).warnings
    assert warning.startswith('2 cases passed "m" with a blank answer')


def test_a_timeout_counts_in_the_latency_and_a_crash_does_not():
    arm = recorded(
        Recording(conversation=talk({"latency": 1.0}), error="late", timed_out=True, seconds=31.0),
        Recording(error="late", timed_out=True, seconds=30.0),
        Recording(error="boom", seconds=0.001),
    )
    (cost,) = gate(arm, policy_of(FLOOR)).costs
    assert (cost.latency_median, cost.latency_p95) == (30, 30)


def test_the_cost_is_given_only_where_every_reply_has_one():
    tokens = {"model": "small", "input_tokens": 1_000_000, "output_tokens": 500_000}
    arm = recorded(Recording(conversation=talk({"usage": tokens}, {"usage": {"cost": 0.25}})))
    crashed = Conversation(turns=(Turn(index=1),), declared_turns=2)
    arm = recorded(arm.trials["c0", 0].recording, Recording(conversation=crashed, error="boom"))
    priced = gate(arm, policy_of(FLOOR), prices={"small": Price(input=1, output=4)})
    assert (priced.costs[0].cost, priced.costs[0].total_tokens) == (3.25, 1_500_000)
    other = gate(arm, policy_of(FLOOR), prices={"large": Price(input=1, output=4)})
    assert other.costs[0].cost is None
    assert 'model "small" has no price' in other.warnings[0]


def test_an_unvalidated_judge_that_would_fail_blocks_as_a_fail_does():
    arm = arm_of("F" * 30, specs=(attrs.evolve(SPEC, is_judge=True),))
    assert gate(arm, policy_of(FLOOR, warn_on=[OPEN])).gate.exit_code == 3
