"""Float-to-float graph passes. Each edits a model in place."""

from quantkit.passes.constants import fold_constants
from quantkit.passes.dead_code import prune
from quantkit.passes.fusion import FUSIONS, Fusion, fuse
from quantkit.passes.list_writes import fuse_list_writes
from quantkit.passes.shapes import propagate_shapes
from quantkit.passes.sparse import densify
from quantkit.passes.variables import freeze_variables

__all__ = [
    "FUSIONS",
    "Fusion",
    "densify",
    "fold_constants",
    "freeze_variables",
    "fuse",
    "fuse_list_writes",
    "propagate_shapes",
    "prune",
]
