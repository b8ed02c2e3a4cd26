# MOVED
from oloproof.privacy import PLACEHOLDER
