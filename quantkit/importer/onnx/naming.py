"""Tensor names, which recipe rules match: the ONNX nodes that a tensor came from, joined by `;`.

During translation a tensor is `NODE;OP`, and fusion puts the names of absorbed nodes in front.
"""

from quantkit.ir import Model, Names, Node, Tensor
from quantkit.ir.names import joined_names


def name_after_sources(node: Node) -> None:
    result = node.outputs[0]
    result.name = ";".join([*node.sources, result.name.rpartition(";")[2]])


def name_tensors(model: Model) -> None:
    """The last result of a node takes its plain name; inputs and outputs take the declared ones."""
    names, signature = Names(), model.signatures[0]
    edges = [*signature.input_tensors().items(), *signature.output_tensors().items()]
    chosen = {tensor: names.fresh(name) for name, tensor in edges}
    taken = set(chosen.values())
    for node in reversed(list(model.nodes())):
        # Weights are named for the op that reads them, so a rule can still find a last layer.
        label = ";".join(onnx_nodes(node.outputs[0]))
        for tensor in (*node.outputs, *(t for t in node.operands if t.data is not None)):
            if tensor not in chosen:
                role = node.op if tensor.data is None else "constant"
                bare = tensor.data is None and label not in taken
                chosen[tensor] = names.fresh(label if bare else f"{label};{role}")
                taken.add(chosen[tensor])
    for tensor in model.tensors():
        tensor.name = chosen.get(tensor) or names.fresh(tensor.name)


def onnx_nodes(tensor: Tensor) -> list[str]:
    parts = joined_names(tensor.name)
    return list(dict.fromkeys(parts[:-1] or parts))
