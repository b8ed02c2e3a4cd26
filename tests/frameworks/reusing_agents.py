"""The refund agent in five libraries, streamed or not, on a model that answers at random."""

import contextlib
import json
import os
import uuid
from unittest import mock

import agents
import anthropic
import openai
import pydantic_ai
from frameworks import refund_model
from frameworks.refund_model import INSTRUCTIONS
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

from oloproof.systems import LangGraphChat, OpenAIAgentsChat, PydanticAIChat

MODEL = "shop-model"
LIBRARIES = ("langgraph", "agents", "pydantic-ai", "openai", "anthropic")
ORDERS = [f"{'A' if number % 4 == 0 else 'B'}{100 + number}" for number in range(16)]
ROWS = [{"id": order, "turns": [f"Refund {order}.", "Which order?"]} for order in ORDERS]


@contextlib.contextmanager
def answering_at_random():
    """Every text of the model's ends in a word that it never says again."""
    think = refund_model.think

    def think_at_random(said, tools):
        text, call = think(said, tools)
        return f"{text or 'One moment.'} ({uuid.uuid4().hex[:8]})", call

    with mock.patch.object(refund_model, "think", think_at_random):
        yield


def check_order(order: str) -> dict:
    """Say whether an order can be refunded."""
    return {"refundable": order.startswith("A"), "amount": 20}


def refund(order: str, amount: int) -> str:
    """Refund an order."""
    return f"refunded {amount} for {order}{os.environ.get('REFUND_NOTE', '')}"


TOOLS = {"check_order": check_order, "refund": refund}


def sessions(library, stream):
    """What makes a session. Every conversation shares one agent and one client."""
    return globals()[f"_{library.replace('-', '_')}"](stream)


def _langgraph(stream):
    model = ChatOpenAI(model=MODEL, streaming=stream, stream_usage=True)
    agent = create_agent(model, list(TOOLS.values()), system_prompt=INSTRUCTIONS)
    return lambda: LangGraphChat(agent)


def _agents(stream):
    model = agents.OpenAIResponsesModel(MODEL, openai.AsyncOpenAI())
    tools = [agents.function_tool(tool) for tool in TOOLS.values()]
    agent = agents.Agent(name="Refunds", instructions=INSTRUCTIONS, model=model, tools=tools)

    def streaming():
        history = []

        async def ask(text):
            result = agents.Runner.run_streamed(
                agent, [*history, {"role": "user", "content": text}]
            )
            async for _ in result.stream_events():
                pass
            history[:] = result.to_input_list()
            return result.final_output

        return ask

    return streaming if stream else lambda: OpenAIAgentsChat(agent)


def _pydantic_ai(stream):
    agent = pydantic_ai.Agent(
        f"openai-chat:{MODEL}", system_prompt=INSTRUCTIONS, tools=list(TOOLS.values())
    )

    async def watch(_, events):
        async for _ in events:
            pass

    def streaming():
        history = []

        async def ask(text):
            result = await agent.run(text, message_history=history, event_stream_handler=watch)
            history[:] = result.all_messages()
            return result.output

        return ask

    return streaming if stream else lambda: PydanticAIChat(agent)


def _openai(stream):
    completions = openai.OpenAI().chat.completions

    def complete(messages):
        if not stream:
            return completions.create(model=MODEL, messages=messages)
        with completions.stream(model=MODEL, messages=messages) as events:
            return events.get_final_completion()

    def session():
        messages = [{"role": "system", "content": INSTRUCTIONS}]

        def ask(text):
            messages.append({"role": "user", "content": text})
            while True:
                message = complete(messages).choices[0].message
                messages.append(message.to_dict(exclude_none=True))
                if not message.tool_calls:
                    return message.content
                for call in message.tool_calls:
                    result = TOOLS[call.function.name](**json.loads(call.function.arguments))
                    content = json.dumps(result)
                    messages.append({"role": "tool", "tool_call_id": call.id, "content": content})

        return ask

    return session


def _anthropic(stream):
    origin = os.environ["OPENAI_BASE_URL"].removesuffix("/v1")
    client = anthropic.Anthropic(base_url=origin, api_key=os.environ.get("OPENAI_API_KEY"))

    def complete(messages):
        request = {"model": MODEL, "max_tokens": 99, "system": INSTRUCTIONS, "messages": messages}
        if not stream:
            return client.messages.create(**request)
        with client.messages.stream(**request) as events:
            return events.get_final_message()

    def session():
        messages = []

        def ask(text):
            messages.append({"role": "user", "content": text})
            while True:
                reply = complete(messages)
                messages.append({"role": "assistant", "content": reply.content})
                if (call := reply.content[-1]).type != "tool_use":
                    return call.text
                content = json.dumps(TOOLS[call.name](**call.input))
                result = {"type": "tool_result", "tool_use_id": call.id, "content": content}
                messages.append({"role": "user", "content": [result]})

        return ask

    return session
