# MOVED
from oloproof.engine.results import check_gateable
