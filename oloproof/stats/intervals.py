"""A sample of bounded values to an interval for their mean.

The Dirichlet bound is the default, for a sample whose size was fixed beforehand, and rests on no
normal approximation. The bootstrap is opt-in. The bets may be looked at after every unit, so a run
can stop on them.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Mapping
from statistics import NormalDist
from typing import Literal, NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

_probit = NormalDist().inv_cdf
_FEW_KINDS = 16

# These are for the bootstrap.
_RESAMPLES = 9_999
_BATCH = 1_111  # Resamples held in memory at once.
_FEWEST_CLUSTERS = 20
_MOST_KINDS = 2_000  # Time grows with the distinct (total, size) pairs, not with the clusters.
_TINY = 1e-12

# These are for the integral in `chance_positive`.
ACCURACY = 1e-11
"""Chances nearer than this to 0 or 1 cannot be told apart, and are reported as this near."""

_DECAY = 28.0  # The integrand is dropped where it is below exp(-_DECAY).
_STEP = 0.1
_FEW = 64  # Up to this many weights, the series below costs more than it saves.

# These are for the bets.
_STAKES = np.arange(1, 21)[:, None] / 21
_LOG_STAKES = math.log(len(_STAKES))

Floats = NDArray[np.float64]

Unit = tuple[float, float, int]
"""One independent draw: its total with missing values at their lowest, its total with them at
their highest, and its number of values, the missing ones included."""


@attrs.frozen(kw_only=True)
class Sample:
    units: Mapping[Unit, float]
    """Equal units merged, with their counts. Only planning makes fractional counts."""
    value_range: tuple[float, float]
    """The lowest and highest that one value can be."""
    largest: int
    """The most values that a unit was planned to have."""

    @property
    def n_units(self) -> float:
        return sum(self.units.values())

    def resized(self, n_units: float) -> Sample:
        """A sample of that many units, which look like these."""
        scale = n_units / self.n_units
        return attrs.evolve(self, units={unit: n * scale for unit, n in self.units.items()})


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
    return fewest(lambda total: settled(sample.resized(total)), round(sample.n_units), limit)


def fewest(enough: Callable[[int], bool], too_few: int, limit: int) -> int | None:
    """The smallest number over `too_few` that is `enough`; None if `limit` is not."""
    while 0 < too_few < limit:
        total = min(2 * too_few, limit)
        if enough(total):
            return bisect.bisect_left(range(total), True, lo=too_few + 1, key=enough)
        too_few = total
    return None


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

        return _find_root(excess, side, z)

    return _both_ends(sample, level, bound)


def tail_probability(sample: Sample, threshold: float, side: Literal["lower", "upper"]) -> float:
    """The one-sided p-value: under alpha / 2 when that Dirichlet bound excludes `threshold`."""
    seen, gap = _facing(sample, threshold, side)
    return _chance_below(_with_worst_unit(seen, sample.largest), gap)


def _facing(sample: Sample, threshold: float, side: str) -> tuple[Side, float]:
    """The sample from one end of its range, and the threshold's gap from that end."""
    a, b = sample.value_range
    seen, gap = {"lower": (0, threshold - a), "upper": (1, b - threshold)}[side]
    return sides(sample)[seen], gap / (b - a or 1)


def clopper_pearson(successes: int, trials: int, level: float) -> tuple[float, float]:
    """The exact binomial interval, which is the Dirichlet bound on zeros and ones."""
    if not 0 <= successes <= trials:
        raise ValueError(f"successes must be from 0 to {trials}; got {successes}")
    units = {(1.0, 1.0, 1): successes, (0.0, 0.0, 1): trials - successes}
    return dirichlet(Sample(units=units, value_range=(0, 1), largest=1), level)


def _both_ends(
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


def chance_positive(weights: Floats, counts: Floats) -> float:
    """P(sum of weights[j] * Gamma(counts[j]) > 0), for weights of both signs.

    Imhof's inversion of the characteristic function phi: 1/2 + 1/pi times the integral of
    Im phi(e^s) over s, by the trapezoid rule, which converges geometrically on this integrand.
    """
    weights = weights / np.abs(weights).max()  # First, so that squares cannot underflow.
    weights /= math.sqrt((counts * weights**2).sum())
    mean = float((counts * weights).sum())
    start = 1e-4 / max(1, abs(mean))
    end = 8.0
    # Single precision is several times faster, and enough to find where the integrand dies out.
    squares = np.square(weights, dtype=np.float32)
    rough_counts = counts.astype(np.float32)
    while end < 1e12 and (rough_counts * np.log1p(squares * np.float32(end**2))).sum() < 2 * _DECAY:
        end *= 2

    # Where w u is small, -log(1 - i w u) is a short power series in u. Summing its coefficients
    # over all such weights leaves under a thousand to evaluate at each point, at any sample size.
    series = [0j]
    if len(weights) > _FEW:
        small = np.abs(weights) * end < 0.5
        ratios = weights[small] * end
        terms = counts[small]
        weights = weights[~small]
        counts = counts[~small]
        for power in range(1, 60):
            terms *= ratios
            series.append(1j**power * terms.sum() / power)
            if power % 2 == 0 and abs(series[-1]) < 1e-13:  # Odd powers can cancel by chance.
                break

    def log_phi(step: float) -> tuple[Floats, Floats]:
        u = np.exp(np.arange(math.log(start), math.log(end), step))
        products = np.outer(u, weights)
        rest = np.polyval(series[::-1], u / end)
        log_size = rest.real - np.log1p(products**2) @ counts / 2
        return log_size, rest.imag + np.arctan(products) @ counts

    step = _STEP
    log_size, phase = log_phi(step)
    # The step must resolve the fastest oscillation, which is fast for 0 or 1 of 100,000.
    turn = np.abs(np.diff(phase))[log_size[:-1] > -_DECAY].max()
    if turn > math.pi:
        step *= math.pi / turn
        log_size, phase = log_phi(step)
    below_start = mean * start / math.expm1(step)  # There the integrand is mean * e^s.
    chance = 0.5 + step * (float((np.sin(phase) * np.exp(log_size)).sum()) + below_start) / math.pi
    return float(min(max(chance, ACCURACY), 1 - ACCURACY))


def _find_root(rising: Callable[[float], float], side: Side, z: float) -> float:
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


def approximate(sample: Sample, level: float) -> tuple[float, float] | None:
    """On each side, the tighter of the Dirichlet bound and a seeded cluster bootstrap-t.

    None, for "use the Dirichlet bound", with any missing value, under 20 clusters, clusters that
    all have one rate, or over 2,000 distinct kinds of cluster.
    """
    if any(lowest != highest and count for (lowest, highest, _), count in sample.units.items()):
        return None
    totals, sizes, counts = sides(sample)[0]
    clusters = round(counts.sum())
    if clusters < _FEWEST_CLUSTERS or len(counts) > _MOST_KINDS:
        return None
    mean = (counts @ totals) / (counts @ sizes)
    residuals = totals - mean * sizes
    correction = clusters / (clusters - 1)
    error = math.sqrt(correction * (counts @ residuals**2)) / (counts @ sizes)
    if error < _TINY:
        return None
    lower, upper = dirichlet(sample, level)

    # A resample is the number of times that each kind of cluster is drawn.
    random = np.random.default_rng(0)
    chances = counts / counts.sum()
    columns = np.array([sizes, residuals, residuals**2, residuals * sizes, sizes**2]).T
    batches = (random.multinomial(clusters, chances, _BATCH) for _ in range(0, _RESAMPLES, _BATCH))
    n, r, rr, rn, nn = np.concatenate([batch @ columns for batch in batches]).T
    shift = r / n
    errors = np.sqrt(correction * np.maximum(rr - 2 * shift * rn + shift**2 * nn, 0)) / n
    t = np.sort(shift / np.maximum(errors, _TINY))
    rank = int((_RESAMPLES + 1) * (1 - level) / 2 + 1e-9)
    if rank == 0:  # Too few resamples to see that far into the tail.
        return lower, upper
    a, b = sample.value_range
    low = mean - error * max(t[-rank], 0)
    high = mean - error * min(t[rank - 1], 0)
    return max(lower, float(a + (b - a) * low)), min(upper, float(a + (b - a) * high))


# The bets give an interval that holds wherever a run stops.


def anytime(sample: Sample, tail: float) -> tuple[float, float]:
    """The means against which the bets have not multiplied their stake by 1 / `tail`.

    By Ville's inequality each end misses with at most that chance, at whatever unit it is taken.
    `sample.largest` must be the largest unit that was planned, whether or not it was reached.
    """

    def bound(side: Side, _: float) -> float:
        def shortfall(gap: float) -> float:
            return -math.log(tail) - _log_wealth(side, gap, sample.largest)

        return _find_root(shortfall, side, -math.sqrt(-2 * math.log(tail / len(_STAKES))))

    return _both_ends(sample, 1 - 2 * tail, bound)


def anytime_probability(sample: Sample, threshold: float, side: Literal["lower", "upper"]) -> float:
    """The one-sided p-value: under `tail` when that end of `anytime` excludes `threshold`."""
    seen, gap = _facing(sample, threshold, side)
    return math.exp(-max(_log_wealth(seen, max(gap, 1e-12), sample.largest), 0))


def betting(sample: Sample, level: float) -> tuple[float, float]:
    """The `anytime` interval with all of a level's error, for units of one value each."""
    if sample.largest > 1 or any(size > 1 for _, _, size in sample.units):
        raise ValueError("the betting interval needs units of one value each, not clusters")
    return anytime(sample, (1 - level) / 2)


class Bet:
    """A running bet that the mean lies past `limit`, seen from the `start` of the values' range."""

    def __init__(self, limit: float, start: float, end: float, largest: int, tail: float) -> None:
        self._start = start
        self._width = end - start
        self._mean = max((limit - start) / self._width, 1e-9)
        self._largest = largest
        # The margin keeps rounding from stopping a run whose interval then falls just short.
        self._goal = _LOG_STAKES - math.log(tail) + 1e-6
        self._log_wealths = np.zeros(len(_STAKES))

    def add(self, unit: Unit, *, hopeful: bool = False) -> None:
        """Missing values count against the bet, unless it is `hopeful`."""
        *totals, size = unit
        gaps = [(total - self._start * size) / self._width for total in totals]
        gap = max(max(gaps) if hopeful else min(gaps), 0)
        self._log_wealths += _log_gains(gap, size, self._mean, self._largest)[:, 0]

    @property
    def won(self) -> bool:
        """Whether that end of `anytime` on the same units is past the limit."""
        return bool(np.logaddexp.reduce(self._log_wealths) >= self._goal)


def _log_gains(totals: Floats | float, sizes: Floats | int, mean: float, largest: int) -> Floats:
    """For each stake and unit. Dividing by the largest size keeps any unit from losing it all."""
    return np.log1p(_STAKES * ((totals / mean - sizes) / largest))


def _log_wealth(side: Side, gap: float, largest: int) -> float:
    log_wealths = _log_gains(side.gaps, side.sizes, gap, largest) @ side.counts
    return float(np.logaddexp.reduce(log_wealths)) - _LOG_STAKES
