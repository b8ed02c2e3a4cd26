"""Conversations that cannot begin, or that end before their script does."""

import threading

from model_server import played, refused

import oloproof


def test_a_session_needs_turns_or_a_user():
    with refused('has no "turns" for a session to play', exit_code=2):
        played(lambda text: "Ho", input={"goal": "A refund."})


def test_a_system_that_stops_with_nothing_recorded_is_missing(tmp_path):
    @oloproof.system()
    def stops(given):
        raise KeyError("no such order")

    result = oloproof.evaluate(
        system=stops,
        dataset=[{"turns": ["a"]}],
        evaluators=[oloproof.evaluators.Contains(criterion="good", text="Done")],
        stops_on=[KeyError],
        store=tmp_path,
    )
    assert "no such order" in result.cases()[0].error


def test_a_conversation_that_timed_out_is_asked_nothing_more():
    given_up = threading.Event()
    closed = threading.Event()
    asked = []

    class Session:
        def __enter__(self):
            return self

        def __exit__(self, *exception):
            closed.set()

        def ask(self, text):
            asked.append(text)
            given_up.wait(60)
            return "Ho"

    assert "timed out" in played(Session(), "a", "b", timeout=0.2, concurrency=2).error
    given_up.set()
    assert closed.wait(60)
    assert asked == ["a"]
