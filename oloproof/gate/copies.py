# MOVED
from oloproof.calibration.judge_errors import Copies
