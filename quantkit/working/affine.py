"""Apply a gain and an offset to each channel of an activation, with new ops or existing ones."""

import numpy as np

from quantkit.ir import Array, Node, Tensor
from quantkit.plan import Layer
from quantkit.working.copy import WorkingCopy
from quantkit.working.observed import Observed


def affine_ops(
    work: WorkingCopy,
    source: Tensor,
    result: Tensor,
    gain: Array | None,
    offset: Array | None,
    layer: Layer,
) -> list[Node]:
    """Ops that write source * gain + offset to `result`."""
    steps = [("MUL", gain)] if gain is not None and (offset is None or np.any(gain != 1)) else []
    steps += [("ADD", offset)] if offset is not None else []
    nodes, channels = [], work.channels(source)
    for op, value in steps:
        output = result if op == steps[-1][0] else work.like(result, "scaled")
        nodes.append(Node(op, [source, work.constant(output, value)], [output]))
        if channels:
            channels = channels.affine(value) if op == "MUL" else channels.affine(1.0, value)
            work.observed.setdefault(output.name, Observed.of_channels(channels))
        source = output
    work.add_layers(nodes, layer)
    return nodes


def fold_affine(
    work: WorkingCopy,
    tensor: Tensor,
    readers: list[Node],
    gain: Array,
    offset: Array | None,
) -> bool:
    """Change `tensor` in place, if it ends a norm's scale and shift and only `readers` see it."""

    def writer(value: Tensor, op: str, seen_by: list[Node]) -> Node | None:
        node = value.producer
        private = all(user in seen_by for user, _ in value.uses)
        if not private or node is None or node.op != op or node.activation != "NONE":
            return None
        constant = node.input(1).data
        return (
            node
            if constant is not None
            and constant.size in (1, len(gain))
            and (constant.size == 1 or constant.shape[-1] == len(gain))
            else None
        )

    add = writer(tensor, "ADD", readers)
    multiply = writer(add.input(0), "MUL", [add]) if add else writer(tensor, "MUL", readers)
    if multiply is None or (add is None and offset is not None):
        return False
    for node, shift in ((multiply, None), (add, offset)):
        if node is not None:
            moved = 0.0 if shift is None else shift
            work.set_constant(node, 1, node.input(1).data * gain + moved)
            if channels := work.channels(node.outputs[0]):
                work.observed[node.name] = Observed.of_channels(channels.affine(gain, moved))
    return True
