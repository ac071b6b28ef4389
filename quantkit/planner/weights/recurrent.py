"""The fused recurrent ops, whose int8 kernels have rules of their own for each operand."""

import math

import numpy as np

from quantkit import numerics
from quantkit.ir import Node, Quantization, Tensor
from quantkit.mathematics.rounding import Grid, round_to_nearest
from quantkit.plan import Encoding, Plan
from quantkit.precision import WeightFormat
from quantkit.working.copy import WorkingCopy

LSTMS = ("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
RECURRENT_OPS = (*LSTMS, "SVDF")

_INPUT_WEIGHTS, _RECURRENT_WEIGHTS, _BIASES = range(1, 5), range(5, 9), range(12, 16)
_OUTPUT_STATE, _CELL_STATE = 18, 19
# The kernel's tanh takes a cell state with 0 to 6 integer bits.
_CELL_BITS = (0, 6)
_GATE_SCALE = 2.0**-12


def encode_recurrent(plan: Plan, work: WorkingCopy, node: Node) -> None:
    """Encodes weights, biases and state. Their scales follow from those of the activations."""
    (_encode_lstm if node.op in LSTMS else _encode_svdf)(plan, work, node)


def _encode_svdf(plan: Plan, work: WorkingCopy, node: Node) -> None:
    _encode_weights(plan, node, 1, 0.0)
    low, high = work.interval(node.input(4))
    state_scale, _ = numerics.activation_parameters((1.5 * low, 1.5 * high), "int16")
    state = Encoding("int16", Quantization.per_tensor(state_scale))
    plan.written[node.input(4)] = plan.read[node, 4] = state
    # Each output adds up int16 products in 32 bits, half of which are left for the bias.
    filters, bias = _constant(node, 2), node.optional_input(3)
    products = np.abs(filters).sum(1).max() * node.options["rank"] * 2**15
    largest_bias = np.abs(_constant(node, 3)).max() / state_scale if bias else 0.0
    scale = max(products / 2**30, largest_bias / 2**30, np.abs(filters).max() / 32767)
    _encode_constant(plan, node, 2, max(float(scale), numerics.SMALLEST_SCALE), "int16")
    if bias:
        _encode_constant(plan, node, 3, plan.read[node, 2].scale * state_scale, "int32")


def _encode_lstm(plan: Plan, work: WorkingCopy, node: Node) -> None:
    output = plan.written[node.outputs[0]]
    input_scale = plan.read[node, 0].scale
    for weights, bias in zip(_INPUT_WEIGHTS, _BIASES, strict=True):
        floor = np.abs(_constant(node, bias)).max() / (input_scale * 2**30)
        scale = _encode_weights(plan, node, weights, floor) * input_scale
        _encode_constant(plan, node, bias, scale, "int32")
    for weights in _RECURRENT_WEIGHTS:
        _encode_weights(plan, node, weights, 0.0)

    low, high = work.interval(node.input(_CELL_STATE))
    bits = np.clip(math.ceil(math.log2(max(-low, high, 1e-3) * 1.5)), *_CELL_BITS)
    cell = Encoding("int16", Quantization.per_tensor(2.0 ** (bits - 15)))
    for index, encoding in ((_OUTPUT_STATE, output), (_CELL_STATE, cell)):
        plan.written[node.input(index)] = plan.read[node, index] = encoding
    gate = Encoding("int16", Quantization.per_tensor(_GATE_SCALE))
    for tensor, encoding in zip(node.intermediates, [gate] * 4 + [output], strict=True):
        plan.written[tensor] = encoding


def add_intermediates(work: WorkingCopy, node: Node) -> None:
    """Five tensors with no values, from which the integer kernel reads its inner scales."""
    if len(node.intermediates) != 5:
        names = [work.names.fresh(f"{node.name}/intermediate") for _ in range(5)]
        node.intermediates = [Tensor(name, "float32", (0,)) for name in names]


def _encode_weights(plan: Plan, node: Node, index: int, smallest_scale: float) -> float:
    grid = Grid(WeightFormat(8, per_tensor=True), smallest_scale)
    rounded = round_to_nearest(_constant(node, index), grid)
    scale = float(rounded.scale.max())
    plan.read[node, index] = Encoding("int8", Quantization.per_tensor(scale), rounded.integers)
    return scale


def _encode_constant(plan: Plan, node: Node, index: int, scale: float, dtype: str) -> None:
    integers = numerics.quantize(_constant(node, index), scale, 0, dtype)
    plan.read[node, index] = Encoding(dtype, Quantization.per_tensor(scale), integers)


def _constant(node: Node, index: int) -> numerics.Array:
    data = node.input(index).data
    assert data is not None
    return data
