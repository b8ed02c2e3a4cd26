# MOVED
from oloproof.advice.cases import Step, fix_missing
