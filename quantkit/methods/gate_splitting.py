"""Give the gate of a hard-swish or swish its own copy of the layer before it.

Both compute x * gate(x). Rescaling x would move the gate, so equalization cannot cross them. Once
the gate has its own copy of x, the product is linear in the other copy. That layer then runs twice.
"""

from dataclasses import replace

import numpy as np

from quantkit.ir import Node
from quantkit.methods.equalization import EQUALIZATION
from quantkit.methods.method import Method, Price, is_static
from quantkit.working.copy import WorkingCopy
from quantkit.working.observed import Observed
from quantkit.working.weight_layers import TiedLayers, WeightLayer, tied_layers

# Between the widest channel and the lower quartile. Less is not worth a second layer.
_WORTHWHILE_SPREAD = 8.0


def _split_gates(work: WorkingCopy) -> None:
    for tied in tied_layers(work):
        gates = [gate for layer in tied.layers if (gate := _gate(work, layer))]
        if not gates or not any(_is_uneven(work, layer) for layer in tied.layers):
            continue
        if (
            tied.obstacle
            or tied.lookups
            or [g.op for g in gates] != [gates[0].op] * len(tied.layers)
        ):
            reason = tied.obstacle or "not all that shares its weights feeds the same kind of gate"
            work.step_aside(GATE_SPLITTING.name, tied.nodes, reason)
            continue
        twins = [_duplicate(work, layer) for layer in tied.layers]
        TiedLayers(twins, []).set_matrix(work, twins[0].matrix.copy())
        if gates[0].op == "HARD_SWISH":
            tied.scale_output(work, np.full(len(twins[0].bias), 1 / 6))
        for layer, twin, gate in zip(tied.layers, twins, gates, strict=True):
            if gate.op == "HARD_SWISH":
                _split_hard_swish(work, layer, twin, gate)
            else:
                gate.inputs = [twin.output]


def _gate(work: WorkingCopy, layer: WeightLayer) -> Node | None:
    """The HARD_SWISH that alone reads the layer, or the LOGISTIC of a swish."""
    readers = sorted(layer.output.readers, key=lambda node: node.op)
    nodes = [layer.node, *readers]
    if layer.output.is_returned or layer.node.activation != "NONE":
        return None
    if any(work.precision(n).activations != "int8" or work.rule(n).origin for n in nodes):
        return None
    gated = [node.op for node in readers] in (["HARD_SWISH"], ["LOGISTIC", "MUL"])
    return readers[0] if gated and work.channels(layer.output) else None


def _is_uneven(work: WorkingCopy, layer: WeightLayer) -> bool:
    if (channels := work.channels(layer.output)) is None:
        return False
    reach = np.maximum(channels.high, -channels.low)
    return bool(reach.max() > _WORTHWHILE_SPREAD * np.quantile(reach, 0.25))


def _duplicate(work: WorkingCopy, layer: WeightLayer) -> WeightLayer:
    node, output = layer.node, work.like(layer.output, "gate")
    twin = Node(node.op, node.inputs, [output], node.options)
    node.graph.insert_before(node, [twin])
    work.observed[output.name] = work.observed[layer.output.name]
    work.credit(node, GATE_SPLITTING.name)
    work.add_layers([twin], work.layers[node])
    return WeightLayer(twin, layer.spec)


def _split_hard_swish(work: WorkingCopy, sixth: WeightLayer, gate: WeightLayer, old: Node) -> None:
    """hard_swish(x) = (x / 6) * relu6(x + 3)"""
    gate.set_bias(work, gate.bias + 3)
    gate.node.options["fused_activation_function"] = "RELU6"
    work.observed[gate.output.name] = Observed((0.0, 6.0))
    channels = work.channels(sixth.output)
    assert channels is not None
    # Below -3 the gate is shut, so x needs no range there.
    channels = replace(channels, low=np.clip(channels.low, -3, channels.high)).affine(1 / 6)
    work.observed[sixth.output.name] = Observed.of_channels(channels)
    layer = replace(work.layers[old], methods=[GATE_SPLITTING.name])
    work.replace_node(old, [Node("MUL", [sixth.output, gate.output], old.outputs)], layer)


GATE_SPLITTING: Method = Method(
    "gate-splitting",
    Price.SLOWER_FILE,
    applies=is_static,
    needs=(EQUALIZATION.name,),
    rescale=_split_gates,
)
