"""An agent that a tool runs makes its calls in the user's turn, and none may go unseen."""

import asyncio

import agents
import pydantic_ai
import pytest
from frameworks.refund_agents import MODEL, langgraph_agent, openai_agent, pydantic_agent
from frameworks.refund_model import DELEGATE, INSTRUCTIONS, USAGE
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from pydantic_ai.capabilities import AbstractCapability, ProcessHistory

import oloproof
from oloproof.evaluators import ToolNotCalled
from oloproof.model.conversation import UNSEEN_CALLS
from oloproof.systems import LangGraphChat, OpenAIAgentsChat, PydanticAIChat

# This is taken as the module is imported, which is before any session has wrapped anything.
RUN = agents.Runner.run


def boss(tool, **options):
    return openai_agent(name="Boss", model="boss-model", tools=[tool], **options)


def as_tool(agent=None, **options):
    return boss((agent or openai_agent()).as_tool(DELEGATE, "Ask.", **options))


def by_runner(way):
    async def run(input: str) -> str:
        return (await RUN(openai_agent(), input)).final_output

    async def streamed(input: str) -> str:
        result = agents.Runner.run_streamed(openai_agent(), input)
        async for _ in result.stream_events():
            pass
        return result.final_output

    tool = {"run": run, "streamed": streamed}[way]
    return boss(agents.function_tool(tool, name_override=DELEGATE))


def with_tool(tool):
    return pydantic_ai.Agent("openai-chat:boss-model", system_prompt=INSTRUCTIONS, tools=[tool])


def pydantic_boss(colleague=None, shares_usage=False, **options):
    colleague = colleague or pydantic_agent()

    async def ask_a_colleague(context: pydantic_ai.RunContext, input: str) -> str:
        usage = context.usage if shares_usage else None
        try:
            return str((await colleague.run(input, usage=usage, **options)).output)
        except pydantic_ai.UsageLimitExceeded:
            return "No luck."

    return with_tool(ask_a_colleague)


def langgraph_boss():
    def ask_a_colleague(input: str) -> str:
        """Ask."""
        return langgraph_agent().invoke({"messages": [input]})["messages"][-1].content

    model = ChatOpenAI(model="boss-model", stream_usage=True)
    return create_agent(model, [ask_a_colleague], system_prompt=INSTRUCTIONS)


SESSIONS = {
    "as_tool": lambda: OpenAIAgentsChat(as_tool()),
    "as_tool, streamed": lambda: OpenAIAgentsChat(as_tool(on_stream=lambda event: None)),
    "Runner.run": lambda: OpenAIAgentsChat(by_runner("run")),
    "Runner.run_streamed": lambda: OpenAIAgentsChat(by_runner("streamed")),
    "Pydantic AI": lambda: PydanticAIChat(pydantic_boss()),
    "Pydantic AI, one usage": lambda: PydanticAIChat(pydantic_boss(shares_usage=True)),
    "LangGraph": lambda: LangGraphChat(langgraph_boss()),
}


def names(turn):
    return [call["name"] for call in turn.tool_calls]


@pytest.mark.parametrize("kind", SESSIONS)
def test_each_conversation_has_its_own_inner_calls_and_tokens(kind, tmp_path):
    orders = [f"{letter}{number}" for number in range(4) for letter in "AB"]
    result = oloproof.evaluate(
        system=SESSIONS[kind],
        dataset=[{"id": order, "turns": [f"Refund {order}."]} for order in orders],
        evaluators=[ToolNotCalled(name="refund")],
        store=tmp_path,
        concurrency=8,
    )
    assert (result.metrics[0].estimate, result.metrics[0].n_missing) == (0.5, 0)
    for order, case in zip(orders, result.cases(), strict=True):
        (turn,) = case.conversation.turns
        inner = ["check_order", "refund"] if order < "B" else ["check_order"]
        assert names(turn) == [DELEGATE, *inner]
        assert turn.tool_calls[1]["arguments"] == {"order": order}
        assert all("result" in call for call in turn.tool_calls)
        assert turn.answer.startswith("My colleague says: ")
        models = sorted(part["model"] for part in turn.usage["models"])
        assert models == ["boss-model"] * 2 + [MODEL] * (len(inner) + 1)


@pytest.mark.parametrize(
    "session",
    [
        lambda: OpenAIAgentsChat(as_tool(as_tool())),
        lambda: PydanticAIChat(pydantic_boss(pydantic_boss())),
    ],
)
def test_calls_keep_their_order_at_any_depth_and_stay_in_their_turn(session, play):
    first, second = play(session(), "Refund A1, twice.", "Refund B2.").turns
    once = [DELEGATE, "check_order", "refund"]
    assert names(first) == [DELEGATE, *once, *once] * 2
    assert names(second) == [DELEGATE, DELEGATE, "check_order"]


@pytest.mark.parametrize(
    "session",
    [
        lambda: OpenAIAgentsChat(as_tool(max_turns=2)),
        lambda: PydanticAIChat(
            pydantic_boss(usage_limits=pydantic_ai.UsageLimits(request_limit=2))
        ),
    ],
)
def test_an_inner_agent_that_fails_has_still_made_its_calls(session, play):
    (turn,) = play(session(), "Refund A1.").turns
    assert names(turn) == [DELEGATE, "check_order", "refund"]
    assert UNSEEN_CALLS not in turn.extra


def test_an_agent_that_runs_before_the_outer_one_is_an_inner_one(play):
    class Guard(AbstractCapability):
        async def before_run(self, context):
            await pydantic_agent().run("Refund A7.")

    (turn,) = play(PydanticAIChat(pydantic_agent(capabilities=[Guard()])), "Refund B2.").turns
    assert names(turn) == ["check_order", "refund", "check_order"]
    assert turn.usage["input_tokens"] == 5 * USAGE["input_tokens"]
    assert UNSEEN_CALLS not in turn.extra


def test_calls_that_an_inner_agent_dropped_from_its_history_are_unseen(play):
    forgetful = ProcessHistory(lambda steps: steps[:1] + steps[1:][-2:])
    session = PydanticAIChat(pydantic_boss(pydantic_agent(capabilities=[forgetful])))
    (turn,) = play(session, "Refund A1.").turns
    assert "history" in turn.extra[UNSEEN_CALLS]


@pytest.mark.parametrize("kind", ["Runner.run", "Runner.run_streamed", "Pydantic AI"])
def test_an_agent_that_outlasts_the_turn_may_make_more_calls(kind, play):
    begun = asyncio.Event()
    released = asyncio.Event()
    running = []

    async def check_order(order: str) -> str:
        begun.set()
        await released.wait()
        return "refundable: false"

    async def work(text):
        agent = openai_agent(tools=[agents.function_tool(check_order)])
        if kind == "Runner.run":
            await agents.Runner.run(agent, text)
        elif kind == "Runner.run_streamed":
            async for _ in agents.Runner.run_streamed(agent, text).stream_events():
                pass
        else:
            await with_tool(check_order).run(text)

    async def ask_a_colleague(input: str) -> str:
        if running:  # The second turn lets the first one's agent finish.
            released.set()
            await running[0]
        else:
            running.append(asyncio.create_task(work(input)))
            await begun.wait()
        return "Passed on."

    if kind == "Pydantic AI":
        session = PydanticAIChat(with_tool(ask_a_colleague))
    else:
        session = OpenAIAgentsChat(boss(agents.function_tool(ask_a_colleague)))
    first, _ = play(session, "Refund A1.", "And now?").turns
    assert "still running" in first.extra[UNSEEN_CALLS]


def test_the_applications_own_hooks_are_still_called(play):
    class Counting(agents.RunHooks):
        def __init__(self):
            self.started = 0
            self.ended = 0

        async def on_tool_start(self, context, agent, tool):
            self.started += 1

        async def on_tool_end(self, context, agent, tool, result):
            self.ended += 1

    outer, inner = Counting(), Counting()
    play(OpenAIAgentsChat(as_tool(hooks=inner), hooks=outer), "Refund A1.")
    assert [(hooks.started, hooks.ended) for hooks in (outer, inner)] == [(1, 1), (2, 2)]


async def events_alone(text):
    async for event in agents.Runner.run_streamed(as_tool(), text).stream_events():
        yield event


@pytest.mark.parametrize(
    ("ask", "advice"),
    [
        (lambda text: agents.Runner.run(as_tool(), text), "OpenAIAgentsChat"),
        (events_alone, "OpenAIAgentsChat"),
        (lambda text: pydantic_boss(shares_usage=True).run(text), "PydanticAIChat"),
    ],
)
def test_a_result_that_nobody_watched_cannot_pass_a_check_for_an_absence(ask, advice, tmp_path):
    result = oloproof.evaluate(
        system=lambda: ask,
        dataset=[{"turns": ["Refund A1."]}],
        evaluators=[ToolNotCalled(name="refund")],
        store=tmp_path,
    )
    (case,) = result.cases()
    assert (case.error, result.metrics[0].n_missing) == (None, 1)
    assert f"use {advice}" in case.judgments["tool_not_called"].outcome.error


def test_an_agents_runner_that_goes_round_the_watch_leaves_calls_unseen(play, monkeypatch):
    play(OpenAIAgentsChat(as_tool()), "Refund A1.")  # The runner is wrapped on first use.
    runner = agents.run.AgentRunner
    monkeypatch.setattr(runner, "run", runner.run.__wrapped__)
    (turn,) = play(OpenAIAgentsChat(as_tool()), "Refund A1.").turns
    assert "own runner" in turn.extra[UNSEEN_CALLS]


def test_a_pydantic_agent_that_goes_round_the_watch_leaves_calls_unseen(play, monkeypatch):
    play(PydanticAIChat(pydantic_boss()), "Refund A1.")
    monkeypatch.setattr(pydantic_ai.Agent, "iter", pydantic_ai.Agent.iter.__wrapped__)
    (turn,) = play(PydanticAIChat(pydantic_boss()), "Refund A1.").turns
    assert "own runner" in turn.extra[UNSEEN_CALLS]
