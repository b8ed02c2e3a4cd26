"""Verdicts to values: a cell for everything that a metric was planned to measure.

Cells come from the plan and not from the results, so a value that was lost in any way shows as
unknown, and cannot drop out of a metric unseen.
"""

from __future__ import annotations

import collections
import enum
import functools
import math
from collections.abc import Collection, Iterable
from typing import TypeVar

import attrs

from oloproof.model.case import Case, Judgment, Trial, TrialKey
from oloproof.model.run import Arm, Suite
from oloproof.model.spec import SAID_IN_TURN, EvaluatorSpec

# The causes of missing values that the gate and its advice tell apart.
NOT_RUN = "did not run"
NEEDS_LIVE_CALL = "it needs a live call"
REMOVED = "the candidate has no such case or trial"
IN_BASELINE = "baseline: "
"""Begins the cause of a value that is missing on the baseline's side."""

_Found = TypeVar("_Found")


@attrs.frozen
class Series:
    """One metric of an evaluator: its pass rate, its score, one label's share or a `pass^j`."""

    name: str
    spec: EvaluatorSpec
    label: str | None = None
    power: int | None = None
    """The j of `pass^j`."""
    low_is_good: bool = False
    """Whether a rule wants it low. The zero of a failed `assert` is then missing."""

    @property
    def value_range(self) -> tuple[float, float]:
        return self.spec.score_range or (0.0, 1.0)

    @property
    def is_pass_rate(self) -> bool:
        return self.spec.is_pass_rate and self.label is None and self.power is None

    @property
    def is_pairwise(self) -> bool:
        """Whether each value is already a comparison of the candidate with the baseline."""
        return self.spec.scope == "pair"

    @property
    def is_timed(self) -> bool:
        """Whether it is about latency, which a turn with reused replies does not have."""
        return self.spec.type_name == "max_latency"


def series_of(suite: Suite) -> dict[str, Series]:
    """The metrics that each system has by itself."""
    trials = max(collections.Counter(case.id for case in suite.cases).values())
    found = []
    for spec in suite.evaluators:
        found += [Series(name, spec, label) for name, label in spec.metrics.items()]
        if trials > 1 and spec.is_pass_rate and spec.scope == "case":
            found += [
                Series(f"{spec.criterion}.pass^{j}", spec, power=j) for j in range(1, trials + 1)
            ]
    return {series.name: series for series in found}


def pairwise_series(suite: Suite) -> dict[str, Series]:
    """The metrics that exist only against a baseline."""
    return {spec.criterion: Series(spec.criterion, spec) for spec in suite.pairwise}


@attrs.frozen(cache_hash=True)
class Unknown:
    """A missing value: the least and the most that it could have been, and why it is missing."""

    low: float
    high: float
    cause: str


_unknown = functools.lru_cache(maxsize=256, typed=True)(Unknown)
"""Before a run every value is missing for one cause, so they share one record."""


class Absent(enum.Enum):
    """A planned value that counts for nothing, and so is not missing."""

    EXCLUDED = enum.auto()
    UNPLAYED = enum.auto()
    """A turn that a simulated user was allowed and did not need."""
    NOT_REACHED = enum.auto()
    """The run stopped early, before this trial's turn."""


Cell = float | Unknown | Absent
Row = tuple[Case, tuple[Cell, ...]]


def trial_key(arm: Arm, case: Case) -> TrialKey:
    """What identifies one system's trial of a case within a run."""
    return arm.suite.name, arm.system, case.id, case.repeat


def is_cut_short(trial: Trial) -> bool:
    """Whether the assistant itself ended the conversation, or a reply, before it was complete."""
    conversation = trial.recording.conversation
    if conversation is None:
        return False
    return conversation.truncated or any(turn.cut_short for turn in conversation.turns)


def rows_of(arm: Arm, series: Series, not_reached: Collection[TrialKey] = ()) -> list[Row]:
    """A row for each planned trial."""
    turns = 1
    if series.spec.scope == "turn":
        # For a lost conversation with no script, the longest one seen stands in.
        recorded = (trial.recording.conversation for trial in arm.trials.values())
        turns = max((c.declared_turns for c in recorded if c), default=1)
    rows = []
    for case, trial in arm:
        cells = cells_of(arm.suite, series, case, trial, turns)
        if not_reached and trial_key(arm, case) in not_reached:
            cells = (Absent.NOT_REACHED,) * len(cells)
        rows.append((case, cells))
    return rows


def cells_of(
    suite: Suite, series: Series, case: Case, trial: Trial | None, turns: int = 1
) -> tuple[Cell, ...]:
    """One trial's value, or in turn scope one for each turn (`turns`, if none were planned)."""
    spec = series.spec
    cause = NOT_RUN
    found: dict[int | None, Cell] = {}
    conversation = None
    if trial is not None:
        cause = trial.recording.error or "was not evaluated"
        conversation = None if trial.recording.error else trial.recording.conversation
        for judgment in trial.judgments:
            if judgment.criterion == spec.criterion:
                found[judgment.turn] = cell_of(series, judgment, cause)
    if spec.scope == "case" and found:
        return (found[None],)
    unknown = found.get(None) or _unknown(*series.value_range, cause)
    if spec.scope == "case":
        return (unknown,)
    planned = suite.planned_turns(case) or turns
    if conversation is None:
        return _lost_turns(spec, case, unknown, planned)
    declared = conversation.declared_turns
    unplayed = (Absent.UNPLAYED,) * (planned - declared if suite.max_turns else 0)
    return (*(found.get(index, unknown) for index in range(1, declared + 1)), *unplayed)


def _lost_turns(spec: EvaluatorSpec, case: Case, lost: Cell, planned: int) -> tuple[Cell, ...]:
    """A lost conversation's values. A turn that the check is known to pass over is not missing."""
    expected = case.expected.get("turns") if isinstance(case.expected, dict) else None
    cells = [lost] * planned
    if spec.skips_null_turns and isinstance(expected, list):
        for index, wanted in enumerate(expected[:planned]):
            if wanted is None:
                cells[index] = Absent.EXCLUDED
    # The loss itself must show, even where the check applies to no turn.
    return tuple(cells) if lost in cells else (lost, *cells[1:])


def cell_of(series: Series, judgment: Judgment, cause: str) -> Cell:
    """One judgment's value. `cause` explains one that has neither a value nor an error."""
    if judgment.excluded:
        return Absent.EXCLUDED
    if series.low_is_good and SAID_IN_TURN in judgment.metadata:
        return 1.0  # The last answer lacks a text that the rule wants absent, but another has it.
    if judgment.asserted and series.low_is_good:
        # A built-in check marks its fail in this way too, where it could not see everything.
        prefix = "" if judgment.metadata else "the evaluator's assert failed: "
        return Unknown(*series.value_range, prefix + judgment.rationale)
    value = series.spec.value(judgment, series.label)
    if value is None:
        return Unknown(*series.value_range, judgment.error or cause)
    return value


def by_case(rows: Iterable[tuple[Case, _Found]]) -> dict[str, list[tuple[Case, _Found]]]:
    """Each case's rows, or an arm's trials of each case, in the order of the trials."""
    found = collections.defaultdict(list)
    for row in sorted(rows, key=lambda row: row[0].repeat):
        found[row[0].id].append(row)
    return dict(found)


@attrs.frozen(kw_only=True)
class Tally:
    """One case's trials, counted once for every `pass^j`."""

    case: Case
    trials: int
    passes: int
    fails: int
    absent: Absent | None
    """Set where no trial counts."""
    cause: str | None
    """Why a trial is missing."""

    def power(self, j: int) -> Cell:
        """The chance that j of its trials all pass."""
        if self.absent is not None:
            return self.absent
        trials = max(self.trials, j)
        least = _pass_power(self.passes, trials, j)
        if self.passes + self.fails == trials:
            return least
        most = _pass_power(trials - self.fails, trials, j)
        return Unknown(least, most, self.cause or f"has fewer than {trials} trials with a verdict")


def tallies_of(rows: list[Row]) -> list[Tally]:
    """A tally for each case, from the rows of its pass rate."""
    tallies = []
    for trials in by_case(rows).values():
        cells = [cells[0] for _, cells in trials if cells[0] is not Absent.NOT_REACHED]
        absent = None
        if all(cell is Absent.EXCLUDED for cell in cells):
            absent = Absent.EXCLUDED if cells else Absent.NOT_REACHED
        tally = Tally(
            case=trials[0][0],
            trials=len(cells),
            passes=cells.count(1.0),
            fails=cells.count(0.0),
            absent=absent,
            cause=next((cell.cause for cell in cells if isinstance(cell, Unknown)), None),
        )
        tallies.append(tally)
    return tallies


@functools.lru_cache(maxsize=1024)
def _pass_power(passes: int, trials: int, j: int) -> float:
    from oloproof.stats import pass_power  # It loads numpy, which planning a run does not need.

    return pass_power(passes, trials, j)


def mean(cells: Iterable[Cell]) -> float | None:
    """The mean of the observed values, if there are any."""
    observed = [cell for cell in cells if isinstance(cell, float)]
    return math.fsum(observed) / len(observed) if observed else None


def unit_of(cells: Collection[Cell]) -> tuple[float, float, int]:
    """The least and the most that these values could sum to, and how many of them count."""
    values = [cell for cell in cells if isinstance(cell, float)]
    gaps = [cell for cell in cells if isinstance(cell, Unknown)]
    total = math.fsum(values)
    if not gaps:
        return total, total, len(values)
    least = math.fsum([total, *(gap.low for gap in gaps)])
    most = math.fsum([total, *(gap.high for gap in gaps)])
    return least, most, len(values) + len(gaps)


def units_of(rows: Iterable[Row], by_trial: bool) -> list[tuple[Cell, ...]]:
    """The values of each independent unit: a cluster, or with `by_trial` one trial."""
    if by_trial:
        return [cells for _, cells in rows]
    # Most clusters are one row. Making no new object for those keeps a large run quick.
    firsts: dict[object, tuple[Cell, ...]] = {}
    others: dict[object, list[Cell]] = collections.defaultdict(list)
    for case, cells in rows:
        key = (case.copy_of or case.id) if case.group_id is None else case.cluster
        if key in firsts:
            others[key] += cells
        else:
            firsts[key] = cells
    return [(*cells, *others[key]) if key in others else cells for key, cells in firsts.items()]


def range_of(series: Series, baseline: Arm | None) -> tuple[float, float]:
    """The range of one value, or against a baseline of one difference."""
    low, high = series.value_range
    if baseline is None or series.is_pairwise:
        return low, high
    return low - high, high - low
