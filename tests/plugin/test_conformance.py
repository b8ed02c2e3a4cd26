"""However a stateful suite is run, its verdicts and its exit code are the same."""

import runpy
import shutil
import sqlite3
from pathlib import Path

import pytest
from commands import cli  # noqa: F401

import oloproof
from oloproof.evaluators import EndState

STATEFUL = Path(__file__).with_name("stateful")
SOME = "..x..x"
"""A letter for each case: `.` passed, `x` failed, `?` is missing."""
LOST = "..?..?"
ALL = "......"

# For each suite: its verdicts, and the exit code under a policy that allows no failure.
EXPECTED = {
    "teardown": ({"no_refund": SOME, "teardown": SOME}, 1),
    "memory": ({"memory": SOME}, 1),
    "database": ({"end_state": SOME, "database": SOME}, 1),
    "handoff": ({"end_state": SOME, "tool_not_called": LOST, "handoff": ALL}, 1),
    "crash": ({"good": LOST, "crash": LOST}, 3),
    "skip": ({"good": LOST, "skip": LOST}, 3),
    "subtests": ({"subtests": SOME}, 1),
    "method": ({"good": SOME, "method": ALL}, 1),
    "plugin": ({"good": SOME, "plugin": ALL}, 1),
}
if pytest.version_tuple < (9,):
    del EXPECTED["subtests"]
VERDICTS = {name: verdicts for name, (verdicts, _) in EXPECTED.items()}
CLASSES = {"database": "TestEndState"}

IN_PROCESS = {
    "serial": [],
    "a timeout alone": ["--oloproof-timeout=30"],
    "concurrent": ["--oloproof-concurrency=4"],
}


def verdicts(run):
    def letter(trial, criterion):
        found = [j.passed for j in trial.judgments if j.criterion == criterion] if trial else []
        return {True: ".", False: "x", None: "?"}[found[0] if found else None]

    return {
        arm.suite.name: {
            spec.criterion: "".join(letter(trial, spec.criterion) for _, trial in arm)
            for spec in arm.suite.evaluators
        }
        for arm in run.arms()
    }


@pytest.fixture
def project(shop):
    (shop.path / "test_chat.py").unlink()
    shutil.copy(STATEFUL / "scenarios.py", shop.path / "test_scenarios.py")
    shutil.copy(STATEFUL / "tenants.py", shop.path)
    shop.write("tox.ini", "[pytest]\naddopts = -p tenants")
    shop.pytester.syspathinsert()
    gate_on(shop, *EXPECTED)
    return shop


def gate_on(project, *suites):
    project.policy(
        *(
            {"id": f"{suite}.{metric}", "suite": suite, "metric": metric, "max_failures": 0}
            for suite in suites
            for metric in VERDICTS[suite]
        )
    )


def latest(project):
    return verdicts(project.project.resolve("latest").run)


def selecting(suite):
    return f"test_scenarios.py::{CLASSES.get(suite, 'Test' + suite.title())}"


@pytest.mark.parametrize("mode", IN_PROCESS)
@pytest.mark.parametrize("suite", EXPECTED)
def test_in_one_process(project, suite, mode):
    gate_on(project, suite)
    run = project.run(selecting(suite), *IN_PROCESS[mode])
    assert (latest(project)[suite], run.ret) == EXPECTED[suite]
    assert ("ran serially" in run.text) == ((suite, mode) == ("plugin", "concurrent"))
    assert ('add parallel_fixtures=["tenant"]' in run.text) == ("ran serially" in run.text)


@pytest.mark.parametrize("suite", EXPECTED)
def test_interrupted_and_resumed(project, suite, monkeypatch):
    gate_on(project, suite)
    monkeypatch.setenv("TRIP", "interrupt")
    options = selecting(suite), "--oloproof-concurrency=4"
    assert project.run(*options, interrupted=True).ret == 2
    run = project.run(*options, "--oloproof-resume=latest")
    assert (latest(project)[suite], run.ret) == EXPECTED[suite]


@pytest.mark.processes
def test_killed_in_every_suite_and_resumed(project, monkeypatch):
    monkeypatch.setenv("TRIP", "kill")
    codes = [project.run("--oloproof-concurrency=4", apart=True).ret]
    while codes[-1] == 9:
        resumed = project.run("--oloproof-concurrency=4", "--oloproof-resume=latest", apart=True)
        codes.append(resumed.ret)
    assert (latest(project), codes) == (VERDICTS, [9] * len(EXPECTED) + [1])


@pytest.mark.processes
@pytest.mark.parametrize("width", [1, 3])
def test_under_xdist(project, width):
    run = project.run("-n2", f"--oloproof-concurrency={width}", apart=True)
    assert (latest(project), run.ret) == (VERDICTS, 1)
    assert project.result["gate"]["blockers"] == []


def test_in_shards(project, cli):  # noqa: F811
    for shard in "12":
        assert (
            project.run(f"--oloproof-shard={shard}/2", "--oloproof-concurrency=2", gate=False).ret
            == 0
        )
        cli(f"export latest --output shard{shard}")
    cli("merge shard1 shard2")
    assert latest(project) == VERDICTS
    for suite, (_, code) in EXPECTED.items():
        gate_on(project, suite)
        cli(f"export latest --suite {suite} --output {suite}")
        assert cli(f"gate {suite} --policy release.yaml").code == code, suite


@pytest.mark.parametrize("options", [{"concurrency": 1}, {"concurrency": 1, "timeout": 30}, {}])
@pytest.mark.parametrize("suite", ["teardown", "database", "handoff", "crash"])
def test_in_the_sdk(project, suite, options):
    app = runpy.run_path(str(STATEFUL / "scenarios.py"))

    def refunder():
        session = app["Refunder"]("teardown")
        said = []
        yield lambda text: said.append(text) or session.ask(text)
        app["REFUNDS"].discard(("teardown", said[-1]))

    def shop():
        db = sqlite3.connect(":memory:")
        yield app["Shop"](db)
        db.close()

    system, evaluators = {
        "teardown": (refunder, [app["no_refund"]("teardown")]),
        "database": (shop, [EndState()]),
        "handoff": (app["HandingOff"], app["HANDOFF"]),
        "crash": (app["crashing"], [app["GOOD"]]),
    }[suite]
    wanted, code = EXPECTED[suite]
    wanted = {metric: letters for metric, letters in wanted.items() if metric != suite}
    rules = [{"metric": metric, "max_failures": 0} for metric in wanted]
    result = oloproof.evaluate(
        system=system,
        dataset=app["ROWS"],
        evaluators=evaluators,
        policy={"rules": rules},
        **options,
    )
    assert (latest(project)["default"], result.gate.exit_code) == (wanted, code)
