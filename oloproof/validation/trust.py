# MOVED
from oloproof.calibration.trust import trust_in
