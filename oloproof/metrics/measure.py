"""A metric's values to its interval: cluster them, bound what is missing, and choose a method."""

from __future__ import annotations

import collections
import functools
import itertools
from typing import Literal

import attrs

from oloproof import stats
from oloproof.metrics import values
from oloproof.metrics.values import Absent, Row, Series, Standards, Unknown
from oloproof.model.result import Metric, Preferences, TurnCount
from oloproof.model.run import Arm
from oloproof.model.validation import Interval

Bounds = tuple[float, float]


@attrs.frozen
class Sampling:
    """What the values stand for and how they were gathered, which decides the interval."""

    settings: Standards
    population: str = "traffic"
    could_stop: bool = False
    """Whether the run was under `stop_early`."""
    stopped: bool = False
    by_round: bool = False
    """Whether it was played a round of trials at a time, and not a cluster at a time."""

    @property
    def by_trial(self) -> bool:
        """Whether the unit is one trial. A stop between clusters leaves the cluster as the unit."""
        return self.population == "dataset" and (self.by_round or not self.stopped)

    @property
    def early_tail(self) -> float:
        """The error that each end spends on the bets, which under `stop_early` is half of it."""
        return (1 - self.settings.confidence_level) / 4 if self.could_stop else 0.0


class Measurement:
    """A metric, with the sample and method behind it.

    These let a rule work out the interval again with its missing values at their worst, and let
    advice work it out for more cases.
    """

    def __init__(
        self,
        rows: list[Row],
        series: Series,
        arm: Arm,
        baseline: Arm | None,
        sampling: Sampling,
        slice_name: str | None = None,
    ) -> None:
        """With a `baseline`, the rows are differences from it."""
        self.rows = rows
        self.series = series
        self.arm = arm
        self.baseline = baseline
        self.population = sampling.population
        self.by_trial = sampling.by_trial
        self.early_tail = sampling.early_tail
        self._settings = sampling.settings
        left = sampling.settings.confidence_level + 2 * self.early_tail
        self.level = None if sampling.stopped else left
        """The confidence level left for a method that needs a fixed size; None in a stopped run."""

        self._units = collections.Counter(values.units_of(rows, self.by_trial))
        self.sample = self._sample_of((float, Unknown))
        cells = [cell for _, row in rows for cell in row]
        observed = [cell for cell in cells if isinstance(cell, float)]
        self.failures = observed.count(0.0)
        self.causes = collections.Counter(x.cause for x in cells if isinstance(x, Unknown))
        reached = {case.id: None for case, row in rows if row[0] is not Absent.NOT_REACHED}
        self.n_cases = len(reached)

        judged = Preferences(
            wins=observed.count(1.0),
            ties=self.failures,
            losses=observed.count(-1.0),
            order_mattered=self.causes[values.ORDER_MATTERED],
        )
        tighter = self._approximate(self.sample)
        self.bounds = tighter or self.planning_method(self.sample)
        self.metric = Metric(
            suite=arm.suite.name,
            system=arm.system,
            metric=series.name,
            estimate=values.mean(observed),
            interval=Interval(*self.bounds),
            method="dirichlet_bootstrap_t" if tighter else self._exact_name,
            n_observed=len(observed),
            n_missing=self.causes.total(),
            n_excluded=sum(cell is Absent.EXCLUDED for cell in cells),
            n_clusters=int(self.sample.n_units),
            value_range=self.sample.value_range,
            baseline=baseline.system if baseline else None,
            slice=slice_name,
            by_turn=_by_turn(rows) if series.spec.scope == "turn" else (),
            power=series.power,
            preferences=judged if series.is_pairwise else None,
            population=sampling.population,
            case_ids=None if slice_name is None else tuple(reached),
        )

    def _sample_of(self, kinds: tuple[type, ...]) -> stats.Sample:
        """The sample of the cells that are of these kinds."""
        units: collections.Counter[stats.Unit] = collections.Counter()
        for cells, count in self._units.items():
            if counted := [cell for cell in cells if isinstance(cell, kinds)]:
                units[values.unit_of(counted)] += count
        return stats.Sample(
            units=units,
            value_range=values.range_of(self.series, self.baseline),
            largest=max(map(len, self._units), default=1),
        )

    @functools.cached_property
    def observed(self) -> stats.Sample:
        """The sample without its missing values."""
        return self._sample_of((float,))

    def with_missing_at(self, end: int) -> stats.Sample:
        """The sample had every missing value been at its lowest (0) or highest (1)."""
        units: dict[stats.Unit, float] = collections.defaultdict(int)
        for unit, count in self.sample.units.items():
            units[unit[end], unit[end], unit[2]] += count
        return attrs.evolve(self.sample, units=units)

    def method(self, sample: stats.Sample) -> Bounds:
        """The interval that another sample would get in this one's place."""
        return self._approximate(sample) or self.planning_method(sample)

    def planning_method(self, sample: stats.Sample) -> Bounds:
        """The method without the bootstrap, which cannot take a sample that advice has scaled."""
        if self.level is None:
            return stats.anytime(sample, self.early_tail)
        if self.early_tail:
            bets = stats.anytime(sample, self.early_tail)
            final = stats.dirichlet(sample, 1 - 2 * self.early_tail)
            return max(bets[0], final[0]), min(bets[1], final[1])
        if self._exact_name == "betting":
            return stats.betting(sample, self.level)
        return stats.dirichlet(sample, self.level)

    @property
    def _exact_name(self) -> str:
        """The name under which the planning method is reported."""
        if self.early_tail:
            return "betting" if self.level is None else "betting_dirichlet"
        if self.sample.largest > 1:
            return "dirichlet"
        if self.baseline is not None:
            return self._settings.difference_method
        return "clopper_pearson" if self.series.is_binary else "dirichlet"

    def _approximate(self, sample: stats.Sample) -> Bounds | None:
        """The bootstrap's interval for a clustered rate, where the policy allows one."""
        is_clustered_rate = self.series.is_binary and self.baseline is None and sample.largest > 1
        if self._settings.allow_approximate_methods and is_clustered_rate and not self.early_tail:
            return stats.approximate(sample, self._settings.confidence_level)
        return None

    def tail_probability(self, limit: float, side: Literal["lower", "upper"]) -> float:
        """The one-sided p-value: under half the policy's error when that end excludes `limit`."""
        if not self.early_tail:
            return stats.tail_probability(self.sample, limit, side)
        least = stats.anytime_probability(self.sample, limit, side)
        if self.level is not None:
            least = min(least, stats.tail_probability(self.sample, limit, side))
        return min(2 * least, 1.0)


def _by_turn(rows: list[Row]) -> tuple[TurnCount, ...]:
    columns = itertools.zip_longest(*(cells for _, cells in rows), fillvalue=Absent.UNPLAYED)
    counts = (
        TurnCount(
            turn=turn,
            estimate=values.mean(cells),
            n_observed=sum(isinstance(cell, float) for cell in cells),
            n_missing=sum(isinstance(cell, Unknown) for cell in cells),
        )
        for turn, cells in enumerate(columns, 1)
    )
    return tuple(count for count in counts if count.n_observed or count.n_missing)
