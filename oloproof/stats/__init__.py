"""Numbers in, intervals out. docs/statistics.md explains the methods."""

from oloproof.stats.counts import Stratum, chance_of_so_many_failures, kappa, pass_power
from oloproof.stats.intervals import (
    Bet,
    Sample,
    Unit,
    anytime,
    anytime_probability,
    approximate,
    betting,
    clopper_pearson,
    dirichlet,
    fewest,
    tail_probability,
    units_needed,
)

__all__ = [
    "Bet",
    "Sample",
    "Stratum",
    "Unit",
    "anytime",
    "anytime_probability",
    "approximate",
    "betting",
    "chance_of_so_many_failures",
    "clopper_pearson",
    "dirichlet",
    "fewest",
    "kappa",
    "pass_power",
    "tail_probability",
    "units_needed",
]
