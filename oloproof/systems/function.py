# MOVED
from oloproof.systems.current import System, current_case, system
