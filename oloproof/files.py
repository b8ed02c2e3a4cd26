"""Reading files as people save them, with a file and a line in every complaint."""

from __future__ import annotations

import collections
import csv
import itertools
import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from oloproof.model.errors import DatasetError, OloproofError, SetupError
from oloproof.model.words import some, suggest

# The text of a file, and one spelling for the names that people type in it.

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


# Tables as people save them: with any separator, a title above the header, and blank rows.

MAX_ROW_CHARACTERS = 20_000_000
_HEADER_WITHIN = 50  # lines
_LINE = re.compile(r"([^\r\n]*+)(?:\r\n?|\n|\Z)")


def row_too_long() -> str:
    return f"the row has too many characters: the limit is {MAX_ROW_CHARACTERS:,}"


class NoHeader(DatasetError):
    """A text or a sheet in which no line is the header of the table that was looked for."""


@attrs.frozen
class OtherHeaders:
    """The headers that will do besides one with the required columns."""

    accepts: Callable[[list[str]], bool]
    names: frozenset[str]
    """The columns that they may have, by which a message picks the line that came nearest."""


def read_table(
    text: str, where: str, required: Sequence[str], others: OtherHeaders | None = None
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's first line number, and its trimmed cells by `normal_name` of their column.

    The header is the first line that has every `required` column, or is one of the `others`.
    Raises DatasetError.
    """
    # The limit is global, so it is only ever raised. No cell is longer than the text.
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = _Lines(text, where)
    header_line, delimiter, names = _header(_splits(lines), where, required, others)
    advice = f"put double quotes around text that contains {delimiter!r}"
    rows = _csv_rows(lines, delimiter, where, header_line)
    return _named(rows, names, where, header_line, advice)


def read_sheet(
    rows: Iterable[tuple[int, list[str]]], where: str, required: Sequence[str], others: OtherHeaders
) -> Iterator[tuple[int, dict[str, str]]]:
    """Like `read_table`, for numbered rows that are in cells already."""
    rows = iter(rows)
    first_rows = ((number, "", cells) for number, cells in itertools.islice(rows, _HEADER_WITHIN))
    header_line, _, names = _header(first_rows, where, required, others)
    return _named(rows, names, where, header_line, "give every column a name")


class _Lines:
    """A text's lines, each measured before it is copied, so that a long row is never parsed."""

    def __init__(self, text: str, where: str) -> None:
        self._matches = enumerate(_LINE.finditer(text), 1)
        self._where = where
        self._row: tuple[int, int] | None = None

    def end_row(self) -> None:
        """Say that the next line begins a row. A quoted cell may run over several lines."""
        self._row = None

    def __iter__(self) -> Iterator[str]:
        for number, line in self._matches:
            self._row = self._row or (number, line.start())
            first_line, start = self._row
            if line.end(1) - start > MAX_ROW_CHARACTERS:
                raise DatasetError(f"{self._where}:{first_line}: {row_too_long()}")
            yield line[1] + "\n"


def _csv_rows(
    lines: _Lines, delimiter: str, where: str, header_line: int
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = header_line + 1
    try:
        for cells in reader:
            yield line, cells
            lines.end_row()
            line = header_line + reader.line_num + 1
    except csv.Error as problem:
        raise DatasetError(
            f"{where}:{line}: unbalanced quotes ({problem}); put double quotes around the whole "
            "cell, and write each one inside it twice"
        ) from None


def _named(
    rows: Iterator[tuple[int, list[str]]],
    names: list[str],
    where: str,
    header_line: int,
    advice: str,
) -> Iterator[tuple[int, dict[str, str]]]:
    if twice := [name for name, n in collections.Counter(names).items() if name and n > 1]:
        raise DatasetError(f'{where}:{header_line}: two columns are named "{twice[0]}"; rename one')
    last = len(names) - 1
    for line, raw in rows:
        cells = [cell.strip() for cell in raw]
        cells += [""] * (len(names) - len(raw))
        # Files that were joined end to end repeat their header.
        may_be_header = len(cells[last]) < 2 * len(names[last]) + 2
        if cells[0] == "```" and not any(cells[1:]):
            continue  # The end of a block that was copied from a page.
        if not any(cells) or (may_be_header and _is_repeat(cells, names)):
            continue
        if any(cells[len(names) :]):
            raise DatasetError(
                f"{where}:{line}: the row has {len(cells)} cells and the "
                f"header {len(names)}; {advice}"
            )
        yield line, {name: cell for name, cell in zip(names, cells, strict=False) if name}


def _is_repeat(cells: list[str], names: list[str]) -> bool:
    return normal_name(cells[len(names) - 1]) == names[-1] and _names(cells) == names


def _names(cells: Sequence[str]) -> list[str]:
    names = [normal_name(cell) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _splits(lines: _Lines) -> Iterator[tuple[int, str, list[str]]]:
    """Each of the first lines, split at each delimiter that it may have."""
    delimiters = ",\t;|"
    for number, line in enumerate(itertools.islice(lines, _HEADER_WITHIN), 1):
        lines.end_row()
        if declared := re.match(r'"?sep=(.)', line, re.IGNORECASE):
            delimiters = declared[1] + delimiters
            continue
        for delimiter in delimiters:
            reader = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
            yield number, delimiter, next(reader)


def _header(
    candidates: Iterator[tuple[int, str, list[str]]],
    where: str,
    required: Sequence[str],
    others: OtherHeaders | None,
) -> tuple[int, str, list[str]]:
    """Consume the lines up to the header: its number, its delimiter and its names."""
    nearest: tuple[tuple[int, int], int, list[str]] = (0, 0), 1, []
    for number, delimiter, cells in candidates:
        names = _names(cells)
        matches = len({*required} & {*names})
        if matches == len(required) or (others is not None and others.accepts(names)):
            return number, delimiter, names
        if others is not None:
            matches = len(others.names.intersection(names))
        if (rank := (matches, min(len(names), 2))) > nearest[0]:
            nearest = rank, number, names
    _, number, names = nearest
    raise NoHeader(
        f"{where}:{number}: a table needs a header row with the columns {', '.join(required)}; "
        f"found {some((name[:40] for name in names), 12) or 'no text'}"
    )


# Read a YAML settings file so that every complaint can name its line.

MAX_BYTES = 1_000_000
MAX_DEPTH = 50
MAX_VALUES = 100_000
"""With every alias written out."""
_BARE_STAR = re.compile(r"[:\[,-]\s*\*\s*([,}\]#]|$)")


@attrs.frozen
class Located:
    """A value, and the `file:line` where it stands."""

    value: Any
    file: str
    line: int | None = None

    @property
    def where(self) -> str:
        return self.file if self.line is None else f"{self.file}:{self.line}"

    def error(self, problem: str) -> SetupError:
        return SetupError(f"{self.where}: {problem}")

    def _child(self, key: Any) -> Located:
        positions = getattr(getattr(self.value, "lc", None), "data", None) or {}
        line = positions[key][0] + 1 if key in positions else self.line
        return Located(self.value[key], self.file, line)

    def items(self, what: str) -> Iterator[Located]:
        if not isinstance(self.value, list | tuple):
            raise self.error(f"{what} must be a list; found {self.value!r:.80}")
        return map(self._child, range(len(self.value)))

    def keys(self, what: str, known: Collection[str] | None = None) -> dict[str, Located]:
        """The entries of a mapping, by key in lower case with underscores."""
        if not isinstance(self.value, Mapping):
            raise self.error(
                f"{what} must be a mapping of keys to values; found {self.value!r:.80}"
            )
        entries: dict[str, Located] = {}
        for key in self.value:
            name = normal_word(key)
            entry = self._child(key)
            if known is not None and name not in known:
                raise entry.error(f'{what} has unknown key "{key}"; {suggest(name, known)}')
            if name in entries:
                raise entry.error(f'{what} has duplicate key "{key}"; keep one')
            entries[name] = entry
        return entries


def normal_word(word: object) -> str:
    return re.sub(r"[\s-]+", "_", str(word).strip().casefold())


def read_yaml(path: Path, name: str) -> Located:
    """`name` is what messages call the file."""
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    text = read_text(path, SetupError, MAX_BYTES)
    try:
        _check_size(YAML().parse(text), name)
        return Located(YAML().load(text), name, 1)
    except YAMLError as error:
        line, problem = explain(error)
        if line is not None and _BARE_STAR.search("".join(text.splitlines()[line - 1 : line])):
            problem += '; write "*" in quotes'
        raise Located(None, name, line).error(problem) from None
    except (ValueError, TypeError) as error:  # Such as the date 2026-13-01.
        raise SetupError(f"{name}: not valid YAML: {error}") from None


def explain(error: Exception) -> tuple[int | None, str]:
    """The line of a YAML parser's error, where it has one, and what is wrong there."""
    mark = getattr(error, "problem_mark", None)
    line = None if mark is None else mark.line + 1
    problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
    if duplicate := re.match(r'found (duplicate key ".*?") with', problem):
        return line, f"{duplicate[1]}; keep one"
    if "\\t" in problem:
        return line, "YAML allows no tab here; indent with spaces"
    return line, f"not valid YAML: {problem}"


def _check_size(events: Iterator[Any], name: str) -> None:
    """Refuse deep nesting and alias bombs before anything is built."""
    from ruamel.yaml import events as kinds

    total = 0
    sizes: dict[str, int] = {}
    opened: list[tuple[str, int]] = []
    for event in events:
        if isinstance(event, kinds.CollectionStartEvent):
            opened.append((event.anchor, total))
            sizes[event.anchor] = MAX_VALUES  # An alias to it from inside would never end.
        elif isinstance(event, kinds.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = total - before
        total += sizes.get(event.anchor, 1) if isinstance(event, kinds.AliasEvent) else 1
        here = Located(None, name, event.start_mark.line + 1)
        if len(opened) > MAX_DEPTH:
            raise here.error(f"nested deeper than the limit of {MAX_DEPTH} levels")
        if total > MAX_VALUES:
            raise here.error(f"over the limit of {MAX_VALUES:,} values, with aliases written out")
