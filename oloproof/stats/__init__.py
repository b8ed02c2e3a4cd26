"""Numbers in, intervals out. docs/statistics.md explains the methods."""

from oloproof.stats.classical import kappa, pass_power
from oloproof.stats.intervals import approximate, clopper_pearson, dirichlet, tail_probability
from oloproof.stats.sample import Sample, Unit, units_needed
from oloproof.stats.sequential import Bet, anytime, anytime_probability, betting

__all__ = [
    "Bet",
    "Sample",
    "Unit",
    "anytime",
    "anytime_probability",
    "approximate",
    "betting",
    "clopper_pearson",
    "dirichlet",
    "kappa",
    "pass_power",
    "tail_probability",
    "units_needed",
]
