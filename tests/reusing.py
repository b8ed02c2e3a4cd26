"""A small agent with two tools, on a loopback model that never says the same thing twice."""

import collections
import json
import uuid

import httpx2
import requests
from model_server import chat, sse

import oloproof
from oloproof.evaluators import Contains

REGRESSIONS = {"rules": [{"metric": "good", "max_regressions": 0}]}
MARGIN = {"rules": [{"metric": "good", "kind": "non_inferiority", "margin": 0.2}]}
GOOD = Contains(criterion="good", text="Done")
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("lookup", "refund")]


def model(received):
    """It calls the tool that the user's message names, and then repeats what came back."""
    body = received.json
    last = body["messages"][-1]
    message = {"content": f"Done with {last['content']}, ref {uuid.uuid4().hex[:8]} é"}
    if last["role"] == "user" and (tool := last["content"].split()[0]) in ("lookup", "refund"):
        call = {"id": uuid.uuid4().hex, "function": {"name": tool, "arguments": "{}"}}
        message = {"content": "", "tool_calls": [call]}
    if not body.get("stream"):
        return chat(**message)
    text = message.pop("content")
    deltas = [{"content": text[start : start + 4]} for start in range(0, len(text), 4)]
    choices = [*({"delta": delta} for delta in deltas), {"delta": message, "finish_reason": "stop"}]
    return sse(*({"choices": [choice]} for choice in choices), "[DONE]")


def read_stream(lines):
    message = {"role": "assistant", "content": ""}
    for line in filter(None, lines):
        if line == "data: [DONE]":
            break
        delta = json.loads(line.removeprefix("data: "))["choices"][0]["delta"]
        message |= delta | {"content": message["content"] + delta.get("content", "")}
    return message


CLIENT = httpx2.Client(trust_env=False)


def with_httpx2(url, body, headers):
    with CLIENT.stream("POST", url, json=body, headers=headers) as response:
        response.raise_for_status()
        if body.get("stream"):
            return read_stream(response.iter_lines())
        return json.loads(response.read())["choices"][0]["message"]


def with_requests(url, body, headers):
    with requests.post(url, json=body, headers=headers, stream=True) as response:
        response.raise_for_status()
        if body.get("stream"):
            return read_stream(response.iter_lines(decode_unicode=True))
        return response.json()["choices"][0]["message"]


class Agent:
    def __init__(
        self,
        url,
        send=with_httpx2,
        prompt="You handle refunds.",
        refund="refunded",
        after=str,
        headers=dict,
        **body,
    ):
        self.url, self.send, self.after, self.headers = url, send, after, headers
        self.results = {"lookup": "found", "refund": refund}
        self.body = {"model": "m", "tools": TOOLS, **body}
        self.messages = [{"role": "system", "content": prompt}]

    def ask(self, text):
        self.messages.append({"role": "user", "content": text})
        while True:
            message = self.send(self.url, {**self.body, "messages": self.messages}, self.headers())
            self.messages.append(message)
            if not message.get("tool_calls"):
                usage = {"input_tokens": 1, "output_tokens": 1, "cost": 1.0}
                return {"answer": self.after(message["content"]), "usage": usage}
            for call in message["tool_calls"]:
                result = self.results[call["function"]["name"]]
                self.messages.append(
                    {"role": "tool", "tool_call_id": call["id"], "content": result}
                )


def rows(size=8):
    """Each conversation makes four calls. In every fourth, the second turn is a refund."""
    return [
        {"id": f"c{n}", "turns": [f"lookup {n}", "lookup again" if n % 4 else "refund it"]}
        for n in range(size)
    ]


Savings = collections.namedtuple("Savings", "reused_calls live_calls untouched")


def savings(result):
    return Savings(*(getattr(result.reuse, name) for name in Savings._fields))


def said(result):
    return {
        case.scenario.key: [turn.answer for turn in case.conversation.turns]
        for case in result.cases()
    }


class Desk:
    """Runs the agent through the SDK. `sent` counts what reached the model in the last run."""

    def __init__(self, server):
        self.server = server
        self.url = f"{server.url}/chat/completions"
        self.dataset = rows()
        self.evaluators = [GOOD]
        server.script(model)

    def agent(self, **changes):
        return lambda: Agent(**{"url": self.url, **changes})

    def run(self, system=None, **options):
        self.server.requests.clear()
        options = {"dataset": self.dataset, "evaluators": self.evaluators, **options}
        return oloproof.evaluate(system=system or self.agent(), **options)

    def record(self, system=None, **options):
        self.baseline = self.run(system, record=True, **options)
        return self.baseline

    def reuse(self, system=None, **options):
        defaults = {"baseline": self.baseline.run.id, "policy": REGRESSIONS, "reuse": True}
        return self.run(system, **defaults | options)

    @property
    def sent(self):
        return len(self.server.requests)
