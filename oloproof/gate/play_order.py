# MOVED
from oloproof.gate.stopping import not_reached, plan_stopping, play_order, played_together
