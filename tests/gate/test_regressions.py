import attrs
import pytest
from staged import SPEC, arm_of, beside, gate, pair, policy_of, said

from oloproof.gate.regressions import suspects
from oloproof.model.errors import SetupError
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
        ("NNN", "F", "", None, False),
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
    assert suspects(NONE, pair(new, NONE, old)) == [("s", "candidate", "c1", 0)] * suspect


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
    assert suspects(policy, pair(new, policy, old)) == []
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
    with pytest.raises(SetupError, match="there is no baseline"):
        gate(arm_of("P"), NONE)
    scores = arm_of([[0.5]], specs=(attrs.evolve(SPEC, score_range=(0.0, 1.0)),))
    with pytest.raises(SetupError, match="no pass rate; use kind: non_inferiority"):
        gate(scores, NONE, scores)
