"""Add rows to a JSONL dataset, and leave every byte that the file has as it is."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

from oloproof.datasets.native import write_row
from oloproof.datasets.reader import read_dataset
from oloproof.files import read_bytes
from oloproof.model.case import Case
from oloproof.model.errors import DatasetError, SetupError

_ADVICE = "name another .jsonl file, and give the test both files"


def cases_before_appending(path: Path) -> Sequence[Case]:
    """The cases that a file has, if any. Refuses a file that one more line of JSON would damage."""
    if path.suffix.lower() not in (".jsonl", ".ndjson"):
        raise SetupError(f"{path}: a case is added as a line of JSON; {_ADVICE}")
    content = _content(path)
    if not json.detect_encoding(content).startswith("utf-8"):
        raise SetupError(f"{path} is not in UTF-8; save it so, or {_ADVICE}")
    if (path.parent / "run.json").exists() and path.name == "cases.jsonl":
        raise SetupError(f"{path} is part of a bundle, which a new row would damage; {_ADVICE}")
    lines = content.decode("utf-8-sig", errors="replace").splitlines()
    if all(not line.strip() or line.lstrip().startswith(("#", "//")) for line in lines):
        return ()
    dataset = read_dataset(path)
    if "table" in dataset.formats:
        raise SetupError(f"{path} holds a table, which a line of JSON would damage; {_ADVICE}")
    return dataset


def append_case(case: Case, path: Path) -> None:
    """Add one line in a single write, so that a killed process leaves only whole rows."""
    content = _content(path)  # It is read each time, since someone may be editing the file.
    newline = b"\r\n" if b"\r\n" in content else b"\n"
    opening = newline if content and not content.endswith(b"\n") else b""
    # A lone surrogate becomes the JSON escape that stands for it.
    row = json.dumps(write_row(case), ensure_ascii=False).encode(errors="backslashreplace")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(opening + row + newline)
    except OSError as error:
        raise DatasetError(f"{path}: cannot be written: {error.strerror}") from None


def _content(path: Path) -> bytes:
    return read_bytes(path, DatasetError) if path.exists() else b""
