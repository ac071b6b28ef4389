"""Compute now what does not depend on a model's inputs."""

import math
from collections.abc import Mapping
from contextlib import closing

import numpy as np

from quantkit.execution import Program, RuntimeFailure
from quantkit.execution.failure import HostFailure
from quantkit.ir import Array, Graph, Model, Node, Tensor
from quantkit.passes.dead_code import prune
from quantkit.passes.evaluate import evaluate

# A result may outgrow its operands up to this many values. A larger FILL or TILE stays an op.
_MAX_GROWTH = 1 << 16
_NUMERIC = frozenset(
    {"bool", "complex64", "float16", "float32", "int8", "int16", "int32", "int64", "uint8"}
)


def fold_constants(model: Model) -> bool:
    """Also widens fp16 constants. Folded tensors keep their names."""
    changed = False
    # Its worker starts only if something is run, and most models need nothing.
    with closing(Program()) as program:
        for graph in model.graphs:
            changed |= _substitute(graph, _without_running(graph))
            changed |= _substitute(graph, _by_running(graph, program))
    if changed:
        prune(model)
    return changed


def _without_running(graph: Graph) -> dict[Tensor, Array]:
    """The two common cases, which need no child process."""
    values = {}
    for node in graph.nodes:
        if node.op not in ("DEQUANTIZE", "SHAPE"):
            continue
        source, result = node.input(0), node.outputs[0]
        if node.op == "SHAPE" and source.has_fixed_shape:
            values[result] = np.array(source.shape, result.dtype)
        elif node.op == "DEQUANTIZE" and source.data is not None and source.dtype == "float16":
            values[result] = source.data.astype(np.float32)
    return values


def _by_running(graph: Graph, program: Program) -> dict[Tensor, Array]:
    # For each result, how many values it may hold.
    room: dict[Tensor, int] = {}
    nodes, needed = [], []
    for node in graph.nodes:
        known = node.operands and all(t.data is not None or t in room for t in node.operands)
        limit = max(_MAX_GROWTH, sum(map(_size, node.operands))) if known else 0
        if known and _is_foldable(node, limit) and not any(t.is_returned for t in node.outputs):
            nodes.append(node)
            room |= dict.fromkeys(node.outputs, limit)
        else:
            needed += [tensor for tensor in node.operands if tensor in room]
    if not needed:
        return {}
    needed = list(dict.fromkeys(needed))
    try:
        values = evaluate(program, Graph.excerpt([], needed, nodes))
    except HostFailure:
        raise
    except RuntimeFailure:
        # The ops stay. If they ever run, the verifier reports the failure.
        return {}
    return {t: value for t, value in zip(needed, values, strict=True) if value.size <= room[t]}


def _is_foldable(node: Node, limit: int) -> bool:
    tensors = *node.operands, *node.outputs
    return (
        # A FAKE_QUANT is folded by the importer, which keeps its scale.
        not (node.subgraphs or node.has_effects() or node.op == "FAKE_QUANT")
        and all(t.dtype in _NUMERIC and t.quantization is None for t in tensors)
        and all(_size(tensor) <= limit for tensor in node.outputs)
    )


def _size(tensor: Tensor) -> int:
    return math.prod(tensor.allocated_shape)


def _substitute(graph: Graph, values: Mapping[Tensor, Array]) -> bool:
    """A graph's outputs stay the results of ops, as delegates expect."""
    constants = {
        tensor: Tensor.constant(tensor.name, value)
        for tensor, value in values.items()
        if not tensor.is_returned
    }
    graph.replace_uses(constants)
    graph.nodes = [n for n in graph.nodes if not n.outputs or set(n.outputs) - constants.keys()]
    return bool(constants)
