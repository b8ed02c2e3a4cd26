"""A conversation gives the same turns and verdicts, live or recorded, in any form."""

import csv
import json
import random
from typing import NamedTuple

import pytest
from commands import cli  # noqa: F401

import oloproof
from oloproof.evaluators import Contains, NoToolError, ToolCalled, ToolNotCalled

WORDS = ["Hello.", "It has shipped.", "Un café, 你好", 'Say "no" {twice}', "One.\n\nTwo.", "a\nb"]
CONVERSATIONS = 25


class Call(NamedTuple):
    id: str
    name: str
    arguments: dict
    result: str
    failed: bool


class Step(NamedTuple):
    """One response of the model's. The last of a turn has text and no calls."""

    text: str | None
    calls: list[Call]


def conversation(number):
    """Pairs of what the user asked and the steps that answered it."""
    draw = random.Random(number)

    def call():
        arguments = {"order": draw.choice(WORDS), "n": draw.randrange(3)}
        name = draw.choice(["look_up", "refund"])
        return Call(
            f"c{draw.getrandbits(40)}", name, arguments, draw.choice(WORDS), draw.random() < 0.2
        )

    def steps():
        acting = [
            Step(draw.choice([None, *WORDS]), [call() for _ in range(draw.randint(1, 3))])
            for _ in range(draw.randrange(3))
        ]
        return [*acting, Step(draw.choice(WORDS), [])]

    return [(f"Question {number}.{turn}", steps()) for turn in range(draw.randint(1, 3))]


def texts(step, make):
    return [] if step.text is None else [make(step.text)]


# Each of these writes one step as a vendor's messages.


def openai_call(call):
    function = {"name": call.name, "arguments": json.dumps(call.arguments)}
    return {"id": call.id, "type": "function", "function": function}


def openai(step):
    yield {
        "role": "assistant",
        "content": step.text,
        "tool_calls": list(map(openai_call, step.calls)),
    }
    for call in reversed(step.calls):
        yield {
            "role": "tool",
            "tool_call_id": call.id,
            "content": call.result,
            "is_error": call.failed,
        }


def responses(step):
    content = texts(step, lambda text: {"type": "output_text", "text": text})
    yield from ({"type": "message", "role": "assistant", "content": [part]} for part in content)
    for call in step.calls:
        yield {"type": "function_call", "call_id": call.id, **openai_call(call)["function"]}
    for call in step.calls:
        status = "incomplete" if call.failed else "completed"
        yield {
            "type": "function_call_output",
            "call_id": call.id,
            "output": call.result,
            "status": status,
        }


def anthropic(step):
    uses = [
        {"type": "tool_use", "id": c.id, "name": c.name, "input": c.arguments} for c in step.calls
    ]
    yield {
        "role": "assistant",
        "content": texts(step, lambda text: {"type": "text", "text": text}) + uses,
    }
    results = [
        {"type": "tool_result", "tool_use_id": c.id, "content": c.result, "is_error": c.failed}
        for c in step.calls
    ]
    if results:
        yield {"role": "user", "content": results}


def bedrock(step):
    uses = [
        {"toolUse": {"toolUseId": c.id, "name": c.name, "input": c.arguments}} for c in step.calls
    ]
    yield {"role": "assistant", "content": texts(step, lambda text: {"text": text}) + uses}
    for call in step.calls:
        result = {"toolUseId": call.id, "content": [{"text": call.result}]}
        status = "error" if call.failed else "success"
        yield {"role": "user", "content": [{"toolResult": {**result, "status": status}}]}


def gemini(step):
    """Its calls have no ids, so each result goes to the oldest call of its name."""
    calls = [{"functionCall": {"name": c.name, "args": c.arguments}} for c in step.calls]
    yield {"role": "model", "parts": texts(step, lambda text: {"text": text}) + calls}
    for call in step.calls:
        response = {"error" if call.failed else "output": call.result}
        yield {
            "role": "user",
            "parts": [{"functionResponse": {"name": call.name, "response": response}}],
        }


def langchain(step):
    calls = [{"id": c.id, "name": c.name, "args": c.arguments} for c in step.calls]
    yield {"type": "ai", "data": {"content": step.text or "", "tool_calls": calls}}
    for call in step.calls:
        status = "error" if call.failed else "success"
        yield {
            "type": "tool",
            "data": {"content": call.result, "tool_call_id": call.id, "status": status},
        }


def sharegpt(step):
    yield from texts(step, lambda text: {"from": "gpt", "value": text})
    for call in step.calls:
        yield {"from": "function_call", "value": json.dumps(openai_call(call)["function"])}
        yield {"from": "observation", "value": call.result, "error": call.failed}


def pydantic_ai(step):
    parts = texts(step, lambda text: {"part_kind": "text", "content": text})
    results = []
    for call in step.calls:
        known = {"tool_name": call.name, "tool_call_id": call.id}
        parts.append({"part_kind": "tool-call", "args": call.arguments, **known})
        outcome = "failed" if call.failed else "success"
        results.append(
            {"part_kind": "tool-return", "content": call.result, "outcome": outcome, **known}
        )
    yield {"kind": "response", "parts": parts}
    yield {"kind": "request", "parts": results}


def vercel(step):
    parts = [{"type": "step-start"}, *texts(step, lambda text: {"type": "text", "text": text})]
    for call in step.calls:
        outcome = {"state": "output-available", "output": call.result}
        if call.failed:
            outcome = {"state": "output-error", "errorText": call.result}
        parts.append(
            {"type": f"tool-{call.name}", "toolCallId": call.id, "input": call.arguments, **outcome}
        )
    yield {"role": "assistant", "parts": parts}


def opentelemetry(step):
    parts = texts(step, lambda text: {"type": "text", "content": text})
    parts += [
        {"type": "tool_call", "id": c.id, "name": c.name, "arguments": c.arguments}
        for c in step.calls
    ]
    yield {"role": "assistant", "parts": parts}
    for call in step.calls:
        result = {"type": "tool_call_response", "id": call.id, "response": call.result}
        yield {"role": "tool", "parts": [{**result, "is_error": call.failed}]}


FORMS = [
    openai,
    responses,
    anthropic,
    bedrock,
    gemini,
    langchain,
    sharegpt,
    pydantic_ai,
    vercel,
    opentelemetry,
]


def messages(form, steps):
    return [message for step in steps for message in form(step)]


def log(form, turns):
    return [
        message
        for asked, steps in turns
        for message in [{"role": "user", "content": asked}, *messages(form, steps)]
    ]


def own_call(call):
    return {
        "name": call.name,
        "arguments": call.arguments,
        "result": call.result,
        "error": call.failed,
    }


def pieces(text, draw):
    size = draw.randint(1, 6)
    return [text[start : start + size] for start in range(0, len(text or ""), size)]


def own_stream(steps, draw):
    gap = ""
    for step in steps:
        if step.text is not None:
            yield from pieces(gap + step.text, draw)
            gap = "\n\n"
        yield {"tool_calls": list(map(own_call, step.calls))}
    if draw.random() < 0.5:
        yield {"answer": "\n\n".join(step.text for step in steps if step.text)}


def completion_stream(steps, draw):
    """A tool loop that passes the model's chunks on, and reports each call once it has run it."""
    for number, step in enumerate(steps):
        deltas = [{"content": piece} for piece in pieces(step.text, draw)]
        for index, call in enumerate(step.calls):
            deltas.append(
                {"tool_calls": [{"index": index, "id": call.id, "function": {"name": call.name}}]}
            )
            for piece in pieces(json.dumps(call.arguments), draw):
                deltas.append({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
        yield from ({"id": str(number), "choices": [{"delta": delta}]} for delta in deltas)
        yield {"id": str(number), "choices": [{"delta": {}, "finish_reason": "stop"}]}
        yield {"tool_calls": list(map(own_call, step.calls))}


def trace(number, turns):
    """OpenTelemetry's spans: one for each turn, and in it one for each request and each tool."""
    sent = []
    spans = []

    def span(trace_id, parent, failed=False, **attributes):
        attributes = {f"gen_ai.{key.replace('_', '.')}": value for key, value in attributes.items()}
        attributes["gen_ai.conversation.id"] = str(number)
        time = len(spans) * 10
        spans.append(
            {
                "traceId": trace_id,
                "spanId": f"{len(spans) + 1:016x}",
                "parentSpanId": parent,
                "name": "step",
                "startTimeUnixNano": str(time + 1),
                "endTimeUnixNano": str(time + (5 if parent else 10**4)),
                "attributes": [
                    {"key": k, "value": {"stringValue": v}} for k, v in attributes.items()
                ],
                "status": {"code": 2} if failed else {},
            }
        )
        return spans[-1]["spanId"]

    for turn, (asked, steps) in enumerate(turns):
        trace_id = f"{number + 1:016x}{turn:016x}"
        root = span(trace_id, "", operation_name="invoke_agent")
        sent.append({"role": "user", "parts": [{"type": "text", "content": asked}]})
        for step in steps:
            said, *results = opentelemetry(step)
            both = {"input_messages": json.dumps(sent), "output_messages": json.dumps([said])}
            span(trace_id, root, operation_name="chat", **both)
            for call in step.calls:
                about = {"tool_name": call.name, "tool_call_id": call.id}
                span(trace_id, root, call.failed, operation_name="execute_tool", **about)
            sent += [said, *results]
    return {"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}


# Each of these writes one turn as the rows of a table.


def status(call):
    return "error" if call.failed else "ok"


def row_for_each_message(asked, steps):
    yield {"role": "user", "content": asked}
    for step in steps:
        calls = json.dumps(list(map(openai_call, step.calls)))
        yield {"role": "assistant", "content": step.text, "tool_calls": calls}
        for call in reversed(step.calls):
            outcome = {"content": call.result, "tool_status": status(call)}
            yield {"role": "tool", "tool_call_id": call.id, **outcome}


def row_for_each_call(asked, steps):
    """A tool's row is both the call and its result, and the columns have other names than ours."""
    yield {"speaker": "customer", "text": asked}
    for step in steps:
        yield from texts(step, lambda text: {"speaker": "bot", "text": text})
        for call in step.calls:
            outcome = {"tool_output": call.result, "tool_error": call.failed}
            arguments = json.dumps(call.arguments)
            yield {"speaker": "tool", "tool": call.name, "tool_args": arguments, **outcome}


def row_for_each_turn(asked, steps):
    acting, answering = calls_first(steps)
    calls = json.dumps(list(map(own_call, acting.calls)))
    yield {"user": asked, "assistant": answering.text, "tool_calls": calls}


def calls_first(steps):
    """All that one row can hold of a turn: every call and every word, but not how they mingle."""
    calls = [call for step in steps for call in step.calls]
    return [Step(None, calls), Step("\n\n".join(step.text for step in steps if step.text), [])]


def write_table(path, rows_of):
    """The rows are shuffled, so only their ids and numbers say what belongs where."""
    rows = []
    for number, turns in enumerate(ALL):
        own = [row for asked, steps in turns for row in rows_of(asked, steps)]
        rows += ({"conversation_id": number, "turn": n, **row} for n, row in enumerate(own, 1))
    random.Random(0).shuffle(rows)
    columns = list(dict.fromkeys(column for row in rows for column in row))
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        writer.writerows(rows)
    return path


ALL = [conversation(number) for number in range(CONVERSATIONS)]


def expected_turns(turns):
    """Each turn as pairs of some calls and what was said after them."""
    for asked, steps in turns:
        pairs, calls = [], []
        for step in steps:
            if step.text is not None:
                pairs.append((calls, step.text))
                calls = []
            calls += [(c.name, c.arguments, c.result, status(c)) for c in step.calls]
        yield asked, pairs


def expected_verdicts(turns):
    calls = [call for _, steps in turns for step in steps for call in step.calls]
    refunds = [call for call in calls if call.name == "refund"]
    return {
        "refunded": any(not call.failed for call in refunds),
        "never_tried": not refunds,
        "no_error": not any(call.failed for call in calls),
        "shipped": any("shipped" in (step.text or "") for step in turns[-1][1]),
    }


def plain(call):
    result = call["result"]
    if isinstance(result, dict):  # Gemini wants an object around it.
        (result,) = result.values()
    return call["name"], call["arguments"], result, call["status"]


def check(tmp_path, system, dataset, conversations=ALL):
    evaluators = [
        ToolCalled(criterion="refunded", name="refund"),
        ToolNotCalled(criterion="never_tried", name="refund"),
        NoToolError(criterion="no_error"),
        Contains(criterion="shipped", text="shipped"),
    ]
    result = oloproof.evaluate(
        system=system, dataset=dataset, evaluators=evaluators, store=tmp_path
    )
    cases = {case.conversation.turns[0].asked: case for case in result.cases()}
    assert len(cases) == len(conversations)
    for turns in conversations:
        case = cases[turns[0][0]]
        found = [
            (turn.asked, [(list(map(plain, calls)), text) for calls, text in turn.in_order()])
            for turn in case.conversation.turns
        ]
        assert found == list(expected_turns(turns))
        verdicts = {name: one.outcome.passed for name, one in case.judgments.items()}
        assert verdicts == expected_verdicts(turns)


def check_live(tmp_path, reply):
    steps = {asked: steps for turns in ALL for asked, steps in turns}
    rows = [{"turns": [asked for asked, _ in turns]} for turns in ALL]
    check(tmp_path, lambda: lambda asked: reply(steps[asked]), rows)


@pytest.mark.parametrize("form", FORMS)
def test_a_log(form, tmp_path):
    check(tmp_path, None, [{"messages": log(form, turns)} for turns in ALL])


@pytest.mark.parametrize("form", FORMS)
def test_a_live_reply(form, tmp_path):
    check_live(tmp_path, lambda steps: messages(form, steps))


@pytest.mark.parametrize("stream", [own_stream, completion_stream])
def test_a_stream(stream, tmp_path):
    draw = random.Random(0)
    check_live(tmp_path, lambda steps: stream(steps, draw))


def test_a_trace(tmp_path):
    check(tmp_path, None, [trace(number, turns) for number, turns in enumerate(ALL)])


@pytest.mark.parametrize("rows_of", [row_for_each_message, row_for_each_call])
def test_a_table_of_messages(rows_of, tmp_path):
    check(tmp_path, None, write_table(tmp_path / "log.csv", rows_of))


def test_a_table_of_turns(tmp_path):
    held = [[(asked, calls_first(steps)) for asked, steps in turns] for turns in ALL]
    check(tmp_path, None, write_table(tmp_path / "log.csv", row_for_each_turn), held)


def test_a_native_row_that_we_wrote(cli, tmp_path):  # noqa: F811
    source, written = tmp_path / "log.json", tmp_path / "cases.jsonl"
    source.write_text(json.dumps([{"messages": log(openai, turns)} for turns in ALL]))
    assert cli(["dataset", str(source), "--output", str(written)]).code == 0
    check(tmp_path, None, written)


@pytest.mark.parametrize("form", FORMS)
def test_a_damaged_log_is_read_or_refused_and_never_a_traceback(form):
    def places(data):
        keys = data if isinstance(data, dict) else range(len(data))
        for key in keys:
            yield data, key
            if isinstance(data[key], dict | list):
                yield from places(data[key])

    draw = random.Random(0)
    refusals = 0
    for _ in range(60):
        damaged = json.loads(json.dumps(log(form, ALL[1])))
        holder, key = draw.choice(list(places(damaged)))
        holder[key] = draw.choice([None, 1, "x", [], {}, [1], {"a": 1}])
        try:
            oloproof.read_dataset([{"messages": damaged}])
        except oloproof.OloproofError:
            refusals += 1
    assert refusals > 10
