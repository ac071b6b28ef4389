"""How each op is quantized: one row per op. Which runtime has which kernel is a target's matter."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from quantkit.ir import Node, Tensor


@dataclass(frozen=True)
class Weights:
    """The operands of an op that multiplies by, or looks up in, a constant."""

    kind: Literal["dense", "convolution", "transposed", "lookup"]
    # A letter for each axis: O and I for output and input channels, and D, H and W for a window.
    # With no I, each output channel reads one input channel.
    layout: str
    input: int = 1
    bias: int | None = None
    # The activation that the weights multiply; None for a lookup.
    source: int | None = 0

    @property
    def axis(self) -> int:
        """That of the output channels, which get a scale each."""
        return self.layout.index("O")


@dataclass(frozen=True)
class OpSpec:
    """Every float operand is quantized per tensor with a scale of its own, unless said here."""

    weights: Weights | None = None
    # The kernel does not rescale: all float inputs and outputs share one scale and zero point.
    same_scale: bool = False
    # Outputs are picked from the inputs, so clipping before the op equals clipping after it.
    selects: bool = False
    # The (scale, zero point) that the kernel demands of an int8 output, and of an int16 one.
    int8_output: tuple[float, int] | None = None
    int16_output: tuple[float, int] | None = None
    # Inputs outside this interval give the same output as its ends.
    flat_outside: tuple[float, float] | None = None
    # The kernel gives wrong answers unless each input's scale is in this half-open interval.
    input_scales: tuple[float, float] | None = None


def op_names(text: str) -> list[str]:
    """The ops in a list written with spaces between them."""
    return text.split()


_INF = float("inf")
_WORK_OF_A_VALUE = 20
_RESCALES = OpSpec()
_MOVES = OpSpec(same_scale=True, selects=True)
_KEEPS_SCALE = OpSpec(same_scale=True)
# These compare real values in 24.8 fixed point, and LiteRT mishandles a multiplier of 1 or more.
_COMPARES = OpSpec(input_scales=(2.0**-9, 1.0))
_Q15 = (2.0**-15, 0)

OPS: dict[str, OpSpec] = {
    "CONV_2D": OpSpec(Weights("convolution", "OHWI", bias=2)),
    "DEPTHWISE_CONV_2D": OpSpec(Weights("convolution", "1HWO", bias=2)),
    "FULLY_CONNECTED": OpSpec(Weights("dense", "OI", bias=2)),
    "TRANSPOSE_CONV": OpSpec(Weights("transposed", "OHWI", bias=3, source=2)),
    "EMBEDDING_LOOKUP": OpSpec(Weights("lookup", "OI", source=None)),
    "LOGISTIC": OpSpec(int8_output=(1 / 256, -128), int16_output=_Q15, flat_outside=(-8, 8)),
    "TANH": OpSpec(int8_output=(1 / 128, 0), int16_output=_Q15, flat_outside=(-4, 4)),
    "SOFTMAX": OpSpec(int8_output=(1 / 256, -128), int16_output=_Q15),
    "LOG_SOFTMAX": OpSpec(int8_output=(16 / 256, 127)),
    "L2_NORMALIZATION": OpSpec(int8_output=(1 / 128, 0)),
    "RELU": OpSpec(flat_outside=(0, _INF)),
    # TFLite Micro's kernel clamps without rescaling, and does not check.
    "RELU6": OpSpec(same_scale=True, flat_outside=(0, 6)),
    "RELU_N1_TO_1": OpSpec(flat_outside=(-1, 1)),
    "RELU_0_TO_1": OpSpec(flat_outside=(0, 1)),
    "HARD_SWISH": OpSpec(flat_outside=(-3, _INF)),
    "GELU": OpSpec(flat_outside=(-4.5, _INF)),
    **dict.fromkeys(op_names("AVERAGE_POOL_2D NEG RESIZE_BILINEAR"), _KEEPS_SCALE),
    **dict.fromkeys(op_names("EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL"), _COMPARES),
    **dict.fromkeys(
        op_names(
            """ABS ADD ARG_MAX ARG_MIN BATCH_MATMUL DIV ELU EXP LEAKY_RELU LOG MEAN MUL PRELU RANK
            REDUCE_PROD RSQRT SHAPE SQRT SQUARED_DIFFERENCE SUB SUM
            LSTM SVDF UNIDIRECTIONAL_SEQUENCE_LSTM"""
        ),
        _RESCALES,
    ),
    **dict.fromkeys(
        op_names(
            """BATCH_TO_SPACE_ND BROADCAST_TO CONCATENATION DEPTH_TO_SPACE DILATE
            DYNAMIC_UPDATE_SLICE EXPAND_DIMS FILL GATHER GATHER_ND MATRIX_DIAG MATRIX_SET_DIAG
            MAXIMUM MAX_POOL_2D MINIMUM MIRROR_PAD ONE_HOT PACK PAD PADV2 REDUCE_MAX REDUCE_MIN
            RESHAPE RESIZE_NEAREST_NEIGHBOR REVERSE_SEQUENCE REVERSE_V2 SELECT SELECT_V2 SLICE
            SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPARSE_TO_DENSE SPLIT SPLIT_V SQUEEZE STRIDED_SLICE
            TILE TRANSPOSE UNPACK"""
        ),
        _MOVES,
    ),
    # Clipping its input would change the indices that it returns.
    "TOPK_V2": _KEEPS_SCALE,
}


WEIGHTS = {op: spec.weights for op, spec in OPS.items() if spec.weights}
RESHAPES = frozenset({"RESHAPE", "SQUEEZE", "EXPAND_DIMS"})
MULTIPLYING = [op for op, weights in WEIGHTS.items() if weights.source is not None]
# These read only a tensor's shape, whatever its type.
SHAPE_READERS = frozenset({"SHAPE", "RANK"})
# The inputs that hold weights in other ops. They can be stored small, with one scale.
OTHER_WEIGHTS = {
    "BATCH_MATMUL": (0, 1),
    **dict.fromkeys(("CONV_3D", "CONV_3D_TRANSPOSE"), (1,)),
    **dict.fromkeys(("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"), (*range(1, 9), 16)),
    **dict.fromkeys(("RNN", "SVDF", "UNIDIRECTIONAL_SEQUENCE_RNN"), (1, 2)),
}


def weight_tensor(node: Node) -> Tensor | None:
    """The float constant that a node multiplies by or looks up in, if it has one."""
    tensor = node.input(WEIGHTS[node.op].input) if node.op in WEIGHTS else None
    return tensor if tensor and tensor.data is not None and tensor.is_float else None


def gathers_rows(node: Node) -> bool:
    """Whether it looks up rows of a constant table by computed ids."""
    if node.op != "GATHER" or node.options.get("axis") or node.options.get("batch_dims"):
        return False
    table, ids = node.operands
    is_table = table.data is not None and table.data.ndim == 2 and table.data.shape[1] > 1
    return is_table and ids.data is None and ids.shape is not None


def real_activations(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.is_float and tensor.data is None]


def picked_from(tensor: Tensor) -> list[Tensor]:
    """It, and the activations whose values reach it through ops that only select."""
    found = [tensor]
    for each in found:
        if (node := each.producer) and selects(node):
            found += [source for source in real_activations(node.operands) if source not in found]
    return found


def selects(node: Node) -> bool:
    """Whether its results hold only values that its operands do."""
    return node.op in OPS and OPS[node.op].selects


def multiply_accumulates(node: Node) -> int:
    """How many one call of the op does, with typical values for unknown sizes."""
    if (spec := WEIGHTS.get(node.op)) and spec.source is not None:
        # Each value on one side meets the weights of its own channel.
        side = node.input(spec.source) if spec.kind == "transposed" else node.outputs[0]
        channel = "I" if spec.kind == "transposed" else "O"
        sizes = zip(spec.layout, node.input(spec.input).typical_shape, strict=False)
        return _size(side) * math.prod(size for axis, size in sizes if axis != channel)
    match node.op:
        case "CONV_3D":
            return _size(node.outputs[0]) * math.prod(node.input(1).typical_shape[:-1])
        case "BATCH_MATMUL":
            shape = (1, 1, *node.input(0).typical_shape)
            return _size(node.outputs[0]) * shape[-2 if node.options.get("adj_x") else -1]
        case "UNIDIRECTIONAL_SEQUENCE_LSTM":
            steps = math.prod(node.input(0).typical_shape[:-1])
            return steps * sum(_size(weights) for weights in node.inputs[1:9] if weights)
    return 0


def _size(tensor: Tensor) -> int:
    return math.prod(tensor.typical_shape)


def work(node: Node) -> int:
    """About how long one call takes on the host, in multiply-accumulates."""
    return multiply_accumulates(node) + _WORK_OF_A_VALUE * sum(map(_size, node.outputs))
