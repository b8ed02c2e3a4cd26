import collections
import json
import shutil
from pathlib import Path
from typing import Literal

import pytest
from generators import conture
from judged import AGREEING, built, counts, gated, judge, label, record, row, run

import oloproof
from oloproof.evaluators import make_judge

FLOOR = {"rules": [{"metric": "good", "min": 0.2}], "judge_errors": "bounded"}
FORMATS = Path(__file__).parents[1] / "store" / "formats"


def validate():
    return oloproof.validate_judge("good", by="model")


def outcome(result):
    (decision,) = result.decisions
    return decision.state.value, *decision.reasons


def test_a_judge_that_always_passes_never_validates(cli):
    run([(True, True)] * 40)
    label()
    done = cli("evaluators validate good --by model")
    assert (done.code, "a weaker system" in done.out) == (3, True)
    assert (
        outcome(run([(True, True)] * 40, prefix="new", policy=FLOOR))[1]
        == "evaluator_not_validated"
    )
    run([(True, False)] * 5, prefix="weak")
    label()
    found = validate()
    assert (found.valid, found.table, found.more_labels) == (False, ((40, 0), (5, 0)), None)


@pytest.mark.parametrize(
    ("passes", "fails", "wanted"),
    [
        (16, 24, "--sample 20\n"),
        (90, 10, "--sample 50\n"),
        (38, 2, "failed 2; 5 of each are needed, so label a weaker system's run too"),
        (0, 40, "label a better system's run too"),
    ],
)
def test_the_first_sample_advised_could_validate_the_judge(passes, fails, wanted):
    clear = {
        "rules": [{"metric": "good", "min": 0.5 if passes > fails else 0.9}],
        "judge_errors": "bounded",
    }
    result = run([(True, True)] * passes + [(False, False)] * fails, policy=clear)
    assert wanted in result.decisions[0].advice


def test_a_changed_rubric_voids_the_validation_and_the_gate_says_so(cli):
    run(AGREEING)
    label()
    assert validate().valid
    assert outcome(run([(True, True)] * 24, prefix="new", policy=FLOOR))[0] == "PASS"
    changed = run(AGREEING, judge("Is {{ conversation }} kind?"), prefix="new", policy=FLOOR)
    assert "its rubric changed after it was validated" in changed.decisions[0].explanation
    done = cli("evaluators validate good --by model")
    assert (done.code, "no labels since its rubric changed" in done.err) == (3, True)
    new, old = cli("evaluators list --json").data
    assert (new["labels"], old["labels"], old["status"]) == (0, 24, "valid")
    assert cli(f"evaluators validate {old['id']} --by model").code == 0


def test_a_transcript_counts_once_over_runs_people_and_copies():
    copies = [{**row("same", (True, True)), "id": f"copy{n}"} for n in range(30)]
    for by in "one", "two":
        run([], rows=[*copies, row("other", (False, False))])
        assert label(by=by) == 2
    assert validate().table == ((1, 0), (0, 1))


def test_a_conflict_counts_against_the_judge_in_either_order():
    run(AGREEING)
    label(3, by="early", answer=lambda item: not item.case.metadata["truth"][0])
    label()
    label(5, by="late", answer=lambda item: not item.case.metadata["truth"][0])
    found = validate()
    assert (found.n_labels, found.conflicts, len(found.disagreements)) == (24, 5, 5)
    assert not found.valid


def test_the_labels_asked_for_are_about_enough():
    pairs = ([(True, True)] * 9 + [(False, False)] * 9 + [(True, False), (False, True)]) * 10
    run(pairs[:20])
    label()
    more = validate().more_labels
    assert more == 3  # The lower bound of 90% agreement passes 0.70 at 23 labels.
    run(pairs[:20], prefix="more")
    label()
    assert validate().valid


def test_a_fresh_checkout_adds_to_the_committed_labels_and_bad_news_replaces_good(cli):
    run(AGREEING)
    label()
    path = Path(validate().record)
    text = path.read_text()
    assert not any(word in text for word in ("SECRET", "#c1", "run_"))
    validate()
    assert path.read_text() == text
    shutil.rmtree(".oloproof")
    run([(True, False)] * 12, prefix="later")
    label()
    assert "12 labels not yet counted" in cli("evaluators list").out
    found = validate()
    assert (found.valid, found.table) == (False, ((12, 0), (12, 12)))
    assert outcome(run(AGREEING, prefix="new", policy=FLOOR))[1] == "evaluator_not_validated"


def test_each_label_of_a_judge_is_trusted_on_its_own():
    graded = judge(feedback_value_type=Literal["great", "fine", "poor"], passing=["great", "fine"])
    pairs = [("great", "great")] * 20 + [("great", "fine")] * 6 + [("poor", "poor")] * 20
    run(pairs, graded)
    label()
    found = validate()
    assert (found.valid, found.table) == (True, ((20, 0, 0), (6, 0, 0), (0, 0, 20)))
    assert {trust.metric: trust.valid for trust in found.metrics} == {
        "good": True,
        "good.great": True,
        "good.fine": False,
        "good.poor": True,
    }
    rare = {"rules": [{"metric": "good.fine", "max": 0.5}]}
    assert outcome(run(pairs, graded, prefix="new", policy=rare))[1] == "evaluator_not_validated"


def test_a_score_judge_is_validated_on_its_scale():
    scored = judge(feedback_value_type=int, score_range=(1, 5))
    run([(5, 5)] * 20 + [(5, "4,0")] * 10 + [(1, 1)] * 30, scored)
    label()
    found = validate()
    assert (found.valid, found.classes) == (True, ("1", "4", "5"))
    assert found.metrics[0].bias.estimate == pytest.approx(10 * 0.25 / 60)


def test_turn_labels_are_clustered_by_conversation():
    turns = judge("Does {{ outputs }} answer {{ inputs }}?")
    run([], turns, rows=[row(f"c{n}", *[(True, True), (False, False)] * 6) for n in range(4)])
    assert label() == 48
    found = validate()
    assert not found.valid
    assert found.metrics[0].agreement.interval.lower == pytest.approx(0.025 ** (1 / 4), abs=1e-3)


def test_a_lenient_judge_that_validates_cannot_pass_a_system_below_the_floor():
    """The system is right 80% of the time, and the judge misses half of its failures."""
    run = built([True] * 450 + [False] * 50)
    labels = [record(counts(both=120, only_judge=15, neither=15))]
    assert outcome(gated(run, [], {"min": 0.85}, require_validated_evaluators=False))[0] == "PASS"
    result = gated(run, labels, {"min": 0.85}, judge_errors="bounded")
    assert result.judges[0].valid
    assert outcome(result) == ("INSUFFICIENT_EVIDENCE", "judge_error_could_change_outcome")


def test_conture_ratings_give_the_kappa_worked_out_by_hand(shared_data):
    """People's ratings are the Mechanical Turk workers' of alexa/conture (CC-BY-4.0)."""

    def by_length(answer):
        return "2" if len(answer) > 60 else "1" if len(answer) > 25 else "0"

    def provider(request):
        return json.dumps({"rationale": "", "value": by_length(request.subject.turn.answer or "")})

    lengthy = make_judge(
        name="good",
        instructions="Rate {{ outputs }} as a reply to {{ inputs }}.",
        feedback_value_type=["0", "1", "2"],
        provider=provider,
    )
    rows = list(conture(shared_data / "conture" / "data.json"))
    run([], lengthy, rows=rows)
    items = oloproof.sample_to_label("latest", criterion="good", sample=300)
    ratings = {x.label_id: x.case.expected["turns"][x.turn - 1]["rating"] for x in items}
    assert oloproof.add_labels(ratings, by="ConTurE's raters") == 300
    answers = {str(r["id"]): [m["content"] for m in r["messages"][1::2]] for r in rows}
    pairs = [(str(ratings[x.label_id]), by_length(answers[x.case.id][x.turn - 1])) for x in items]
    agreed = sum(people == machine for people, machine in pairs) / 300
    people, machine = map(collections.Counter, zip(*pairs, strict=True))
    chance = sum(people[c] * machine[c] for c in "012") / 300**2
    found = validate()
    assert found.kappa == pytest.approx((agreed - chance) / (1 - chance))
    assert not found.valid


def test_version_1_of_the_labels_and_of_the_record_opens_whole(cli):
    Path(".oloproof").mkdir()
    shutil.copy(FORMATS / "labels-v1.sqlite", ".oloproof/labels.sqlite")
    from_store = validate()
    assert (from_store.valid, from_store.table) == (True, ((12, 0), (0, 12)))
    written = json.loads(Path(from_store.record).read_text())
    kept = json.loads((FORMATS / "validation-v1.json").read_text())
    assert {**written, "validated_at": ""} == {**kept, "validated_at": ""}
    shutil.copy(FORMATS / "validation-v1.json", from_store.record)
    assert cli("evaluators list --json").data[0]["status"] == "valid"


def test_transcripts_are_recognised_as_in_version_1():
    run(AGREEING)
    label()
    written = json.loads(Path(validate().record).read_text())
    assert written["labels"] == json.loads((FORMATS / "validation-v1.json").read_text())["labels"]
