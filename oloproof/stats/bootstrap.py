"""The opt-in approximate interval for clustered pass rates."""

from __future__ import annotations

import math

import numpy as np

from oloproof.stats.bounds import dirichlet
from oloproof.stats.sample import Sample, sides

_RESAMPLES = 9_999
_BATCH = 1_111  # Resamples held in memory at once.
_FEWEST_CLUSTERS = 20
_MOST_KINDS = 2_000  # Time grows with the distinct (total, size) pairs, not with the clusters.
_TINY = 1e-12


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
