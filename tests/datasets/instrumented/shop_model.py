"""A scripted model on a loopback port, which speaks OpenAI's two APIs and Anthropic's.

Asked about an order, it hands off if it can, and calls `lookup` if it can. Then it answers
`ANSWER to` and the question. Every call costs 5 tokens in and 3 out.
"""

import http.server
import itertools
import json
import threading

ARGUMENTS = {"order": "17"}
_numbers = itertools.count(1)
_stored = {}


def _text(content):
    if isinstance(content, str):
        return content
    return "".join(part.get("text", "") for part in content or ())


def decide(messages, tools):
    """The name of the tool to call, or None, and the answer."""
    asked = [n for n, m in enumerate(messages) if m.get("role") == "user" and _text(m["content"])]
    question = _text(messages[asked[-1]]["content"])
    since = json.dumps(messages[asked[-1] + 1 :])
    names = [tool.get("function", tool)["name"] for tool in tools or ()]
    left = [name for name in sorted(names, reverse=True) if name not in since]
    return (left[0] if left and "order" in question else None), f"ANSWER to {question}"


def chat(request, number):
    tool, answer = decide(request["messages"], request.get("tools"))
    message = {"role": "assistant", "content": None if tool else answer}
    if tool:
        function = {"name": tool, "arguments": json.dumps(ARGUMENTS)}
        message["tool_calls"] = [{"id": f"call_{number}", "type": "function", "function": function}]
    choice = {"index": 0, "finish_reason": "tool_calls" if tool else "stop"}
    head = {"id": f"c{number}", "created": 1, "model": "m", "object": "chat.completion"}
    usage = {"prompt_tokens": 5, "completion_tokens": 3, "total_tokens": 8}
    if not request.get("stream"):
        return {**head, "choices": [{**choice, "message": message}], "usage": usage}
    head["object"] = "chat.completion.chunk"
    for call in message.get("tool_calls", ()):
        call["index"] = 0
    return [
        {**head, "choices": [{"index": 0, "delta": message, "finish_reason": None}]},
        {**head, "choices": [{**choice, "delta": {}}]},
        {**head, "choices": [], "usage": usage},
    ]


def responses(request, number):
    sent = request["input"]
    sent = [{"role": "user", "content": sent}] if isinstance(sent, str) else sent
    sent = _stored.get(request.get("previous_response_id"), []) + sent
    tool, answer = decide(sent, request.get("tools"))
    if tool:
        arguments = json.dumps(ARGUMENTS if tool == "lookup" else {})
        item = {"type": "function_call", "call_id": f"call_{number}", "name": tool}
        item["arguments"] = arguments
    else:
        text = {"type": "output_text", "text": answer, "annotations": []}
        item = {"type": "message", "role": "assistant", "content": [text]}
    thought = {"type": "summary_text", "text": "PRIVATE THOUGHT"}
    output = [
        {"type": "reasoning", "id": f"rs_{number}", "summary": [thought]},
        {**item, "id": f"item_{number}", "status": "completed"},
    ]
    _stored[f"resp_{number}"] = sent + output
    return {
        "id": f"resp_{number}",
        "object": "response",
        "created_at": 1,
        "model": "m",
        "status": "completed",
        "output": output,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": 5,
            "output_tokens": 3,
            "total_tokens": 8,
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        },
    }


def anthropic(request, number):
    tool, answer = decide(request["messages"], request.get("tools"))
    block = {"type": "text", "text": answer}
    if tool:
        block = {"type": "tool_use", "id": f"toolu_{number}", "name": tool, "input": ARGUMENTS}
    return {
        "id": f"msg_{number}",
        "type": "message",
        "role": "assistant",
        "model": "m",
        "content": [{"type": "thinking", "thinking": "PRIVATE THOUGHT", "signature": "s"}, block],
        "stop_reason": "tool_use" if tool else "end_turn",
        "usage": {"input_tokens": 5, "output_tokens": 3},
    }


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        apis = {"completions": chat, "responses": responses, "messages": anthropic}
        reply = apis[self.path.rpartition("/")[2]](request, next(_numbers))
        kind = "application/json"
        body = json.dumps(reply)
        if isinstance(reply, list):
            kind = "text/event-stream"
            body = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in reply) + "data: [DONE]\n\n"
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *arguments):
        pass


def serve():
    """Start the model, for the life of this process, and return its address."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"
