"""Verdicts to values: a cell for everything that a metric was planned to measure.

Cells come from the plan and not from the results, so a value that was lost in any way shows as
unknown, and cannot drop out of a metric unseen.
"""

from __future__ import annotations

import collections
import enum
import functools
import itertools
import math
import statistics
from collections.abc import Collection, Iterable, Sequence
from typing import TypeVar

import attrs

from oloproof.model.case import Case, Judgment, Recording, Trial, TrialKey
from oloproof.model.run import Arm, Preference, Suite
from oloproof.model.spec import SAID_IN_TURN, EvaluatorSpec

# The causes of missing values that the gate and its advice tell apart.
NOT_RUN = "did not run"
NEEDS_LIVE_CALL = "it needs a live call"
REMOVED = "the candidate has no such case or trial"
ORDER_MATTERED = "the judge's choice changed with the order of the two"
EDITED = "its input was edited since the baseline"
MASKED = "the baseline's reply was masked, so it was not reused"
IN_BASELINE = "baseline: "
"""Begins the cause of a value that is missing on the baseline's side."""

_Found = TypeVar("_Found")


@attrs.frozen(kw_only=True)
class Standards:
    """The part of a policy that says how intervals are made, and what a valid judge must show."""

    confidence_level: float = 0.95
    difference_method: str = "dirichlet"
    allow_approximate_methods: bool = False
    minimum_evaluator_agreement: float = 0.70
    maximum_evaluator_bias: float = 0.35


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
    def is_binary(self) -> bool:
        """Whether each value is 0 or 1, as for a pass rate or a label's share."""
        return self.spec.score_range is None and self.power is None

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


def is_cut_short(trial: Trial) -> bool:
    """Whether the assistant itself ended the conversation, or a reply, before it was complete."""
    conversation = trial.recording.conversation
    if conversation is None:
        return False
    return conversation.truncated or any(turn.cut_short for turn in conversation.turns)


class Table:
    """The values of a run's metrics, each worked out once however many rules name it.

    Arms are told apart by identity, so they must outlive the table.
    """

    def __init__(self, not_reached: Collection[TrialKey] = ()) -> None:
        self._not_reached = not_reached
        self._rows: dict[object, list[Row]] = {}

    def rows(
        self, series: Series, arm: Arm, baseline: Arm | None = None, by_trial: bool = False
    ) -> list[Row]:
        """A row for each planned trial, or for `pass^j` each case. With a baseline, differences."""
        by_trial = by_trial and baseline is not None
        key = id(arm), id(baseline), series.name, series.low_is_good, by_trial
        if key in self._rows:
            return self._rows[key]
        if baseline is None and series.power:
            rows = self._powers(series, series.power, arm)
        elif baseline is None:
            rows = self._own(series, arm)
        elif series.is_pairwise:
            rows = _less_redrawn(self._preferred(series, arm, baseline), arm, series)
        else:
            # A trial that reused another's replies is a pair with that one alone.
            own = _less_redrawn(self.rows(series, arm), arm, series)
            rows = paired(own, self.rows(series, baseline), series, by_trial or arm.reuses)
        self._rows[key] = rows
        return rows

    def _own(self, series: Series, arm: Arm) -> list[Row]:
        turns = 1
        if series.spec.scope == "turn":
            # For a lost conversation with no script, the longest one seen stands in.
            recorded = (trial.recording.conversation for trial in arm.trials.values())
            turns = max((c.declared_turns for c in recorded if c), default=1)
        rows = []
        for case, trial in arm:
            cells = cells_of(arm.suite, series, case, trial, turns)
            if self._not_reached and arm.key_of(case) in self._not_reached:
                cells = (Absent.NOT_REACHED,) * len(cells)
            rows.append((case, cells))
        return rows

    def _powers(self, series: Series, j: int, arm: Arm) -> list[Row]:
        # Each case's trials are gathered once, since there are as many powers as trials.
        key = id(arm), series.spec.criterion, series.low_is_good
        if key not in self._rows:
            passes = attrs.evolve(series, name=series.spec.criterion, power=None)
            self._rows[key] = list(merged(self.rows(passes, arm)).values())
        return [(case, (_pass_power(cells, j),)) for case, cells in self._rows[key]]

    def _preferred(self, series: Series, arm: Arm, baseline: Arm) -> list[Row]:
        """A pairwise judge's value for each trial that both systems were to have."""
        verdicts = {
            preference.key[2:]: preference.judgment
            for preference in current_preferences(arm, baseline)
            if preference.judgment.criterion == series.spec.criterion
        }
        planned = {case.key: case for case in arm.suite.cases}
        lost = lacking_trials(arm.suite.cases, baseline.suite.cases)
        rows: list[Row] = []
        for case in baseline.suite.cases:
            cell: Cell
            if case.key not in planned:
                if not lost[case.id]:
                    continue
                lost[case.id] -= 1
                cell = Unknown(*series.value_range, REMOVED)
            elif arm.key_of(case) in self._not_reached:
                cell = Absent.NOT_REACHED
            elif planned[case.key].input != case.input:
                cell = Unknown(*series.value_range, EDITED)
            elif case.key in verdicts:
                cell = _cell_of(series, verdicts[case.key], "was not evaluated")
            else:
                cell = Unknown(*series.value_range, _why_unjudged(arm, baseline, case))
            rows.append((planned.get(case.key, case), (cell,)))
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
                found[judgment.turn] = _cell_of(series, judgment, cause)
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


def _cell_of(series: Series, judgment: Judgment, cause: str) -> Cell:
    """One judgment's value. `cause` explains one that has neither a value nor an error."""
    if judgment.excluded:
        return Absent.EXCLUDED
    if series.is_pairwise and judgment.metadata.get("order_mattered"):
        # Two orders that disagree are no tie. The value is missing, and lies between the two.
        orders = judgment.metadata.get("orders", series.value_range)
        return Unknown(float(min(orders)), float(max(orders)), ORDER_MATTERED)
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


def merged(rows: Iterable[Row]) -> dict[str, Row]:
    """One row for each case, with the values of all its trials that were reached."""
    found: dict[str, Row] = {}
    for case_id, trials in by_case(rows).items():
        cells = (cell for _, row in trials for cell in row if cell is not Absent.NOT_REACHED)
        found[case_id] = trials[0][0], tuple(cells)
    return found


@functools.lru_cache(maxsize=4096)
def _pass_power(cells: tuple[Cell, ...], j: int) -> Cell:
    """The chance that j of a case's trials all pass. Many cases have the same values."""
    from oloproof.stats import pass_power  # It loads numpy, which planning a run does not need.

    if all(cell is Absent.EXCLUDED for cell in cells):
        return Absent.EXCLUDED if cells else Absent.NOT_REACHED
    trials = max(len(cells), j)
    observed = [cell for cell in cells if isinstance(cell, float)]
    least = pass_power(observed.count(1.0), trials, j)
    if len(observed) == trials:
        return least
    causes = (cell.cause for cell in cells if isinstance(cell, Unknown))
    cause = next(causes, f"has fewer than {trials} trials with a verdict")
    return Unknown(least, pass_power(trials - observed.count(0.0), trials, j), cause)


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


# The rest gives the values of a comparison: candidate minus baseline, or a judge's preference.


def paired(candidate: list[Row], baseline: list[Row], series: Series, by_trial: bool) -> list[Row]:
    """Candidate minus baseline, for each of the baseline's cases.

    Trial j pairs with trial j. Where the baseline has more trials, each of the candidate's is
    set against their mean, unless `by_trial` needs every pair to be independent of the others.
    """
    low, high = series.value_range
    width = high - low
    if [case.key for case, _ in candidate] == [case.key for case, _ in baseline]:
        return [_pair(new, [old], width) for new, old in zip(candidate, baseline, strict=True)]
    mine = by_case(candidate)
    lacking = Unknown(-width, width, REMOVED)
    lost = lacking_trials((case for case, _ in candidate), (case for case, _ in baseline))
    pairs: list[Row] = []
    for case_id, olds in by_case(baseline).items():
        news = mine.get(case_id, [])
        case, cells = (news or olds)[0]
        news = news + [(case, (lacking,) * len(cells))] * lost[case_id]
        if len(olds) > len(news) and not by_trial and case.input == olds[0][0].input:
            pairs += [_pair(new, olds, width) for new in news]
        else:
            pairs += [_pair(new, [old], width) for new, old in zip(news, olds, strict=False)]
    return pairs


def _pair(new: Row, olds: list[Row], width: float) -> Row:
    """One trial less one of the baseline's, or less the mean of several, turn by turn."""
    case, cells = new
    if len(olds) == 1 and case.input != olds[0][0].input:
        # The two systems were asked different things, so neither value says anything of the other.
        return case, _all_missing(cells, Unknown(-width, width, EDITED))
    turns = itertools.zip_longest(cells, *[row for _, row in olds], fillvalue=Absent.UNPLAYED)
    return case, tuple([_less(turn[0], turn[1:], width) for turn in turns])


def _less(new: Cell, olds: Sequence[Cell], width: float) -> Cell:
    if len(olds) == 1 and isinstance(new, float) and isinstance(olds[0], float):
        return new - olds[0]
    if new is Absent.NOT_REACHED:
        return new
    if isinstance(new, Unknown):
        return Unknown(-width, width, new.cause)
    least, most, size = unit_of(olds)
    if gap := next((old for old in olds if isinstance(old, Unknown)), None):
        if isinstance(new, float) and len(olds) > 1:
            return Unknown(new - most / size, new - least / size, IN_BASELINE + gap.cause)
        return Unknown(-width, width, IN_BASELINE + gap.cause)
    if isinstance(new, float) and size:
        return new - least / size
    if isinstance(new, Absent) and not size:
        return Absent.UNPLAYED if new is olds[0] is Absent.UNPLAYED else Absent.EXCLUDED
    return Unknown(-width, width, "only one side has a value")


def _all_missing(cells: tuple[Cell, ...], unknown: Unknown) -> tuple[Cell, ...]:
    return tuple(cell if cell is Absent.NOT_REACHED else unknown for cell in cells)


def _less_redrawn(rows: list[Row], arm: Arm, series: Series) -> list[Row]:
    """The rows, with those missing that were played live because the baseline's reply was masked.

    Otherwise only the conversations that leaked would be drawn again, which can only flatter.
    """
    if not arm.reuses:
        return rows
    keys = {key for key, trial in arm.trials.items() if trial.reuse and trial.reuse.was_redrawn}
    ids = {case_id for case_id, _ in keys} if series.power else set()
    unknown = Unknown(*series.value_range, MASKED)
    return [
        (case, _all_missing(cells, unknown) if case.key in keys or case.id in ids else cells)
        for case, cells in rows
    ]


def lacking_trials(candidate: Iterable[Case], baseline: Iterable[Case]) -> collections.Counter[str]:
    """For each of the baseline's cases, how many trials the candidate should have and does not.

    It may be repeated less than the baseline. But a case with fewer trials than the others has
    lost rows, and dropping a trial that failed must not help.
    """
    news = collections.Counter(case.id for case in candidate)
    olds = collections.Counter(case.id for case in baseline)
    shares = [min(news[key] / trials, 1.0) for key, trials in olds.items() if key in news]
    usual = max(statistics.multimode(shares), default=1.0)
    due = {key: max(round(trials * usual), 1) for key, trials in olds.items()}
    return collections.Counter(due) - news


def current_preferences(arm: Arm, baseline: Arm | None) -> tuple[Preference, ...]:
    """The verdicts against this baseline. One against any other says nothing about it."""
    current = []
    for preference in arm.preferences:
        new = arm.trials.get(preference.key[2:])
        old = baseline.trials.get(preference.key[2:]) if baseline else None
        if new is None or old is None or new.recording.error is not None:
            continue
        if _said(old.recording) == _said(preference.against):
            current.append(preference)
    return tuple(current)


def _said(recording: Recording) -> object:
    """A recording without its timings and usage, which no judge reads."""
    conversation = recording.conversation
    if conversation is None:
        return recording.error, recording.output
    turns = [(t.asked, t.answer, t.tool_calls, t.retrieval) for t in conversation.turns]
    return recording.error, conversation.history, turns


def _why_unjudged(arm: Arm, baseline: Arm, case: Case) -> str:
    for side, prefix in (arm, ""), (baseline, IN_BASELINE):
        trial = side.trials.get(case.key)
        if trial is None:
            return prefix + NOT_RUN
        if trial.recording.error is not None:
            return prefix + trial.recording.error
    return "the pair was not judged; run again with this baseline"
