"""Why a kernel that exists cannot take a particular node. These hold on every runtime."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np

from quantkit.ir import Node
from quantkit.ops import MULTIPLYING, WEIGHTS, op_names
from quantkit.precision import INT16X8, Precision

# Gives the reason, or None if the node is fine. The precision is that of the kernel.
Condition = Callable[[Node, Precision], str | None]
Conditions = Mapping[str, tuple[Condition, ...]]

_LSTM_OPTIONAL_INPUTS = {
    "peepholes": (9, 10, 11),
    "a projection": (16, 17),
    "layer normalization": (20, 21, 22, 23),
}

_ADVICE = {
    "ARG_MAX ARG_MIN": "ask for int32 indices, or end the model before it with --outputs",
    "TOPK_V2 NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 UNIQUE WHERE": (
        "end the model before it with --outputs, and do that step in the app"
    ),
    "SEGMENT_SUM": "use unsorted_segment_sum, with constant ids",
    "RFFT2D": "read only its real part, imaginary part or magnitude, or do the FFT in the app",
    "MULTINOMIAL RANDOM_STANDARD_NORMAL RANDOM_UNIFORM": "feed random numbers as an input",
}
# What to change in a model whose op no respelling can replace.
INSTEAD = {op: advice for ops, advice in _ADVICE.items() for op in op_names(ops)}


def by_op(*rows: tuple[str, Condition]) -> Conditions:
    """Index rows of op names and the condition that they share."""
    table: defaultdict[str, tuple[Condition, ...]] = defaultdict(tuple)
    for ops, condition in rows:
        for op in op_names(ops):
            table[op] += (condition,)
    return dict(table)


def _constant_weights(node: Node, precision: Precision) -> str | None:
    weights = WEIGHTS[node.op]
    if (precision.static or precision.dynamic) and node.input(weights.input).data is None:
        return "its weights are computed at run time"
    bias = node.optional_input(weights.bias)
    if precision.static and bias is not None and bias.data is None:
        return "its bias is computed at run time"
    return None


def _whole_blocks(node: Node, precision: Precision) -> str | None:
    if not (block := precision.weights.block):
        return None
    shape = node.input(1).allocated_shape
    if len(shape) != 2 or shape[0] < 2 or shape[1] % block:
        return (
            f"blockwise {precision.weights.dtype} needs a matrix of several rows, each a multiple "
            f"of {block} long"
        )
    return None


def _whole_bytes(node: Node, precision: Precision) -> str | None:
    if not precision.dynamic or not precision.weights.narrow or precision.weights.block:
        return None
    shape = node.input(1).allocated_shape
    if len(shape) != 2 or shape[0] < 2 or shape[1] * precision.weights.bits % 8:
        return f"dynamic {precision.weights.dtype} needs a matrix of several rows, of whole bytes"
    return None


def _divisor_clear_of_zero(node: Node, precision: Precision) -> str | None:
    if not precision.static:
        return None
    divisor = node.input(1).data
    # The kernel fails on a divisor that rounds to zero, and is coarse on one a few steps away.
    steps = np.iinfo(precision.activations).max
    if divisor is None or np.abs(divisor).min() * steps <= 16 * np.abs(divisor).max():
        return f"its divisor could round to zero in {precision.activations}"
    return None


def _sum_fits_int32(node: Node, precision: Precision) -> str | None:
    if not precision.static:
        return None
    if node.op == "AVERAGE_POOL_2D":
        count = node.options["filter_height"] * node.options["filter_width"]
    else:
        source, result = (math.prod(t.allocated_shape) for t in (node.input(0), node.outputs[0]))
        count = source // max(result, 1)
    if count > 2 ** (16 if precision == INT16X8 else 23):
        return f"it adds up so many values that the {precision.activations} kernel would overflow"
    return None


def plain_lstm(node: Node, _: Precision) -> str | None:
    """What a fused LSTM has, or lacks, beyond four gates and a tanh."""
    for feature, positions in _LSTM_OPTIONAL_INPUTS.items():
        if any(node.optional_input(position) for position in positions):
            return f"the LSTM has {feature}"
    if node.optional_input(1) is None:
        return "the LSTM has no input gate"
    if node.activation != "TANH" or node.options.get("diagonal_recurrent_tensors"):
        return "the LSTM has diagonal recurrent weights, or an activation other than tanh"
    return None


def _quantizable_lstm(node: Node, precision: Precision) -> str | None:
    if not precision.static:
        return None
    if any(tensor is not None and tensor.data is None for tensor in node.inputs[1:16]):
        return "its weights are computed at run time"
    if len(node.inputs) != 24:
        return "the integer kernel needs the LSTM's full form, with 24 inputs"
    return plain_lstm(node, precision)


def _quantizable_svdf(node: Node, precision: Precision) -> str | None:
    if not precision.static:
        return None
    if any(tensor is not None and tensor.data is None for tensor in node.inputs[1:4]):
        return "its weights are computed at run time"
    return None if node.activation == "RELU" else "the integer SVDF must have a fused RELU"


def _clamping_activation(node: Node, precision: Precision) -> str | None:
    if precision.static and node.activation not in ("NONE", "RELU", "RELU6", "RELU_N1_TO_1"):
        return f"integer kernels ignore a fused {node.activation}"
    return None


_MULTIPLIES = " ".join(MULTIPLYING)

EVERYWHERE: tuple[tuple[str, Condition], ...] = (
    (f"{_MULTIPLIES} EMBEDDING_LOOKUP", _constant_weights),
    ("FULLY_CONNECTED EMBEDDING_LOOKUP", _whole_blocks),
    ("FULLY_CONNECTED EMBEDDING_LOOKUP", _whole_bytes),
    ("DIV", _divisor_clear_of_zero),
    ("AVERAGE_POOL_2D MEAN SUM", _sum_fits_int32),
    ("LSTM UNIDIRECTIONAL_SEQUENCE_LSTM", _quantizable_lstm),
    ("SVDF", _quantizable_svdf),
    (f"{_MULTIPLIES} ADD SUB MUL DIV AVERAGE_POOL_2D MAX_POOL_2D", _clamping_activation),
)
