"""Traces that MLflow, OpenInference and OpenTelemetry really wrote, around one shop assistant.

To trace it again, install instrumented/requirements.txt in an environment of its own, and set
OLOPROOF_TEST_TRACING to that environment's python.
"""

import gzip
import json
import os
import subprocess
from pathlib import Path

import pytest

from oloproof import read_dataset

HERE = Path(__file__).parent / "instrumented"
QUESTIONS = ["Where is order 17?", "Thanks a lot"]
LOOKUP = {"name": "lookup", "arguments": {"order": "17"}, "result": "shipped"}


def check_turns(name, first, second):
    assert [first.asked, second.asked] == QUESTIONS
    assert [first.answer, second.answer] == [f"ANSWER to {text}" for text in QUESTIONS]
    assert second.tool_calls == []
    if "retrieval" in name:
        passage = {"doc_id": "faq.md", "text": "Orders ship in a day."}
        assert first.retrieval == {"query": QUESTIONS[0], "candidates": [passage]}
        assert first.tool_calls == []
    elif "handoff" in name:
        assert [call["name"] for call in first.tool_calls] == ["transfer_to_shop", "lookup"]
        assert first.tool_calls[1] == LOOKUP
    else:
        assert first.tool_calls == [LOOKUP]
    for turn in (first, second):
        calls = 1 + len(turn.tool_calls)
        tokens = {"input_tokens": 5 * calls, "output_tokens": 3 * calls, "total_tokens": 8 * calls}
        assert turn.usage == {**tokens, "model": "m"}
        assert "unseen_calls" not in turn.extra


def check(path):
    (case,) = read_dataset(path)
    assert (case.id, case.script) == ("s1", QUESTIONS)
    conversation = case.recording.conversation
    check_turns(path.name, *conversation.turns)
    assert conversation.calls_reported
    if any(app in path.name for app in ("-chat-", "-claude-", "-langgraph-")):
        offered = [] if path.name.startswith("otel-chat") else ["lookup"]  # It records no tools.
        assert list(conversation.tools or ()) == offered
        assert conversation.instructions


@pytest.mark.parametrize("path", sorted(HERE.glob("recorded/*")), ids=lambda path: path.name)
def test_recorded_traces_give_the_conversation(path):
    check(path)


@pytest.mark.parametrize("tracer", ["mlflow", "openinference", "otel"])
@pytest.mark.parametrize("app", ["chat", "claude", "langgraph"])
def test_with_no_session_each_turn_is_a_conversation_with_its_whole_tool_loop(tracer, app):
    text = gzip.decompress((HERE / f"recorded/{tracer}-{app}-none.json.gz").read_bytes()).decode()
    for key in ("mlflow.trace.session", "session.id", "gen_ai.conversation.id"):
        text = text.replace(f'"{key}"', '"mlflow.other"')
    cases = read_dataset(json.loads(text))
    check_turns(app, *(case.recording.conversation.turns[0] for case in cases))
    assert [len(case.script) for case in cases] == [1, 1]


@pytest.mark.parametrize("path", sorted(HERE.glob("harder/*")), ids=lambda path: path.name)
def test_parallel_calls_interrupts_and_streams_give_each_call_once(path):
    """These come from variants of the assistant, whose tool returns `shipped` and the order."""
    (case,) = read_dataset(path)
    first, *between, second = case.recording.conversation.turns
    orders = ["17"] if "responses" in path.name else ["17", "18"]
    calls = [{**LOOKUP, "arguments": {"order": n}, "result": f"shipped{n}"} for n in orders]
    opening = [] if "responses" in path.name else [([], "One moment.")]
    answer = f"ANSWER to {QUESTIONS[0]}"
    if path.name.startswith(("mlflow-lg_interrupt", "openinference-lg_interrupt")):
        # These two record the command that approved the calls.
        calls = [{**call, "waited_for_approval": True} for call in calls]
        assert case.script == [QUESTIONS[0], {"approve": True}, QUESTIONS[1]]
        assert list(first.in_order()) == [*opening, (calls, None)]
        assert [list(turn.in_order()) for turn in between] == [[([], answer)]]
    else:
        assert (list(first.in_order()), between) == ([*opening, (calls, answer)], [])
    assert sum(turn.usage["total_tokens"] for turn in (first, *between)) == 16
    assert second.answer == f"ANSWER to {QUESTIONS[1]}"


@pytest.mark.parametrize("tracer", ["mlflow", "openinference", "otel"])
def test_calls_that_were_interrupted_and_never_resumed_are_pending(tracer):
    export = json.loads(
        gzip.decompress((HERE / f"harder/{tracer}-lg_interrupt-none.json.gz").read_bytes())
    )
    if tracer == "mlflow":
        export = [trace for trace in export if "GraphInterrupt" in json.dumps(trace)]
    else:
        (batch,) = (
            export["resourceSpans"] if isinstance(export, dict) else export[0]["resourceSpans"]
        )
        spans = [span for scope in batch["scopeSpans"] for span in scope["spans"]]
        (paused,) = {span["traceId"] for span in spans if "GraphInterrupt" in json.dumps(span)}
        export = [span for span in spans if span["traceId"] == paused]
    (turn,) = read_dataset(export)[0].recording.conversation.turns
    assert [call.status for call in turn.calls] == ["pending", "pending"]


@pytest.mark.parametrize(
    ("name", "answers", "status"),
    [
        ("mlflow-waits", [], "pending"),
        ("openinference-waits", [], "pending"),
        ("mlflow-approved", [{"approve": True}], "ok"),
        ("mlflow-denied", [{"approve": False}], "denied"),
    ],
)
def test_a_call_of_the_agents_sdk_that_needs_approval_has_its_status(name, answers, status):
    """These come from the assistant with `needs_approval=True` on its tool."""
    (case,) = read_dataset(HERE / f"approvals/{name}.json.gz")
    (call,) = (call for turn in case.recording.conversation.turns for call in turn.calls)
    assert (case.script[1:], call.status, call.arguments) == (answers, status, {"order": "17"})


@pytest.mark.skipif("OLOPROOF_TEST_TRACING" not in os.environ, reason="see this file's docstring")
@pytest.mark.parametrize("tracer", ["mlflow", "openinference", "otel"])
@pytest.mark.parametrize("family", ["openai", "anthropic", "langchain", "agents"])
def test_new_traces_give_the_conversation(tracer, family, tmp_path):
    python = os.environ["OLOPROOF_TEST_TRACING"]
    subprocess.run([python, "-B", HERE / "record.py", tracer, family, tmp_path], check=True)
    paths = sorted(tmp_path.iterdir())
    assert len(paths) >= 3
    for path in paths:
        check(path)
