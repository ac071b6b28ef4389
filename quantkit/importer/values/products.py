"""Matrix products on values. A product with a constant is a FULLY_CONNECTED."""

from quantkit.importer.values.broadcasting import broadcast_shape
from quantkit.importer.values.layout import (
    arrange,
    layout_ending_in,
    move_axis,
    squeeze,
    unsqueeze,
    with_rank,
)
from quantkit.importer.values.scope import Operand, emit
from quantkit.importer.values.value import Unsupported, Value, known, plain
from quantkit.ir import Array


def dense(x: Value, weights: Value, bias: Value | None = None) -> Value:
    """x @ weights.T + bias, along the last axis."""
    if x.rank == 1:
        return squeeze(dense(unsqueeze(x, [0]), weights, bias), [0])
    layout = layout_ending_in(x, x.rank - 1)
    operands: list[Operand] = [
        arrange(x, layout),
        arrange(weights),
        arrange(bias) if bias else None,
    ]
    shape = (*x.shape[:-1], weights.shape[0])
    return emit("FULLY_CONNECTED", operands, x.dtype, shape, layout, keep_num_dims=x.rank > 2)


def matmul(a: Value, b: Value) -> Value:
    """numpy's matmul."""
    if a.dtype != "float32":
        raise Unsupported(f"TFLite has no matrix product for {a.dtype}")
    if a.shape[-1] == 0:
        raise Unsupported("LiteRT cannot multiply empty matrices")
    if b.rank == 1:
        return squeeze(matmul(a, unsqueeze(b, [1])), [-1])
    if a.rank == 1:
        return squeeze(matmul(unsqueeze(a, [0]), b), [-2])
    rank = max(a.rank, b.rank)
    if b.is_constant and set(b.shape[:-2]) <= {1}:
        return with_rank(dense(a, move_axis(squeeze(b, range(b.rank - 2)), 0, 1)), rank)
    if a.is_constant and set(a.shape[:-2]) <= {1}:
        return move_axis(matmul(move_axis(b, -1, -2), move_axis(a, -1, -2)), -1, -2)
    if rank > 5:
        raise Unsupported(f"TFLite multiplies matrices in at most 5 dimensions, not {rank}")
    a, b = with_rank(a, rank), with_rank(b, rank)
    shape = (*broadcast_shape([a.shape[:-2], b.shape[:-2]]), a.shape[-2], b.shape[-1])
    swapped = b.layout[-1:] == (rank - 2,)
    layout = (*plain(rank - 2), rank - 1, rank - 2) if swapped else None
    return emit("BATCH_MATMUL", [arrange(a), arrange(b, layout)], a.dtype, shape, adj_y=swapped)


def dense_along(x: Value, matrix: Array, axis: int) -> Value:
    """A constant matrix applied along any one axis."""
    return move_axis(dense(move_axis(x, axis, -1), known(matrix, "float32")), -1, axis)
