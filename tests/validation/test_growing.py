"""An audit that grows is decided at its first size, and then only as that doubles."""

import json
import re
import shutil
import types
from pathlib import Path

import pytest
from judged import counts, judge, row, run, truth
from reviewing import Client, serve  # noqa: F401

import oloproof
from oloproof.evaluators import make_judge

# ruff: noqa: F811

GOOD = [(True, True)]
NEAR = counts(both=270, only_people=6, only_judge=6, neither=18)


def policy(limit):
    return {"rules": [{"metric": "good", "min": limit}]}


def gate(cli, limit):
    Path("p.yaml").write_text(json.dumps(policy(limit)))
    return cli("gate latest --policy p.yaml --json").data["gate"]["decisions"][0]


def give(size, until=None, answer=truth, reference="latest", start=0, **options):
    items = oloproof.sample_to_label(reference, criterion="good", sample=size, **options)
    oloproof.add_labels({x.label_id: answer(x) for x in items[start:until]}, by="model")


def advised(decision):
    return [int(size) for size in re.findall(r"--sample (\d+)", decision["advice"])]


def standing(serve, limit):
    """The size of the sample that a new review page opens with, and what its end screen says."""
    Path("page.yaml").write_text(json.dumps(policy(limit)))
    page = Client(serve("latest --criterion good" + (" --policy page.yaml" if limit else "")))
    return types.SimpleNamespace(size=len(page.ids), **page.send("/ending").json())


def test_more_labels_count_only_at_twice_four_and_eight_times_the_first_size(cli):
    run(GOOD * 170)
    counted = []
    for size in (20, 39, 40, 159, 169, 170):
        give(size)
        counted.append(gate(cli, 0.5)["adjusted"]["n_labels"])
    assert counted == [20, 20, 40, 80, 160, 170]


def test_a_later_look_is_allowed_a_fifth_of_the_error(cli):
    run(GOOD * 40)
    give(20)
    give(40)
    assert gate(cli, 0.5)["adjusted"]["lower"] == pytest.approx(0.005 ** (1 / 40))
    assert "The audit has grown" in gate(cli, 0.5)["notes"][1]
    run(GOOD * 40, prefix="other")
    give(40)
    assert gate(cli, 0.5)["adjusted"]["lower"] == pytest.approx(0.025 ** (1 / 40))


def test_between_two_looks_the_last_decision_stands_unless_the_labels_would_fail_it(cli):
    run(GOOD * 200)
    give(60)
    first = gate(cli, 0.85)
    give(62, answer=lambda item: False, start=60)
    between = gate(cli, 0.85)
    assert (between["state"], between["adjusted"]) == ("PASS", first["adjusted"])
    assert between["notes"][1:] == [
        "It is next decided at a sample of 120, with the 2 later labels."
    ]
    give(110, answer=lambda item: False, start=60)
    withheld = gate(cli, 0.85)
    assert (withheld["reasons"], advised(withheld)) == (["audit_needed"], [120])


def test_stopping_short_of_the_first_size_buys_no_pass(cli):
    run(GOOD * 200)
    give(100, until=40)
    found = gate(cli, 0.85)
    assert (found["reasons"], advised(found)) == (["audit_needed"], [100])
    give(100, until=99)
    assert gate(cli, 0.85)["state"] == "PASS"


def test_the_first_size_outlasts_another_seed_a_rerun_and_another_checkout(cli):
    run(GOOD * 200)
    give(30)
    oloproof.validate_judge("good", by="model")
    shutil.rmtree(".oloproof")
    run(GOOD * 200, judge("Is {{ conversation }} fine?"))
    for seed in (0, 1):
        give(50, seed=seed)
        assert gate(cli, 0.5)["adjusted"]["n_labels"] == 30


def test_before_any_label_a_smaller_first_size_replaces_a_larger(cli, serve):
    run(GOOD * 200)
    oloproof.sample_to_label("latest", criterion="good", sample=150)
    assert advised(gate(cli, 0.85)) == [150]
    give(5)  # This is too small to decide, and sets no size.
    give(150, until=0)
    assert standing(serve, 0.85).size == 150
    run(GOOD * 200, prefix="other")
    oloproof.sample_to_label("latest", criterion="good", sample=150)
    give(40)
    assert gate(cli, 0.85)["state"] == "PASS"


def test_a_record_without_a_first_size_is_decided_as_it_was_and_grows_from_there(cli):
    run(GOOD * 200)
    give(30)
    before = gate(cli, 0.9)["adjusted"]
    path = Path(oloproof.validate_judge("good", by="model").record)
    record = json.loads(path.read_text())
    del record["audits"][0]["looks"]
    path.write_text(json.dumps(record))
    Path(".oloproof/labels.sqlite").unlink()
    assert gate(cli, 0.9)["adjusted"] == before
    give(70)
    assert gate(cli, 0.9)["adjusted"]["n_labels"] == 60


def test_advice_and_the_page_name_only_sizes_that_are_looked_at_until_it_is_settled(cli, serve):
    run(NEAR)
    sizes = []
    while not (step := standing(serve, 0.86)).settled:
        assert not sizes or set(advised(gate(cli, 0.86))) <= {120, 240, 300}
        sizes.append(step.size)
        give(step.size)
    assert sizes == [60, 120, 240, 300][: len(sizes)]
    assert len(sizes) > 1
    assert (gate(cli, 0.86)["state"], "PASS" in step.advice) == ("PASS", True)
    assert standing(serve, None).settled


def test_the_page_says_to_stop_where_no_label_is_left_to_give(serve):
    run(counts(both=9, neither=1))
    give(standing(serve, 0.85).size)
    ending = standing(serve, 0.85)
    assert (ending.settled, "cannot settle" in ending.advice) == (True, True)


def test_a_validation_says_how_many_labels_its_audit_has_once_they_can_decide(cli):
    run(GOOD * 40)
    audited = []
    for size in 19, 20:
        give(size)
        audited.append(cli("evaluators validate good --by model --json").data["audited"])
    assert audited == [0, 20]


def test_repeated_transcripts_are_advised_as_the_sample_counts_them(cli):
    run([], rows=[{**row(f"t{n % 100}", GOOD[0]), "id": f"c{n}"} for n in range(300)])
    give(20)
    (size,) = advised(gate(cli, 0.93))
    give(size)
    assert (size in (40, 80), gate(cli, 0.93)["state"]) == (True, "PASS")


def test_a_larger_run_of_repeated_transcripts_is_asked_for_fewer_labels_than_it_has_draws(cli):
    run([], rows=[{**row(f"t{n % 20}", GOOD[0]), "id": f"c{n}"} for n in range(60)])
    give(20)
    found = gate(cli, 0.97)
    (size,) = advised(found)
    assert size == round((60 + found["more_cases"]) / 2 / 3)


def test_a_judge_that_was_fitted_to_an_audit_gains_nothing_from_it(cli):
    """People fail a fifth. The edited judge knows the audited failures by heart, and no others."""
    rows = [row(f"c{n}", (True, n % 5 > 0)) for n in range(200)]
    run([], rows=rows)
    give(60)
    items = oloproof.sample_to_label("latest", criterion="good", sample=60)
    failed = {item.case.id for item in items if not truth(item)}

    def by_heart(request):
        case_id = request.subject.output["answer"].partition("#")[2]
        return json.dumps({"rationale": "", "value": case_id not in failed})

    edited = make_judge(name="good", instructions="{{ conversation }} Fine?", provider=by_heart)
    run([], edited, rows=rows)
    found = gate(cli, 0.82)
    assert found["adjusted"]["estimate"] == pytest.approx(1 - len(failed) / 60)
    assert found["state"] == "INSUFFICIENT_EVIDENCE"
