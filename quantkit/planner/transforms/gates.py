"""Give the gate of a hard-swish or swish its own copy of the layer before it.

Both compute x * gate(x). Rescaling x would move the gate, so equalization cannot cross them. Once
the gate has its own copy of x, the product is linear in the other copy. That layer then runs twice.
"""

from dataclasses import replace

import numpy as np

from quantkit.ir import Graph, Node, Tensor
from quantkit.planner.choices import GATE_SPLITTING
from quantkit.planner.draft import Draft
from quantkit.planner.kernel import Kernel
from quantkit.planner.observed import Observed

# Between the widest channel and the lower quartile. Less is not worth a second layer.
_WORTHWHILE_SPREAD = 8.0


def split_gates(draft: Draft) -> None:
    for graph in draft.model.graphs:
        for kernel in filter(None, map(Kernel.multiplying, list(graph.nodes))):
            readers = kernel.output.readers
            if kernel.output.is_returned or not _is_uneven(draft, kernel, readers):
                continue
            if [node.op for node in readers] == ["HARD_SWISH"]:
                _split_hard_swish(draft, graph, kernel, readers[0])
            elif [node.op for node in readers] == ["LOGISTIC", "MUL"]:
                readers[0].inputs = [_duplicate(draft, graph, kernel).output]


def _is_uneven(draft: Draft, kernel: Kernel, readers: list[Node]) -> bool:
    nodes = [kernel.node, *readers]
    channels = draft.channels(kernel.output)
    if channels is None or kernel.node.activation != "NONE":
        return False
    if any(draft.precision(n).activations != "int8" or draft.rule(n).origin for n in nodes):
        return False
    reach = np.maximum(channels.high, -channels.low)
    return bool(reach.max() > _WORTHWHILE_SPREAD * np.quantile(reach, 0.25))


def _duplicate(draft: Draft, graph: Graph, kernel: Kernel) -> Kernel:
    node, output = kernel.node, draft.like(kernel.output, "gate")
    twin = Kernel(Node(node.op, list(node.inputs), [output], dict(node.options)), kernel.spec)
    graph.insert_before(node, [twin.node])
    twin.set(draft, kernel.matrix.copy())
    draft.observed[output.name] = draft.observed[kernel.output.name]
    draft.credit(node, GATE_SPLITTING)
    draft.add_layers([twin.node], draft.layers[node])
    return twin


def _split_hard_swish(draft: Draft, graph: Graph, kernel: Kernel, activation: Node) -> None:
    """hard_swish(x) = (x / 6) * relu6(x + 3)"""
    gate = _duplicate(draft, graph, kernel)
    gate.set(draft, bias=gate.bias + 3)
    gate.node.options["fused_activation_function"] = "RELU6"
    draft.observed[gate.output.name] = Observed((0.0, 6.0))
    channels = draft.channels(kernel.output)
    assert channels is not None
    kernel.scale_output(draft, np.full(len(kernel.bias), 1 / 6))
    # Below -3 the gate is shut, so x needs no range there.
    channels = replace(channels, low=np.clip(channels.low, -3, channels.high)).affine(1 / 6)
    draft.observed[kernel.output.name] = Observed.of_channels(channels)
    inputs: list[Tensor | None] = [kernel.output, gate.output]
    layer = replace(draft.layers[activation], methods=[GATE_SPLITTING])
    draft.replace_node(activation, [Node("MUL", inputs, activation.outputs)], layer)
