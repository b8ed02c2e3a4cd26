"""Intervals for what people would have said, from what a judge said and how it errs.

Each input is a random variable: the Dirichlet-weighted mean of its data, with one imagined unit on
the side that widens the end being computed. An end is a quantile of a function of those inputs,
taken as independent (Fay, Proschan and Brittain, Biometrics 2015). Only lower ends are worked out
here. An upper end is the lower end with pass and fail exchanged. All values are scaled to [0, 1].

This module loads scipy, so it is imported by name and only where a judge decides.
"""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import attrs
import numpy as np
from scipy import special

from oloproof.stats.intervals import (
    ACCURACY,
    Floats,
    Sample,
    Side,
    chance_positive,
    dirichlet,
    sides,
)

Bounds = tuple[float, float]

_FINE_SCORES = np.linspace(-6.5, 6.5, 131)
_COARSE_SCORES = np.linspace(-6.5, 6.5, 14)
_LARGEST_STEP = 0.3
"""The widest gap in normal scores that a table may leave, where the chances are not negligible."""

# Rank-one lattices, as a prime number of points and a stride for each dimension. The strides came
# from a search, one dimension at a time, for the most even cover of the cube.
_LATTICE = (32_749, (1, 12_435, 14_225, 8_940))
_ROUGH_LATTICE = (2_039, (1, 790, 965, 494))
_SPREAD = 1.4
"""Points are spread wider than the variables and weighted back, to put more in the tails."""


class Variable(NamedTuple):
    """A random variable, as a table of its quantiles by normal score."""

    scores: Floats
    values: Floats


@attrs.frozen
class Ends:
    """A mean taken low, and one minus that mean taken low."""

    low: Variable
    complement: Variable

    def mirrored(self) -> Ends:
        return Ends(self.complement, self.low)


@attrs.frozen
class ClassRates:
    """How often a judge passes what people pass, and fails what they fail."""

    passes_low: Variable
    fails_low: Variable
    passes_high: Variable
    fails_high: Variable

    def mirrored(self) -> ClassRates:
        return ClassRates(self.fails_low, self.passes_low, self.fails_high, self.passes_high)


def constant(value: float) -> Variable:
    return Variable(np.zeros(1), np.full(1, value))


def fixed_ends(lower: float, upper: float) -> Ends:
    """Ends that another method has already bounded."""
    return Ends(constant(lower), constant(1 - upper))


def ends(sample: Sample, *, rough: bool = False) -> Ends:
    """With `rough`, clusters get the Beta of the same mean and variance, which suits planning."""
    bottom, top = sides(sample)
    return Ends(_taken_low(bottom, sample.largest, rough), _taken_low(top, sample.largest, rough))


def low(sample: Sample, *, rough: bool = False) -> Variable:
    return _taken_low(sides(sample)[0], sample.largest, rough)


def high(sample: Sample, *, rough: bool = False) -> Variable:
    complement = _taken_low(sides(sample)[1], sample.largest, rough)
    return Variable(-complement.scores[::-1], 1 - complement.values[::-1])


def corrected_rate(
    judged: Ends, rates: ClassRates, tail: float, *, decided: float = 1.0, rough: bool = False
) -> Bounds:
    """Rogan and Gladen's correction, (Q - F) / (S - F). It gives the whole range where S <= F.

    `decided` is the share of the values that are passes or fails. The others are a pairwise
    judge's ties, which stand at one half and are left as they are.
    """
    floor = (1 - decided) / 2

    def corrected(rate: Floats, fails: Floats, passes: Floats) -> Floats:
        return floor + _divide(rate - floor - (1 - fails) * decided, passes + fails - 1)

    def lower(judged: Ends, rates: ClassRates) -> float:
        return _quantile(corrected, [judged.low, rates.fails_low, rates.passes_high], tail, rough)

    return lower(judged, rates), 1 - lower(judged.mirrored(), rates.mirrored())


def corrected_difference(
    judged: Ends, rates: ClassRates, tail: float, *, rough: bool = False
) -> Bounds:
    """D / (S - F) for a paired difference, of which one half stands for no change."""

    def corrected(difference: Floats, passes: Floats, fails: Floats) -> Floats:
        return 0.5 + _divide(difference - 0.5, passes + fails - 1)

    def lower(difference: Variable) -> float:
        # Dividing keeps the sign, so the end is on the side of one half where D's own end is. A
        # loss grows most when S - F is small, and a gain grows least when it is large.
        own = float(_at(difference, special.ndtri(tail)))
        if own < 0.5:
            variables = [difference, rates.passes_low, rates.fails_low]
            return min(own, _quantile(corrected, variables, tail, rough))
        variables = [difference, rates.passes_high, rates.fails_high]
        return max(own, _quantile(corrected, variables, tail, rough))

    return lower(judged.low), 1 - lower(judged.complement)


def audited_rate(
    judged: Sample,
    passed: Sample,
    failed: Sample,
    tail: float,
    *,
    pass_share: float | None = None,
    rough: bool = False,
) -> Bounds:
    """W1 A1 + W0 A0: people's pass rates on the judge's passes and fails, in the run's proportions.

    W1 and W0 are drawn as their sum, from which the imagined unit and the missing values are
    absent, times the passes' share of that sum. `pass_share` fixes that share.
    """
    known: dict[tuple[float, float, int], float] = {}
    for (least, most, size), count in judged.units.items():
        verdicts = size - (most - least)
        known[verdicts, verdicts, size] = known.get((verdicts, verdicts, size), 0) + count
    total = low(attrs.evolve(judged, units=known), rough=rough)
    share = _pass_share(judged, rough) if pass_share is None else constant(pass_share)

    def mixed(on_passes: Floats, on_fails: Floats, share: Floats, total: Floats) -> Floats:
        return total * (share * on_passes + (1 - share) * on_fails)

    first = ends(passed, rough=rough)
    second = ends(failed, rough=rough)
    lower = _quantile(mixed, [first.low, second.low, share, total], tail, rough)
    complement = _quantile(mixed, [first.complement, second.complement, share, total], tail, rough)
    verdict = float(share.values[0])
    if len(share.values) == 1 and verdict in (0, 1) and not rough:
        # A judge with one verdict adds nothing to the labels, and rounding must not say otherwise.
        alone = dirichlet(passed if verdict else failed, 1 - 2 * tail)
        return min(lower, alone[0]), max(1 - complement, alone[1])
    return lower, 1 - complement


def unseen_errors(seen: float, caught: Variable, most: float, tail: float) -> float:
    """How many more cases of one class a judge may have missed than its error rate expects.

    It was seen to find `seen` of them, and finds each with the chance `caught`. The number that it
    missed is then negative binomial, and this is its upper quantile, at most `most`, less the
    number expected. It matters where errors come in a few large lumps, which do not average out.
    """
    weights = np.exp(-(_FINE_SCORES**2) / 2)
    chances = np.clip(_at(caught, _FINE_SCORES), 1e-9, 1)

    def covers(missed: int) -> bool:
        at_most = special.betainc(seen + 1, missed + 1, chances)
        return bool(np.average(at_most, weights=weights) >= 1 - tail)

    missed = bisect.bisect_left(range(math.ceil(most)), True, key=covers)
    usual = float(np.average(chances, weights=weights))
    return max(min(missed, most) - seen * (1 - usual) / usual, 0.0)


def _pass_share(judged: Sample, rough: bool) -> Variable:
    rows = sorted(
        (least, size - (most - least), count)
        for (least, most, size), count in judged.units.items()
        if count and most - least < size
    )
    return _weighted_mean(tuple(rows), rough) if rows else constant(0.5)


def _divide(numerator: Floats, separation: Floats) -> Floats:
    """Where a judge may not tell passes from fails, the answer is below any value."""
    return np.where(separation > 0, numerator / np.maximum(separation, 1e-12), -1.0)


def _taken_low(side: Side, largest: int, rough: bool) -> Variable:
    rows = zip(side.gaps.tolist(), side.sizes.tolist(), side.counts.tolist(), strict=True)
    imagined = (0.0, float(side.sizes.max(initial=max(largest, 1))), 1.0)
    return _weighted_mean((*rows, imagined), rough)


@functools.lru_cache(maxsize=256)
def _weighted_mean(rows: tuple[tuple[float, float, float], ...], rough: bool) -> Variable:
    """The mean under exponential weights. A row is a unit's total, its size and its count."""
    totals, sizes, counts = np.array(rows, float).T
    mean = float(counts @ totals / (counts @ sizes))
    if np.ptp(totals / sizes) < 1e-12:
        return constant(mean)
    n = counts.sum()
    variance = counts @ (totals - mean * sizes) ** 2 / (counts @ sizes) ** 2 * n / (n + 1)
    weight = max(mean * (1 - mean) / variance - 1, 0.1)
    is_beta = np.ptp(sizes) == 0 and bool(((totals == 0) | (totals == sizes)).all())
    scores = _FINE_SCORES if is_beta or rough else _COARSE_SCORES
    values = special.betaincinv(mean * weight, (1 - mean) * weight, special.ndtr(scores))
    if is_beta or rough:
        return Variable(scores, values)
    return _tabulate(totals, sizes, counts, values)


def _tabulate(totals: Floats, sizes: Floats, counts: Floats, guesses: Floats) -> Variable:
    """Exact chances at the guessed values, and then between any two that lie too far apart."""

    def score(value: float) -> float:
        weights = value * sizes - totals
        if weights.max() <= 1e-12:
            return float(special.ndtri(ACCURACY))
        if weights.min() >= -1e-12:
            return float(special.ndtri(1 - ACCURACY))
        return float(special.ndtri(chance_positive(weights, counts)))

    means = totals / sizes
    wanted = np.clip(np.r_[means.min(), guesses, means.max()], means.min(), means.max())
    table: dict[float, float] = {}
    for _ in range(8):
        table.update({value: score(value) for value in wanted.tolist()})
        values = np.array(sorted(table))
        scores = np.maximum.accumulate([table[value] for value in values.tolist()])
        nearest = np.maximum(np.maximum(scores[:-1], -scores[1:]), 0)
        coarse = (np.diff(scores) > _LARGEST_STEP * np.where(nearest > 3, 2, 1)) & (nearest < 4.5)
        wanted = ((values[:-1] + values[1:]) / 2)[coarse & (np.diff(values) > 1e-5)]
    return Variable(scores, values)


def _at(variable: Variable, scores: Floats) -> Floats:
    return np.interp(scores, variable.scores, variable.values)


def _quantile(
    function: Callable[..., Floats], variables: list[Variable], tail: float, rough: bool
) -> float:
    """The same points serve every call, so better data can never give a lower quantile."""
    points, weights = _lattice(rough, len(variables))
    outcomes = function(*map(_at, variables, points))
    order = outcomes.argsort()
    position = np.searchsorted(weights[order].cumsum(), tail)
    return float(np.clip(outcomes[order[position]], 0, 1))


@functools.cache
def _lattice(rough: bool, dimensions: int) -> tuple[Floats, Floats]:
    """Evenly spread normal scores, a row for each dimension, and weights that sum to 1."""
    size, strides = _ROUGH_LATTICE if rough else _LATTICE
    cube = (np.outer(strides[:dimensions], np.arange(size)) % size + 0.5) / size
    points = _SPREAD * special.ndtri(cube)
    weights = np.exp(-(points**2).sum(axis=0) * (1 - 1 / _SPREAD**2) / 2)
    return points, weights / weights.sum()
