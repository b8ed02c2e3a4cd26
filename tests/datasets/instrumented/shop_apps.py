"""One shop assistant, written in each library. Each function returns its `ask(text)`."""

import asyncio
import json

SYSTEM = "Be brief."
SCHEMA = {"type": "object", "properties": {"order": {"type": "string"}}}


def lookup(order: str) -> str:
    """Look up an order."""
    return "shipped"


def _openai(url, kind="OpenAI"):
    import openai

    return getattr(openai, kind)(base_url=f"{url}/v1", api_key="none")


def chat(url, stream=False):
    client = _openai(url)
    messages = [{"role": "system", "content": SYSTEM}]
    tools = [{"type": "function", "function": {"name": "lookup", "parameters": SCHEMA}}]

    def complete():
        request = {"model": "m", "messages": list(messages), "tools": tools}
        if not stream:
            return client.chat.completions.create(**request).choices[0].message
        options = {"stream": True, "stream_options": {"include_usage": True}}
        first, *_ = client.chat.completions.create(**request, **options)
        return first.choices[0].delta

    def ask(text):
        messages.append({"role": "user", "content": text})
        while True:
            message = complete()
            messages.append(message.model_dump(exclude_none=True))
            if not message.tool_calls:
                return message.content
            for call in message.tool_calls:
                result = lookup(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

    return ask


def chat_streamed(url):
    return chat(url, stream=True)


def responses(url):
    """The provider keeps the history, so a request holds only what is new."""
    client = _openai(url)
    tools = [{"type": "function", "name": "lookup", "parameters": SCHEMA}]
    earlier = {}

    def ask(text):
        sent = text
        while True:
            response = client.responses.create(
                model="m", instructions=SYSTEM, input=sent, tools=tools, **earlier
            )
            earlier["previous_response_id"] = response.id
            sent = [
                {"type": "function_call_output", "call_id": item.call_id, "output": "shipped"}
                for item in response.output
                if item.type == "function_call"
            ]
            if not sent:
                return response.output_text

    return ask


def claude(url):
    import anthropic

    client = anthropic.Anthropic(base_url=url, api_key="none")
    tools = [{"name": "lookup", "input_schema": SCHEMA}]
    messages = []

    def ask(text):
        messages.append({"role": "user", "content": text})
        while True:
            reply = client.messages.create(
                model="m", max_tokens=99, system=SYSTEM, messages=list(messages), tools=tools
            )
            messages.append({"role": "assistant", "content": reply.content})
            block = reply.content[-1]
            if block.type == "text":
                return block.text
            result = {"type": "tool_result", "tool_use_id": block.id, "content": "shipped"}
            messages.append({"role": "user", "content": [result]})

    return ask


def _langchain_model(url):
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(model="m", base_url=f"{url}/v1", api_key="none", stream_usage=True)


def langgraph(url, stream_mode=None):
    from langchain.agents import create_agent
    from langgraph.checkpoint.memory import InMemorySaver

    model = _langchain_model(url)
    graph = create_agent(model, [lookup], system_prompt=SYSTEM, checkpointer=InMemorySaver())
    config = {"configurable": {"thread_id": "s1"}}

    def ask(text):
        if stream_mode is None:
            graph.invoke({"messages": [("user", text)]}, config)
        else:
            list(graph.stream({"messages": text}, config, stream_mode=stream_mode))
        return graph.get_state(config).values["messages"][-1].content

    return ask


def langgraph_streamed(url):
    return langgraph(url, stream_mode="updates")


def retrieval(url):
    from langchain_core.documents import Document
    from langchain_core.prompts import ChatPromptTemplate
    from langchain_core.retrievers import BaseRetriever
    from langchain_core.runnables import RunnablePassthrough

    class Shelf(BaseRetriever):
        def _get_relevant_documents(self, query):
            return [Document("Orders ship in a day.", metadata={"source": "faq.md"})]

    prompt = ChatPromptTemplate([("system", "Use: {context}"), ("user", "{question}")])
    chain = {"context": Shelf(), "question": RunnablePassthrough()} | prompt | _langchain_model(url)
    return lambda text: chain.invoke(text).content


def agents_sdk(url, hand_off=False):
    import agents

    model = agents.OpenAIResponsesModel("m", _openai(url, "AsyncOpenAI"))
    tools = [agents.function_tool(lookup)]
    agent = agents.Agent("shop", instructions=SYSTEM, model=model, tools=tools)
    if hand_off:
        agent = agents.Agent("desk", instructions=SYSTEM, model=model, handoffs=[agent])
    history = []
    loop = asyncio.new_event_loop()

    def ask(text):
        sent = [*history, {"role": "user", "content": text}] if history else text
        result = loop.run_until_complete(agents.Runner.run(agent, sent))
        history[:] = result.to_input_list()
        return result.final_output

    return ask


def agents_sdk_handoff(url):
    return agents_sdk(url, hand_off=True)
