"""Float-to-float graph passes. Each edits a model and returns whether it changed anything."""

from quantkit.passes.dead_code import prune

__all__ = ["prune"]
