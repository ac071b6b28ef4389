"""What CMSIS-NN, which Arm boards build TFLite Micro with, gets wrong or does not load.

The host has only the reference kernels, so no run here would show it. Each limit covers the cases
that are known to fail, and those that take the same path through the kernel's source.
"""

from quantkit.ir import Node
from quantkit.passes.padding import same_padding
from quantkit.plan import Plan
from quantkit.precision import INT8, INT16X8, W4A8, Precision
from quantkit.targets.compiler import Compiled
from quantkit.targets.conditions import Condition, by_op

# With more input channels, and no longer stride, it runs a transposed convolution as a plain one.
_FEW_CHANNELS, _SHORT_STRIDE = 16, 2


def _four_axes(node: Node, _: Precision) -> str | None:
    too_many = any(len(tensor.allocated_shape) > 4 for tensor in node.tensors)
    return "CMSIS-NN's kernel takes at most 4 axes" if too_many else None


def _rows(node: Node, _: Precision) -> str | None:
    flat = any(len(tensor.allocated_shape) == 1 for tensor in (node.input(0), node.outputs[0]))
    return "CMSIS-NN's kernel needs at least 2 axes" if flat else None


def _ungrouped(node: Node, precision: Precision) -> str | None:
    grouped = node.input(0).allocated_shape[-1:] != node.input(1).allocated_shape[-1:]
    if grouped and precision in (INT16X8, W4A8):
        return f"CMSIS-NN gets a grouped convolution wrong in {precision.name}"
    return None


def _plain_depthwise(node: Node, precision: Precision) -> str | None:
    shape = node.input(0).allocated_shape
    multiplies = shape[-1:] != node.input(1).allocated_shape[-1:]
    if precision == W4A8 and (multiplies or shape[:1] != (1,)):
        return "CMSIS-NN's int4 kernel is right only with a batch and a depth multiplier of 1"
    return None


def _unactivated(node: Node, precision: Precision) -> str | None:
    if precision == INT16X8 and node.activation != "NONE":
        return f"CMSIS-NN's int16 kernel ignores a fused {node.activation}"
    return None


def _whole_strides(node: Node, precision: Precision) -> str | None:
    source, result = node.input(2).allocated_shape, node.outputs[0].allocated_shape
    if precision != INT8 or len(source) != 4 or len(result) != 4:
        return None
    strides = [node.options.get(f"stride_{letter}", 1) for letter in "hw"]
    by_rows = source[-1] <= _FEW_CHANNELS or max(strides) > _SHORT_STRIDE
    crops = by_rows and node.options.get("padding", "SAME") == "SAME"
    for axis, stride in enumerate(strides, 1):
        if result[axis] > (source[axis] - 1) * stride + node.input(1).allocated_shape[axis]:
            return "CMSIS-NN's int8 kernel gets output padding wrong"
        cropped = same_padding(node, node.outputs[0])[axis][0]
        if crops and (cropped % stride or result[axis] % stride):
            return "CMSIS-NN's int8 kernel is wrong where SAME padding crops part of a stride"
    return None


LIMITS: tuple[tuple[str, Condition], ...] = (
    ("BATCH_MATMUL FULLY_CONNECTED PAD PADV2 TRANSPOSE", _four_axes),
    ("FULLY_CONNECTED", _rows),
    ("CONV_2D", _ungrouped),
    ("DEPTHWISE_CONV_2D", _plain_depthwise),
    ("TRANSPOSE_CONV", _unactivated),
    ("TRANSPOSE_CONV", _whole_strides),
)
# With a scale for each channel, these do not load.
ONE_SCALE = {INT16X8: frozenset({"FULLY_CONNECTED"})}


def fallback_warnings(plan: Plan, compiled: Compiled | None) -> list[str]:
    """An NPU has none of these limits, so they matter only for what its compiler left the CPU."""
    left = {(op.op, op.name) for op in compiled.cpu_ops} if compiled else set()
    limits, warnings = by_op(*LIMITS), []
    for node, layer in plan.layers.items():
        # A quantized output leaves its name to the conversion that follows it.
        names = (node.name, f"{node.name}:{layer.precision.activations}")
        if not any((node.op, name) in left for name in names):
            continue
        reasons = [unmet(node, layer.precision) for unmet in limits.get(node.op, ())]
        if node.op in ONE_SCALE.get(layer.precision, ()):
            scales = plan.read[node, 1].quantization
            if scales and scales.scale.size > 1:
                reasons.append("CMSIS-NN's int16 kernel takes one scale for all its weights")
        warnings += [
            f"{node.op} {node.name!r} stays on the CPU, and {reason}. "
            "Build TFLite Micro with its reference kernel for that op."
            for reason in filter(None, reasons)
        ]
    return warnings
