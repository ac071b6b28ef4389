"""LiteRT's GPU accelerator. It computes in float16, and leaves to the CPU what it does not take."""

from dataclasses import replace

from quantkit.errors import QuantkitError
from quantkit.execution import Program
from quantkit.execution.runtimes import GPU
from quantkit.ir import Model, Node
from quantkit.ir.builder import GraphBuilder
from quantkit.ops import op_names
from quantkit.precision import DYNAMIC_INT8, FLOAT, FP16, INT8, WEIGHTS_INT8
from quantkit.targets.cpu import TARGET as CPU

_OPS = op_names(
    """ABS ADD ARG_MAX ATAN2 AVERAGE_POOL_2D BATCH_MATMUL CAST CEIL CONCATENATION CONV_2D COS CUMSUM
    DEPTHWISE_CONV_2D DEPTH_TO_SPACE DIV DYNAMIC_UPDATE_SLICE ELU EMBEDDING_LOOKUP EQUAL EXP FLOOR
    FLOOR_DIV FLOOR_MOD FULLY_CONNECTED GATHER GELU GREATER GREATER_EQUAL HARD_SWISH LEAKY_RELU LESS
    LESS_EQUAL LOG LOGICAL_AND LOGICAL_NOT LOGICAL_OR LOGISTIC MAXIMUM MAX_POOL_2D MEAN MINIMUM
    MIRROR_PAD MUL NEG NOT_EQUAL ONE_HOT PACK PAD PADV2 POW PRELU REDUCE_ALL REDUCE_ANY REDUCE_MAX
    REDUCE_MIN REDUCE_PROD RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 RESHAPE RESIZE_BILINEAR
    RESIZE_NEAREST_NEIGHBOR REVERSE_V2 ROUND RSQRT SELECT SELECT_V2 SIGN SIN SLICE SOFTMAX
    SPACE_TO_DEPTH SPLIT SPLIT_V SQRT SQUARE SQUARED_DIFFERENCE STRIDED_SLICE SUB SUM TANH TILE
    TOPK_V2 TRANSPOSE TRANSPOSE_CONV UNPACK"""
)


def _declines(node: Node) -> bool:
    """It only chooses respellings. What stays on the CPU is asked of the runtime."""
    # A RESHAPE goes with the last op that needs its many axes.
    too_many_axes = node.op != "RESHAPE" and any(len(t.shape or ()) > 4 for t in node.tensors)
    return node.op not in _OPS or too_many_axes or _has_other_form(node)


def _has_other_form(node: Node) -> bool:
    options = node.options
    match node.op:
        case "CUMSUM":
            # It takes these, and ignores the options.
            return bool(options.get("exclusive") or options.get("reverse"))
        case "PAD" | "PADV2" | "MIRROR_PAD":
            # It takes three axes, and pads the wrong one.
            return len(node.input(0).shape or ()) != 4
        case "EQUAL" | "NOT_EQUAL":
            return node.input(0) is node.input(1)
        case "GATHER":
            return node.input(1).dtype != "int32" or len(node.input(1).shape or ()) != 1
        case "SELECT_V2":
            return any(x.shape not in ((), (1,), node.outputs[0].shape) for x in node.operands[1:])
        case "SOFTMAX":
            return options.get("beta") != 1
        case "STRIDED_SLICE":
            masked = any(options.get(f"{m}_mask") for m in ("ellipsis", "new_axis", "shrink_axis"))
            return masked or node.input(1).shape != (len(node.input(0).shape or ()),)
    return False


def _check_runs(model: Model) -> None:
    if node := next((n for n in model.nodes() if any(t.is_variable for t in n.operands)), None):
        raise QuantkitError(
            f"The gpu target cannot run {node.op} {node.name!r}: LiteRT's CompiledModel refuses "
            "the variable tensors that hold its state. Unroll the layer, or use --target cpu."
        )
    # Any model will do to find out whether there is a driver.
    builder = GraphBuilder()
    with Program(GPU) as program:
        program.load(Model.of(builder.finish(builder.add("ABS", [builder.input("x", [1])], [1]))))


TARGET = replace(
    CPU,
    name="gpu",
    runtime=GPU,
    precisions=(FLOAT, FP16, WEIGHTS_INT8, DYNAMIC_INT8, INT8),
    kernels={precision: CPU.kernels[precision] for precision in (DYNAMIC_INT8, INT8)},
    # Every recipe runs in float16, so none is faster. The CPU's prices only rank a budget's steps.
    costs=replace(CPU.costs, declined={}),
    placements=("inline",),
    fixed_shapes=True,
    check_runs=_check_runs,
    default_precision=FP16,
    computes_in_float16=True,
    dequantizes_int8=False,
    declines=_declines,
)
