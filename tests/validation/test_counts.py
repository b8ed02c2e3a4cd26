"""Rules that count a judge's verdicts, and people's labels in place of those verdicts."""

import json
import shutil
from pathlib import Path

import pytest
from judged import counts, judge, label, row, run

import oloproof

GOOD = (True, True)
MISSED = (True, False)
FALSE_ALARM = (False, True)
NONE = {"max_failures": 0}
SHARP = counts(both=30, neither=30)
LEAKY = counts(both=70, only_judge=14, neither=16)


def validated(pairs):
    run(pairs, prefix="labelled")
    label()
    assert oloproof.validate_judge("good", by="model").valid


def decided(pairs, rule, evaluator=None, **settings):
    policy = {"rules": [{"metric": "good", **rule}], **settings}
    (decision,) = run(pairs, evaluator, policy=policy).decisions
    return decision


@pytest.mark.parametrize(("labels", "state"), [(SHARP, "PASS"), (LEAKY, "INSUFFICIENT_EVIDENCE")])
def test_a_count_needs_a_judge_that_is_shown_to_catch_failures(labels, state):
    validated(labels)
    assert decided([GOOD] * 10, NONE).state == state
    assert decided([GOOD] * 9 + [(False, False)], NONE).state == "FAIL"


def test_labels_on_all_that_the_judge_passed_need_no_valid_judge():
    assert "--sample 10\n" in decided([GOOD] * 10, NONE).advice
    label(9)
    assert decided([GOOD] * 10, NONE).reasons == ("evaluator_not_validated",)
    label(10)
    assert decided([GOOD] * 10, NONE).state == "PASS"


@pytest.mark.parametrize("checked", [True, False])
@pytest.mark.parametrize(("odd_one", "state"), [(MISSED, "FAIL"), (FALSE_ALARM, "PASS")])
def test_a_label_replaces_the_verdict_in_any_run_and_under_any_judge(odd_one, state, checked):
    pairs = [GOOD] * 5 + [odd_one]
    run(pairs)
    label()
    oloproof.validate_judge("good", by="model")
    shutil.rmtree(".oloproof")
    edited = judge("Is {{ conversation }} really good?")
    assert decided(pairs, NONE, edited, require_validated_evaluators=checked).state == state


def test_a_failing_label_stands_against_another_persons_but_not_against_its_correction():
    run([GOOD])
    label()
    label(by="strict", answer=lambda item: False)
    oloproof.validate_judge("good", by="model")
    assert decided([GOOD], NONE).state == "FAIL"
    (item,) = oloproof.sample_to_label("latest", criterion="good")
    oloproof.add_labels({item.label_id: True}, by="strict", replace=True)
    assert decided([GOOD], NONE).state == "PASS"


def test_a_label_on_a_last_turn_says_nothing_of_the_conversation():
    run([GOOD], judge("Does {{ outputs }} answer {{ inputs }}?"))
    label()
    assert decided([GOOD], NONE).state == "INSUFFICIENT_EVIDENCE"


@pytest.mark.parametrize(
    ("pair", "case_id", "code"), [(GOOD, "c", 0), (MISSED, "c", 1), (MISSED, "ann@example.com", 1)]
)
def test_labels_reach_a_bundle_whose_transcripts_are_masked(cli, pair, case_id, code):
    run([], rows=[row("ann@example.com", pair) | {"id": case_id}], redact=["email"])
    label()
    oloproof.validate_judge("good", by="model")
    cli("export latest --output bundle")
    shutil.rmtree(".oloproof")
    Path("p.yaml").write_text(json.dumps({"rules": [{"metric": "good", **NONE}]}))
    assert cli("gate bundle --policy p.yaml").code == code


def test_regressions_need_a_valid_judge_and_say_how_much_it_catches(cli):
    Path("p.yaml").write_text("rules: [{metric: good, max_regressions: 0}]")
    old, new = (run([GOOD] * 5).run.id for _ in range(2))
    assert cli(f"compare {new} {old} --policy p.yaml").code == 3
    validated(LEAKY)
    done = cli(f"compare {new} {old} --policy p.yaml")
    assert (done.code, "fails at least 34% of what people fail" in done.out) == (0, True)


@pytest.mark.parametrize("checked", [True, False])
def test_no_interval_passes_on_verdicts_that_people_have_overturned(checked):
    validated(counts(both=150, neither=150))
    run([MISSED] * 15)
    label()
    settings = {"require_validated_evaluators": checked, "judge_errors": "bounded"}
    found = decided([MISSED] * 15 + [GOOD] * 45, {"min": 0.8}, **settings)
    assert (found.blocks, "people have overturned" in found.explanation) == (True, True)


@pytest.mark.parametrize(("truth", "code"), [(True, 0), (False, 3)])
def test_a_few_labels_on_the_candidate_can_stop_a_comparison(cli, truth, code):
    validated(counts(both=100, neither=100))
    for text in "old", "new":
        run([], rows=[row(f"{text} {n}", GOOD) | {"id": f"c{n}"} for n in range(200)])
    label(10, answer=lambda item: truth)
    Path("p.yaml").write_text("rules: [{metric: good, kind: non_inferiority, margin: 0.1}]")
    assert cli("compare latest latest~1 --policy p.yaml").code == code
