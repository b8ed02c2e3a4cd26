import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from model_server import chat, error, server, verdict  # noqa: F401
from workshop import OTHER_PLUGINS

EXAMPLES = Path(__file__).parents[1] / "examples"
OPEN = "INSUFFICIENT_EVIDENCE"
UNLABELLED = ("evaluator_not_validated", "audit_needed")

pytestmark = pytest.mark.processes


@pytest.fixture
def example(tmp_path):
    shutil.copytree(EXAMPLES, tmp_path / "examples", ignore=shutil.ignore_patterns(".*", "__*"))

    def run(name, command, **environment):
        quiet = " ".join(f"-pno:{plugin}" for plugin in OTHER_PLUGINS)
        environment = {**os.environ, "PYTEST_ADDOPTS": quiet, **environment}
        arguments = [sys.executable, *command.split()]
        folder = tmp_path / "examples" / name
        done = subprocess.run(
            arguments, cwd=folder, env=environment, capture_output=True, text=True
        )
        done.folder = folder
        return done

    return run


def gate(example, name, arguments, **environment):
    done = example(name, f"-m pytest --oloproof-json=r.json {arguments}", **environment)
    result = json.loads((done.folder / "r.json").read_text())
    assert result["gate"]["exit_code"] == done.returncode
    return done.returncode, decisions(result)


def decisions(result):
    return [
        (
            d["metric"],
            *(round(d[key], 3) for key in ("estimate", "lower", "upper")),
            d["state"],
            *d["reasons"],
        )
        for d in result["gate"]["decisions"]
    ]


def test_quickstart_allows(example):
    assert gate(example, "quickstart", "--oloproof-policy release.yaml")[0] == 0


@pytest.mark.parametrize("workers", ["", "-n2"])
def test_the_baseline(example, workers):
    assert gate(example, "conversation", f"--oloproof-policy release.yaml {workers}") == (
        3,
        [
            ("conversation_completed", 0.9, 0.763, 0.972, "PASS", "lower_bound_meets_minimum"),
            ("plan_coherent", 0.4, 0.249, 0.567, OPEN, *UNLABELLED),
        ],
    )


def test_twenty_labels_let_the_judge_fail_the_baseline_in_any_checkout(example):
    folder = example("conversation", "-m pytest").folder
    cli = "-m oloproof.cli"
    example("conversation", f"{cli} labels export latest --criterion plan_coherent --out l.csv")
    with (folder / "l.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    labels = ["label_id,label"]
    for row in rows:
        plan = json.loads(row["transcript"].rpartition("expected")[2])["plan"]
        answers = [line for line in row["transcript"].splitlines() if " assistant " in line]
        labels.append(f"{row['label_id']},{all(plan in answer for answer in answers)}")
    (folder / "l.csv").write_text("\n".join(labels))
    assert "20 new labels" in example("conversation", f"{cli} labels import l.csv --by m").stdout
    assert (
        example("conversation", f"{cli} evaluators validate plan_coherent --by m").returncode == 0
    )

    failed = ("plan_coherent", 0.4, 0.249, 0.567, "FAIL", "upper_bound_below_minimum")
    stored = example("conversation", f"{cli} gate latest --policy release.yaml --json")
    assert (stored.returncode, decisions(json.loads(stored.stdout))[1]) == (1, failed)
    shutil.rmtree(folder / ".oloproof")
    code, found = gate(example, "conversation", "--oloproof-policy=release.yaml")
    assert (code, found[1]) == (1, failed)


def test_turns_as_cases(example):
    assert gate(example, "conversation", "test_turns.py --oloproof-policy=turns.yaml") == (
        1,
        [("turn_right_plan", 0.667, 0.588, 0.749, "FAIL", "upper_bound_below_minimum")],
    )


def test_pytest_the_sdk_and_the_cli_agree_on_the_comparison(example):
    def expected(same, better):
        return [
            ("conversation_completed", 0, -same, same, OPEN, "interval_overlaps_margin"),
            ("plan_coherent", 0.6, *better, OPEN, UNLABELLED[0]),
        ]

    default = expected(0.088, (0.389, 0.751))
    arguments = "test_comparison.py --oloproof-policy=comparison.yaml"
    assert gate(example, "conversation", arguments) == (3, default)

    script = example("conversation", "evaluate.py")
    assert script.returncode == 0
    for text in (
        "0.400 [0.249, 0.567]",
        "+0.000 [-0.088, +0.088]",
        "+0.600 [+0.389, +0.751]",
        "0.667 [0.588, 0.749]",
    ):
        assert text in script.stdout
    warnings = [line for line in script.stdout.splitlines() if line.startswith("warning")]
    assert [line for line in warnings if "cannot pass" not in line] == []

    policy = (script.folder / "comparison.yaml").read_text()
    (script.folder / "betting.yaml").write_text(policy + "difference_method: betting\n")
    for runs, name, wanted in [
        ("latest~1 latest~2", "comparison", default),
        ("latest~1 latest~4:baseline", "betting", expected(0.127, (0.337, 0.817))),
    ]:
        done = example(
            "conversation", f"-m oloproof.cli compare {runs} --policy {name}.yaml --json"
        )
        assert (done.returncode, decisions(json.loads(done.stdout))) == (3, wanted)


def test_the_agents_bug_passes_the_rate_and_fails_pass_k(example):
    code, found = gate(example, "agent", "--oloproof-policy=release.yaml")
    assert (code, [(d[0], d[4]) for d in found[:2]]) == (
        1,
        [("checks_first", "PASS"), ("checks_first.pass^4", "FAIL")],
    )
    assert (found[3][0], found[3][4]) == ("end_state", "FAIL")
    fixed = "--oloproof-policy=release.yaml --oloproof-concurrency=8"
    assert gate(example, "agent", fixed, AGENT="fixed")[0] == 0


def test_the_pull_request_recipe_allows_the_agent_unchanged_and_blocks_its_bug(example):
    assert gate(example, "agent", "--oloproof-policy=smoke.yaml", AGENT="fixed")[0] == 0
    example("agent", "-m oloproof.cli export latest --output baseline")
    options = "--oloproof-policy=pull-request.yaml --oloproof-baseline=baseline"
    assert gate(example, "agent", options, AGENT="fixed")[0] == 0
    code, found = gate(example, "agent", options)
    failed = [(decision[0], decision[5]) for decision in found if decision[4] == "FAIL"]
    drop = "more_failures_than_baseline"  # Each case passes a replay, so none counts as broken.
    assert (code, failed) == (1, [("checks_first", drop), ("right_order", drop)])


def test_the_script_can_use_a_real_judge(example, server):  # noqa: F811
    server.script(chat(verdict()))
    done = example("conversation", f"evaluate.py --live --base-url {server.url} --model m")
    assert done.returncode == 0
    assert "40 calls, 0 cache hits" in done.stdout
    assert len(server.requests) == 64  # Of 120 judgments, the rest repeat an earlier request.


def test_pytest_takes_a_default_judge_caches_its_replies_and_stops_when_refused(example, server):  # noqa: F811
    folder = example("quickstart", "-V").folder
    source = (folder / "test_assistant.py").read_text()
    judged = source.replace(
        "ConversationCompleted(),", 'ConversationCompleted(), "knowledge_retention",'
    )
    (folder / "test_assistant.py").write_text(judged)

    def run(options):
        command = (
            f"-m pytest --oloproof-judge=openai_compatible:/m --oloproof-concurrency=4 {options}"
        )
        return example("quickstart", command, OLOPROOF_JUDGE_BASE_URL=server.url)

    server.script(chat(json.dumps({"rationale": "It kept the number.", "value": "yes"})))
    assert "models: 24 calls, 0 cache hits" in run("-n2").stdout
    assert "models: 0 calls, 24 cache hits" in run("").stdout
    server.script(error(401, "That key has expired."))
    refused = run("--oloproof-no-cache")
    assert (refused.returncode, refused.stdout.count("That key has expired.")) == (2, 1)
    assert 24 < len(server.requests) <= 28


def test_the_plugin_example_installs_and_passes_its_own_tests(example, tmp_path):
    site = tmp_path / "site"
    install = f"-m pip install --no-index --no-deps --no-build-isolation --target {site} ."
    assert example("plugin", install).returncode == 0
    for module in (tmp_path / "examples/plugin").glob("oloproof_*.py"):
        module.unlink()
    done = example("plugin", "-m pytest", PYTHONPATH=str(site))
    assert (done.returncode, "skipped" in done.stdout) == (0, False), done.stdout
