"""What a session or an `@system` may return. tests/frameworks has the real frameworks' objects."""

import dataclasses
import datetime
import decimal
import enum
import inspect
import itertools
import json
import subprocess
import sys
import uuid
from types import SimpleNamespace
from typing import NamedTuple

import numpy
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oloproof import EndConversation, SystemContractError, current_case, system
from oloproof.model.case import Case
from oloproof.model.errors import Unavailable
from oloproof.systems.play import Play, Script
from oloproof.systems.waiter import Waiter


def played(session):
    """The recording of one turn. What made it missing is raised."""
    with Waiter() as wait:
        play = Play(Case(id="a", input={"turns": ["Refund A1."]}), Script(), wait)
        recording = play.run(session)
    if play.exception:
        raise play.exception
    return recording


def turn_for(reply):
    return played(lambda text: reply).conversation.turns[0]


def output_for(output):
    return played(system()(lambda given: output)).output


def opening_for(reply):
    session = SimpleNamespace(start_conversation=lambda history: reply, ask=lambda text: "Ho")
    return played(session).conversation.history


async def later(chunks):
    for chunk in chunks:
        yield chunk


def message(kind, content, **fields):
    """What LangChain's messages look like from outside."""
    return SimpleNamespace(type=kind, content=content, additional_kwargs={}, **fields)


def delta(reason=None, id="c", **fields):
    return {"id": id, "choices": [{"index": 0, "delta": fields, "finish_reason": reason}]}


class Opaque:
    def __repr__(self):
        return "Refunded"


@dataclasses.dataclass
class Tokens:
    input_tokens: int
    output_tokens: int


@dataclasses.dataclass
class Record:
    answer: object
    usage: object


class Model(pydantic.BaseModel):
    answer: object
    usage: object


class Pair(NamedTuple):
    answer: object
    usage: object


class Counted:
    input_tokens = 3
    output_tokens = 4


@pytest.mark.parametrize("kind", [dict, Record, Model, Pair])
@pytest.mark.parametrize("usage", [Tokens(3, 4), Counted(), SimpleNamespace(**vars(Tokens(3, 4)))])
def test_a_record_with_an_answer_is_a_reply_and_keeps_its_tokens(kind, usage):
    reply = kind(answer="Yes.", usage=usage)
    for found in (turn_for(reply).reply, output_for(reply)):
        assert found["answer"] == "Yes."
        assert (found["usage"]["input_tokens"], found["usage"]["output_tokens"]) == (3, 4)


def test_another_record_is_a_structured_answer():
    @dataclasses.dataclass
    class Refund:
        amount: decimal.Decimal
        state: enum.Enum
        order: uuid.UUID
        tags: set
        role: str = "admin"
        key: str = dataclasses.field(default="secret", repr=False)

    state = enum.Enum("State", {"PAID": "paid"}).PAID
    refund = Refund(decimal.Decimal("1.50"), state, uuid.UUID(int=1), {"b", "a"})
    data = {"amount": 1.5, "state": "paid", "order": str(refund.order), "tags": ["a", "b"]}
    assert turn_for(refund).answer == output_for(refund) == {**data, "role": "admin"}


@pytest.mark.parametrize(
    "reply",
    [
        Opaque(),
        b"Refunded",
        {"answer": Opaque()},
        {"answer": [{"text": Opaque()}]},
        {"answer": "Yes.", "usage": Opaque()},
        {"answer": "Yes.", "usage": {"input_tokens": Opaque()}},
        {"answer": [(word for word in "ab")]},
        Record(Opaque(), None),
    ],
    ids=range(8),
)
def test_a_repr_is_never_an_answer_a_usage_or_an_output(reply):
    for receive in (turn_for, output_for):
        with pytest.raises(SystemContractError, match=r"Opaque|bytes|generator"):
            receive(reply)


def test_an_end_state_that_is_no_data_stops_the_run():
    with pytest.raises(SystemContractError, match="end state cannot be kept"):
        played(system()(lambda given: current_case().state(Opaque())))


@pytest.mark.parametrize(
    "run",
    [
        SimpleNamespace(is_complete=False, new_items=[], final_output=None),
        SimpleNamespace(is_complete=False, new_messages=list, stream_output=None),
    ],
)
def test_a_run_that_is_still_streaming_is_no_answer(run):
    with pytest.raises(Unavailable, match="still streaming"):
        turn_for(run)


def test_a_record_that_wraps_its_answer_under_another_name_is_refused():
    with pytest.raises(SystemContractError, match='under "answer"'):
        turn_for(SimpleNamespace(text="No.", usage={"input_tokens": 4242}))


def test_a_frameworks_wrapper_inside_an_answer_is_refused():
    wrapper = dataclasses.make_dataclass("Result", ["text", "usage"])
    wrapper.__module__ = "crewai.results"
    with pytest.raises(SystemContractError, match="Result is not a known kind of reply"):
        turn_for({"answer": [wrapper("No.", {"input_tokens": 4242})]})


@pytest.mark.parametrize(
    "output",
    [
        {"messages": [{"role": "assistant", "content": "Hi."}]},
        {"choices": [{"message": {"content": "Hi."}}]},
        {"answer": "Hi.", "usage": 7, "tool_calls": []},
        ["a", 1, None],
        3.5,
    ],
)
def test_an_output_of_plain_data_stays_as_it_is(output):
    assert output_for(output) == output


def test_an_applications_own_records_are_not_taken_for_messages():
    class Note(pydantic.BaseModel):
        role: str = "assistant"
        content: str = "Hi."
        sources: list = ["the returns page"]

    data = Note().model_dump()
    assert output_for(Note()) == data
    assert turn_for({"answer": [Note()]}).answer == [data]
    dated = {"messages": [data], "on": datetime.date(2026, 1, 2)}
    assert output_for(dated) == {"messages": [data], "on": "2026-01-02"}


def test_a_reply_keeps_its_other_fields_but_for_those_that_its_model_excludes():
    class Reply(pydantic.BaseModel, extra="allow"):
        answer: str
        key: str = pydantic.Field("secret", exclude=True)

    assert turn_for(Reply(answer="a", scores=numpy.array([1, 2]))).extra == {"scores": [1, 2]}


def test_a_call_that_is_streamed_and_then_reported_with_its_result_is_one_call():
    streamed = delta("tool_calls", tool_calls=[{"id": "1", "function": {"name": "f"}}])
    call = {"name": "f", "arguments": {}, "result": 1}
    assert turn_for(iter([streamed, {"tool_calls": [call, call]}])).tool_calls == [call, call]


def test_a_state_gives_only_this_turn_without_its_metadata():
    call = {"name": "refund", "args": {"order": "A1"}, "id": "1"}
    tokens = {"input_tokens": 3, "output_tokens": 4}
    messages = [
        message("human", "Refund A1."),
        message("ai", "Old.", tool_calls=[{**call, "name": "old"}]),
        message("human", "Refund A1."),
        message("ai", "Wait.", tool_calls=[call], usage_metadata=tokens),
        message("tool", '{"ok": true}', tool_call_id="1"),
        message("ai", "Done.", usage_metadata=tokens, response_metadata={"n": 4242}),
    ]
    calls = [{"name": "refund", "arguments": {"order": "A1"}, "result": {"ok": True}}]
    turn = turn_for({"messages": messages})
    assert list(turn.in_order()) == [([], "Wait."), (calls, "Done.")]
    assert turn.usage["total_tokens"] == 14
    assert "4242" not in json.dumps(turn.reply)
    own = turn_for({"messages": messages, "answer": "Mine."})
    assert (own.answer, own.tool_calls) == ("Mine.", calls)
    said = {"asked": messages[0], "summary": messages[-1]}
    assert output_for(said) == {"asked": "Refund A1.", "summary": "Done."}


def test_tokens_are_unknown_if_one_call_did_not_report_them():
    silent = message("ai", "a", response_metadata={"model_name": "m"})
    counted = message("ai", "b", usage_metadata={"input_tokens": 3, "output_tokens": 4})
    assert turn_for([silent, counted]).usage is None
    assert turn_for([message("ai", "A node wrote this."), counted]).usage["total_tokens"] == 7


@pytest.mark.parametrize("stream", [iter, later])
def test_a_stream_is_joined(stream):
    call = {"name": "refund", "arguments": {}}
    used = {"usage": Tokens(3, 4)}
    chunks = [None, "Re", {"answer": "fund"}, {"tool_calls": [call]}, used, "ed.", used]
    turn = turn_for(stream(chunks))
    assert (turn.answer, turn.tool_calls, turn.usage["total_tokens"]) == ("Refunded.", [call], 14)
    assert output_for(stream(["Re", "funded."])) == "Refunded."
    assert output_for({"answer": stream("ab"), "n": 1}) == {"answer": "ab", "n": 1}
    assert opening_for(stream("Hi")) == ({"role": "assistant", "content": "Hi"},)
    assert not turn_for(stream([])).answered


@pytest.mark.parametrize(
    "chunks",
    [
        ["1", "10"],
        ["very ", "very good"],
        ["very ", "very ", "good"],
        ["ha"] * 5,
        ["-", "--", "---"],
    ],
)
def test_strings_are_always_joined(chunks):
    assert turn_for(iter(chunks)).answer == "".join(chunks)


@pytest.mark.parametrize(
    "chunks",
    [
        ["I", "I can", "", "I cannot."],
        [{"answer": text} for text in ("I", "I can", "I cannot.")],
        ["Wait.", "I", "I can", "I cannot", "I cannot.", "Sorry."],
    ],
)
def test_a_stream_of_the_whole_text_so_far_is_refused(chunks):
    with pytest.raises(Unavailable, match="delta=True"):
        turn_for(iter(chunks))


PAY = {"name": "pay", "arguments": {}}


@pytest.mark.parametrize(
    ("chunks", "answer", "calls"),
    [
        (["It ", "has.", {"answer": "It has."}], "It has.", []),
        (["Yes", {"answer": "Yes"}], "Yes", []),
        ([{"answer": "It "}, {"answer": "has"}, {"answer": "It has."}], "It has.", []),
        ([{"answer": "no "}, {"answer": "no "}], "no no ", []),
        (["Hm. ", {"tool_calls": [PAY]}, "Pa", "id.", {"answer": "Paid."}], "Hm. Paid.", [PAY]),
        (
            [
                {"tool_calls": [PAY]},
                "Paid.",
                {"answer": "Paid.", "tool_calls": [{**PAY, "result": 1}]},
            ],
            "Paid.",
            [{**PAY, "result": 1}],
        ),
    ],
)
def test_a_whole_message_after_its_pieces_counts_once(chunks, answer, calls):
    turn = turn_for(iter(chunks))
    assert (turn.answer, turn.tool_calls) == (answer, calls)


@pytest.mark.parametrize(
    ("said", "answer"),
    [
        ("<think>\nIt has shipped?\n</think>\n\nIt is lost.", "It is lost."),
        ("It has shipped?\n</think>\n\nIt is lost.", "It is lost."),
        ("<think>It has shipped, or", ""),
        ("Models write <think> first.", "Models write <think> first."),
    ],
)
def test_reasoning_in_tags_is_no_part_of_the_answer(said, answer):
    for reply in (said, {"answer": said}, iter(said), {"role": "assistant", "content": said}):
        assert turn_for(reply).answer == answer


@pytest.mark.parametrize(
    "reply",
    [
        lambda reason: iter([delta(content="It"), delta(reason)]),
        lambda reason: {"choices": [{"message": {"content": "It"}, "finish_reason": reason}]},
        lambda reason: {"answer": "It", "finish_reason": reason},
        lambda reason: message("ai", "It", response_metadata={"finish_reason": reason}),
    ],
)
def test_a_reply_says_whether_it_was_cut_short_or_refused(reply):
    turns = [turn_for(reply(reason)) for reason in ("stop", "length", "content_filter")]
    assert [turn.cut_short for turn in turns] == [False, True, False]
    assert [turn.refusal for turn in turns] == [None, None, "It"]


def test_the_first_token_is_the_first_chunk_that_says_something(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr("time.perf_counter", lambda: clock.now)

    def chunks():
        for clock.now, chunk in [(1, delta(role="assistant")), (2, delta(content="a"))]:
            yield chunk
        clock.now = 5
        yield delta("stop", content="b")

    turn = turn_for(chunks())
    assert (turn.answer, turn.first_token, turn.latency) == ("ab", 2, 5)
    assert turn_for("ab").first_token is None


@given(st.text(min_size=1), st.lists(st.dictionaries(st.text(), st.text()), max_size=3), st.data())
def test_a_completion_is_the_same_however_it_is_cut_into_chunks(text, arguments, data):
    def pieces(whole):
        size = data.draw(st.integers(1, 9))
        return [whole[start : start + size] for start in range(0, len(whole), size)]

    indexed = data.draw(st.booleans())  # Some servers give every call the index 0.
    chunks = [delta(content=piece) for piece in pieces(text)]
    for number, values in enumerate(arguments):
        index = number if indexed else 0
        opening = {"index": index, "id": str(number), "function": {"name": "f"}}
        rest = [{"index": index, "function": {"arguments": p}} for p in pieces(json.dumps(values))]
        chunks += [delta(tool_calls=[piece]) for piece in [opening, *rest]]
    turn = turn_for(iter([*chunks, delta("stop")]))
    assert turn.answer == text
    assert [call["arguments"] for call in turn.tool_calls] == arguments


STARTED = {"type": "message_start", "message": {"role": "assistant", "content": []}}


@pytest.mark.parametrize(
    ("chunks", "cause"),
    [
        ([delta(content="Refunded")], "cut off"),
        ([delta("stop", content="a"), delta(id="d", content="b")], "cut off"),
        ([delta("error", content="Refunded")], 'finish_reason "error"'),
        (["Refunded", {"error": {"message": "overloaded"}}], "overloaded"),
        ([STARTED], "cut off"),
        (["Refunded", SimpleNamespace(event_kind="part_delta")], "cut off"),
        ([STARTED, {"type": "error", "error": {"message": "overloaded"}}], "overloaded"),
        ([{"type": "response.output_text.delta", "delta": "Refunded"}], "cut off"),
        ([{"type": "response.failed", "response": {"status": "failed", "output": []}}], "failed"),
    ],
)
def test_a_stream_that_fails_or_stops_short_is_no_answer(chunks, cause):
    with pytest.raises(Unavailable, match=cause):
        turn_for(iter(chunks))


@pytest.mark.parametrize(
    "chunk", [Opaque(), b"a", 3, {"token": "a"}, {"tool": {"name": "refund"}}, {"choices": [3]}]
)
def test_an_unknown_chunk_is_refused_and_the_stream_is_closed(chunk):
    chunks = (one for one in ["a", chunk, "b"])
    with pytest.raises(SystemContractError, match="turn 1: a chunk"):
        turn_for(chunks)
    assert inspect.getgeneratorstate(chunks) == inspect.GEN_CLOSED


def test_the_applications_own_error_in_a_stream_is_not_a_broken_contract():
    def chunks():
        yield "Refunded"
        raise ValueError("its own")

    for stream in (chunks(), later(chunks())):
        with pytest.raises(ValueError, match="its own"):
            turn_for(stream)


def test_a_stream_that_ends_the_conversation_keeps_its_calls():
    def chunks():
        yield {"answer": "Refunded. ", "tool_calls": [{"name": "refund"}]}
        raise EndConversation("Goodbye.")

    turn = turn_for(chunks())
    assert (turn.answer, turn.tool_calls[0]["name"]) == ("Refunded. Goodbye.", "refund")


def test_a_stream_keeps_the_order_of_whole_paragraphs_and_calls():
    a, b, c = ({"name": name, "arguments": {}} for name in "abc")
    chunks = ["One.", {"tool_calls": [a]}, "\n\nTw", {"tool_calls": [b]}, "o.", {"tool_calls": [c]}]
    order = [([], "One."), ([a, b], "Two."), ([c], None)]
    assert list(turn_for(iter(chunks)).in_order()) == order


@pytest.mark.parametrize(
    "chunk",
    ["x" * 10**6, delta(content="x" * 10**6), {"tool_calls": [{**PAY, "result": "x" * 10**6}]}],
    ids=["text", "events", "calls"],
)
def test_an_endless_stream_is_given_up(chunk):
    with pytest.raises(Unavailable, match="had not ended after 50 MB"):
        turn_for(itertools.repeat(chunk, 60))


def test_a_result_after_its_own_words_does_not_say_them_twice():
    assert (
        turn_for(iter(["Do", "ne.", {"role": "assistant", "content": "Done."}])).answer == "Done."
    )


def test_a_bad_opening_names_its_place():
    assert opening_for(None) == ()
    with pytest.raises(SystemContractError, match=r"start_conversation\(\): "):
        opening_for(3)


def test_the_ready_sessions_load_no_heavy_library():
    code = "from oloproof.systems import *; import sys; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "oloproof.systems.http_chat" in loaded.split()
    assert not {"requests", "asyncio", "pydantic"} & set(loaded.split())


def test_what_stands_beside_a_stream_leaves_its_order_and_its_first_token():
    turn = turn_for({"answer": iter(["One.", {"tool_calls": [PAY]}, "\n\nTwo."]), "mood": "calm"})
    assert list(turn.in_order()) == [([], "One."), ([PAY], "Two.")]
    assert (turn.first_token is not None, turn.extra) == (True, {"mood": "calm"})


def test_a_model_that_failed_part_of_the_way_gives_no_output():
    with pytest.raises(Unavailable, match='finish_reason "error"'):
        output_for(iter([delta("error", content="Refunded")]))


@pytest.mark.parametrize(
    "sign", [{"status": 503}, {"status": "timed out"}, {"ok": False}, {"exception": "down"}]
)
def test_a_call_that_the_application_marks_as_failed_in_its_own_way_has_failed(sign):
    calls = [{"name": "pay", **sign}, {"name": "pay", "status": 200, "ok": True}]
    turn = turn_for({"answer": "Ho", "tool_calls": calls})
    assert [call.status for call in turn.calls] == ["error", "ok"]


def test_a_call_keeps_the_id_that_the_application_gave_it():
    calls = [{"id": "c1", "name": "pay", "arguments": {}, "type": "function"}]
    assert turn_for({"answer": "Ho", "tool_calls": calls}).tool_calls == calls


def test_an_error_among_a_streams_chunks_is_no_answer():
    with pytest.raises(Unavailable, match="reports an error: down"):
        turn_for(iter(["Refunded", {"answer": None, "error": "down"}]))


def test_an_output_keeps_what_the_application_put_in_a_graphs_state():
    output = output_for({"messages": [message("ai", "Ho")], "ticket": 5})
    assert output == {"answer": "Ho", "tool_calls": [], "ticket": 5}
