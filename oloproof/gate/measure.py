# MOVED
from oloproof.metrics.measure import Measurement, Sampling, early_tail, measure
