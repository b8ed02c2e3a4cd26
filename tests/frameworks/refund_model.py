"""A model that handles refunds, behind OpenAI's two APIs and Anthropic's, streamed or not.

It keeps nothing. What it says depends on the whole history that it is sent, so a session that
loses its history, or gets another's, gives a different transcript.
"""

import json
import re
import uuid

from model_server import Reply

INSTRUCTIONS = "You handle refunds. Check an order before you refund it."
DELEGATE = "ask_a_colleague"
USAGE = {"input_tokens": 30, "output_tokens": 7, "total_tokens": 37}


def think(said, tools):
    """The next text and call, given (role, text) pairs and the names of the tools on offer."""
    role, last = said[-1]
    asked = " ".join(text for role, text in said if role == "user")
    orders = re.findall(r"[AB]\d+", asked)
    if not any(role in ("system", "developer") and "refunds" in text for role, text in said):
        return "I have no instructions.", None
    if "transfer_to_refunds" in tools:
        return None, ("transfer_to_refunds", {})
    if DELEGATE in tools:
        return _delegate(said)
    if role == "tool" and "refundable" in last:
        if "true" in last.lower():
            return None, ("refund", {"order": orders[-1], "amount": 20})
        return f"{orders[-1]} cannot be refunded.", None
    if role == "tool" and "refunded" in last:
        if outputs := [name for name in tools if name in ("final_result", "Outcome")]:
            return None, (outputs[0], {"order": orders[-1], "amount": 20})
        return f"Refunded {orders[-1]}: 20 €.", None
    if role == "tool" and re.search("rejected|denied|not approved|error|is down|Wait", last):
        return f"I could not refund {orders[-1]}.", None
    if "Which" in last:
        results = sum(role == "tool" for role, _ in said)
        return f"We spoke of {' and '.join(orders)}, and I saw {results} results.", None
    if orders:
        return "Let me check.", ("check_order", {"order": orders[-1]})
    return "What is the order number?", None


def _delegate(said):
    """Pass the user's message on, once or twice, and then report what came back."""
    start = max(place for place, (role, _) in enumerate(said) if role == "user")
    asked = said[start][1]
    results = [text for role, text in said[start:] if role == "tool"]
    if len(results) < (2 if "twice" in asked else 1):
        return None, (DELEGATE, {"input": asked})
    return f"My colleague says: {results[-1]}", None


def answer(received):
    body = received.json
    if received.path.endswith("/responses"):
        return _responses(body)
    return _anthropic(body) if received.path.endswith("/messages") else _completions(body)


def _text(content):
    if isinstance(content, list):
        return "".join(_text(part.get("text") or part.get("content")) for part in content)
    return content or ""


def _pieces(text):
    return [text[start : start + 5] for start in range(0, len(text or ""), 5)]


def _id(prefix):
    return f"{prefix}_{uuid.uuid4().hex}"


def _stream(events, end=""):
    named = (
        (f"event: {event['type']}\n" if "type" in event else "") + f"data: {json.dumps(event)}\n\n"
        for event in events
    )
    return Reply(("".join(named) + end).encode(), headers={"Content-Type": "text/event-stream"})


def _completions(body):
    messages = body["messages"]
    called = [call["id"] for message in messages for call in message.get("tool_calls") or ()]
    answered = [message["tool_call_id"] for message in messages if message["role"] == "tool"]
    if called != answered:
        return Reply({"error": {"message": "each tool call needs its result"}}, 400)
    said = [(message["role"], _text(message.get("content"))) for message in messages]
    text, call = think(said, [tool["function"]["name"] for tool in body.get("tools") or ()])
    if "response_format" in body and text and text.startswith("Refunded"):
        text = json.dumps({"order": text.split()[1].rstrip(":"), "amount": 20})
    usage = {"prompt_tokens": 30, "completion_tokens": 7, "total_tokens": 37}
    about = {"id": _id("chatcmpl"), "created": 1790000000, "model": body["model"]}
    reason = "tool_calls" if call else "stop"
    made = {"id": _id("call"), "type": "function"}
    if not body.get("stream"):
        message = {"role": "assistant", "content": text}
        if call:
            function = {"name": call[0], "arguments": json.dumps(call[1])}
            message["tool_calls"] = [{**made, "function": function}]
        choices = [{"index": 0, "message": message, "finish_reason": reason}]
        return Reply({**about, "object": "chat.completion", "choices": choices, "usage": usage})
    deltas = [{"role": "assistant"}, *({"content": piece} for piece in _pieces(text))]
    if call:
        deltas.append({"tool_calls": [{"index": 0, **made, "function": {"name": call[0]}}]})
        for piece in _pieces(json.dumps(call[1])):
            deltas.append({"tool_calls": [{"index": 0, "function": {"arguments": piece}}]})
    about["object"] = "chat.completion.chunk"
    chunks = [{**about, "choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    chunks.append({**about, "choices": [{"index": 0, "delta": {}, "finish_reason": reason}]})
    return _stream([*chunks, {**about, "choices": [], "usage": usage}], "data: [DONE]\n\n")


def _responses(body):
    said = [("system", body.get("instructions") or "")]
    for item in body["input"]:
        if item.get("type") == "function_call_output":
            said.append(("tool", _text(item["output"])))
        elif "role" in item:
            said.append((item["role"], _text(item["content"])))
    text, call = think(said, [tool["name"] for tool in body.get("tools") or ()])
    output = []
    if text:
        content = [{"type": "output_text", "text": text, "annotations": []}]
        output.append({"type": "message", "role": "assistant", "content": content})
    if call:
        made = {"call_id": _id("call"), "name": call[0], "arguments": json.dumps(call[1])}
        output.append({"type": "function_call", **made})
    output = [{"id": _id("item"), "status": "completed", **item} for item in output]
    details = {
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
    response = {
        "id": _id("resp"),
        "object": "response",
        "created_at": 1790000000,
        "model": body["model"],
        "status": "completed",
        "output": output,
        "usage": USAGE | details,
    }
    if not body.get("stream"):
        return Reply(response)
    begun = {**response, "status": "in_progress", "output": [], "usage": None}
    events = [{"type": "response.created", "response": begun}]
    for index, item in enumerate(output):
        place = {"output_index": index, "item_id": item["id"], "content_index": 0}
        empty = {"content": []} if item["type"] == "message" else {"arguments": ""}
        events.append({"type": "response.output_item.added", **place, "item": item | empty})
        if item["type"] == "message":
            part = {**item["content"][0], "text": ""}
            events.append({"type": "response.content_part.added", **place, "part": part})
            kind = "response.output_text.delta"
        else:
            kind = "response.function_call_arguments.delta"
        for piece in _pieces(item.get("arguments", text)):
            events.append({"type": kind, **place, "delta": piece, "logprobs": []})
        events.append({"type": "response.output_item.done", **place, "item": item})
    events.append({"type": "response.completed", "response": response})
    return _stream({**event, "sequence_number": n} for n, event in enumerate(events))


def _anthropic(body):
    said = [("system", body["system"])]
    for message in body["messages"]:
        is_result = "tool_use_id" in json.dumps(message["content"])
        said.append(("tool" if is_result else message["role"], _text(message["content"])))
    text, call = think(said, [])
    content = [{"type": "thinking", "thinking": "Order 999?", "signature": "x"}]
    content.append({"type": "text", "text": text})
    if call:
        content.append({"type": "tool_use", "id": _id("toolu"), "name": call[0], "input": call[1]})
    ending = {"stop_reason": "tool_use" if call else "end_turn", "stop_sequence": None}
    usage = {"input_tokens": 10, "cache_read_input_tokens": 20, "output_tokens": 7}
    message = {"id": _id("msg"), "type": "message", "role": "assistant", "model": body["model"]}
    if not body.get("stream"):
        return Reply({**message, **ending, "content": content, "usage": usage})
    begun = {**message, "content": [], "usage": usage | {"output_tokens": 1}}
    events = [{"type": "message_start", "message": begun}, {"type": "ping"}]
    for index, block in enumerate(content):
        key = {"thinking": "thinking", "text": "text", "tool_use": "input"}[block["type"]]
        empty = block | {key: {} if key == "input" else ""}
        events.append({"type": "content_block_start", "index": index, "content_block": empty})
        for piece in _pieces(json.dumps(block[key]) if key == "input" else block[key]):
            delta = {"type": f"{key}_delta", key: piece}
            if key == "input":
                delta = {"type": "input_json_delta", "partial_json": piece}
            events.append({"type": "content_block_delta", "index": index, "delta": delta})
        events.append({"type": "content_block_stop", "index": index})
    events.append({"type": "message_delta", "delta": ending, "usage": {"output_tokens": 7}})
    return _stream([*events, {"type": "message_stop"}])
