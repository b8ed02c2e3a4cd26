"""`--oloproof-mutate`: would the suite notice a broken assistant?"""

import itertools
import json

import pytest
from model_server import chat, error, server, verdict  # noqa: F401

from oloproof import CONVERSATION, current_case, evaluate, evaluate_comparison, evaluators, system
from oloproof.evaluators import (
    Contains,
    ConversationCompleted,
    ExactMatch,
    RubricJudge,
    ToolCalled,
    ToolNotCalled,
    ToolsMatch,
    evaluator,
)
from oloproof.reports.json import result_data
from oloproof.reports.markdown import result_markdown

pytestmark = pytest.mark.usefixtures("project")

ROWS = [
    {
        "id": f"c{n}",
        "input": {"turns": ["Hello", f"Refund A{n}"]},
        "expected": {"order": f"A{n}", "amount": 40, "says": f"A{n}", "number": 40},
    }
    for n in range(3)
]
SAYS = Contains(criterion="names_it", expected_field="says")


class Agent:
    def ask(self, text):
        if text == "Hello":
            return {"answer": "Hello to you.", "usage": {"cost": 0}}
        order = text.split()[-1]
        calls = [
            {"name": "look_up", "arguments": {"order": order}, "result": "paid"},
            {"name": "refund", "arguments": {"order": order, "amount": 40}},
        ]
        return {"answer": f"I sent you $40 for {order}.", "tool_calls": calls, "usage": {"cost": 0}}


def spoil(*checks, system=Agent, dataset=ROWS, **options):
    return evaluate(system=system, dataset=dataset, evaluators=checks, mutate=True, **options)


def counts(result):
    data = result if isinstance(result, dict) else result_data(result)
    return {(m["kind"], m["tool"]): (m["tried"], m["caught"]) for m in data["mutations"]}


def details(result):
    (mutated,) = result_data(result)["mutated"]
    return mutated


@evaluator(criterion="polite", transcript_only=True)
def cannot_fail(subject):
    return "sorry" in subject.output["answer"] or len(subject.output["answer"]) >= 0


def test_a_check_that_cannot_fail_and_unchecked_arguments_are_found():
    result = spoil(
        SAYS,
        cannot_fail,
        ToolCalled(criterion="looks", name="look_up", expected_arguments={"order": "order"}),
        ToolCalled(criterion="refunds", name="refund"),
    )
    assert counts(result) == {
        ("blank_answer", None): (3, 3),
        ("other_answer", None): (3, 3),
        ("changed_number", None): (3, 0),
        ("dropped_call", "look_up"): (3, 3),
        ("changed_argument", "look_up"): (3, 3),
        ("repeated_call", "look_up"): (3, 0),
        ("failed_call", "look_up"): (3, 3),
        ("dropped_call", "refund"): (3, 3),
        ("changed_argument", "refund"): (6, 0),
        ("repeated_call", "refund"): (3, 0),
        ("failed_call", "refund"): (3, 3),
    }
    assert [*result_data(result)["mutations"][0]] == ["kind", "tool", "tried", "caught"]
    assert details(result)["never_failed"] == ["polite"]
    remedy = 'ToolCalled(name="refund", expected_arguments={"amount": "amount", "order": "order"})'
    for report in str(result), result_markdown(result):
        assert "never failed, on a real or a spoiled conversation: polite" in report
        assert remedy in report


def test_the_one_argument_that_is_not_checked_is_named():
    result = spoil(ToolCalled(name="refund", expected_arguments={"order": "order"}))
    assert counts(result)["changed_argument", "refund"] == (6, 3)
    (found,) = (one for one in details(result)["unnoticed"] if "amount" in one["arguments"])
    assert (found["tool"], found["arguments"], found["case_id"]) == ("refund", ("amount",), "c0")


def test_each_suggested_check_passes_the_real_conversations_and_catches_its_fault():
    unnoticed = details(spoil(cannot_fail))["unnoticed"]
    assert len(unnoticed) == 11
    for one in unnoticed:
        suggested = eval(one["check"], vars(evaluators).copy())
        tried, caught = counts(spoil(suggested))[one["kind"], one["tool"]]
        assert caught == tried >= 3, one


def test_only_conversations_that_passed_are_spoiled_and_a_real_failure_shows_a_check_can_fail():
    @evaluator(criterion="not_the_first", transcript_only=True)
    def by_row(subject):
        return subject.expected["order"] != "A0"

    found = details(spoil(by_row))
    assert (found["conversations"], found["never_failed"]) == (2, [])
    nothing = spoil(ToolNotCalled(name="refund"))
    assert counts(nothing) == {}
    assert "no conversation passed" in str(nothing)


def test_a_check_that_may_look_at_the_application_is_named_and_not_run_again():
    seen = []
    live = evaluator(criterion="live")(lambda subject: seen.append(1) is None)
    result = spoil(SAYS, live)
    assert len(seen) == 3
    assert "transcript_only=True" in details(result)["not_applied"]["live"]
    assert "not applied: live" in str(result)


def test_dropping_the_only_call_is_not_mistaken_for_unreported_calls():
    row = {
        "messages": [
            {"role": "user", "content": "Hello"},
            {"role": "assistant", "tool_calls": [{"id": "1", "name": "look_up", "arguments": {}}]},
            {"role": "tool", "tool_call_id": "1", "content": "paid"},
            {"role": "assistant", "content": "It is paid."},
        ]
    }
    result = spoil(ToolNotCalled(name="wipe"), system=None, dataset=[row])
    assert counts(result)["dropped_call", "look_up"] == (1, 0)
    assert "no fault here is of the sort that it seeks: tool_not_called" in str(result)


def test_a_tool_that_returns_its_errors_is_made_to_fail_in_that_way():
    def ask(text):
        result = "Error: no such order" if text == "Refund A0" else "done"
        return {"answer": "ok", "tool_calls": [{"name": "refund", "result": result}]}

    rows = [{"id": str(n), "turns": [f"Refund A{n}"]} for n in range(3)]
    played = {"system": lambda: ask, "dataset": rows}
    assert counts(spoil(ToolCalled(name="refund"), **played))["failed_call", "refund"] == (2, 0)
    assert counts(spoil(evaluators.NoToolError(), **played))["failed_call", "refund"] == (2, 2)


def test_a_score_that_moves_and_a_value_that_goes_missing_are_noticed():
    rows = [{**row, "expected": {"tools": ["look_up"]}} for row in ROWS]
    found = counts(spoil(ToolsMatch(partial=True), dataset=rows))
    assert (found["dropped_call", "look_up"], found["dropped_call", "refund"]) == ((3, 3), (3, 0))
    second = evaluator("two", transcript_only=True)(lambda s: bool(s.output["tool_calls"][1]))
    assert counts(spoil(second))["dropped_call", "refund"] == (3, 3)


def test_a_check_that_does_not_repeat_its_verdict_catches_nothing():
    calls = itertools.count()
    fickle = evaluator("fickle", transcript_only=True)(lambda subject: next(calls) < 3)
    result = spoil(fickle)
    assert {caught for _, caught in counts(result).values()} == {0}
    assert "another verdict" in details(result)["not_applied"]["fickle"]


def test_a_check_that_changes_its_subject_spoils_nothing_for_the_others():
    @evaluator(criterion="careless", transcript_only=True)
    def careless(subject):
        subject.conversation.turns[-1].calls[-1:] and subject.expected.pop("says")
        return True

    result = spoil(careless, SAYS)
    assert counts(result) == counts(spoil(SAYS))
    assert details(result)["not_applied"] == {"careless": "it changes its subject"}
    assert result.cases()[0].scenario.expected["says"] == "A0"


@pytest.mark.parametrize("field", ["answer", "total"])
def test_the_output_of_a_system_with_no_conversation_is_spoiled(field):
    @system(name="adder")
    def adder(input):
        return {field: input["n"] + 1}

    rows = [{"id": str(n), "input": {"n": n}, "expected": {field: n + 1}} for n in range(3)]
    result = spoil(ExactMatch(criterion="sum", field=field), system=adder, dataset=rows)
    assert list(counts(result).values()) == [(3, 3)] * 3


def test_what_a_system_spent_is_not_spoiled_with_its_answer():
    adder = system(name="adder")(lambda n: {"total": n + 1, "usage": {"total_tokens": 9}})
    result = spoil(evaluators.MaxTokens(10), system=adder, dataset=[{"input": 1}, {"input": 2}])
    assert list(counts(result).values()) == [(2, 0)] * 3


def test_a_blank_list_is_an_empty_one():
    lister = system(name="lister")(lambda word: [word])
    some = evaluator("some", transcript_only=True)(lambda subject: len(subject.output) > 0)
    result = spoil(some, system=lister, dataset=[{"input": "a"}])
    assert counts(result) == {("blank_answer", None): (1, 1)}


@pytest.mark.parametrize("listed", [["refund"], ["look_up", "refund"]])
def test_the_calls_that_a_system_lists_in_its_output_are_spoiled_too(listed):
    @system(name="agent", records=[CONVERSATION])
    def agent(input):
        turns = [
            {"index": index, "answer": "ok", "tool_calls": [{"name": name}]}
            for index, name in enumerate(["look_up", "refund"], 1)
        ]
        current_case().artifact(CONVERSATION, {"turns": turns, "declared_turns": 2})
        return {"answer": "ok", "tool_calls": [{"name": name} for name in listed]}

    @evaluator("refunds", transcript_only=True)
    def refunds(subject):
        return any(call["name"] == "refund" for call in subject.output["tool_calls"])

    found = counts(spoil(refunds, system=agent))
    assert (found["dropped_call", "refund"], found["dropped_call", "look_up"]) == ((3, 3), (3, 0))


def test_another_answer_is_found_wherever_one_differs():
    words = ["yes", "yes", "no", "yes", "yes"]
    rows = [{"id": str(n), "input": {"turns": [word]}} for n, word in enumerate(words)]
    echo = {"system": lambda: lambda text: text}
    assert counts(spoil(ConversationCompleted(), dataset=rows, **echo)) == {
        ("blank_answer", None): (5, 5),
        ("other_answer", None): (5, 0),
    }
    assert ("other_answer", None) not in counts(spoil(cannot_fail, dataset=rows[:2], **echo))


@pytest.mark.parametrize("value", [True, [1, {"a": "b"}], [], {}, None])
def test_an_argument_of_any_form_is_changed(value):
    call = {"name": "refund", "arguments": {"detail": value}}
    played = {"system": lambda: lambda text: {"answer": "ok", "tool_calls": [call]}}
    of_value = ToolCalled(name="refund", arguments={"detail": lambda found: found == value})
    assert counts(spoil(of_value, **played))["changed_argument", "refund"] == (3, 3)
    if value is not None:
        of_type = ToolCalled(name="refund", arguments={"detail": lambda x: type(x) is type(value)})
        assert counts(spoil(of_type, **played))["changed_argument", "refund"] == (3, 0)


def test_a_baseline_is_not_spoiled():
    both = {"candidate_system": Agent, "baseline_system": Agent}
    compared = evaluate_comparison(**both, dataset=ROWS, evaluators=[SAYS], mutate=True)
    assert details(compared.comparison)["system"] == "candidate"
    assert counts(compared.candidate)["blank_answer", None] == (3, 3)


class TestJudges:
    @pytest.fixture
    def judged(self, server, monkeypatch):  # noqa: F811
        monkeypatch.setenv("OLOPROOF_JUDGE_BASE_URL", server.url)
        server.script(lambda sent: chat(verdict("$40" in sent.json["messages"][-1]["content"])))
        judge = RubricJudge(criterion="amount", rubric_text="The amount is right.")
        return lambda **options: spoil(
            SAYS,
            judge,
            judge="openai_compatible:/m",
            prices={"m": {"input": 10_000, "output": 0}},  # Each call costs 1.
            policy={"rules": [{"metric": "names_it", "max_failures": 0}]},
            concurrency=1,
            **options,
        )

    def test_no_model_is_called_by_default(self, judged, server):  # noqa: F811
        result = judged()
        assert len(server.requests) == 3
        assert "--oloproof-max-cost" in details(result)["not_applied"]["amount"]

    def test_under_a_cap_they_see_what_the_code_checks_missed(self, judged, server):  # noqa: F811
        result = judged(max_cost=1000)
        assert counts(result)["changed_number", None] == (3, 3)
        assert details(result)["not_applied"] == {}
        assert len(server.requests) <= 3 + 30

    def test_the_cap_ends_them_and_leaves_the_run_whole(self, judged, server):  # noqa: F811
        result = judged(max_cost=5)
        assert len(server.requests) == 5
        assert (result.run.status, result.gate.exit_code, result.run.notes) == ("complete", 0, ())
        assert "the cost cap was reached" in str(result)

    def test_under_a_tight_cap_each_tool_gets_a_turn(self, judged, server):  # noqa: F811
        def ask(text):
            call = {"name": "escalate" if text == "Refund A2" else "refund"}
            return {"answer": text, "tool_calls": [call], "usage": {"cost": 0}}

        server.script(*[chat(verdict())] * 3, chat(verdict(False)))
        found = counts(judged(system=lambda: ask, max_cost=3 + 6))
        assert [caught for (_, tool), (_, caught) in found.items() if tool] == [1] * 6

    @pytest.mark.parametrize("status", [400, 401])
    def test_a_failed_call_catches_nothing_and_stops_nothing(self, judged, server, status):  # noqa: F811
        server.script(*[chat(verdict())] * 3, error(status))
        result = judged(max_cost=1000)
        assert counts(result)["changed_number", None] == (3, 0)
        assert (result.run.status, result.gate.exit_code) == ("complete", 0)
        assert "unjudged" in str(result)


CALLING = """
class Caller(Bot):
    def ask(self, text):
        calls = [{"name": f"tool_{n}", "arguments": {"text": text}} for n in range(8)]
        answer = f"{super().ask(text)} to {text}"
        return {"answer": answer, "tool_calls": calls, "usage": {"cost": 0.01}}

@pytest.fixture
def adapter():
    return Caller()
"""


class TestUnderPytest:
    @pytest.fixture
    def serial(self, shop):
        shop.cases(*["fine"] * 9, "bad", "raise", "bad")
        shop.suite(adapter=CALLING, body="assert conversation.turns")
        shop.run("--oloproof-mutate")
        assert counts(shop.result)["blank_answer", None] == (9, 9)
        return shop.result

    def test_it_calls_nothing_and_changes_nothing(self, shop, serial):
        assert "own asserts" in serial["mutated"][0]["not_applied"]["test_chat"]
        numbers, asked = shop.numbers, len(shop.calls())
        plain = shop.run()
        assert (shop.numbers, shop.result["mutations"]) == (numbers, [])
        assert len(shop.calls()) == 2 * asked
        assert plain.ret == serial["gate"]["exit_code"] != 0

    def test_a_red_summary_still_fits_a_screen(self, shop, serial):
        lines = shop.run("--oloproof-mutate").outlines
        start = next(n for n, line in enumerate(lines) if "= oloproof =" in line)
        assert len(lines) - start <= 30
        assert any("the checks noticed 9 of" in line for line in lines[start:])

    @pytest.mark.parametrize(
        "option", ["--oloproof-concurrency=4", pytest.param("-n2", marks=pytest.mark.processes)]
    )
    def test_the_way_of_running_makes_no_difference(self, shop, serial, option):
        shop.run("--oloproof-mutate", option, apart=option == "-n2")
        assert (counts(shop.result), shop.result["mutated"]) == (counts(serial), serial["mutated"])

    def test_a_resume_counts_each_conversation_once(self, shop, serial):
        shop.run("--oloproof-mutate", "--oloproof-max-conversations=4")
        assert shop.result["mutated"][0]["conversations"] == 4
        shop.run("--oloproof-mutate", "--oloproof-resume=latest")
        assert (counts(shop.result), shop.result["mutated"]) == (counts(serial), serial["mutated"])

    def test_shards_add_up(self, shop, serial, cli):
        for shard in 1, 2:
            shop.run("--oloproof-mutate", f"--oloproof-shard={shard}/2", gate=False)
            assert cli(f"export {shop.result['run_id']} --output shard{shard}").code == 0
        assert cli("merge shard1 shard2").code == 0
        cli("report latest --output merged.json")
        merged = json.loads((shop.path / "merged.json").read_text())
        assert (counts(merged), merged["mutated"]) == (counts(serial), serial["mutated"])
