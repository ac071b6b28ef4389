"""The options that change a model's inputs and outputs."""

from collections.abc import Mapping, Sequence

from quantkit.errors import QuantkitError
from quantkit.ir import Graph, Model, check, make_names_unique
from quantkit.ir.edges import Edges
from quantkit.passes.splitting import split_outputs

# Describes each input and output to the Task and MediaPipe libraries.
_DESCRIPTION = "TFLITE_METADATA"


def edges_of(outputs: Sequence[str], split: bool) -> Edges:
    names = [outputs] if isinstance(outputs, str) else outputs or ()
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise QuantkitError("outputs is a list of names, as in ['boxes', 'scores'].")
    return Edges(tuple(dict.fromkeys(names)), bool(split))


def apply_edges(model: Model, edges: Edges, state_pairs: Mapping[str, str]) -> None:
    """To a model that was imported with `edges.outputs`. State keeps its form."""
    if edges == Edges():
        return
    model.edges, changed = edges, bool(edges.outputs)
    _separate_signatures(model)
    if edges.split_outputs:
        changed |= split_outputs(model, whole=state_pairs)
    if changed and _DESCRIPTION in model.metadata:
        del model.metadata[_DESCRIPTION]
        model.notes.append(
            f"{_DESCRIPTION} was left out, since it describes the source's inputs and outputs."
        )
    check(model, after="changing the inputs and outputs")


def _separate_signatures(model: Model) -> None:
    """Give each a graph that nothing else runs."""
    used = {graph for node in model.nodes() for graph in node.subgraphs}
    for signature in model.signatures:
        if (graph := signature.graph) in used:
            signature.graph = Graph.excerpt(graph.inputs, graph.outputs, graph.nodes)
            signature.graph.name = signature.key
        used.add(graph)
    make_names_unique(model)
