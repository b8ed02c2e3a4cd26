import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oloproof.datasets import read_dataset
from oloproof.files.tables import read_table
from oloproof.model.errors import DatasetError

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
    with pytest.raises(DatasetError, match=message):
        read(text)


cells = st.text('ab ,;\t|"\n\u2028é', min_size=1).filter(lambda cell: cell == cell.strip())


@given(st.lists(st.tuples(cells, cells)), st.sampled_from(",;\t|"))
def test_any_cells_survive(rows, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("X", "Y"), *rows])
    assert [(row["x"], row["y"]) for _, row in read_table(text.getvalue(), "t", ["x", "y"])] == rows
