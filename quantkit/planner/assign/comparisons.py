"""Bring the operands of a comparison to a size that its integer kernel takes."""

import math

from quantkit.ir import Node, Tensor
from quantkit.numerics import activation_parameters
from quantkit.ops import OPS, real_activations
from quantkit.working.copy import WorkingCopy
from quantkit.working.observed import Observed

# Well inside what the kernels take.
_SCALE = 0.125


def resize_compared_values(work: WorkingCopy) -> None:
    """Pixels from 0 to 255 are already too large. A power of two changes no outcome."""
    for node in list(work.model.nodes()):
        allowed = OPS[node.op].input_scales if node.op in OPS else None
        computed = real_activations(node.operands)
        if not allowed or not computed or any(t.name not in work.observed for t in computed):
            continue
        scales = [activation_parameters(work.interval(t), "int8")[0] for t in computed]
        if not allowed[0] / 4 <= min(scales) <= max(scales) < allowed[1]:
            factor = 2.0 ** round(math.log2(_SCALE / max(scales)))
            node.inputs = [_scaled(work, node, tensor, factor) for tensor in node.operands]


def _scaled(work: WorkingCopy, reader: Node, tensor: Tensor, factor: float) -> Tensor:
    if tensor.data is not None:
        return work.constant(reader.outputs[0], tensor.data * factor)
    low, high = work.interval(tensor)
    result = work.like(tensor, "compared")
    step = Node("MUL", [tensor, work.constant(result, factor)], [result])
    step.sources = list(reader.sources)
    reader.graph.insert_before(reader, [step])
    work.observed[result.name] = Observed((low * factor, high * factor))
    return result
