"""LiteRT, with or without XNNPACK: phones, desktops and servers."""

from quantkit.execution import LITERT
from quantkit.ops import OPS, WEIGHTS, op_names
from quantkit.precision import DYNAMIC_INT4, DYNAMIC_INT8, FLOAT, INT8, INT16X8, PRECISIONS, W4A8
from quantkit.targets.conditions import EVERYWHERE, by_op
from quantkit.targets.costs import Costs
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
    precisions=tuple(PRECISIONS.values()),
    unquantized=None,
    kernels={
        INT8: frozenset(OPS).difference(op_names(_NOT_INT8)),
        INT16X8: frozenset(OPS).difference(op_names(_NOT_INT16)),
        W4A8: frozenset({"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"}),
        DYNAMIC_INT8: frozenset(WEIGHTS),
        DYNAMIC_INT4: frozenset({"EMBEDDING_LOOKUP", "FULLY_CONNECTED"}),
    },
    conditions=by_op(*EVERYWHERE),
    per_tensor_weights={INT8: frozenset({"LSTM", "SVDF", "UNIDIRECTIONAL_SEQUENCE_LSTM"})},
    # XNNPACK has no int16 kernels and no int4 convolution, so those run on slow built-in ones.
    costs=Costs(
        convolution={INT8: 1, DYNAMIC_INT8: 1.2, FLOAT: 1.6, W4A8: 4, INT16X8: 60},
        matrix={INT8: 1, W4A8: 1.1, DYNAMIC_INT8: 1.2, DYNAMIC_INT4: 1.3, FLOAT: 1.6, INT16X8: 60},
        value={"int8": 4, "float32": 8, "int16": 120},
        conversion=8,
        conversion_overhead=1000,
    ),
    wide=FLOAT,
    placements=("inline", "appended", "separate"),
)
