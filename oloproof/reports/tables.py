"""A result as a pandas data frame."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from oloproof.model.case import Case, Judgment, Trial
from oloproof.model.errors import SetupError
from oloproof.model.result import Result
from oloproof.model.run import Arm
from oloproof.privacy import redacted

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
