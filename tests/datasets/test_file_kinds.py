"""Compressed files, workbooks, Parquet, data frames, and the files that are not read."""

import bz2
import datetime
import gzip
import json
import sys
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from oloproof.datasets import files, read_dataset
from oloproof.model.errors import DatasetError

HEADER = ["conversation_id", "turn", "user", "assistant", "note"]
CELLS = [[7, 1, "Price?", 12, "x"], [7, 2, "Two\nlines", "Yes", None], [8, 1, "Hi", None, None]]
CSV = 'conversation_id,turn,user,assistant,note\n7,1,Price?,12,x\n7,2,"Two\nlines",Yes,\n8,1,Hi,,\n'
ROWS = [
    {"id": "a", "turns": ["Hi"], "expected": {"answer": "Ho"}},
    {"id": "b", "turns": ["Hey", "You"], "group_id": "g", "expected": {"tools": ["pay"]}},
]


@pytest.fixture
def clean(tmp_path):
    (tmp_path / "clean.csv").write_text(CSV)
    return read_dataset(tmp_path / "clean.csv").cases


def workbook(path, change=None, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    if change:
        change(book)
    book.save(path)
    return path


def test_gzip_holds_any_kind(tmp_path, clean):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(CSV.encode("utf-16")))
    assert read_dataset(tmp_path / "a.csv.gz").cases == clean
    (tmp_path / "a.yml.gz").write_bytes(gzip.compress(b"- turns: [") + gzip.compress(b"Hi]"))
    assert read_dataset(tmp_path / "a.yml.gz")[0].script == ["Hi"]
    (tmp_path / "cut.gz").write_bytes(gzip.compress(CSV.encode())[:-9])
    with pytest.raises(DatasetError, match=r"cut.gz: .*cut short"):
        read_dataset(tmp_path / "cut.gz")


def test_a_workbook_gives_what_its_csv_gives(tmp_path, clean):
    typed = [["Chats"], [], [None, *(f" {name.title()}" for name in HEADER)], []]
    typed += [[None, *row] for row in CELLS]
    typed[5][3] = "Two_x000D_\nlines "
    path = workbook(tmp_path / "a.xlsx", notes=[["Read me"]], chats=typed)
    dataset = read_dataset(path)
    assert dataset.cases == clean
    assert [entry.where for entry in dataset.passed_over] == [f"{path}[notes]"]
    merged = workbook(
        tmp_path / "m.xlsx", lambda b: b["s"].merge_cells("A2:A3"), s=[HEADER, *CELLS]
    )
    assert read_dataset(merged).cases == clean
    split = workbook(tmp_path / "b.xlsx", one=[HEADER, *CELLS[:2]], two=[HEADER, CELLS[2]])
    assert read_dataset(split).cases == clean


def test_a_cell_is_read_as_it_is_shown(tmp_path):
    shown = {
        "12%": (0.12, "0%"),
        "$1,009.50": (1009.5, '"$"#,##0.00'),
        "007": (7, "000"),
        "0.3": (0.1 + 0.2, "General"),
        "2026-01-31": (datetime.datetime(2026, 1, 31), "yyyy-mm-dd"),
        "12:30": (datetime.time(12, 30), "h:mm"),
        "TRUE": (True, "General"),
    }

    def style(book):
        for number, (_, layout) in enumerate(shown.values(), 2):
            book["s"].cell(number, 2).number_format = layout

    rows = [["conversation_id", "user"], *(["a", value] for value, _ in shown.values())]
    assert read_dataset(workbook(tmp_path / "a.xlsx", style, s=rows))[0].script == list(shown)


@pytest.mark.parametrize(
    ("cell", "message"), [("=A1", "formula with no saved value"), ("#NAME?", "shows the error")]
)
def test_a_cell_with_no_text_to_show_is_refused(tmp_path, cell, message):
    with pytest.raises(DatasetError, match=rf"a.xlsx\[s\]:2: cell D2 .*{message}"):
        read_dataset(workbook(tmp_path / "a.xlsx", s=[HEADER, [1, 1, "Hi", cell]]))


def parquet(path, rows):
    keys = dict.fromkeys(key for row in rows for key in row)
    table = pyarrow.table({key: [row.get(key) for row in rows] for key in keys})
    pyarrow.parquet.write_table(table, path, dictionary_pagesize_limit=2**30)
    return path


def test_parquet_and_data_frames_give_what_json_gives(tmp_path, clean):
    pandas = pytest.importorskip("pandas")
    assert read_dataset(parquet(tmp_path / "a.parquet", ROWS)) == read_dataset(ROWS)
    frame = pandas.DataFrame(ROWS)
    assert read_dataset(frame) == read_dataset(frame.to_dict("records")) == read_dataset(ROWS)
    table = pandas.read_csv(tmp_path / "clean.csv")
    table.iloc[::-1].to_parquet(tmp_path / "b.parquet")
    for source in (table, table.to_dict("records"), table.set_index("conversation_id")):
        assert read_dataset(source).cases == clean
    assert read_dataset(tmp_path / "b.parquet").cases == clean[::-1]


def test_the_limit_on_a_file_holds_after_decompression(tmp_path, monkeypatch):
    text = "x" * 30_000
    (tmp_path / "a.gz").write_bytes(gzip.compress(json.dumps({"input": text * 20}).encode()))
    rows = [["conversation_id", "user"], *([n, text] for n in range(20))]
    nested = [{"id": n, "input": {"turns": [text]}} for n in range(20)]
    paths = [workbook(tmp_path / "a.xlsx", s=rows), parquet(tmp_path / "a.parquet", nested)]
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 200_000)
    for path in (tmp_path / "a.gz", *paths):
        with pytest.raises(DatasetError, match="once unpacked, the file is over the limit"):
            read_dataset(path)
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 2**30)
    monkeypatch.setattr(files, "MAX_ROW_CHARACTERS", 2000)
    for path in (tmp_path / "a.gz", *paths):
        with pytest.raises(DatasetError, match="the limit is 2,000"):
            read_dataset(path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xls", b"\xd0\xcf\x11\xe0", "old or password-protected Excel.*save it as"),
        ("a.jsonl", bz2.compress(b"{}"), "bzip2 file; unpack"),
        ("a.data", b"SQLite format 3\0", "SQLite database"),
        ("a.toml", b'turns = ["a"]', "TOML file"),
        ("a.txt", b"User: Hi\nBot: Ho", "plain text"),
        ("a.parquet", b"PAR1 cut", "Parquet file is damaged"),
        ("a.xlsx", b"PK\x03\x04 cut", "damaged or cut short"),
        ("a.csv", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_a_file_that_is_not_read_is_named_for_what_it_is(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DatasetError, match=f"{name}: .*{message}"):
        read_dataset(tmp_path / name)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    path = workbook(tmp_path / "a.xlsx", s=[HEADER, *CELLS])
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(DatasetError, match=r"pytest-oloproof\[xlsx\]"):
        read_dataset(path)


def test_a_folder_lists_every_file_that_gave_no_cases(tmp_path, clean):
    workbook(tmp_path / "clean.xlsx", s=[HEADER, *CELLS])
    (tmp_path / "clean.yaml").write_text("- {id: y, turns: [Ho]}")
    (tmp_path / "release.yaml").write_text("rules: []")
    (tmp_path / "README.md").write_text("Chats")
    with zipfile.ZipFile(tmp_path / "old.zip", "w") as archive:
        archive.writestr("a.csv", CSV)
    dataset = read_dataset(tmp_path)
    assert [case.id for case in dataset] == ["7", "8", "y"]
    for name in ("clean.xlsx", "release.yaml", "README.md", "old.zip"):
        assert name in " ".join(dataset.warnings)


def test_parquet_may_have_json_text_maps_and_blank_rows(tmp_path):
    text = pyarrow.string()
    call = pyarrow.struct([("name", text), ("arguments", pyarrow.map_(text, text))])
    calls = [[{"name": "pay", "arguments": [("to", "Pat")]}], None, None]
    table = pyarrow.table(
        {
            "conversation_id": ["a", " ", None],
            "user": ["Hi", None, None],
            "tool_calls": pyarrow.array(calls, pyarrow.list_(call)),
            "messages": [None, None, '[["user", "Bye"], ["ai", "Go"]]'],
        }
    )
    pyarrow.parquet.write_table(table, tmp_path / "t.parquet")
    for source in (tmp_path / "t.parquet", table):
        cases = {case.script[0]: case.recording.conversation for case in read_dataset(source)}
        assert cases["Hi"].turns[0].tool_calls == [{"name": "pay", "arguments": {"to": "Pat"}}]
        assert cases["Bye"].turns[0].answer == "Go"


def test_a_text_file_is_never_dropped_for_another_of_its_name(tmp_path):
    (tmp_path / "a.csv").write_text("conversation_id,user\n1,Hi\n2,Bye\n")
    (tmp_path / "a.jsonl").write_text('{"id": 1, "turns": ["Else"]}')
    with pytest.raises(DatasetError, match='duplicate id "1"'):
        read_dataset(tmp_path)
