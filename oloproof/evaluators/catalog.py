# MOVED
from oloproof.evaluators import BUILT_IN_TYPES
