# MOVED
from oloproof.engine.coordinator import Briefing
from oloproof.engine.player import Player as Work
