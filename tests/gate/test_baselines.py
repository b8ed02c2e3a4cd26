import attrs
import pytest
from staged import INFO, SPEC, arm_of, beside, bounds, gate, pair, policy_of, refused, said

import oloproof
from oloproof import stats
from oloproof.datasets.native import with_id
from oloproof.evaluators import evaluator
from oloproof.gate.conclude import conclude
from oloproof.gate.pairing import reevaluations_needed
from oloproof.model.calls import MASKED, Reuse
from oloproof.model.case import Case, Judgment, Recording
from oloproof.model.result import Preferences
from oloproof.model.run import Preference, Reevaluation
from oloproof.model.spec import UNREPORTED, EvaluatorSpec

OPEN = "INSUFFICIENT_EVIDENCE"
NONE = policy_of({"max_regressions": 0})
OPAQUE = (attrs.evolve(SPEC, transcript_only=False),)
NEWER = attrs.evolve(SPEC, fingerprint="g", parts={"rubric": "2"})


def reevaluated(new, old, policy, passed, run="run_old"):
    """The candidate with fresh verdicts on the baseline: `passed` for the first case."""
    done = tuple(
        Reevaluation(
            key=stale.key,
            baseline_run=run,
            baseline_system=stale.baseline_system,
            judgments=tuple(
                Judgment(criterion=name, passed=passed or stale.case.id != new.suite.cases[0].id)
                for name in stale.criteria
            ),
        )
        for stale in reevaluations_needed(pair(new, policy, old))
    )
    return attrs.evolve(new, reevaluations=done)


def test_a_baseline_with_more_trials_gives_the_difference_of_the_means():
    (difference,) = gate(arm_of("PPF"), NONE, arm_of(["PPP", "PFF", "PPF"])).differences
    assert (difference.n_observed, difference.n_missing) == (3, 0)
    assert difference.estimate == pytest.approx((0 + 2 / 3 - 2 / 3) / 3)


@pytest.mark.parametrize("before", ["PP", "PPPP"])
def test_dropping_one_of_a_cases_trials_leaves_a_missing_pair(before):
    difference = gate(arm_of(["PP", "PP", "P"]), NONE, arm_of([before] * 3)).differences[0]
    assert (difference.n_observed, difference.n_missing) == (5, 1)


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ([arm_of("P", system="a"), arm_of("P", system="b")], "as in run_old:a"),
        ([arm_of("P", name="t"), arm_of("P", name="u")], "has none of this run's suites"),
        (arm_of({"other": "P"}), "no case id in common"),
    ],
)
def test_a_baseline_that_does_not_line_up_is_refused(stored, message):
    with refused(message):
        pair(arm_of("P"), NONE, stored)


def test_a_lost_trial_of_the_baseline_is_bounded():
    def interval(third):
        return bounds(gate(arm_of("P" * 9), NONE, arm_of(["PP" + third] * 9)).differences[0])

    assert interval("X") == pytest.approx((interval("P")[0], interval("F")[1]))


@pytest.mark.parametrize("edit", [{"expected": "new"}, {"metadata": {"tag": "new"}}])
def test_an_edited_row_is_evaluated_again_and_its_old_verdict_is_not_used(edit):
    old, new = arm_of(["FFX", "PPP"]), arm_of("FP", rows={"c0": edit})
    stale = [one for one in reevaluations_needed(pair(new, NONE, old)) if one.case.id == "c0"]
    assert [(one.key[2:], one.criteria) for one in stale] == [(("c0", n), ("m",)) for n in (0, 1)]
    assert attrs.evolve(stale[1].case, repeat=0) == new.suite.cases[0]
    assert stale[1].recording is old.trials["c0", 1].recording
    assert gate(reevaluated(new, old, NONE, False), NONE, old).gate.exit_code == 0
    done = reevaluated(new, old, NONE, True)
    assert gate(done, NONE, old).gate.exit_code == 3
    assert reevaluations_needed(pair(done, NONE, old)) == []


@pytest.mark.parametrize("specs", [(NEWER,), (SPEC, attrs.evolve(SPEC, criterion="added"))])
def test_an_edited_or_added_evaluator_is_applied_to_the_baseline(specs):
    policy = policy_of({"max_regressions": 0, "metric": specs[-1].criterion})
    old, new = arm_of("FF"), arm_of("FP", specs=specs)
    result = gate(reevaluated(new, old, policy, True), policy, old)
    assert (result.decisions[0].regressions.broke, result.warnings) == (("c0",), ())


def test_a_row_with_no_id_is_found_by_its_input_after_an_edit():
    def unnamed(letters, expected):
        cases = [with_id(Case(id="", input=n, expected=one)) for n, one in enumerate(expected)]
        rows = {case.id: {"input": case.input, "expected": case.expected} for case in cases}
        return arm_of(dict(zip(rows, letters, strict=True)), rows=rows)

    old, new = unnamed("FP", "ab"), unnamed("FP", "xb")
    result = gate(reevaluated(new, old, NONE, True), NONE, old)
    assert result.decisions[0].regressions.broke == (new.suite.cases[0].id,)
    assert (result.comparisons[0].absent_cases, result.comparisons[0].new_cases) == ((), ())


def test_verdicts_on_another_baseline_do_not_count():
    old = arm_of("FF")
    new = reevaluated(arm_of("FP", specs=(NEWER,)), old, NONE, False, run="run_other")
    with refused(r"differs from the baseline's \(rubric\); run the cand"):
        gate(new, NONE, old)
    assert gate(new, policy_of({"min": 0}), old).warnings[0].startswith("not compared")
    interrupted = conclude(INFO, pair(new, NONE, old), NONE, stopped="Ctrl-C")
    assert (interrupted.decisions[0].state, interrupted.gate.exit_code) == (OPEN, 2)


def test_an_evaluator_that_may_read_more_than_is_stored_is_refused():
    old = arm_of("PP", specs=OPAQUE)
    edited = arm_of("PP", specs=OPAQUE, rows={"c0": {"expected": 1}})
    with refused(r"1 case differs: c0.*transcript_only=True"):
        pair(edited, NONE, old)
    assert gate(edited, policy_of({"min": 0}), old).differences[0].n_missing == 1
    with refused("differs from the baseline's"):
        gate(arm_of("PP", specs=(attrs.evolve(NEWER, transcript_only=False),)), NONE, old)


def test_a_masked_conversation_is_not_evaluated_again():
    old = arm_of("PP")
    old.trials["c0", 0] = attrs.evolve(old.trials["c0", 0], recording=Recording(masked=True))
    with refused(r"1 case differs: c0 \(a conversation that is masked"):
        pair(arm_of("PP", rows={"c0": {"expected": 1}}), NONE, old)
    assert reevaluations_needed(pair(arm_of("PP", specs=(NEWER,)), NONE, old)) == []


def test_an_empty_test_body_survives_an_edit():
    policy = policy_of({"max_regressions": 0, "metric": "s"})
    new = arm_of("PP", specs=(), rows={"c0": {"expected": 1}}, has_asserts=False)
    assert gate(new, policy, arm_of("PP", specs=(), has_asserts=True)).gate.exit_code == 0


@pytest.mark.parametrize("rule", [{"max_regressions": 0}, {"kind": "equivalence", "margin": 0.2}])
def test_deleting_the_cases_that_regressed_blocks_unless_that_share_is_allowed(rule):
    old, new = arm_of("P" * 50), arm_of("P" * 35)
    for allowed in (0, 0.29):
        result = gate(new, policy_of(rule, max_changed_fraction=allowed), old)
        assert (result.gate.exit_code, len(result.comparisons[0].absent_cases)) == (3, 15)
        assert "max_changed_fraction: 0.3" in result.warnings[0]
    result = gate(new, policy_of(rule, max_changed_fraction="30%"), old)
    (comparison,) = result.comparisons
    assert (result.gate.exit_code, comparison.absent_cases) == (0, ())
    assert comparison.changed_cases == tuple(f"c{n}" for n in range(35, 50))


@pytest.mark.parametrize("allowed", [0, 0.25])
@pytest.mark.parametrize(("now", "broke"), [("FPPP", ("c0",)), ("PPPP", ())])
def test_a_case_whose_input_was_edited_is_held_to_its_old_result(allowed, now, broke):
    policy = policy_of({"max_regressions": 0}, max_changed_fraction=allowed)
    result = gate(arm_of(now, rows={"c0": {"input": "other"}}), policy, arm_of("PPPP"))
    assert (result.decisions[0].regressions.broke, result.gate.exit_code != 0) == (
        broke,
        bool(broke),
    )


@pytest.mark.parametrize(("allowed", "missing", "listed"), [(0, 1, ()), (0.25, 0, ("c0",))])
def test_under_a_margin_an_edited_input_is_a_missing_pair_or_left_out(allowed, missing, listed):
    policy = policy_of({"kind": "superiority"}, max_changed_fraction=allowed)
    result = gate(arm_of("PPPP", rows={"c0": {"input": "easier"}}), policy, arm_of("FPPP"))
    assert (result.differences[0].n_observed, result.differences[0].n_missing) == (3, missing)
    assert result.comparisons[0].changed_cases == listed


def test_no_share_allows_a_baseline_with_nothing_left():
    policy = policy_of({"max_regressions": 0}, max_changed_fraction=1)
    edited = arm_of("P", specs=OPAQUE, rows={"c0": {"expected": 1}})
    with refused("1 case differs"):
        pair(edited, policy, arm_of("P", specs=OPAQUE))


def test_a_code_check_is_applied_again_whatever_its_fingerprint_says(tmp_path):
    accepted = tmp_path / "accepted.txt"

    @evaluator("polite", transcript_only=True)
    def polite(subject):
        return subject.output["answer"] in accepted.read_text()

    def run(answer, **options):
        return oloproof.evaluate(
            system=lambda: lambda text: answer,
            dataset=[{"id": "c0", "turns": ["Hello."]}],
            evaluators=[polite],
            store=tmp_path / "store",
            **options,
        )

    accepted.write_text("Gladly.")
    baseline = run("With pleasure.").run.id
    accepted.write_text("Gladly. With pleasure.")
    policy = {"rules": [{"metric": "polite", "max_regressions": 0}]}
    result = run("Go away.", baseline=baseline, policy=policy)
    assert result.decisions[0].regressions.broke == ("c0",)


def test_an_older_verdict_stands_where_the_baseline_did_not_store_that_it_made_no_call():
    old, new = arm_of("PP"), reevaluated(arm_of("FP"), arm_of("PP"), NONE, None)
    unknown = (Judgment(criterion="m", error=UNREPORTED),)
    again = tuple(attrs.evolve(one, judgments=unknown) for one in new.reevaluations)
    result = gate(attrs.evolve(new, reevaluations=again), NONE, old)
    assert result.decisions[0].regressions.broke == ("c0",)


def test_a_case_that_crashed_or_lost_its_verdict_got_worse():
    new = arm_of(["XX", "PE", "--", "XX", "PX", "PP"])
    old = beside(new, ["PP", "PP", "PP", "FF", "FF", "XX"])
    (comparison,) = gate([new, old], policy_of({"min": 0})).comparisons
    assert (comparison.worse, comparison.better) == ({"c0": ("m",), "c1": ("m",)}, {"c4": ("m",)})


def test_on_these_cases_the_trial_is_the_unit():
    rows = {f"c{n}": {"group_id": "one"} for n in range(10)}
    policy = policy_of({"min": 0.9}, {"min": 0.9, "population": "dataset"})
    traffic, dataset = gate(arm_of(["P" * 5] * 10, rows=rows), policy).decisions
    assert (traffic.state, traffic.population) == (OPEN, "traffic")
    assert (dataset.state, dataset.requirement) == ("PASS", "at least 0.9 on these cases")
    assert bounds(dataset.measured) == pytest.approx(stats.clopper_pearson(50, 50, 0.95))


def test_on_these_cases_pass_powers_keep_the_case_and_pairs_use_the_common_trials():
    policy = policy_of({"kind": "superiority"}, population="dataset")
    result = gate(arm_of(["PP"] * 10), policy, arm_of(["FFPPP"] * 10))
    assert [(d.metric, d.n_clusters, d.estimate) for d in result.differences[:1]] == [("m", 20, 1)]
    assert [(m.power, m.n_clusters) for m in result.metrics[-2:]] == [(1, 10), (2, 10)]


PAIRWISE = EvaluatorSpec(
    criterion="m", type_name="t", fingerprint="p", scope="pair", score_range=(-1.0, 1.0)
)


def judged_pairs(scores):
    new = arm_of("P" * len(scores), specs=(), pairwise=(PAIRWISE,))
    old = beside(new, "P" * len(scores))
    found = tuple(
        Preference(
            key=new.trials[case.key].key,
            against=attrs.evolve(old.trials[case.key].recording, seconds=3.0),
            judgment=Judgment(criterion="m", score=score, metadata={"order_mattered": False}),
        )
        for case, score in zip(new.suite.cases, scores, strict=True)
        if score is not None
    )
    return attrs.evolve(new, preferences=found), old


def test_a_pairwise_judge_gives_a_difference():
    arms = list(judged_pairs([1.0] * 24 + [0.0] * 16))
    result = gate(arms, policy_of({"kind": "superiority"}))
    (difference,) = result.differences
    assert (said(result), result.metrics) == ([("PASS", "difference_above_zero")], ())
    assert bounds(difference) == pytest.approx((0.3892, 0.7514), abs=6e-5)
    assert difference.preferences == Preferences(wins=24, ties=16, losses=0, order_mattered=0)
    with refused("compares two systems"):
        gate(arms, policy_of({"min": 0}))


@pytest.mark.parametrize(
    ("before", "rows", "advice"),
    [
        ("PPP", {}, "put back what was removed"),
        (
            "PP",
            {"c1": {"input": "other"}},
            "max_changed_fraction: for 1 missing value, its input was",
        ),
        ("PX", {}, "make the baseline again"),
    ],
)
def test_a_pair_that_cannot_be_judged_is_missing(before, rows, advice):
    new, _ = judged_pairs([1.0, 1.0])
    old = arm_of(before, system="baseline", specs=(), rows=rows)
    (decision,) = gate(new, policy_of({"kind": "superiority"}), old).decisions
    assert decision.measured.n_missing == 1
    assert advice in decision.advice


def test_a_preference_holds_only_against_the_conversation_that_was_judged():
    new, old = judged_pairs([1.0, -1.0, None, 1.0])
    old.trials["c3", 0] = attrs.evolve(old.trials["c3", 0], recording=Recording(output="other"))
    result = gate(new, policy_of({"kind": "superiority"}), old)
    assert (result.differences[0].n_observed, result.differences[0].n_missing) == (2, 2)
    assert result.comparisons[0].worse == {"c1": ("m",)}
    assert result.arms[-1].preferences == new.preferences[:2]


@pytest.mark.parametrize(
    ("reuse", "error", "note", "advice"),
    [
        (
            Reuse(first_difference=MASKED),
            None,
            "A margin counts 1 pair as missing, since the baseline's replies there were masked",
            "use a baseline from the store",
        ),
        (
            Reuse(first_difference="the prompt", refused=True),
            "it needs a live call, for the prompt",
            "Missing for want of a live call: 1 conversation. Run with --oloproof-reuse",
            "run with --oloproof-reuse and a key",
        ),
    ],
)
def test_a_run_that_reuses_says_why_a_pair_is_missing_even_if_it_passes(reuse, error, note, advice):
    new = attrs.evolve(arm_of("P" * 30), reuses=True)
    lost = {"recording": Recording(error=error, skipped=True), "judgments": ()} if error else {}
    new.trials["c0", 0] = attrs.evolve(new.trials["c0", 0], reuse=reuse, **lost)
    passing, undecided = (
        gate(new, policy_of({"kind": "equivalence", "margin": x}), arm_of("P" * 30), reuses="old")
        for x in (0.5, 0.05)
    )
    assert passing.gate.exit_code == 0
    assert note in " ".join(passing.notes)
    assert undecided.decisions[0].advice.startswith(advice)
