"""Textbook statistics. statsmodels is slow to import, so that waits until it is needed."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np


def pass_power(passes: int, trials: int, j: int) -> float:
    """The unbiased estimate, from one case's trials, of the chance that `j` trials all pass."""
    if not (0 <= passes <= trials and 1 <= j <= trials):
        raise ValueError(f"pass^{j} cannot be estimated from {passes} passes in {trials} trials")
    return math.comb(passes, j) / math.comb(trials, j)


def kappa(table: Sequence[Sequence[int]]) -> float | None:
    """Cohen's kappa of a square table of counts.

    None where it is undefined: the table is empty, or both raters only ever gave one same label.
    """
    counts = np.array(table, float)
    if not counts.any() or counts.diagonal().max() == counts.sum():
        return None
    from statsmodels.stats.inter_rater import cohens_kappa

    with np.errstate(all="ignore"):  # It also works out variances, which can be 0 / 0.
        return float(cohens_kappa(counts, return_results=False))
