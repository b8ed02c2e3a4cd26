"""Bets against a mean. They may be looked at after every unit, so a run can stop on them."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from oloproof.stats.intervals import both_ends, find_root
from oloproof.stats.sample import Floats, Sample, Side, sides

_STAKES = np.arange(1, 21)[:, None] / 21
_BETTING_STEPS = 4096
_LOG_STAKES = math.log(len(_STAKES))


def anytime(sample: Sample, tail: float) -> tuple[float, float]:
    """The means against which the bets have not multiplied their stake by 1 / `tail`.

    By Ville's inequality each end misses with at most that chance, at whatever unit it is taken.
    `sample.largest` must be the largest unit that was planned, whether or not it was reached.
    """

    def bound(side: Side, _: float) -> float:
        def shortfall(gap: float) -> float:
            return -math.log(tail) - _log_wealth(side, gap, sample.largest)

        return find_root(shortfall, side, -math.sqrt(-2 * math.log(tail / len(_STAKES))))

    return both_ends(sample, 1 - 2 * tail, bound)


def anytime_probability(sample: Sample, threshold: float, side: Literal["lower", "upper"]) -> float:
    """The one-sided p-value: under `tail` when that end of `anytime` excludes `threshold`."""
    low, high = sample.value_range
    from_below, from_above = sides(sample)
    seen = from_below if side == "lower" else from_above
    gap = threshold - low if side == "lower" else high - threshold
    log_wealth = _log_wealth(seen, max(gap / (high - low), 1e-12), sample.largest)
    return math.exp(-max(log_wealth, 0))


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
            log_wealth = np.log(1 - _STAKES + _STAKES * values / mean) @ counts
            return -math.log(tail / len(_STAKES)) - float(np.logaddexp.reduce(log_wealth))

        return find_root(shortfall, side, -math.sqrt(-2 * math.log(tail / len(_STAKES))))

    return both_ends(sample, level, bound)


class Bet:
    """A running bet that the mean of values from 0 to 1 is over `mean`."""

    def __init__(self, mean: float, largest: int, tail: float) -> None:
        self._mean = max(mean, 1e-9)
        self._largest = largest
        # The margin keeps rounding from stopping a run whose interval then falls just short.
        self._goal = _LOG_STAKES - math.log(tail) + 1e-6
        self._log_wealths = np.zeros(len(_STAKES))

    def add(self, total: float, size: int) -> None:
        self._log_wealths += _log_gains(total, size, self._mean, self._largest)[:, 0]

    @property
    def won(self) -> bool:
        """Whether the lower end of `anytime` on the same units is over the mean."""
        return bool(np.logaddexp.reduce(self._log_wealths) >= self._goal)


def _log_gains(totals: Floats | float, sizes: Floats | int, mean: float, largest: int) -> Floats:
    """For each stake and unit. Dividing by the largest size keeps any unit from losing it all."""
    return np.log1p(_STAKES * ((totals / mean - sizes) / largest))


def _log_wealth(side: Side, gap: float, largest: int) -> float:
    log_wealths = _log_gains(side.gaps, side.sizes, gap, largest) @ side.counts
    return float(np.logaddexp.reduce(log_wealths)) - _LOG_STAKES
