"""Calls that fail, wait for approval or are mocked come out the same in every framework."""

import json

import agents
import pydantic_ai
import pytest
from frameworks.refund_agents import MODEL, check_order, langchain_model
from frameworks.refund_model import DELEGATE, INSTRUCTIONS
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, ToolRetryMiddleware
from langchain_core.messages import AIMessage, messages_to_dict
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import RetryPolicy, interrupt
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import ModelResponse, ToolCallPart
from pydantic_ai.models.function import FunctionModel

import oloproof
from oloproof.evaluators import NoToolError, ToolCalled, ToolNotCalled
from oloproof.systems import LangGraphChat, OpenAIAgentsChat, PydanticAIChat

ran = []
YES, NO = {"approve": True}, {"approve": False}


@pytest.fixture(autouse=True)
def _nothing_has_run():
    ran.clear()


def pay_back(order: str, amount: int) -> str:
    """Refund an order."""
    ran.append(order)
    if order == "A13":
        raise ConnectionError("the bank is down")
    return f"refunded {amount} for {order}"


pay_back.__name__ = "refund"
refund = oloproof.mockable(pay_back)


class TellTheModel(AbstractCapability):
    async def on_tool_execute_error(self, context, *, error, **_):
        raise pydantic_ai.ToolFailed(str(error))


def langgraph(asks=False, refund=refund, **options):
    middleware = [ToolRetryMiddleware(max_retries=0, on_failure=str)]
    if asks:
        middleware.insert(0, HumanInTheLoopMiddleware({"refund": True}, **options))
    graph = create_agent(
        langchain_model(),
        [check_order, refund],
        system_prompt=INSTRUCTIONS,
        middleware=middleware,
        checkpointer=InMemorySaver(),
    )
    return lambda: LangGraphChat(graph)


def sdk_agent(asks=False, refund=refund, **options):
    tools = [agents.function_tool(check_order), agents.function_tool(refund, needs_approval=asks)]
    return agents.Agent(name="Shop", model=MODEL, instructions=INSTRUCTIONS, tools=tools, **options)


def agents_sdk(asks=False, refund=refund):
    agent = sdk_agent(asks, refund)
    return lambda: OpenAIAgentsChat(agent, context={"user": "Ann"})


def pydantic(asks=False, refund=refund):
    agent = pydantic_ai.Agent(
        f"openai-chat:{MODEL}",
        instructions=INSTRUCTIONS,
        tools=[check_order, pydantic_ai.Tool(refund, requires_approval=asks)],
        output_type=[str, pydantic_ai.DeferredToolRequests],
        capabilities=[TellTheModel()],
    )
    return lambda: PydanticAIChat(agent)


FRAMEWORKS = [langgraph, agents_sdk, pydantic]
CHECKS = [
    "conversation_completed",
    ToolCalled(criterion="refunded", name="refund"),
    ToolNotCalled(criterion="never_tried", name="refund"),
    NoToolError(criterion="no_error"),
]
DONE = "Refunded A1: 20 €."
NOT_DONE = "I could not refund A1."
CHECKING = "Let me check."
# For each: whether the agent asks, the script, the mock, and then the answers, what the refund's
# status is, and whether the real tool ran.
STORIES = {
    "works": (False, ["Refund A1."], None, [f"{CHECKING}\n\n{DONE}"], "ok", True),
    "fails": (
        False,
        ["Refund A13."],
        None,
        [f"{CHECKING}\n\nI could not refund A13."],
        "error",
        True,
    ),
    "waits": (True, ["Refund A1."], None, [CHECKING], "pending", False),
    "approved": (True, ["Refund A1.", YES], None, [CHECKING, DONE], "ok", True),
    "denied": (True, ["Refund A1.", NO], None, [CHECKING, NOT_DONE], "denied", False),
    "denied by a text": (
        True,
        ["Refund A1.", "Wait!"],
        None,
        [CHECKING, NOT_DONE],
        "denied",
        False,
    ),
    "mocked": (True, ["Refund A1.", YES], {"result": "refunded"}, [CHECKING, DONE], "ok", False),
    "mocked fault": (
        *(True, ["Refund A1.", YES], {"error": "it is down"}),
        *([CHECKING, NOT_DONE], "error", False),
    ),
    "not asked": (False, ["Refund A1.", YES], None, [f"{CHECKING}\n\n{DONE}"], "ok", True),
}


def evaluated(tmp_path, dataset, **options):
    return oloproof.evaluate(dataset=dataset, evaluators=CHECKS, store=tmp_path, **options).cases()


def statuses(conversation):
    return [(call.name, call.status) for turn in conversation.turns for call in turn.calls]


def verdicts(case):
    return {name: found.outcome.passed for name, found in case.judgments.items()}


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("story", STORIES)
def test_the_turns_and_verdicts_are_the_same(story, framework, tmp_path):
    asks, script, mock, answers, status, runs = STORIES[story]
    given = {"turns": script, **({"mocks": {"refund": mock}} if mock else {})}
    (case,) = evaluated(tmp_path, [{"input": given}], system=framework(asks))
    assert case.error is None
    conversation = case.conversation
    assert [turn.answer for turn in conversation.turns] == answers
    assert statuses(conversation) == [("check_order", "ok"), ("refund", status)]
    assert conversation.turns[0].calls[1].waited == (len(answers) == 2)
    assert [turn.usage["input_tokens"] for turn in conversation.turns][1:] in ([], [30])
    assert len(ran) == runs
    assert conversation.ended == ("nothing_to_approve" if story == "not asked" else None)
    assert list(conversation.tools) == ["check_order", "refund"]
    assert list(conversation.tools["refund"]["properties"]) == ["order", "amount"]
    assert conversation.instructions == INSTRUCTIONS
    expected = {
        "conversation_completed": story != "not asked",
        "refunded": status == "ok",
        "never_tried": False,
        "no_error": status != "error",
    }
    assert verdicts(case) == expected


def log_of(session):
    """The conversation as the framework itself would save it."""
    if isinstance(session, LangGraphChat):
        return messages_to_dict(session.state["messages"])
    if isinstance(session, OpenAIAgentsChat):
        return session._items
    return json.loads(pydantic_ai.messages.ModelMessagesTypeAdapter.dump_json(session._messages))


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("story", ["fails", "approved", "denied"])
def test_its_own_log_gives_the_same_calls_and_verdicts(story, framework, tmp_path):
    asks, script, *_ = STORIES[story]
    session = framework(asks)()
    (live,) = evaluated(tmp_path, [{"turns": script}], system=lambda: session)
    (logged,) = evaluated(tmp_path, [{"messages": log_of(session)}], system=None)
    assert statuses(logged.conversation) == statuses(live.conversation)
    assert verdicts(logged) == verdicts(live)
    if framework is pydantic:  # The others' messages do not show that the user was asked.
        said = [[(t.asked, t.parts) for t in one.conversation.turns] for one in (logged, live)]
        assert said[0] == said[1]


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_mocks_stay_with_their_own_conversation_at_concurrency_16(framework, tmp_path):
    rows = [{"input": {"turns": [f"Refund A{100 + number}."]}} for number in range(18)]
    for number, row in enumerate(rows[2:]):
        row["input"]["mocks"] = {"refund": {"result": f"refunded, mock {number}"}}
    cases = evaluated(tmp_path, rows, system=framework(), concurrency=16)
    results = [case.conversation.turns[0].calls[1].result for case in cases]
    assert results[2:] == [f"refunded, mock {number}" for number in range(16)]
    assert sorted(ran) == ["A100", "A101"]


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_an_agent_that_was_given_the_bare_function_is_refused_before_it_runs(framework, tmp_path):
    given = {"turns": ["Refund A1."], "mocks": {"refund": {"result": "refunded"}}}
    with pytest.raises(oloproof.OloproofError, match="is not mockable"):
        evaluated(tmp_path, [{"input": given}], system=framework(refund=pay_back))
    given["mocks"] = {"*": {"error": "it is down"}}
    (case,) = evaluated(tmp_path, [{"input": given}], system=framework(refund=pay_back))
    assert "none is mockable" in case.error
    assert not ran


def asks_by_itself(order: str, amount: int) -> str:
    """Refund an order."""
    return pay_back(order, amount) if interrupt("Sure?") in (True, "yes") else "Wait, then."


def with_breakpoint():
    graph = create_agent(
        langchain_model(),
        [check_order, refund],
        system_prompt=INSTRUCTIONS,
        checkpointer=InMemorySaver(),
        interrupt_before=["tools"],
    )
    return LangGraphChat(graph)


def inner_agent_asks():
    colleague = sdk_agent(asks=True).as_tool(DELEGATE, "Ask.")
    return OpenAIAgentsChat(sdk_agent().clone(tools=[colleague]))


@pytest.mark.parametrize(("answer", "status"), [(YES, "ok"), (NO, "denied")])
@pytest.mark.parametrize(
    ("session", "first"),
    [
        (lambda: langgraph(True, interrupt_mode="per_call")(), []),
        (lambda: langgraph(refund=tool("refund")(asks_by_itself))(), []),
        (with_breakpoint, [YES]),
        (inner_agent_asks, []),
    ],
    ids=["for each call", "in the tool", "breakpoint", "inner agent"],
)
def test_other_ways_to_ask(session, first, answer, status, play):
    conversation = play(session(), "Refund A1.", *first, answer)
    assert statuses(conversation)[-2:] == [("check_order", "ok"), ("refund", status)]
    assert (len(ran), conversation.truncated) == (status == "ok", False)


def test_a_text_resumes_a_plain_interrupt(play):
    session = langgraph(refund=tool("refund")(asks_by_itself))()
    conversation = play(session, "Refund A1.", "yes")
    assert [turn.answer for turn in conversation.turns] == [f"{CHECKING}\n\nSure?", DONE]
    assert statuses(conversation) == [("check_order", "ok"), ("refund", "ok")]


def test_a_node_that_is_retried_or_resumed_makes_each_call_once(play):
    attempts = []

    @tool
    def look_up(order: str) -> str:
        """Look an order up."""
        attempts.append(order)
        if len(attempts) == 1:
            raise ConnectionError("try again")
        return "found"

    def node(state):
        look_up.invoke({"order": "A1"})
        look_up.invoke({"order": "A1"})
        return {"messages": [AIMessage(f"You said {interrupt('Go on?')}.")]}

    retry = RetryPolicy(initial_interval=0, jitter=False)
    builder = StateGraph(MessagesState).add_node(node, retry_policy=retry).add_edge(START, "node")
    conversation = play(LangGraphChat(builder.compile(checkpointer=InMemorySaver())), "Hi", YES)
    assert len(attempts) == 5
    assert statuses(conversation) == [("look_up", "ok")] * 2
    assert conversation.turns[1].answer == "You said True."


def test_a_failure_that_the_application_words_for_the_model_is_still_one(play):
    worded = agents.function_tool(refund, failure_error_function=lambda *_: "Wait a while.")
    agent = sdk_agent().clone(tools=[agents.function_tool(check_order), worded])
    assert statuses(play(OpenAIAgentsChat(agent), "Refund A13."))[1] == ("refund", "error")


def test_a_call_that_a_tools_guardrail_rejects_is_denied(play):
    @agents.tool_input_guardrail
    def too_much(data):
        return agents.ToolGuardrailFunctionOutput.reject_content("Wait for a manager.")

    guarded = agents.function_tool(refund, tool_input_guardrails=[too_much])
    agent = sdk_agent().clone(tools=[agents.function_tool(check_order), guarded])
    assert statuses(play(OpenAIAgentsChat(agent), "Refund A1."))[1] == ("refund", "denied")


@pytest.mark.parametrize("side", ["input", "output"])
def test_a_guardrail_that_trips_is_a_turn(side, play):
    def no_refunds(context, agent, said):
        return agents.GuardrailFunctionOutput(None, tripwire_triggered="A1" in str(said))

    guardrail = agents.output_guardrail(no_refunds)
    if side == "input":
        guardrail = agents.input_guardrail(no_refunds, run_in_parallel=False)
    session = OpenAIAgentsChat(sdk_agent(**{f"{side}_guardrails": [guardrail]}))
    first, second = play(session, "Refund A1.", "Hello.").turns
    assert (first.refusal, first.answer) == ("the guardrail no_refunds tripped", None)
    assert len(first.calls) == (2 if side == "output" else 0)
    assert second.answer == "What is the order number?"


@pytest.mark.parametrize("framework", [LangGraphChat, PydanticAIChat])
def test_an_exception_that_the_run_stops_on_leaves_the_turns_calls(framework, play):
    tools = [check_order, refund]
    agent = create_agent(langchain_model(), tools, system_prompt=INSTRUCTIONS)
    if framework is PydanticAIChat:
        agent = pydantic_ai.Agent(f"openai-chat:{MODEL}", instructions=INSTRUCTIONS, tools=tools)
    conversation = play(framework(agent), "Refund A13.", stops_on=[ConnectionError])
    assert statuses(conversation) == [("check_order", "ok"), ("refund", "error")]
    assert conversation.turns[0].cut_short


def test_a_call_that_is_left_for_the_application_to_run_cannot_be_approved(tmp_path):
    def refund(order: str, amount: int) -> str:
        raise pydantic_ai.CallDeferred

    (case,) = evaluated(tmp_path, [{"turns": ["Refund A1.", YES]}], system=pydantic(refund=refund))
    assert "for the application to run" in case.error
    assert statuses(case.conversation)[-1] == ("refund", "pending")


def test_an_output_function_is_a_call_or_leaves_the_calls_unseen(play):
    def model(messages, info):
        arguments = {"order": "A1", "amount": 5}
        return ModelResponse([ToolCallPart(info.output_tools[0].name, arguments)])

    agent = pydantic_ai.Agent(FunctionModel(model), output_type=refund)
    assert statuses(play(PydanticAIChat(agent), "Refund A1.")) == [("refund", "ok")]
    assert "output function" in play(agent.run, "Refund A1.").turns[0].unseen_calls


def test_a_session_of_ones_own_that_resumes_a_run_records_the_call_once(play):
    class Session:
        agent = sdk_agent(asks=True)

        async def ask(self, given):
            self.result = await agents.Runner.run(self.agent, given)
            return self.result

        async def answer_approval(self, approved):
            state = self.result.to_state()
            state.approve(self.result.interruptions[0])
            return await self.ask(state)

    conversation = play(Session(), "Refund A1.", YES)
    assert [turn.answer for turn in conversation.turns] == [CHECKING, DONE]
    assert statuses(conversation) == [("check_order", "ok"), ("refund", "ok")]


def test_a_subgraph_that_waits_lists_its_earlier_calls_once(play):
    middleware = [HumanInTheLoopMiddleware({"refund": True})]
    tools = [check_order, refund]
    worker = create_agent(
        langchain_model(), tools, system_prompt=INSTRUCTIONS, middleware=middleware
    )
    builder = StateGraph(MessagesState).add_node("worker", worker).add_edge(START, "worker")
    session = LangGraphChat(builder.compile(checkpointer=InMemorySaver()))
    conversation = play(session, "Refund A1.", YES)
    assert statuses(conversation) == [("check_order", "ok"), ("refund", "ok")]
    assert (conversation.turns[1].answer, list(conversation.tools)) == (
        DONE,
        ["check_order", "refund"],
    )
