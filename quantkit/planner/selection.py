"""Pick layers by the names that they had in the source model."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import translate

from quantkit.ir import Model, Node, Tensor
from quantkit.ops import OPS


def layer_names(model: Model) -> dict[Node, list[str]]:
    """Every name that a layer answers to. Lowering joins the names of fused layers with ";"."""
    names = {node: node.name.split(";") for node in model.nodes()}
    for signature in model.signatures:
        producers = signature.graph.producers()
        for output, tensor in signature.output_tensors().items():
            if node := producers.get(tensor):
                names[node] += [output, *_weight_names(node)]
    return {node: [name for name in dict.fromkeys(found) if name] for node, found in names.items()}


def _weight_names(node: Node) -> list[str]:
    # Lowering calls an output "StatefulPartitionedCall:0"; only its weights keep the layer's name.
    spec = OPS.get(node.op)
    weights = node.optional_input(spec.weights.input) if spec and spec.weights else None
    return weights.name.split(";") if weights is not None and weights.data is not None else []


def named(names: dict[Node, list[str]], globs: Sequence[str]) -> set[Node]:
    """The layers with a name in which a glob matches a run of whole "/"-separated steps."""
    forms = [form.format(g) for g in globs for form in ("{}", "{}/*", "*/{}", "*/{}/*")]
    pattern = re.compile("|".join(map(translate, forms)))
    return {
        node
        for node, found in names.items()
        if any(name in globs or pattern.match(name) for name in (*found, node.name))
    }


def descendants(model: Model, ancestors: Iterable[Node]) -> set[Node]:
    """The layers that read, directly or not, what the ancestors compute within one call."""
    readers: dict[Tensor, list[Node]] = defaultdict(list)
    flows: dict[Tensor, list[Tensor]] = defaultdict(list)
    for node in model.nodes():
        for tensor in node.operands:
            readers[tensor].append(node)
        for source, destination in _subgraph_flows(node):
            flows[source].append(destination)
    found: set[Node] = set()
    pending = [tensor for node in ancestors for tensor in node.outputs]
    seen = set(pending)
    while pending:
        tensor = pending.pop()
        new = [node for node in readers[tensor] if node not in found]
        found.update(new)
        reached = {*flows[tensor], *(output for node in new for output in node.outputs)} - seen
        seen |= reached
        pending += reached
    return found


def _subgraph_flows(node: Node) -> list[tuple[Tensor, Tensor]]:
    """Where values pass into and out of the graphs that a node calls."""
    flows: list[tuple[Tensor, Tensor]] = []
    for graph in node.subgraphs:
        # Aligned from the end, since an IF's first input is its condition.
        flows += zip(reversed(node.operands), reversed(graph.inputs), strict=False)
        flows += zip(graph.outputs, node.outputs, strict=False)
        if node.op == "WHILE":
            flows += zip(node.subgraphs[1].outputs, graph.inputs, strict=True)
    return flows
