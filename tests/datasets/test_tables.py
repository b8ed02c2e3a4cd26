"""Tables: as people save them, under other names, and with a row for each turn or message."""

import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from refusals import refused

from oloproof import read_dataset
from oloproof.files import read_table

HEADER = "conversation_id,turn,user,assistant,expected,language\n"
ROWS = "a,1,Hi,Hello,,en\nb,1,Hallo,,,de\na,2,Price?,12,twelve,en\nb,2,Bitte,Ja,,de\n"


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "t.csv").write_bytes(text.encode())
        return read_dataset(tmp_path / "t.csv")

    return read


def test_rows_become_conversations(read):
    a, b = read(HEADER + ROWS)
    assert (a.id, a.script, a.metadata) == ("a", ["Hi", "Price?"], {"language": "en"})
    assert a.expected == {"turns": [None, {"answer": "twelve"}], "answer": "twelve"}
    assert [turn.answer for turn in a.recording.conversation.turns] == ["Hello", "12"]
    said = b.recording.conversation
    assert (b.script, b.expected) == (["Hallo", "Bitte"], None)
    assert (said.turns, said.truncated, said.ended) == ((), True, "turn 1 was not answered")


@pytest.mark.parametrize(
    "text",
    [
        (HEADER + ROWS).replace(",", ";"),
        (HEADER + ROWS).replace(",", "\t"),
        (HEADER + ROWS).replace(",", ", "),
        (HEADER + ROWS).replace("\n", ",,\r\n"),
        f"```csv\n{HEADER}{ROWS}```\n",
        "sep=:\n" + (HEADER + ROWS).replace(",", ":"),
        '\ufeff[Draft] "Chats, by user\n\n' + HEADER + ",,,,,\n" + ROWS + "\n",
        "Conversation ID,TURN, User ,Assistant,Expected,Language\n" + ROWS,
        HEADER + ROWS.replace("a,2", HEADER + "a,2"),
        HEADER + ROWS.replace(",1,", ",1.0,").replace(",2,", ",2E+00,"),
        HEADER + ROWS.replace(",1,", ",0,").replace(",2,", ",1,"),
        HEADER + ROWS.replace("twelve,en", "twelve,EN"),
        HEADER + "".join(ROWS.splitlines(True)[n] for n in (2, 3, 0, 1)),
    ],
)
def test_every_way_to_save_a_table_gives_the_same_cases(read, text):
    assert read(text) == read(HEADER + ROWS)


def test_a_table_of_scripts_has_no_recording(read):
    (case,) = read("conversation_id,user,expected,note\n1,Hi,Hello,x\n1," + "y" * 200_000 + ",,z")
    assert (case.recording, case.metadata) == (None, {"note": ["x", "z"]})
    assert case.expected == {"turns": [{"answer": "Hello"}, None]}
    assert len(case.script[1]) == 200_000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + 'a,1,"Hi\nthere"\na,1,Ho', r"t.csv:4: .*already has a turn 1, at .*t.csv:2"),
        (HEADER + "a,1,Hi\na,3,Ho", ":3: .* no turn 2"),
        (HEADER + "a,2,Hi", ":2: .* no turn 1"),
        (HEADER + "a,one,Hi", ':2: "turn" must be a whole number'),
        (HEADER + "a,1,Hi\n,2,Ho", ':3: "conversation_id" is empty'),
        (HEADER + 'a,1,"Hi\nb,1,Ho\n', ":2: unbalanced quotes"),
        ("conversation_id,user\na,Hi, there", ":2: the row has 3 cells and the header 2"),
        ("conversation_id,user,assistent\na,Hi,Ho", 'did you mean "assistant"'),
        ("conversation_id,user,User\na,b,c", ':1: two columns are named "user"'),
        ("conversation_id,user,group_id\na,b,g\na,c,h", 'groups "g" and "h"'),
        ("Chats\nsession;question\n1;Hi", ":2: .*conversation_id, user; found session, question"),
        (HEADER, "the dataset is empty"),
    ],
)
def test_a_bad_table_is_refused_with_its_line(read, text, message):
    with refused(message):
        read(text)


cells = st.text('ab ,;\t|"\n\u2028é', min_size=1).filter(lambda cell: cell == cell.strip())


@given(st.lists(st.tuples(cells, cells)), st.sampled_from(",;\t|"))
def test_any_cells_survive(rows, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("X", "Y"), *rows])
    assert [(row["x"], row["y"]) for _, row in read_table(text.getvalue(), "t", ["x", "y"])] == rows


@pytest.fixture
def table(tmp_path):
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
        ["chat_id,user,bot,timestamp", "c,Bye,Go,10", "c,Hi,Ho,9.5"],
        ["chat_id,user,bot,timestamp", "c,Hi,Ho,noon", "c,Bye,Go,later"],
        [
            "id,messages",
            ["c", json.dumps([["user", "Hi"], ["ai", "Ho"], ["user", "Bye"], ["ai", "Go"]])],
        ],
    ],
)
def test_every_layout_gives_the_same_conversation(table, rows):
    (case,) = table(*rows)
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
def test_calls_in_a_table_are_read(table, rows):
    assert said(table(*rows)[0]) == [("Hi", "Ho", [PAY])]


def test_a_column_that_could_hold_calls_keeps_tool_checks_from_passing(table):
    dataset = table("conversation_id,user,assistant,tools_used", "c,Hi,Ho,refund")
    assert "tools_used" in dataset[0].recording.conversation.turns[0].extra["unseen_calls"]


def test_beside_our_own_names_other_columns_stay_in_metadata(table):
    (case,) = table("conversation_id,user,response,position", "c,Hi,Ho,left")
    assert (case.metadata, said(case)) == ({"response": "Ho", "position": "left"}, TWO_TURNS[:1])


def test_questions_with_no_id_each_stand_alone(table):
    dataset = table("input,expected_output,ticket_id", "Hi,Ho,1", "Bye,Go,1")
    assert [(case.script, case.expected["answer"]) for case in dataset] == [
        (["Hi"], "Ho"),
        (["Bye"], "Go"),
    ]
    assert [case.group_id for case in dataset] == ["1", "1"]


def test_messages_of_the_user_alone_are_a_script(table):
    (case,) = table("conversation_id,role,content,expected", "c,user,Hi", "c,user,Bye,Go")
    assert (case.script, case.recording) == (["Hi", "Bye"], None)
    assert case.expected == {"turns": [None, {"answer": "Go"}], "answer": "Go"}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["chat_id,role,note", "c,user,Hi"], ":1: .*found chat_id, role, note"),
        (["conversation_id,user,reference", "c,Hi,Ho"], ':2: .*"reference" may be the reference'),
        (["role,content", "user,Hi"], "which rows belong together"),
        (["id,role,content", "1,user,Hi", "2,assistant,Ho"], 'an "id" of its own'),
        (["session_id,question,prompt", "c,a,b"], 'both "question" and "prompt"'),
        (["conversaton_id,question,answer", "c,a,b"], 'did you mean "conversation_id"'),
        (["chat_id,role,content", "c,user,Hi", "c,Pat,Ho"], ':3: unknown role "Pat"'),
        (["chat_id,role,content", "c,user,"], ':2: "content" is empty'),
        (["chat_id,role,content", "c,user,Hi", "c,tool,ok"], "answers no call"),
        (["chat_id,user,bot,tool_calls", "c,Hi,Ho,refund"], "list of calls as JSON"),
        (["chat_id,user,bot,tool", "c,Hi,Ho,look; refund"], "names several tools"),
        (["chat_id,user,bot,tool,tool_args", "c,Hi,Ho,,{}"], 'but no "tool_name"'),
        (["id,messages", ["c", "[{'role': 'user'}]"]], "Python repr"),
    ],
)
def test_an_unclear_table_is_refused(table, rows, message):
    with refused(message):
        table(*rows)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"user": "Hi", "User": "Ho"}, "are the same"),
        ({"user": {"name": "Pat"}}, '"user" is a structure'),
        ({"role": "user", "content": {"intent": "pay"}}, '"content" is a structure'),
        ({"user": "Hi", "steps": [PAY]}, '"steps" holds a tool call'),
        ({"asked": "Hi"}, "needs conversation_id and user"),
    ],
)
def test_an_unclear_row_of_json_is_not_skipped_since_the_other_turns_would_pass_for_all(
    row, message
):
    with refused(f"row 1: .*{message}"):
        read_dataset([{"chat_id": "c", **row}], format="table", on_unknown="skip")


def test_a_conversation_with_an_unknown_role_can_be_skipped(table):
    rows = ["chat_id,role,content", "a,user,Hi", "a,Pat,Ho", "b,user,Hi"]
    dataset = table(*rows, on_unknown="skip")
    assert [case.id for case in dataset] == ["b"]
    assert 't.csv:3 (unknown role "Pat"' in dataset.warnings[0]


@pytest.mark.parametrize(
    "text",
    [
        "conversation_id,user,assistant,tool_name,tool_status\na,Pay,Sorry,pay,failed\n",
        "conversation_id,user,assistant,tool_name,tool_error\na,Pay,Sorry,pay,timed out\n",
        "conversation_id,role,content,tool_name,is_error\na,user,Pay\na,tool,down,pay,TRUE\na,ai,No",
        "chat_id,role,content,tool,arguments,status\na,user,Pay\na,tool,down,pay,{},error\n",
    ],
)
def test_a_column_may_say_that_a_call_failed(read, text):
    (turn,) = read(text)[0].recording.conversation.turns
    assert [(call.name, call.status) for call in turn.calls] == [("pay", "error")]


@pytest.mark.parametrize("header, role", [("user", ""), ("role,content", "user,")])
def test_a_cell_may_answer_an_approval(read, header, role):
    (case,) = read(f'conversation_id,{header}\na,{role}Pay\na,{role}"{{""approve"": true}}"\n')
    assert case.script == ["Pay", {"approve": True}]


def test_a_column_of_mocks_is_refused_since_the_real_tool_would_run(read):
    with refused("would mock nothing"):
        read("conversation_id,user,Mocks\na,Pay,{}\n")


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("user,assistant", ["a,Hi,Ho,no,length", "a,Bye,Go,timed out,"]),
        ("role,content", ["a,user,Hi", "a,ai,Ho,,length", "a,user,Bye", "a,ai,Go,TRUE"]),
    ],
)
def test_columns_may_say_that_a_reply_failed_or_was_cut_short(table, header, rows):
    (case,) = table(f"conversation_id,{header},error,finish_reason", *rows)
    recorded = case.recording.conversation
    assert [turn.cut_short for turn in recorded.turns] == [True]
    assert recorded.ended.startswith("turn 2 failed")
    assert case.metadata.keys() == {"error", "finish_reason"}
