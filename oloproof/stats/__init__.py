"""Numbers in, intervals out. docs/statistics.md explains the methods."""

from oloproof.stats.bootstrap import approximate
from oloproof.stats.bounds import betting, clopper_pearson, dirichlet, tail_probability
from oloproof.stats.classical import holm, kappa, pass_power
from oloproof.stats.sample import Sample, Unit, units_needed

__all__ = [
    "Sample",
    "Unit",
    "approximate",
    "betting",
    "clopper_pearson",
    "dirichlet",
    "holm",
    "kappa",
    "pass_power",
    "tail_probability",
    "units_needed",
]
