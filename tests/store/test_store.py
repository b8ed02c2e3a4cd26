import json
import re
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import attrs
import pytest

import oloproof
from oloproof.evaluators import Contains
from oloproof.model.calls import Usage
from oloproof.model.case import Case, Judgment, Recording, Trial
from oloproof.model.conversation import Conversation, Turn
from oloproof.model.entries import Judgments, entry_json
from oloproof.model.errors import SetupError, StoreError
from oloproof.model.run import Run, RunInfo, Status, Suite
from oloproof.model.spec import EvaluatorSpec
from oloproof.store.bundles import read_bundle, write_bundle
from oloproof.store.labels import FOLDER, read_validations
from oloproof.store.project import Project
from oloproof.store.runs import RunStore

FIXTURES = Path(__file__).with_name("formats")
TEXT = "'); DROP TABLE runs; -- 你好 \u2028 \ud800 \0"

TURN = Turn(
    index=1,
    asked=TEXT,
    answer={"n": [1, None]},
    retrieval={"query": "q", "candidates": [{"doc_id": "d"}]},
    tool_calls=[{"name": "f", "arguments": {}, "result": 1}],
    usage={"input_tokens": 1},
    extra={"mood": "calm"},
    asked_by="simulator",
    latency=0.5,
)
RUN = Run(
    info=RunInfo(
        id="run_0123456789ab",
        started="2026-01-01T00:00:00+00:00",
        status=Status.COMPLETE,
        baseline="old",
        shard=(1, 2),
        resumed=1,
        ordinary_failures=2,
        usage=Usage(calls=1),
        notes=("note",),
    ),
    suites=(
        Suite(
            name="suite",
            digest="d",
            cases=(
                Case(id="a", input={"goal": TEXT}, expected=0, metadata={"k": 1}, group_id="g"),
                Case(id="a", input=None, group_id="g", repeat=1),
            ),
            systems=("old", "new"),
            evaluators=(
                EvaluatorSpec(
                    criterion="s", type_name="t", score_range=(1.0, 5.0), fingerprint="f"
                ),
                EvaluatorSpec(
                    criterion="j",
                    type_name="judge",
                    scope="turn",
                    labels=("x", "y"),
                    passing=("x",),
                    is_judge=True,
                    rubric="r",
                    fingerprint="g",
                    parts={"rubric": "p"},
                ),
            ),
            user="u",
            max_turns=2,
            warnings=("warning",),
        ),
    ),
    trials=(
        Trial(
            suite="suite", system="old", case_id="a", recording=Recording(error="e", traceback="t")
        ),
        Trial(
            suite="suite",
            system="new",
            case_id="a",
            recording=Recording(
                output=False,
                conversation=Conversation(
                    turns=(TURN,), declared_turns=2, truncated=True, ended="x"
                ),
                artifacts={"plan/v1": [1]},
                seconds=1.0,
                version="2",
            ),
            judgments=(
                Judgment(criterion="s", score=2.0, rationale=TEXT, metadata={"k": 1}),
                Judgment(criterion="j", turn=1, passed=False, label="y"),
                Judgment(criterion="j", turn=2, error="the turn was not answered"),
            ),
            node_id="test_a.py::test[a]",
        ),
    ),
)


def save(folder, run=RUN, **info):
    with RunStore(folder) as store:
        store.create(attrs.evolve(run, info=attrs.evolve(run.info, **info)))


def test_a_run_is_read_back_whole(tmp_path):
    with RunStore(tmp_path) as store:
        store.create(attrs.evolve(RUN, trials=()))
        for trial in RUN.trials:
            entries = attrs.evolve(trial, judgments=()), Judgments(trial.key, trial.judgments)
            store.append([entry_json(entry) for entry in entries])
    with RunStore(tmp_path) as store:
        assert (store.load(RUN.id), store.progress(RUN.id)) == (RUN, (2, 4))
    write_bundle(RUN, tmp_path / "bundle", {})
    assert read_bundle(tmp_path / "bundle") == RUN


def test_every_released_format_still_opens(tmp_path):
    shutil.copy(FIXTURES / "runs-v1.sqlite", tmp_path / "runs.sqlite")
    assert Project(tmp_path, tmp_path).load(RUN.id) == RUN
    assert read_bundle(FIXTURES / "bundle-v1") == RUN


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("PRAGMA user_version = 99", "newer release"),
        ("PRAGMA application_id = 1", "not an oloproof"),
        ("UPDATE entries SET data = '{'", "damaged"),
    ],
)
def test_a_store_that_cannot_be_read_is_left_as_it_is(tmp_path, statement, message):
    save(tmp_path)
    connection = sqlite3.connect(tmp_path / "runs.sqlite", isolation_level=None)
    connection.execute(statement)
    connection.close()
    before = (tmp_path / "runs.sqlite").read_bytes()
    with pytest.raises(StoreError, match=message):
        Project(tmp_path, tmp_path).load(RUN.id)
    assert (tmp_path / "runs.sqlite").read_bytes() == before


def test_a_folder_with_the_users_files_is_not_hidden_from_git(tmp_path):
    (tmp_path / "notes.txt").touch()
    save(tmp_path)
    assert not (tmp_path / ".gitignore").exists()


def test_processes_share_a_new_store(tmp_path):
    code = (
        "import oloproof; oloproof.evaluate(system=lambda: str.upper, store='store', "
        "dataset=[{'turns': [str(n)]} for n in range(200)], evaluators=['conversation_completed'])"
    )
    processes = [subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path) for _ in range(4)]
    assert [process.wait(120) for process in processes] == [0] * 4
    project = Project(tmp_path, tmp_path / "store")
    assert [len(project.load(info.id).trials) for info, _ in project.runs()] == [200] * 4


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda lines: lines[:-1], "does not hold the 2 cases"),
        (lambda lines: lines[::2], "does not hold the 2 cases"),
        (lambda lines: [*lines, lines[0]], "cases.jsonl:5"),
        (lambda lines: [*lines[:3], lines[3][:20]], "cases.jsonl:4"),
        (
            lambda lines: [line.replace('"score": 2.0', '"score": 9') for line in lines],
            "cases.jsonl:3",
        ),
        (
            lambda lines: [line.replace('"passed": false', '"passed": "false"') for line in lines],
            "cases.jsonl:3",
        ),
    ],
)
def test_a_damaged_bundle_is_refused(tmp_path, damage, message):
    write_bundle(RUN, tmp_path, {})
    lines = (tmp_path / "cases.jsonl").read_text().split("\n")[:-1]
    (tmp_path / "cases.jsonl").write_text("\r\n".join(damage(lines)))
    with pytest.raises(StoreError, match=message):
        read_bundle(tmp_path)


def test_a_bundle_overwrites_only_a_bundle_and_a_newer_one_is_refused(tmp_path):
    (tmp_path / "cases.jsonl").write_text("mine")
    with pytest.raises(StoreError, match="another folder"):
        write_bundle(RUN, tmp_path, {})
    with pytest.raises(StoreError, match="cannot write the bundle"):
        write_bundle(RUN, tmp_path / "cases.jsonl" / "below", {})
    (tmp_path / "run.json").write_text("{}")
    with pytest.raises(StoreError, match=r"run\.json is not a bundle's"):
        write_bundle(RUN, tmp_path, {})
    (tmp_path / "run.json").write_text(json.dumps({"schema": "oloproof.bundle/v2"}))
    with pytest.raises(StoreError, match="upgrade"):
        read_bundle(tmp_path)


def test_references(tmp_path):
    project = Project(tmp_path, tmp_path / "store")
    with pytest.raises(SetupError, match="no run"):
        project.resolve("latest")
    for name, status in ("aa1", "complete"), ("aa2", "incomplete"), ("b", "partial"):
        save(project.store, id=f"run_{name}", status=Status(status))
    latest = project.resolve("latest:new")
    assert (latest.run.id, [arm.system for arm in latest.arms]) == ("run_aa2", ["new"])
    assert "passed over 1 newer partial run (run_b)" in latest.notes[0]
    assert [project.resolve(name).run.id for name in ("latest~1", "b", "run_aa1")] == [
        "run_aa1",
        "run_b",
        "run_aa1",
    ]
    write_bundle(RUN, tmp_path / "a:b", {})
    assert project.resolve("a:b:old", tmp_path).system == "old"
    for name, message in [
        ("aa", "could be any"),
        ("latest~2", "2 full runs"),
        ("b:nwe", "no system"),
        ("", "neither"),
    ]:
        with pytest.raises(SetupError, match=message):
            project.resolve(name)


def test_there_is_no_baseline_if_every_run_was_blocked(tmp_path):
    save(tmp_path, shard=None)
    with RunStore(tmp_path) as store:
        store.set_blocked(RUN.id, True)
    with pytest.raises(SetupError, match=f"every stored run was blocked.*{RUN.id}"):
        Project(tmp_path, tmp_path).resolve("latest", as_baseline=True)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("prices: {m: {input: 1}}", "needs input and output"),
        ("prices: {m: {input: 1, output: free}}", "a price is a number"),
        ("redact: [[a-z]]", "regular expressions in quotes"),
    ],
)
def test_a_bad_setting_is_refused_with_its_line(tmp_path, monkeypatch, setting, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "oloproof.yaml").write_text(f"reuse: {{}}\n{setting}")
    with pytest.raises(oloproof.OloproofError, match=rf"oloproof\.yaml:2: .*{message}") as raised:
        oloproof.evaluate(system=None, dataset=[], evaluators=[])
    assert raised.value.exit_code == 4


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("validation/v1", "validation/v2", "upgrade"),
        (r'"count": \d+', '"count": 0', "out of range"),
    ],
)
def test_a_validation_that_cannot_be_trusted_is_refused(tmp_path, pattern, damage, message):
    text = (FIXTURES / "validation-v1.json").read_text()
    (tmp_path / FOLDER).mkdir()
    (tmp_path / FOLDER / "judge.json").write_text(re.sub(pattern, damage, text))
    with pytest.raises(SetupError, match=message):
        read_validations(tmp_path)


def test_many_threads_lose_and_double_nothing(tmp_path):
    result = oloproof.evaluate(
        system=lambda: str.upper,
        dataset=[{"turns": [f"Hello {n}."]} for n in range(2400)],
        evaluators=["conversation_completed"],
        concurrency=8,
        store=tmp_path,
    )
    trials = Project(tmp_path, tmp_path).load(result.run.id).trials
    assert len({trial.case_id for trial in trials}) == 2400
    assert sum(len(trial.judgments) for trial in trials) == 2400


def test_shorter_scripts_of_both_systems_are_stored_with_the_candidate(tmp_path):
    compared = oloproof.evaluate_comparison(
        candidate_system=lambda: lambda text: "no",
        baseline_system=lambda: lambda text: text,
        dataset=[{"turns": ["a", "b"]}],
        evaluators=[Contains(criterion="echoed", text="b")],
        shrink=1,
        store=tmp_path,
    )
    plays = Project(tmp_path, tmp_path).load(compared.candidate.run.id).shrink_plays
    assert all(play.trial.judgments for play in plays)
    assert {play.trial.system for play in plays} == {"baseline", "candidate"}


def test_a_read_only_store_is_read_with_its_log_and_refuses_a_write(tmp_path, monkeypatch):
    shutil.copy(FIXTURES / "runs-v1.sqlite", tmp_path / "runs.sqlite")
    with RunStore(tmp_path) as writer:  # While this is open, its commits are only in the log.
        writer.create(attrs.evolve(RUN, info=attrs.evolve(RUN.info, id="run_new")))
        before = {path: path.read_bytes() for path in tmp_path.glob("runs.sqlite*")}
        # Permissions do not bind root, which CI often is.
        monkeypatch.setattr("os.access", lambda *_, **__: False)
        assert [info.id for info, _ in Project(tmp_path, tmp_path).runs()] == ["run_new", RUN.id]
        with pytest.raises(StoreError, match="can be written"):
            save(tmp_path, id="run_lost")
        assert {path: path.read_bytes() for path in before} == before
