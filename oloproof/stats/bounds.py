# MOVED
from oloproof.stats.intervals import dirichlet
