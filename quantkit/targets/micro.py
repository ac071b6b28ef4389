"""TFLite Micro: microcontrollers.

Layers are analyzed on LiteRT, so an integer kernel is listed only if LiteRT has it too.
"""

from quantkit.errors import QuantkitError
from quantkit.execution import MICRO, Program, RuntimeFailure
from quantkit.ir import Model, Node
from quantkit.ir.tables import DECODE
from quantkit.ops import OPS, op_names
from quantkit.precision import (
    DYNAMIC_INT8,
    FLOAT,
    INT8,
    INT16X8,
    W2A8,
    W3A8,
    W4A8,
    WEIGHTS_INT8,
    Precision,
)
from quantkit.targets import cmsis_nn
from quantkit.targets.c_source import c_source_paths, c_sources
from quantkit.targets.conditions import EVERYWHERE, Condition, by_op, plain_lstm
from quantkit.targets.costs import Costs
from quantkit.targets.cpu import TARGET as CPU
from quantkit.targets.micro_ops import RESOLVER_METHODS
from quantkit.targets.target import CSource, Target

_OPS = frozenset(RESOLVER_METHODS) - {"ethos-u", DECODE}
# Neither their reference kernels nor CMSIS-NN's need their weights before they run.
_TAKE_DECODED = frozenset(op_names("CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED TRANSPOSE_CONV"))
_CHECK_SECONDS = 10
_FLOAT_ONLY = op_names("EXP LOG SQRT")
_NOT_INT16 = op_names(
    """BATCH_TO_SPACE_ND DIV FILL GATHER GATHER_ND MIRROR_PAD NEG REDUCE_MAX REDUCE_MIN
    RESIZE_BILINEAR SPACE_TO_BATCH_ND"""
)


def _rank_at_most(rank: int) -> Condition:
    def condition(node: Node, _: Precision) -> str | None:
        too_high = len(node.input(0).allocated_shape) > rank
        return f"TFLite Micro's kernel takes at most {rank} axes" if too_high else None

    return condition


def _constant(*positions: int) -> Condition:
    def condition(node: Node, _: Precision) -> str | None:
        computed = any(node.input(position).data is None for position in positions)
        return "TFLite Micro needs its sizes and axes to be constants" if computed else None

    return condition


def _int32_indices(node: Node, _: Precision) -> str | None:
    indices = node.outputs[0] if node.op.startswith("ARG_") else node.input(1)
    return "TFLite Micro's kernel has no int64 indices" if indices.dtype == "int64" else None


def _simple_masks(node: Node, _: Precision) -> str | None:
    if node.options.get("ellipsis_mask") or node.options.get("new_axis_mask"):
        return "TFLite Micro cannot slice with an ellipsis or a new axis"
    return None


def _real_or_short(node: Node, _: Precision) -> str | None:
    dtype = node.outputs[0].dtype
    return None if dtype in ("float32", "int8", "int16") else f"its kernel takes no {dtype}"


def _few_inputs(node: Node, _: Precision) -> str | None:
    return "TFLite Micro joins at most 10 tensors" if len(node.inputs) > 10 else None


def _unpadded(node: Node, precision: Precision) -> str | None:
    padding = node.input(2).data
    if precision.static and (padding is None or padding.any()):
        return "TFLite Micro's int8 kernel pads without regard to the zero point"
    return None


def _check_runs(model: Model) -> None:
    """For what no table covers: integer ops, unusual options, sizes. Its messages name the op."""
    model = model.copy()
    for tensor in model.signatures[0].graph.inputs:
        if tensor.dtype == "uint8" and all(node.op == "CAST" for node in tensor.readers):
            # It has no CAST of uint8, and the quantized file will have a QUANTIZE there.
            tensor.dtype = "int8"
    with Program(MICRO, timeout_s=_CHECK_SECONDS) as micro:
        key = model.signatures[0].key
        try:
            micro.load(model, "the float model")
            micro.run(key, micro.zeros(key))
        except RuntimeFailure as failure:
            # Other failures may come from the zeros, or a slow host. The verifier has real data.
            if "failed to prepare" in str(failure) or "support" in str(failure).lower():
                raise QuantkitError(
                    f"The micro target cannot run this model. {str(failure).rstrip('.')}. "
                    "Rebuild the model without that op, or use --target cpu."
                ) from failure


# Of the reference kernels, which the host runs.
REFERENCE_LIMITS = (
    *EVERYWHERE,
    ("L2_NORMALIZATION PRELU STRIDED_SLICE", _rank_at_most(4)),
    ("BROADCAST_TO PAD PADV2 SLICE TRANSPOSE", _rank_at_most(5)),
    ("FILL SPLIT", _constant(0)),
    ("BROADCAST_TO EXPAND_DIMS PAD PADV2 TRANSPOSE", _constant(1)),
    ("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", _constant(1)),
    ("SPLIT_V", _constant(2)),
    ("STRIDED_SLICE", _constant(1, 2, 3)),
    ("STRIDED_SLICE", _simple_masks),
    ("ARG_MAX ARG_MIN GATHER GATHER_ND PAD PADV2", _int32_indices),
    ("REDUCE_MAX REDUCE_MIN SELECT_V2 SUM", _real_or_short),
    ("CONCATENATION", _few_inputs),
    ("SPACE_TO_BATCH_ND", _unpadded),
    ("UNIDIRECTIONAL_SEQUENCE_LSTM", plain_lstm),
)
# Its DEQUANTIZE and EMBEDDING_LOOKUP use the first channel's scale for every channel.
REFERENCE_ONE_SCALE = {
    **CPU.per_tensor_weights,
    W4A8: frozenset({"FULLY_CONNECTED"}),
    WEIGHTS_INT8: frozenset(OPS),
    DYNAMIC_INT8: frozenset({"EMBEDDING_LOOKUP"}),
}

TARGET = Target(
    name="micro",
    runtime=MICRO,
    extra=MICRO.extra,
    precisions=(FLOAT, WEIGHTS_INT8, INT8, INT16X8, W4A8, W3A8, W2A8),
    unquantized=_OPS,
    kernels={
        INT8: (_OPS & CPU.kernels[INT8]).difference(_FLOAT_ONLY),
        INT16X8: (_OPS & CPU.kernels[INT16X8]).difference(_FLOAT_ONLY, _NOT_INT16),
        W4A8: CPU.kernels[W4A8],
        W3A8: _TAKE_DECODED,
        W2A8: _TAKE_DECODED,
        # It has no hybrid multiplication, but does look up float rows in an int8 table.
        DYNAMIC_INT8: frozenset({"EMBEDDING_LOOKUP"}),
    },
    conditions=by_op(*REFERENCE_LIMITS, *cmsis_nn.LIMITS),
    per_tensor_weights=REFERENCE_ONE_SCALE | cmsis_nn.ONE_SCALE,
    # Assumed, for a Cortex-M with an FPU and SIMD integer kernels.
    costs=Costs(
        convolution={INT8: 1, W4A8: 1.3, W3A8: 1.4, W2A8: 1.4, INT16X8: 2, FLOAT: 6},
        matrix={INT8: 1, W4A8: 1.3, W3A8: 1.4, W2A8: 1.4, INT16X8: 2, FLOAT: 6},
        value={"int8": 4, "int16": 5, "float32": 6},
        conversion=16,
        conversion_overhead=200,
    ),
    wide=FLOAT,
    fixed_shapes=True,
    several_signatures=False,
    slow_float=True,
    c_source=CSource(c_source_paths, c_sources),
    check_runs=_check_runs,
)
