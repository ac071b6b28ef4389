"""Latency estimates from shapes alone, so that a search makes the same choices on every run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from quantkit.ir import Node, Tensor
from quantkit.ops import MULTIPLYING, WEIGHTS, multiply_accumulates
from quantkit.precision import Precision

# These only relabel their input's memory, or read its shape.
_FREE = frozenset({"EXPAND_DIMS", "RESHAPE", "SHAPE", "SQUEEZE"})
# These touch only the values that they return.
_PICKS = frozenset({"EMBEDDING_LOOKUP", "GATHER", "GATHER_ND", "SLICE", "STRIDED_SLICE"})
_CONVOLUTIONS = {"CONV_3D", *(op for op in MULTIPLYING if WEIGHTS[op].kind != "dense")}


@dataclass(frozen=True, eq=False)
class Costs:
    """Prices, with an int8 multiply-accumulate at 1."""

    # For each multiply-accumulate of a convolution, and of a matrix product.
    convolution: Mapping[Precision, float]
    matrix: Mapping[Precision, float]
    # For each value that an op reads or writes, by the type of its activations.
    value: Mapping[str, float]
    # For each value that a QUANTIZE or DEQUANTIZE converts, and once for the op.
    conversion: float
    conversion_overhead: float

    def of_node(self, node: Node, precision: Precision) -> float:
        if node.op in _FREE:
            return 0.0
        touched = list(node.outputs)
        if node.op not in _PICKS:
            touched += [tensor for tensor in node.operands if tensor.data is None]
        prices = self.convolution if node.op in _CONVOLUTIONS else self.matrix
        arithmetic = multiply_accumulates(node) * prices.get(precision, max(prices.values()))
        return arithmetic + sum(map(_size, touched)) * self.value[precision.activations]

    def of_conversion(self, tensor: Tensor) -> float:
        return self.conversion_overhead + _size(tensor) * self.conversion


def _size(tensor: Tensor) -> int:
    return math.prod(tensor.typical_shape)
