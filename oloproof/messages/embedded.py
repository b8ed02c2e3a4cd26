# MOVED
from oloproof.messages.fields import MAX_DEPTH, TOO_DEEP, check_depth, embedded_json, finite
