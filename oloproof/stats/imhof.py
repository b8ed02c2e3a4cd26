"""The chance that a weighted sum of independent exponential variables is positive."""

from __future__ import annotations

import math

import numpy as np

from oloproof.stats.sample import Floats

ACCURACY = 1e-11
"""Chances nearer than this to 0 or 1 cannot be told apart, and are reported as this near."""

_DECAY = 28.0  # The integrand is dropped where it is below exp(-_DECAY).
_STEP = 0.1
_FEW = 64  # Up to this many weights, the series below costs more than it saves.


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
