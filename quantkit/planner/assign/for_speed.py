"""Move the layers that the request names as slow, with the ops around them where that is free."""

from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import replace

from quantkit.ir import Node, Tensor
from quantkit.ops import WEIGHTS, real_activations
from quantkit.plan import FOR_SPEED
from quantkit.planner.assign.islands import find_islands
from quantkit.planner.assign.precisions import settle
from quantkit.precision import FLOAT, INT8, WEIGHTS_INT8, Precision
from quantkit.targets.costs import NOTICEABLE
from quantkit.targets.target import Target
from quantkit.working.copy import WorkingCopy
from quantkit.working.weight_layers import WeightLayer

# Times the conversions that the slow ops need by themselves.
_FEW_MORE = 1.25


def assign_for_speed(work: WorkingCopy, slow: Iterable[Node], static: bool) -> None:
    """Those of `slow` that a method has not replaced, and that are `static` or are not."""
    wanted = {
        node: work.request.for_speed[work.layers[node].name]
        for node in slow
        if (precision := work.precision(node)) != FLOAT and precision.static == static
    }
    if static and wanted:
        wanted |= dict.fromkeys(_followers(work, wanted), FLOAT)
        wanted |= _cheaper_in_float(work, wanted)
    for node, precision in wanted.items():
        old = work.layers[node]
        new = settle(work, node, precision, FOR_SPEED)
        work.layers[node] = replace(old, precision=new.precision, reason=new.reason)


def _followers(work: WorkingCopy, slow: Mapping[Node, Precision]) -> Iterable[Node]:
    """The rest of a slow op's island loses less in float, and may take few more conversions."""
    target = work.request.target
    layers = {node: slow.get(node, layer.precision) for node, layer in work.layers.items()}
    movable = {
        node.name: node
        for node in work.layers
        if work.precision(node).static and not work.rule(node).origin
        if node in slow or node.op not in (*WEIGHTS, "BATCH_MATMUL")
    }
    for island in find_islands(work.model):
        nodes = [movable[name] for name in island.nodes if name in movable]
        if any(node in slow for node in nodes):
            tensors = {tensor for node in nodes for tensor in real_activations(node.tensors)}
            whole = conversion_cost(target, tensors, ChainMap(dict.fromkeys(nodes, FLOAT), layers))
            if whole <= _FEW_MORE * conversion_cost(target, tensors, layers):
                yield from (node for node in nodes if node not in slow)


def _cheaper_in_float(work: WorkingCopy, moved: Mapping[Node, Precision]) -> dict[Node, Precision]:
    """The convolutions beside those ops that gain nothing by int8: depthwise ones, and narrow."""
    target, saved, found = work.request.target, 0.0, dict[Node, Precision]()
    layers = {node: moved.get(node, layer.precision) for node, layer in work.layers.items()}

    def cost(change: dict[Node, Precision]) -> float:
        tensors = {tensor for node in change for tensor in real_activations(node.tensors)}
        conversions = conversion_cost(target, tensors, ChainMap(change, layers))
        return conversions + sum(target.cost(node, to) for node, to in change.items())

    for node in work.layers:
        layer = WeightLayer.multiplying(node)
        if not (layer and layer.window and layers[node] == INT8) or work.rule(node).origin:
            continue
        beside = any(other in moved for other in (layer.source.producer, *layer.output.readers))
        change = {node: WEIGHTS_INT8} | dict.fromkeys(_laying_out(work, layer.source), FLOAT)
        if beside and (saving := cost({n: layers[n] for n in change}) - cost(change)) > 0:
            layers |= change
            found |= change
            saved += saving
    return found if saved > NOTICEABLE else {}


def _laying_out(work: WorkingCopy, source: Tensor) -> Iterable[Node]:
    """The ops that only pad or transpose a layer's input, and so belong in the layer's type."""
    while (node := source.producer) and node.op in ("PAD", "TRANSPOSE") and len(source.uses) == 1:
        if node not in work.layers or work.rule(node).origin:
            return
        yield node
        source = node.input(0)


def conversion_cost(
    target: Target, tensors: Iterable[Tensor], layers: Mapping[Node, Precision]
) -> float:
    """Of giving each tensor to its readers in their types. The model's edges count as float."""

    def dtype(user: object) -> str:
        return layers.get(user, FLOAT).activations if isinstance(user, Node) else "float32"

    return sum(
        target.conversion_cost(tensor)
        * len({dtype(user) for user, _ in tensor.uses} - {dtype(tensor.producer)})
        for tensor in tensors
    )
