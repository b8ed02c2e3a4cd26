"""What the HTML pages hold. These tests need no browser."""

import collections
import html
import itertools
import json
import re
from pathlib import Path

import attrs
import pytest

import oloproof
from oloproof.evaluators import Contains, ConversationCompleted, EndState, PairwiseJudge, evaluator
from oloproof.model.result import Action, Gate, Result
from oloproof.model.run import RunInfo
from oloproof.reports.html import notebook_html, result_html


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "pytest.ini").touch()
    monkeypatch.chdir(tmp_path)


def data_of(result):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', result_html(result))[1])


def cases_of(result):
    return {case["id"]: case for case in data_of(result)["cases"]}


def words_in(page):
    """The text that shows with no script."""
    markup = re.sub(r"<(script|style)\b.*?</\1>|<[^>]+>", "", page, flags=re.DOTALL)
    return " ".join(html.unescape(markup).split())


def rows(*names):
    return [{"id": name, "turns": [name]} for name in names]


def says_yes():
    return Contains(criterion="agrees", text="yes")


@pytest.mark.parametrize(
    ("limit", "order", "beyond"), [({"min": 4}, "1345", "13"), ({"max": 3}, "5431", "54")]
)
def test_scores_on_the_wrong_side_of_a_rule_come_first_and_are_not_passing(limit, order, beyond):
    @evaluator(criterion="stars", score_range=(1, 5))
    def stars(subject):
        return int(subject.conversation.turns[0].asked)

    result = oloproof.evaluate(
        system=lambda: lambda text: "yes",
        dataset=rows(*"4153"),
        evaluators=[stars, says_yes()],
        policy={"rules": [{"metric": "stars", **limit}]},
    )
    cases = cases_of(result)
    assert "".join(cases) == order
    assert [case["tags"] for case in cases.values()] == [["beyond"]] * 2 + [["passing"]] * 2
    linked = [name for name, case in cases.items() if "rule-1" in case["plays"][0].get("links", ())]
    assert "".join(linked) == beyond


def test_a_case_whose_score_fell_is_not_called_passing(airline):
    compared_only = attrs.evolve(airline, gate=None)
    assert cases_of(compared_only)["rude"]["tags"] == ["worse", "scored"]


def test_a_crash_is_worse_and_a_filter_is_offered_even_when_it_finds_nothing(airline):
    assert cases_of(airline)["crash"]["tags"] == ["worse", "missing"]
    assert "crash (done, ends_well, manners)" in words_in(result_html(airline))
    assert not any("better" in case["tags"] for case in cases_of(airline).values())
    assert "better" in data_of(airline)["filters"]


def test_the_terms_on_the_page_are_explained(airline):
    words = words_in(result_html(airline))
    assert "ends_well.pass^3 the chance that a case passes 3 tries out of 3" in words
    for term in "ClusterValues", "BaselineThe", "FlakyA", "p95The", "TrialOne":
        assert term in words
    assert "Audited" not in words
    assert "Too little evidence to decide: " in words
    assert "INSUFFICIENT_EVIDENCE" not in words


def test_the_coverage_has_a_row_for_each_tool(airline):
    assert "Called in look_up40no" in words_in(result_html(airline))


def test_a_case_that_the_candidate_lost_is_listed_as_missing(airline):
    baseline, arm = airline.arms
    kept = tuple(case for case in arm.suite.cases if case.id != "fine")
    smaller = attrs.evolve(arm, suite=attrs.evolve(arm.suite, cases=kept))
    lost = cases_of(attrs.evolve(airline, arms=(baseline, smaller)))["fine"]
    assert (lost["tags"], lost["plays"][0]["trouble"]) == (["missing"], "did not run")


def test_cases_that_broke_and_flaky_ones_come_with_their_replays():
    asked = collections.Counter()

    def candidate(text):
        asked[text] += 1
        return "no" if text == "broken" or (text == "shaky" and asked[text] < 3) else "yes"

    result = oloproof.evaluate_comparison(
        candidate_system=lambda: candidate,
        baseline_system=lambda: lambda text: "yes",
        dataset=rows("fine", "shaky", "broken"),
        evaluators=[says_yes()],
        policy={"rules": [{"metric": "agrees", "max_regressions": 0}]},
    ).comparison
    cases = cases_of(result)
    assert cases["broken"]["tags"] == ["broke", "worse", "failing"]
    assert cases["shaky"]["tags"] == ["worse", "failing", "flaky"]
    replays = [play["tags"] for play in cases["shaky"]["plays"] if play.get("kind") == "replay"]
    assert replays == [["failing"], ["passing"]]
    words = words_in(result_html(result))
    assert "Broke (1), always passed on the baseline, and never here: broken" in words
    assert "Read the 1 case behind this" in words
    assert result.decisions[0].notes[0] in words


def test_both_sides_of_a_comparison_are_held_to_the_same_limit():
    @evaluator(criterion="warmth", score_range=(0, 1))
    def warmth(subject):
        return float(subject.output["answer"])

    result = oloproof.evaluate_comparison(
        candidate_system=lambda: lambda text: "0.48",
        baseline_system=lambda: lambda text: "0.44",
        dataset=rows("one"),
        evaluators=[warmth],
        policy={"rules": [{"metric": "warmth", "min": 0.5}]},
    ).comparison
    assert [play["tags"] for play in cases_of(result)["one"]["plays"]] == [["beyond"]] * 2


def test_the_last_message_of_a_log_was_sent():
    said = [("user", "Hello."), ("assistant", "yes"), ("user", "Thanks.")]
    messages = [{"role": role, "content": text} for role, text in said]
    result = oloproof.evaluate(
        system=None, dataset=[{"messages": messages}], evaluators=[ConversationCompleted()]
    )
    assert {"asked": "Thanks.", "fate": "no reply"} in data_of(result)["shared"]
    words = words_in(result_html(result))
    assert "N of M turns answered" in words
    assert "No shortest script: a recorded conversation cannot be played again." in words


def test_crashes_under_a_turn_check_are_counted_as_conversations():
    def assistant(text):
        return {"fine": "yes"}[text.split()[0]]

    references = {"turns": [None, {"answer": "yes"}, None]}
    result = oloproof.evaluate(
        system=lambda: assistant,
        dataset=[
            {"turns": [f"{'crash' if n < 10 else 'fine'} {n}"] * 3, "expected": references}
            for n in range(20)
        ],
        evaluators=[Contains(criterion="agrees", scope="turn")],
        policy={"rules": [{"metric": "agrees", "min": 0.5}]},
    )
    words = words_in(result_html(result))
    assert "10 x KeyError" in words
    assert "by turn" not in words


def test_cases_that_were_not_reached_are_neither_missing_nor_failing():
    result = oloproof.evaluate(
        system=lambda: lambda text: "yes",
        dataset=rows(*map(str, range(60))),
        evaluators=[says_yes()],
        policy={"stop_early": True, "rules": [{"metric": "agrees", "min": 0.8}]},
        concurrency=1,
    )
    tags = collections.Counter(tag for case in cases_of(result).values() for tag in case["tags"])
    assert tags == {"passing": 28, "unreached": 32}
    assert "stopped early" in words_in(result_html(result))


def test_a_pairwise_judges_preferences_stand_with_each_case():
    def prefers_yes(request):
        winner = "first" if request.subject.first.output["answer"] == "said yes" else "second"
        return json.dumps({"rationale": "It agrees.", "value": winner})

    result = oloproof.evaluate_comparison(
        candidate_system=lambda: lambda text: "said yes" if text == "won" else "said no",
        baseline_system=lambda: lambda text: "said no" if text == "won" else "said yes",
        dataset=rows("won", "lost"),
        evaluators=[PairwiseJudge(criterion="nicer", rubric_text="r", provider=prefers_yes)],
    ).comparison
    cases = cases_of(result)
    assert "lost" in cases["lost"]["tags"]
    assert cases["won"]["plays"][0]["preferences"][0][3] == "better than the baseline"
    assert "preferred the candidate 1 time and the baseline 1 time" in words_in(result_html(result))


def test_history_an_opening_message_the_end_state_and_the_cost_are_shown():
    class Session:
        def start_conversation(self, history):
            return "Welcome back."

        def ask(self, text):
            return {"answer": "yes", "usage": {"cost": 1.25}}

        def end_state(self):
            return {"refunded": True}

    row = {
        "id": "one",
        "input": {"turns": ["Refund it."], "history": [{"role": "user", "content": "It broke."}]},
        "expected": {"state": {"refunded": True}},
    }
    result = oloproof.evaluate(system=Session, dataset=[row], evaluators=[EndState()])
    data = data_of(result)
    (play,) = data["cases"][0]["plays"]
    earlier = [tuple(data["shared"][number].values()) for number in play["history"]]
    assert earlier == [("user", "It broke."), ("assistant", "Welcome back.")]
    assert play["state"] == '{"refunded": true}'
    assert "This run cost 1.25" in words_in(result_html(result))


def test_a_run_with_no_suites_blocks_and_names_what_failed():
    run = RunInfo(id="run_1", started="2026-01-01T00:00:00", failed_tests=("test_<b>.py::test_a",))
    gate = Gate(release_action=Action.BLOCK, exit_code=2, decisions=(), blockers=("it died",))
    result = Result(run=run, arms=(), confidence_level=0.95, metrics=(), gate=gate)
    words = words_in(result_html(result))
    for part in "BLOCK exit 2", "It died", "test_<b>.py::test_a", "nothing was measured":
        assert part in words
    assert "BLOCK (exit 2)" in words_in(notebook_html(result))


TWO_FAILING_TESTS = """
import pytest
from oloproof.evaluators import Contains

@pytest.fixture
def adapter():
    return lambda text: text

@pytest.mark.oloproof("rows.jsonl", evaluators=[Contains(criterion="agrees", text="yes")])
def test_chat(output):
    assert "!" not in output["answer"]

def test_plain():
    assert False
"""


@pytest.mark.parametrize(("metric", "named"), [("agrees", True), ("test_chat", False)])
def test_the_tests_that_fail_outside_any_rule_are_named(shop, metric, named):
    shop.write("rows.jsonl", "\n".join(map(json.dumps, rows("yes", "yes!"))))
    shop.write("policy.yaml", f"rules: [{{metric: {metric}, max_failures: 1}}]")
    shop.write("test_chat.py", TWO_FAILING_TESTS)
    shop.run("--oloproof-policy=policy.yaml", "--oloproof-html=report.html", gate=False)
    words = words_in(Path("report.html").read_text("utf-8"))
    assert "Failed outside any rule test_chat.py::test_plain" in words
    assert ("Cases: yes!" in words) is named


def test_a_redacted_report_keeps_its_links(cli, tmp_path):
    addresses = ["ann@example.com", "bob@example.com"]
    result = oloproof.evaluate(
        system=lambda: lambda text: f"no, {text}",
        dataset=[{"id": one, "turns": [one], "metadata": {"kind": "x"}} for one in addresses],
        evaluators=[says_yes()],
        policy={"rules": [{"metric": "agrees", "max_failures": 0, "by": "kind"}]},
        redact=["email"],
    )
    Path("p.yaml").write_text("rules: [{metric: agrees, max_failures: 0, by: kind}]")
    cli("report latest --policy p.yaml --output report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    for text in page, result_html(result), notebook_html(result), result._repr_html_():
        assert "example.com" not in text
    assert "Read the 2 cases behind this" in page
    assert page.count('"links":["rule-1","cause-1"]') == 2


def test_the_notebooks_tables_hold_the_rules_metrics_and_causes_as_text(compared):
    page = notebook_html(compared)
    tags = set(re.findall(r"<(\w+)", page))
    assert tags <= {
        "div",
        "p",
        "b",
        "br",
        "small",
        "bdi",
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
    }
    words = words_in(page)
    parts = [
        "BLOCK (exit 1)",
        "<b>floor</b> [language=<u>de</u>]",
        "candidate minus",
        "failed right",
    ]
    places = [words.index(part) for part in parts]
    assert all(one < other for one, other in itertools.pairwise(places))
    page.encode("utf-8")  # A notebook is saved as UTF-8, which has no lone surrogates.
