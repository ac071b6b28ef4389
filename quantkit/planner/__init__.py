"""Decide how each tensor and op is quantized."""

from quantkit.planner.planning import make_plan

__all__ = ["make_plan"]
