"""LiteRT with XNNPACK: phones, desktops and servers."""

from quantkit.ops import OPS
from quantkit.precision import *
from quantkit.targets.costs import Costs
from quantkit.targets.target import Target

_W = frozenset("CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED TRANSPOSE_CONV EMBEDDING_LOOKUP".split())
_I8 = frozenset(OPS) - {"DIV", "EMBEDDING_LOOKUP"}
CPU = Target(
    name="cpu",
    runtime="litert",
    extras=(),
    precisions=tuple(PRECISIONS.values()),
    ops=None,
    custom_ops=None,
    kernels={
        INT8: _I8,
        INT16X8: _I8
        - {
            "LOG_SOFTMAX",
            "L2_NORMALIZATION",
            "HARD_SWISH",
            "ELU",
            "PRELU",
            "SQUARED_DIFFERENCE",
            "ARG_MAX",
            "ARG_MIN",
        },
        W4A8: _W - {"TRANSPOSE_CONV", "EMBEDDING_LOOKUP"},
        DYNAMIC_INT8: _W,
        DYNAMIC_INT4: frozenset({"FULLY_CONNECTED", "EMBEDDING_LOOKUP"}),
    },
    conditions={
        "FULLY_CONNECTED": (
            lambda n, p: (
                "blockwise int4 needs columns divisible by 32"
                if p == DYNAMIC_INT4 and n.input(1).allocated_shape[-1] % 32
                else None
            ),
        )
    },
    per_tensor_weights=frozenset(),
    conversions=frozenset(
        (a, b)
        for a in ("float32", "int8", "uint8", "int16")
        for b in ("float32", "int8", "uint8", "int16")
    )
    - {("float32", "float32"), ("uint8", "int16"), ("int16", "uint8")},
    costs=Costs(
        {INT8: 1, FLOAT: 1.6, DYNAMIC_INT8: 1.2, W4A8: 4, INT16X8: 60},
        {INT8: 1, FLOAT: 1.6, DYNAMIC_INT8: 1.2, DYNAMIC_INT4: 1.3, W4A8: 1, INT16X8: 60},
        {"int8": 4, "float32": 8, "int16": 100},
        8,
        1000,
    ),
    wide=FLOAT,
    placements=("inline", "appended", "separate"),
    static_shapes=False,
    default_io="float32",
    variable_dtypes=("int8", "int16", "float32"),
)
