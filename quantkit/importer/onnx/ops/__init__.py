"""One small function per ONNX op. Importing a module of them adds its ops to the table."""

from quantkit.importer.onnx.ops import (  # noqa: F401
    activations,
    control_flow,
    convolution,
    elementwise,
    gathering,
    matrices,
    normalization,
    pooling,
    quantization,
    recurrent,
    reductions,
    resize,
    sampling,
    sequences,
    shapes,
    signal,
    slicing,
)
from quantkit.importer.onnx.ops.table import LIMITS, TRANSLATORS

# Ops that the standard defines in terms of others. They are translated through that definition.
EXPANDED = frozenset(
    {
        "AffineGrid",
        "Attention",
        "CausalConvWithState",
        "CenterCropPad",
        "GeGLU",
        "GroupedMatMul",
        "MeanVarianceNormalization",
        "RotaryEmbedding",
        "Shrink",
        "SwiGLU",
    }
)

__all__ = ["EXPANDED", "LIMITS", "TRANSLATORS"]
