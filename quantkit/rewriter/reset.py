"""A signature that puts resource variables back to their initial values."""

import numpy as np

from quantkit.errors import QuantkitError
from quantkit.ir import Graph, Model, Names, Node, Signature, Tensor, check

RESET = "reset"


def check_can_reset(model: Model) -> None:
    if any(signature.key == RESET for signature in model.signatures):
        raise QuantkitError(
            f"The model already has a signature named {RESET!r}. Leave out --reset-signature."
        )
    if not _initializers(model):
        raise QuantkitError(
            "The model has no resource variable to reset. Leave out --reset-signature; "
            "the interpreter's reset_all_variables() clears the state of fused recurrent ops."
        )


def add_reset_signature(model: Model) -> None:
    """Append the signature, so that the model's own stays subgraph 0."""
    check_can_reset(model)
    names, graph = Names.of(model), Graph(RESET)
    for initializer in _initializers(model):
        copy = Model([Signature(RESET, initializer, {}, {})]).copy().graphs[0]
        # Lookup tables are filled by the same graph, and may be filled only once.
        nodes, copy.nodes = copy.nodes, []
        graph.nodes = [*graph.nodes, *(n for n in nodes if not n.op.startswith("HASHTABLE"))]
    for tensor in graph.tensors():
        tensor.name = names.fresh(f"{RESET}/{tensor.name}")
    # Were the reset the first call, a later CALL_ONCE would do no harm: it writes the same values.
    done = Tensor(names.fresh(f"{RESET}/done"), "int32", (1,))
    one = Tensor.constant(names.fresh(f"{RESET}/one"), np.ones(1, np.int32))
    graph.append(Node("RESHAPE", [one, one], [done]))
    graph.outputs = [done]
    model.signatures.append(Signature(RESET, graph, {}, {"done": 0}))
    check(model, after="adding the reset signature")


def _initializers(model: Model) -> list[Graph]:
    return [g for g in model.initializers() if any(n.op == "ASSIGN_VARIABLE" for n in g.nodes)]
