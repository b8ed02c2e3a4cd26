# MOVED
from oloproof.cli.evaluators import evaluators
from oloproof.cli.labels import labels, review
