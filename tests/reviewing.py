"""`oloproof review --web`, started in this process, and a log for it to show."""

import json
import threading
from pathlib import Path

import pytest

from oloproof.labelling.sitting import ReviewServer


def chat(name, *texts, **more):
    roles = ["user", "assistant"] * len(texts)
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return {"id": name, "messages": messages, **more}


def write_log(rows=5):
    if isinstance(rows, int):
        rows = [chat(f"c{n}", f"Order {n}?", "Shipped.", "When?", "Friday.") for n in range(rows)]
    Path("log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


@pytest.fixture
def serve(cli, monkeypatch):
    """Runs the command, and gives its server, which goes on answering from a thread."""
    started = []
    serve_here = ReviewServer.serve

    def in_a_thread(server):
        server.thread = threading.Thread(target=serve_here, args=[server], daemon=True)
        server.thread.start()
        started.append(server)

    def start(arguments="log.jsonl", by="model"):
        done = cli(f"review {arguments} --web --by {by}")
        assert done.code == 0, done.err
        assert started[-1].address in done.out.split()
        return started[-1]

    monkeypatch.setattr(ReviewServer, "serve", in_a_thread)
    yield start
    for server in started:
        server.stop()
        server.thread.join()


@pytest.fixture
def listed(cli):
    """Gives some fields of every stored label."""

    def fields(*names):
        return [tuple(row[name] for name in names) for row in cli("labels list --json").data]

    return fields
