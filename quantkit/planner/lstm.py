"""The fused int8 LSTM, whose kernel has rules of its own for each operand."""

import math

import numpy as np

from quantkit import numerics
from quantkit.ir import Node, Quantization, Tensor
from quantkit.methods.rounding import Grid, round_to_nearest
from quantkit.plan import Encoding, Plan
from quantkit.planner.draft import Draft

OP = "UNIDIRECTIONAL_SEQUENCE_LSTM"

_INPUT_WEIGHTS, _RECURRENT_WEIGHTS, _BIASES = range(1, 5), range(5, 9), range(12, 16)
_OUTPUT_STATE, _CELL_STATE = 18, 19
# The kernel's tanh takes a cell state with 0 to 6 integer bits.
_CELL_BITS = (0, 6)
_GATE_SCALE = 2.0**-12


def encode_lstm(plan: Plan, draft: Draft, node: Node) -> None:
    """Follows the encoding of activations, as the state takes the output's scale."""
    output = plan.written[node.outputs[0]]
    source = plan.read[node, 0].quantization
    assert source is not None
    for weights, bias in zip(_INPUT_WEIGHTS, _BIASES, strict=True):
        values = _constant(node, bias)
        floor = np.abs(values).max() / (source.scale.item() * 2**30)
        scale = _encode_weights(plan, node, weights, floor) * source.scale.item()
        integers = numerics.quantize(values, scale, 0, "int32")
        plan.read[node, bias] = Encoding("int32", Quantization.per_tensor(scale), integers)
    for weights in _RECURRENT_WEIGHTS:
        _encode_weights(plan, node, weights, 0.0)

    low, high = draft.interval(node.input(_CELL_STATE))
    bits = np.clip(math.ceil(math.log2(max(-low, high, 1e-3) * 1.5)), *_CELL_BITS)
    cell = Encoding("int16", Quantization.per_tensor(2.0 ** (bits - 15)))
    for index, encoding in ((_OUTPUT_STATE, output), (_CELL_STATE, cell)):
        plan.written[node.input(index)] = plan.read[node, index] = encoding
    gate = Encoding("int16", Quantization.per_tensor(_GATE_SCALE))
    for tensor, encoding in zip(node.intermediates, [gate] * 4 + [output], strict=True):
        plan.written[tensor] = encoding


def add_intermediates(draft: Draft, node: Node) -> None:
    """Five tensors with no values, from which the integer kernel reads its inner scales."""
    if len(node.intermediates) != 5:
        names = [draft.names.fresh(f"{node.name}/intermediate") for _ in range(5)]
        node.intermediates = [Tensor(name, "float32", (0,)) for name in names]


def _encode_weights(plan: Plan, node: Node, index: int, smallest_scale: float) -> float:
    grid = Grid("int8", per_tensor=True, smallest_scale=smallest_scale)
    rounded = round_to_nearest(_constant(node, index), grid)
    scale = float(rounded.scale.max())
    plan.read[node, index] = Encoding("int8", Quantization.per_tensor(scale), rounded.integers)
    return scale


def _constant(node: Node, index: int) -> numerics.Array:
    data = node.input(index).data
    assert data is not None
    return data
