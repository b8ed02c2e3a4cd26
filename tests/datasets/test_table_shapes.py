"""Tables with other names for their columns, and with a row for each message."""

import csv
import io
import json

import pytest

from oloproof.datasets import read_dataset
from oloproof.model.errors import DatasetError


@pytest.fixture
def read(tmp_path):
    def read(*rows, **options):
        text = io.StringIO()
        csv.writer(text).writerows(row.split(",") if isinstance(row, str) else row for row in rows)
        (tmp_path / "t.csv").write_text(text.getvalue())
        return read_dataset(tmp_path / "t.csv", **options)

    return read


def said(case):
    return [(t.asked, t.answer, t.tool_calls) for t in case.recording.conversation.turns]


TWO_TURNS = [("Hi", "Ho", []), ("Bye", "Go", [])]


@pytest.mark.parametrize(
    "rows",
    [
        ["Session ID,Question,Response", "c,Hi,Ho", "c,Bye,Go"],
        ["id,input,output", "c,Hi,Ho", "c,Bye,Go"],
        ["thread_id,role,content", "c,user,Hi", "c,assistant,Ho", "c,USER,Bye", "c,Bot,Go"],
        ["chat_id,turn,speaker,text", "c,2,agent,Go", "c,1,ai,Ho", "c,2,human,Bye", "c,1,user,Hi"],
        [
            "conversation_id,user,role,message,created_at",
            "c,pat,assistant,Go,2026-01-01 10:01",
            "c,pat,user,Bye,2026-01-01 10:01",
            "c,pat,assistant,Ho,2026-01-01 10:00",
            "c,pat,user,Hi,2026-01-01 10:00",
        ],
        [
            "id,messages",
            ["c", json.dumps([["user", "Hi"], ["ai", "Ho"], ["user", "Bye"], ["ai", "Go"]])],
        ],
    ],
)
def test_every_layout_gives_the_same_conversation(read, rows):
    (case,) = read(*rows)
    assert (case.id, said(case)) == ("c", TWO_TURNS)


PAY = {"name": "pay", "arguments": {"n": 1}, "result": "ok"}


@pytest.mark.parametrize(
    "rows",
    [
        ["conversation_id,user,assistant,tool_calls", ["c", "Hi", "Ho", json.dumps([PAY])]],
        [
            "conversation_id,role,content,tool_calls,tool_call_id",
            "c,user,Hi",
            ["c", "assistant", "", '[{"id": "1", "name": "pay", "args": {"n": 1}}]'],
            "c,tool,ok,,1",
            "c,assistant,Ho",
        ],
        [
            "conversation_id,role,content,tool_name,tool_args",
            "c,user,Hi",
            'c,tool,ok,pay,{"n": 1}',
            "c,assistant,Ho",
        ],
    ],
)
def test_calls_in_a_table_are_read(read, rows):
    assert said(read(*rows)[0]) == [("Hi", "Ho", [PAY])]


def test_a_column_that_could_hold_calls_keeps_tool_checks_from_passing(read):
    dataset = read("conversation_id,user,assistant,tools_used", "c,Hi,Ho,refund")
    assert "tools_used" in dataset[0].recording.conversation.turns[0].extra["unseen_calls"]
    assert "checks on tools will be missing" in dataset.warnings[0]


def test_beside_our_own_names_other_columns_stay_in_metadata(read):
    dataset = read("conversation_id,user,response,reference", "c,Hi,Ho,T-1")
    assert (dataset[0].metadata, dataset[0].expected) == (
        {"response": "Ho", "reference": "T-1"},
        None,
    )
    assert said(dataset[0]) == TWO_TURNS[:1]
    assert '"reference" is only metadata' in dataset.warnings[0]


def test_questions_with_no_id_each_stand_alone(read):
    dataset = read("input,expected_output,ticket_id", "Hi,Ho,1", "Bye,Go,1")
    assert [(case.script, case.expected["answer"]) for case in dataset] == [
        (["Hi"], "Ho"),
        (["Bye"], "Go"),
    ]
    assert 'share a "ticket_id"' in dataset.warnings[0]


def test_messages_of_the_user_alone_are_a_script(read):
    (case,) = read("conversation_id,role,content,expected", "c,user,Hi", "c,user,Bye,Go")
    assert (case.script, case.recording) == (["Hi", "Bye"], None)
    assert case.expected == {"turns": [None, {"answer": "Go"}], "answer": "Go"}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["chat_id,role,note", "c,user,Hi"], ":1: .*found chat_id, role, note"),
        (["role,content", "user,Hi"], "which rows belong together"),
        (["id,role,content", "1,user,Hi", "2,assistant,Ho"], 'an "id" of its own'),
        (["session_id,question,prompt", "c,a,b"], 'both "question" and "prompt"'),
        (["conversaton_id,question,answer", "c,a,b"], 'did you mean "conversation_id"'),
        (["chat_id,role,content", "c,user,Hi", "c,Pat,Ho"], ':3: unknown role "Pat"'),
        (["chat_id,role,content", "c,user,"], ':2: "content" is empty'),
        (["chat_id,role,content", "c,user,Hi", "c,tool,ok"], "answers no call"),
        (["chat_id,user,bot,tool_calls", "c,Hi,Ho,refund"], "list of calls as JSON"),
        (["id,messages", ["c", "[{'role': 'user'}]"]], "Python repr"),
    ],
)
def test_an_unclear_table_is_refused(read, rows, message):
    with pytest.raises(DatasetError, match=message):
        read(*rows)


def test_a_conversation_with_an_unknown_role_can_be_skipped(read):
    rows = ["chat_id,role,content", "a,user,Hi", "a,Pat,Ho", "b,user,Hi"]
    dataset = read(*rows, on_unknown="skip")
    assert [case.id for case in dataset] == ["b"]
    assert 't.csv:3 (unknown role "Pat"' in dataset.warnings[0]
