"""A framework's own logs and traces give the turns of the conversation that wrote them."""

import json
import uuid

import agents
import openai
import pydantic_ai
import pytest
from frameworks import refund_model
from frameworks.refund_agents import MODEL, check_order, langchain_model
from frameworks.refund_model import INSTRUCTIONS
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, ToolRetryMiddleware
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from langsmith._internal._serde import dumps_json
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic_ai.capabilities import Instrumentation
from pydantic_ai.models.instrumented import InstrumentationSettings

from oloproof import read_dataset

ASKED = "Refund A100."
OUTCOMES = {
    # What happens to the refund: the rest of the script, and the status that its call ends with.
    "works": ([], "ok"),
    "fails": ([], "error"),
    "waits": ([], "pending"),
    "approved": ([{"approve": True}], "ok"),
    "denied": ([{"approve": False}], "denied"),
}
ANSWERS = {"approved": True, "denied": False}
ASKS_FIRST = ("waits", "approved", "denied")


def refund_tool(outcome, failure):
    def refund(order: str, amount: int) -> str:
        """Refund an order."""
        if outcome == "fails":
            raise failure("the bank is down")
        return f"refunded {amount} for {order}"

    return refund


def check(rows, outcome, tmp_path, *, has_tools=True):
    (tmp_path / "log.json").write_text(json.dumps(rows, default=str))
    (case,) = read_dataset(tmp_path / "log.json")
    said = case.recording.conversation
    more, status = OUTCOMES[outcome]
    assert (case.script, said.truncated) == ([ASKED, *more], False)
    looked, refunded = (call for turn in said.turns for call in turn.calls)
    assert (looked.name, looked.status, looked.waited) == ("check_order", "ok", False)
    assert (refunded.arguments, refunded.status) == ({"order": "A100", "amount": 20}, status)
    assert refunded.waited == bool(more)
    assert said.instructions == INSTRUCTIONS
    assert not has_tools or said.tools.keys() == {"check_order", "refund"}
    if status == "ok":
        assert said.turns[-1].answer.endswith("Refunded A100: 20 €.")


@pytest.fixture(autouse=True)
def gives_up(monkeypatch):
    """Left alone, the model tries again and again after a refund that did not happen."""
    think = refund_model.think

    def think_once(said, tools):
        role, last = said[-1]
        if role == "tool" and "refundable" not in last and "refunded 20" not in last:
            return "It failed.", None
        return think(said, tools)

    monkeypatch.setattr(refund_model, "think", think_once)


@pytest.mark.parametrize("outcome", OUTCOMES)
def test_langsmiths_runs_of_a_langgraph_agent(outcome, tmp_path):
    middleware = [ToolRetryMiddleware(max_retries=1, initial_delay=0)]
    if outcome in ASKS_FIRST:
        middleware.append(HumanInTheLoopMiddleware({"refund": True}))
    agent = create_agent(
        langchain_model(),
        [check_order, refund_tool(outcome, ValueError)],
        system_prompt=INSTRUCTIONS,
        middleware=middleware,
        checkpointer=InMemorySaver(),
    )
    tracer = RunCollectorCallbackHandler()
    tracer._schema_format = "original+chat"  # What the tracer that uploads runs uses.
    config = {"callbacks": [tracer], "configurable": {"thread_id": uuid.uuid4().hex}}
    agent.invoke({"messages": [("user", ASKED)]}, config)
    if (approved := ANSWERS.get(outcome)) is not None:
        decision = {"type": "approve" if approved else "reject"}
        agent.invoke(Command(resume={"decisions": [decision]}), config)

    def as_sent(run):
        return {
            **json.loads(dumps_json(run._get_dicts_safe())),
            "child_runs": [*map(as_sent, run.child_runs)],
        }

    check([as_sent(run) for run in tracer.traced_runs], outcome, tmp_path)


@pytest.mark.parametrize("source", ["messages", "spans"])
@pytest.mark.parametrize("outcome", OUTCOMES)
def test_pydantic_ais_messages_and_spans(outcome, source, tmp_path, monkeypatch):
    monkeypatch.delenv("OTEL_SDK_DISABLED")  # The spans go to a list, and no further.
    exporter = InMemorySpanExporter()
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    refund = refund_tool(outcome, pydantic_ai.ModelRetry)
    agent = pydantic_ai.Agent(
        f"openai-chat:{MODEL}",
        instructions=INSTRUCTIONS,
        tools=[check_order, pydantic_ai.Tool(refund, requires_approval=outcome in ASKS_FIRST)],
        output_type=[str, pydantic_ai.DeferredToolRequests],
        capabilities=[Instrumentation(InstrumentationSettings(tracer_provider=provider))],
    )
    result = agent.run_sync(ASKED)
    if (approved := ANSWERS.get(outcome)) is not None:
        approvals = {call.tool_call_id: approved for call in result.output.approvals}
        result = agent.run_sync(
            message_history=result.all_messages(),
            deferred_tool_results=pydantic_ai.DeferredToolResults(approvals=approvals),
        )
    spans = [json.loads(span.to_json()) for span in exporter.get_finished_spans()]
    rows = spans if source == "spans" else json.loads(result.all_messages_json())
    check(rows, outcome, tmp_path, has_tools=source == "spans")


@pytest.mark.parametrize(
    ("outcome", "status"),
    [("works", "ok"), ("fails", "error"), ("approved", "ok"), ("denied", "denied")],
)
def test_the_agents_sdks_input_list(outcome, status, tmp_path):
    """The list has what became of a call, but not that anyone was asked."""
    refund = refund_tool(outcome, ValueError)
    tools = [agents.function_tool(refund, needs_approval=outcome in ASKS_FIRST)]
    tools.append(agents.function_tool(check_order))
    # The SDK's shared client would be left bound to this test's event loop.
    model = agents.OpenAIResponsesModel(MODEL, openai.AsyncOpenAI())
    agent = agents.Agent(name="Refunds", model=model, instructions=INSTRUCTIONS, tools=tools)
    result = agents.Runner.run_sync(agent, ASKED)
    for waiting in result.interruptions:
        state = result.to_state()
        (state.approve if ANSWERS[outcome] else state.reject)(waiting)
        result = agents.Runner.run_sync(agent, state)
    (tmp_path / "log.json").write_text(json.dumps(result.to_input_list()))
    (turn,) = read_dataset(tmp_path / "log.json")[0].recording.conversation.turns
    assert [(call.name, call.status) for call in turn.calls] == [
        ("check_order", "ok"),
        ("refund", status),
    ]
