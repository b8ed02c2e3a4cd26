"""An audit from the sample to the decision, through the commands and the SDK."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from judged import AGREEING, counts, judge, label, row, run, truth

import oloproof

GOOD = [(True, True)]
HARSH = counts(both=123, only_people=19, only_judge=1, neither=7)


def gate(cli, reference="latest", **rule):
    Path("p.yaml").write_text(json.dumps({"rules": [{"metric": "good", "min": 0.8, **rule}]}))
    return cli(f"gate {reference} --policy p.yaml --json").data["gate"]["decisions"][0]


def sample(size, reference="latest", **options):
    return oloproof.sample_to_label(reference, criterion="good", sample=size, **options)


def give(items, by="model"):
    oloproof.add_labels({item.label_id: truth(item) for item in items}, by=by)
    return oloproof.validate_judge("good", by=by)


def test_following_the_advice_passes_a_good_system_in_any_checkout(cli):
    run(HARSH)
    found = gate(cli, judge_errors="audited")
    assert found["reasons"] == ["audit_needed"]
    for _ in range(2):
        if found["state"] != "PASS":
            give(sample(int(re.search(r"--sample (\d+)", found["advice"])[1])))
            found = gate(cli, judge_errors="audited")
    assert (found["state"], found["adjusted"]["basis"]) == ("PASS", "audited")
    assert found["lower"] < 0.8 < found["adjusted"]["lower"]
    assert "People would say about 0.9" in cli("gate latest --policy p.yaml").out
    assert cli("export latest --output bundle").code == 0
    shutil.rmtree(".oloproof")
    assert gate(cli, "bundle", judge_errors="audited") == found


def test_the_audit_ends_at_its_last_label_and_what_was_skipped_is_missing(cli):
    run(AGREEING * 3)
    items = sample(60)
    give(items[:30])
    whole = gate(cli)
    assert (whole["adjusted"]["n_labels"], "skipped" in whole["notes"][0]) == (30, False)
    give(items[39:40])
    gaps = gate(cli)
    assert (gaps["adjusted"]["n_labels"], "the 9 skipped" in gaps["notes"][0]) == (31, True)
    assert gaps["adjusted"]["upper"] > whole["adjusted"]["upper"]


def test_a_repeated_transcript_is_asked_once_and_counts_each_time(cli):
    copies = [{**row("same", (True, False)), "id": f"copy{n}"} for n in range(60)]
    run([], rows=[*copies, *(row(f"c{n}", (True, True)) for n in range(40))])
    items = sample(20)
    assert sum(item.case.id.startswith("copy") for item in items) == 1
    give(items)
    found = gate(cli)
    assert (found["state"], found["adjusted"]["n_labels"] > 35) == ("FAIL", True)
    assert found["adjusted"]["lower"] < 0.4 < found["adjusted"]["upper"]


def test_an_audit_holds_for_any_run_with_the_same_transcripts(cli):
    run(GOOD * 60)
    give(sample(40))
    shutil.rmtree(".oloproof")
    run(GOOD * 60, judge("Is {{ conversation }} really good?"))
    assert (gate(cli)["state"], gate(cli)["adjusted"]["n_labels"]) == ("PASS", 40)
    run(GOOD * 100)
    assert "audit_needed" in gate(cli)["reasons"]


def test_labels_that_happen_to_cover_part_of_a_run_are_no_audit(cli):
    run(GOOD * 60)
    give(sample(60))
    run(GOOD * 60 + [(True, False)] * 40)
    assert "audit_needed" in gate(cli)["reasons"]


def test_older_labels_can_fail_a_rule_but_only_pass_it_if_the_policy_says_so(cli):
    run(AGREEING * 4, prefix="old")
    assert give(sample(96)).valid
    run([(True, False)] * 100)
    found = gate(cli)
    assert (found["reasons"], found["adjusted"]) == (["audit_needed"], None)
    assert gate(cli, judge_errors="bounded")["state"] == "PASS"
    run([(False, False)] * 100, prefix="bad")
    assert (gate(cli)["state"], gate(cli)["adjusted"]["basis"]) == ("FAIL", "bounded")


def test_a_small_run_is_audited_by_labelling_all_of_it_and_needs_no_validation(cli):
    run(GOOD * 12)
    label()
    assert gate(cli, min=0.7)["state"] == "PASS"


def test_a_run_whose_every_transcript_has_a_label_needs_no_sample(cli):
    run(GOOD * 60)
    give(sample(60))
    result = run(GOOD * 30, policy={"rules": [{"metric": "good", "min": 0.8}]})
    assert (result.gate.exit_code, result.warnings) == (0, ())


def test_a_bundle_is_labelled_afterwards_in_another_checkout(cli):
    run(GOOD * 50)
    cli("export latest --output bundle")
    shutil.rmtree(".oloproof")
    give(sample(30, "bundle"))
    shutil.rmtree(".oloproof")
    assert gate(cli, "bundle")["state"] == "PASS"


def test_an_audit_of_the_original_decides_its_masked_bundle(cli):
    rows = [row(f"person{n}@example.com", GOOD[0]) | {"id": f"c{n}"} for n in range(50)]
    run([], rows=rows, redact=["email"])
    give(sample(30))
    cli("export latest --output bundle")
    shutil.rmtree(".oloproof")
    assert gate(cli, "bundle")["state"] == "PASS"


def test_turns_are_audited_with_their_conversation_as_the_unit(cli):
    turns = judge("Does {{ outputs }} answer {{ inputs }}?")
    run([], turns, rows=[row(f"c{n}", *[(True, True)] * 10) for n in range(5)])
    label()
    oloproof.validate_judge("good", by="model")
    found = gate(cli)["adjusted"]
    assert (found["n_labels"], found["lower"]) == (50, pytest.approx(0.025 ** (1 / 5)))


def test_one_system_of_several_is_sampled_and_audited_alone(cli, pytester):
    pytester.makepyfile(
        """
        import pytest
        from judged import judge

        @pytest.fixture(params=["baseline", "new"])
        def adapter(request):
            return lambda text: f"true #{request.param} {text}"

        @pytest.mark.oloproof([{"turns": [str(n)]} for n in range(30)], evaluators=[judge()])
        def test_it():
            pass
        """
    )
    pytester.inline_run("-p", "no:randomly", "-p", "no:asyncio", "-p", "no:django")
    command = shlex.split(gate(cli, judge_errors="audited")["advice"].splitlines()[1])
    assert command[2].endswith(":new")
    done = cli(f"review {command[2]} --criterion good --by model --sample 30", "y\n" * 30)
    assert (done.out.count("#new"), done.out.count("#baseline")) == (30, 0)
    assert "rest on its labels alone" in cli("evaluators validate good --by model").out
    assert gate(cli, min=0.7)["state"] == "PASS"


def test_a_record_merged_badly_is_refused_until_it_is_counted_again(cli):
    run(AGREEING)
    items = sample(24)
    path = Path(give(items).record)
    ours = json.loads(path.read_text())
    oloproof.add_labels({item.label_id: False for item in items}, by="second")
    oloproof.validate_judge("good", by="second")
    path.write_text(json.dumps({**json.loads(path.read_text()), "metrics": ours["metrics"]}))
    run(AGREEING, prefix="later")
    assert gate(cli, min=0.1)["reasons"][0] == "evaluator_not_validated"
    assert "contradicts" in cli("evaluators list").out
    oloproof.validate_judge("good", by="second")
    assert "contradicts" not in cli("evaluators list").out
    path.write_text(json.dumps(ours).replace('"people": "pass"', '"people": "great"'))
    assert "contradicts" in gate(cli, min=0.1)["explanation"]
    assert "a label that the judge cannot give" in cli("evaluators validate good --by x").err
    path.write_text(json.dumps({**ours, "labels": []}))
    done = cli("gate latest --policy p.yaml")
    assert (done.code, "damaged" in done.err) == (4, True)
