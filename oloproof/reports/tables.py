"""Tables for other programs: a result as a pandas data frame, and rows as a spreadsheet."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from oloproof.model.case import Case, Judgment, Trial
from oloproof.model.errors import SetupError
from oloproof.model.result import Result
from oloproof.model.run import Arm
from oloproof.privacy import redacted
from oloproof.reports.wording import printable

_COLUMNS = {
    "suite": "string",
    "system": "string",
    "case_id": "string",
    "repeat": "Int64",
    "group_id": "string",
    "criterion": "string",
    "turn": "Int64",
    "status": "string",
    "passed": "boolean",
    "score": "Float64",
    "label": "string",
    "rationale": "string",
    "error": "string",
}
"""With these types a missing value is NA, and never False or 0."""

_CELL = 30_000
"""Excel holds 32,767 characters in a cell, and spills the rest over the following rows."""

# A spreadsheet that expects another separator starts cells after semicolons, tabs and newlines.
_FORMULA = re.compile(r'(\A\s*|[;\t\n]"*)(?=[=+\-@\uff1d\uff0b\uff0d\uff20])')


def result_frame(result: Result) -> Any:
    """A data frame with a row for each verdict."""
    try:
        import pandas
    except ImportError:
        raise SetupError("to_pandas needs pandas; run: pip install pandas") from None

    result = redacted(result, with_rows=True)
    rows = [
        _row(arm, case, judgment)
        for arm in result.arms
        for case, trial in arm
        if (arm.suite.name, arm.system, *case.key) not in result.not_reached
        for judgment in _judgments(arm, case, trial)
    ]
    rows += [
        _row(arm, case, judgment) for arm in result.arms for case, judgment in _preferences(arm)
    ]
    keys = dict.fromkeys(key for row in rows for key in row)
    return pandas.DataFrame(rows, columns=list({**_COLUMNS, **keys})).astype(_COLUMNS)


def _judgments(arm: Arm, case: Case, trial: Trial | None) -> Iterator[Judgment]:
    """A planned verdict that was never reached has a row too, as it counts in the metric."""
    cause = "did not run" if trial is None else trial.recording.error or "was not evaluated"
    for spec in arm.suite.evaluators:
        own = [j for j in trial.judgments if j.criterion == spec.criterion] if trial else []
        planned = arm.suite.planned_turns(case) if spec.scope == "turn" else None
        turns = range(1, planned + 1) if planned else [None]
        yield from own or (Judgment(criterion=spec.criterion, turn=t, error=cause) for t in turns)


def _preferences(arm: Arm) -> Iterator[tuple[Case, Judgment]]:
    cases = {case.key: case for case in arm.suite.cases}
    return ((cases[found.key[2:]], found.judgment) for found in arm.preferences)


def _row(arm: Arm, case: Case, judgment: Judgment) -> dict[str, Any]:
    status = "excluded" if judgment.excluded else "observed"
    row = {
        "suite": arm.suite.name,
        "system": arm.system,
        "case_id": case.id,
        "repeat": case.repeat,
        "group_id": case.group_id,
        "criterion": judgment.criterion,
        "turn": judgment.turn,
        "status": status if judgment.error is None else "missing",
        "passed": judgment.passed,
        "score": judgment.score,
        "label": judgment.label,
        "rationale": judgment.rationale or None,
        "error": judgment.error,
        **{f"metadata.{key}": value for key, value in case.metadata.items()},
    }
    return {_storable(key): _storable(value) for key, value in row.items()}


def _storable(value: Any) -> Any:
    """pandas may keep text as UTF-8, which has no lone surrogates."""
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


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
