# MOVED
from oloproof.evaluators.judges.base import read_rubric
