# MOVED
from oloproof.gate.conclude import Measurer
