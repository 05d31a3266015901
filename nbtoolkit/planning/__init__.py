"""From a Recipe to a Plan: every "auto" resolved for one Machine, with its memory and time. No weights are read."""

from nbtoolkit.planning.footprint import Memory
from nbtoolkit.planning.limits import Occupancy
from nbtoolkit.planning.plans import Plan
from nbtoolkit.planning.ranks import Ranks
from nbtoolkit.planning.resolving import make_plan

__all__ = ["Memory", "Occupancy", "Plan", "Ranks", "make_plan"]
