# MOVED
from oloproof.stats.intervals import ACCURACY, chance_positive
