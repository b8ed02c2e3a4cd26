"""A real HTTP server on loopback that stands in for a model provider.

Import the `server` fixture, or use `with ModelServer() as server`. `server.script(a, b)` answers
with a, then with b for ever. An answer is a `Reply`, or a function of the `Received` request.
"""

import json
import os
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import oloproof


@dataclass
class Reply:
    body: object = b""
    status: int = 200
    headers: dict = field(default_factory=dict)
    fault: str | None = None
    """`hang`, `hang up`, `drip headers`, `drip body`, `split body`, `stall body` or `cut body`."""


@dataclass
class Received:
    path: str
    headers: object
    raw: bytes
    at: float
    client_port: int

    @property
    def json(self):
        return json.loads(self.raw)


def verdict(passed=True, rationale="because"):
    return json.dumps({"rationale": rationale, "pass": passed}, ensure_ascii=False)


def chat(content, finish_reason="stop", usage=None, **message):
    """An OpenAI-shaped 200."""
    message = {"role": "assistant", "content": content, **message}
    usage = {"prompt_tokens": 100, "completion_tokens": 10} if usage is None else usage
    return Reply(
        {"choices": [{"finish_reason": finish_reason, "message": message}], "usage": usage}
    )


def claude(content, stop_reason="end_turn", **fields):
    """An Anthropic-shaped 200."""
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return Reply({"type": "message", "content": blocks, "stop_reason": stop_reason, **fields})


def response(text, **fields):
    """A 200 of OpenAI's Responses API."""
    content = [{"type": "output_text", "text": text}]
    output = [{"type": "reasoning"}, {"type": "message", "role": "assistant", "content": content}]
    usage = {"input_tokens": 100, "output_tokens": 10}
    body = {"object": "response", "status": "completed", "output": output, "usage": usage}
    return Reply(body | fields)


def responses_only(reply):
    """Answers as OpenAI does for a model that Chat Completions does not serve."""
    refusal = "This model is only supported in v1/responses and not in v1/chat/completions."
    return lambda sent: reply if sent.path.endswith("/responses") else error(404, refusal)


def sse(*events):
    """A stream of server-sent events. Each is its data, or a pair of its name and data."""
    text = ""
    for event in events:
        name, data = event if isinstance(event, tuple) else (None, event)
        text += f"event: {name}\n" if name else ""
        text += f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n"
    return Reply(text.encode(), headers={"Content-Type": "text/event-stream; charset=utf-8"})


def error(status, message="no", headers=None, **fields):
    return Reply({"error": {"message": message, **fields}}, status, headers or {})


class ModelServer(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.origin = f"http://127.0.0.1:{self.server_port}"
        self.url = f"{self.origin}/v1"
        self.requests = []
        self.arrived = threading.Semaphore(0)
        self.closing = threading.Event()
        self._lock = threading.Lock()
        self.script(chat(verdict()))

    def script(self, *answers):
        self._answers = list(answers)

    def answer(self, received):
        with self._lock:
            self.requests.append(received)
            answer = self._answers.pop(0) if len(self._answers) > 1 else self._answers[0]
        self.arrived.release()
        return answer(received) if callable(answer) else answer

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError):  # Clients that give up are the point of some tests.
            super().handle()

    def do_POST(self):
        raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        received = Received(self.path, self.headers, raw, time.monotonic(), self.client_address[1])
        reply = self.server.answer(received)
        body = reply.body
        if not isinstance(body, bytes):
            body = json.dumps(body, ensure_ascii=False).encode(errors="backslashreplace")
        headers = {"Content-Type": "application/json", "Content-Length": len(body), **reply.headers}
        lines = [f"HTTP/1.1 {reply.status} X", *(f"{k}: {v}" for k, v in headers.items()), "", ""]
        head = "\r\n".join(lines).encode()
        whole = head + body
        at_once = {None: len(whole), "hang": 0, "hang up": 0, "drip headers": 1}
        sent = at_once.get(reply.fault, len(head) + 5)
        self.close_connection = reply.fault is not None
        self.wfile.write(whole[:sent])
        if reply.fault in ("hang", "stall body"):
            self.server.closing.wait()
        if reply.fault in ("drip headers", "drip body", "split body"):
            for position in range(sent, len(whole)):
                if self.server.closing.wait(0.001 if reply.fault == "split body" else 0.03):
                    break
                self.wfile.write(whole[position : position + 1])

    do_GET = do_POST

    def log_message(self, *arguments):
        pass


def played(session, *turns, **options):
    """The one case of a run that plays these turns, or `input`, against a session."""
    row = {"input": options.pop("input", {"turns": list(turns)})}
    with tempfile.TemporaryDirectory() as store:
        result = oloproof.evaluate(
            system=lambda: session,
            dataset=[row],
            evaluators=["conversation_completed"],
            store=store,
            **options,
        )
        (case,) = result.cases()
    return case


def cause_of(session):
    """Why a session's first turn leaves its case missing."""
    return played(session, "x").error


@contextmanager
def refused(match=None, exit_code=4):
    """Expects an error for the user, by default one about the set-up."""
    with pytest.raises(oloproof.OloproofError, match=match) as caught:
        yield caught
    assert caught.value.exit_code == exit_code


@pytest.fixture
def server(monkeypatch):
    """A `ModelServer`, with short back-offs and none of the developer's own keys or URLs."""
    for name in list(os.environ):
        ours = name.startswith(("OPENAI_", "ANTHROPIC_", "OLOPROOF_JUDGE_"))
        if ours or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setattr("oloproof.providers.connection.FIRST_DELAY", 0.002)
    with ModelServer() as running:
        yield running
