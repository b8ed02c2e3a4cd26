"""The text of a file, and one spelling for the names that people type in it."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path

from oloproof.model.errors import DatasetError, OloproofError

MAX_FILE_BYTES = 2**30
"""The limit on a dataset's file, which is held in memory while it is read."""


def read_text(path: str | Path, error: type[OloproofError], limit: int | None = None) -> str:
    """A file's text. Raises `error` if it cannot be read or has more than `limit` bytes."""
    return decode_text(read_bytes(path, error, limit), path, error)


def read_bytes(path: str | Path, error: type[OloproofError], limit: int | None = None) -> bytes:
    """A file's bytes. Raises `error` if it cannot be read or has more than `limit` of them."""
    try:
        with open(path, "rb") as file:
            if limit is not None and (size := os.fstat(file.fileno()).st_size) > limit:
                raise error(f"{path}: the file has {size:,} bytes and the limit is {limit:,}")
            return file.read()
    except FileNotFoundError:
        raise error(f"{path}: no such file") from None
    except IsADirectoryError:
        raise error(f"{path}: this is a folder; name a file") from None
    except OSError as problem:
        raise error(f"{path}: cannot be read: {problem.strerror}") from None


def check_unpacked(path: Path, size: int) -> None:
    """Hold a compressed file to the limit as well, by the size that it has once it is unpacked."""
    if size > MAX_FILE_BYTES:
        raise DatasetError(
            f"{path}: once unpacked, the file is over the limit of {MAX_FILE_BYTES:,} bytes"
        )


def decode_text(data: bytes, path: str | Path, error: type[OloproofError]) -> str:
    """The text in some bytes, which are UTF-8, UTF-16 or UTF-32, with or without a BOM."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as problem:
        line = problem.object.count(b"\n", 0, problem.start) + 1
        raise error(
            f"{path}:{line}: not {problem.encoding.upper()} text (byte "
            f"0x{problem.object[problem.start]:02x}); save the file in the UTF-8 encoding "
            '(from a spreadsheet, as "CSV UTF-8")'
        ) from None


def normal_name(name: str) -> str:
    """One spelling for a key or column: `Group ID`, `groupId` and `group-id` give `group_id`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).casefold()
    return re.sub(r"[\W_]+", "_", words).strip("_")
