# MOVED
from oloproof.stats.intervals import Floats, Sample, Side, Unit, sides, units_needed
