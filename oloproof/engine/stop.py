# MOVED
from oloproof.engine.threads import Stop
