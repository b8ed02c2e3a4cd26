# MOVED
from oloproof.calibration.judge_errors import Calibration
from oloproof.gate.judged import calibrate
