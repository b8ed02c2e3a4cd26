"""A random conversation, written in each vendor's form, reads back the same and loses nothing."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oloproof import OloproofError, read_dataset
from oloproof.datasets import write_row

words = st.text('ab é"{\n', min_size=1, max_size=6).map(str.strip).filter(bool)
arguments = st.dictionaries(st.sampled_from(["id", "name", "text"]), words | st.integers(0, 2))
calls = st.tuples(st.sampled_from(["pay", "find"]), arguments, words)
rounds = st.tuples(st.none() | words, st.lists(calls, min_size=1, max_size=3))
conversations = st.lists(
    st.tuples(words, st.lists(rounds, max_size=2), words), min_size=1, max_size=3
)


def events(conversation):
    """("user", text), ("assistant", text, calls) and ("results", calls), with ids."""
    ids = (f"c{number}" for number in itertools.count())
    for asked, steps, answer in conversation:
        yield "user", asked, []
        for text, made in steps:
            made = [(next(ids), *call) for call in made]
            yield "assistant", text, made
            yield "results", None, made
        yield "assistant", answer, []


def chat_calls(made):
    return [
        {"id": i, "type": "function", "function": {"name": name, "arguments": json.dumps(given)}}
        for i, name, given, _ in made
    ]


def openai_chat(role, text, made):
    if role == "results":
        return [{"role": "tool", "tool_call_id": i, "content": r} for i, _, _, r in made[::-1]]
    return [{"role": role, "content": text, "tool_calls": chat_calls(made) or None}]


def openai_responses(role, text, made):
    if role == "results":
        return [{"type": "function_call_output", "call_id": i, "output": r} for i, _, _, r in made]
    part = {"type": "input_text" if role == "user" else "output_text", "text": text}
    said = [{"type": "message", "role": role, "content": [part]}] if text else []
    return said + [
        {"type": "function_call", "id": "fc", "call_id": i, "name": n, "arguments": json.dumps(a)}
        for i, n, a, _ in made
    ]


def blocks(text, made):
    said = [{"type": "text", "text": text}] if text else []
    return said + [{"type": "tool_use", "id": i, "name": n, "input": a} for i, n, a, _ in made]


def anthropic(role, text, made):
    if role == "results":
        parts = [{"type": "tool_result", "tool_use_id": i, "content": r} for i, _, _, r in made]
        return [{"role": "user", "content": parts[::-1]}]
    return [{"role": role, "content": blocks(text, made)}]


def gemini(role, text, made):
    if role == "results":
        parts = [{"functionResponse": {"name": n, "response": r}} for _, n, _, r in made]
        return [{"role": "user", "parts": parts}]
    parts = [{"text": text, "function_call": None}] if text else []
    parts += [{"function_call": {"name": n, "args": a}, "text": None} for _, n, a, _ in made]
    return [{"role": "user" if role == "user" else "model", "parts": parts}]


def bedrock(role, text, made):
    if role == "results":
        parts = [{"toolResult": {"toolUseId": i, "content": [{"text": r}]}} for i, _, _, r in made]
        return [{"role": "user", "content": parts}]
    parts = [{"text": text}] if text else []
    parts += [{"toolUse": {"toolUseId": i, "name": n, "input": a}} for i, n, a, _ in made]
    return [{"role": role, "content": parts}]


def langchain(role, text, made):
    if role == "results":
        return [{"type": "tool", "tool_call_id": i, "content": r} for i, _, _, r in made]
    if role == "user":
        return [{"type": "human", "content": text, "additional_kwargs": {}}]
    parsed = [{"type": "tool_call", "id": i, "name": n, "args": a} for i, n, a, _ in made]
    more = {"tool_calls": chat_calls(made), "refusal": None}
    return [
        {
            "type": "ai",
            "content": blocks(text, made),
            "tool_calls": parsed,
            "additional_kwargs": more,
        }
    ]


def langchain_to_dict(*event):
    return [{"type": message["type"], "data": message} for message in langchain(*event)]


def langchain_dumpd(*event):
    classes = {"human": "HumanMessage", "ai": "AIMessage", "tool": "ToolMessage"}
    return [
        {"lc": 1, "type": "constructor", "id": ["langchain", classes[m.pop("type")]], "kwargs": m}
        for m in langchain(*event)
    ]


def langchain_tuples(role, text, made):
    return langchain(role, text, made) if made else [[role, text]]


def sharegpt(role, text, made):
    if role == "results":
        return [{"from": "observation", "value": result} for *_, result in made]
    said = [{"from": "human" if role == "user" else "gpt", "value": text}] if text else []
    listed = [{"name": name, "arguments": given} for _, name, given, _ in made]
    return said + ([{"from": "function_call", "value": json.dumps(listed)}] if made else [])


def genai(role, text, made):
    if role == "results":
        parts = [{"type": "tool_call_response", "id": i, "response": r} for i, _, _, r in made]
        return [{"role": "tool", "parts": parts}]
    parts = [{"type": "text", "content": text}] if text else []
    parts += [{"type": "tool_call", "id": i, "name": n, "arguments": a} for i, n, a, _ in made]
    return [{"role": role, "parts": parts}]


VENDORS = [openai_chat, openai_responses, anthropic, gemini, bedrock, sharegpt, genai]
VENDORS += [langchain, langchain_to_dict, langchain_dumpd, langchain_tuples]


def written(vendor, conversation):
    return [message for event in events(conversation) for message in vendor(*event)]


def steps_of(turn):
    for made, text in turn.in_order():
        yield from ((call["name"], call["arguments"], call["result"]) for call in made)
        yield text


def assert_same(case, conversation):
    turns = case.recording.conversation.turns
    assert [turn.asked for turn in turns] == case.script == [turn[0] for turn in conversation]
    for turn, (_, steps, answer) in zip(turns, conversation, strict=True):
        flat = [step for text, made in steps for step in (text, *made) if step is not None]
        assert list(steps_of(turn)) == [*flat, answer]


@settings(max_examples=15)
@given(conversations)
def test_every_form_reads_back_the_same(conversation):
    for vendor in VENDORS:
        (case,) = read_dataset([{"messages": written(vendor, conversation)}])
        assert_same(case, conversation)
    assert read_dataset([write_row(case)])[0] == case


def traced(vendor, conversation):
    """One trace for each model call, as autologging with no span of the application's gives."""
    sent = []
    for number, event in enumerate(events(conversation)):
        messages = vendor(*event)
        if event[0] == "assistant":
            sides = {"spanType": "LLM", "spanInputs": {"messages": sent}, "spanOutputs": messages}
            attributes = {f"mlflow.{key}": json.dumps(value) for key, value in sides.items()}
            span = {"span_id": "s", "start_time": number, "attributes": attributes}
            info = {"trace_id": f"t{number}", "trace_metadata": {"mlflow.trace.session": "s"}}
            yield {"info": info, "data": {"spans": [span]}}
        sent += messages


@settings(max_examples=6)
@given(conversations)
def test_every_form_reads_back_the_same_from_a_trace_for_each_model_call(conversation):
    for vendor in VENDORS:
        (case,) = read_dataset(list(traced(vendor, conversation))[::-1])
        assert_same(case, conversation)


def model_calls(conversation):
    """Each call of the model: its number, the messages that it was sent, and its reply."""
    sent = []
    for number, event in enumerate(events(conversation)):
        if event[0] == "assistant":
            yield str(number), f"2026-01-01T10:00:{number:02}", list(sent), openai_chat(*event)
        sent += openai_chat(*event)


def as_langsmith(conversation):
    for name, time, sent, reply in model_calls(conversation):
        run = {"id": name, "run_type": "llm", "start_time": time, "thread_id": "s"}
        yield run | {"inputs": {"messages": sent}, "outputs": {"choices": [{"message": reply[0]}]}}


def as_langfuse(conversation):
    for name, time, sent, reply in model_calls(conversation):
        ids = {"id": name, "traceId": name, "sessionId": "s", "startTime": time}
        yield ids | {"type": "GENERATION", "input": json.dumps(sent), "output": reply[0]}


def as_jaeger(conversation):
    for name, _, sent, reply in model_calls(conversation):
        values = {"conversation.id": "s", "input.messages": sent, "output.messages": reply}
        tags = [{"key": f"gen_ai.{key}", "value": json.dumps(v)} for key, v in values.items()]
        yield {
            "traceID": name,
            "spans": [{"traceID": name, "spanID": 1, "startTime": name, "tags": tags}],
        }


def as_pydantic_ai(conversation):
    for role, text, made in events(conversation):
        kind = {"user": "user-prompt", "assistant": "text"}.get(role)
        parts = [{"part_kind": kind, "content": text}] if text else []
        for call_id, name, values, result in made:
            part = {"part_kind": "tool-call", "args": values}
            if role == "results":
                part = {"part_kind": "tool-return", "content": result}
            parts.append(part | {"tool_name": name, "tool_call_id": call_id})
        yield {"kind": "response" if role == "assistant" else "request", "parts": parts}


def as_vercel(conversation):
    for number, (role, text, made) in enumerate(events(conversation)):
        parts = [{"type": "text", "text": text}] if text else []
        for call_id, name, values, result in made:
            done = {"state": "output-available", "input": values, "output": result}
            parts.append({"type": f"tool-{name}", "toolCallId": call_id, **done})
        if role != "results":
            yield {"id": number, "role": role, "parts": parts}


def as_table(conversation):
    return [{"chat_id": "s", **message} for message in written(openai_chat, conversation)]


@settings(max_examples=10)
@given(conversations)
def test_every_format_reads_back_the_same(conversation):
    for export in (as_langsmith, as_langfuse, as_jaeger, as_pydantic_ai, as_vercel, as_table):
        (case,) = read_dataset(export(conversation))
        assert_same(case, conversation)


PAID = [("Pay", [("Paying.", [("pay", {"id": 1}, "ok")])], "Paid.")]
SECRET = {"name": "secret_call", "arguments": {"to": "x"}}
INTRUDERS = [
    ("steps", [SECRET]),
    ("invocation", {"secret_call": {"to": "x"}}),
    ("x", json.dumps(SECRET)),
    ("action", "secret_call"),
    ("metadata", {"tool_calls": [SECRET]}),
    ("note", "secret_call"),
]


def envelopes(value):
    """Every object and list of the vendor's own, which leaves out arguments."""
    if isinstance(value, dict | list) and value != {"id": 1}:
        yield value
        for inner in value.values() if isinstance(value, dict) else value:
            yield from envelopes(inner)


@pytest.mark.parametrize("vendor", VENDORS)
def test_an_unknown_key_or_part_with_a_call_is_refused_or_kept(vendor):
    places = len(list(envelopes(written(vendor, PAID))))
    for place, (key, value) in itertools.product(range(places), INTRUDERS):
        messages = written(vendor, PAID)
        owner = list(envelopes(messages))[place]
        if isinstance(owner, dict):
            owner[key] = value
        else:
            owner.append({"type": "new_kind", key: value} if place % 2 else {key: value})
        try:
            (case,) = read_dataset([{"messages": messages}])
        except OloproofError as error:
            assert str(error).startswith("row 1: ")
        else:
            assert "secret_call" in json.dumps(write_row(case)), messages
