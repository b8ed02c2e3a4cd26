"""Keep a case that failed, by adding it to a dataset."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

import attrs

from oloproof.datasets import read_dataset, write_row
from oloproof.model.case import Case
from oloproof.model.codec import digest
from oloproof.model.errors import DatasetError, SetupError
from oloproof.privacy import Masker

_ADVICE = "pin to another .jsonl file, and give the test both files"


def pin(case: Case, path: Path, masker: Masker) -> str | None:
    """Append the case, masked, and leave every byte that the file has as it is.

    Where the file asks and expects the same already, nothing is added and that row's id is given.
    """
    case = masker.record(attrs.evolve(case, repeat=0, recording=None))
    content = _content(path)
    for other in _cases(path, content):
        masked = masker.record(attrs.evolve(other, recording=None))
        if digest([masked.input, masked.expected]) == digest([case.input, case.expected]):
            return other.id
        if masked.id == case.id:
            raise SetupError(
                f'{path} has another case with the id "{case.id}"; give this one its own with --id'
            )
    newline = b"\r\n" if b"\r\n" in content else b"\n"
    # A lone surrogate becomes the JSON escape that stands for it.
    row = json.dumps(write_row(case), ensure_ascii=False).encode(errors="backslashreplace")
    opening = newline if content and not content.endswith(b"\n") else b""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(opening + row + newline)
    except OSError as error:
        raise DatasetError(f"{path}: cannot be written: {error.strerror}") from None
    return None


def _content(path: Path) -> bytes:
    """The file's bytes, if a line of JSON may follow them."""
    if path.suffix.lower() not in (".jsonl", ".ndjson"):
        raise SetupError(f"--to {path}: a case is added as a line of JSON; {_ADVICE}")
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return b""
    except OSError as error:
        raise DatasetError(f"{path}: cannot be read: {error.strerror}") from None
    if not json.detect_encoding(content).startswith("utf-8"):
        raise SetupError(f"{path} is not in UTF-8; save it so, or {_ADVICE}")
    if (path.parent / "run.json").exists() and path.name == "cases.jsonl":
        raise SetupError(f"{path} is part of a bundle, which a new row would damage; {_ADVICE}")
    return content


def _cases(path: Path, content: bytes) -> Sequence[Case]:
    lines = content.decode("utf-8-sig", errors="replace").splitlines()
    if all(not line.strip() or line.lstrip().startswith(("#", "//")) for line in lines):
        return ()
    dataset = read_dataset(path)
    if "table" in dataset.formats:
        raise SetupError(f"{path} holds a table, which a line of JSON would damage; {_ADVICE}")
    return dataset
