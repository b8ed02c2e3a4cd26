"""Plugins read further kinds of reply, by the protocol that our own readers have."""

import dataclasses
from types import SimpleNamespace

import pytest

import oloproof

SAID = {"role": "assistant", "content": "Hi."}


@dataclasses.dataclass
class Said:
    words: str
    used: list


class SaidReader:
    def claims(self, reply):
        return isinstance(reply, Said)

    def read(self, reply):
        return {"answer": reply.words, "tool_calls": [{"name": name} for name in reply.used]}


class Greedy(SaidReader):
    def claims(self, reply):
        return True


@pytest.fixture
def case_for(tmp_path):
    def case_for(session, readers=(), **given):
        return oloproof.evaluate(
            system=lambda: session,
            dataset=[{"input": {"turns": ["Hi"], **given}}],
            evaluators=["conversation_completed"],
            reply_readers=readers,
            store=tmp_path,
        ).cases()[0]

    return case_for


@pytest.mark.parametrize(
    "reply",
    [
        Said("Paid.", ["pay"]),
        {"answer": Said("Paid.", ["pay"])},
        iter([Said("Pa", ["pay"]), Said("id.", [])]),
    ],
)
def test_a_plugins_reader_reads_a_reply_an_answer_and_a_chunk(reply, case_for):
    (turn,) = case_for(lambda text: reply, [SaidReader()]).conversation.turns
    assert (turn.answer, [call.name for call in turn.calls]) == ("Paid.", ["pay"])


@pytest.mark.parametrize(
    ("reply", "readers", "problem"),
    [
        (Said("a", []), [SaidReader(), Greedy()], "SaidReader and Greedy both claim"),
        ([SAID], [Greedy()], "Greedy and MessagesReader both claim"),
        (3, [Greedy()], r"Greedy failed in read\(\): AttributeError"),
        (Said(object(), []), [SaidReader()], r"what SaidReader.read\(\) gave"),
    ],
)
def test_two_claims_and_a_readers_own_faults_stop_the_run(reply, readers, problem, case_for):
    with pytest.raises(oloproof.SystemContractError, match=problem):
        case_for(lambda text: reply, readers)


@pytest.mark.parametrize(
    ("reply", "reported"),
    [
        ("Hi.", False),
        ({"answer": "Hi."}, False),
        (iter(["Hi."]), False),
        ({"answer": iter(["Hi."])}, False),
        ({"answer": "Hi.", "tool_calls": None}, False),
        ({"answer": "Hi.", "tool_calls": []}, True),
        (iter(["Hi.", {"tool_calls": []}]), True),
        ({"answer": iter(["Hi."]), "tool_calls": []}, True),
        (SAID, False),
        (SimpleNamespace(type="ai", content="Hi.", additional_kwargs={}), False),
        ([SAID], True),
        ({"choices": [{"message": SAID}]}, True),
    ],
)
def test_calls_are_reported_only_by_a_form_that_lists_them(reply, reported, case_for):
    assert case_for(lambda text: reply).conversation.calls_reported == reported


@pytest.mark.parametrize("reply", [{"answer": "Sorry."}, {"messages": [SAID]}])
def test_an_error_beside_a_reply_makes_the_case_missing(reply, case_for):
    assert "it crashed" in case_for(lambda text: {**reply, "error": "it crashed"}).error
    assert case_for(lambda text: {**reply, "error": None}).error is None


def refund(order):
    pass


SCHEMA = {"type": "object", "properties": {"order": {"type": "string"}}}


@pytest.mark.parametrize(
    ("tools", "known"),
    [
        (["refund"], {"refund": None}),
        ([refund], {"refund": None}),
        ({"refund": SCHEMA}, {"refund": SCHEMA}),
        (
            [{"type": "function", "function": {"name": "refund", "parameters": SCHEMA}}],
            {"refund": SCHEMA},
        ),
        ([{"name": "refund", "input_schema": SCHEMA}], {"refund": SCHEMA}),
        (["refund", {"type": "web_search"}], None),
    ],
)
def test_a_session_may_say_what_the_assistant_had(tools, known, case_for):
    class Session:
        def ask(self, text):
            return "Hi."

        def describe_assistant(self):
            return {"tools": tools, "instructions": "Be kind."}

    conversation = case_for(Session()).conversation
    assert (conversation.tools, conversation.instructions) == (known, "Be kind.")


@pytest.mark.parametrize(
    "description", [["refund"], {"tool": ["refund"]}, {"tools": "refund"}, {"instructions": ["Hi"]}]
)
def test_a_description_that_cannot_be_read_stops_the_run(description, case_for):
    session = SimpleNamespace(ask=str, describe_assistant=lambda: description)
    with pytest.raises(oloproof.SystemContractError, match=r"describe_assistant\(\): .*found"):
        case_for(session)


@pytest.mark.parametrize(
    "given",
    [
        {"turns": ["Hi", "Is this damaged?\n[image_url]"]},
        {
            "history": [
                {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a"}}]}
            ]
        },
    ],
)
def test_the_placeholder_of_an_image_is_never_sent(given, case_for):
    sent = []
    assert "an image" in case_for(sent.append, **given).error
    assert not sent
