import csv
import io
import random
import re
import shlex
from pathlib import Path
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from judged import AGREEING, judge, row, run, truth

import oloproof
from oloproof.labelling.samples import ToLabel, write_sheet
from oloproof.model.case import Case
from oloproof.model.spec import EvaluatorSpec, read_answer

EXPORT = "labels export latest --criterion good --sample 24 --out l.csv"
IMPORT = "labels import l.csv --by model"


def sample(size, **options):
    return oloproof.sample_to_label("latest", criterion="good", sample=size, **options)


def table():
    return oloproof.validate_judge("good", by="model").table


def exported():
    with open("l.csv", encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def save(rows, delimiter=",", encoding="utf-8", title=""):
    with open("l.csv", "w", encoding=encoding, newline="") as file:
        file.write(title)
        writer = csv.DictWriter(file, rows[0], delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)


def filled(yes="pass", no="fail"):
    return [{**r, "label": yes if "true #" in r["transcript"] else no} for r in exported()]


def test_a_larger_sample_extends_a_smaller_and_the_verdicts_do_not_move_it():
    run(AGREEING)
    ids = [item.case.id for item in sample(20)]
    assert [item.case.id for item in sample(8)] == ids[:8]
    assert [item.case.id for item in sample(20, seed=1)] != ids
    assert ids != sorted(ids)
    always = oloproof.evaluators.ConversationJudge(
        criterion="good", rubric_text="r", provider=lambda request: '{"pass": true}'
    )
    run(AGREEING, always)
    assert [item.case.id for item in sample(20)] == ids


def test_only_what_has_a_verdict_is_sampled(cli):
    run([(True, True), ("no verdict", True)])
    done = cli(EXPORT)
    assert ([r["case_id"] for r in exported()], "only 1 distinct" in done.err) == (["c0"], True)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("review latest --criterion good --by model", 'no verdict on "good" to label'),
        ("review latest --criterion done --by model", '"done" is a code evaluator'),
        ("review latest --by ''", "the name is empty"),
        ("evaluators validate good --by model", "has no labels; give some with"),
        ("evaluators draft done --model openai:/m --out r.md", '"done" is a code evaluator'),
    ],
)
def test_what_cannot_be_labelled_or_measured_is_refused_with_the_cause(cli, command, message):
    evaluators = [judge(), oloproof.evaluators.ConversationCompleted(criterion="done")]
    oloproof.evaluate(system=None, dataset=[row("c", ("no verdict", True))], evaluators=evaluators)
    done = cli(shlex.split(command))
    assert (done.code != 0, message in done.err) == (True, True), done.err


def test_two_judges_of_one_name_are_told_apart_by_id(cli, pytester):
    pytester.makepyfile(
        """
        import pytest
        from judged import judge

        @pytest.fixture
        def adapter():
            return lambda text: "true"

        @pytest.mark.oloproof([{"turns": ["a"]}], evaluators=[judge()])
        def test_one():
            pass

        @pytest.mark.oloproof([{"turns": ["b"]}], evaluators=[judge("Is {{ conversation }} fine?")])
        def test_other():
            pass
        """
    )
    pytester.inline_run("-p", "no:randomly", "-p", "no:asyncio", "-p", "no:django")
    refusal = cli("review latest --criterion good --by model").err
    first = re.search(r"name one by its id: (\w+), ", refusal)[1]
    assert "labelled 1 of 1" in cli(f"review latest --criterion {first} --by model", "y\n").out


def test_review_is_blind_saves_each_label_and_resumes(cli):
    run(AGREEING)
    answers = ["y" if truth(item) else "n" for item in sample(20)]
    review = "review latest --criterion good --by model --sample 20"
    wrong = {"y": "n", "n": "y"}[answers[0]]
    first = cli(review, "\n".join([wrong, "back", "what?", "r", *answers[:5], "skip", ""]))
    assert (first.code, "labelled 5 of 20" in first.out) == (0, True)
    assert first.out.count("good?") == 2
    assert not re.search("SECRET|PASS|FAIL|default", first.out)
    second = cli(review, "\n".join(answers[5:]) + "\n")
    assert ("=== 6 of 20" in second.out, "=== 5 of 20" in second.out) == (True, False)
    assert cli("evaluators validate good --by model --json").data["disagreements"] == []
    assert sum(map(sum, table())) == 20


@pytest.mark.parametrize(
    ("words", "saving"),
    [
        (("pass", "fail"), {}),
        (("TRUE", "FALSE"), {"delimiter": ";", "encoding": "utf-8-sig"}),
        ((" Yes", "no "), {"delimiter": "\t", "encoding": "utf-16"}),
        (("1", "0"), {"title": "Our labels\r\n\r\n"}),
        (("WAHR", "FALSCH"), {"delimiter": ";", "title": "sep=;\r\n"}),
    ],
)
def test_labels_survive_a_spreadsheet(cli, words, saving):
    run([], rows=[row(f"{n:03}", pair) for n, pair in enumerate(AGREEING)])
    cli(EXPORT)
    assert "SECRET" not in Path("l.csv").read_text()
    rows = [{**r, "case_id": int(r["case_id"])} for r in filled(*words)]
    random.Random(0).shuffle(rows)
    save([{key.upper(): value for key, value in reversed(r.items())} for r in rows], **saving)
    assert "24 new labels, 0 already stored, 0 blank" in cli(IMPORT).out
    assert "0 new labels, 24 already stored" in cli(IMPORT).out
    assert table() == ((12, 0), (0, 12))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda r: [{**r, "label": "maybe"}], 'l.csv:25: the label is "maybe"; give pass or fail'),
        (lambda r: [{**r, "label_id": "run_1"}], 'l.csv:25: label_id "run_1" was not sampled'),
        (lambda r: [{**r, "label": x} for x in "yn"], "labelled fail, and pass at l.csv:25"),
    ],
)
def test_an_import_is_all_or_nothing(cli, damage, message):
    run(AGREEING)
    cli(EXPORT)
    *rows, last = [{key: r[key] for key in ("label_id", "label")} for r in filled()]
    save([*rows, *damage(last)])
    done = cli(IMPORT)
    assert (done.code, message in done.err) == (2, True)
    assert cli("evaluators list --json").data[0]["labels"] == 0


def test_blanks_are_passed_over_and_a_filled_sheet_is_never_overwritten(cli):
    run(AGREEING)
    assert [cli(EXPORT).code, cli(EXPORT).code, cli(IMPORT).code] == [0, 0, 2]
    save(filled(no=""))
    assert cli(EXPORT).code == 4
    assert "12 new labels, 0 already stored, 12 blank" in cli(IMPORT).out


def test_a_changed_label_is_a_conflict_unless_it_replaces_a_slip(cli):
    run(AGREEING)
    cli(EXPORT)
    save(filled(no="pass"))
    cli(IMPORT)
    save(filled())
    assert "labelled 12 of these differently" in cli(IMPORT).err
    assert table() == ((12, 12), (0, 0))
    cli(f"{IMPORT} --replace")
    assert table() == ((12, 0), (0, 12))


def test_a_transcript_longer_than_a_cell_is_exported_whole(cli):
    run([], rows=[row("x" * 70_000, (True, True)) | {"id": "long"}])
    cli(EXPORT)
    (found,) = exported()
    assert max(map(len, found.values())) < 32_767
    assert found["transcript"] + found["transcript_2"] + found["transcript_3"] == (
        sample(1)[0].transcript
    )


@given(st.text('=+-@;,\t\r\n" a1', max_size=12))
def test_no_cell_can_become_a_formula_whatever_the_separator(text):
    texts = dict.fromkeys(["transcript", "rubric", "context", "choices"], text)
    item = ToLabel(label_id="a", case=Case(id=text, input=0), turn=None, **texts)
    written = write_sheet([item]).decode("utf-8-sig")
    for delimiter in ",;\t":
        for cells in csv.reader(io.StringIO(written, newline=""), delimiter=delimiter):
            assert not any(cell.startswith(tuple("=+-@")) for cell in cells)


@pytest.mark.parametrize(
    ("spec", "typed", "answer"),
    [
        ({"labels": ("yes", "no"), "passing": ("yes",)}, "TRUE", "yes"),
        ({"labels": ("yes", "no")}, False, "no"),
        ({"labels": ("yes", "no"), "passing": ("no",)}, "pass", None),
        ({"labels": ("done", "open"), "passing": ("done",)}, "fail", "open"),
        ({"labels": ("a_b", "c", "d"), "passing": ("c",)}, "A b", "a_b"),
        ({"labels": ("a_b", "c", "d"), "passing": ("c",)}, "pass", None),
        ({"labels": ("-1", "0", "1")}, "-1", "-1"),
        ({"labels": ("0", "1", "2")}, "-1", None),
        ({"labels": ("a", "b")}, "b?", None),
        ({"score_range": (1, 5)}, "3,5", "3.5"),
        ({"score_range": (1, 5)}, "6", None),
        ({"score_range": (0, 1)}, "nan", None),
        ({"score_range": (0, 1)}, True, None),
        ({}, "2", None),
        ({}, None, None),
    ],
)
def test_answers_are_read_only_where_their_meaning_is_plain(spec, typed, answer):
    spec = EvaluatorSpec(criterion="c", type_name="t", fingerprint="f", **spec)
    assert read_answer(spec, typed) == answer


def test_a_judge_with_three_labels_gets_a_kappa_over_all_of_them(cli):
    run(["aa", "bb", "cc", "ac"], judge(feedback_value_type=Literal["a", "b", "c"]))
    oloproof.add_labels({item.label_id: truth(item) for item in sample(4)}, by="model")
    # They agree on 12/16, and chance would give 5/16.
    assert "kappa over these 3 classes: 0.636" in cli("evaluators validate good --by model").out


def test_a_label_may_have_a_moves_name(cli):
    run([("skip", "skip")] * 2, judge(feedback_value_type=Literal["skip", "stay"]))
    assert "labelled 1 of 2" in cli("review latest --criterion good --by m", "skip\n/skip\n").out
