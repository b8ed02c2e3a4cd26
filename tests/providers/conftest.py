import pytest
from model_server import server  # noqa: F401

from oloproof.evaluators import RubricJudge, Subject
from oloproof.providers import Models
from oloproof.providers.connection import Connection


@pytest.fixture
def models():
    models = Models()
    yield models
    models.close()


@pytest.fixture
def ask(server, models):  # noqa: F811
    """Judge one output through the loopback server."""

    def ask(output="hello", *, models=models, **settings):
        settings = {"model": "m", "base_url": server.url, "rubric_text": "Kind?", **settings}
        judge = RubricJudge(criterion="kind", **settings)._bind(models)
        return judge.evaluate(Subject(input="hi", output=output))

    return ask


@pytest.fixture
def waits(monkeypatch):
    """The back-offs that were asked for, none of them slept."""
    asked = []
    monkeypatch.setattr(Connection, "_hold", lambda self, seconds: asked.append(seconds))
    monkeypatch.setattr("oloproof.providers.connection.FIRST_DELAY", 0.5)
    return asked
