"""LiteRT, with or without XNNPACK: phones, desktops and servers."""

from quantkit.execution import LITERT
from quantkit.ops import OPS, WEIGHTS, op_names
from quantkit.precision import (
    BUILTIN,
    DYNAMIC_INT4,
    DYNAMIC_INT4_PER_CHANNEL,
    DYNAMIC_INT8,
    FLOAT,
    INT8,
    INT16X8,
    W4A8,
)
from quantkit.targets.conditions import EVERYWHERE, by_op
from quantkit.targets.costs import Costs, Patches
from quantkit.targets.target import Target

# LiteRT loads NEG and MATRIX_DIAG in int8, but ignores the zero point.
_NOT_INT8 = "EMBEDDING_LOOKUP MATRIX_DIAG NEG REVERSE_SEQUENCE"
# It loads PRELU and the comparisons in int16, and gets them wrong.
_NOT_INT16 = """ARG_MAX ARG_MIN DEPTH_TO_SPACE ELU EMBEDDING_LOOKUP EQUAL GREATER GREATER_EQUAL
    HARD_SWISH L2_NORMALIZATION LESS LESS_EQUAL LOG_SOFTMAX NOT_EQUAL ONE_HOT PRELU RELU_0_TO_1
    RELU_N1_TO_1 SPACE_TO_DEPTH SPARSE_TO_DENSE SQUARED_DIFFERENCE
    LSTM SVDF UNIDIRECTIONAL_SEQUENCE_LSTM"""

TARGET = Target(
    name="cpu",
    runtime=LITERT,
    extra=None,
    precisions=BUILTIN,
    unquantized=None,
    kernels={
        INT8: frozenset(OPS).difference(op_names(_NOT_INT8)),
        INT16X8: frozenset(OPS).difference(op_names(_NOT_INT16)),
        W4A8: frozenset({"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"}),
        DYNAMIC_INT8: frozenset(WEIGHTS),
        DYNAMIC_INT4: frozenset({"EMBEDDING_LOOKUP", "FULLY_CONNECTED"}),
        DYNAMIC_INT4_PER_CHANNEL: frozenset({"EMBEDDING_LOOKUP", "FULLY_CONNECTED"}),
    },
    conditions=by_op(*EVERYWHERE),
    per_tensor_weights={INT8: frozenset({"LSTM", "SVDF", "UNIDIRECTIONAL_SEQUENCE_LSTM"})},
    # From single ops on x86-64 with VNNI, where the unit is about 6 ps. XNNPACK has no int16
    # kernels, int4 convolution or dynamic depthwise one, so those run on slow built-in kernels.
    costs=Costs(
        convolution={INT8: 1, DYNAMIC_INT8: 1, FLOAT: 3, W4A8: 4, INT16X8: 60},
        matrix={
            **{INT8: 1, W4A8: 1.1, DYNAMIC_INT8: 1, FLOAT: 3, INT16X8: 60},
            # Timed on a CPU with AVX2 alone.
            **{DYNAMIC_INT4_PER_CHANNEL: 0.85, DYNAMIC_INT4: 2},
        },
        value={"int8": 8, "float32": 12, "int16": 120},
        conversion=20,
        conversion_overhead=1000,
        by_op={
            "DEPTHWISE_CONV_2D": {INT8: 10, FLOAT: 10, W4A8: 20, DYNAMIC_INT8: 50},
            "BATCH_MATMUL": {INT8: 60, FLOAT: 4},
        },
        rescaling=25,
        dynamic_row=10_000,
        # Timed on a CPU with AVX2 alone. It is a copy, and so gains nothing by VNNI.
        parted_pad=2000,
        lanes=8,
        declined={
            "": 800,
            "AVERAGE_POOL_2D": 200,
            **dict.fromkeys(op_names("EXP GELU LOG MAXIMUM MINIMUM"), 60),
        },
        # Timed on a CPU with AVX2 alone.
        patches={W4A8: Patches(value=4, pixel=100)},
    ),
    wide=FLOAT,
    placements=("inline", "appended", "separate"),
)
