"""End a model at the tensors that the user names, and drop all that follows them."""

from collections.abc import Collection, Sequence

from quantkit.ir import Graph, Model, Node, Signature, Tensor
from quantkit.ir.flow import variables
from quantkit.ir.model import reached_graphs
from quantkit.passes.named_results import known_names, result_named, unknown_name_error
from quantkit.passes.signatures import separate_signatures


def cut_at(model: Model, names: Sequence[str]) -> None:
    """Each name becomes an output of every signature that has it. Nodes must have their sources."""
    separate_signatures(model)
    ends = {
        signature: {name: tensor for name in names if (tensor := result_named(signature, name))}
        for signature in model.signatures
    }
    for name in names:
        if not any(name in found for found in ends.values()):
            raise unknown_name_error(name, known_names(model))
    cut = {signature: found for signature, found in ends.items() if found}
    model.notes += [
        f"Signature {signature.key!r} has none of --outputs, and keeps its own."
        for signature in model.signatures
        if signature not in cut
    ]
    for signature, found in cut.items():
        model.notes += [
            f"Output {name!r} is the result of {tensor.producer.op} {tensor.name!r}."
            for name, tensor in found.items()
            if tensor.producer and name not in (tensor.name, *signature.outputs)
        ]
        tensors = signature.graph.outputs = tuple(dict.fromkeys(found.values()))
        signature.outputs = {name: tensors.index(tensor) for name, tensor in found.items()}
    _drop_tails(model, {signature.graph for signature in cut})
    for signature in cut:
        model.notes += map(unread_input_note, _drop_unread_inputs(signature))


def unread_input_note(name: str) -> str:
    return f"Input {name!r} was left out, since nothing before --outputs reads it."


def _drop_tails(model: Model, cut: Collection[Graph]) -> None:
    """Unlike `prune`, this drops ops with effects too, unless what stays reads their state."""
    graphs = [signature.graph for signature in model.signatures]
    state = [(set(variable.reads), variable.assignments) for variable in variables(model)]
    tables = [node for node in model.nodes() if node.op.startswith("HASHTABLE_")]
    filling = [node for node in tables if node.op == "HASHTABLE_IMPORT"]
    state.append((set(tables).difference(filling), filling))
    writers: set[Node] = set()
    while True:
        kept = {g: _needed(g, writers) if g in cut else list(g.nodes) for g in graphs}
        running = {inner for nodes in kept.values() for node in nodes for inner in _within(node)}
        wanted = {node for readers, writing in state if readers & running for node in writing}
        if wanted == writers:
            break
        writers = wanted
    for graph, nodes in kept.items():
        graph.nodes = nodes


def _needed(graph: Graph, writers: set[Node]) -> list[Node]:
    tensors, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if tensors.intersection(node.outputs) or writers.intersection(_within(node)):
            kept.append(node)
            tensors.update(node.operands)
    return kept[::-1]


def _within(node: Node) -> list[Node]:
    return [node, *(inner for graph in reached_graphs(node.subgraphs) for inner in graph.nodes)]


def _drop_unread_inputs(signature: Signature) -> list[str]:
    inputs: dict[str, Tensor] = signature.input_tensors()
    read = signature.graph.inputs = [tensor for tensor in signature.graph.inputs if tensor.uses]
    signature.inputs = {name: read.index(tensor) for name, tensor in inputs.items() if tensor.uses}
    return [name for name in inputs if name not in signature.inputs]
