"""Native rows: their keys, their recordings, and what is checked across them."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from refusals import refused

from oloproof import read_dataset
from oloproof.datasets import write_row
from oloproof.evaluators.judges import evidence
from oloproof.messages.fold import history_in
from oloproof.model.case import Case, Recording, Subject
from oloproof.model.conversation import Conversation, Turn
from oloproof.reports import terminal


def read_case(row):
    return read_dataset([row])[0]


SAID = {"turns": [{"index": 1, "answer": "Hello"}], "declared_turns": 1}


def test_every_field_is_read_and_other_keys_are_metadata():
    row = {"id": 81, "input": {"turns": ["Hi"]}, "expected": {"a": 1}, "metadata": {"b": 2}}
    assert read_case({**row, "group_id": 7.0, "repeat": 2, "topic": "x"}) == Case(
        id="81",
        input={"turns": ["Hi"]},
        expected={"a": 1},
        metadata={"b": 2, "topic": "x"},
        group_id="7",
        repeat=2,
    )


@pytest.mark.parametrize(
    "row",
    [
        {"question_id": 0, "turns": ["Hi"], "group_id": "g"},
        {"ID": "0", "Input": {"Turns": ["Hi"]}, "Group ID": "g"},
        {"Id": " 0 ", "TURNS": ["Hi"], "groupId": "g", "metadata": None, "repeat": None},
    ],
)
def test_other_spellings_give_the_same_case(row):
    assert read_dataset([row])[0] == Case(id="0", input={"turns": ["Hi"]}, group_id="g")


@pytest.mark.parametrize("given", [{"goal": "Refund", "persona": "curt"}, "text", [1], {"q": None}])
def test_an_input_need_not_be_a_script(given):
    (case,) = read_dataset([{"input": given}])
    assert (case.input, case.script) == (given, None)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input": 1, "expcted": 2}, 'did you mean "expected"'),
        ({"input": 1, "gruop_id": 2}, 'did you mean "group_id"'),
        ({"inptu": 1}, 'did you mean "input"'),
        ({"prompt": "a", "reply": "b"}, 'keys "prompt", "reply".*sharegpt.*generator'),
        ({"input": 1, "id": "a", "ID": "b"}, '"id" and "ID" are the same key'),
        ({"turns": []}, "non-empty list of strings"),
        ({"input": {"turns": "Hi"}}, "non-empty list of strings"),
        ({"turns": ["a", None]}, "non-empty list of strings"),
        ({"input": {}, "turns": ["a"]}, 'both "input" and "turns"'),
        ({"input": 1, "id": True}, "a string or a number"),
        ({"input": 1, "repeat": 1.5}, "whole number"),
        ({"input": 1, "repeat": -1}, "whole number"),
        ({"input": 1, "metadata": []}, "must be an object"),
        ({"input": 1, "a": 1, "metadata": {"a": 2}}, "one value in the row and another"),
        ({"input": float("nan")}, "JSON data"),
        ({"input": object()}, "JSON data"),
        ({"turns": ["a", "b"], "conversation": SAID}, "the script has 2"),
        ({"input": 1, "output": 2, "error": 0.3}, 'move it into "metadata"'),
        ({"messages": "Hi"}, "must be a list"),
        ({"input": "a", "ground_truth": "b"}, 'may be the reference.* name it "expected"'),
        ({"turns": ["a", {"approve": "yes"}]}, 'An approval is {"approve": true}'),
        ({"turns": ["a", {"aprove": True}]}, "An approval is"),
        ({"turns": [{"approve": True}]}, "begins with an approval"),
        ({"turns": ["a"], "mocks": {"pay": {"result": 1}}}, '"mocks" would mock nothing'),
        ({"input": "a", "mocks": {"pay": {"result": 1}}}, '"mocks" would mock nothing'),
        ({"input": {"turns": ["a"], "mock": {"pay": {"result": 1}}}}, "would mock nothing"),
        ({"input": {"turns": ["a"], "mocks": {"pay": "ok"}}}, 'the mock of "pay" must be'),
        ({"input": 1, "id": "\ud800"}, "half of a surrogate pair"),
        ({"input": 1, "expected_answer": "a", "expected_response": "b"}, "different references"),
        ({"input": [["user", "a"], ["ai", "b"]], "target": "c"}, "must end with a message from"),
        ({"instruction": "a", "output": "b", "history": ["c"]}, "a list of pairs"),
        ({"eval_id": "a", "conversation": [{"user_content": {"parts": []}}]}, "no text from"),
        (["Hi"], "must be an object"),
    ],
)
def test_a_bad_row_is_refused_with_its_number(row, message):
    with refused(f"^row 2: .*{message}"):
        read_dataset([{"input": 0}, row])


def test_our_words_in_other_shapes_stay_metadata():
    own = {"error": "timeout", "conversation": "c-9", "recording": "call.wav", "turn": 2}
    (case,) = read_dataset([{"input": 1, **own}])
    assert (case.recording, case.metadata) == (None, own)


def test_recorded_answers_are_read_and_do_not_change_the_default_id():
    plain = read_case({"turns": ["Hi"]})
    case = read_case({"turns": ["Hi"], "conversation": SAID, "error": "lost"})
    assert case.id == plain.id != read_case({"turns": ["Ho"]}).id
    assert case.recording.conversation.turns == (Turn(index=1, asked="Hi", answer="Hello"),)
    assert case.recording.error == "lost"


def test_identical_rows_are_each_run():
    dataset = read_dataset([{"input": 1}] * 3 + [{"input": 2}])
    first = dataset[0].id
    assert [case.id for case in dataset[:3]] == [first, f"{first}-2", f"{first}-3"]


def test_rows_that_share_a_session_are_one_cluster():
    rows = [
        {"input": 1, "sessionId": "s"},
        {"input": 2, "sessionId": "s"},
        {"input": 3, "sessionId": "s", "group_id": "own"},
        {"input": 4, "metadata": {"sessionId": "s"}},
        {"id": "a", "input": 5, "sessionId": "t"},
        {"id": "a", "input": 5, "sessionId": "t", "repeat": 1},
    ]
    assert [case.group_id for case in read_dataset(rows)] == ["s", "s", "own", None, None, None]


def test_a_script_may_have_approvals_and_mocks():
    mocks = {"refund": [{"error": "timed out"}, {"result": None}], "look": {"result": 1}}
    given = {"turns": ["Refund.", {"approve": False}, "Go on.", {"approve": True}], "mocks": mocks}
    assert read_case({"input": given}).input == given


def test_trials_must_share_a_group():
    with refused(r"row 2: .* must share a group_id.* row 1"):
        read_dataset([{"id": 1, "input": 1, "group_id": "g"}, {"id": 1, "input": 1, "repeat": 1}])


def test_a_generator_may_reuse_its_row():
    def rows():
        row = {"turns": []}
        for text in "ab":
            row["turns"].append(text)
            yield row

    assert [case.script for case in read_dataset(rows())] == [["a"], ["a", "b"]]


def test_sessions_select_by_id_or_group():
    dataset = read_dataset([{"id": n, "input": n, "group_id": f"g{n // 2}"} for n in range(5)])
    assert read_dataset(dataset) is dataset
    assert [case.id for case in read_dataset(dataset, sessions=["g0", 4])] == ["0", "1", "4"]
    assert len(read_dataset(dataset, sessions="g1")) == 2
    with refused('no session "g00"; did you mean "g0"'):
        read_dataset(dataset, sessions=["g00"])
    with refused("sessions is empty"):
        read_dataset(dataset, sessions=[])
    with refused('on_unknown is "refuse" or "skip"'):
        read_dataset(dataset, on_unknown="ignore")


@pytest.mark.parametrize(
    ("source", "message"), [([], "is empty"), (None, "found NoneType"), (list, "call it")]
)
def test_a_source_with_no_rows_is_refused(source, message):
    with refused(message):
        read_dataset(source)


values = st.recursive(
    st.none() | st.booleans() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text("xyz"), inner, max_size=2),
    max_leaves=4,
)
names = st.text(min_size=1).filter(lambda name: name == name.strip())


@st.composite
def cases(draw):
    script = draw(st.lists(st.text(), min_size=1, max_size=3))
    reached = draw(st.integers(0, len(script)))
    turns = [Turn(index=n + 1, asked=script[n], answer=draw(values)) for n in range(reached)]
    said = Conversation(
        turns=tuple(turns), declared_turns=len(script), truncated=reached < len(script)
    )
    recordings = st.builds(
        Recording,
        output=values,
        conversation=st.sampled_from([None, said]),
        artifacts=st.dictionaries(st.text(), values, max_size=1),
        error=st.none() | names,
        seconds=st.none() | st.floats(0, 9),
    )
    return Case(
        id=draw(names),
        input={"turns": script},
        expected=draw(values),
        metadata=draw(st.dictionaries(st.sampled_from(["output", "error", "id"]), values)),
        group_id=draw(st.none() | names),
        repeat=draw(st.integers(0, 3)),
        recording=draw(st.none() | recordings),
    )


@settings(max_examples=20)
@given(cases())
def test_a_written_row_reads_back_equal(tmp_path_factory, case):
    path = tmp_path_factory.getbasetemp() / "written.jsonl"
    path.write_text(json.dumps(write_row(case), ensure_ascii=False), encoding="utf-8")
    assert read_dataset(path)[0] == read_dataset([case])[0] == case


def test_a_simulated_conversation_may_outrun_its_opening():
    turns = (Turn(index=1, asked="Hi", answer="a"), Turn(index=2, asked="b", asked_by="simulator"))
    recording = Recording(conversation=Conversation(turns=turns, declared_turns=2))
    case = Case(id="a", input={"turns": ["Hi"]}, recording=recording)
    assert read_case(write_row(case)) == case
    row = write_row(case)
    del row["conversation"]["turns"][1]["asked_by"]
    with refused("the script has 1"):
        read_case(row)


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
        " ".join(line.split()) for line in terminal.evidence(case, case.recording).split("\n")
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
    with refused(r'row 1: "history": message 1: unknown role "usr"'):
        read_dataset([{"input": {"turns": ["Hi"], "history": [{"role": "usr", "content": "a"}]}}])
