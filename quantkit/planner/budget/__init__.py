"""Search over the precision of each layer for the cheapest plan that meets a budget."""

from quantkit.planner.budget.meeting import meet_budget

__all__ = ["meet_budget"]
