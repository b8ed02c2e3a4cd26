"""One refund agent, written four times as a user of each framework would write it."""

import contextlib
import json
import socket
import threading
import uuid

import agents
import fastapi
import openai
import pydantic_ai
import uvicorn
from fastapi.responses import StreamingResponse
from frameworks.refund_model import INSTRUCTIONS
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

MODEL = "shop-model"


def check_order(order: str) -> dict:
    """Say whether an order can be refunded."""
    return {"refundable": order.startswith("A"), "amount": 20}


def refund(order: str, amount: int) -> str:
    """Refund an order."""
    return f"refunded {amount} for {order}"


TOOLS = [check_order, refund]


def langchain_model(**options):
    return ChatOpenAI(model=MODEL, stream_usage=True, **options)


def langgraph_agent(**options):
    return create_agent(langchain_model(), TOOLS, system_prompt=INSTRUCTIONS, **options)


def openai_agent(**options):
    tools = [agents.function_tool(tool) for tool in TOOLS]
    defaults = {"name": "Refunds", "model": MODEL, "tools": tools}
    return agents.Agent(instructions=INSTRUCTIONS, **defaults | options)


def pydantic_agent(**options):
    return pydantic_ai.Agent(
        f"openai-chat:{MODEL}", system_prompt=INSTRUCTIONS, tools=TOOLS, **options
    )


def fastapi_service():
    """It keeps each conversation under a cookie, and streams the model's words as they come."""
    app = fastapi.FastAPI()
    client = openai.AsyncOpenAI()
    histories = {}

    def event(kind, **data):
        return f"event: {kind}\ndata: {json.dumps(data)}\n\n"

    async def converse(messages):
        usage = {"input_tokens": 0, "output_tokens": 0, "model": MODEL}
        gap = ""
        while True:
            async with client.chat.completions.stream(model=MODEL, messages=messages) as stream:
                async for step in stream:
                    if step.type == "content.delta" and step.delta:
                        yield event("token", reply=gap + step.delta)
                        gap = ""
                completion = await stream.get_final_completion()
            usage["input_tokens"] += completion.usage.prompt_tokens
            usage["output_tokens"] += completion.usage.completion_tokens
            message = completion.choices[0].message
            messages.append(message.to_dict(exclude_none=True))
            if not message.tool_calls:
                break
            if message.content:
                gap = "\n\n"
            for call in message.tool_calls:
                name = call.function.name
                arguments = json.loads(call.function.arguments)
                yield event("tool_call", name=name, arguments=arguments)
                result = {tool.__name__: tool for tool in TOOLS}[name](**arguments)
                yield event("tool_result", name=name, result=result)
                content = json.dumps(result)
                messages.append({"role": "tool", "tool_call_id": call.id, "content": content})
        yield event("done", usage=usage)

    @app.post("/chat")
    async def chat(body: dict, visitor: str | None = fastapi.Cookie(None)):
        visitor = visitor or uuid.uuid4().hex
        first = [{"role": "system", "content": INSTRUCTIONS}, *body.get("history", ())]
        messages = histories.setdefault((visitor, body["session"]), first)
        messages.append({"role": "user", "content": body["text"]})
        response = StreamingResponse(converse(messages), media_type="text/event-stream")
        response.set_cookie("visitor", visitor)
        return response

    @app.post("/crash")
    async def crash():
        async def words():
            yield event("token", reply="Refunded")
            raise RuntimeError("the database went away")

        return StreamingResponse(words(), media_type="text/event-stream")

    return app


@contextlib.contextmanager
def serving(app):
    """Serve on a free loopback port. The socket listens at once, so nobody has to wait for it."""
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(10)
