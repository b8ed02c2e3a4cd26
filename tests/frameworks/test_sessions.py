"""What is particular to each framework: handoffs, subgraphs, interrupts and structured outputs."""

import operator
import sqlite3
from typing import Annotated, TypedDict

import agents
import openai
import pydantic
import pydantic_ai
import pytest
from agents.extensions.handoff_filters import remove_all_tools
from frameworks.refund_agents import (
    MODEL,
    langchain_model,
    langgraph_agent,
    openai_agent,
    pydantic_agent,
    refund,
)
from frameworks.refund_model import INSTRUCTIONS
from langchain.agents import create_agent
from langchain.agents.structured_output import ToolStrategy
from langchain.tools import ToolRuntime
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, ToolMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt
from model_server import refused
from pydantic_ai.messages import ModelResponse
from pydantic_ai.models.function import FunctionModel

from oloproof.systems import LangGraphChat, OpenAIAgentsChat, PydanticAIChat

WHICH = "Which order was that?"


def names(conversation):
    return [[call["name"] for call in turn.tool_calls] for turn in conversation.turns]


def answers(conversation):
    return [turn.answer for turn in conversation.turns]


def graph_of(*nodes, state=MessagesState, **options):
    builder = StateGraph(state).add_sequence([(f"n{n}", node) for n, node in enumerate(nodes)])
    return builder.add_edge(START, "n0").compile(**options)


@pytest.mark.parametrize("input_filter", [None, remove_all_tools])
def test_a_handoff_is_one_call_and_the_new_agent_keeps_the_conversation(input_filter, play):
    refunds = agents.handoff(openai_agent(), input_filter=input_filter)
    triage = openai_agent(name="Triage", model="small-model", tools=[], handoffs=[refunds])
    conversation = play(OpenAIAgentsChat(triage), "Refund A1.", WHICH)
    assert names(conversation) == [["transfer_to_refunds", "check_order", "refund"], []]
    first, second = (turn.usage for turn in conversation.turns)
    assert [part.get("model") for part in first["models"]] == ["small-model", MODEL, MODEL, MODEL]
    assert second["model"] == MODEL


def test_the_agents_sdk_on_chat_completions(play):
    agent = openai_agent(model=agents.OpenAIChatCompletionsModel(MODEL, openai.AsyncOpenAI()))
    conversation = play(OpenAIAgentsChat(agent), "Refund A1.", WHICH)
    assert names(conversation) == [["check_order", "refund"], []]
    assert conversation.turns[0].usage["model"] == MODEL


def test_a_tools_result_may_be_the_agents_answer(play):
    agent = openai_agent(tool_use_behavior={"stop_at_tool_names": ["refund"]})
    assert answers(play(OpenAIAgentsChat(agent), "Refund A1.")) == ["refunded 20 for A1"]


def test_the_model_that_a_run_config_names_is_the_one_that_is_priced(play):
    session = OpenAIAgentsChat(openai_agent(), run_config=agents.RunConfig(model="dear-model"))
    assert play(session, "Refund A1.").turns[0].usage["model"] == "dear-model"


@pytest.mark.parametrize(("limit", "cut_short"), [(7, True), (8, False)])
def test_an_answer_that_used_up_the_agents_tokens_is_cut_short(limit, cut_short, play):
    agent = openai_agent(model_settings=agents.ModelSettings(max_tokens=limit))
    assert play(OpenAIAgentsChat(agent), "Hello.").turns[0].cut_short == cut_short


class Outcome(pydantic.BaseModel):
    order: str
    amount: int


@pytest.mark.parametrize(
    "session",
    [
        lambda: LangGraphChat(langgraph_agent(response_format=ToolStrategy(Outcome))),
        lambda: PydanticAIChat(pydantic_agent(output_type=Outcome)),
    ],
)
def test_a_structured_output_is_the_answer_and_no_tool_call(session, play):
    conversation = play(session(), "Refund A1.")
    assert answers(conversation) == [{"order": "A1", "amount": 20}]
    assert names(conversation) == [["check_order", "refund"]]


def test_the_answer_is_what_a_validator_let_through(play):
    agent = pydantic_agent()
    tries = []

    @agent.output_validator
    def polite(text: str) -> str:
        tries.append(text)
        if len(tries) == 1:
            raise pydantic_ai.ModelRetry("Again.")
        return text

    (turn,) = play(PydanticAIChat(agent), "Hello.").turns
    assert (turn.answer, turn.usage["input_tokens"]) == ("What is the order number?", 60)
    agent.output_validator(lambda text: text.replace("order", "***"))
    assert answers(play(PydanticAIChat(agent), "Hello.")) == ["What is the *** number?"]


def test_a_handoff_between_graphs_is_one_call(play):
    @tool
    def transfer_to_refunds(runtime: ToolRuntime):
        """Hand over."""
        done = ToolMessage("Transferred.", tool_call_id=runtime.tool_call_id)
        update = {"messages": [*runtime.state["messages"], done]}
        return Command(goto="refunds", graph=Command.PARENT, update=update)

    triage = create_agent(langchain_model(), [transfer_to_refunds], system_prompt=INSTRUCTIONS)
    builder = StateGraph(MessagesState).add_node("triage", triage)
    graph = builder.add_node("refunds", langgraph_agent()).add_edge(START, "triage").compile()
    conversation = play(LangGraphChat(graph), "Refund A1.", "Refund B2.")
    assert names(conversation) == [
        ["transfer_to_refunds", "check_order", "refund"],
        ["transfer_to_refunds", "check_order"],
    ]
    assert conversation.turns[0].tool_calls[0]["result"] == "Transferred."


@pytest.mark.parametrize("key", ["structured_response", "answer"])
def test_an_earlier_turns_answer_is_not_given_again(key, play):
    class State(MessagesState):
        structured_response: dict
        answer: dict

    def once(state):
        return {} if key in state else {key: {"refunded": True}}

    graph = graph_of(once, state=State, checkpointer=InMemorySaver())
    assert answers(play(LangGraphChat(graph), "a", "b")) == [{"refunded": True}, None]


def test_a_subgraphs_calls_are_seen_but_not_its_private_words(play):
    worker = langgraph_agent()

    def supervise(state):
        last = worker.invoke({"messages": state["messages"][-1:]})["messages"][-1]
        return {"messages": [("assistant", f"My colleague says: {last.content}")]}

    conversation = play(LangGraphChat(graph_of(supervise)), "Refund A1.", "Refund B2.")
    assert names(conversation) == [["check_order", "refund"], ["check_order"]]
    assert answers(conversation) == [
        "My colleague says: Refunded A1: 20 €.",
        "My colleague says: B2 cannot be refunded.",
    ]
    assert [turn.usage["input_tokens"] for turn in conversation.turns] == [90, 60]


@pytest.mark.parametrize("saver", [lambda: None, InMemorySaver])
def test_calls_survive_a_node_that_trims_the_history(saver, play):
    def trim(state):
        return {"messages": [RemoveMessage(message.id) for message in state["messages"][:-1]]}

    graph = graph_of(langgraph_agent(), trim, checkpointer=saver())
    conversation = play(LangGraphChat(graph), "Refund A1.", "Refund A2.")
    assert names(conversation) == [["check_order", "refund"]] * 2
    assert answers(conversation) == ["Refunded A1: 20 €.", "Refunded A2: 20 €."]


def test_a_tool_that_a_node_runs_and_a_routers_tokens_are_counted(play):
    def route(state):
        ChatOpenAI(model="router").invoke("Where to?")
        tool(refund).invoke({"order": "A1", "amount": 5})
        return {"messages": [langchain_model().invoke("Say something.")]}

    (turn,) = play(LangGraphChat(graph_of(route)), "Hello.").turns
    arguments = {"order": "A1", "amount": 5}
    assert turn.tool_calls == [
        {"name": "refund", "arguments": arguments, "result": "refunded 5 for A1"}
    ]
    assert [part["model"] for part in turn.usage["models"]] == ["router", MODEL]


def test_a_message_in_the_users_name_does_not_hide_what_came_before(play):
    def criticise(state):
        return {"messages": [HumanMessage("Try harder."), AIMessage("Done.")]}

    graph = graph_of(langgraph_agent(), criticise)
    for session in (LangGraphChat(graph), lambda text: graph.invoke({"messages": [text]})):
        assert names(play(session, "Refund A1.")) == [["check_order", "refund"]]


class Counting(TypedDict):
    messages: Annotated[list, operator.add]
    count: int


@pytest.mark.parametrize(
    "saver",
    [
        lambda: None,
        InMemorySaver,
        lambda: SqliteSaver(sqlite3.connect(":memory:", check_same_thread=False)),
    ],
)
def test_the_rest_of_the_state_is_kept_and_messages_need_no_ids(saver, play):
    def count(state):
        return {"messages": [AIMessage(f"Number {state['count']}.")], "count": state["count"] + 1}

    session = LangGraphChat(
        graph_of(count, state=Counting, checkpointer=saver()), state={"count": 5}
    )
    assert answers(play(session, "a", "a", "a")) == ["Number 5.", "Number 6.", "Number 7."]
    assert session.state["count"] == 8


def test_an_interrupt_asks_the_user_and_the_next_message_resumes(play):
    def confirm(state):
        return {"messages": [AIMessage(f"You said {interrupt('Are you sure?')}")]}

    graph = graph_of(langgraph_agent(), confirm, checkpointer=InMemorySaver())
    conversation = play(LangGraphChat(graph), "Refund B1.", "yes", WHICH)
    assert answers(conversation) == [
        "Let me check.\n\nB1 cannot be refunded.\n\nAre you sure?",
        "You said yes",
        "We spoke of B1, and I saw 1 results.\n\nAre you sure?",
    ]
    assert names(conversation) == [["check_order"], [], []]
    with refused("without a checkpointer"):
        play(LangGraphChat(graph_of(confirm)), "Hello.", "yes")


def test_a_text_at_a_breakpoint_with_no_call_goes_to_the_next_node(play):
    def repeat(state):
        return {"messages": [AIMessage(f"You said {state['messages'][-1].content}")]}

    graph = graph_of(repeat, repeat, checkpointer=InMemorySaver(), interrupt_before=["n1"])
    assert answers(play(LangGraphChat(graph), "a", "b")) == ["You said a", "You said b"]


def test_a_runs_result_has_the_calls_that_a_handoffs_filter_took_out(play):
    refunds = agents.handoff(openai_agent(), input_filter=remove_all_tools)
    triage = openai_agent(name="Triage", tools=[], handoffs=[refunds])
    conversation = play(lambda text: agents.Runner.run(triage, text), "Refund A1.")
    assert names(conversation) == [["transfer_to_refunds", "check_order", "refund"]]


def test_a_hosted_tool_leaves_the_agents_tools_unknown():
    agent = openai_agent(handoffs=[openai_agent(name="Search")])
    assert "transfer_to_search" in OpenAIAgentsChat(agent).describe_assistant()["tools"]
    agent.handoffs[0].tools.append(agents.WebSearchTool())
    assert OpenAIAgentsChat(agent).describe_assistant()["tools"] is None


def test_a_response_that_was_filtered_is_a_refusal(play):
    filtered = FunctionModel(lambda *_: ModelResponse([], finish_reason="content_filter"))
    (turn,) = play(PydanticAIChat(pydantic_ai.Agent(filtered)), "Hello.").turns
    assert turn.refusal


@pytest.mark.parametrize(
    ("session", "advice"),
    [
        (lambda: LangGraphChat(StateGraph(MessagesState)), r"call its compile\(\) first"),
        (
            lambda: LangGraphChat(graph_of(lambda _: {}, state=TypedDict("Plain", {"text": str}))),
            'needs "messages"',
        ),
        (
            lambda: LangGraphChat(langgraph_agent(), config={"configurable": {"thread_id": "1"}}),
            "remove it from config",
        ),
        (lambda: OpenAIAgentsChat(pydantic_agent()), "takes an agents.Agent"),
        (lambda: OpenAIAgentsChat(openai_agent(), session=object()), "remove session="),
        (lambda: PydanticAIChat(openai_agent()), "takes a pydantic_ai.Agent"),
        (lambda: PydanticAIChat(pydantic_agent(), message_history=[]), "remove message_history="),
    ],
)
def test_what_cannot_hold_a_conversation_of_its_own_is_refused(session, advice):
    with refused(advice):
        session()
