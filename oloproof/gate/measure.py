"""Values to a metric: cluster them, bound what is missing, and choose the interval's method."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable

import attrs

from oloproof import stats
from oloproof.gate.policy import Policy
from oloproof.gate.values import Absent, Cell, Row, Series, Unknown, mean
from oloproof.model.interval import Interval
from oloproof.model.result import Metric, TurnCount
from oloproof.model.run import Arm

Method = Callable[[stats.Sample], tuple[float, float]]


@attrs.frozen(kw_only=True)
class Measurement:
    """A metric, with what a rule needs in order to ask "what if"."""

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
    """Works on samples scaled up, which the bootstrap cannot."""
    failures: int
    n_cases: int
    causes: collections.Counter[str]

    def with_missing_at(self, end: int) -> stats.Sample:
        """The sample had every missing value been at its lowest (0) or highest (1)."""
        units: dict[stats.Unit, float] = collections.defaultdict(int)
        for unit, count in self.sample.units.items():
            units[unit[end], unit[end], unit[2]] += count
        return attrs.evolve(self.sample, units=units)


def measure(
    rows: list[Row],
    series: Series,
    arm: Arm,
    baseline: Arm | None,
    policy: Policy,
    slice_name: str | None = None,
) -> Measurement:
    """With a `baseline`, the rows are differences."""
    low, high = series.value_range
    value_range = (low - high, high - low) if baseline else (low, high)
    clusters: dict[object, list[Cell]] = collections.defaultdict(list)
    for case, cells in rows:
        clusters[case.id if case.group_id is None else (case.group_id,)] += cells
    units: collections.Counter[stats.Unit] = collections.Counter()
    seen: collections.Counter[stats.Unit] = collections.Counter()
    causes: collections.Counter[str] = collections.Counter()
    excluded = failures = 0
    for cells, count in collections.Counter(map(tuple, clusters.values())).items():
        values = [cell for cell in cells if isinstance(cell, float)]
        gaps = [cell for cell in cells if isinstance(cell, Unknown)]
        least = most = total = math.fsum(values)
        if gaps:
            least = math.fsum([total, *(gap.low for gap in gaps)])
            most = math.fsum([total, *(gap.high for gap in gaps)])
        if values:
            seen[total, total, len(values)] += count
        if values or gaps:
            units[least, most, len(values) + len(gaps)] += count
        for gap in gaps:
            causes[gap.cause] += count
        if len(values) + len(gaps) < len(cells):
            excluded += count * cells.count(Absent.EXCLUDED)
        failures += count * values.count(0.0)
    largest = max(map(len, clusters.values()), default=1)
    sample = stats.Sample(units=units, value_range=value_range, largest=largest)
    n_observed = sum(size * count for (_, _, size), count in seen.items())
    total = math.fsum(total * count for (total, _, _), count in seen.items())

    level = policy.confidence_level
    is_rate = baseline is None and series.spec.score_range is None and series.power is None
    bets = baseline is not None and largest == 1 and policy.difference_method == "betting"
    may_approximate = is_rate and largest > 1 and policy.allow_approximate_methods

    def exact(sample: stats.Sample) -> tuple[float, float]:
        return (stats.betting if bets else stats.dirichlet)(sample, level)

    def approximate(sample: stats.Sample) -> tuple[float, float] | None:
        return stats.approximate(sample, level) if may_approximate else None

    name = "betting" if bets else "clopper_pearson" if is_rate and largest == 1 else "dirichlet"
    tighter = approximate(sample)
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
            value_range=value_range,
            baseline=baseline.system if baseline else None,
            slice=slice_name,
            by_turn=_by_turn(rows) if series.spec.scope == "turn" else (),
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
        n_cases=len({case.id for case, _ in rows}),
        causes=causes,
    )


def _by_turn(rows: list[Row]) -> tuple[TurnCount, ...]:
    columns = itertools.zip_longest(*(cells for _, cells in rows), fillvalue=Absent.UNPLAYED)
    counts = (
        TurnCount(
            turn=turn,
            estimate=mean(list(cells)),
            n_observed=sum(isinstance(cell, float) for cell in cells),
            n_missing=sum(isinstance(cell, Unknown) for cell in cells),
        )
        for turn, cells in enumerate(columns, 1)
    )
    return tuple(count for count in counts if count.n_observed or count.n_missing)
