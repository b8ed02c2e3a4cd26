"""Labelling with no judge and with notes: the review page's server, imports and the list."""

import concurrent.futures
import csv
import json
import re
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
from judged import AGREEING, judge, parrot, row, run
from reviewing import Client, chat, listed, serve, write_log  # noqa: F401

import oloproof
from oloproof.evaluators import ConversationCompleted, PairwiseJudge, make_judge

# ruff: noqa: F811

TESTS = Path(__file__).parents[1]
KEY = "sk-ant-api03-" + "Zq7" * 30


def test_a_log_is_labelled_with_no_run_and_no_code(serve, listed, cli):
    write_log()
    page = Client(serve())
    first, second, *_ = page.ids
    cases = [page.question(one)["case"] for one in (first, second)]
    page.label(first, "good")
    page.label(second, "bad", " Too curt. ", 2)
    assert listed("case_id", "label", "note", "note_turn", "by", "criterion") == [
        (cases[0], "good", "", None, "model", None),
        (cases[1], "bad", "Too curt.", 2, "model", None),
    ]
    assert re.search(f"{cases[1]} +bad +model +2 +Too curt", cli("labels list").out)
    assert cli("runs --json").data == []


def test_a_label_is_replaced_and_withdrawn_and_keeps_its_note_unless_told(serve, listed):
    write_log()
    page = Client(serve())
    first = page.ids[0]
    page.label(first, "bad", "why", 1)
    page.label(first, "good")
    assert listed("label", "note", "note_turn") == [("good", "why", 1)]
    page.label(first, "good", "")
    assert listed("label", "note", "note_turn") == [("good", "", None)]
    page.label(first, None)
    assert listed("label") == []


@pytest.mark.parametrize(
    "wrong",
    [
        {"token": ""},
        {"token": "é" * 32},
        {"headers": {"Origin": "https://elsewhere.example"}},
        {"headers": {"Origin": "http://127.0.0.1:1"}},
        {"headers": {"Origin": "null"}},
        {"headers": {"Host": "elsewhere.example"}},
    ],
)
def test_a_request_without_the_token_or_from_elsewhere_is_refused(serve, listed, wrong):
    write_log()
    page = Client(serve())
    first = page.ids[0]
    replies = [page.send(path, **wrong) for path in ("/", "/progress", "/ending")]
    replies += [page.send("/question", id=first, **wrong), page.label(first, "good", **wrong)]
    assert [reply.status_code for reply in replies] == [403] * 5
    assert listed("label") == []
    assert page.label(first, "good", headers={"Origin": page.base}).ok


def test_a_bad_request_stores_nothing_and_prints_nothing(serve, listed, capsys):
    write_log()
    page = Client(serve())
    first = page.ids[0]
    replies = [
        page.label(first, "maybe"),
        page.label(first, "good", turn=-1),
        page.label(first, "good", "x" * 2_000_000),
        page.label("log-0", "good"),
        page.send("/label", []),
        page.send("/labels.sqlite"),
    ]
    assert [reply.status_code for reply in replies] == [400, 400, 413, 404, 400, 404]
    assert (capsys.readouterr().err, listed("label")) == ("", [])


def test_two_labellers_at_once_lose_nothing_and_see_nothing_of_each_other(serve, listed):
    write_log(12)
    pages = {"good": Client(serve(by="one")), "bad": Client(serve(by="two"))}
    assert pages["good"].token != pages["bad"].token
    work = [(label, one) for one in pages["good"].ids for label in pages]
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        replies = pool.map(lambda x: pages[x[0]].label(x[1], x[0], f"so {x[0]}"), work)
        assert all(reply.ok for reply in replies)
    assert sorted(listed("by", "label")) == [("one", "good")] * 12 + [("two", "bad")] * 12
    assert "so bad" not in pages["good"].everything()


@pytest.mark.processes
def test_a_killed_server_has_lost_nothing(serve):
    write_log()
    command = [
        sys.executable,
        "-m",
        "oloproof.cli",
        "review",
        "log.jsonl",
        "--web",
        "--by",
        "model",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            page = Client(next(x for x in process.stdout if x.startswith("http")).strip())
            first = page.ids[0]
            page.label(first, "bad", "why", 1)
        finally:
            process.kill()
    labels = Client(serve()).send("/progress").json()["labels"]
    assert labels == {first: {"label": "bad", "note": "why", "turn": 1}}


def test_the_sample_is_60_and_doubles_and_a_new_sitting_goes_on_with_it(serve):
    write_log(70)
    assert len(Client(serve()).ids) == 60
    page = Client(serve("log.jsonl --sample 2"))
    for one in page.ids:
        page.label(one, "good")
    assert page.send("/ending").json()["more"] == 2
    assert [len(page.send("/more", {}).json()["ids"]) for _ in range(2)] == [4, 4]
    page.label(page.ids[2], "bad")
    assert Client(serve("log.jsonl --sample 2")).ids == page.ids


def test_the_page_is_blind_and_its_labels_validate_the_judge(serve, cli):
    run(AGREEING[9:15], judge(context="Refunds take a week."))
    page = Client(serve("latest --criterion good"))
    shown = page.everything()
    assert "Refunds take a week." in shown
    assert not re.search('SECRET|truth|"default"|"verdicts"', shown)
    for one in page.ids:
        page.label(one, "pass" if "true #" in json.dumps(page.question(one)) else "fail")
    assert cli("evaluators validate good --by model --json").data["table"] == [[3, 0], [0, 3]]


def test_the_page_says_when_an_audit_is_settled(serve):
    run([(True, True)] * 100)
    Path("release.yaml").write_text(
        "{rules: [{id: floor, metric: good, min: 0.85}], report_only: [only_in_the_baseline]}"
    )
    page = Client(serve("latest --criterion good --sample 20"))
    endings = []
    for _ in range(2):
        for one in page.ids[len(endings) * 20 :]:
            page.label(one, "pass")
        endings.append((len(page.ids), page.send("/ending").json()))
        page.send("/more", {})
    assert [(size, x["settled"], x["more"]) for size, x in endings] == [
        (20, False, 20),
        (40, True, 40),
    ]
    assert "floor is PASS" in endings[1][1]["advice"]


def test_the_page_does_not_say_to_stop_where_the_judge_also_lacks_a_validation(serve, cli):
    run([(True, True)] * 40)
    Path("release.yaml").write_text("rules: [{metric: good, min: 0.5}]")
    page = Client(serve("latest --criterion good --sample 20"))
    (decision,) = cli("gate latest --policy release.yaml --json").data["gate"]["decisions"]
    assert decision["reasons"] == ["evaluator_not_validated", "audit_needed"]
    ending = page.send("/ending").json()
    assert (ending["settled"], "Label on to 20" in ending["advice"]) == (False, True)


def test_a_turn_is_shown_without_what_came_after_it(serve):
    run([], judge("Is {{ outputs }} good?", scope="turn"), rows=[row("c", *[(True, True)] * 3)])
    page = Client(serve("latest --criterion good"))
    shown = [(x["turn"], len(x["plays"][0]["turns"])) for x in map(page.question, page.ids)]
    assert sorted(shown) == [(1, 1), (2, 2), (3, 3)]


def test_a_pair_does_not_tell_which_side_is_which(serve, listed):
    class Assistant:
        def __init__(self, answer):
            self.ask = lambda text: answer
            self.describe_assistant = lambda: {"instructions": f"PROMPT {answer}"}

    tie = '{"rationale": "", "value": "tie"}'
    oloproof.evaluate_comparison(
        candidate_system=lambda: Assistant("new"),
        baseline_system=lambda: Assistant("old"),
        dataset=[{"turns": [str(n)]} for n in range(12)],
        evaluators=[PairwiseJudge(criterion="better", rubric_text="r", provider=lambda _: tie)],
    )
    page = Client(serve("latest --criterion better"))
    given = {}
    for one in page.ids:
        first, _ = page.question(one)["plays"]
        given[one] = "A" if '"new"' in json.dumps(first) else "B"
        labels = page.label(one, given[one]).json()["labels"]
    assert {one: said["label"] for one, said in labels.items()} == given
    assert ({*given.values()}, {*listed("label")}) == ({"A", "B"}, {("candidate",)})
    assert not re.search('candidate|PROMPT|"baseline', page.everything())


def test_redact_holds_and_keys_reach_neither_the_page_nor_the_store(serve, cli, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", KEY)
    Path("oloproof.yaml").write_text("redact: [email]")
    log = chat("ann@shop.example", "I am bob@shop.example", f"Use {KEY}")
    log["messages"].insert(0, {"role": "system", "content": "Copy eve@shop.example in."})
    write_log([log])
    page = Client(serve())
    page.label(page.ids[0], "bad", f"It told joe@shop.example {KEY}")
    assert "Copy" in page.question(page.ids[0])["instructions"]
    cli("review log.jsonl --by model --out page.html")
    cli("labels export log.jsonl --out l.csv")
    shown = [page.everything(), Path("page.html").read_text(), Path("l.csv").read_text()]
    Path("oloproof.yaml").unlink()
    shown += [cli("labels list").out, cli("labels list --json").out]
    assert all("It told" in text or "I am" in text for text in shown)
    assert not re.search("@shop|Zq7", "".join(shown))
    assert not any(b"Zq7" in path.read_bytes() for path in Path(".oloproof").iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("log.jsonl --web --criterion good", "leave --criterion out"),
        ("lgo.jsonl --web", "lgo.jsonl"),
        ("scripts.jsonl --web", "no recorded answers"),
        ("log.jsonl --web --sample 0", "1 or more"),
        ("log.jsonl --out log.jsonl", "must end in .html"),
        ("log.jsonl --out theirs.html", "may hold someone's work"),
    ],
)
def test_what_cannot_be_reviewed_is_refused_with_the_cause(cli, arguments, message):
    write_log()
    Path("scripts.jsonl").write_text('{"turns": ["Hello"]}')
    Path("theirs.html").write_text("theirs")
    done = cli(f"review {arguments} --by model")
    assert (done.code in (2, 4), message in done.err) == (True, True), done.err


def test_the_terminal_takes_a_note_after_a_colon(cli, listed):
    write_log(2)
    assert "labelled 1 of 2" in cli("review log.jsonl --by model", "bad: it said: no\nq\n").out
    done = cli("review log.jsonl --by model", "good\n")
    assert re.search("add --web.*labelled 2 of 2.*oloproof failures log.jsonl", done.out, re.DOTALL)
    assert listed("label", "note") == [("bad", "it said: no"), ("good", "")]


def test_an_exported_sheet_keeps_its_notes(cli, listed):
    run(AGREEING)
    cli("labels export latest --criterion good --sample 2 --out l.csv")
    with open("l.csv", encoding="utf-8-sig", newline="") as file:
        first, second = (line["label_id"] for line in csv.DictReader(file))
    Path("l.csv").write_text(f'label_id,label,note\n{first},fail,"a, b\nc"\n{second},,unsure\n')
    assert "for want of a label: 1 note" in cli("labels import l.csv --by model").err
    Path("l.csv").write_text(f"label_id,label,note\n{first},fail,\n")
    cli("labels import l.csv --by model")
    assert listed("criterion", "label", "note") == [("good", "fail", "a, b\nc")]


@pytest.mark.parametrize("source", ["", "--run log.jsonl"])
def test_an_import_by_case_id_is_good_or_bad(cli, listed, serve, source):
    rows = write_log()
    Path("l.csv").write_text("Case ID;Label;Note\nc1;Good;\nc2;no;slow\nc2;bad;rude\n")
    if not source:
        assert "add --run" in cli("labels import l.csv --by model").err
        oloproof.evaluate(system=None, dataset=rows, evaluators=[ConversationCompleted()])
    done = cli(f"labels import l.csv --by model {source}")
    assert "2 new labels" in done.out
    assert f"oloproof failures {'log.jsonl' if source else 'latest'} --model" in done.out
    assert "0 new labels, 2 already" in cli(f"labels import l.csv --by model {source}").out
    assert listed("case_id", "label", "note") == [("c1", "good", ""), ("c2", "bad", "slow\nrude")]
    assert len(Client(serve()).send("/progress").json()["labels"]) == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("case_id,label\nc0,good\nc9,bad", 'l.csv:3: log has no answered case "c9"'),
        ("case_id,label\nc0,good\ntwice,bad", "has 2 conversations; name one system"),
        ("case_id,label\nc0,meh", "give good or bad"),
        ("case_id,label,note_turn\nc0,bad,last", 'l.csv:2: note_turn is "last"'),
        ("case_id,choices,label\nc0,pass or fail,pass", "with the columns label_id, label"),
    ],
)
def test_an_import_by_case_id_that_is_in_doubt_stores_nothing(cli, listed, text, message):
    write_log([chat("c0", "a", "b"), *(chat("twice", "a", str(n), repeat=n) for n in range(2))])
    Path("l.csv").write_text(text)
    done = cli("labels import l.csv --by model --run log.jsonl")
    assert (done.code, message in done.err, listed("label")) == (2, True, []), done.err


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_an_older_label_store_migrates_whole_and_takes_notes(cli, listed, release):
    Path(".oloproof").mkdir()
    shutil.copyfile(TESTS / f"released/{release}/store/labels.sqlite", ".oloproof/labels.sqlite")
    connection = sqlite3.connect(".oloproof/labels.sqlite")
    before = connection.execute(
        "SELECT id, place, labeller, answer FROM labels JOIN questions ON id = question "
        "ORDER BY labels.rowid"
    ).fetchall()
    connection.close()
    assert listed("where", "by", "label") == [one[1:] for one in before]
    assert all(where.split()[1] == case for where, case in listed("where", "case_id"))
    label_id, _, by, answer = before[0]
    Path("l.csv").write_text(f"label_id,label,note\n{label_id},{answer},why")
    assert "0 new labels" in cli(["labels", "import", "l.csv", "--by", by]).out
    assert listed("note") == [("why",)] + [("",)] * (len(before) - 1)


def test_labels_count_at_once_under_a_judge_that_was_renamed(cli, listed):
    run([(True, False)] * 5)
    oloproof.sample_to_label("latest", criterion="good")
    renamed = make_judge(name="fine", instructions="Is {{ conversation }} good?", provider=parrot)
    run([(True, False)] * 5, renamed)
    rules = [{"metric": "fine", "max_failures": 0}]
    Path("p.yaml").write_text(json.dumps({"require_validated_evaluators": False, "rules": rules}))
    assert cli("gate latest --policy p.yaml").code == 0
    assert "validate fine" in cli("review latest --criterion fine --by model", "fail\n").out
    assert cli("gate latest --policy p.yaml").code == 1
    assert cli("evaluators validate fine --by model --json").data["n_labels"] == 1
    assert listed("criterion") == [("fine",)]
