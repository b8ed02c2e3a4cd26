# MOVED
from oloproof.gate.targets import selects, slices
