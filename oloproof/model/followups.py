# MOVED
from oloproof.model.run import Fault, Preference, Reevaluation, Replay, Shrunk
