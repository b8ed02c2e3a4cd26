import attrs
import pytest
from staged import SPEC, arm_of, beside, gate, pair, policy_of, refused, said, turn_arm_of

from oloproof.gate.regressions import suspects
from oloproof.model.case import Recording
from oloproof.model.result import Regressions

OPEN = "INSUFFICIENT_EVIDENCE"
NONE = policy_of({"max_regressions": 0}, warn_on=[OPEN])


@pytest.mark.parametrize(
    ("before", "now", "replays", "kind", "suspect"),
    [
        ("PPP", "P", "", None, False),
        ("PPP", "FP", "", None, False),
        ("PFP", "F", "", None, False),
        ("FXP", "-", "", None, False),
        ("NNN", "N", "", None, False),
        ("NNN", "F", "FF", "broke", True),
        ("PNP", "F", "N", "flaky", False),
        ("PPP", "F", "", "broke", True),
        ("PPP", "F", "FXFF", "broke", True),
        ("PPP", "X", "XXXX", "broke", True),
        ("PPP", "E", "F", "broke", True),
        ("PPP", "F", "FP", "flaky", False),
        ("PPP", "X", "P", "flaky", False),
        ("PPP", "-", "", "unknown", False),
        ("PPP", "F-", "", "unknown", False),
        ("PPP", "E", "EE", "unknown", True),
        ("PPP", "N", "", "unknown", True),
        ("PXP", "F", "", "unknown", True),
        ("---", "F", "", "unknown", True),
    ],
)
def test_what_counts_as_a_regression(before, now, replays, kind, suspect):
    new = arm_of(["P" * len(now), now], replays={"c1": replays})
    old = arm_of(["PPP", before])
    result = gate(new, NONE, old)
    assert result.decisions[0].regressions == Regressions(**({kind: ("c1",)} if kind else {}))
    assert (result.gate.exit_code, *said(result)) == {
        "broke": (1, ("FAIL", "regressions_exceed_limit")),
        "unknown": (3, (OPEN, "missing_could_change_outcome")),
    }.get(kind, (0, ("PASS", "regressions_within_limit")))
    assert list(suspects(NONE, pair(new, NONE, old))) == [("s", "candidate", "c1", 0)] * suspect


def test_the_limit_is_a_count_and_the_summary_separates_broke_from_flaky():
    new = arm_of("FFP", replays={"c0": "FFFF", "c1": "P"})
    (decision,) = gate(new, policy_of({"max_regressions": 1}), arm_of(["PPP"] * 3)).decisions
    assert (decision.state, decision.requirement) == ("PASS", "at most 1 regression")
    assert (decision.explanation, decision.notes) == ("1 case broke, 1 flaky", ())


def test_a_thin_baseline_and_an_unconfirmed_failure_are_pointed_out():
    new = arm_of("FP")
    confirm, trials = gate([new, beside(new, "PP")], NONE).decisions[0].notes
    assert "--oloproof-confirm=4" in confirm
    assert "--oloproof-repeats=3" in trials
    assert "resuming" in gate(new, NONE, arm_of("PP"), capped="the cap").decisions[0].notes[0]


def test_the_advice_says_whose_value_is_missing():
    def advice(new, old):
        return gate(arm_of(new), NONE, arm_of(old)).decisions[0].advice

    assert advice("P", "PP").startswith("put back")
    assert advice("PF", "PX").startswith("make the baseline again")
    assert advice("P-", "PP").startswith("run the whole suite")


def test_replays_change_no_metric():
    old = arm_of(["PPP"] * 3)
    plain = gate(arm_of("FFP"), NONE, old)
    replayed = gate(arm_of("FFP", replays={"c0": "FP", "c1": "P"}), NONE, old)
    assert (plain.gate.exit_code, replayed.gate.exit_code) == (1, 0)
    assert (plain.metrics, plain.differences) == (replayed.metrics, replayed.differences)


def test_a_quarantined_case_is_neither_counted_nor_played_again():
    policy = policy_of({"max_regressions": 0, "where": {"quarantine": None}})
    old = arm_of(["PPP"] * 2)
    assert gate(arm_of("PP"), policy, old).gate.exit_code == 0
    rows = {"c0": {"metadata": {"quarantine": "ticket 7"}}}
    new, old = arm_of("FP", rows=rows), arm_of(["PPP"] * 2, rows=rows)
    assert gate(new, policy, old).gate.exit_code == 0
    assert suspects(policy, pair(new, policy, old)) == {}
    assert len(suspects(None, pair(new, policy, old))) == 1


def test_each_slice_has_its_own_count():
    rows = {f"c{n}": {"metadata": {"tag": tag}} for n, tag in enumerate("aabb")}
    policy = policy_of({"max_regressions": 1, "by": "tag"})
    result = gate(arm_of("FFFP", rows=rows), policy, arm_of("PPPP", rows=rows))
    assert [(d.measured.slice, d.state, d.regressions.broke) for d in result.decisions] == [
        ("tag=a", "FAIL", ("c0", "c1")),
        ("tag=b", "PASS", ("c2",)),
    ]


def test_an_unvalidated_judge_cannot_clear_a_candidate():
    judge = (attrs.evolve(SPEC, is_judge=True),)
    result = gate(
        arm_of("PP", specs=judge), policy_of({"max_regressions": 0}), arm_of("PP", specs=judge)
    )
    assert said(result) == [(OPEN, "evaluator_not_validated")]


def test_it_needs_a_baseline_and_a_pass_rate():
    with refused("there is no baseline"):
        gate(arm_of("P"), NONE)
    scores = arm_of([[0.5]], specs=(attrs.evolve(SPEC, score_range=(0.0, 1.0)),))
    with refused("no pass rate; use kind: non_inferiority"):
        gate(scores, NONE, scores)


def test_deleting_a_case_that_regressed_blocks_until_the_policy_allows_it(shop):
    shop.run(gate=False)
    baseline = f"--oloproof-baseline={shop.result['run_id']}"
    shop.cases(*["fine"] * 11)
    rule = {"metric": "good", "max_regressions": 0}
    shop.policy(rule, warn_on="INSUFFICIENT_EVIDENCE")
    assert shop.run(baseline).ret == 3
    shop.policy(rule, max_changed_fraction=0.1)
    run = shop.run(baseline)
    assert (run.ret, shop.result["comparisons"][0]["changed_cases"]) == (0, ["c11"])
    assert "left out (1): c11" in run.text


def slipped(slips, cases=30, **more):
    """The first cases fail once, and pass when they are played again."""
    replays = {f"c{n}": "P" for n in range(slips)}
    return arm_of("F" * slips + "P" * (cases - slips), replays=replays, **more)


STEADY = arm_of(["PPP"] * 30)


def test_three_slips_may_be_chance_and_four_are_a_broad_drop():
    assert gate(slipped(3), NONE, STEADY).gate.exit_code == 0
    result = gate(slipped(4), NONE, STEADY)
    assert (result.gate.exit_code, *said(result)) == (1, ("FAIL", "more_failures_than_baseline"))
    assert (
        "4 of 30 trials failed, against the baseline's 0 of 90" in result.decisions[0].explanation
    )
    assert "p = 0.0039" in result.decisions[0].explanation


def test_crashes_count_towards_a_broad_drop_and_lost_verdicts_could():
    replays = dict.fromkeys(["c0", "c1", "c2", "c3"], "P")
    assert gate(arm_of("XXXX" + "P" * 26, replays=replays), NONE, STEADY).gate.exit_code == 1
    result = gate(arm_of("EEEF" + "P" * 26, replays=replays), NONE, STEADY)
    assert (result.gate.exit_code, *said(result)) == (3, (OPEN, "missing_could_change_outcome"))


@pytest.mark.parametrize(("now", "code"), [("F", 3), ("X", 0), ("P", 0)])
def test_the_baselines_crashes_excuse_crashes_and_no_wrong_answers(now, code):
    old = arm_of(["PPX"] * 20 + ["PPP"] * 10)
    new = arm_of(now * 6 + "P" * 24, replays={f"c{n}": "P" for n in range(6)})
    assert gate(new, NONE, old).gate.exit_code == code


def test_a_baseline_that_was_mostly_down_excuses_no_wrong_answers():
    old = arm_of(["XXX"] * 27 + ["PPP"] * 3)
    result = gate(slipped(9), NONE, old)
    assert (result.gate.exit_code, *said(result)) == (3, (OPEN, "missing_could_change_outcome"))
    assert result.decisions[0].advice.startswith("make the baseline again")
    assert gate(slipped(1), NONE, old).gate.exit_code == 0


def test_the_baselines_crashes_excuse_no_lost_verdicts():
    old = arm_of(["PPP"] * 10 + ["PPX"] * 20)
    new = arm_of("EEEFF" + "P" * 25, replays={f"c{n}": "P" for n in range(5)})
    assert gate(new, NONE, old).gate.exit_code == 3


@pytest.mark.parametrize(("before", "code"), [("PPP", 3), ("PNP", 0)])
def test_a_check_that_often_stops_applying_could_hide_a_broad_drop(before, code):
    new = arm_of("N" * 6 + "P" * 24, replays={f"c{n}": "P" for n in range(6)})
    assert gate(new, NONE, arm_of([before] * 30)).gate.exit_code == code


def test_a_broad_drop_under_an_unvalidated_judge_says_why_it_blocks():
    judge = {"specs": (attrs.evolve(SPEC, is_judge=True),)}
    result = gate(slipped(4, **judge), NONE, arm_of(["PPP"] * 30, **judge))
    assert (result.gate.exit_code, *said(result)) == (3, (OPEN, "evaluator_not_validated"))
    assert "4 of 30 trials failed" in result.decisions[0].explanation


def test_a_count_that_waits_for_missing_values_does_not_say_so_twice():
    (decision,) = gate(arm_of("EEEEE" + "P" * 25), NONE, STEADY).decisions
    assert (decision.explanation, decision.blocks) == ("0 cases broke, 5 unknown", True)


def test_failures_that_the_baseline_shares_are_no_drop():
    assert gate(slipped(4), NONE, arm_of(["PFF"] * 4 + ["PPP"] * 26)).gate.exit_code == 0


def test_the_broken_cases_that_the_limit_allows_are_no_drop():
    new = arm_of("FFFFF" + "P" * 25, replays={"c0": "P"})
    assert gate(new, policy_of({"max_regressions": 4}), STEADY).gate.exit_code == 0


@pytest.mark.parametrize(("slips", "code"), [(4, 0), (5, 1)])
def test_slices_share_the_chance_of_a_false_drop(slips, code):
    rows = {f"c{n}": {"metadata": {"tag": n // 15}} for n in range(30)}
    policy = policy_of({"max_regressions": 0, "by": "tag"})
    old = arm_of(["PPP"] * 30, rows=rows)
    assert gate(slipped(slips, rows=rows), policy, old).gate.exit_code == code


@pytest.mark.parametrize(("now", "code"), [("PP", 0), ("PF", 3), ("PX", 3), ("P-", 3), ("P", 3)])
def test_a_rule_that_watches_no_case_passes_only_if_every_case_does(now, code):
    result = gate(arm_of(now), NONE, arm_of(["PFP", "FFF"]))
    assert result.gate.exit_code == code
    assert (said(result) == [(OPEN, "no_observations")]) == bool(code)


@pytest.mark.parametrize(
    ("before", "now", "replay", "kind"),
    [
        ("FP", "FP", "", None),
        ("FP", "FF", "FF", "broke"),
        ("FP", "FF", "FP", "flaky"),
        ("FP", "PF", "PF", "broke"),
        ("FP", "FE", "FE", "unknown"),
        ("FP", "FN", "", None),
        ("FN", "FF", "FF", "broke"),
        ("PP", "FP", "PF", "broke"),
        ("PU", "PU", "", None),
        ("PU", "FU", "FU", "broke"),
        ("PU", "PF", "PF", "unknown"),
        ("PPU", "PUU", "PUU", "unknown"),
        ("PE", "PE", "PE", "unknown"),
    ],
)
def test_a_turn_metric_regresses_turn_by_turn(before, now, replay, kind):
    old = turn_arm_of([["PP"] * 3, [before] * 3])
    new = turn_arm_of([["PP"], [now]], replays={"c1": [replay]} if replay else {})
    (decision,) = gate(new, NONE, old).decisions
    assert decision.regressions == Regressions(**({kind: ("c1",)} if kind else {}))
    assert bool(suspects(NONE, pair(new, NONE, old))) == (kind in ("broke", "unknown"))


def test_a_crash_breaks_the_turns_that_passed_beside_one_that_always_failed():
    new = turn_arm_of([["PP"], ["FP"]])
    crash = {"recording": Recording(error="boom"), "judgments": ()}
    new.trials["c1", 0] = attrs.evolve(new.trials["c1", 0], **crash)
    (decision,) = gate(new, NONE, turn_arm_of([["PP"] * 3, ["FP"] * 3])).decisions
    assert decision.regressions.broke == ("c1",)


def test_conversations_that_end_early_on_both_sides_are_no_drop():
    old = turn_arm_of([["PP"] * 3] + [["PU"] * 3] * 10)
    assert gate(turn_arm_of([["PP"]] + [["PU"]] * 10), NONE, old).gate.exit_code == 0
