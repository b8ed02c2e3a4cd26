"""The data that every interval is computed from, and how much more of it a decision needs."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

Unit = tuple[float, float, int]
"""One independent draw: its total with missing values at their lowest, its total with them at
their highest, and its number of values, the missing ones included."""


@attrs.frozen(kw_only=True)
class Sample:
    units: Mapping[Unit, float]
    """Equal units merged, with their counts. Only `units_needed` makes fractional counts."""
    value_range: tuple[float, float]
    """The lowest and highest that one value can be."""
    largest: int
    """The most values that a unit was planned to have."""


class Side(NamedTuple):
    """A sample seen from one end of its range, so that one routine serves both bounds.

    A gap is a unit's summed distance from that end, in widths of the range, with missing values
    at that end. Rows are distinct and sorted, so the units' order cannot reach the last digit.
    """

    gaps: Floats
    sizes: Floats
    counts: Floats


def sides(sample: Sample) -> tuple[Side, Side]:
    """The sample from the bottom of its range, and from the top."""
    a, b = sample.value_range
    table = np.fromiter(itertools.chain.from_iterable(sample.units), float).reshape(-1, 3)
    counts = np.fromiter(sample.units.values(), float)
    present = (counts > 0) & (table[:, 2] > 0)
    (lowest, highest, sizes) = table[present].T
    counts = counts[present]

    def side(distances: Floats) -> Side:
        gaps = distances / (b - a or 1)
        if not (np.abs(gaps / sizes - 0.5) < 0.5 + 1e-6).all():  # NaN fails this too
            raise ValueError(f"every value must be within {sample.value_range}")
        gaps[gaps < 1e-12 * sizes] = 0  # Ten values of 0.1 sum to just under 10 * 0.1.
        # Sorting by gap first is several times faster than one sort on both keys.
        order = gaps.argsort()
        order = order[sizes[order].argsort(kind="stable")]
        gaps = gaps[order]
        ordered = sizes[order]
        firsts = np.flatnonzero(
            (np.diff(gaps, prepend=-1) != 0) | (np.diff(ordered, prepend=0) != 0)
        )
        return Side(gaps[firsts], ordered[firsts], np.add.reduceat(counts[order], firsts))

    return side(lowest - a * sizes), side(b * sizes - highest)


def units_needed(
    sample: Sample, settled: Callable[[Sample], bool], limit: int = 1_000_000
) -> int | None:
    """The smallest total of units at which `settled` holds, if further units look like these.

    Always more than there are now. None if `limit` units would not do, or there are none to go by.
    """
    present = sum(sample.units.values())

    def enough(total: int) -> bool:
        units = {unit: count * total / present for unit, count in sample.units.items()}
        return settled(attrs.evolve(sample, units=units))

    too_few = round(present)
    while 0 < too_few < limit:
        total = min(2 * too_few, limit)
        if enough(total):
            return bisect.bisect_left(range(total), True, lo=too_few + 1, key=enough)
        too_few = total
    return None
