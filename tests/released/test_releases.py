"""What each release stored still opens, pairs and gates the same. Its files are never remade."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
from commands import cli  # noqa: F401
from workshop import Workshop

import oloproof
from oloproof.evaluators.fingerprint import specify
from oloproof.providers import Models

HERE = Path(__file__).parent
LABELS = {"0.1.0": 24, "0.2.0": 30}
only_second = pytest.mark.parametrize("project", ["0.2.0"], indirect=True)


@pytest.fixture(params=LABELS)
def project(request, pytester):
    shutil.copytree(HERE / request.param, pytester.path, dirs_exist_ok=True)
    (pytester.path / "store").rename(pytester.path / ".oloproof")
    workshop = Workshop(pytester)
    workshop.release = request.param
    workshop.gate = json.loads((pytester.path / "gate.json").read_text())
    workshop.run_id = workshop.gate["run_id"]
    # A check with no rule now blocks, and these suites have many that fail on purpose.
    for policy in pytester.path.glob("*.yaml"):
        if policy.name != "oloproof.yaml":
            policy.write_text(f'report_only: "*"\n{policy.read_text()}')
    return workshop


def holds(new, old):
    """Whether every key of the old JSON is in the new, with the same value."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == (pytest.approx(old) if isinstance(old, float) else old)


def states(result):
    return [(d["rule_id"], d["slice"], d["state"]) for d in result["gate"]["decisions"]]


def lines(bundle):
    return [json.loads(line) for line in (bundle / "cases.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("source", ["store", "bundle"])
def test_the_store_and_the_bundle_gate_the_same(project, cli, source):  # noqa: F811
    reference = project.run_id if source == "store" else "bundle"
    gated = cli(f"gate {reference} --policy release.yaml --json")
    assert (gated.code, states(gated.data)) == (0, states(project.gate))
    for key in ("run_id", "status", "metrics", "costs", "judges", "model_usage"):
        assert holds(gated.data[key], project.gate[key]), key


@pytest.mark.parametrize("source", ["store", "bundle"])
def test_every_case_turn_and_verdict_comes_out_again(project, cli, source):  # noqa: F811
    reference = project.run_id if source == "store" else "bundle"
    assert cli(f"export {reference} --output again").code == 0
    for new, old in zip(lines(project.path / "again"), lines(project.path / "bundle"), strict=True):
        old.pop("had_teardown", None)  # Only a resume read it, and a bundle cannot be resumed.
        assert holds(new, old), old["id"]


@pytest.mark.parametrize("source", ["store", "bundle"])
def test_every_evaluator_still_pairs_and_the_judge_stays_validated(project, source):
    baseline = project.run_id if source == "store" else "bundle"
    assert project.run("suite.py", f"--oloproof-baseline={baseline}").ret == 0
    assert states(project.result) == states(project.gate)
    differences = {d["metric"]: d["estimate"] for d in project.result["differences"]}
    assert {differences[metric["metric"]] for metric in project.gate["metrics"]} == {0}
    old, new = (project.project.resolve(name).run.suites[0] for name in (baseline, "latest"))
    assert (new.digest, new.user) == (old.digest, old.user)
    pairs = zip(old.evaluators + old.pairwise, new.evaluators + new.pairwise, strict=True)
    assert [
        after.criterion for before, after in pairs if not after.matches(before.fingerprint)
    ] == []


def test_hosted_judges_keep_their_fingerprints(project):
    models = Models(check_keys=False)
    judges = runpy.run_path("suite.py")["HOSTED"]
    found = {judge.criterion: specify(judge._bind(models)).fingerprint for judge in judges}
    assert found == json.loads((project.path / "fingerprints.json").read_text())


def test_the_labels_validate_the_judge_again(project):
    shutil.rmtree(project.path / "oloproof-validations")
    found = oloproof.validate_judge("polite", by="rule")
    assert (found.valid, found.n_labels) == (True, LABELS[project.release])


@only_second
def test_kept_labels_measure_a_judge_in_a_fresh_checkout(project):
    shutil.rmtree(project.path / "oloproof-validations")
    shutil.rmtree(project.path / ".oloproof")
    project.run("suite.py")
    counted = {judge["metric"]: judge["n_labels"] for judge in project.result["judges"]}
    assert counted["polite"] == counted["own_judge"] == 24  # The other six are kept for reading.


@only_second
@pytest.mark.parametrize("reference", ["latest", "broken"])
def test_replays_preferences_and_shrunk_scripts_open(project, cli, reference):  # noqa: F811
    before = json.loads((project.path / "broken-gate.json").read_text())
    gated = cli(f"gate {reference} --baseline bundle --policy pull-request.yaml --json")
    assert (gated.code, states(gated.data)) == (1, states(before))
    assert holds(gated.data["shrunk"], before["shrunk"])
    run = project.project.resolve(reference).run
    assert (len(run.replays), len(run.preferences), len(run.shrunk)) == (4, 30, 14)
