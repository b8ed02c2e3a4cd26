"""Every value that a metric was planned to have: observed, unknown or excluded."""

from __future__ import annotations

import collections
import enum
import itertools
import math

import attrs

from oloproof.model.case import Case, Trial
from oloproof.model.run import Arm, Suite
from oloproof.model.spec import EvaluatorSpec

NOT_RUN = "did not run"


@attrs.frozen
class Series:
    """What one metric counts."""

    name: str
    spec: EvaluatorSpec
    label: str | None = None
    power: int | None = None
    """The j of `pass^j`."""

    @property
    def value_range(self) -> tuple[float, float]:
        return self.spec.score_range or (0.0, 1.0)

    @property
    def is_pass_rate(self) -> bool:
        return self.spec.is_pass_rate and self.label is None and self.power is None


def series_of(suite: Suite) -> dict[str, Series]:
    trials = max(collections.Counter(case.id for case in suite.cases).values())
    found = []
    for spec in suite.evaluators:
        found += [Series(name, spec, label) for name, label in spec.metrics.items()]
        if trials > 1 and spec.is_pass_rate and spec.scope == "case":
            found += [
                Series(f"{spec.criterion}.pass^{j}", spec, power=j) for j in range(1, trials + 1)
            ]
    return {series.name: series for series in found}


@attrs.frozen(cache_hash=True)
class Unknown:
    """A missing value: the least and the most that it could have been, and why it is missing."""

    low: float
    high: float
    cause: str


class Absent(enum.Enum):
    EXCLUDED = enum.auto()
    UNPLAYED = enum.auto()
    """A turn that a simulated user was allowed and did not need."""


Cell = float | Unknown | Absent
Row = tuple[Case, tuple[Cell, ...]]


def rows_of(arm: Arm, series: Series) -> list[Row]:
    """A row for each planned trial; for `pass^j`, for each case."""
    turns = 1
    if series.spec.scope == "turn":
        # For a lost conversation with no script, the longest one seen stands in.
        recorded = (trial.recording.conversation for trial in arm.trials.values())
        turns = max((c.declared_turns for c in recorded if c), default=1)
    rows = [(case, _cells(arm.suite, series, case, trial, turns)) for case, trial in arm]
    return rows if series.power is None else _powers(rows, series.power)


def _cells(
    suite: Suite, series: Series, case: Case, trial: Trial | None, turns: int
) -> tuple[Cell, ...]:
    spec, cause = series.spec, NOT_RUN
    planned = (suite.planned_turns(case) or turns) if spec.scope == "turn" else 1
    found: dict[int | None, Cell] = {}
    conversation = None
    if trial is not None:
        cause = trial.recording.error or "was not evaluated"
        conversation = None if trial.recording.error else trial.recording.conversation
        for judgment in trial.judgments:
            if judgment.criterion != spec.criterion:
                continue
            if judgment.excluded:
                found[judgment.turn] = Absent.EXCLUDED
            elif (value := spec.value(judgment, series.label)) is not None:
                found[judgment.turn] = value
            else:
                found[judgment.turn] = Unknown(*series.value_range, judgment.error or cause)
    if spec.scope == "case" and found:
        return (found[None],)
    unknown = found.get(None) or Unknown(*series.value_range, cause)
    if spec.scope == "case" or conversation is None:
        return (unknown,) * planned
    declared = conversation.declared_turns
    unplayed = (Absent.UNPLAYED,) * (planned - declared if suite.max_turns else 0)
    return (*(found.get(index, unknown) for index in range(1, declared + 1)), *unplayed)


def _powers(rows: list[Row], j: int) -> list[Row]:
    """The chance that j of a case's k planned trials all pass."""
    from oloproof.stats import pass_power

    by_case: dict[str, list[Row]] = collections.defaultdict(list)
    for row in sorted(rows, key=lambda row: row[0].repeat):
        by_case[row[0].id].append(row)
    powers: list[Row] = []
    for trials in by_case.values():
        cells = [cells[0] for _, cells in trials]
        k, passes, fails = max(len(cells), j), cells.count(1.0), cells.count(0.0)
        value: Cell = pass_power(passes, k, j)
        if all(cell is Absent.EXCLUDED for cell in cells):
            value = Absent.EXCLUDED
        elif passes + fails < k:
            causes = (cell.cause for cell in cells if isinstance(cell, Unknown))
            cause = next(causes, f"has fewer than {k} trials with a verdict")
            value = Unknown(pass_power(passes, k, j), pass_power(k - fails, k, j), cause)
        powers.append((trials[0][0], (value,)))
    return powers


def paired(candidate: list[Row], baseline: list[Row], series: Series) -> list[Row]:
    """Candidate minus baseline, for each of the baseline's rows."""
    width = series.value_range[1] - series.value_range[0]

    def key(case: Case) -> object:
        return case.id if series.power else case.key

    def difference(new: Cell, old: Cell) -> Cell:
        if isinstance(new, float) and isinstance(old, float):
            return new - old
        if isinstance(new, Absent) and isinstance(old, Absent):
            return Absent.UNPLAYED if new is old is Absent.UNPLAYED else Absent.EXCLUDED
        if isinstance(new, Unknown):
            return Unknown(-width, width, new.cause)
        cause = (
            f"baseline: {old.cause}" if isinstance(old, Unknown) else "only one side has a value"
        )
        return Unknown(-width, width, cause)

    mine = {key(case): cells for case, cells in candidate}
    lacking = Unknown(-width, width, "the candidate has no such case or trial")
    pairs: list[Row] = []
    for case, old in baseline:
        new = mine.get(key(case)) or (lacking,) * len(old)
        both = itertools.zip_longest(new, old, fillvalue=Absent.UNPLAYED)
        pairs.append((case, tuple(itertools.starmap(difference, both))))
    return pairs


def mean(cells: list[Cell]) -> float | None:
    observed = [cell for cell in cells if isinstance(cell, float)]
    return math.fsum(observed) / len(observed) if observed else None
