"""Text, tables and YAML as people save them, with a file and a line in every complaint."""

from __future__ import annotations

import collections
import contextlib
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

MAX_FILE_BYTES = 2**30
"""The limit on a dataset's file, which is held in memory while it is read."""
MAX_ROW_CHARACTERS = 20_000_000
_MAX_SETTINGS_BYTES = 1_000_000
_MAX_YAML_DEPTH = 100
_VALUE_COST = 8
"""The characters that a YAML value counts for beyond its text, so that empty ones are not free."""
_HEADER_WITHIN = 50  # lines
_LINE = re.compile(r"([^\r\n]*+)(?:\r\n?|\n|\Z)")

Sheet = Iterable[tuple[int, list[str]]]
"""Each row's first line number, and its cells."""
Lines = Iterator[tuple[int, dict[str, str]]]
"""The same, with the cells trimmed and by `normal_name` of their column."""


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


def check_row(where: str, size: int) -> None:
    if size > MAX_ROW_CHARACTERS:
        raise DatasetError(f"{where}: {row_too_long()}")


def row_too_long() -> str:
    return f"the row has too many characters: the limit is {MAX_ROW_CHARACTERS:,}"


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


# A table may have any separator, a title above its header, and blank rows.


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
) -> Lines:
    """The rows below the first line that has every `required` column, or is one of the `others`."""
    # The limit is global, so it is only ever raised. No cell is longer than the text.
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = _LINE.finditer(text)
    header_line, delimiter, names = _header(_splits(lines, where), where, required, others)
    advice = f"put double quotes around text that contains {delimiter!r}"
    return _named(_csv_rows(lines, delimiter, where, header_line), names, where, advice)


def read_sheet(rows: Sheet, where: str, required: Sequence[str], others: OtherHeaders) -> Lines:
    """Like `read_table`, for numbered rows that are in cells already."""
    rows = iter(rows)
    first_rows = ((number, "", cells) for number, cells in itertools.islice(rows, _HEADER_WITHIN))
    _, _, names = _header(first_rows, where, required, others)
    return _named(rows, names, where, "give every column a name")


def _csv_rows(
    lines: Iterator[re.Match[str]], delimiter: str, where: str, header_line: int
) -> Sheet:
    number = header_line + 1
    size = 0

    def measured() -> Iterator[str]:
        # A row is measured before it is copied or parsed, and may run over several lines.
        nonlocal size
        for line in lines:
            size += line.end() - line.start()
            if size > MAX_ROW_CHARACTERS:
                raise DatasetError(f"{where}:{number}: {row_too_long()}")
            yield line[1] + "\n"

    reader = csv.reader(measured(), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield number, cells
            number = header_line + reader.line_num + 1
            size = 0
    except csv.Error as problem:
        raise DatasetError(
            f"{where}:{number}: unbalanced quotes ({problem}); put double quotes around the whole "
            "cell, and write each one inside it twice"
        ) from None


def _named(rows: Sheet, names: list[str], where: str, advice: str) -> Lines:
    last = len(names) - 1
    for line, raw in rows:
        cells = [cell.strip() for cell in raw]
        cells += [""] * (len(names) - len(raw))
        if cells[0] in ("", "```") and not any(cells[1:]):
            continue  # It is blank, or ends a block that was copied from a page.
        # Files that were joined end to end repeat their header. The first tests are for speed.
        is_short = len(cells[last]) < 2 * len(names[last]) + 2
        if is_short and normal_name(cells[last]) == names[last] and _names(cells) == names:
            continue
        if any(cells[len(names) :]):
            raise DatasetError(
                f"{where}:{line}: the row has {len(cells)} cells and the "
                f"header {len(names)}; {advice}"
            )
        yield line, {name: cell for name, cell in zip(names, cells, strict=False) if name}


def _names(cells: Sequence[str]) -> list[str]:
    names = [normal_name(cell) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _splits(lines: Iterator[re.Match[str]], where: str) -> Iterator[tuple[int, str, list[str]]]:
    """Each of the first lines, split at each delimiter that it may have."""
    delimiters = ",\t;|"
    for number, line in enumerate(itertools.islice(lines, _HEADER_WITHIN), 1):
        check_row(f"{where}:{number}", line.end() - line.start())
        if declared := re.match(r'"?sep=(.)', line[1], re.IGNORECASE):
            delimiters = declared[1] + delimiters
            continue
        for delimiter in delimiters:
            reader = csv.reader([line[1]], delimiter=delimiter, skipinitialspace=True)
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
            if twice := [name for name, n in collections.Counter(names).items() if name and n > 1]:
                raise DatasetError(
                    f'{where}:{number}: two columns are named "{twice[0]}"; rename one'
                )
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


# YAML is read so that every complaint can name its line.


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
    """A file of settings. `name` is what messages call it."""
    from ruamel.yaml import YAML

    text = read_text(path, SetupError, _MAX_SETTINGS_BYTES)
    list(yaml_events(text, name, SetupError, _MAX_SETTINGS_BYTES))
    with _parsing_yaml(name, SetupError):
        return Located(YAML().load(text), name, 1)


def yaml_events(text: str, name: str, error: type[OloproofError], limit: int) -> Iterator[Any]:
    """The parser's events. Deep nesting and alias bombs raise `error` before they are built."""
    from ruamel.yaml import YAML, events

    length = len(text)  # With the aliases so far written out.
    passed = 0  # The cost of all the values so far, by which each anchor's own is measured.
    costs: dict[str, int] = {}
    opened: list[tuple[str, int]] = []
    with _parsing_yaml(name, error):
        for event in YAML(typ="safe", pure=True).parse(text):
            where = f"{name}:{event.start_mark.line + 1}"
            if isinstance(event, events.AliasEvent):
                if event.anchor not in costs:
                    problem = "names no finished anchor; put quotes around text, as * marks aliases"
                    raise error(f"{where}: *{event.anchor} {problem}")
                passed += costs[event.anchor]
                length += costs[event.anchor]
            elif isinstance(event, events.NodeEvent):
                costs.pop(event.anchor, None)
                opened.append((event.anchor, passed))
                passed += _VALUE_COST + len(getattr(event, "value", ""))
            if isinstance(event, events.ScalarEvent | events.CollectionEndEvent):
                anchor, before = opened.pop()
                costs[anchor] = passed - before
            if len(opened) > _MAX_YAML_DEPTH:
                raise error(f"{where}: nested deeper than the limit of {_MAX_YAML_DEPTH} levels")
            if length > limit:
                problem = f"the file is over the limit of {limit:,} characters for YAML"
                raise error(f"{where}: with its aliases written out, {problem}")
            yield event


@contextlib.contextmanager
def _parsing_yaml(name: str, error: type[OloproofError]) -> Iterator[None]:
    """Raise `error` for whatever the parser raises, after its line if it has one."""
    try:
        yield
    except OloproofError:
        raise
    except Exception as raised:  # A date like 2026-13-01, or a bad escape, is no YAMLError.
        mark = getattr(raised, "problem_mark", None)
        where = name if mark is None else f"{name}:{mark.line + 1}"
        problem = getattr(raised, "problem", None) or str(raised).partition("\n")[0]
        if duplicate := re.match(r'found (duplicate key ".*?") with', problem):
            raise error(f"{where}: {duplicate[1]}; keep one") from None
        if "\\t" in problem:
            raise error(f"{where}: YAML allows no tab here; indent with spaces") from None
        advice = 'If it is text, quote it: write "*" in quotes, and whatever holds ": "'
        raise error(f"{where}: not valid YAML: {problem}. {advice}") from None
