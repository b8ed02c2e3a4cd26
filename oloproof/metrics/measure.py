"""A metric's values to its interval: cluster them, bound what is missing, and choose a method."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable, Collection
from typing import Literal, Protocol

import attrs

from oloproof import stats
from oloproof.metrics.values import (
    Absent,
    Row,
    Series,
    Tally,
    Unknown,
    mean,
    paired,
    preferences,
    preferred,
    range_of,
    rows_of,
    tallies_of,
    unit_of,
    units_of,
)
from oloproof.model.case import TrialKey
from oloproof.model.result import Metric, TurnCount
from oloproof.model.run import Arm
from oloproof.model.validation import Interval

Bounds = tuple[float, float]
Method = Callable[[stats.Sample], Bounds]


class IntervalSettings(Protocol):
    """The settings of a policy that choose an interval's level and method."""

    @property
    def confidence_level(self) -> float: ...
    @property
    def difference_method(self) -> str: ...
    @property
    def allow_approximate_methods(self) -> bool: ...


class Table:
    """The values of a run's metrics, each worked out once however many rules name it.

    Arms are told apart by identity, so they must outlive the table.
    """

    def __init__(self, not_reached: Collection[TrialKey] = ()) -> None:
        self._not_reached = not_reached
        self._rows: dict[object, list[Row]] = {}
        self._tallies: dict[object, list[Tally]] = {}

    def rows(
        self, series: Series, arm: Arm, baseline: Arm | None = None, by_trial: bool = False
    ) -> list[Row]:
        """A row for each planned trial, or for `pass^j` each case. With a baseline, differences."""
        by_trial = by_trial and baseline is not None
        key = id(arm), id(baseline), series.name, series.low_is_good, by_trial
        if key not in self._rows:
            self._rows[key] = self._work_out(series, arm, baseline, by_trial)
        return self._rows[key]

    def _work_out(
        self, series: Series, arm: Arm, baseline: Arm | None, by_trial: bool
    ) -> list[Row]:
        if baseline is not None and series.is_pairwise:
            return _less_redrawn(preferred(arm, baseline, series, self._not_reached), arm, series)
        if baseline is not None:
            # A trial that reused another's replies is a pair with that one alone.
            rows = _less_redrawn(self.rows(series, arm), arm, series)
            return paired(rows, self.rows(series, baseline), series, by_trial or arm.reuses)
        if series.power is None:
            return rows_of(arm, series, self._not_reached)
        key = id(arm), series.spec.criterion, series.low_is_good
        if key not in self._tallies:
            passes = attrs.evolve(series, name=series.spec.criterion, power=None)
            self._tallies[key] = tallies_of(self.rows(passes, arm))
        return [(tally.case, (tally.power(series.power),)) for tally in self._tallies[key]]


def _less_redrawn(rows: list[Row], arm: Arm, series: Series) -> list[Row]:
    """The rows, with those missing that were played live because the baseline's reply was masked.

    Otherwise only the conversations that leaked would be drawn again, which can only flatter.
    """
    if not arm.reuses:
        return rows
    keys = {key for key, trial in arm.trials.items() if trial.reuse and trial.reuse.was_redrawn}
    ids = {case_id for case_id, _ in keys} if series.power else set()
    unknown = Unknown(*series.value_range, "the baseline's reply was masked, so it was not reused")
    return [
        (case, tuple(cell if cell is Absent.NOT_REACHED else unknown for cell in cells))
        if case.key in keys or case.id in ids
        else (case, cells)
        for case, cells in rows
    ]


@attrs.frozen(kw_only=True)
class Sampling:
    """What the values stand for and how they were gathered, which decides the interval."""

    population: str = "traffic"
    could_stop: bool = False
    """Whether the run was under `stop_early`, which gives half of the error to the bets."""
    stopped: bool = False
    by_round: bool = False
    """Whether it was played a round of trials at a time, and not a cluster at a time."""

    @property
    def by_trial(self) -> bool:
        """Whether the unit is one trial. A stop between clusters leaves the cluster as the unit."""
        return self.population == "dataset" and (self.by_round or not self.stopped)


_PLANNED = Sampling()


@attrs.frozen(kw_only=True)
class Measurement:
    """A metric, with the sample and method behind it.

    These let a rule work out the interval again with its missing values at their worst, and let
    advice work it out for more cases.
    """

    metric: Metric
    series: Series
    arm: Arm
    baseline: Arm | None
    rows: list[Row]
    sample: stats.Sample
    observed: stats.Sample
    """Without the missing values."""
    method: Method
    planning_method: Method
    """The method without the bootstrap, which cannot take a sample that advice has scaled up."""
    failures: int
    n_cases: int
    by_trial: bool
    """Whether the unit is one trial, and not a cluster."""
    causes: collections.Counter[str]
    level: float | None
    """The confidence level left for a method that needs a fixed size; None in a stopped run."""
    early_tail: float
    """The error that each end spends on the bets; 0 unless the run was under `stop_early`."""

    @property
    def population(self) -> str:
        return self.metric.population

    def with_missing_at(self, end: int) -> stats.Sample:
        """The sample had every missing value been at its lowest (0) or highest (1)."""
        units: dict[stats.Unit, float] = collections.defaultdict(int)
        for unit, count in self.sample.units.items():
            units[unit[end], unit[end], unit[2]] += count
        return attrs.evolve(self.sample, units=units)

    def tail_probability(self, limit: float, side: Literal["lower", "upper"]) -> float:
        """The one-sided p-value: under half the policy's error when that end excludes `limit`."""
        if not self.early_tail:
            return stats.tail_probability(self.sample, limit, side)
        least = stats.anytime_probability(self.sample, limit, side)
        if self.level is not None:
            least = min(least, stats.tail_probability(self.sample, limit, side))
        return min(2 * least, 1.0)


def early_tail(settings: IntervalSettings) -> float:
    """Under `stop_early`, half of each end's error goes to the bets."""
    return (1 - settings.confidence_level) / 4


def measure(
    rows: list[Row],
    series: Series,
    arm: Arm,
    baseline: Arm | None,
    settings: IntervalSettings,
    slice_name: str | None = None,
    sampling: Sampling = _PLANNED,
) -> Measurement:
    """Estimate a metric from its rows, which with a `baseline` are differences from it."""
    groups = units_of(rows, sampling.by_trial)
    units: collections.Counter[stats.Unit] = collections.Counter()
    seen: collections.Counter[stats.Unit] = collections.Counter()
    causes: collections.Counter[str] = collections.Counter()
    excluded = 0
    failures = 0
    for cells, count in collections.Counter(groups).items():
        values = [cell for cell in cells if isinstance(cell, float)]
        observed = unit_of(values)
        unit = observed if len(values) == len(cells) else unit_of(cells)
        if values:
            seen[observed] += count
            failures += count * values.count(0.0)
        if unit[2]:
            units[unit] += count
        if len(values) < len(cells):
            excluded += count * cells.count(Absent.EXCLUDED)
            for cell in cells:
                if isinstance(cell, Unknown):
                    causes[cell.cause] += count
    sample = stats.Sample(
        units=units,
        value_range=range_of(series, baseline),
        largest=max(map(len, groups), default=1),
    )
    n_observed = sum(size * count for (_, _, size), count in seen.items())
    total = math.fsum(total * count for (total, _, _), count in seen.items())

    is_rate = baseline is None and series.spec.score_range is None and series.power is None
    name, exact = _exact_method(settings, sampling, is_rate, baseline is not None, sample.largest)
    may_approximate = (
        is_rate
        and sample.largest > 1
        and settings.allow_approximate_methods
        and not sampling.could_stop
    )

    def approximate(sample: stats.Sample) -> Bounds | None:
        return stats.approximate(sample, settings.confidence_level) if may_approximate else None

    tighter = approximate(sample)
    tail = early_tail(settings) if sampling.could_stop else 0.0
    reached = {case.id: None for case, cells in rows if cells[0] is not Absent.NOT_REACHED}
    judged = None
    if baseline is not None and series.is_pairwise:
        judged = preferences(rows)
    return Measurement(
        metric=Metric(
            suite=arm.suite.name,
            system=arm.system,
            metric=series.name,
            estimate=total / n_observed if n_observed else None,
            interval=Interval(*(tighter or exact(sample))),
            method="dirichlet_bootstrap_t" if tighter else name,
            n_observed=n_observed,
            n_missing=causes.total(),
            n_excluded=excluded,
            n_clusters=units.total(),
            value_range=sample.value_range,
            baseline=baseline.system if baseline else None,
            slice=slice_name,
            by_turn=_by_turn(rows) if series.spec.scope == "turn" else (),
            power=series.power,
            preferences=judged,
            population=sampling.population,
            case_ids=None if slice_name is None else tuple(reached),
        ),
        series=series,
        arm=arm,
        baseline=baseline,
        rows=rows,
        sample=sample,
        observed=attrs.evolve(sample, units=seen),
        method=lambda sample: approximate(sample) or exact(sample),
        planning_method=exact,
        failures=failures,
        n_cases=len(reached),
        by_trial=sampling.by_trial,
        causes=causes,
        level=None if sampling.stopped else settings.confidence_level + 2 * tail,
        early_tail=tail,
    )


def _exact_method(
    settings: IntervalSettings, sampling: Sampling, is_rate: bool, is_difference: bool, largest: int
) -> tuple[str, Method]:
    """The method that rests on no approximation, with the name under which it is reported."""
    level = settings.confidence_level
    tail = early_tail(settings)

    def tighter_of_both(sample: stats.Sample) -> Bounds:
        bets = stats.anytime(sample, tail)
        final = stats.dirichlet(sample, 1 - 2 * tail)
        return max(bets[0], final[0]), min(bets[1], final[1])

    if sampling.stopped:
        return "betting", lambda sample: stats.anytime(sample, tail)
    if sampling.could_stop:
        return "betting_dirichlet", tighter_of_both
    if is_difference and largest == 1 and settings.difference_method == "betting":
        return "betting", lambda sample: stats.betting(sample, level)
    name = "clopper_pearson" if is_rate and largest == 1 else "dirichlet"
    return name, lambda sample: stats.dirichlet(sample, level)


def _by_turn(rows: list[Row]) -> tuple[TurnCount, ...]:
    columns = itertools.zip_longest(*(cells for _, cells in rows), fillvalue=Absent.UNPLAYED)
    counts = (
        TurnCount(
            turn=turn,
            estimate=mean(cells),
            n_observed=sum(isinstance(cell, float) for cell in cells),
            n_missing=sum(isinstance(cell, Unknown) for cell in cells),
        )
        for turn, cells in enumerate(columns, 1)
    )
    return tuple(count for count in counts if count.n_observed or count.n_missing)
