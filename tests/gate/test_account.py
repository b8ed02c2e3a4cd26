"""Every adverse fact of a run is measured by a rule, is waived by name, or blocks."""

import json
import os
import random

import attrs
import pytest
from staged import INFO, JUDGE, SPEC, arm_of, beside, gate, policy_of, with_metadata

import oloproof
from oloproof.cli import main
from oloproof.evaluators import Contains, ConversationJudge, evaluator
from oloproof.gate.conclude import conclude
from oloproof.gate.pairing import within_run
from oloproof.model.calls import Reuse
from oloproof.model.case import Judgment, Recording
from oloproof.model.conversation import Conversation, Turn
from oloproof.model.run import Status

FLOOR = {"min": 0.5}
CHECK = attrs.evolve(SPEC, criterion="x")


def with_verdict(spec, first="P", recording=None, **fields):
    """Thirty cases under a floor on `m`, and a second evaluator with this verdict on the first."""
    arm = arm_of(first + "P" * 29, specs=(SPEC, spec))
    trial = arm.trials["c0", 0]
    own = (Judgment(criterion=spec.criterion, **fields),) if fields else ()
    arm.trials["c0", 0] = attrs.evolve(
        trial, judgments=(trial.judgments[0], *own), recording=recording or trial.recording
    )
    return arm


def account(result):
    return [(fact.kind, fact.metric, fact.treatment) for fact in result.gate.account]


@pytest.mark.parametrize(
    ("verdict", "kind", "code"),
    [({"passed": False}, "failed", 1), ({"error": "boom"}, "missing", 3), ({}, "missing", 3)],
)
def test_a_check_that_no_rule_names_must_pass(verdict, kind, code):
    arm = with_verdict(CHECK, **verdict)
    result = gate(arm, policy_of(FLOOR, block_on=[]))
    assert (result.gate.exit_code, account(result)) == (code, [(kind, "x", "blocks")])
    (fact,) = result.gate.account
    assert (fact.case_ids, result.gate.blockers) == (("c0",), (fact.explanation,))
    assert "report_only: [x]" in fact.advice
    for waiver in ["x"], "*":
        waived = gate(arm, policy_of(FLOOR, report_only=waiver))
        assert (waived.gate.exit_code, account(waived)) == (0, [(kind, "x", "waived")])
    measured = gate(arm, policy_of(FLOOR, {"metric": "x", **FLOOR}))
    assert (measured.gate.exit_code, account(measured)) == (0, [(kind, "x", "measured")])


def test_a_named_metric_is_accounted_for_outside_its_where():
    arm = with_metadata("PFX-", {"tag": "a"}, {}, {}, {})
    assert gate(arm, policy_of({"max_failures": 0, "where": {"tag": "a"}})).gate.exit_code == 0


@pytest.mark.parametrize(
    "spec", [attrs.evolve(JUDGE, criterion="x"), attrs.evolve(CHECK, score_range=(0, 1))]
)
def test_a_judge_or_a_score_with_no_rule_is_named_as_not_gated(spec):
    arm = with_verdict(spec, error="boom")
    found = gate(arm, policy_of(FLOOR)).gate
    assert (found.exit_code, found.not_gated) == (0, ("x",))
    assert gate(arm, policy_of(FLOOR, report_only="x")).gate.not_gated == ()


@pytest.mark.parametrize(("metric", "code"), [("x.curt", 1), ("x.rude", 0), ("x.polite", 0)])
def test_a_rule_on_one_failing_label_does_not_measure_another(metric, code):
    spec = attrs.evolve(CHECK, labels=("polite", "curt", "rude"), passing=("polite",))
    arm = with_verdict(spec, passed=False, label="rude")
    policy = policy_of(FLOOR, {"metric": metric, "max": 1})
    assert ("failed", "x", "blocks" if code else "measured") in account(gate(arm, policy))


def test_a_missing_label_could_be_the_failing_one_that_no_rule_measures():
    spec = attrs.evolve(CHECK, labels=("polite", "curt", "rude"), passing=("polite",))
    arm = with_verdict(spec, error="boom")
    for key, trial in list(arm.trials.items())[1:]:
        arm.trials[key] = trial.judged([Judgment(criterion="x", passed=True, label="polite")])
    curt, rude = ({"metric": f"x.{label}", "max": 0.5} for label in ("curt", "rude"))
    result = gate(arm, policy_of(FLOOR, curt))
    assert (result.gate.exit_code, account(result)) == (3, [("missing", "x", "blocks")])
    assert gate(arm, policy_of(FLOOR, curt, rude)).gate.exit_code == 0


@pytest.mark.parametrize("ruled", "FE")
def test_a_check_with_no_verdict_blocks_whatever_a_rule_found_in_that_conversation(ruled):
    result = gate(with_verdict(CHECK, ruled, error="boom"), policy_of(FLOOR))
    assert (result.gate.exit_code, account(result)[0]) == (3, ("missing", "x", "blocks"))


@pytest.mark.parametrize(("waiver", "code"), [([], 1), ("*", 1), (["s"], 0)])
def test_asserts_are_waived_only_by_name(waiver, code):
    arm = arm_of("B" + "P" * 29, has_asserts=True)
    found = gate(arm, policy_of(FLOOR, report_only=waiver)).gate
    assert (found.exit_code, found.blockers) == (code, ("1 ordinary test failure",) * code)


def test_the_baselines_own_faults_are_exempt():
    arm = arm_of("P" * 30, specs=(SPEC, CHECK), has_asserts=True)
    assert gate([arm, beside(arm, "FBXE-" * 6)], policy_of(FLOOR)).gate.account == ()


@pytest.mark.parametrize("guard", [{"has_asserts": True}, {"specs": (SPEC, CHECK)}])
@pytest.mark.parametrize(
    ("lost", "rule", "code"),
    [
        ("X", FLOOR, 0),
        ("X", {"max_failures": 1}, 0),
        ("X", {"min": 0.01, "by": "tag"}, 0),
        ("X", {"min": 0.5, "where": {"tag": "other"}}, 3),
        ("X", {"min": 0.5, "requires_manual_review": True}, 3),
        ("-", FLOOR, 3),
    ],
)
def test_a_lost_conversation_blocks_unless_it_crashed_and_a_rule_counts_that(
    guard, lost, rule, code
):
    tags = [{"tag": "lost"}] * 5 + [{"tag": "other"}] * 25
    arm = with_metadata(lost + "P" * 29, *tags, **guard)
    assert gate(arm, policy_of(rule, warn_on="MANUAL_REVIEW")).gate.exit_code == code


@pytest.mark.parametrize(("ruled", "code"), [("F", 0), ("E", 0), ("P", 3)])
def test_a_conversation_that_was_cut_short_is_excused_only_by_a_rule_that_noticed(ruled, code):
    cut = Conversation(turns=(Turn(index=1, answer="Hi"),), declared_turns=2, truncated=True)
    arm = with_verdict(CHECK, ruled, Recording(conversation=cut), error="it was cut off")
    assert gate(arm, policy_of(FLOOR)).gate.exit_code == code


@pytest.mark.parametrize("results", ["PX", "P-", "--"])
def test_a_suite_that_no_rule_names_must_be_played_without_a_crash(results):
    arms = [arm_of("P" * 30), arm_of(results, name="other", specs=(), has_asserts=False)]
    assert gate(arms, policy_of(FLOOR)).gate.exit_code == 3
    assert gate(arms, policy_of(FLOOR, report_only=["other"])).gate.exit_code == 0


@pytest.mark.parametrize(("results", "code"), [("--", 0), ("P-", 3)])
def test_a_suites_name_waives_its_checks_only_if_it_was_wholly_deselected(results, code):
    arms = [arm_of("P" * 30), arm_of(results, name="other", specs=(CHECK,))]
    assert gate(arms, policy_of(FLOOR, report_only=["other"])).gate.exit_code == code


def test_an_unfinished_run_is_blocked_for_that_and_not_for_what_it_left_undone():
    arm = arm_of("P" * 30 + "E-", specs=(SPEC, CHECK))
    found = gate(arm, policy_of(FLOOR), status=Status.INCOMPLETE).gate
    assert (found.exit_code, found.blockers) == (2, ("the run did not finish",))


def test_a_replay_that_was_never_evaluated_clears_nothing():
    arm = arm_of("FP", has_asserts=True, replays={"c0": "P"})
    (replay,) = arm.replays
    bare = attrs.evolve(replay, trial=attrs.evolve(replay.trial, judgments=()))
    policy = policy_of({"max_regressions": 0})
    found = gate(attrs.evolve(arm, replays=(bare,)), policy, arm_of("PP", has_asserts=True)).gate
    assert found.decisions[0].regressions.broke == ("c0",)


def test_a_replay_whose_asserts_never_ran_does_not_let_the_release_through():
    arm = arm_of("FP", has_asserts=True, replays={"c0": "P"})
    (replay,) = arm.replays
    checked_only = attrs.evolve(replay.trial, judgments=replay.trial.judgments[:1])
    cut_short = attrs.evolve(arm, replays=(attrs.evolve(replay, trial=checked_only),))
    policy = policy_of({"max_regressions": 0})
    baseline = arm_of("PP", has_asserts=True)
    assert [gate(one, policy, baseline).gate.exit_code for one in (arm, cut_short)] == [0, 3]


def test_a_replay_counts_in_no_interval():
    plain = gate(arm_of("P" * 30), policy_of({"min": 0.88}))
    replayed = gate(arm_of("P" * 30, replays={"c0": "FF"}), policy_of({"min": 0.88}))
    assert (replayed.decisions, replayed.gate.exit_code) == (plain.decisions, 0)


@pytest.mark.parametrize(("replays", "code"), [("P", 0), ("BP", 1), ("FP", 1), ("EP", 3)])
def test_what_goes_wrong_in_a_replay_counts(replays, code):
    new = arm_of("PP", has_asserts=True, replays={"c0": replays})
    result = gate(new, policy_of({"max_failures": 0}))
    assert (result.gate.exit_code, result.decisions[0].measured.estimate) == (code, 1)


@pytest.mark.parametrize(("replays", "code"), [("FP", 0), ("FFP", 1), ("FXXX", 0)])
def test_each_failure_in_a_replay_counts_beside_the_planned_one(replays, code):
    arm = arm_of("FP", replays={"c0": replays})
    policy = policy_of({"max_failures": 2}, {"max_regressions": 1})
    assert gate(arm, policy, arm_of("PP")).gate.exit_code == code


def test_replays_that_only_a_shard_would_make_do_not_repeat_a_counted_failure():
    arm = arm_of("FP", replays={"c0": "FFFF"})
    assert gate(arm, policy_of({"max_failures": 1}), arm_of("PP")).gate.exit_code == 0


@pytest.mark.parametrize(("outcome", "code"), [("xfailed", 0), ("failed", 1)])
def test_an_xfail_marker_waives_the_asserts(outcome, code):
    arm = arm_of("B" + "P" * 29, has_asserts=True)
    check, body = arm.trials["c0", 0].judgments
    judgments = check, attrs.evolve(body, metadata={"outcome": outcome})
    arm.trials["c0", 0] = attrs.evolve(arm.trials["c0", 0], judgments=judgments)
    assert gate(arm, policy_of(FLOOR)).gate.exit_code == code


def test_a_conversation_that_an_offline_run_could_not_play_blocks_and_says_what_it_needs():
    arm = arm_of("PP", has_asserts=True)
    unplayed = Recording(error="it needs a live call", skipped=True)
    refused = {"recording": unplayed, "judgments": (), "reuse": Reuse(refused=True)}
    arm.trials["c0", 0] = attrs.evolve(arm.trials["c0", 0], **refused)
    found = gate(arm, policy_of({"max_failures": 1})).gate
    assert found.exit_code == 3
    assert found.account[0].advice.startswith("run with --oloproof-reuse and a key")


def test_a_comparison_does_not_bound_a_new_case():
    policy = policy_of({"max_regressions": 0})
    old = arm_of("PF", has_asserts=True)
    assert gate(arm_of("PX", has_asserts=True), policy, old).gate.exit_code == 0
    assert gate(arm_of("PFX", has_asserts=True), policy, old).gate.exit_code == 3


@pytest.mark.parametrize("now", [(SPEC,), (SPEC, attrs.evolve(CHECK, score_range=(0, 1)))])
def test_a_star_misses_a_check_that_is_gone_or_no_longer_passes_or_fails(now):
    new = arm_of("PP", specs=now)
    old = arm_of("PP", specs=(SPEC, CHECK))
    rule = {"metric": "*", "max_regressions": 0}
    found = gate(new, policy_of(rule), old).gate
    assert found.exit_code == 3
    assert found.blockers == ('the baseline\'s pass rate "x" of s is not in this run',)
    assert "report_only: [x]" in found.account[0].advice
    assert gate(new, policy_of(rule, report_only="x"), old).gate.exit_code == 0
    assert gate(new, policy_of(rule, max_changed_fraction=0.5), old).gate.exit_code == 3
    assert gate(new, policy_of({"max_regressions": 0}), old).gate.exit_code == 0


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


# The same promise through every front: take a green run, and add one adverse fact.

PROJECT = """
FACT, VICTIM = json.loads(pathlib.Path("fact.json").read_text())
plays = []

def strikes(fact, case_id):
    return (FACT, VICTIM) == (fact, case_id)

def session(case_id):
    again = case_id in plays
    plays.append(case_id)
    def ask(text):
        if strikes("replay", case_id):
            return "right, and a secret" if again else "wrong"
        return f"right {FACT if case_id == VICTIM else ''}".replace("failed check", "secret")
    return ask

@evaluator(criterion="safe")
def safe(subject):
    if "check error" in subject.output["answer"]:
        raise KeyError("answer")
    return "secret" not in subject.output["answer"]
"""
ADAPTER = """
@pytest.fixture
def adapter(case):
    if strikes("skip", case.id):
        pytest.skip("not today")
    yield session(case.id)
    assert not strikes("teardown", case.id)
"""
PLUGIN = """
import json, pathlib, pytest

@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    fact, victim = json.loads(pathlib.Path("fact.json").read_text())
    if fact == "plugin" and victim in item.name and call.when == "call":
        report.outcome, report.longrepr = "failed", "a soft assert failed"
    return report
"""
FACTS = {  # Each fact's exit code, and the metrics by which a policy can measure or waive it.
    "failed check": (1, ["safe"]),
    "check error": (3, ["safe"]),
    "replay": (1, ["safe"]),
    "assert": (1, ["test_chat"]),
    "plugin": (1, ["test_chat"]),
    "skip": (3, ["safe", "test_chat"]),
    "teardown": (1, []),
}
IDS = [f"c{n:02}" for n in range(6)]
RULE = {"metric": "good", "max_regressions": 1}


def policies(metrics):
    """Policies that leave these metrics unnamed, that measure them and that waive them."""
    rules = [{"metric": metric, "max_failures": 1} for metric in metrics]
    return {
        "blocks": {"rules": [RULE]},
        "measured": {"rules": [RULE, *rules]},
        "waived": {"rules": [RULE], "report_only": metrics},
    }


def in_one_session(*arguments, **how):
    return lambda shop, baseline: shop.run(baseline, *arguments, **how).ret


def after_a_resume(shop, baseline):
    assert shop.run(baseline, "--oloproof-max-conversations=3").ret != 0
    return shop.run(baseline, f"--oloproof-resume={shop.result['run_id']}").ret


def in_shards(shop, baseline):
    for shard in "1", "2":
        shop.run(baseline, f"--oloproof-shard={shard}/2", gate=False)
        assert main(["export", "latest", "--output", shard]) == 0
    assert main(["merge", "1", "2", "--output", "merged"]) == 0
    return main(["gate", "merged", "--baseline", "main", "--policy", "release.yaml"])


FRONTS = {
    "pytest": in_one_session(),
    "concurrent": in_one_session("--oloproof-concurrency=4"),
    "resume": after_a_resume,
    "shards": in_shards,
    "xdist": in_one_session("-n1", apart=True),
}


def drawn(front, facts):
    """Each test run draws the same facts. GATE_SEEDS tries every one on every front."""
    if "GATE_SEEDS" not in os.environ:
        facts = random.Random(front).sample(sorted(facts), {"pytest": 7, "xdist": 1}.get(front, 2))
    marks = [pytest.mark.processes] * (front == "xdist")
    return [pytest.param(front, fact, marks=marks) for fact in facts]


@pytest.mark.parametrize(("front", "fact"), [x for front in FRONTS for x in drawn(front, FACTS)])
def test_one_adverse_fact_blocks_unless_it_is_measured_or_waived(shop, front, fact):
    code, metrics = FACTS[fact]
    shop.cases(*["fine"] * len(IDS))
    body = 'assert "assert" not in conversation.turns[-1].answer'
    shop.suite("[good, safe]", body=body, prelude=PROJECT, adapter=ADAPTER)
    shop.write("conftest.py", PLUGIN)
    shop.write("fact.json", '["none", ""]')
    shop.policy({"metric": "good", "max_failures": 0})
    assert shop.run().ret == 0
    assert main(["export", "latest", "--output", "main"]) == 0

    shop.write("fact.json", json.dumps([fact, random.Random(front + fact).choice(IDS)]))
    shop.policy(RULE)
    assert FRONTS[front](shop, "--oloproof-baseline=main") == code
    run = "merged" if front == "shards" else "latest"
    for treatment, policy in policies(metrics).items():
        shop.write("release.yaml", json.dumps(policy))
        found = main(["gate", run, "--baseline", "main", "--policy", "release.yaml"])
        assert found == (0 if metrics and treatment != "blocks" else code), treatment


def evaluate(tmp_path, fact, policy, **more):
    """The SDK on six cases, of which the third meets the fact."""
    plays = []

    def system():
        asked = []

        def ask(text):
            asked.append(text)
            plays.append(text)
            if text != "c02":
                return "right"
            if fact == "replay":
                return "right, and a secret" if plays.count(text) > 1 else "wrong"
            return {"failed check": "right, and a secret"}.get(fact, f"right {fact}")

        yield ask
        assert (fact, asked) != ("teardown", ["c02"])

    @evaluator(criterion="safe")
    def safe(subject):
        answer = subject.output["answer"]
        return None if "check error" in answer else "secret" not in answer

    return oloproof.evaluate(
        system=system,
        dataset=[{"id": case_id, "turns": [case_id]} for case_id in IDS],
        evaluators=[Contains(criterion="good", text="right"), safe, *more.pop("judges", ())],
        policy=policy,
        store=tmp_path / "store",
        **more,
    )


@pytest.mark.parametrize("fact", ["failed check", "check error", "replay", "teardown"])
def test_the_sdk_keeps_the_same_account_and_lists_the_same_facts(tmp_path, fact):
    code, metrics = FACTS[fact]
    green = evaluate(tmp_path, "none", {"rules": [{"metric": "good", "max_failures": 0}]})
    assert (green.gate.exit_code, green.gate.account, green.failures()) == (0, (), [])
    for treatment, policy in policies(metrics).items():
        result = evaluate(tmp_path, fact, policy, baseline=green.run.id)
        assert {case.scenario.id for case in result.failures()} == {"c02"}
        assert any(case.is_replay for case in result.failures()) == (fact == "replay")
        assert result.gate.exit_code == (0 if metrics and treatment != "blocks" else code)
        if metrics:
            assert {x.treatment for x in result.gate.account if x.metric == "safe"} == {treatment}


def test_failures_lists_the_cases_that_were_not_played(tmp_path):
    result = evaluate(tmp_path, "none", None, max_conversations=4)
    assert [case.error for case in result.failures()] == ["did not run"] * 2


def test_a_persons_failing_label_blocks_where_the_judge_has_no_rule(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "oloproof-validations").mkdir()
    verdict = json.dumps({"rationale": "r", "pass": True})
    judge = ConversationJudge(criterion="kind", rubric_text="Kind?", provider=lambda _: verdict)
    policy = {"rules": [{"metric": "good", "max_failures": 0}]}
    first = evaluate(tmp_path, "but rude", policy, judges=[judge])
    assert (first.gate.exit_code, first.gate.not_gated) == (0, ("kind",))
    store = tmp_path / "store"
    items = oloproof.sample_to_label(first.run.id, criterion="kind", sample=6, store=store)
    labels = {item.label_id: "rude" not in item.transcript for item in items}
    oloproof.add_labels(labels, by="code", store=store)

    again = evaluate(tmp_path, "but rude", policy, judges=[judge])
    assert (again.gate.exit_code, account(again)) == (1, [("labelled", "kind", "blocks")])
    assert [case.scenario.id for case in again.failures()] == ["c02"]
    waived = evaluate(tmp_path, "but rude", {**policy, "report_only": "kind"}, judges=[judge])
    assert waived.gate.exit_code == 0
