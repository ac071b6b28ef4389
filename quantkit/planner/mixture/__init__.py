"""With no recipe: int8 if that serves, and else the fastest mixture of precisions that is good."""

from quantkit.planner.mixture.default import choose_default

__all__ = ["choose_default"]
