"""Statistics of counted passes and failures: pass^j, the test for a broad drop, and kappa."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

_NEGLIGIBLE = 1e-20


def pass_power(passes: int, trials: int, j: int) -> float:
    """The unbiased estimate, from one case's trials, of the chance that `j` trials all pass."""
    if not (0 <= passes <= trials and 1 <= j <= trials):
        raise ValueError(f"pass^{j} cannot be estimated from {passes} passes in {trials} trials")
    return math.comb(passes, j) / math.comb(trials, j)


class Stratum(NamedTuple):
    """Trials of an old and a new system that differ only by chance if the systems are alike."""

    old_passes: int
    old_failures: int
    new_passes: int
    new_failures: int


def chance_of_so_many_failures(strata: Iterable[Stratum]) -> float:
    """The chance that an unchanged system has at least as many failures as the new one had.

    This is the exact one-sided stratified test (Birch 1964). A stratum's failures fall at random
    among its trials, so the new system's share is hypergeometric, and the total's distribution is
    the convolution of those. With one trial on each side it is the sign test.
    """
    chances = np.ones(1)
    observed = 0  # The new system's failures, as an index into `chances`.
    for old_passes, old_failures, new_passes, new_failures in strata:
        passes = old_passes + new_passes
        failures = old_failures + new_failures
        drawn = new_passes + new_failures
        if not passes or not failures:
            continue
        ways = math.comb(passes + failures, drawn)
        own = [
            math.comb(failures, k) * math.comb(passes, drawn - k) / ways for k in range(drawn + 1)
        ]
        chances = np.convolve(chances, own)
        # Dropping the totals that cannot matter keeps a large suite from taking quadratic time.
        kept = np.flatnonzero(chances > _NEGLIGIBLE)
        chances = chances[kept[0] : kept[-1] + 1]
        observed += new_failures - int(kept[0])
    return min(float(chances[max(observed, 0) :].sum()), 1.0)


def kappa(table: Sequence[Sequence[int]]) -> float | None:
    """Cohen's kappa of a square table of counts.

    None where it is undefined: the table is empty, or both raters only ever gave one same label.
    """
    counts = np.array(table, float)
    if not counts.any() or counts.diagonal().max() == counts.sum():
        return None
    # statsmodels is slow to import, so that waits until it is needed.
    from statsmodels.stats.inter_rater import cohens_kappa

    with np.errstate(all="ignore"):  # It also works out variances, which can be 0 / 0.
        return float(cohens_kappa(counts, return_results=False))
