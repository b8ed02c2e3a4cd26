"""What release 0.1.0 stored still opens, pairs and gates the same. Its files are never remade."""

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

RELEASED = Path(__file__).with_name("0.1.0")
GATE = json.loads((RELEASED / "gate.json").read_text())


@pytest.fixture
def project(pytester):
    shutil.copytree(RELEASED, pytester.path, dirs_exist_ok=True)
    (pytester.path / "store").rename(pytester.path / ".oloproof")
    return Workshop(pytester)


def holds(new, old):
    """Whether every key of the old JSON is in the new, with the same value."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == (pytest.approx(old) if isinstance(old, float) else old)


def states(result):
    return [(d["rule_id"], d["slice"], d["state"]) for d in result["gate"]["decisions"]]


@pytest.mark.parametrize("reference", ["latest", "bundle"])
def test_the_store_and_the_bundle_gate_the_same(project, cli, reference):  # noqa: F811
    gated = cli(f"gate {reference} --policy release.yaml --json")
    assert (gated.code, states(gated.data)) == (0, states(GATE))
    for key in ("run_id", "status", "metrics", "costs", "judges", "model_usage"):
        assert holds(gated.data[key], GATE[key]), key


@pytest.mark.parametrize("baseline", ["latest", "bundle"])
def test_every_evaluator_still_pairs_and_the_judge_stays_validated(project, baseline):
    assert project.run("suite.py", f"--oloproof-baseline={baseline}").ret == 0
    assert states(project.result) == states(GATE)
    differences = {d["metric"]: d["estimate"] for d in project.result["differences"]}
    assert differences == {metric["metric"]: 0 for metric in GATE["metrics"]}
    old, new = (project.project.resolve(name).run.suites[0] for name in ("latest~1", "latest"))
    assert (new.digest, new.user) == (old.digest, old.user)
    assert [e.fingerprint for e in new.evaluators] == [e.fingerprint for e in old.evaluators]


def test_hosted_judges_keep_their_fingerprints():
    models = Models(check_keys=False)
    judges = runpy.run_path(str(RELEASED / "suite.py"))["HOSTED"]
    found = {judge.criterion: specify(judge._bind(models)).fingerprint for judge in judges}
    assert found == json.loads((RELEASED / "fingerprints.json").read_text())


def test_the_labels_validate_the_judge_again(project):
    shutil.rmtree(project.path / "oloproof-validations")
    found = oloproof.validate_judge("polite", by="rule")
    assert (found.valid, found.n_labels) == (True, 24)
