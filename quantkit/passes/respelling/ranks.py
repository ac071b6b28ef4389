"""Ops on tensors of more axes than a GPU takes, with neighbouring axes merged.

Each is written between RESHAPEs. Those between two such ops then merge, and the tensor is gone.
"""

from collections.abc import Sequence

from quantkit.ir import Node, Tensor
from quantkit.passes.respelling.draft import (
    Draft,
    UnspellableError,
    around,
    count,
    known,
    shape_of,
    values,
)

MOST_AXES = 4


def _like(
    draft: Draft,
    node: Node,
    inputs: Sequence[Tensor | list[int] | None],
    shape: Sequence[int],
    **options: object,
) -> Tensor:
    """The node's op on other operands, reshaped to the node's result."""
    result = node.outputs[0]
    options = node.options | options
    options.pop("fused_activation_function", None)
    y = draft.op(node.op, *inputs, shape=shape, dtype=result.dtype, **options)
    return draft.reshape(y, shape_of(result))


def _merged(shapes: Sequence[Sequence[int]]) -> list[list[int]]:
    """Merge the first axes along which the shapes broadcast alike, until few enough are left."""
    rank = max(map(len, shapes))
    axes = list(zip(*((1,) * (rank - len(s)) + known(*s) for s in shapes), strict=True))

    def alike(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
        return 1 in (max(a), max(b)) or [n == 1 for n in a] == [n == 1 for n in b]

    while len(axes) > MOST_AXES:
        at = next((i for i in range(len(axes) - 1) if alike(axes[i], axes[i + 1])), None)
        if at is None:
            raise UnspellableError
        axes[at : at + 2] = [tuple(map(count, zip(axes[at], axes[at + 1], strict=True)))]
    return [list(shape) for shape in zip(*axes, strict=True)]


def elementwise(draft: Draft, node: Node) -> Tensor:
    *shapes, shape = _merged([shape_of(tensor) for tensor in node.tensors])
    operands = [
        x if x.shape == () else draft.reshape(x, merged)
        for x, merged in zip(node.operands, shapes, strict=True)
    ]
    return _like(draft, node, operands, shape)


def reduction(draft: Draft, node: Node) -> Tensor:
    x, shape = node.input(0), shape_of(node.input(0))
    axes = {axis % len(shape) for axis in values(node.input(1)).reshape(-1).tolist()}
    before, after = _merged([shape, [1 if axis in axes else n for axis, n in enumerate(shape)]])
    if not (merged := [axis for axis, size in enumerate(before) if size != after[axis]]):
        return draft.reshape(x, shape_of(node.outputs[0]))
    return _like(draft, node, [draft.reshape(x, before), merged], after, keep_dims=True)


def softmax(draft: Draft, node: Node) -> Tensor:
    given = shape_of(node.input(0))
    shape = (count(given[:-3]), *given[-3:])
    return _like(draft, node, [draft.reshape(node.input(0), shape)], shape)


def joining(draft: Draft, node: Node) -> Tensor:
    shape = shape_of(node.outputs[0])
    axis = node.options.get("axis", 0) % len(shape)
    outer, _, inner = around(shape, axis)
    sizes = [1 if node.op == "PACK" else shape_of(x)[axis] for x in node.operands]
    # A GPU packs the last axis in fours, so what was last stays last.
    shapes = [(1, outer, n) if axis == len(shape) - 1 else (outer, n, inner) for n in sizes]
    parts = [draft.reshape(x, s) for x, s in zip(node.operands, shapes, strict=True)]
    return draft.reshape(draft.join(parts, 2 if axis == len(shape) - 1 else 1), shape)


def gathering(draft: Draft, node: Node) -> Tensor | None:
    """With a flat list of int32 indices."""
    x, ids = node.operands
    if node.options.get("batch_dims"):
        return None
    if ids.data is not None:
        ids = draft.tensor(ids.data.reshape(-1).tolist())
    elif ids.dtype != "int32":
        ids = draft.op("CAST", ids, dtype="int32")
    ids, axis = draft.reshape(ids, (count(shape_of(ids)),)), node.options.get("axis", 0)
    if len(shape_of(x)) > MOST_AXES:
        x, axis = draft.reshape(x, around(shape_of(x), axis % len(shape_of(x)))), 1
    shape = list(shape_of(x))
    shape[axis] = shape_of(ids)[0]
    return _like(draft, node, [x, ids], shape, axis=axis % len(shape))


def repetition(draft: Draft, node: Node) -> Tensor:
    """TILE or BROADCAST_TO, one axis at a time."""
    x, wanted = node.input(0), known(*shape_of(node.outputs[0]))
    shape = [1] * (len(wanted) - len(shape_of(x))) + list(shape_of(x))
    for axis, size in enumerate(wanted):
        if shape[axis] != size:
            x, times = draft.reshape(x, around(shape, axis)), size // shape[axis]
            shape[axis] = size
            x = draft.op("TILE", x, [1, times, 1], shape=around(shape, axis))
    return draft.reshape(x, wanted)


def padded_image(draft: Draft, node: Node) -> Tensor | None:
    """Here the axes are too few."""
    if (missing := MOST_AXES - len(shape_of(node.input(0)))) <= 0:
        return None
    source, result = ((1,) * missing + shape_of(t) for t in (node.input(0), node.outputs[0]))
    amounts = draft.tensor([[0, 0]] * missing + values(node.input(1)).tolist())
    operands = [draft.reshape(node.input(0), source), amounts, *node.inputs[2:]]
    return _like(draft, node, operands, result)


def relabelling(draft: Draft, node: Node) -> Tensor:
    return draft.reshape(node.input(0), shape_of(node.outputs[0]))
