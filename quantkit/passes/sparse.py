"""Expand sparse constants, since quantization works on dense ones."""

import math
from typing import Any

import numpy as np

from quantkit.errors import QuantkitError
from quantkit.ir import Array, Model, Tensor

# No pruning leaves fewer than one value in this many, so a small file cannot fill the memory.
_MAX_EXPANSION = 1000
_ALWAYS_ALLOWED = 1 << 22


def densify(model: Model) -> bool:
    changed = False
    for graph in model.graphs:
        sparse = [tensor for tensor in graph.tensors() if "sparsity" in tensor.carried]
        for tensor in sparse:
            try:
                tensor.data = _dense(tensor, tensor.carried.pop("sparsity"))
            except (ValueError, TypeError, LookupError, AttributeError) as error:
                raise QuantkitError(
                    f"The sparse tensor {tensor.name!r} is corrupt: its indices do not fit its "
                    "shape and values. Export the model again, without sparse weights."
                ) from error
        done = [n for n in graph.nodes if n.op == "DENSIFY" and n.input(0).data is not None]
        graph.nodes = [node for node in graph.nodes if node not in done]
        graph.replace_uses({node.outputs[0]: node.input(0) for node in done})
        changed |= bool(sparse or done)
    return changed


def _dense(tensor: Tensor, sparsity: Any) -> Array:
    shape, levels = tensor.allocated_shape, sparsity.dimMetadata
    values = np.zeros(0, tensor.dtype) if tensor.data is None else tensor.data.view(tensor.dtype)
    if math.prod(shape) > max(_ALWAYS_ALLOWED, _MAX_EXPANSION * values.size):
        raise ValueError("too few values for its shape")
    # Axes past the tensor's own run within a block, along the axes in the block map.
    order = list(sparsity.traversalOrder)
    by_axis = dict(zip(order, _coordinates(levels, math.prod(shape)), strict=True))
    position = [by_axis[axis] for axis in range(len(shape))]
    for inner, axis in enumerate(
        () if sparsity.blockMap is None else sparsity.blockMap, len(shape)
    ):
        size = levels[order.index(inner)].denseSize
        position[axis] = position[axis] * size + by_axis[inner]
    dense = np.zeros(shape, tensor.dtype)
    dense[tuple(position)] = values.reshape(position[0].shape)
    return dense


def _coordinates(levels: list[Any], most: int) -> list[Array]:
    """For each level, every stored value's index along it."""
    found: list[Array] = []
    for level in levels:
        parents = len(found[0]) if found else 1
        if level.arraySegments is None:
            if not 0 <= parents * level.denseSize <= most:
                raise ValueError("a dense level is larger than the tensor")
            children = np.full(parents, level.denseSize)
            indices = np.tile(np.arange(level.denseSize), parents)
        else:
            children = np.diff(level.arraySegments.values.astype(np.int64))
            indices = np.array(level.arrayIndices.values, np.int64)
            if children.sum() != len(indices):
                raise ValueError("segments and indices disagree")
        found = [*(np.repeat(earlier, children) for earlier in found), indices]
    return found
