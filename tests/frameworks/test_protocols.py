"""`HttpChat` against servers that are built on AG-UI's own package and Pydantic AI's adapters."""

import asyncio
import json

import pytest
from ag_ui import core
from ag_ui.encoder import EventEncoder
from model_server import ModelServer, Reply
from pydantic_ai import Agent, DeferredToolRequests, ModelRetry, Tool
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from pydantic_ai.ui.ag_ui import AGUIAdapter
from pydantic_ai.ui.vercel_ai import VercelAIAdapter

from oloproof.systems import HttpChat

STREAM = {"Content-Type": "text/event-stream"}


async def refund_model(messages, info):
    """It refunds the order that the user names, and then says what came of that."""
    last = messages[-1].parts[-1]
    if last.part_kind != "user-prompt":
        yield "Done." if last.content == "refunded" else "Not refunded."
    elif last.content.startswith("Refund"):
        yield "One moment."
        arguments = json.dumps({"order": last.content.split()[1]})
        yield {1: DeltaToolCall("refund", arguments, tool_call_id=f"call-{len(messages)}")}
    else:
        parts = [part for message in messages for part in message.parts]
        yield f"I know of {sum(part.part_kind == 'tool-call' for part in parts)} refunds."


@pytest.fixture(params=["ag-ui", "vercel"])
def shop(request):
    """Starts a service in one protocol, and gives a session and the orders really refunded."""
    refunded = []

    def refund(order: str) -> str:
        if order == "LOST":
            raise ModelRetry("no such order")
        refunded.append(order)
        return "refunded"

    def start(*, asks=False):
        agent = Agent(
            FunctionModel(stream_function=refund_model),
            tools=[Tool(refund, requires_approval=asks)],
            output_type=[str, DeferredToolRequests],
        )

        async def run(body):
            if request.param == "ag-ui":
                adapter = AGUIAdapter(agent, AGUIAdapter.build_run_input(body))
            else:
                run_input = VercelAIAdapter.build_run_input(body)
                adapter = VercelAIAdapter(agent, run_input, sdk_version=6)
            return "".join([text async for text in adapter.encode_stream(adapter.run_stream())])

        server.script(lambda sent: Reply(asyncio.run(run(sent.raw)).encode(), headers=STREAM))
        return HttpChat(server.url, protocol=request.param), refunded

    with ModelServer() as server:
        yield start


def calls_in(conversation):
    return [(call.arguments, call.status) for turn in conversation.turns for call in turn.calls]


def test_a_call_that_works_and_one_that_fails(shop, play):
    session, refunded = shop()
    conversation = play(session, "Refund A1", "Refund LOST", "How many?")
    assert [turn.answer for turn in conversation.turns] == [
        "One moment.\n\nDone.",
        "One moment.\n\nNot refunded.",
        "I know of 2 refunds.",
    ]
    assert calls_in(conversation) == [({"order": "A1"}, "ok"), ({"order": "LOST"}, "error")]
    assert conversation.turns[0].calls[0].result == "refunded"
    assert refunded == ["A1"]


@pytest.mark.parametrize(
    ("then", "status", "answer"),
    [
        ([], "pending", "One moment."),
        ([{"approve": True}], "ok", "Done."),
        ([{"approve": False}], "denied", "Not refunded."),
        ([{"approve": True}, "How many?"], "ok", "I know of 1 refunds."),
        ([{"approve": False}, "How many?"], "denied", "I know of 1 refunds."),
        (["No, wait."], "denied", "I know of 1 refunds."),
        (["No, wait.", "How many?"], "denied", "I know of 1 refunds."),
    ],
)
def test_a_call_that_waits_for_approval(shop, play, then, status, answer):
    session, refunded = shop(asks=True)
    conversation = play(session, "Refund A1", *then)
    assert calls_in(conversation) == [({"order": "A1"}, status)]
    assert conversation.turns[-1].answer == answer
    assert refunded == (["A1"] if status == "ok" else [])


def test_a_history_reaches_the_agent(shop, play):
    call = {"name": "refund", "arguments": {"order": "A1"}, "result": "refunded"}
    history = [
        {"role": "user", "content": "Refund A1"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "assistant", "content": "Done."},
    ]
    (turn,) = play(shop()[0], "How many?", history=history).turns
    assert (turn.answer, turn.calls, turn.calls_reported) == ("I know of 1 refunds.", [], True)


def test_a_server_on_the_protocols_own_package(play):
    received = []

    def events(run):
        ids = {"thread_id": run.thread_id, "run_id": run.run_id}
        yield core.RunStartedEvent(**ids)
        outcome = None
        if run.resume:
            yield core.ToolCallResultEvent(message_id="r", tool_call_id="c", content="refunded")
            yield core.TextMessageChunkEvent(message_id="m", delta="All ")
            yield core.TextMessageChunkEvent(delta="done.")
        else:
            yield core.StateSnapshotEvent(snapshot={"orders": []})
            yield core.StateDeltaEvent(delta=[{"op": "add", "path": "/orders/-", "value": "A1"}])
            yield core.ToolCallChunkEvent(tool_call_id="c", tool_call_name="refund", delta='{"a"')
            yield core.ToolCallChunkEvent(delta=": 1}")
            interrupt = core.Interrupt(id="i", reason="tool_call", tool_call_id="c")
            outcome = core.RunFinishedInterruptOutcome(interrupts=[interrupt])
        usage = [core.TokenUsage(model="m", input_tokens=7, output_tokens=3)]
        yield core.RunFinishedEvent(**ids, outcome=outcome, usage=usage)

    def answer(sent):
        received.append(core.RunAgentInput.model_validate_json(sent.raw))
        body = "".join(map(EventEncoder().encode, events(received[-1])))
        return Reply(body.encode(), headers=STREAM)

    with ModelServer() as server:
        server.script(answer)
        conversation = play(HttpChat(server.url, protocol="ag-ui"), "Refund.", {"approve": True})
    first, second = received
    assert calls_in(conversation) == [({"a": 1}, "ok")]
    assert conversation.turns[1].answer == "All done."
    assert conversation.turns[1].usage["total_tokens"] == 10
    assert first.thread_id == second.thread_id and first.run_id != second.run_id
    assert second.state == {"orders": ["A1"]}
    assert [message.role for message in second.messages] == ["user", "assistant"]
    assert [(one.interrupt_id, one.payload) for one in second.resume] == [("i", {"approved": True})]
