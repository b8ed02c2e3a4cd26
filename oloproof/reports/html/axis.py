"""Where numbers go on a plot, in percent of its length."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import attrs

from oloproof.model.result import Decision, Metric
from oloproof.reports.wording import as_adjusted


@attrs.frozen
class Axis:
    low: float
    high: float
    signed: bool = False

    def at(self, value: float) -> float:
        return round(100 * min(1.0, max(0.0, (value - self.low) / (self.high - self.low))), 2)

    def label(self, value: float) -> str:
        return format(value, "+g" if self.signed and value else "zg")

    def ticks(self) -> list[float]:
        """A few round values on the axis."""
        span = self.high - self.low
        unit = 10 ** math.floor(math.log10(span / 2))
        step = next(unit * times for times in (1, 2, 5) if span / (unit * times) < 5.5)
        first = math.ceil(round(self.low / step, 6))
        last = math.floor(round(self.high / step, 6))
        return [round(number * step, 9) for number in range(first, last + 1)]


def whole(metric: Metric) -> Axis:
    return Axis(*metric.value_range, signed=bool(metric.baseline))


def around(decisions: Sequence[Decision]) -> Axis:
    """One axis for all of a rule's decisions."""
    metrics = [one for decision in decisions for one in (decision.measured, as_adjusted(decision))]
    return covering(metrics, decisions[0].limits)


def covering(metrics: Sequence[Metric], limits: Iterable[float | None] = ()) -> Axis:
    """Round ends that take in the intervals and the limits, and for a difference, zero."""
    least = min(metric.value_range[0] for metric in metrics)
    most = max(metric.value_range[1] for metric in metrics)
    signed = bool(metrics[0].baseline)
    points = [bound for m in metrics for bound in (m.interval.lower, m.interval.upper)]
    points += [metric.estimate for metric in metrics if metric.estimate is not None]
    points += [limit for limit in limits if limit is not None]
    if signed:
        points.append(0.0)
    span = max(max(points) - min(points), (most - least) / 100)
    step = 10 ** math.floor(math.log10(span)) / 2
    low = math.floor((min(points) - span / 4) / step) * step
    high = math.ceil((max(points) + span / 4) / step) * step
    return Axis(max(least, round(low, 9)), min(most, round(high, 9)), signed)
