"""History, the end state and the order of a turn: in rows, transcripts and judges' evidence."""

import pytest

from oloproof.datasets import read_dataset, write_row
from oloproof.evaluators.judges import evidence
from oloproof.messages import history_in
from oloproof.model.case import Subject
from oloproof.model.conversation import read_reply
from oloproof.model.errors import DatasetError, SystemContractError
from oloproof.reports import transcript

PAY = {"name": "pay", "arguments": {}, "result": "ok"}
TURN = {"index": 1, "answer": "Wait.\n\nPaid.", "tool_calls": [PAY], "call_positions": [1]}
PAYLOAD = {
    "turns": [{**TURN, "asked": "Pay", "first_token": 0.25}],
    "declared_turns": 1,
    "truncated": False,
    "cut_off": False,
    "history": [{"role": "assistant", "content": "Welcome."}],
    "state": {"paid": True},
}
ROW = {"id": "a", "input": {"turns": ["Pay"]}, "conversation": PAYLOAD}


def test_a_payload_reads_back_whole():
    (case,) = read_dataset([ROW])
    assert case.recording.conversation.turns[0].first_token == 0.25
    assert write_row(case) == ROW


def test_a_transcript_has_the_history_the_order_and_the_end_state():
    (case,) = read_dataset([ROW])
    assert [
        " ".join(line.split()) for line in transcript.evidence(case, case.recording).split("\n")
    ] == [
        "0 assistant Welcome.",
        "1 user Pay",
        "assistant Wait.",
        "tool pay({}) -> ok",
        "assistant Paid.",
        'end state {"paid": true}',
    ]


def test_judges_get_the_history_and_the_order():
    (case,) = read_dataset([ROW])
    said = case.recording.conversation
    whole = evidence.conversation(Subject(input=case.input, conversation=said))
    one = evidence.exchange(Subject(input=case.input, conversation=said, turn=said.turns[0]))
    assert whole["history"] == one["history"] == [{"turn": 0, **PAYLOAD["history"][0]}]
    steps = [(message.get("tool_calls"), message["content"]) for message in one["outputs"]]
    assert steps == [(None, "Wait."), ([PAY], "Paid.")]
    assert whole["conversation"][1:] == one["outputs"]


def test_a_scripts_history_is_checked_and_stays_as_written():
    history = [
        {"role": "model", "parts": [{"functionCall": {"name": "pay"}}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "pay", "response": "ok"}}]},
    ]
    (case,) = read_dataset([{"input": {"turns": ["Hi"], "history": history}}])
    assert case.input["history"] == history
    assert history_in(case.input) == [{"role": "assistant", "content": None, "tool_calls": [PAY]}]
    with pytest.raises(DatasetError, match=r'row 1: "history": message 1: unknown role "usr"'):
        read_dataset([{"input": {"turns": ["Hi"], "history": [{"role": "usr", "content": "a"}]}}])


def test_a_reply_never_holds_a_repr():
    calls = [{"name": "pay", "result": object()}]
    turn = read_reply({"answer": "a", "raw": object(), "tool_calls": calls}, index=1)
    assert (turn.extra, turn.tool_calls[0]["result"]) == ({"raw": "<object>"}, "<object>")
    for part in ({"usage": object()}, {"tool_calls": [{"name": "f", "args": {"n": object()}}]}):
        with pytest.raises(SystemContractError, match="give it as plain data"):
            read_reply({"answer": "a", **part}, index=1)


@pytest.mark.parametrize(
    ("rows", "warning"),
    [
        ([{"input": "a", "ground_truth": "b"}], '"ground_truth" is only metadata'),
        ([{"input": n, "output": n, "session_id": "s"} for n in "ab"], 'share a "session_id"'),
        ([{"messages": [["user", "a"]], "response": "b"}], '"response" is only metadata'),
        ([{"messages": [["user", "a"], ["ai", "b"]], "tool_calls": [PAY]}], "will be missing"),
    ],
)
def test_a_key_that_may_be_more_than_metadata_gets_a_warning(rows, warning):
    (found,) = read_dataset(rows).warnings
    assert warning in found
