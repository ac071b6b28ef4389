"""Variants of the float model that tell where error starts and where it ends up.

Each takes extra inputs, named by `tap`, for the tensors under study.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

from quantkit.ir import Array, Graph, Model, Names, Node, Signature, Tensor, make_names_unique
from quantkit.ir.schema import OPAQUE_TYPES

_TAP = "quantkit.tap/"
T = TypeVar("T")


def tap(name: str) -> str:
    """The signature's name for the extra input or output that belongs to a tensor."""
    return _TAP + name


def tapped(ports: Mapping[str, T]) -> dict[str, T]:
    """The extra ones among a signature's inputs or outputs, by their tensors' names."""
    return {name.removeprefix(_TAP): x for name, x in ports.items() if name.startswith(_TAP)}


def tap_feed(
    twin: Model, key: str, values: Mapping[str, Sequence[Array]], index: int
) -> dict[str, Array]:
    """A signature's extra inputs, from the values that their tensors took in one pass."""
    return {tap(name): values[name][index] for name in tapped(twin.signature(key).inputs)}


def forced(model: Model, names: Collection[str]) -> Model:
    """Each named tensor is returned as computed, but its readers get a value from the caller.

    Fed the quantized model's values, every layer shows what it would make of them in float.
    """
    twin = model.copy()
    for signature in twin.signatures:
        given = {tensor: _add_input(signature, tensor) for tensor in _among(signature, names)}
        signature.graph.replace_uses(given)
        for position, tensor in enumerate(given, len(signature.graph.outputs)):
            signature.outputs[tap(tensor.name)] = position
        signature.graph.outputs += tuple(given)
    make_names_unique(twin)
    return twin


def disturbed(model: Model, names: Collection[str]) -> Model:
    """The caller adds an error to each named tensor."""
    twin = model.copy()
    for signature in twin.signatures:
        graph = signature.graph
        sums = {}
        for tensor in _among(signature, names):
            total = Tensor(f"{tensor.name}/disturbed", tensor.dtype, tensor.shape)
            total.default_shape = tensor.default_shape
            sums[tensor] = Node("ADD", [tensor, _add_input(signature, tensor)], [total])
        graph.replace_uses({tensor: node.outputs[0] for tensor, node in sums.items()})
        nodes = [sums[tensor] for tensor in graph.inputs if tensor in sums]
        for node in graph.nodes:
            nodes += [node, *(sums[tensor] for tensor in node.outputs if tensor in sums)]
        graph.nodes = nodes
    make_names_unique(twin)
    return twin


def bodies(model: Model) -> Model:
    """The loop bodies and branches, each as a signature that makes one pass with no effects.

    What such a pass cannot compute, it takes as an input under the tensor's own name.
    """
    keys, signatures = Names(), []
    entries = {signature.graph for signature in model.signatures}
    for graph in model.graphs:
        nodes = [node for node in graph.nodes if _is_plain(node)]
        if graph not in entries and any(t.is_float for node in nodes for t in node.outputs):
            computed = {tensor for node in nodes for tensor in node.outputs}
            read = (t for node in nodes for t in node.operands if t.data is None)
            inputs = [tensor for tensor in dict.fromkeys(read) if tensor not in computed]
            body = Graph.excerpt(inputs, [], nodes)
            signatures.append(Signature.from_tensor_names(body, keys.fresh("body")))
    return Model(signatures, custom_op_libraries=model.custom_op_libraries)


def _is_plain(node: Node) -> bool:
    handles = any(t.dtype in OPAQUE_TYPES for t in node.tensors)
    return not (handles or node.subgraphs or node.has_effects())


def _among(signature: Signature, names: Collection[str]) -> list[Tensor]:
    return [tensor for tensor in signature.graph.tensors() if tensor.name in names]


def _add_input(signature: Signature, like: Tensor) -> Tensor:
    tensor = Tensor(tap(like.name), like.dtype, like.shape, default_shape=like.default_shape)
    signature.inputs[tap(like.name)] = len(signature.graph.inputs)
    signature.graph.inputs.append(tensor)
    return tensor
