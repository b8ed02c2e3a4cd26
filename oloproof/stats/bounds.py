"""Intervals for a bounded mean that rest on no normal approximation."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from statistics import NormalDist
from typing import Literal

import numpy as np

from oloproof.stats.imhof import ACCURACY, chance_positive
from oloproof.stats.sample import Sample, Side, Unit, sides

_probit = NormalDist().inv_cdf
STAKES = np.arange(1, 21)[:, None] / 21
_BETTING_STEPS = 4096
_FEW_KINDS = 16


def dirichlet(sample: Sample, level: float) -> tuple[float, float]:
    """The Dirichlet bound (Gaffke 2005; Learned-Miller and Thomas, arXiv 1905.06208), each side.

    An empty sample gives the whole range. A bound is an end of the range exactly when every value
    is, or could be, at that end.
    """
    if len(sample.units) > _FEW_KINDS:
        return _dirichlet(sample, level)
    return _remembered(frozenset(sample.units.items()), sample.value_range, sample.largest, level)


@functools.lru_cache(maxsize=4096)
def _remembered(
    units: frozenset[tuple[Unit, float]],
    value_range: tuple[float, float],
    largest: int,
    level: float,
) -> tuple[float, float]:
    """Many of a run's metrics and slices have the same counts, such as that every case passed."""
    return _dirichlet(Sample(units=dict(units), value_range=value_range, largest=largest), level)


def _dirichlet(sample: Sample, level: float) -> tuple[float, float]:
    def bound(side: Side, tail: float) -> float:
        side = _with_worst_unit(side, sample.largest)
        z = _probit(tail)

        def excess(gap: float) -> float:
            # On the probit scale this is nearly straight, so a few steps find its root.
            return _probit(min(max(_chance_below(side, gap), ACCURACY), 1 - ACCURACY)) - z

        return find_root(excess, side, z)

    return both_ends(sample, level, bound)


def tail_probability(sample: Sample, threshold: float, side: Literal["lower", "upper"]) -> float:
    """The one-sided p-value: under alpha / 2 when that Dirichlet bound excludes `threshold`."""
    a, b = sample.value_range
    seen, gap = {"lower": (0, threshold - a), "upper": (1, b - threshold)}[side]
    return _chance_below(_with_worst_unit(sides(sample)[seen], sample.largest), gap / (b - a or 1))


def clopper_pearson(successes: int, trials: int, level: float) -> tuple[float, float]:
    """The exact binomial interval, which is the Dirichlet bound on zeros and ones."""
    if not 0 <= successes <= trials:
        raise ValueError(f"successes must be from 0 to {trials}; got {successes}")
    units = {(1.0, 1.0, 1): successes, (0.0, 0.0, 1): trials - successes}
    return dirichlet(Sample(units=units, value_range=(0, 1), largest=1), level)


def betting(sample: Sample, level: float) -> tuple[float, float]:
    """The means against which an even mix of 20 constant bets does not multiply its stake by
    2 / alpha. By Ville's inequality it holds whenever the run is stopped. Unclustered data only.
    """
    if sample.largest > 1 or any(size > 1 for _, _, size in sample.units):
        raise ValueError("the betting interval needs units of one value each, not clusters")

    def bound(side: Side, tail: float) -> float:
        # Sharing each value between its neighbours on a grid keeps the cost flat. The logarithm
        # is concave, so this can only lower the wealth, and so only widen the interval.
        part, below = np.modf(side.gaps * _BETTING_STEPS)
        shares = np.r_[side.counts * (1 - part), side.counts * part]
        counts = np.bincount(np.r_[below, below + 1].astype(int), shares)
        values = np.flatnonzero(counts) / _BETTING_STEPS
        counts = counts[counts != 0]

        def shortfall(mean: float) -> float:
            log_wealth = np.log(1 - STAKES + STAKES * values / mean) @ counts
            return -math.log(tail / len(STAKES)) - float(np.logaddexp.reduce(log_wealth))

        return find_root(shortfall, side, -math.sqrt(-2 * math.log(tail / len(STAKES))))

    return both_ends(sample, level, bound)


def both_ends(
    sample: Sample, level: float, bound: Callable[[Side, float], float]
) -> tuple[float, float]:
    """Both ends, from a `bound` that gives the least mean gap, missing with the chance given."""
    if not 0 < level < 1:
        raise ValueError(f"the confidence level must be between 0 and 1; got {level}")
    a, b = sample.value_range
    low, high = (bound(side, (1 - level) / 2) if side.gaps.any() else 0.0 for side in sides(sample))
    return a + low * (b - a), b - high * (b - a)


def _with_worst_unit(side: Side, largest: int) -> Side:
    size = side.sizes.max(initial=max(largest, 1))
    return Side(np.append(side.gaps, 0), np.append(side.sizes, size), np.append(side.counts, 1))


def _chance_below(side: Side, gap: float) -> float:
    """The chance that the mean gap, with units weighted at random, is at most `gap`."""
    weights = gap * side.sizes - side.gaps
    if weights.min() >= 0:
        return 1.0
    return chance_positive(weights, side.counts) if weights.max() > 0 else 0.0


def find_root(rising: Callable[[float], float], side: Side, z: float) -> float:
    """Where `rising` crosses zero in (0, 1), which is expected `z` standard errors from the mean.

    Secant steps, with bisection wherever one leaves the bracket or, after the first few, they stop
    shrinking. If rounding noise hides the root, the answer is the side that widens the interval.
    """
    gaps, sizes, counts = side
    total = (counts * sizes).sum()
    mean = float((counts * gaps).sum() / total)
    error = math.sqrt((counts * (gaps - mean * sizes) ** 2).sum()) / total
    low = 0.0
    high = 1.0
    steps = [2.0, 2.0]
    x = float(max(mean + z * error, mean / 10))
    previous: tuple[float, float] | None = None
    while high - low > 1e-14:
        if not low < x < high:
            x = (low + high) / 2
        y = rising(x)
        if abs(y) < 1e-10:
            return x
        low, high = (x, high) if y < 0 else (low, x)
        if previous is None:
            step = -math.copysign(min(error, x) / 4, y)
        else:
            step = y * (x - previous[0]) / (previous[1] - y) if y != previous[1] else math.inf
        if not low < x + step < high or (len(steps) > 6 and abs(step) > steps[-2] / 2):
            step = (low + high) / 2 - x
        steps.append(abs(step))
        previous = (x, y)
        x = x + float(step)
    return low
