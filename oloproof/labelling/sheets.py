"""Labels in a spreadsheet: the rows that are handed out, and reading them back."""

from __future__ import annotations

import collections
import csv
import io
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import attrs

from oloproof.calibration.labels import Judged
from oloproof.files.tables import OtherHeaders, read_table
from oloproof.files.text import read_text
from oloproof.labelling import samples
from oloproof.labelling.samples import ToLabel, Typed
from oloproof.model.answers import GOOD_OR_BAD
from oloproof.model.errors import DatasetError
from oloproof.model.words import suggest
from oloproof.privacy import Masker
from oloproof.reports.wording import printable
from oloproof.store.project import Project, StoredRun

_LARGEST_SHEET = 200_000_000  # bytes
# A sheet with `choices` is an export that has lost its ids, and may be about a judge.
_BY_CASE = OtherHeaders(
    accepts=lambda names: {"case_id", "label"} <= {*names} and "choices" not in names,
    names=frozenset({"label_id", "case_id", "label"}),
)
_CELL = 30_000
"""Excel holds 32,767 characters in a cell, and spills the rest over the following rows."""

# A spreadsheet that expects another separator starts cells after semicolons, tabs and newlines.
_FORMULA = re.compile(r'(\A\s*|[;\t\n]"*)(?=[=+\-@\uff1d\uff0b\uff0d\uff20])')
_FORMULA_GUARD = re.compile(r"""(\A|[;\t\n]"*)'(?='*[=+\-@\uff1d\uff0b\uff0d\uff20])""")
"""The apostrophe that the page's download puts before text which could start a formula."""

_Row = dict[str, str]


@attrs.frozen
class FilledSheet:
    labels: list[Typed]
    blank: int
    """How many rows have no label."""
    unlabelled_notes: int
    """How many of those have a note, which is stored only with a label."""
    by_case: bool
    """Whether its rows name cases, for want of a `label_id`."""


def write_sheet(items: Iterable[ToLabel]) -> bytes:
    rows = [
        {
            "label_id": item.label_id,
            "case_id": item.case.id,
            **({"turn": str(item.turn)} if item.turn else {}),
            "rubric": item.rubric,
            **({"context": item.context} if item.context else {}),
            "transcript": item.transcript,
            "choices": item.choices,
            "label": "",
            "note": "",
        }
        for item in items
    ]
    return sheet(rows)


def sheet(rows: Sequence[Mapping[str, str]]) -> bytes:
    """A CSV file whose cells any spreadsheet opens as text.

    A text too long for one cell goes on in columns named `NAME_2`, `NAME_3`.
    """
    cells = [
        {
            f"{name}_{start // _CELL + 1}" if start else name: _inert(text[start : start + _CELL])
            for name, text in row.items()
            for start in range(0, len(text) or 1, _CELL)
        }
        for row in rows
    ]
    file = io.StringIO()
    writer = csv.DictWriter(file, list(dict.fromkeys(name for row in cells for name in row)))
    writer.writeheader()
    writer.writerows(cells)
    return file.getvalue().encode("utf-8-sig")  # Without the mark, Excel guesses the encoding.


def _inert(text: str) -> str:
    return _FORMULA.sub(r"\1'", printable(text))


def read_sheet(path: Path, project: Project, open_run: Callable[[], StoredRun]) -> FilledSheet:
    """A sheet without `label_id` says good or bad of cases in the run that `open_run` gives."""
    text = read_text(path, DatasetError, _LARGEST_SHEET)
    table = list(read_table(text, str(path), ("label_id", "label"), _BY_CASE))
    rows = {f"{path}:{line}": row for line, row in table if row["label"]}
    if not rows:
        raise DatasetError(f"{path}: its label column is empty; fill it in and save the file")
    by_case = "label_id" not in table[0][1]
    if by_case:
        _add_label_ids(rows, project, open_run())
    labels = [_typed(where, row) for where, row in rows.items()]
    notes = sum(bool(_note(row)) for _, row in table if not row["label"])
    return FilledSheet(
        labels, blank=len(table) - len(rows), unlabelled_notes=notes, by_case=by_case
    )


def _note(row: _Row) -> str:
    return _FORMULA_GUARD.sub(r"\1", row.get("note") or row.get("notes", ""))


def _typed(where: str, row: _Row) -> Typed:
    turn = row.get("note_turn", "")
    if turn and not re.fullmatch(r"[1-9][0-9]{0,5}", turn):
        samples.refuse([f'{where}: note_turn is "{turn:.60}"; give a number from 1, or nothing'])
    return Typed(where, row["label_id"], row["label"], _note(row) or None, int(turn or 0) or None)


def _add_label_ids(rows: dict[str, _Row], project: Project, found: StoredRun) -> None:
    """Give each row the question of the one conversation that its `case_id` and `repeat` name."""
    # An id may be typed as it was printed, which is masked.
    masker = Masker(found.run.info.redact)
    by_case = collections.defaultdict(list)
    for conversation in samples.conversations_in(found):
        by_case[masker.id(conversation.transcript.case.id)].append(conversation)
    problems = []
    chosen = []
    for where, row in rows.items():
        name = masker.id(row["case_id"])
        repeat = row.get("repeat", "")
        meant = [x for x in by_case.get(name, ()) if repeat in ("", str(x.transcript.case.repeat))]
        if len({conversation.item for conversation in meant}) == 1:
            chosen.append(meant[0])
            row["label_id"] = samples.question_id(found, GOOD_OR_BAD, meant[0])
        elif name in by_case:
            problems.append(f'{where}: case "{name:.60}" {_why_not_one(meant, repeat)}')
        else:
            problems.append(
                f'{where}: {found.run.id} has no answered case "{name:.60}"; '
                f"{suggest(name, by_case)}"
            )
    samples.refuse(problems)
    sample = samples.Sample(project, found, GOOD_OR_BAD, chosen)
    sample.record(sample.drawn)


def _why_not_one(meant: list[Judged], repeat: str) -> str:
    if not meant:
        return f'has no repeat "{repeat:.20}"; repeats count from 0'
    if len({conversation.key[1] for conversation in meant}) > 1:
        return "was answered by several systems; name one, as in --run RUN:SYSTEM"
    if len({conversation.key[0] for conversation in meant}) > 1:
        return "is in several suites; label it with oloproof review, or oloproof labels export"
    return f"has {len(meant)} conversations; say which in a repeat column, counting from 0"
