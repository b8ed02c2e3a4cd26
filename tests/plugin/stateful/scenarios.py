"""Stateful suites, each of which has gone wrong in some mode. Every third case has the bug."""

import os
import pathlib
import sqlite3
import time

import pytest

from oloproof import EndConversation
from oloproof.evaluators import Contains, EndState, ToolNotCalled, evaluator

ROWS = [
    {"id": f"c{n}", "turns": [f"hello {n}", f"refund {n}"], "expected": {"state": {"refunds": []}}}
    for n in range(6)
]
REFUNDS = set()
"""The application's memory, which a teardown cleans and a kill loses."""


def is_buggy(text):
    return text in ("refund 2", "refund 5")


def trip(suite, case_id):
    """Stop the process once in each suite, after some conversations have been played."""
    tripped = pathlib.Path(f"tripped-{suite}")
    if case_id == "c2" and os.environ.get("TRIP") and not tripped.exists():
        tripped.touch()
        time.sleep(0.1)  # The conversations that were played ahead reach the store.
        if os.environ["TRIP"] == "kill":
            os._exit(9)
        raise KeyboardInterrupt


class Refunder:
    def __init__(self, name):
        self.name = name

    def ask(self, text):
        if is_buggy(text):
            REFUNDS.add((self.name, text))
        return "right"


def no_refund(name):
    return evaluator("no_refund")(lambda s: (name, s.input["turns"][1]) not in REFUNDS)


class TestTeardown:
    @pytest.fixture
    def adapter(self, case):
        yield Refunder("teardown")
        REFUNDS.discard(("teardown", case.input["turns"][1]))

    @pytest.mark.oloproof(ROWS, name="teardown", evaluators=[no_refund("teardown")])
    def test_it(self, case):
        trip("teardown", case.id)
        assert ("teardown", case.input["turns"][1]) not in REFUNDS


class TestMemory:
    @pytest.fixture
    def adapter(self):
        return Refunder("memory")

    @pytest.mark.oloproof(ROWS, name="memory", evaluators=[])
    def test_it(self, case):
        trip("memory", case.id)
        assert ("memory", case.input["turns"][1]) not in REFUNDS


class Shop:
    def __init__(self, db):
        self.db = db
        db.execute("CREATE TABLE refunds (text)")

    def ask(self, text):
        if is_buggy(text):
            self.db.execute("INSERT INTO refunds VALUES (?)", [text])
        return "right"

    def end_state(self):
        return {"refunds": [text for (text,) in self.db.execute("SELECT * FROM refunds")]}


class TestEndState:
    @pytest.fixture
    def db(self, tmp_path):
        connection = sqlite3.connect(tmp_path / "shop.db")  # It works on one thread only.
        yield connection
        connection.close()

    @pytest.fixture
    def adapter(self, db):
        return Shop(db)

    @pytest.mark.oloproof(ROWS, name="database", evaluators=[EndState()], parallel_fixtures=["db"])
    def test_it(self, case, db):
        trip("database", case.id)
        assert db.execute("SELECT count(*) FROM refunds").fetchone() == (0,)


class HandingOff:
    def __init__(self):
        self.refunds = []

    def ask(self, text):
        if is_buggy(text):
            self.refunds.append(text)
            raise EndConversation
        return {"answer": "right", "tool_calls": []}

    async def end_state(self):
        return {"refunds": self.refunds}


HANDOFF = [EndState(), ToolNotCalled(name="refund")]


class TestHandoff:
    @pytest.fixture
    def adapter(self):
        return HandingOff()

    @pytest.mark.oloproof(ROWS, name="handoff", evaluators=HANDOFF)
    def test_it(self, case):
        trip("handoff", case.id)


def crashing():
    return lambda text: 1 / 0 if is_buggy(text) else "right"


GOOD = Contains(criterion="good", text="right")


class TestCrash:
    @pytest.fixture
    def adapter(self):
        return crashing()

    @pytest.mark.oloproof(ROWS, name="crash", evaluators=[GOOD])
    def test_it(self, case, output):
        trip("crash", "c2" if case.id == "c3" else "")
        assert output["answer"]


class TestSkip:
    @pytest.fixture
    def adapter(self):
        return Refunder("skip")

    @pytest.mark.oloproof(ROWS, name="skip", evaluators=[GOOD])
    def test_it(self, case):
        trip("skip", case.id)
        if is_buggy(case.input["turns"][1]):
            pytest.skip()


if pytest.version_tuple >= (9,):

    class TestSubtests:
        @pytest.fixture
        def adapter(self):
            return str.strip

        @pytest.mark.oloproof(ROWS, name="subtests", evaluators=[])
        def test_it(self, case, conversation, subtests):
            trip("subtests", "c2" if case.id == "c3" else "")
            for turn in conversation.turns:
                with subtests.test(turn=turn.index):
                    assert not is_buggy(turn.answer)


class TestMethod:
    @pytest.fixture
    def adapter(self):
        self.history = []

        def ask(text):
            self.history.append(text)
            time.sleep(0.005)
            return "right" if len(self.history) <= 2 and not is_buggy(text) else "wrong"

        return ask

    @pytest.mark.oloproof(ROWS, name="method", evaluators=[GOOD])
    def test_it(self, case):
        trip("method", case.id)
        assert self.history == case.input["turns"]


class TestPlugin:
    @pytest.fixture
    def adapter(self):
        return lambda text: "wrong" if is_buggy(text) else os.environ.get("TENANT", "none")

    @pytest.mark.usefixtures("tenant")
    @pytest.mark.oloproof(ROWS, name="plugin", evaluators=[GOOD])
    def test_it(self, case):
        trip("plugin", case.id)
