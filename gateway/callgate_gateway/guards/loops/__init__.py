"""Noticing a run that makes no progress.

Arguments alone say nothing: a coding agent reruns one test after each edit. What counts is the same call getting the
same result with nothing new in between.
"""

from callgate_gateway.guards.loops.guard import refusal, review, step
from callgate_gateway.guards.loops.history import HISTORY_STEPS, IDLE_SECONDS

__all__ = ["HISTORY_STEPS", "IDLE_SECONDS", "refusal", "review", "step"]
