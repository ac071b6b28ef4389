"""Ops that only move values, in forms that small runtimes take."""

from itertools import pairwise

import numpy as np

from quantkit.ir import Node, Tensor
from quantkit.passes.respelling.draft import Draft, around, count, known, shape_of, values

# As many as TFLite Micro joins at once.
_MOST_PARTS = 10


def tile_before(node: Node) -> Node | None:
    tile = node.inputs[0] and node.inputs[0].producer
    return tile if tile and tile.op == "TILE" else None


def upsampling(draft: Draft, node: Node) -> Tensor | None:
    """Repeating each slice is a nearest resize. Keras does one axis after another."""
    if not (repeat := _repeat(draft, node)):
        return None
    x, (outer, size, inner), times = repeat
    image, factors = (outer, size, 1, inner), (times, 1)
    earlier = draft.producer(x, "RESHAPE")
    if earlier and (first := _repeat(draft, earlier)):
        batch, rows, row = first[1]
        if row == size * inner and count([batch, rows, first[2]]) == outer:
            x, image, factors = first[0], (batch, rows, size, inner), (first[2], times)
    sizes = [n * factor for n, factor in zip(known(*image[1:3]), factors, strict=True)]
    larger = draft.op(
        "RESIZE_NEAREST_NEIGHBOR",
        draft.reshape(x, image),
        sizes,
        shape=(image[0], *sizes, inner),
        # At the centres, no rounding of the ratio can pick a neighbour.
        half_pixel_centers=True,
    )
    return draft.reshape(larger, shape_of(node.outputs[0]))


def _repeat(draft: Draft, reshape: Node) -> tuple[Tensor, tuple[int, int, int], int] | None:
    """What is repeated, its shape around the repeated axis, and how many times."""
    tile = draft.editor.producer(reshape.input(0), "TILE")
    if not tile or not tile.outputs[0].is_float:
        return None
    x, times = tile.input(0), values(tile.input(1))
    shape, axes = shape_of(x), np.flatnonzero(times > 1)
    if len(axes) != 1 or (axis := int(axes[0])) == 0 or shape[axis] != 1:
        return None
    added = draft.producer(x, "RESHAPE", "EXPAND_DIMS")
    if added and added.input(0).shape == shape[:axis] + shape[axis + 1 :]:
        x = added.input(0)
    return x, around(shape, axis - 1), int(times[axis])


def tiling(draft: Draft, node: Node) -> Tensor | None:
    x = node.input(0)
    for axis, times in enumerate(values(node.input(1)).tolist()):
        if not times:
            return None
        x = _joined(draft, [x] * times, axis)
    return x


def broadcasting(draft: Draft, node: Node) -> Tensor:
    x, wanted = node.input(0), known(*shape_of(node.outputs[0]))
    shape = [1] * (len(wanted) - len(shape_of(x))) + list(shape_of(x))
    for axis, size in enumerate(wanted):
        if shape[axis] != size:
            x = _joined(draft, [draft.reshape(x, around(shape, axis))] * size, 1)
            shape[axis] = size
    return draft.reshape(x, wanted)


def long_join(draft: Draft, node: Node) -> Tensor:
    return _joined(draft, node.operands, node.options.get("axis", 0) % len(shape_of(node.input(0))))


def _joined(draft: Draft, parts: list[Tensor], axis: int) -> Tensor:
    while len(parts) > 1:
        groups = [tuple(parts[at : at + _MOST_PARTS]) for at in range(0, len(parts), _MOST_PARTS)]
        joined = {group: draft.join(group, axis) for group in dict.fromkeys(groups)}
        parts = [joined[group] for group in groups]
    return parts[0]


def slicing(draft: Draft, node: Node) -> Tensor | None:
    """One axis at a time, with the others merged. So no mask is needed, and no rank is too high."""
    x, shape = node.input(0), list(shape_of(node.input(0)))
    for axis, pick in enumerate(_picks(node)):
        if pick == slice(None, None, 1):
            continue
        if not (picks := range(*known(shape[axis]))[pick]):
            return None
        if picks != range(shape[axis]):
            x = draft.slice(draft.reshape(x, around(shape, axis)), 1, picks)
            shape[axis] = len(picks)
    return draft.reshape(x, shape_of(node.outputs[0]))


def _picks(node: Node) -> list[slice]:
    """For each of the input's first axes."""
    columns = [values(tensor).tolist() for tensor in node.operands[1:]]
    if node.op == "SLICE":
        return [slice(at, None if n < 0 else at + n, 1) for at, n in zip(*columns, strict=True)]

    def has(mask: str, position: int) -> bool:
        return bool(node.options.get(f"{mask}_mask", 0) >> position & 1)

    rows = enumerate(zip(*columns, strict=True))
    entries = [(i, row) for i, row in rows if has("ellipsis", i) or not has("new_axis", i)]
    picks = []
    for i, (begin, end, step) in entries:
        if has("ellipsis", i):
            picks += [slice(None, None, 1)] * (len(shape_of(node.input(0))) - len(entries) + 1)
        elif has("shrink_axis", i):
            picks.append(slice(begin, begin + 1 or None, 1))
        else:
            end += begin if node.options.get("offset") else 0
            picks.append(
                slice(None if has("begin", i) else begin, None if has("end", i) else end, step)
            )
    return picks


def transposition(draft: Draft, node: Node) -> Tensor:
    """Bring the axes to their places in turn. Each move is of four merged axes."""
    x, shape = node.input(0), shape_of(node.input(0))
    wanted = [axis % len(shape) for axis in values(node.input(1)).tolist()]
    order = list(range(len(shape)))
    for place in range(len(shape)):
        start = end = order.index(wanted[place])
        while end < len(order) and order[end] == wanted[place + end - start]:
            end += 1
        if start > place:
            blocks = [order[a:b] for a, b in pairwise([0, place, start, end, len(order)])]
            merged = [count(shape[axis] for axis in block) for block in blocks]
            x = draft.transpose(draft.reshape(x, merged), (0, 2, 1, 3))
            order = [*blocks[0], *blocks[2], *blocks[1], *blocks[3]]
    return draft.reshape(x, shape_of(node.outputs[0]))


def padding(draft: Draft, node: Node) -> Tensor:
    """One axis at a time, with the others merged."""
    x, shape = node.input(0), list(shape_of(node.input(0)))
    for axis, (before, after) in enumerate(values(node.input(1)).tolist()):
        if before or after:
            outer, size, inner = around(shape, axis)
            shape[axis] = sum(known(size)) + before + after
            x, amounts = draft.reshape(x, (outer, size, inner)), [[0, 0], [before, after], [0, 0]]
            x = draft.op(node.op, x, amounts, *node.inputs[2:], shape=around(shape, axis))
    return draft.reshape(x, shape)


def padded_blocks(draft: Draft, node: Node) -> Tensor:
    x, blocks, amounts = node.input(0), node.input(1), values(node.input(2))
    for axis, (before, after) in enumerate(amounts.tolist(), 1):
        x = draft.pad(x, axis, before, after)
    return draft.op(node.op, x, blocks, np.zeros_like(amounts), shape=shape_of(node.outputs[0]))
