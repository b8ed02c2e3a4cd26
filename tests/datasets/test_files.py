"""Every kind of file and folder, and the limits on them."""

import bz2
import datetime
import gzip
import io
import json
import sys
import tarfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from refusals import refused

from oloproof import OloproofError, evaluate, files, read_dataset

SAVED = [{"id": "größe[1]", "turns": ["a\u2028b\x85c"]}, {"id": 2, "turns": ["你好"]}]
ONE, TWO = (json.dumps(row, ensure_ascii=False) for row in SAVED)


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "d.jsonl").write_bytes(text.encode(encoding))
        return read_dataset(tmp_path / "d.jsonl")

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize(
    "text",
    [
        f"{ONE}\n{TWO}",
        f"\r\n{ONE}\r\n\r\n  {TWO}  \r\n",
        f"{ONE}\r{TWO}\r",
        f"{ONE}\n\ufeff{TWO}\n",
        f"# Refunds\n{ONE}\n// {ONE}\n{TWO}\n",
        f"[{ONE},{TWO}]",
        json.dumps(SAVED, indent=2),
        "\n".join(json.dumps(row, indent=2) for row in SAVED),
    ],
    ids=["plain", "crlf", "cr", "appended", "comments", "array", "indented", "objects"],
)
def test_every_way_to_save_rows_gives_the_same_cases(read, text, encoding):
    found = [(case.id, case.script) for case in read(text, encoding)]
    assert found == [("größe[1]", ["a\u2028b\x85c"]), ("2", ["你好"])]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{ONE}\n\n{TWO}\n{ONE}", r"d.jsonl:4: duplicate id .* first used at .*d.jsonl:1;"),
        (f"[{TWO},{TWO}]", r"d.jsonl:1 \(row 2\): duplicate id .*d.jsonl:1 \(row 1\)"),
        (f'{ONE}\n{{"input": {{"a": 1, "b": 2, "a": 3}}}}', ':2: duplicate key "a"'),
        (f'{ONE}\n{{"input": NaN}}', ":2: NaN is not a JSON number"),
        ('{"input": -Infinity}', ":1: -Infinity is not"),
        ('{"input": 1e999}', ":1: 1e999 is not"),
        (f"{ONE}\n{TWO[:-1]}\n{ONE}", ":2: not valid JSON"),
        (f"[\n{ONE},\n{TWO}\n", ":1: .*never closed"),
        (f"{ONE}\n7", ":2: a row must be an object"),
        ("", "d.jsonl: the dataset is empty"),
        ("[]\n", "d.jsonl: the dataset is empty"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(read, text, message):
    with refused(message):
        read(text)


def nested(depth):
    return '{"input": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"


def test_nesting_is_limited(read):
    assert len(read(nested(100))) == 1
    for depth in (101, 100_000):
        with refused(r":1: .*more than 100 levels"):
            read(nested(depth))
    with refused(r"row 1: .*more than 100 levels"):
        read_dataset([json.loads(nested(101))])


@pytest.mark.parametrize("template", ['{"input": "%s"}', "conversation_id,user\na,%s"])
def test_the_size_of_a_row_is_limited(read, monkeypatch, template):
    monkeypatch.setattr(files, "MAX_ROW_CHARACTERS", 2000)
    assert len(read(template % ("x" * 1900))) == 1
    with refused("the limit is 2,000"):
        read(template % ("x" * 2001))


@pytest.mark.parametrize(
    "template",
    [
        '{"input": [%s oops]}',
        '[{"input": 1},\n {"input": {"a": [[%s oops]]}}]',
        '{"data": [{"input": [%s oops]}]}',
        '{"input": 1, "data": [%s oops]}',
        '"%s',
    ],
)
def test_a_long_row_is_refused_before_it_is_parsed(read, monkeypatch, template):
    """Parsing would find the mistake at the row's end."""
    monkeypatch.setattr(files, "MAX_ROW_CHARACTERS", 2000)
    text = ONE + "\n" + template % ("{}," * 1000)
    with refused(r"d.jsonl:[23]: .*the limit is 2,000"):
        read(text)


def test_a_long_row_of_a_table_is_refused_before_its_quotes_are_matched(read, monkeypatch):
    monkeypatch.setattr(files, "MAX_ROW_CHARACTERS", 2000)
    with refused(r":3: .*the limit is 2,000"):
        read('conversation_id,user\na,Hi\nb,"' + "line\n" * 500)


@given(st.integers(120, 400), st.sampled_from([None, 1]), st.text('a"\\[]{}', max_size=9))
def test_an_export_may_be_longer_than_a_row(tmp_path_factory, limit, indent, text):
    rows = [{"id": n, "input": [[[{"a": text}]]]} for n in range(20)]
    path = tmp_path_factory.getbasetemp() / "export.json"
    path.write_text(json.dumps({"name": "all", "data": rows, "total": 20}, indent=indent))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "MAX_ROW_CHARACTERS", limit + 30)
        patch.setattr("oloproof.datasets.sources._WINDOW", limit // 5)  # Some rows get measured.
        assert read_dataset(path) == read_dataset(rows)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (TWO[:-1], "not valid JSON"),
        ('{"data": [' + f"{ONE}," * 100 + "], oops}", "not valid JSON: Expecting a key"),
        ('{"input": ' + "[" * 150 + '"' + "x" * 3000, "the row is nested more than 100"),
    ],
    ids=["unclosed", "export", "deep"],
)
def test_a_mistake_in_a_large_file_is_not_taken_for_length(read, monkeypatch, row, message):
    monkeypatch.setattr(files, "MAX_ROW_CHARACTERS", 2000)
    with refused(f":2: {message}"):
        read(f"{ONE}\n{row}\n" + f"{ONE}\n" * 100)


def test_a_folder_is_read_whole_and_each_file_once(tmp_path):
    for name in ("b.jsonl", "a/deep.JSON", ".cache/x.json", "README.md"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps({"id": name, "input": name}))
    (tmp_path / "c.tsv").write_text("conversation_id\tuser\nc\tHi")
    dataset = read_dataset([tmp_path, tmp_path / "b.jsonl"])
    assert [case.id for case in dataset] == ["a/deep.JSON", "b.jsonl", "c"]
    assert dataset.formats == ("native", "table")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent", "no such file"),
        ("latin/below", "cannot be read"),
        ("latin", r"latin:2: not UTF-8 text \(byte 0xe9\)"),
        ("large", "11 bytes and the limit is 10"),
    ],
)
def test_an_unreadable_file_is_refused_with_the_cause(tmp_path, monkeypatch, name, message):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 10)
    (tmp_path / "latin").write_bytes("a\ncafé!".encode("cp1252"))
    (tmp_path / "large").write_text("x" * 11)
    with refused(message):
        read_dataset(tmp_path / name)


def test_a_file_that_is_no_dataset_raises_its_own_kind_of_error(tmp_path):
    options = {"system": None, "dataset": ROWS, "evaluators": [], "store": tmp_path / "store"}
    with pytest.raises(OloproofError, match="is a folder") as caught:
        evaluate(**options, policy=tmp_path)
    assert caught.value.exit_code == 4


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
    with refused(r"cut.gz: .*cut short"):
        read_dataset(tmp_path / "cut.gz")


def test_a_workbook_gives_what_its_csv_gives(tmp_path, clean):
    typed = [["Chats"], [], [None, *(f" {name.title()}" for name in HEADER)], []]
    typed += [[None, *row] for row in CELLS]
    typed[5][3] = "Two_x000D_\nlines "
    path = workbook(tmp_path / "a.xlsx", chats=typed, notes=[["Read me"]])
    with refused(r"a.xlsx\[notes\]:1: .*hide it"):
        read_dataset(path)
    workbook(path, lambda book: setattr(book["n"], "sheet_state", "hidden"), s=typed, n=[["Me"]])
    dataset = read_dataset(path)
    assert dataset.cases == clean
    assert [entry.where for entry in dataset.passed_over] == [f"{path}[n]"]
    merged = workbook(
        tmp_path / "m.xlsx", lambda b: b["s"].merge_cells("A2:A3"), s=[HEADER, *CELLS]
    )
    assert read_dataset(merged).cases == clean
    workbook(merged, lambda b: b["s"].merge_cells("C2:C3"), s=[HEADER, *CELLS])
    with refused(':3: "user" is empty'):  # It is not said twice.
        read_dataset(merged)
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
    with refused(rf"a.xlsx\[s\]:2: cell D2 .*{message}"):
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
    with refused('two columns of the data frame are named "user"'):
        read_dataset(table.rename(columns={"note": "user"}))


def test_the_limit_on_a_file_holds_after_decompression(tmp_path, monkeypatch):
    text = "x" * 30_000
    (tmp_path / "a.gz").write_bytes(gzip.compress(json.dumps({"input": text * 20}).encode()))
    rows = [["conversation_id", "user"], *([n, text] for n in range(20))]
    nested = [{"id": n, "input": {"turns": [text]}} for n in range(20)]
    paths = [workbook(tmp_path / "a.xlsx", s=rows), parquet(tmp_path / "a.parquet", nested)]
    monkeypatch.setattr("oloproof.files.MAX_FILE_BYTES", 200_000)
    for path in (tmp_path / "a.gz", *paths):
        with refused("once unpacked, the file is over the limit"):
            read_dataset(path)
    monkeypatch.setattr("oloproof.files.MAX_FILE_BYTES", 2**30)
    monkeypatch.setattr(files, "MAX_ROW_CHARACTERS", 2000)
    for path in (tmp_path / "a.gz", *paths):
        with refused("the limit is 2,000"):
            read_dataset(path)


def test_a_long_row_is_refused_before_a_library_unpacks_it(tmp_path, monkeypatch):
    rows = [["conversation_id", "user"], [1, *["x" * 100] * 9000]]
    paths = [
        workbook(tmp_path / "a.xlsx", s=rows),
        parquet(tmp_path / "a.parquet", [{"input": [1] * 9000}]),
    ]
    monkeypatch.setattr(files, "MAX_ROW_CHARACTERS", 50_000)
    monkeypatch.delattr(openpyxl, "load_workbook")
    monkeypatch.delattr("oloproof.datasets.sources._present")
    for path in paths:
        with refused("the limit is 50,000"):
            read_dataset(path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xls", b"\xd0\xcf\x11\xe0", "old or password-protected Excel.*save it as"),
        ("a.jsonl.bz2", bz2.compress(b"{}"), "archive; unpack"),
        ("a.zip", b"PK\x03\x04", "archive; unpack"),
        ("a.toml", b'turns = ["a"]', "load it yourself and pass its rows"),
        ("a.parquet", b"PAR1 cut", "Parquet file is damaged"),
        ("a.xlsx", b"PK\x03\x04 cut", "workbook is damaged"),
        ("a.csv", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("zip.csv", b"PK\x03\x04\x81", "archive; unpack"),
        ("bzip2.jsonl", bz2.compress(b"{}"), "archive; unpack"),
        ("twice.gz", gzip.compress(gzip.compress(ONE.encode(), mtime=0), mtime=0), "gzip once"),
        ("a.ods", b"PK\x03\x04", "a spreadsheet of another kind"),
        ("login.json", b"<!DOCTYPE html>\n<html>", "a web page"),
        ("pdf.csv", b"%PDF-1.4\n\xe2", "a document"),
        ("sqlite.json", b"SQLite format 3\0", "pass its rows"),
    ],
)
def test_a_file_that_is_not_read_is_named_for_what_it_is(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with refused(f"{name}: .*{message}"):
        read_dataset(tmp_path / name)


def test_a_table_inside_a_tar_archive_is_not_read_with_its_padding(tmp_path):
    content = b"Title\nquestion,answer\nHi,Ho\n"
    member = tarfile.TarInfo("a.csv")
    member.size = len(content)
    with tarfile.open(tmp_path / "a.csv", "w") as archive:
        archive.addfile(member, io.BytesIO(content))
    with refused("archive; unpack"):
        read_dataset(tmp_path / "a.csv")


@pytest.mark.parametrize("name", ["a.eval", "a.xls", "a.xlsx", "a.txt"])
def test_rows_in_text_are_read_under_any_name(tmp_path, clean, name):
    (tmp_path / name).write_text(CSV)
    assert read_dataset(tmp_path / name).cases == clean
    (tmp_path / name).write_text(json.dumps(ROWS))
    assert read_dataset(tmp_path / name) == read_dataset(ROWS)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    paths = [workbook(tmp_path / "a.xlsx", s=[HEADER]), parquet(tmp_path / "a.parquet", ROWS)]
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    for path in paths:
        with refused(rf"pytest-oloproof\[{path.suffix[1:]}\]"):
            read_dataset(path)


def test_a_folder_passes_over_only_what_holds_no_cases(tmp_path, clean):
    workbook(tmp_path / "clean.xlsx", s=[HEADER, *CELLS, [9, 1, "Not yet in the CSV file"]])
    (tmp_path / "clean.yaml").write_text("- {id: y, turns: [Ho]}")
    for name, text in {"release.yaml": "rules: []", "README.txt": "Chats", "make.py": ""}.items():
        (tmp_path / name).write_text(text)
    dataset = read_dataset(tmp_path)
    assert ([case.id for case in dataset], len(dataset.passed_over)) == (["7", "8", "9", "y"], 3)
    assert "README.txt" in dataset.warnings[0]
    workbook(tmp_path / "clean.xlsx", s=[HEADER, [8, 1, "Edited"]])
    with refused('duplicate id "8"'):
        read_dataset(tmp_path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("more.zip", ""),
        ("more.jsonl.txt", ONE),
        ("more", ONE),
        ("more.yml", "chats: [{trns: [a]}]"),
    ],
)
def test_a_file_in_a_folder_that_may_hold_cases_stops_the_run(tmp_path, clean, name, text):
    (tmp_path / name).write_text(text)
    with refused(f"{name}:"):
        read_dataset(tmp_path)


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
    with refused('duplicate id "1"'):
        read_dataset(tmp_path)
