import attrs
import pytest
from staged import JUDGE, SPEC, arm_of, beside, gate, pair, policy_of, validation

from oloproof.advice import hopeless_rules
from oloproof.model.case import Judgment
from oloproof.model.run import Reevaluation


def warnings(policy, arms, stored=None):
    return hopeless_rules(policy, pair(arms, policy, stored), ())


@pytest.mark.parametrize(
    ("rule", "settings", "needed"),
    [
        ({"min": 0.9}, {}, 36),
        ({"max": 0.1}, {}, 36),
        ({"min": 0.9}, {"stop_early": True}, 42),
        ({"kind": "non_inferiority", "margin": 0.05}, {}, 72),
        ({"kind": "equivalence", "margin": 0.05}, {}, 72),
        ({"kind": "superiority"}, {}, 6),
    ],
)
def test_the_warning_names_the_fewest_cases_that_would_do(rule, settings, needed):
    def found(n):
        new = arm_of("-" * n)
        return warnings(policy_of(rule, **settings), [new, beside(new, "-" * n)])

    (warning,) = found(needed - 1)
    assert warning.startswith(f'rule "r0" cannot pass on {needed - 1} cases')
    assert f"use at least {needed} cases" in warning
    assert found(needed) == []


def test_no_number_of_cases_shows_perfection():
    (warning,) = warnings(policy_of({"min": 1}), arm_of("-" * 50))
    assert warning.endswith("so change the rule, or count with max_failures")


def test_on_these_cases_the_remedy_is_repeats():
    policy = policy_of({"min": 0.9, "population": "dataset"})
    assert "play each case at least 4 times" in warnings(policy, arm_of(["--"] * 10))[0]
    assert gate(arm_of(["PPPP"] * 10), policy).gate.exit_code == 0


def test_only_the_slices_that_are_too_small_are_named():
    rows = {f"c{n}": {"metadata": {"tag": "rare" if n < 3 else "usual"}} for n in range(40)}
    (warning,) = warnings(policy_of({"min": 0.8, "by": "tag"}), arm_of("-" * 40, rows=rows))
    assert "cannot pass on tag=rare even" in warning


def test_a_stored_baseline_is_taken_as_it_is():
    def found(baseline):
        # A check that reads the live application cannot evaluate the baseline again.
        specs = (attrs.evolve(SPEC, transcript_only=False),)
        new, old = arm_of("-" * len(baseline), specs=specs), arm_of(baseline, specs=specs)
        return warnings(policy_of({"kind": "superiority"}), new, old)

    assert found("F" * 10 + "P" * 30) == []
    assert "no number of cases" in found("P" * 40)[0]
    assert "4 pairs will be missing" in found("FX" * 4)[0]


def test_counting_rules_can_always_pass_but_not_on_a_judge_with_no_labels():
    assert warnings(policy_of({"max_failures": 0}), arm_of("-")) == []
    judged = arm_of("-" * 40, specs=(attrs.evolve(SPEC, is_judge=True),))
    assert "until people label" in warnings(policy_of({"max_failures": 0}), judged)[0]
    assert warnings(policy_of({"min": 0.5}, require_validated_evaluators=False), judged) == []
    assert warnings(policy_of({"min": 0.5}, judge_errors="audited"), judged) == []


@pytest.mark.parametrize(("limit", "warns"), [(0.8, False), (0.91, True)])
def test_a_judges_errors_can_leave_too_much_doubt(limit, warns):
    policy = policy_of({"min": limit}, judge_errors="bounded")
    planned = pair(arm_of("-" * 40, specs=(JUDGE,)), policy)
    found = hopeless_rules(policy, planned, [validation()])
    assert ["leaves too much doubt" in warning for warning in found] == [True] * warns


def test_a_baseline_that_a_resume_will_evaluate_again_is_not_given_up():
    failed = Reevaluation(
        key=("s", "candidate", "c0", 0),
        baseline_run="run_old",
        baseline_system="candidate",
        judgments=(Judgment(criterion="m", error="503"),),
    )
    new = arm_of("-" * 40, rows={"c0": {"expected": 1}})
    policy = policy_of({"kind": "non_inferiority", "margin": 0.1})
    assert warnings(policy, attrs.evolve(new, reevaluations=(failed,)), arm_of("P" * 40)) == []
