# MOVED
from oloproof.metrics.differences import current_preferences, lacking_trials, paired, preferences, preferred
