import shutil
from pathlib import Path

import attrs
import pytest

import oloproof
from oloproof.diagnosis.tracking import history_of
from oloproof.evaluators import Contains
from oloproof.model.run import Revision
from oloproof.store.project import Project


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "pytest.ini").touch()
    monkeypatch.chdir(tmp_path)


def play(failing="", *, ids="abcd", word="yes", crashing="", **options):
    """Store a run in which each case is one letter."""

    def assistant(text):
        if text in crashing:
            raise RuntimeError("down")
        return "no" if text in failing else "yes"

    return oloproof.evaluate(
        system=lambda: assistant,
        dataset=[{"id": name, "turns": [name]} for name in ids],
        evaluators=[Contains(criterion="agrees", text=word)],
        concurrency=1,
        **options,
    ).run.id


def test_each_metric_is_shown_over_the_runs_with_what_changed(cli):
    runs = [play(), play("a"), play("a", ids="abcef"), play("a", ids="abcef", word="ye")]
    (trend,) = cli("history --json").data["metrics"]
    assert [point["run_id"] for point in trend["points"]] == runs
    assert [point["estimate"] for point in trend["points"]] == [1, 0.75, 0.8, 0.8]
    assert [point["changes"] for point in trend["points"]] == [
        {},
        {},
        {"dataset": "2 cases added, 1 case removed"},
        {"evaluator": "text"},
    ]
    shown = cli("history --limit 3 --html out/history.html")
    assert runs[0] not in shown.out
    assert "0.750 [0.194, 0.994] .....=============o======" in " ".join(shown.out.split())
    assert "left out 1 older run" in shown.out
    assert "The evaluator changed" in Path("out/history.html").read_text("utf-8")


def test_more_repeats_are_no_change_of_dataset(cli):
    play()
    play(repeats=2)
    (trend,) = cli("history --json").data["metrics"]
    assert trend["points"][1]["changes"] == {}
    (power,) = cli("history --json --metric agrees.pass^2").data["metrics"]
    assert len(power["points"]) == 1


def test_a_case_that_goes_back_and_forth_is_flaky_and_one_that_broke_or_crashed_is_not(cli):
    play()
    play("ab", crashing="c")
    play("b")
    (flaky,) = cli("history --json").data["flaky"]
    assert flaky["case_id"] == "a"
    assert list(flaky["outcomes"].values()) == ["pass", "fail", "pass"]
    assert "changed 2 times in 3 runs" in cli("history").out

    play("b", word="ye")
    assert cli("history --json").data["flaky"] == []


@pytest.mark.parametrize(
    ("failing", "commits", "clean", "evidence"),
    [
        (["", "a"], "11", True, ["passed and failed at commit 1"]),
        (["", "a"], "11", False, []),
        (["", "a", ""], "123", True, []),
        (["", "a", "a", ""], "1111", False, []),
        (["", "a", "", "a"], "1234", True, ["changed 3 times in 4 runs"]),
    ],
)
def test_commits_tell_chance_from_a_bug_and_its_fix(failing, commits, clean, evidence):
    runs = [Project.find().load(play(names)) for names in failing]
    revisions = [Revision(commit=commit, branch="main", clean=clean) for commit in commits]
    found = history_of(
        (attrs.evolve(run.info, revision=revision), run.arms())
        for run, revision in zip(runs, revisions, strict=True)
    )
    assert [case.evidence for case in found.flaky_cases] == evidence


def test_bundles_join_the_stored_runs_and_each_run_counts_once(cli):
    runs = [play(), play("a")]
    for run in runs:
        cli(f"export {run} --output bundles/{run}")
    assert len(cli("history bundles --json").data["runs"]) == 2
    shutil.rmtree(".oloproof")
    runs.append(play("ab"))
    found = cli("history bundles --json").data["runs"]
    assert sorted(run["run_id"] for run in found) == sorted(runs)
    assert found[-1]["run_id"] == runs[-1]


def test_a_flaky_cases_id_is_redacted(cli):
    address = "ann@example.com"
    for failing in "", address, "":
        play(failing, ids=[address])
    assert address in cli("history").out
    Path("oloproof.yaml").write_text("redact: [email]\n")
    shown = cli("history --html history.html").out + cli("history --json").out
    assert "[email]" in shown
    assert address not in shown + Path("history.html").read_text("utf-8")


def test_a_redacted_bundle_has_the_same_dataset_as_a_stored_run(cli):
    Path("oloproof.yaml").write_text("redact: [email]\n")
    play(ids=["ann@example.com"])
    cli("export latest --output bundle")
    shutil.rmtree(".oloproof")
    play(ids=["ann@example.com"])
    (trend,) = cli("history bundle --json").data["metrics"]
    assert [point["changes"] for point in trend["points"]] == [{}, {}]


def test_a_mistake_is_named(cli):
    assert "there is no run" in cli("history").err
    play()
    mistakes = {
        "--metric agree": 'did you mean "agrees"?',
        "nowhere": "nowhere is neither a bundle",
        "--html pytest.ini": "would overwrite",
    }
    for arguments, message in mistakes.items():
        refused = cli(f"history {arguments}")
        assert refused.code == 4
        assert message in refused.err


def test_masked_ids_do_not_change_the_figures_of_a_run_that_stopped_early(cli):
    Path("oloproof.yaml").write_text("redact: [email]\n")
    policy = {"stop_early": True, "rules": [{"metric": "agrees", "min": 0.8}]}
    play(ids=[f"{n}@example.com" for n in range(60)], policy=policy)
    (trend,) = cli("history --json").data["metrics"]
    assert [(point["n_observed"], point["n_missing"]) for point in trend["points"]] == [(28, 0)]

    # Without the original ids, nothing tells which cases counted.
    cli("export latest --output bundle")
    shutil.rmtree(".oloproof")
    done = cli("history bundle --json")
    assert done.data["metrics"] == []
    assert "its ids are masked" in done.err
    assert "no figures are shown" in cli("inspect bundle").err
