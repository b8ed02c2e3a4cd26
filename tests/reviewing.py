"""`oloproof review --web`, started in this process, and a log for it to show."""

import json
import threading
from pathlib import Path

import pytest
import requests

from oloproof.labelling.server import ReviewServer


class Client:
    """Makes the requests that the page makes."""

    def __init__(self, server):
        self.base, _, self.token = getattr(server, "address", server).partition("/?token=")

    def send(self, path, body=None, headers=None, **query):
        with requests.Session() as session:
            session.trust_env = False
            return session.request(
                "GET" if body is None else "POST",
                self.base + path,
                params={"token": self.token, **query},
                json=body,
                headers=headers,
                timeout=60,
            )

    @property
    def ids(self):
        return self.send("/progress").json()["ids"]

    def question(self, label_id):
        return self.send("/question", id=label_id).json()

    def label(self, label_id, label, note=None, turn=None, **options):
        body = {"id": label_id, "label": label, "note": note, "turn": turn}
        return self.send("/label", body, **options)

    def everything(self):
        questions = [self.send("/question", id=one).text for one in self.ids]
        return "\n".join([self.send("/").text, self.send("/progress").text, *questions])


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
