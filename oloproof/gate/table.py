# MOVED
from oloproof.metrics.measure import Table
