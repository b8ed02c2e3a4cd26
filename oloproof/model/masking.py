# MOVED
from oloproof.privacy import Masker, redacted, redacted_run, with_patterns
