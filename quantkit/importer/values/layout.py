"""Move values between layouts, as late as possible.

Transposes and changes of size-1 axes only relabel a value. An op that works in any layout keeps
the one it is given, so data moves only where an op needs an order that the value is not in.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from quantkit.importer.values.scope import current, emit, int32, vector
from quantkit.importer.values.sizes import Shape, Size, Symbolic, is_static, product
from quantkit.importer.values.value import Layout, Unsupported, Value, known, laid_out, plain
from quantkit.ir import Array, Tensor


def arrange(x: Value, layout: Layout | None = None) -> Tensor | Array:
    """The operand that holds `x` in a layout; by default in the source's own."""
    if x.items is not None:
        raise Unsupported("a sequence is used where TFLite needs a tensor")
    layout = plain(x.rank) if layout is None else layout
    sizes, wanted = laid_out(x.shape, layout), _long_axes(x.shape, layout)
    if x.data is not None and x.is_constant:
        units = [axis for axis in range(x.rank) if axis not in wanted]
        return x.data.transpose(wanted + units).reshape(sizes)
    x = at_run_time(x)
    assert x.tensor is not None
    tensor, held = x.tensor, x.layout
    if _long_axes(x.shape, held) == wanted:
        return tensor if laid_out(x.shape, held) == sizes else _reshaped(tensor, sizes)
    if len(held) != len(layout):
        order = iter(_long_axes(x.shape, held))
        held = tuple(next(order) if axis in wanted else None for axis in layout)
        tensor = _reshaped(tensor, laid_out(x.shape, held))
    spare = (position for position, axis in enumerate(held) if axis not in wanted)
    permutation = [held.index(axis) if axis in wanted else next(spare) for axis in layout]
    return current().add("TRANSPOSE", [tensor, int32(permutation)], [(x.dtype, sizes)])[0]


def at_run_time(x: Value) -> Value:
    """Compute a value that is made of sizes. Any other is returned as it is."""
    if x.data is None or x.is_constant:
        return x
    flat = vector(list(x.data.flat))
    assert isinstance(flat, Tensor)
    if x.dtype != "int32":
        (flat,) = current().add("CAST", [flat], [(x.dtype, [x.data.size])])
    return reshape(current().value(flat, (x.data.size,)), x.shape)


def _long_axes(shape: Sequence[Size], layout: Layout) -> list[int]:
    return [axis for axis in layout if axis is not None and shape[axis] != 1]


def _reshaped(tensor: Tensor, sizes: Sequence[Size]) -> Tensor:
    outputs = [(tensor.dtype, sizes)]
    if not sizes:
        return current().add("RESHAPE", [tensor], outputs, new_shape=[])[0]
    if sum(isinstance(size, Symbolic) for size in sizes) == 1 and 0 not in sizes:
        sizes = [-1 if isinstance(size, Symbolic) else size for size in sizes]
    return current().add("RESHAPE", [tensor, vector(sizes)], outputs)[0]


def layout_with(x: Value, axes: Collection[int]) -> Layout:
    """The layout nearest to the value's own in which all of `axes` are present."""
    layout = list(x.layout)
    missing = sorted(set(axes) - set(layout))
    present = [axis for axis in layout if axis is not None]
    if x.tensor is None or (missing and present == sorted(present)):
        return plain(x.rank)
    for axis in missing:
        before = [a for a in range(axis) if a in layout]
        if None in layout:
            layout[layout.index(None)] = axis
        else:
            layout.insert(layout.index(before[-1]) + 1 if before else 0, axis)
    return tuple(layout)


def layout_ending_in(x: Value, axis: int) -> Layout:
    """For ops that work along the last axis: the other axes stay in the order they are in."""
    others = [a for a in layout_with(x, range(x.rank)) if a is not None and a != axis]
    return (*others, axis)


def shared_layout(values: Sequence[Value], axes: Collection[int]) -> Layout:
    """The layout for an op on several values of one rank: that of the one dearest to move."""

    def claim(x: Value) -> tuple[bool, int, bool, int]:
        order = _long_axes(x.shape, x.layout)
        # An unusual order was asked for by some op, and the next of its kind will ask again.
        unusual = order != sorted(order)
        return x.tensor is not None, len(order), unusual, len(x.layout) * (1 if unusual else -1)

    return layout_with(max(values, key=claim), axes)


def channels_last(rank: int) -> Layout:
    """The layout of convolutions and pools. One spatial axis is held as an image of height 1."""
    return (0, None, 2, 1) if rank == 3 else (0, *range(2, rank), 1)


def transpose(x: Value, permutation: Sequence[int]) -> Value:
    if x.data is not None:
        return known(x.data.transpose(permutation), x.dtype)
    shape = [x.shape[axis] for axis in permutation]
    return _relabelled(x, shape, {old: new for new, old in enumerate(permutation)})


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = [axis for axis in range(x.rank) if axis != x.axis(source)]
    order.insert(x.axis(destination), x.axis(source))
    return transpose(x, order)


def unsqueeze(x: Value, axes: Collection[int]) -> Value:
    rank = x.rank + len(axes)
    kept = [axis for axis in range(rank) if axis not in axes and axis - rank not in axes]
    shape = [x.shape[kept.index(axis)] if axis in kept else 1 for axis in range(rank)]
    return _relabelled(x, shape, dict(enumerate(kept)))


def squeeze(x: Value, axes: Collection[int]) -> Value:
    dropped = [x.axis(axis) for axis in axes]
    kept = [axis for axis in range(x.rank) if axis not in dropped]
    shape = [x.shape[axis] for axis in kept]
    if any(x.shape[axis] != 1 for axis in dropped):
        return reshape(x, shape)
    return _relabelled(x, shape, {old: new for new, old in enumerate(kept)})


def with_rank(x: Value, rank: int) -> Value:
    """Add leading axes, as broadcasting does."""
    return unsqueeze(x, range(rank - x.rank)) if rank > x.rank else x


def _relabelled(x: Value, shape: Sequence[Size], axes: dict[int, int]) -> Value:
    if x.data is not None:
        return known(x.data.reshape(np.array(shape, int)), x.dtype)
    layout = tuple(None if axis is None else axes.get(axis) for axis in x.layout)
    result = Value(x.dtype, tuple(shape), None, x.tensor, layout, nonnegative=x.nonnegative)
    if small := x.expanded_from:
        held = {new: small.shape[old] for old, new in axes.items()}
        if small.data is None or small.data.size == 1:
            sizes = [held.get(axis, 1) for axis in range(len(shape))]
            return replace(result, expanded_from=_relabelled(small, sizes, axes))
    return result


def reshape(x: Value, shape: Sequence[Size]) -> Value:
    """Reshape in the order that the value is held in, as far as the axes that merge allow."""
    x, shape = x.reshaped_from or x, tuple(shape)
    if is_static(x.shape + shape) and product(x.shape) != product(shape):
        raise Unsupported(f"shape {list(x.shape)} cannot be reshaped to {list(shape)}")
    if x.shape == shape:
        return x
    if x.data is not None and is_static(shape):
        return _relabelled(x, shape, {})
    if x.data is not None or 0 in shape:
        return reshape_by(x, vector(shape), shape)
    groups = _matching_axes(x.shape, shape)
    if all(len(old) == len(new) == 1 and x.shape[old[0]] == shape[new[0]] for old, new in groups):
        return _relabelled(x, shape, {old[0]: new[0] for old, new in groups})
    groups.sort(key=lambda group: max(map(x.layout.index, group[0]), default=-1))
    order = [axis for old, _ in groups for axis in old]
    source = arrange(x, x.layout if order == _long_axes(x.shape, x.layout) else _around(order, x))
    assert isinstance(source, Tensor)
    layout = _around([axis for _, new in groups for axis in new], Value(x.dtype, shape))
    result = current().value(_reshaped(source, laid_out(shape, layout)), shape, layout)
    return replace(result, reshaped_from=x)


def reshape_by(x: Value, target: Tensor | Array, shape: Shape) -> Value:
    return emit("RESHAPE", [arrange(x), target], x.dtype, shape)


def _around(order: list[int], x: Value) -> Layout:
    """Complete an order of the long axes with those of size 1."""
    layout = list(order)
    for axis in range(x.rank):
        if axis not in layout:
            layout.insert(layout.index(axis - 1) + 1 if axis else 0, axis)
    return tuple(layout)


def _matching_axes(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """Cut two shapes into runs of long axes that hold the same elements."""
    ours, theirs = _long_axes(old, plain(len(old))), _long_axes(new, plain(len(new)))
    ends = {product(new[: axis + 1]): count for count, axis in enumerate(theirs[:-1], 1)}
    groups, i, j = [], 0, 0
    for count, axis in enumerate(ours[:-1], 1):
        end = ends.get(product(old[: axis + 1]))
        if end is not None:
            groups.append((ours[i:count], theirs[j:end]))
            i, j = count, end
    return [*groups, (ours[i:], theirs[j:])] if ours or theirs else []


def flatten(x: Value, axis: int) -> Value:
    """The matrix whose rows are indexed by the axes before `axis`."""
    return reshape(x, [product(x.shape[:axis]), product(x.shape[axis:])])


def in_layout(x: Value, layout: Layout) -> Value:
    """The same value, moved now."""
    tensor = arrange(x, layout)
    if not isinstance(tensor, Tensor):
        return x
    return Value(x.dtype, x.shape, None, tensor, layout, nonnegative=x.nonnegative)
