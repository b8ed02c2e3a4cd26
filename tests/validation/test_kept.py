"""Labels that outlive a judge."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from judged import AGREEING, counts, judge, label, row, run
from model_server import chat, server, verdict  # noqa: F401

import oloproof
from oloproof.evaluators import ConversationJudge, make_judge

FLOOR = {"rules": [{"metric": "good", "min": 0.6}], "judge_errors": "bounded"}
KEPT = Path("oloproof-labels/good.jsonl")
RELEASED = Path(__file__).parents[1] / "released" / "0.1.0"
GOOD_RUN = [(True, True)] * 40
EDITED = "Is {{ conversation }} really good?"


def keep(pairs=AGREEING, **options):
    run(pairs, **options)
    label()
    return oloproof.validate_judge("good", by="model", keep=True)


def lines():
    return [json.loads(line) for line in KEPT.read_text().splitlines()]


def answering(answer):
    """A new version of the judge, which answers from the text of the reply."""

    def provider(request):
        return json.dumps({"rationale": "", "value": answer(request.subject.output["answer"])})

    return make_judge(name="good", instructions=EDITED, provider=provider)


def test_an_edited_judge_decides_in_a_fresh_checkout_and_its_run_needs_nothing_else(cli):
    assert keep(counts(50, 0, 0, 50)).kept.n_transcripts == 100
    counted = sum(not line["for_reading"] for line in lines())
    assert 55 < counted < 80
    shutil.rmtree(".oloproof")
    (found,) = run(GOOD_RUN, judge(EDITED), prefix="new", policy=FLOOR).decisions
    assert (found.state, found.adjusted.n_labels) == ("PASS", counted)
    (listed,) = cli("evaluators list --json").data
    assert (listed["status"], listed["agreement"]["estimate"]) == ("valid on the kept labels", 1)
    Path("p.yaml").write_text(json.dumps(FLOOR))
    cli("export latest --output bundle")
    for folder in ".oloproof", "oloproof-labels", "oloproof-validations":
        shutil.rmtree(folder)
    assert cli("gate bundle --policy p.yaml").code == 0


@pytest.mark.parametrize(
    "answer",
    [lambda text: True, lambda text: True if text.startswith("true") else "no verdict"],
    ids=["passes everything", "gives no verdict on what fails"],
)
def test_a_judge_that_fails_nothing_is_not_valid(answer):
    keep(counts(25, 0, 0, 25))
    (found,) = run(GOOD_RUN, answering(answer), prefix="new", policy=FLOOR).decisions
    assert found.reasons == ("evaluator_not_validated",)


def test_only_the_third_for_reading_is_shown_and_only_the_rest_counts(cli):
    first = keep(counts(20, 0, 20, 20))
    reading = {line["item"] for line in lines() if line["for_reading"]}
    assert (first.n_labels, len(first.disagreements) + first.withheld) == (60, 20)
    assert {x.item for x in first.disagreements} <= reading
    run(GOOD_RUN, judge(EDITED), prefix="new")
    label(20)
    found = oloproof.validate_judge("good", by="model")
    assert (found.n_labels, found.n_reading) == (80 - len(reading), len(reading))
    assert {x.item for x in found.disagreements} == {x.item for x in first.disagreements}
    line = int(found.disagreements[0].where.split(":")[1].split()[0])
    assert lines()[line - 1]["item"] == found.disagreements[0].item
    assert "not listed" in cli("evaluators validate good --by model").out
    shutil.rmtree(".oloproof")
    run(GOOD_RUN, judge(EDITED), prefix="later")
    assert oloproof.validate_judge("good", by="model").table == found.table


def test_labels_under_an_earlier_version_can_be_kept_after_the_edit(cli):
    run(AGREEING * 2)
    label()
    run(GOOD_RUN, judge(EDITED), prefix="new")
    assert "--keep" in cli("evaluators validate good --by model").err
    assert "kept 48 transcripts (48 new)" in cli("evaluators validate good --by model --keep").out
    assert run(GOOD_RUN, judge(EDITED), prefix="new", policy=FLOOR).gate.exit_code == 0


def test_labels_from_the_first_release_are_kept_while_their_run_is_stored():
    shutil.copytree(RELEASED / "store", ".oloproof")
    Path(".oloproof/runs.sqlite").rename("runs.sqlite")
    lost = oloproof.validate_judge("polite", by="rule", keep=True).kept
    assert (lost.n_transcripts, lost.n_lost) == (0, 24)
    Path("runs.sqlite").rename(".oloproof/runs.sqlite")
    assert oloproof.validate_judge("polite", by="rule", keep=True).kept.n_transcripts == 24


def test_keeping_again_changes_nothing_and_a_corrected_slip_replaces_its_label():
    keep()
    before = KEPT.read_bytes()
    assert oloproof.validate_judge("good", by="model", keep=True).kept.n_new == 0
    assert KEPT.read_bytes() == before
    (item,) = oloproof.sample_to_label("latest", criterion="good", sample=1)
    oloproof.add_labels({item.label_id: "false" in item.transcript}, by="model", replace=True)
    oloproof.validate_judge("good", by="model", keep=True)
    (changed,) = set(KEPT.read_bytes().splitlines()) - set(before.splitlines())
    assert len(json.loads(changed)["labels"]) == 1


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_two_branches_merge_without_a_conflict():
    def git(*words):
        author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        subprocess.run(["git", *author, *words], check=True, capture_output=True)

    def add(prefix):
        for folder in ".oloproof", "oloproof-validations":
            shutil.rmtree(folder, ignore_errors=True)
        keep(AGREEING[::3], prefix=prefix)
        git("add", "oloproof-labels")
        git("commit", "-m", prefix)

    git("init", "-b", "main")
    add("base")
    git("branch", "other")
    add("ours")
    git("checkout", "other")
    add("theirs")
    git("merge", "main", "-m", "merge")
    kept = oloproof.validate_judge("good", by="model", keep=True).kept
    assert (kept.n_transcripts, kept.n_new) == (24, 0)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda line: "<<<<<<< HEAD", "merge conflict marker"),
        (lambda line: line[:40], "damaged"),
        (lambda line: "[]", "damaged"),
        (lambda line: line.replace('"labels"', '"label"'), "it has no 'labels'"),
        (lambda line: line.replace('"answer": "pass"', '"answer": "pas"'), "give pass or fail"),
        (lambda line: line.replace('"for_reading"', '"turn": 7, "x"'), "no turn 7"),
        (lambda line: line.replace('"by": "model"', '"by": 1'), "both as text"),
        (lambda line: line.replace('"item": "', '"item": "x'), "must be digests"),
        (lambda line: line.replace("labels/v1", "labels/v2"), "upgrade"),
    ],
)
def test_a_damaged_line_is_named_and_nothing_is_lost(cli, damage, message):
    keep(GOOD_RUN[:3])
    first, second, third = KEPT.read_text().splitlines()
    KEPT.write_text(text := f"{first}\n{damage(second)}\n{third}\n")
    done = cli("evaluators validate good --by model --keep")
    assert (done.code, "good.jsonl:2: " in done.err, message in done.err) == (2, True, True)
    with pytest.raises(oloproof.OloproofError, match=r"good\.jsonl:2: "):
        run(GOOD_RUN[:1], judge(EDITED))
    assert KEPT.read_text() == text


def test_a_kept_file_that_cannot_be_written_is_named(cli):
    run(GOOD_RUN[:3])
    label()
    KEPT.parent.touch()
    assert "good.jsonl: cannot be written" in cli("evaluators validate good --by model --keep").err


def test_a_later_record_does_not_hide_what_a_run_found_on_the_kept_labels(cli):
    keep(counts(25, 0, 0, 25))
    lenient = answering(lambda text: "#c" in text or text.startswith("true"))
    measured = run(GOOD_RUN, lenient, prefix="new").run.id
    KEPT.unlink()
    run(AGREEING, lenient, prefix="easy")
    label()
    assert oloproof.validate_judge("good", by="model").valid
    Path("p.yaml").write_text(json.dumps(FLOOR))
    (found,) = cli(f"gate {measured} --policy p.yaml --json").data["gate"]["decisions"]
    assert found["reasons"] == ["evaluator_not_validated"]


def test_a_file_as_an_editor_saves_it_reads_the_same():
    keep()
    KEPT.write_bytes(b"\xef\xbb\xbf" + KEPT.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert oloproof.validate_judge("good", by="model", keep=True).kept.n_new == 0


def test_labels_on_another_scale_are_left_out_and_the_run_says_so():
    keep()
    scored = judge(feedback_value_type=int, score_range=(0, 1))
    result = run([(1, 1)] * 30, scored, policy=FLOOR)
    assert "none of the kept labels" in result.decisions[0].explanation
    assert any("24 labelled on another scale" in warning for warning in result.warnings)


def test_turns_are_kept_and_judged_again_with_their_conversation():
    pairs = [(True, True), (False, False)]
    rows = [row(f"c{n}", *pairs) for n in range(45)]
    keep([], evaluator=judge("Does {{ outputs }} answer {{ inputs }}?"), rows=rows)
    edited = judge("Does {{ outputs }} really answer {{ inputs }}?")
    (trust,) = run([], edited, rows=rows[:1]).judges
    assert (trust.valid, trust.agreement.estimate, trust.n_labels % 2) == (True, 1, 0)


@pytest.mark.parametrize("configured", ["before the run", "after it"])
def test_private_text_reaches_no_sheet_or_kept_line_and_is_not_judged_as_said(cli, configured):
    address = "someone@example.com"
    rows = [row(address, (True, False)), *(row(f"c{n}", x) for n, x in enumerate(AGREEING))]
    run([], rows=rows, **({"redact": ["email"]} if configured == "before the run" else {}))
    if configured == "after it":
        Path("oloproof.yaml").write_text("redact: [email]")
    cli("labels export latest --criterion good --sample 25 --out l.csv")
    shown = cli("review latest --criterion good --by other --sample 25", "skip\n" * 25).out
    label()
    shown += cli("evaluators validate good --by model --json").out
    shown += cli("evaluators validate good --by model --keep").out
    assert "1 had text masked" in shown
    assert address not in shown + Path("l.csv").read_text() + KEPT.read_text()
    result = run(GOOD_RUN[:1], judge(EDITED))
    assert any("1 masked by redact" in warning for warning in result.warnings)


@pytest.mark.parametrize(("masked", "valid"), [((True, True), True), ((False, False), False)])
def test_a_kept_failure_that_was_masked_counts_against_the_next_judge(masked, valid):
    private = [row(f"someone{n}@example.com", masked) | {"id": f"p{n}"} for n in range(40)]
    rows = [*private, *(row(f"c{n}", x) for n, x in enumerate(AGREEING * 2))]
    assert keep([], rows=rows, redact=["email"]).valid
    (trust,) = run(GOOD_RUN[:1], judge(EDITED), prefix="new").judges
    assert trust.valid == valid


def test_a_second_run_pays_for_no_kept_transcript(server):  # noqa: F811
    server.script(lambda sent: chat(verdict("false #" not in sent.json["messages"][1]["content"])))

    def hosted(rubric):
        return ConversationJudge(
            criterion="good", rubric_text=rubric, base_url=server.url, model="m"
        )

    keep()
    first, second = (run(GOOD_RUN[:2], hosted("Be good."), prefix="new") for _ in range(2))
    assert (len(server.requests), second.run.usage.calls) == (26, 0)
    assert "24 kept transcripts: 24 calls" in str(first)
    assert first.judges == second.judges


def test_private_metadata_is_masked_and_its_transcript_still_counts():
    rows = [row(f"c{n}", pair) for n, pair in enumerate(AGREEING[:3])]
    for one in rows:
        one["metadata"]["customer"] = "someone@example.com"
    kept = keep([], rows=rows, redact=["email"]).kept
    assert (kept.n_masked, "someone@" in KEPT.read_text()) == (0, False)
