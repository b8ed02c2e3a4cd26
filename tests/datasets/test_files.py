import json

import pytest

from oloproof.datasets import files, read_dataset
from oloproof.files.text import read_text
from oloproof.model.errors import DatasetError, SetupError

ROWS = [{"id": "größe[1]", "turns": ["a\u2028b\x85c"]}, {"id": 2, "turns": ["你好"]}]
ONE, TWO = (json.dumps(row, ensure_ascii=False) for row in ROWS)


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "d.jsonl").write_bytes(text.encode(encoding))
        return read_dataset("d.jsonl", base=tmp_path)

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
        json.dumps(ROWS, indent=2),
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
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
    with pytest.raises(DatasetError, match=message):
        read(text)


def nested(depth):
    return '{"input": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"


def test_nesting_is_limited(read):
    assert len(read(nested(100))) == 1
    for depth in (101, 100_000):
        with pytest.raises(DatasetError, match=r":1: .*more than 100 levels"):
            read(nested(depth))
    with pytest.raises(DatasetError, match=r"row 1: .*more than 100 levels"):
        read_dataset([json.loads(nested(101))])


@pytest.mark.parametrize("template", ['{"input": "%s"}', "conversation_id,user\na,%s"])
def test_the_size_of_a_row_is_limited(read, monkeypatch, template):
    monkeypatch.setattr(files, "MAX_ROW_CHARACTERS", 2000)
    assert len(read(template % ("x" * 1900))) == 1
    with pytest.raises(DatasetError, match="the limit is 2,000"):
        read(template % ("x" * 2001))


def test_a_folder_is_read_whole_and_each_file_once(tmp_path):
    for name in ("b.jsonl", "a/deep.JSON", ".cache/x.json", "README.md", "old.jsonl.gz"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps({"id": name, "input": name}))
    (tmp_path / "c.tsv").write_text("conversation_id\tuser\nc\tHi")
    dataset = read_dataset([tmp_path, tmp_path / "b.jsonl"])
    assert [case.id for case in dataset] == ["a/deep.JSON", "b.jsonl", "c"]
    assert dataset.formats == ("native", "table")
    assert [entry.where for entry in dataset.left_out] == [str(tmp_path / "old.jsonl.gz")]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent", "no such file"),
        (".", "is a folder"),
        ("latin", r"latin:2: not UTF-8 text \(byte 0xe9\)"),
        ("large", "11 bytes and the limit is 10"),
    ],
)
def test_an_unreadable_file_raises_the_callers_error(tmp_path, name, message):
    (tmp_path / "latin").write_bytes("a\ncafé!".encode("cp1252"))
    (tmp_path / "large").write_text("x" * 11)
    with pytest.raises(SetupError, match=message):
        read_text(tmp_path / name, SetupError, limit=10)
