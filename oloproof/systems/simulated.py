# MOVED
from oloproof.systems.user import SimulatedUser
