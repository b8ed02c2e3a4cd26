"""What kind of file a path is, and for a kind that is not read, how to convert it."""

from __future__ import annotations

import gzip
import io
import os
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from oloproof.datasets import files
from oloproof.model.errors import DatasetError

TEXT = (".json", ".jsonl", ".ndjson", ".csv", ".tsv")
YAML = (".yaml", ".yml")
_PACKED = {".gz": b"\x1f\x8b", ".xlsx": b"PK\x03\x04", ".xlsm": b"PK\x03\x04", ".parquet": b"PAR1"}

_UNPACK = "unpack it, or compress each file with gzip"
_SAVE = "save it as .xlsx or CSV"
_TYPE = "write the conversations as YAML, or as a table with a row for each message"
_BY_SUFFIX = {
    ".zip": f"a ZIP archive; {_UNPACK}",
    ".tar": f"a tar archive; {_UNPACK}",
    ".tgz": f"a tar archive; {_UNPACK}",
    ".7z": f"a 7-Zip archive; {_UNPACK}",
    ".zst": f"a Zstandard file; {_UNPACK}",
    ".bz2": f"a bzip2 file; {_UNPACK}",
    ".xz": f"an xz file; {_UNPACK}",
    ".xls": f"an old or password-protected Excel workbook; {_SAVE}",
    ".xlsb": f"a binary Excel workbook; {_SAVE}",
    ".ods": f"an OpenDocument spreadsheet; {_SAVE}",
    ".numbers": f"a Numbers spreadsheet; {_SAVE}",
    ".sqlite": "an SQLite database; pass its rows, as from pandas.read_sql",
    ".db": "a database; pass its rows, as from pandas.read_sql",
    ".arrow": "an Arrow file; load it with pyarrow and pass the table, or save it as Parquet",
    ".feather": "a Feather file; pass pandas.read_feather(path), or save it as Parquet",
    ".avro": "an Avro file; convert it to JSON Lines or Parquet",
    ".pkl": "a pickle, which can run code; if you trust it, load it yourself and pass its rows",
    ".pb": "a protobuf file; export the spans as OTLP JSON",
    ".eval": "an Inspect log; read the task's dataset, or pass the messages of its samples",
    ".toml": "a TOML file; load it with tomllib and pass its rows, or write them as YAML",
    ".xml": "an XML file; convert it to JSON Lines",
    ".html": "a web page; if it is an export, take the JSON or CSV one instead",
    ".pdf": f"a PDF document; {_TYPE}",
    ".docx": f"a Word document; {_TYPE}",
    ".txt": f"plain text; if it is JSON or CSV, name it so, and otherwise {_TYPE}",
}
_BY_START = {
    b"\x28\xb5\x2f\xfd": ".zst",
    b"BZh9": ".bz2",
    b"\xfd7zXZ": ".xz",
    b"7z\xbc\xaf": ".7z",
    b"\xd0\xcf\x11\xe0": ".xls",
    b"SQLite format 3": ".sqlite",
    b"ARROW1": ".arrow",
    b"\xff\xff\xff\xff": ".arrow",
    b"Obj\x01": ".avro",
    b"\x80\x04": ".pkl",
    b"\x80\x05": ".pkl",
    b"%PDF-": ".pdf",
    b"<?xml": ".xml",
    b"<!DOCTYPE html": ".html",
}
_BY_MEMBER = {"content.xml": ".ods", "word/document.xml": ".docx", "xl/workbook.bin": ".xlsb"}


class NotRead(DatasetError):
    """A file that is no dataset as it stands. In a folder it is listed, and stops nothing."""

    def __init__(self, path: Path | str, why: str) -> None:
        super().__init__(f"{path}: {why}")
        self.why = why


def suffix_of(path: Path) -> str:
    """The suffix that says what a file holds once it is decompressed."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def advice_for(suffix: str) -> str | None:
    """What a kind of data file that is not read is, and how to convert it."""
    return f"this is {_BY_SUFFIX[suffix]}" if suffix in _BY_SUFFIX else None


def is_read(path: Path) -> bool:
    """Whether a file in a folder is named as a dataset."""
    if path.name.startswith((".", "~$")):  # The second is the lock on a workbook that is open.
        return False
    return suffix_of(path) in (*TEXT, *YAML, *_PACKED)


def list_folder(folder: Path) -> Iterator[Path]:
    """Everything in and below a folder, by name. Hidden folders and links are not entered."""
    try:
        paths = sorted(folder.iterdir())
    except OSError as problem:
        raise DatasetError(f"{folder}: cannot be read: {problem.strerror}") from None
    for path in paths:
        if os.path.isdir(path) and not path.is_symlink() and not path.name.startswith("."):
            yield from list_folder(path)
        else:
            yield path


def check_name(path: Path, data: bytes) -> None:
    start = _PACKED.get(path.suffix.lower())
    if start is not None and not data.startswith((start, *_BY_START)):
        raise NotRead(path, f"its content is not what {path.suffix} says; correct its name")


def unpacked(path: Path, data: bytes) -> bytes:
    """A file's bytes, decompressed if they are gzip's, within the limit on a file."""
    if not data.startswith(_PACKED[".gz"]):
        return data
    try:
        data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(files.MAX_FILE_BYTES + 1)
    except (OSError, EOFError, zlib.error) as problem:
        raise DatasetError(f"{path}: the gzip file is damaged or cut short: {problem}") from None
    files.check_unpacked(path, len(data))
    return data


def kind_of(path: Path, data: bytes) -> str:
    """`xlsx`, `parquet`, `yaml` or `text`. Raises NotRead for what is known to be none of them."""
    if data.startswith(_PACKED[".parquet"]):
        return "parquet"
    suffix = next((name for start, name in _BY_START.items() if data.startswith(start)), None)
    if data.startswith(_PACKED[".xlsx"]):
        suffix = _zip_suffix(path, data)
        if suffix == ".xlsx":
            return "xlsx"
    elif data[257:263] in (b"ustar\0", b"ustar "):
        suffix = ".tar"
    elif data.startswith(_PACKED[".gz"]):
        raise NotRead(path, "this file was compressed twice; unpack it once")
    elif data.startswith(b"version https://git-lfs"):
        raise DatasetError(f"{path}: this is a Git LFS pointer, not the data; run git lfs pull")
    if suffix is not None:
        raise NotRead(path, str(advice_for(suffix)))
    return "yaml" if suffix_of(path) in YAML else "text"


def _zip_suffix(path: Path, data: bytes) -> str:
    try:
        members = zipfile.ZipFile(io.BytesIO(data)).infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as problem:
        raise DatasetError(f"{path}: the file is damaged or cut short: {problem}") from None
    names = {member.filename for member in members}
    if "xl/workbook.xml" in names:
        # zipfile never gives more of a member than the size that it declares.
        files.check_unpacked(path, sum(member.file_size for member in members))
        return ".xlsx"
    if suffix_of(path) in (".eval", ".numbers"):
        return suffix_of(path)
    return next((suffix for name, suffix in _BY_MEMBER.items() if name in names), ".zip")
