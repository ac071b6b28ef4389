"""Find GELU and hard-swish, however an exporter spelled them.

A run of elementwise ops on one tensor is a curve. It is evaluated at many points, and replaced if
it is one that TFLite has an op for.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from quantkit.importer.onnx.kernels import KERNELS
from quantkit.importer.onnx.naming import joined
from quantkit.ir import Array, Graph, Node, Tensor

_FAR = np.geomspace(8, 3e38, 128)
_POINTS = np.concatenate([-_FAR, np.linspace(-8, 8, 1025), _FAR])
_ERF = np.array([math.erf(x / math.sqrt(2)) for x in _POINTS])
_TANH = np.tanh(math.sqrt(2 / math.pi) * (_POINTS + 0.044715 * _POINTS**3))
_CURVES: list[tuple[str, dict[str, Any], Array]] = [
    ("GELU", {"approximate": False}, _POINTS * (1 + _ERF) / 2),
    ("GELU", {"approximate": True}, _POINTS * (1 + _TANH) / 2),
    ("HARD_SWISH", {}, _POINTS * np.clip(_POINTS + 3, 0, 6) / 6),
]
# Room for constants that were rounded to float32. The two kinds of GELU differ by 100 times more.
_TOLERANCE = 1e-6 * np.maximum(np.abs(_POINTS), 1)
# Steps could hide between the points.
_CONTINUOUS = KERNELS.keys() - {"FLOOR", "CEIL", "ROUND", "SIGN", "FLOOR_MOD"}
_MOST_OPS = 40


def fuse_curves(graph: Graph) -> None:
    forked = {t for t in graph.tensors() if len(t.uses) - t.is_returned > 1}
    for node in reversed(graph.nodes):
        if node.op != "MUL" or not node.outputs[0].is_float:
            continue
        run = _run_ending_in(node)
        forks = dict.fromkeys(t for step in run for t in step.operands if t in forked)
        for source in (t for t in forks if t.data is None and t.shape == node.outputs[0].shape):
            steps: dict[Tensor, Array | None] = {source: _POINTS}
            with np.errstate(all="ignore"):
                curve = _evaluate(node.outputs[0], {step.outputs[0]: step for step in run}, steps)
            if curve is not None and _replace(node, source, curve):
                for tensor in reversed(steps):
                    if tensor not in (source, node.outputs[0]):
                        node.outputs[0].name = joined(tensor, node.outputs[0])
                break


def _run_ending_in(last: Node) -> list[Node]:
    run = [last]
    for node in run:
        for earlier in (tensor.producer for tensor in node.operands):
            if (
                earlier
                and earlier.op in _CONTINUOUS
                and earlier not in run
                and len(run) < _MOST_OPS
            ):
                run.append(earlier)
    return run


def _evaluate(
    tensor: Tensor, producers: Mapping[Tensor, Node], steps: dict[Tensor, Array | None]
) -> Array | None:
    if tensor.data is not None:
        return tensor.data.reshape(()).astype(np.float64) if tensor.data.size == 1 else None
    if tensor not in steps:
        node = producers.get(tensor)
        operands = [_evaluate(t, producers, steps) for t in node.operands] if node else [None]
        missing = any(operand is None for operand in operands)
        steps[tensor] = None if not node or missing else KERNELS[node.op].compute(*operands)
    return steps[tensor]


def _replace(node: Node, source: Tensor, curve: Array) -> bool:
    for op, options, expected in _CURVES:
        if (np.abs(curve - expected) <= _TOLERANCE).all():
            node.op, node.inputs, node.options = op, [source], dict(options)
            return True
    return False
