"""`where`, `by`, `suite` and `metric: "*"`: what a rule applies to."""

import attrs
import pytest
from staged import SPEC, arm_of, gate, policy_of, refused, with_metadata

OPEN = "INSUFFICIENT_EVIDENCE"
OTHER = attrs.evolve(SPEC, criterion="other")
SCORE = attrs.evolve(SPEC, criterion="score", score_range=(0.0, 1.0))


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
    with refused(r'case "c1".*spell them alike'):
        gate(with_metadata("PF", {"kind": "safety"}, slip), policy_of({"max_failures": 0, **part}))


def test_conditions_that_no_row_meets_together_are_refused():
    policy = policy_of({"max_failures": 0, "where": {"a": 1, "b": 1}})
    with refused("matches no row"):
        gate(with_metadata("FF", {"a": 1}, {"b": 1}), policy)


def test_a_metric_that_several_suites_have_needs_its_suite():
    with refused(r'several suites have \(s, t\); add "suite: s"'):
        gate([arm_of("P"), arm_of("F", name="t")], policy_of({"max_failures": 0}))


def test_under_reuse_a_star_leaves_a_latency_check_to_the_account():
    old = arm_of("F" + "P" * 29, specs=(SPEC, attrs.evolve(OTHER, type_name="max_latency")))
    policy = policy_of({"metric": "*", "kind": "non_inferiority", "margin": 0.5})
    result = gate(attrs.evolve(old, reuses=True), policy, old)
    assert (decided(result), result.gate.exit_code) == ([("s", "m", None, "PASS")], 1)


def test_both_spellings_may_be_listed():
    arm = with_metadata("PF", {"kind": "it"}, {"kind": "IT"})
    with refused("spell them alike, or list both"):
        gate(arm, policy_of({"max_failures": 0, "where": {"kind": "it"}}))
    policy = policy_of({"max_failures": 0, "where": {"kind": ["it", "IT"]}})
    assert gate(arm, policy).gate.exit_code == 1


def test_each_slice_has_its_own_decision(decide):
    tags = ["de"] * 20 + ["en"] * 20 + [None] * 20
    values = [False] * 20 + [True] * 40
    result = decide(
        values, {"min": 0.8, "by": "tag"}, {"min": 0.8, "where": {"tag": "en"}}, tags=tags
    )
    assert [(d.measured.slice, d.state) for d in result.decisions] == [
        ("tag=(none)", "PASS"),
        ("tag=de", "FAIL"),
        ("tag=en", "PASS"),
        ("tag=en", "PASS"),
    ]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"min": 80}, 'outside the range 0 to 1; did you mean 0.8 or "80%"?'),
        ({"kind": "equivalence", "margin": 5}, "outside the range"),
        ({"kind": "superiority"}, "there is no baseline"),
        ({"min": 0.5, "suite": "x"}, 'names suite "x"'),
        ({"min": 0.5, "by": "tags"}, 'did you mean "tag"?'),
        ({"min": 0.5, "where": {"tag": "German"}}, 'did you mean "german"?'),
        ({"min": 0.5, "metric": "m.pass^3"}, "repeats=3"),
    ],
)
def test_rules_that_fit_nothing_are_refused(decide, rule, message):
    with refused() as caught:
        decide([True], rule, tags=["german"])
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"max_regressions": 0}, 'rule "good" compares, but there is no baseline'),
        ({"population": "all", "min": 0.5}, 'population cannot be "all"'),
        ({"where": {"kind": "safety"}, "max_failures": 0}, 'rule "good" wants kind "safety", but'),
    ],
)
def test_a_bad_policy_is_refused_with_its_line_before_any_call(shop, rule, message):
    shop.rows({"turns": [kind], "metadata": {"kind": kind}} for kind in ("safety", "Safety"))
    shop.policy({"metric": "good", **rule})
    run = shop.run()
    assert (run.ret, shop.calls()) == (4, [])
    assert f"release.yaml:5: {message}" in run.text


@pytest.mark.parametrize(
    ("tag", "code"),
    [(False, 1), ("FALSE", 1), ("", 1), ([], 1), (None, 1), (True, 0), ("ticket 7", 0)],
)
def test_a_tag_that_is_switched_off_is_no_tag(tag, code):
    arm = with_metadata("PF", {}, {"quarantine": tag})
    policy = policy_of({"max_failures": 0, "where": {"quarantine": None}})
    assert gate(arm, policy).gate.exit_code == code


def test_false_can_still_be_asked_for():
    arm = with_metadata("PFF", {"paid": False}, {"paid": True}, {})
    assert gate(arm, policy_of({"max_failures": 0, "where": {"paid": False}})).gate.exit_code == 0


@pytest.mark.parametrize(("wanted", "typed"), [(True, "true"), (3, 3.0), (3.0, "3")])
def test_a_spreadsheets_value_is_in_the_slice_whatever_its_type(wanted, typed):
    arm = with_metadata("PF", {"tier": wanted}, {"tier": typed})
    assert gate(arm, policy_of({"max_failures": 0, "where": {"tier": wanted}})).gate.exit_code == 1


def decided(result):
    return [(d.measured.suite, d.metric, d.measured.slice, d.state) for d in result.decisions]


@pytest.mark.parametrize(
    "rule",
    [
        {"min": 0.5},
        {"max": 1},
        {"max_failures": 0},
        {"max_regressions": 0},
        {"kind": "non_inferiority", "margin": 0.5},
        {"kind": "equivalence", "margin": 0.5},
    ],
)
def test_a_star_names_each_pass_rate_but_not_scores_powers_or_asserts(rule):
    arm = arm_of(["PP"] * 20, specs=(SPEC, OTHER, SCORE), has_asserts=True)
    result = gate(arm, policy_of({"metric": "*", **rule}), arm)
    assert decided(result) == [("s", "m", None, "PASS"), ("s", "other", None, "PASS")]
    assert (result.gate.exit_code, result.gate.not_gated) == (0, ("score",))


def test_a_star_spans_suites_and_takes_suite_where_and_by():
    arms = [with_metadata("PF", {"tag": "a"}, {"tag": "b"}), arm_of("P", name="plain")]

    def decisions(**more):
        return decided(gate(arms, policy_of({"metric": "*", "max_failures": 0, **more})))

    assert decisions() == [("s", "m", None, "FAIL"), ("plain", "m", None, "PASS")]
    assert decisions(suite="plain") == [("plain", "m", None, "PASS")]
    assert decisions(where={"tag": "a"}) == [("s", "m", "tag=a", "PASS")]
    assert [slice_name for _, _, slice_name, _ in decisions(by="tag")] == [
        "tag=a",
        "tag=b",
        "tag=(none)",
    ]


def test_a_star_passes_over_what_report_only_lists_by_name():
    arm = arm_of("F", specs=(SPEC, OTHER))
    rule = {"metric": "*", "max_failures": 0}
    assert [d.metric for d in gate(arm, policy_of(rule, report_only="other")).decisions] == ["m"]
    assert len(gate(arm, policy_of(rule, report_only="*")).decisions) == 2
    with refused("no evaluator has a pass rate"):
        gate(arm, policy_of(rule, report_only=["m", "other"]))


@pytest.mark.parametrize(("new_suite", "code"), [("PP", 0), ("PF", 1)])
def test_what_a_star_cannot_compare_must_pass(new_suite, code):
    arms = [arm_of("PP"), arm_of(new_suite, name="new")]
    result = gate(arms, policy_of({"metric": "*", "max_regressions": 0}), arm_of("PP"))
    assert (decided(result), result.gate.exit_code) == ([("s", "m", None, "PASS")], code)


@pytest.mark.parametrize(
    ("rule", "settings", "code"),
    [
        ({}, {}, 3),
        ({}, {"max_changed_fraction": 0.25}, 3),
        ({}, {"report_only": "gone"}, 0),
        ({"suite": "s"}, {}, 0),
    ],
)
def test_a_star_misses_a_suite_of_the_baseline_that_was_not_collected(rule, settings, code):
    policy = policy_of({"metric": "*", "max_regressions": 0, **rule}, **settings)
    result = gate(arm_of("PPP"), policy, [arm_of("PPP"), arm_of("P", name="gone")])
    assert result.gate.exit_code == code


def test_a_star_that_compares_still_needs_a_baseline():
    with refused("there is no baseline"):
        gate(arm_of("P"), policy_of({"metric": "*", "max_regressions": 0}))


def test_a_slip_in_report_only_is_refused():
    with refused('report_only names "othre"; did you mean "other"'):
        gate(arm_of("P", specs=(SPEC, OTHER)), policy_of({"min": 0.5}, report_only=["othre"]))
