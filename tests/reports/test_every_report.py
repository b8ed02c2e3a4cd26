"""What a result holds reaches the terminal, the Markdown and the JSON alike."""

import functools
import json
import math
import sys

import attrs
import pytest

import oloproof
from oloproof.evaluators import Contains
from oloproof.model.calls import Savings, Usage
from oloproof.model.conversation import read_conversation
from oloproof.model.result import Preferences, Regressions, State
from oloproof.model.run import Status, Stopping
from oloproof.model.validation import Adjusted
from oloproof.reports.json import result_json
from oloproof.reports.markdown import result_markdown
from oloproof.reports.terminal import summary_text


@pytest.fixture(scope="module")
def full(compared):
    passing = next(decision for decision in compared.decisions if decision.state is State.PASS)
    decision = attrs.evolve(
        passing,
        adjusted=Adjusted(basis="audited", estimate=0.91, lower=0.84, upper=0.96, n_labels=100),
        population="dataset",
        regressions=Regressions(broke=("c7",), flaky=("c8", "c9")),
        notes=("It rests on an audit.",),
    )
    tally = Preferences(wins=30, ties=9, losses=1, order_mattered=4)
    difference = attrs.evolve(compared.differences[0], preferences=tally, population="dataset")
    run = attrs.evolve(
        compared.run,
        status=Status.STOPPED_EARLY,
        stopping=Stopping(seed=77),
        capped="the cap of 50 conversations",
        ordinary_failures=1,
        failed_tests=("test_other.py",),
        usage=Usage(calls=3, cost=0.00125, unpriced=("llama",)),
        baseline_run=None,
    )
    return attrs.evolve(
        compared,
        run=run,
        gate=attrs.evolve(compared.gate, decisions=(decision,)),
        differences=(difference,),
        comparisons=(attrs.evolve(compared.comparisons[0], changed_cases=("c5",)),),
        costs=tuple(attrs.evolve(cost, cost=2.5) for cost in compared.costs),
        notes=("That saved 70.",),
    )


@pytest.mark.parametrize("render", [functools.partial(summary_text, room=None), result_markdown])
def test_the_text_reports_say_it_all(full, render):
    text = render(full).replace("`", "")
    for words in (
        "by the judge, 0.910 [0.840, 0.960] adjusted",
        "It rests on an audit.",
        "on these cases",
        "broke (1): c7",
        "flaky (2): c8, c9",
        "30 wins, 9 ties, 1 loss; 4 missing, since the two orders disagree",
        "edited or removed, so left out (1): c5",
        # The stored baseline's cost was another run's.
        "2.50 (application 2.50, models 0.00125); not known for llama",
        "stopped early, seed 77, stopped by the cap of 50 conversations",
        "1 ordinary test failure: test_other.py",
        "That saved 70.",
    ):
        assert words in text


def test_a_cost_says_when_it_counts_replies_that_were_reused(full):
    reusing = attrs.evolve(full, reuse=Savings(reused_calls=3, live_calls=0, untouched=1))
    assert "reused replies" not in result_markdown(full)
    assert "counting the reused replies" in result_markdown(reusing)


def test_the_json_holds_it_all(full):
    data = json.loads(result_json(full))
    (decision,) = data["gate"]["decisions"]
    assert decision["adjusted"] == attrs.asdict(full.decisions[0].adjusted)
    assert decision["regressions"] == {"broke": ["c7"], "flaky": ["c8", "c9"], "unknown": []}
    assert (decision["population"], decision["notes"]) == ("dataset", ["It rests on an audit."])
    assert data["differences"][0]["preferences"]["order_mattered"] == 4
    assert data["comparisons"][0]["changed_cases"] == ["c5"]
    assert (data["costs"][0]["cost"], data["model_usage"]["cost"]) == (2.5, 0.00125)
    assert (data["status"], data["seed"], data["notes"]) == (
        "stopped_early",
        77,
        ["That saved 70."],
    )


@pytest.mark.parametrize("latency", [math.inf, 10**400, False], ids=["infinite", "huge", "false"])
def test_a_latency_that_no_report_could_hold_is_unknown(latency):
    payload = {"declared_turns": 1, "turns": [{"index": 1, "answer": "a", "latency": latency}]}
    assert read_conversation(payload, None).turns[0].latency is None


def test_a_data_frame_has_a_row_for_each_value_of_each_metric(compared):
    frame = compared.to_pandas()
    for metric in compared.metrics:
        rows = frame[(frame.system == metric.system) & (frame.criterion == metric.metric)]
        assert (rows.status == "missing").sum() == rows.passed.isna().sum() == metric.n_missing
        assert (rows.status == "observed").sum() == metric.n_observed
        assert rows.passed.mean() == pytest.approx(metric.estimate)
    assert set(frame["metadata.language"]) == {"en", "<u>de</u>"}


def test_without_pandas_it_says_what_to_install(compared, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(oloproof.OloproofError, match="pip install pandas"):
        compared.to_pandas()


def test_inspect_and_the_page_show_each_calls_status_and_the_approvals(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pytest.ini").touch()
    calls = [
        {"name": "look_up", "arguments": {}, "error": "timed out"},
        {"name": "refund", "arguments": {}, "result": "done", "waited_for_approval": True},
        {"name": "close", "arguments": {}, "status": "denied", "waited_for_approval": True},
        {"name": "pay", "arguments": {}, "status": "pending"},
    ]
    oloproof.evaluate(
        system=lambda: lambda text: {"answer": "Done.", "tool_calls": calls},
        dataset=[{"turns": ["Refund it."]}],
        evaluators=[Contains(criterion="done", text="Done")],
    )
    shown = cli("inspect latest").out
    assert "look_up({}) [error] -> timed out" in shown
    cli("report latest --output r.html")
    page = (tmp_path / "r.html").read_text("utf-8")
    for status in "error", "approved", "denied", "waits for approval":
        assert f"[{status}]" in shown
        assert f',"{status}"]' in page
