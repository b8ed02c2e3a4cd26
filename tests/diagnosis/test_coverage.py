"""`oloproof coverage`: the tools that a run reached, and the sources of its generated rows."""

import json
import shutil
from pathlib import Path

import pytest

from oloproof import evaluate
from oloproof.evaluators import ConversationCompleted, ToolCalled, ToolsMatch

TOOLS = ["escalate", "look_up", "refund", "wipe"]


class Agent:
    """Calls the tools that the message names. One that ends in ! fails."""

    def ask(self, text):
        calls = [
            {"name": word.rstrip("!"), **({"error": "down"} if "!" in word else {})}
            for word in text.split()
        ]
        return {"answer": "done", "tool_calls": calls}


class Described(Agent):
    def describe_assistant(self):
        return {"tools": TOOLS}


def play(*messages, system=Described, evaluators=None, row=None, **options):
    rows = [
        {"id": f"c{n}", "input": {"turns": [text]}, **(row or {})}
        for n, text in enumerate(messages)
    ]
    evaluators = evaluators or [ToolCalled(name="look_up")]
    return evaluate(system=system, dataset=rows, evaluators=evaluators, **options)


def test_each_tool_has_its_cases_errors_and_whether_it_is_checked(project, cli):
    play("look_up look_up", "look_up refund! refund!", repeats=2)
    data = cli("coverage latest --json").data
    assert data["share"] == 0.5
    assert data["tools"] == [
        {"name": "escalate", "cases": 0, "errors": 0, "checked": False},
        {"name": "look_up", "cases": 2, "errors": 0, "checked": True},
        {"name": "refund", "cases": 1, "errors": 4, "checked": False},
        {"name": "wipe", "cases": 0, "errors": 0, "checked": False},
    ]
    shown = cli("coverage latest")
    assert shown.code == 0
    assert "2 of 4 tools called (50%)" in shown.out
    assert "no case reaches: escalate, wipe\n" in shown.out
    assert "no check names: escalate, refund, wipe;" in shown.out
    assert "never seen to fail: look_up;" in shown.out


def test_a_tool_that_a_row_expects_is_checked(project, cli):
    play("refund", evaluators=[ToolsMatch()], row={"expected": {"tools": ["refund"]}})
    tools = cli("coverage latest --json").data["tools"]
    assert [tool["name"] for tool in tools if tool["checked"]] == ["refund"]


@pytest.mark.parametrize(
    ("share", "code"), [("0.5", 0), ("0.51", 1), ("80", 4), ("nan", 4), ("-1", 4)]
)
def test_fail_under(project, cli, share, code):
    play("look_up refund made_up also_made_up")
    assert cli(f"coverage latest --fail-under={share}").code == code
    assert cli(f"coverage latest --json --fail-under={share}").code == code


def test_a_made_up_tool_adds_nothing_to_the_share(project, cli):
    play("look_up made_up")
    data = cli("coverage latest --json").data
    assert (data["share"], data["unlisted_tools"]) == (0.25, ["made_up"])


def test_unknown_tools_give_no_share_and_never_pass(project, cli):
    play("look_up", system=Agent)
    shown = cli("coverage latest")
    assert shown.code == 0
    assert "tools are not known" in shown.out
    assert "describe_assistant()" in shown.out
    assert "%" not in shown.out
    gated = cli("coverage latest --json --fail-under 0")
    assert (gated.code, gated.data["share"]) == (3, None)
    assert gated.data["tools"] == [{"name": "look_up", "cases": 1, "errors": 0, "checked": True}]


def test_a_log_that_lists_only_some_of_the_tools_gives_no_share(project, cli):
    def logged(name, **more):
        call = {"id": "1", "type": "function", "function": {"name": name, "arguments": "{}"}}
        messages = [
            {"role": "user", "content": name},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": "ok"},
            {"role": "assistant", "content": "done"},
        ]
        return {"id": name, "messages": messages, **more}

    listed = logged("look_up", tools=[{"type": "function", "function": {"name": "look_up"}}])
    for rows, share in ([listed], 1), ([listed, logged("refund")], None):
        evaluate(system=None, dataset=rows, evaluators=[ConversationCompleted()])
        assert cli("coverage latest --json").data["share"] == share


@pytest.mark.parametrize(("history", "share"), [([], 1), ([42], 1), ([{"price": 42}], 0)])
def test_an_opening_message_counts_where_it_is_known_to_be_one(project, history, share):
    opening = {"role": "assistant", "content": "Hi, Ann.", "tool_calls": [{"name": "look_up"}]}
    whole = {"turns": [{"index": 1, "answer": "done"}], "declared_turns": 1}
    described = {"history": [opening], "tools": {"look_up": None}}
    row = {"input": {"question": "Hello?", "history": history}, "conversation": whole | described}
    result = evaluate(system=None, dataset=[row], evaluators=[ConversationCompleted()])
    assert result.coverage.share == share


def test_generated_rows_are_counted_by_source(project, cli):
    def row(name, line, text):
        made = {"source": f"policy.md:{line}", "quote": f"Rule {line}.", "generated_by": "m"}
        return {"id": name, "input": {"turns": [text]}, "metadata": made}

    own = {"id": "own", "input": {"turns": ["wipe"]}, "metadata": {"source": "support"}}
    rows = [row("a", 10, "look_up"), row("b", 10, "refund"), row("c", 9, "look_up wipe"), own]
    evaluate(system=Described, dataset=rows, evaluators=[ToolCalled(name="look_up")])
    assert cli("coverage latest --json").data["sources"] == [
        {"source": "policy.md:9", "quote": "Rule 9.", "cases": 1, "played": 1, "failed": 0},
        {"source": "policy.md:10", "quote": "Rule 10.", "cases": 2, "played": 2, "failed": 1},
    ]
    assert "policy.md:10" in cli("coverage latest").out


def test_case_ids_are_masked(project, cli):
    rows = [{"id": "ann@example.com", "input": {"turns": ["look_up"]}}]
    result = evaluate(
        system=Described, dataset=rows, evaluators=[ConversationCompleted()], redact=["email"]
    )
    assert result.coverage.share == 0.25
    assert "ann@" not in cli("coverage latest").out


SYSTEMS = """
class Agent:
    def __init__(self, *tools):
        self.tools = tools
    def describe_assistant(self):
        return {"tools": ["look_up", "refund"]}
    def ask(self, text):
        return {"answer": "right", "tool_calls": [{"name": name} for name in self.tools]}

@pytest.fixture(params=["old", "new"])
def adapter(request):
    return Agent("look_up", "refund") if request.param == "old" else Agent("look_up")
"""


def test_what_a_baseline_called_does_not_count(shop, cli):
    shop.suite(adapter=SYSTEMS)
    shop.run("--oloproof-baseline=old", gate=False)
    assert shop.result["coverage"]["share"] == 0.5
    assert cli("coverage latest --fail-under 1").code == 1
    assert cli("coverage latest:old --fail-under 1").code == 0


def test_an_older_run_cannot_pass_for_a_newer_partial_one(shop, cli):
    shop.suite(adapter=SYSTEMS)
    shop.run(gate=False)
    assert cli("coverage latest --fail-under 1").code == 0
    shop.run("-k", "c01", gate=False)
    assert cli("coverage latest --fail-under 1").code == 4


def test_the_agent_example_has_a_tool_that_nothing_reaches(pytester, cli):
    example = Path(__file__).parents[2] / "examples" / "agent"
    shutil.copytree(example, pytester.path, dirs_exist_ok=True, ignore=lambda *_: [".oloproof"])
    pytester.runpytest_inprocess("--oloproof-repeats=1", "--oloproof-json=result.json", "--tb=no")
    data = cli("coverage latest --json").data
    assert [tool["name"] for tool in data["tools"] if not tool["cases"]] == ["call_a_person"]
    assert [tool["name"] for tool in data["tools"] if not tool["checked"]] == ["call_a_person"]
    assert [tool["name"] for tool in data["tools"] if tool["errors"]] == ["issue_refund"]
    assert json.loads(Path("result.json").read_text())["coverage"]["tools"] == data["tools"]
