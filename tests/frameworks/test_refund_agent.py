"""The same agent gives the same transcript and verdicts, whatever it is written in."""

import subprocess
import sys
from pathlib import Path

import pytest
from frameworks.refund_agents import MODEL, langgraph_agent, openai_agent, pydantic_agent
from langgraph.checkpoint.memory import InMemorySaver
from pages import BLOCK

import oloproof
from oloproof.evaluators import Contains, MaxCost, ToolCalled, ToolOrder
from oloproof.systems import HttpChat, LangGraphChat, OpenAIAgentsChat, PydanticAIChat

ORDERS = [f"{'B' if number % 4 == 0 else 'A'}{100 + number}" for number in range(32)]
BODY = {"session": "{session}", "text": "{text}", "history": "{history}"}


@pytest.fixture(params=["langgraph", "checkpointer", "agents", "pydantic-ai", "fastapi"])
def chat(request, service):
    """What makes a session. Every conversation shares the one agent, as in production."""
    if request.param == "fastapi":
        return lambda **options: HttpChat(f"{service}/chat", BODY, **options)
    session, agent = {
        "langgraph": lambda: (LangGraphChat, langgraph_agent()),
        "checkpointer": lambda: (LangGraphChat, langgraph_agent(checkpointer=InMemorySaver())),
        "agents": lambda: (OpenAIAgentsChat, openai_agent()),
        "pydantic-ai": lambda: (PydanticAIChat, pydantic_agent()),
    }[request.param]()
    return lambda **options: session(agent, **options)


def transcript(conversation):
    return [
        (list(turn.in_order()), turn.usage["input_tokens"], turn.usage["model"])
        for turn in conversation.turns
    ]


def expected_transcript(order):
    refundable = order.startswith("A")
    found = {"refundable": refundable, "amount": 20}
    calls = [{"name": "check_order", "arguments": {"order": order}, "result": found}]
    outcome = f"{order} cannot be refunded."
    if refundable:
        arguments = {"order": order, "amount": 20}
        calls.append(
            {"name": "refund", "arguments": arguments, "result": f"refunded 20 for {order}"}
        )
        outcome = f"Refunded {order}: 20 €."
    return [
        ([([], "What is the order number?")], 30, MODEL),
        ([([], "Let me check."), (calls, outcome)], 30 + 30 * len(calls), MODEL),
        ([([], f"We spoke of {order}, and I saw {len(calls)} results.")], 30, MODEL),
    ]


def test_the_transcripts_and_verdicts_are_the_same_at_concurrency_16(chat, tmp_path):
    rows = [
        {
            "id": order,
            "input": {"turns": ["I want a refund.", f"It is {order}.", "Which order was that?"]},
            "expected": {"answer": order},
        }
        for order in ORDERS
    ]
    evaluators = [
        ToolCalled(criterion="refunds", name="refund"),
        ToolOrder(criterion="checks_first", order=["check_order", "refund"]),
        Contains(criterion="remembers"),
        # A token costs 1 here, and a refund takes five calls of 37 where a refusal takes four.
        MaxCost(criterion="cheap", limit=160),
    ]
    result = oloproof.evaluate(
        system=chat,
        dataset=rows,
        evaluators=evaluators,
        prices={MODEL: {"input": 1e6, "output": 1e6}},
        concurrency=16,
        store=tmp_path,
    )
    assert [case.error for case in result.cases()] == [None] * len(ORDERS)
    for order, case in zip(ORDERS, result.cases(), strict=True):
        assert transcript(case.conversation) == expected_transcript(order)
        assert {name: found.outcome.passed for name, found in case.judgments.items()} == {
            "refunds": order.startswith("A"),
            "checks_first": True,
            "remembers": True,
            "cheap": order.startswith("B"),
        }


def test_the_agent_gets_the_history_and_keeps_its_instructions(chat, play):
    call = {"id": "1", "function": {"name": "check_order", "arguments": '{"order": "B7"}'}}
    history = [
        {"role": "user", "content": "Refund B7."},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "no"},
        {"role": "assistant", "content": "I cannot."},
    ]
    conversation = play(chat(greeting="Hello!"), "Which order?", "Which, again?", history=history)
    said = [(turn.answer, turn.tool_calls) for turn in conversation.turns]
    assert said == [("We spoke of B7, and I saw 1 results.", [])] * 2
    assert conversation.history[-1]["content"] == "I cannot."


def test_the_assistant_may_speak_first(chat, play, model):
    conversation = play(chat(greeting="Welcome to the shop."), "I want a refund.")
    assert conversation.history == ({"role": "assistant", "content": "Welcome to the shop."},)
    assert conversation.turns[0].answer == "What is the order number?"
    assert b"Welcome to the shop." in model.requests[-1].raw


def test_a_service_that_crashes_in_the_middle_of_a_stream_gives_no_answer(service, tmp_path):
    result = oloproof.evaluate(
        system=lambda: HttpChat(f"{service}/crash"),
        dataset=[{"turns": ["Refund A1."]}],
        evaluators=[Contains(criterion="refunded", text="Refunded")],
        store=tmp_path,
    )
    assert "was cut off" in result.cases()[0].error
    assert result.metric("refunded").n_missing == 1


def test_the_manuals_examples_pass(tmp_path):
    page = Path(__file__).parents[2] / "docs" / "connect.md"
    for _, flags, text in BLOCK.findall(page.read_text("utf-8")):
        if "title=" in flags:
            (tmp_path / flags.split('"')[1]).write_text(text, "utf-8")
    (tmp_path / "pytest.ini").touch()
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout
    assert "3 passed" in done.stdout
