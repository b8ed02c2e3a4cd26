"""Each framework's own results and streams, returned by a session with no glue at all."""

import agents
import anthropic
import openai
import pytest
from frameworks.refund_agents import (
    MODEL,
    langchain_model,
    langgraph_agent,
    openai_agent,
    pydantic_agent,
)
from frameworks.refund_model import INSTRUCTIONS
from langchain_core.messages import AIMessage

import oloproof
from oloproof.evaluators import Contains

CHECK = {"name": "check_order", "arguments": {"order": "A1"}}
CALLS = [
    {**CHECK, "result": {"refundable": True, "amount": 20}},
    {"name": "refund", "arguments": {"order": "A1", "amount": 20}, "result": "refunded 20 for A1"},
]
EARLIER = [
    ("user", "Hello."),
    AIMessage("Old words.", tool_calls=[{"name": "old", "args": {}, "id": "0"}]),
    {"role": "tool", "tool_call_id": "0", "content": "old"},
]


def state(text):
    return {"messages": [*EARLIER, ("user", text)]}


async def agents_streamed(text):
    return agents.Runner.run_streamed(openai_agent(), text)


async def agents_events(text):
    async for event in agents.Runner.run_streamed(openai_agent(), text).stream_events():
        yield event


async def agents_words_then_result(text):
    result = agents.Runner.run_streamed(openai_agent(), text)
    async for event in result.stream_events():
        if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
            yield event.data.delta
    yield result


async def agents_read_already(text):
    result = agents.Runner.run_streamed(openai_agent(), text)
    async for _ in result.stream_events():
        pass
    return result


async def pydantic_events_then_result(text):
    async with pydantic_agent().run_stream_events(text) as events:
        async for event in events:
            yield event
    yield event.result


def graph_stream(**options):
    return lambda text: langgraph_agent().stream(state(text), **options)


RUNS = {
    "graph": lambda text: langgraph_agent().invoke(state(text)),
    "graph, version 2": lambda text: langgraph_agent().invoke(state(text), version="v2"),
    "graph's messages": lambda text: langgraph_agent().invoke(state(text))["messages"],
    "graph as the answer": lambda text: {"answer": langgraph_agent().invoke(state(text))},
    "agents": lambda text: agents.Runner.run(openai_agent(), text),
    "pydantic": lambda text: pydantic_agent().run(text),
}
STREAMED_RUNS = {
    "graph updates": graph_stream(),
    "graph values": graph_stream(stream_mode="values"),
    "graph messages": graph_stream(stream_mode="messages"),
    "graph modes": graph_stream(stream_mode=["messages", "updates", "values"], subgraphs=True),
    "graph parts": graph_stream(stream_mode=["messages", "updates"], version="v2"),
    "graph async": lambda text: langgraph_agent().astream(state(text), stream_mode="messages"),
    "graph events": lambda text: langgraph_agent().astream_events(state(text), version="v2"),
    "agents, read already": agents_read_already,
    "agents streamed": agents_streamed,
    "agents events": agents_events,
    "agents words, then the result": agents_words_then_result,
    "pydantic events, then the result": pydantic_events_then_result,
    "pydantic events": lambda text: pydantic_agent().run_stream_events(text),
}


@pytest.mark.parametrize("name", RUNS | STREAMED_RUNS)
def test_a_whole_run(name, play):
    (turn,) = play((RUNS | STREAMED_RUNS)[name], "Refund A1.").turns
    assert list(turn.in_order()) == [([], "Let me check."), (CALLS, "Refunded A1: 20 €.")]
    # A result of the Agents SDK does not say which model its run was given.
    model = {} if name.startswith("agents") and name != "agents events" else {"model": MODEL}
    assert turn.usage == {"input_tokens": 90, "output_tokens": 21, "total_tokens": 111, **model}
    assert (turn.first_token is not None) == (name in STREAMED_RUNS)


@pytest.mark.parametrize("method", ["run_stream", "run_stream_sync"])
def test_pydantic_ais_streamed_result(method, play):
    (turn,) = play(getattr(pydantic_agent(), method), "Hello.").turns
    assert (turn.answer, turn.usage["input_tokens"]) == ("What is the order number?", 30)


def prompt(text):
    return [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": text}]


def completions(text):
    return {"model": MODEL, "messages": prompt(text)}


def responses(text):
    return {"model": MODEL, "input": prompt(text)}


def messages(text):
    return {"model": MODEL, "max_tokens": 99, "system": INSTRUCTIONS, "messages": prompt(text)[1:]}


@pytest.mark.parametrize("flavour", ["", "Async"])
@pytest.mark.parametrize("way", ["whole", "stream=True", "stream()"])
@pytest.mark.parametrize("arguments", [completions, responses, messages])
def test_a_vendors_response(arguments, way, flavour, play, model):
    if arguments is messages:
        api = getattr(anthropic, f"{flavour}Anthropic")(base_url=model.origin, api_key="x").messages
    else:
        client = getattr(openai, f"{flavour}OpenAI")()
        api = client.responses if arguments is responses else client.chat.completions
    ask = {
        "whole": lambda text: api.create(**arguments(text)),
        "stream=True": lambda text: api.create(**arguments(text), stream=True),
        "stream()": lambda text: api.stream(**arguments(text)),
    }[way]
    (turn,) = play(ask, "Refund A1.").turns
    assert list(turn.in_order()) == [([], "Let me check."), ([CHECK], None)]
    assert turn.usage == {
        "input_tokens": 30,
        "output_tokens": 7,
        "total_tokens": 37,
        "model": MODEL,
    }
    assert (turn.first_token is None) == (way == "whole")


def test_anthropics_blocks_are_an_answer_without_the_thinking(play, model):
    api = anthropic.Anthropic(base_url=model.origin, api_key="x").messages
    (turn,) = play(
        lambda text: {"answer": api.create(**messages(text)).content}, "Refund A1."
    ).turns
    assert (turn.answer, turn.tool_calls) == ("Let me check.", [CHECK])


@pytest.mark.parametrize("use_responses_api", [False, True])
@pytest.mark.parametrize("method", ["invoke", "stream", "astream"])
def test_a_langchain_model(method, use_responses_api, play):
    call = getattr(langchain_model(use_responses_api=use_responses_api), method)
    (turn,) = play(lambda text: call(prompt(text)), "Refund A1.").turns
    assert (turn.answer, turn.tool_calls) == ("Let me check.", [CHECK])
    assert (turn.usage["total_tokens"], turn.usage["model"]) == (37, MODEL)


MESSAGE = AIMessage(
    "I do not know.", response_metadata={"n": 4242}, additional_kwargs={"a": "4242 b"}
)


@pytest.mark.parametrize("reply", [MESSAGE, {"answer": MESSAGE}, {"answer": {"said": [MESSAGE]}}])
@pytest.mark.parametrize("whole_case", [False, True])
def test_no_check_passes_on_a_messages_metadata(reply, whole_case, tmp_path):
    result = oloproof.evaluate(
        system=oloproof.system()(lambda given: reply) if whole_case else lambda: lambda text: reply,
        dataset=[{"turns": ["How much?"]}],
        evaluators=[
            Contains(criterion="metadata", text="4242"),
            Contains(criterion="words", text="not know"),
        ],
        store=tmp_path,
    )
    assert [metric.estimate for metric in result.metrics] == [0, 1]


async def with_agents_usage(text):
    result = await agents.Runner.run(openai_agent(), text)
    return {"answer": result.final_output, "usage": result.context_wrapper.usage}


async def with_pydantic_usage(text):
    result = await pydantic_agent().run(text)
    return {"answer": result.output, "usage": result.usage}


@pytest.mark.parametrize("ask", [with_agents_usage, with_pydantic_usage])
def test_a_usage_object_keeps_its_tokens(ask, play):
    (turn,) = play(ask, "Refund A1.").turns
    assert (turn.usage["input_tokens"], turn.usage["output_tokens"]) == (90, 21)


def test_an_object_of_a_frameworks_that_is_no_reply_is_refused(play):
    with pytest.raises(oloproof.SystemContractError, match="LLMResult is not a known kind"):
        play(lambda text: langchain_model().generate([[AIMessage(text)]]), "Hello.")
