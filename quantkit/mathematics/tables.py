"""Tables of the values that a row of weights may take.

`levels` has a rising row of 2**bits values for each row of weights, the same in all where they
share a table. A weight is its row's scale times one of them.
"""

from collections.abc import Callable

import numpy as np

from quantkit import numerics
from quantkit.numerics import Array
from quantkit.precision import WeightFormat

_LARGEST = numerics.weight_limits(8)[1]
_LLOYD_STEPS, _ALTERNATIONS = 12, 4
# Keeps a level that no weight takes where it was.
_PULL = 1e-6


def indices(values: Array, levels: Array) -> Array:
    """Of the nearest levels, which lie along one more axis than `values` has."""
    found = np.zeros(values.shape, np.int8)
    for k in range(1, levels.shape[-1]):
        found += values > (levels[..., k - 1] + levels[..., k]) / 2
    return found


def nearest(values: Array, levels: Array) -> Array:
    """`levels` has a table for each of `values`, along a last axis."""
    distances = np.abs(levels - values[..., None])
    return np.take_along_axis(levels, distances.argmin(-1)[..., None], -1)[..., 0]


def levels_of(integers: Array, form: WeightFormat) -> Array:
    """The values that each row may take. Where it took too few, the largest is repeated."""
    rows = np.arange(len(integers))[:, None]
    present = np.zeros((len(integers), 2 * _LARGEST + 2), bool)
    present[rows, integers.astype(np.int16) + _LARGEST + 1] = True
    present |= present.any(0) & form.one_table
    rising = np.argsort(~present, axis=1, kind="stable")
    places = np.minimum(np.arange(2**form.bits), present.sum(1, keepdims=True) - 1)
    return (rising[rows, places] - _LARGEST - 1).astype(np.float32)


def lloyd(matrix: Array, importance: Array, form: WeightFormat) -> tuple[Array, Array]:
    """Scales and real levels for the least error, by each weight's importance."""
    count, rows = 2**form.bits, np.arange(len(matrix))[:, None]
    squares = np.square(matrix).mean(None if form.per_tensor else 1, keepdims=True)
    scale = np.broadcast_to(np.maximum(np.sqrt(squares), numerics.SMALLEST_SCALE), rows.shape)
    # About the best even steps for normal weights.
    levels = np.tile(np.linspace(-1, 1, count) * (0.4 + 0.55 * form.bits), rows.shape)
    weighted = (importance * matrix).ravel()
    for _ in range(_LLOYD_STEPS):
        cells = (indices(matrix / scale, levels[:, None]) + count * rows).ravel()
        mass, moment = (
            np.bincount(cells, x, levels.size).reshape(levels.shape)
            for x in (importance.ravel(), weighted)
        )
        scale, levels = least_squares(mass[..., None] * np.eye(count), moment, scale, levels, form)
    return scale, levels


def least_squares(
    normal: Array, moment: Array, scale: Array, levels: Array, form: WeightFormat
) -> tuple[Array, Array]:
    """Better scales and real levels, where values v cost a row v' normal v - 2 moment' v."""
    pull = _PULL * np.maximum(np.einsum("rkk->r", normal), 1e-30)[:, None]
    normal = normal + pull[..., None] * np.eye(levels.shape[1])
    moment = moment + pull * scale * levels
    if not form.one_table:
        return scale, np.sort(np.linalg.solve(normal, moment[..., None])[..., 0] / scale)
    gains = scale[:, 0].astype(np.float64)
    for _ in range(_ALTERNATIONS):
        table = np.linalg.solve(np.einsum("r,rjk->jk", gains**2, normal), gains @ moment)
        if not form.per_tensor:
            fitted = moment @ table / np.maximum(normal @ table @ table, 1e-300)
            gains = np.clip(fitted, gains / 2, gains * 2)
    return gains[:, None], np.tile(np.sort(table), (len(levels), 1))


def in_int8(scale: Array, levels: Array, legal: Callable[[Array], Array]) -> tuple[Array, Array]:
    """The same tables with whole levels. Rows that shared one still do."""
    step = np.maximum(np.abs(levels).max(1, keepdims=True), 1e-9) / _LARGEST
    allowed = legal(scale * step)
    if np.ptp(levels, axis=0).any():
        step = allowed / scale
    return allowed, np.rint(levels / step).astype(np.float32)
