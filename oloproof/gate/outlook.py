# MOVED
from oloproof.advice.before_run import hopeless_rules
