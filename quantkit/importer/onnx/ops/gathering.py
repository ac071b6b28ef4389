"""Gathers and scatters."""

from collections.abc import Sequence

from quantkit.importer.onnx.ops.table import OnnxCall, translates
from quantkit.importer.values import sizes
from quantkit.importer.values.arithmetic import add, cast, elementwise, where
from quantkit.importer.values.broadcasting import expand
from quantkit.importer.values.indexing import (
    along,
    arange,
    concatenate,
    from_start,
    full,
    gather,
    narrow,
    of_sizes,
    sizes_in,
    stack,
)
from quantkit.importer.values.layout import arrange, move_axis, reshape, unsqueeze
from quantkit.importer.values.scope import emit, vector
from quantkit.importer.values.sizes import Size
from quantkit.importer.values.value import Unsupported, Value, static


@translates("Gather", limits="a negative index into an embedding table is an error at run time")
def _gather(call: OnnxCall) -> Value:
    x, indices = call[0], call[1]
    axis = x.axis(call.attribute("axis"))
    is_embedding = x.is_constant and x.dtype == "float32" and (x.rank, axis) == (2, 0)
    if indices.is_constant or not is_embedding:
        indices = from_start(indices, x.shape[axis])
    return gather(x, indices, axis)


@translates("GatherElements")
def _gather_elements(call: OnnxCall) -> Value:
    x, indices = (move_axis(value, call.attribute("axis"), -1) for value in call.operands)
    last = x.rank - 1
    for axis in range(last):
        x = narrow(x, axis, 0, indices.shape[axis])
    operands = [arrange(x), arrange(from_start(indices, x.shape[last]))]
    result = emit("GATHER", operands, x.dtype, indices.shape, axis=last, batch_dims=last)
    return move_axis(result, -1, call.attribute("axis"))


def _grid(shape: Sequence[Size], axis: int) -> Value:
    """Each element's position along one axis."""
    return expand(along(arange(shape[axis]), axis, len(shape)), shape)


def _points(indices: Value, shape: Sequence[Size]) -> Value:
    """Coordinates along the last axis, as int32 and counted from the start."""
    (depth,) = static(indices.shape[-1:], "the length of an index")
    return elementwise("FLOOR_MOD", cast(indices, "int32"), of_sizes(shape[:depth], "int32"))


def gather_nd(x: Value, points: Value, batch: int = 0) -> Value:
    """The first `batch` axes of both run in step."""
    outer = points.shape[:-1]
    points = concatenate([*(_grid((*outer, 1), axis) for axis in range(batch)), points], -1)
    (depth,) = static(points.shape[-1:], "the length of an index")
    return emit("GATHER_ND", [arrange(x), arrange(points)], x.dtype, outer + x.shape[depth:])


@translates("GatherND")
def _gather_nd(call: OnnxCall) -> Value:
    batch = call.attribute("batch_dims", 0)
    return gather_nd(call[0], _points(call[1], call[0].shape[batch:]), batch)


def _scatter(call: OnnxCall, points: Value) -> Value:
    """SCATTER_ND adds updates to zeros, so a second one marks the places that were written."""
    x, updates = call[0], call[2]

    def spread(values: Value) -> Value:
        rows = reshape(points, [sizes.product(points.shape[:-1]), points.shape[-1]])
        values = reshape(values, [rows.shape[0], *values.shape[points.rank - 1 :]])
        operands = [arrange(rows), arrange(values), vector(x.shape)]
        return emit("SCATTER_ND", operands, values.dtype, x.shape)

    if call.choice("reduction", "none", "add") == "add":
        return add(x, spread(updates))
    count = spread(full(updates.shape, 1, "int32"))
    # ONNX leaves open which of two writes to one place wins; they are equal when it matters.
    written = spread(updates)
    if x.dtype != "bool":
        written = elementwise("DIV", written, cast(elementwise("MAXIMUM", count, 1), x.dtype))
    return where(elementwise("GREATER", count, 0), written, x)


_SCATTER_LIMITS = "reduction `none` or `add`; with `none`, repeated indices must write equal values"


@translates("ScatterND", limits=_SCATTER_LIMITS)
def _scatter_nd(call: OnnxCall) -> Value:
    return _scatter(call, _points(call[1], call[0].shape))


@translates("ScatterElements", limits=_SCATTER_LIMITS)
def _scatter_elements(call: OnnxCall) -> Value:
    x, indices = call[0], call[1]
    columns = [_grid(indices.shape, axis) for axis in range(x.rank)]
    axis = x.axis(call.attribute("axis"))
    columns[axis] = from_start(cast(indices, "int32"), x.shape[axis])
    return _scatter(call, stack(columns, -1))


@translates("OneHot")
def _one_hot(call: OnnxCall) -> Value:
    (depth,), axis = sizes_in(cast(call[1], "int64")), call.attribute("axis")
    indices = unsqueeze(cast(call[0], "int32"), [axis])
    indices = where(
        elementwise("LESS", indices, 0), add(indices, of_sizes(depth, "int32")), indices
    )
    hot = elementwise("EQUAL", indices, along(arange(depth), axis, indices.rank))
    return where(hot, narrow(call[2], 0, 1, 2), narrow(call[2], 0, 0, 1))


def _nonzero(x: Value) -> Value:
    """One row of coordinates for each element that is not zero."""
    if x.rank == 0:
        raise Unsupported("a scalar input is not supported")
    return emit("WHERE", [arrange(cast(x, "bool"))], "int64", [sizes.unknown(), x.rank])


@translates("NonZero")
def _non_zero(call: OnnxCall) -> Value:
    return move_axis(_nonzero(call[0]), 0, 1)


@translates("Compress")
def _compress(call: OnnxCall) -> Value:
    x, axis, chosen = call[0], call.attribute("axis"), _nonzero(call[1])
    if axis is None:
        x, axis = reshape(x, [sizes.product(x.shape)]), 0
    return gather(x, reshape(chosen, chosen.shape[:1]), axis)


def reverse_sequences(x: Value, lengths: Value, time_axis: int, batch_axis: int) -> Value:
    operands = [arrange(x), arrange(lengths)]
    return emit(
        "REVERSE_SEQUENCE", operands, x.dtype, x.shape, seq_dim=time_axis, batch_dim=batch_axis
    )


@translates("ReverseSequence")
def _reverse_sequence(call: OnnxCall) -> Value:
    axes = call.attribute("time_axis"), call.attribute("batch_axis")
    return reverse_sequences(call[0], call[1], *axes)
