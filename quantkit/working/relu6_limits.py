"""A RELU6 whose channels have gains: a RELU, then a MINIMUM with a limit for each channel."""

from quantkit.ir import Array, Node, Tensor
from quantkit.plan import Layer
from quantkit.precision import FLOAT, Precision
from quantkit.working.copy import WorkingCopy


def can_move_limit(work: WorkingCopy, tensor: Tensor) -> bool:
    assert tensor.producer is not None
    probe = Node("MINIMUM", [Tensor("", "float32", tensor.shape)] * 2, [Tensor("", "float32", ())])
    return work.request.target.refusal(probe, _precision(work, tensor.producer)) is None


def move_limit(work: WorkingCopy, tensor: Tensor, gain: Array, method: str) -> None:
    """`tensor` is the result of a RELU6, and its statistics already have the gains."""
    node = tensor.producer
    assert node is not None
    if node.op == "RELU6":
        node.op = work.layers[node].op = "RELU"
    else:
        node.options["fused_activation_function"] = "RELU"
    unlimited = work.divert(node, "unlimited")
    minimum = Node("MINIMUM", [unlimited, work.constant(tensor, 6 * gain)], [tensor])
    minimum.sources = list(node.sources)
    node.graph.insert_after(node, [minimum])
    work.add_layers([minimum], Layer("", "", _precision(work, node), methods=[method]))
    work.known_limits[tensor] = 0.0, float(6 * gain.max())
    if seen := work.observed.get(tensor.name):
        # Whatever lies above the result's range would be cut off anyway.
        work.observed[unlimited.name] = seen
        work.known_limits[unlimited] = 0.0, seen.interval[1]


def _precision(work: WorkingCopy, before: Node) -> Precision:
    precision = work.precision(before)
    return precision.without_narrow_weights if precision.static else FLOAT
