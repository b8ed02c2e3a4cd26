"""Where numbers go on a plot, in percent of its width."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import attrs

from oloproof.model.result import Metric


@attrs.frozen
class Axis:
    low: float
    high: float
    signed: bool = False

    def at(self, value: float) -> float:
        return round(100 * min(1.0, max(0.0, (value - self.low) / (self.high - self.low))), 2)

    def label(self, value: float) -> str:
        return format(value, "+g" if self.signed and value else "zg")


def whole(metric: Metric) -> Axis:
    return Axis(*metric.value_range, signed=bool(metric.baseline))


def around(metrics: Sequence[Metric], limits: Iterable[float | None]) -> Axis:
    """Round ends that take in the intervals and the limits, and for a difference, zero."""
    full = whole(metrics[0])
    points = [bound for m in metrics for bound in (m.interval.lower, m.interval.upper)]
    points += [limit for limit in limits if limit is not None] + [0.0] * full.signed
    span = max(max(points) - min(points), (full.high - full.low) / 100)
    step = 10 ** math.floor(math.log10(span)) / 2
    low = math.floor((min(points) - span / 4) / step) * step
    high = math.ceil((max(points) + span / 4) / step) * step
    return Axis(max(full.low, round(low, 9)), min(full.high, round(high, 9)), full.signed)
