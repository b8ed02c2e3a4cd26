"""A judge's error on a transcript repeats with each copy of it, so it does not average out."""

from pathlib import Path

import pytest
from judged import judge, label, row, run

import oloproof

GOOD = (True, True)
BAD = (False, False)
FLOOR = {"metric": "good", "min": 0.75}


@pytest.fixture(autouse=True)
def validated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run([GOOD] * 30 + [BAD] * 30, prefix="labelled")
    label()
    oloproof.validate_judge("good", by="model")


def traffic(common, pair=GOOD, **fields):
    """Half of 120 conversations are copies of one, and a twentieth are bad."""
    copies = [{**row(common, pair), "id": f"copy{n}", **fields} for n in range(60)]
    return copies + [row(f"c{n}", BAD if n < 6 else GOOD) for n in range(60)]


def decided(rows, **settings):
    (decision,) = run(
        None, rows=rows, policy={"rules": [FLOOR], "judge_errors": "bounded", **settings}
    ).gate.decisions
    return decision


@pytest.mark.parametrize("basis", ["bounded", "corrected"])
def test_one_unchecked_verdict_cannot_carry_a_rule(basis):
    distinct = [row(f"c{n}", BAD if n < 6 else GOOD) for n in range(120)]
    assert decided(distinct, judge_errors=basis).state == "PASS"
    found = decided(traffic("unseen", (True, False)), judge_errors=basis)
    assert found.reasons == ("judge_error_could_change_outcome",)
    assert "errors that repeat" in found.notes[0]
    assert "labels on this run" in found.advice


def test_a_common_transcript_that_people_have_confirmed_costs_nothing():
    found = decided(traffic("labelled0"))
    assert (found.state, "repeat" in found.notes[0]) == ("PASS", False)


def test_copies_in_one_cluster_are_allowed_for_once():
    assert "repeat" not in decided(traffic("unseen", group_id="faq")).notes[0]


@pytest.mark.parametrize(("common", "status"), [("labelled0", "stopped_early"), ("x", "complete")])
def test_a_run_does_not_stop_for_a_pass_that_copies_would_take_back(common, status):
    result = oloproof.evaluate(
        system=None,
        dataset=traffic(common),
        evaluators=[judge()],
        policy={
            "rules": [{"metric": "good", "min": 0.45, "judge_errors": "bounded"}],
            "stop_early": True,
        },
        seed=1,
    )
    assert result.run.status == status


def test_repeats_of_a_case_are_one_cluster_for_the_judges_error():
    def played(cases, repeats):
        rows = [
            {**row(f"c{n} in wording {repeat}", GOOD), "id": f"c{n}", "repeat": repeat}
            for n in range(cases)
            for repeat in range(repeats)
        ]
        return decided(rows, population="dataset").adjusted.lower

    # This judge could miss one of five cases every time.
    assert played(5, 40) < 0.8 < 0.97 < played(200, 1)


@pytest.mark.parametrize(
    ("old", "new", "code"),
    [("old {}", "new {}", 0), ("canned", "canned", 0), ("old {}", "canned", 3)],
)
def test_a_comparison_allows_for_a_verdict_that_only_one_system_repeats(cli, old, new, code):
    for text in old, new:
        rows = [row(text.format(n) if n < 60 else f"c{n}", GOOD) for n in range(120)]
        run(None, rows=[{**one, "id": f"c{n}"} for n, one in enumerate(rows)])
    Path("p.yaml").write_text("rules: [{metric: good, kind: non_inferiority, margin: 0.1}]")
    assert cli("compare latest latest~1 --policy p.yaml").code == code
