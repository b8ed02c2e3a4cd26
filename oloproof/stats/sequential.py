"""Bets against a mean. They may be looked at after every unit, so a run can stop on them."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from oloproof.stats.bounds import STAKES, both_ends, find_root
from oloproof.stats.sample import Floats, Sample, Side, sides

_LOG_STAKES = math.log(len(STAKES))


def anytime(sample: Sample, tail: float) -> tuple[float, float]:
    """The means against which the bets have not multiplied their stake by 1 / `tail`.

    By Ville's inequality each end misses with at most that chance, at whatever unit it is taken.
    `sample.largest` must be the largest unit that was planned, whether or not it was reached.
    """

    def bound(side: Side, _: float) -> float:
        def shortfall(gap: float) -> float:
            return -math.log(tail) - _log_wealth(side, gap, sample.largest)

        return find_root(shortfall, side, -math.sqrt(-2 * math.log(tail / len(STAKES))))

    return both_ends(sample, 1 - 2 * tail, bound)


def anytime_probability(sample: Sample, threshold: float, side: Literal["lower", "upper"]) -> float:
    """The one-sided p-value: under `tail` when that end of `anytime` excludes `threshold`."""
    low, high = sample.value_range
    from_below, from_above = sides(sample)
    seen = from_below if side == "lower" else from_above
    gap = threshold - low if side == "lower" else high - threshold
    log_wealth = _log_wealth(seen, max(gap / (high - low), 1e-12), sample.largest)
    return math.exp(-max(log_wealth, 0))


class Bet:
    """A running bet that the mean of values from 0 to 1 is over `mean`."""

    def __init__(self, mean: float, largest: int, tail: float) -> None:
        self._mean = max(mean, 1e-9)
        self._largest = largest
        # The margin keeps rounding from stopping a run whose interval then falls just short.
        self._goal = _LOG_STAKES - math.log(tail) + 1e-6
        self._log_wealths = np.zeros(len(STAKES))

    def add(self, total: float, size: int) -> None:
        self._log_wealths += _log_gains(total, size, self._mean, self._largest)[:, 0]

    @property
    def won(self) -> bool:
        """Whether the lower end of `anytime` on the same units is over the mean."""
        return bool(np.logaddexp.reduce(self._log_wealths) >= self._goal)


def _log_gains(totals: Floats | float, sizes: Floats | int, mean: float, largest: int) -> Floats:
    """For each stake and unit. Dividing by the largest size keeps any unit from losing it all."""
    return np.log1p(STAKES * ((totals / mean - sizes) / largest))


def _log_wealth(side: Side, gap: float, largest: int) -> float:
    log_wealths = _log_gains(side.gaps, side.sizes, gap, largest) @ side.counts
    return float(np.logaddexp.reduce(log_wealths)) - _LOG_STAKES
