"""Below 8 bits, pick each scale for the least error rather than for the largest weight."""

from quantkit.ir import Array
from quantkit.mathematics.rounding import Grid, Rounded, round_to_nearest
from quantkit.methods.method import Method, has_narrow_weights


def _search(matrix: Array, grid: Grid) -> Rounded | None:
    return round_to_nearest(matrix, grid, search_scales=True) if grid.format.narrow else None


SCALE_SEARCH = Method(
    "scale-search",
    applies=has_narrow_weights,
    safe_untried=lambda precision: True,
    round_weights=_search,
)
