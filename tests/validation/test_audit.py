"""An audit from the sample to the decision, through the commands and the SDK."""

import json
import re
import shlex
import shutil
from pathlib import Path

from judged import AGREEING, counts, judge, label, row, run, truth

import oloproof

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


def test_labels_on_another_run_are_no_audit_until_this_run_draws_them(cli):
    run(AGREEING)
    give(sample(24))
    run(AGREEING)
    assert gate(cli)["adjusted"]["basis"] == "bounded"
    assert "labelled 24 of 24" in cli("review latest --criterion good --by model --sample 24").out
    assert oloproof.validate_judge("good", by="model").audited == 24
    assert gate(cli)["adjusted"]["basis"] == "audited"


def test_turns_are_audited_with_their_conversation_as_the_unit(cli):
    turns = judge("Does {{ outputs }} answer {{ inputs }}?")
    run([], turns, rows=[row(f"c{n}", *[(True, True)] * 10) for n in range(5)])
    label()
    oloproof.validate_judge("good", by="model")
    found = gate(cli)["adjusted"]
    assert (found["n_labels"], found["lower"] < 0.025 ** (1 / 5)) == (50, True)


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
    assert "its audit of 30 labels" in cli("evaluators validate good --by model").out
    assert gate(cli, min=0.7)["state"] == "PASS"


def test_a_record_merged_badly_is_refused_until_it_is_counted_again(cli):
    run(AGREEING)
    items = sample(24)
    path = Path(give(items).record)
    ours = json.loads(path.read_text())
    oloproof.add_labels({item.label_id: False for item in items}, by="second")
    oloproof.validate_judge("good", by="second")
    path.write_text(json.dumps({**json.loads(path.read_text()), "metrics": ours["metrics"]}))
    assert gate(cli, min=0.1)["reasons"] == ["evaluator_not_validated"]
    assert "contradicts" in cli("evaluators list").out
    oloproof.validate_judge("good", by="second")
    assert "contradicts" not in cli("evaluators list").out
    path.write_text(json.dumps({**ours, "labels": []}))
    done = cli("gate latest --policy p.yaml")
    assert (done.code, "damaged" in done.err) == (4, True)
